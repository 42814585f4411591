// Applies a table of draws to a batch of images.
#include "ops/dispatch.h"

namespace fastreg::ops {
namespace augment_op {

// `normal` has two rows: each channel's mean, and its standard deviation.
Tensor forward(const Tensor& images, const Tensor& table, const Tensor& noise_key,
               const Tensor& normal, at::IntArrayRef size, at::ScalarType dtype) {
  const Check check{"fastreg.Augment", images};
  const bool bytes = images.scalar_type() == at::kByte;
  check.placed("images", images);
  if (!bytes) check.floating("images", images);
  TORCH_CHECK(images.dim() == 4, check.op, ": images must have shape (N, C, H, W), got ",
              images.sym_sizes());
  // Coordinates are floats, and offsets within an image are 32-bit.
  const auto fits = [](int64_t side) { return side > 0 && side <= 1 << 20; };
  TORCH_CHECK_VALUE(
      size.size() == 2 && fits(size[0]) && fits(size[1]) && size[0] * size[1] <= 1 << 28, check.op,
      ": an output image must have 1 to 2^28 pixels and sides up to 2^20, got ", size);
  TORCH_CHECK_TYPE(kernel_dtype(dtype), check.op, ": dtype must be floating-point, got ", dtype);
  const c10::SymInt count = images.sym_size(0);
  const c10::SymInt channels = images.sym_size(1);
  check.exactly("table", table, {count, sizeof(Draw) / sizeof(float)}, at::kFloat);
  check.exactly("noise_key", noise_key, {2}, at::kLong);
  check.exactly("normal", normal, {2, channels}, at::kFloat);

  // The kernel computes in float32, and has no loops for float64.
  const auto narrow = [](at::ScalarType type) { return type == at::kDouble ? at::kFloat : type; };
  const bool interleaved = channels == 3 && images.sym_stride(1) == 1 && !images.is_contiguous();
  const auto format = interleaved ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  const Tensor out = at::empty_symint({count, channels, size[0], size[1]},
                                      images.options().dtype(narrow(dtype)), format);
  if (images.is_meta() || out.numel() == 0) return out.to(dtype);
  prefer_huge_pages(out);

  const Tensor source = backed(images).to(narrow(images.scalar_type())).contiguous(format);
  const DenseInput draws = contiguous(table);
  const DenseInput key = contiguous(noise_key);
  const DenseInput rows = contiguous(normal);
  Launcher(images.device())
      .run(&Backend::augment,
           {.count = out.size(0),
            .channels = out.size(1),
            .source_height = source.size(2),
            .source_width = source.size(3),
            .height = size[0],
            .width = size[1],
            .interleaved = interleaved,
            .bytes = bytes,
            .images = bytes ? Array{const_cast<void*>(readable(source))} : input(source),
            .draws = readable<Draw>(*draws),
            .noise_key = readable<Key>(*key),
            .mean = readable<float>(*rows),
            .std = readable<float>(*rows) + out.size(1),
            .out = output(out)});
  return out.to(dtype);
}

Tensor augment(const Tensor& images, const Tensor& table, const Tensor& noise_key,
               const Tensor& normal, at::IntArrayRef size, at::ScalarType dtype) {
  return KernelOp<forward>::call(images, table, noise_key, normal, size, dtype);
}

TORCH_LIBRARY_FRAGMENT(fastreg, library) {
  KernelOp<forward>::define(
      library, {.name = "_augment",
                .arguments = "Tensor images, Tensor table, Tensor noise_key, Tensor normal, "
                             "int[] size, ScalarType dtype",
                .results = "Tensor"});
  define_eager<augment, &Backend::augment>("augment", /*schema_name=*/"_augment");
}

}  // namespace augment_op
}  // namespace fastreg::ops
