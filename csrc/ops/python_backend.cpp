// The back-end contract, handed on to Python functions. That is how Triton kernels are launched.
// An array arrives as pointer(address, dtype), or as None; see fastreg/_kernels/triton.
#include "ops/python_backend.h"

#include <torch/csrc/utils/pybind.h>

#include <bit>

#include "ops/backends.h"

namespace fastreg::ops {
namespace python_backend {

namespace py = pybind11;

py::handle launchers;  // a module, which is never released

py::object pointer(const void* address, const char* dtype) {
  if (!address) return py::none();
  return launchers.attr("pointer")(reinterpret_cast<intptr_t>(address), dtype);
}

py::object pointer(Array array) {
  constexpr const char* kNames[] = {"float32", "float64", "bfloat16", "float16"};
  return pointer(array.data, kNames[static_cast<int>(array.dtype)]);
}

template <class Arguments>
py::object epilogue(const Arguments& a) {
  const Threshold threshold(a.mask.p);
  py::dict fields;
  fields["activation"] = static_cast<int>(a.activation.kind);
  fields["slope"] = a.activation.slope;
  fields["mask"] = pointer(a.mask.bits, "uint8");
  fields["drops"] = a.mask.p > 0;
  fields["multiplies"] = a.mask.multiplies();
  fields["threshold"] = py::make_tuple(threshold.high, threshold.low);
  fields["scale"] = keep_scale(a.mask.p);
  fields["key"] = pointer(a.mask.key, "int64");
  fields["path"] = pointer(a.path.uniform, "float32");
  fields["samples"] = py::make_tuple(a.path.samples.size, a.path.samples.stride);
  fields["path_p"] = a.path.p;
  fields["path_scale"] = a.path.scale;
  return launchers.attr("Epilogue")(**fields);
}

template <class... Own>
void call_batch_norm(const char* name, const BatchNorm& a, Own... own) {
  launchers.attr(name)(
      a.numel, a.channels.size, a.channels.stride, a.training, epilogue(a), pointer(a.x),
      pointer(a.weight), pointer(a.bias), pointer(a.residual), pointer(a.statistics),
      py::make_tuple(pointer(a.pool.own, "float64"), pointer(a.pool.all, "float64"), a.pool.ranks),
      own...);
}

void dropout_forward(const DropoutForward& a, Context&) {
  const py::gil_scoped_acquire gil;
  launchers.attr("dropout_forward")(a.numel, a.bias_axis.size, a.bias_axis.stride, epilogue(a),
                                    pointer(a.x), pointer(a.bias), pointer(a.residual),
                                    pointer(a.y));
}

void dropout_backward(const DropoutBackward& a, Context&) {
  const py::gil_scoped_acquire gil;
  launchers.attr("dropout_backward")(a.numel, a.bias_axis.size, a.bias_axis.stride, epilogue(a),
                                     pointer(a.x), pointer(a.bias), pointer(a.grad_y),
                                     pointer(a.grad_x), pointer(a.grad_bias));
}

void batch_norm_forward(const BatchNormForward& a, Context&) {
  const py::gil_scoped_acquire gil;
  call_batch_norm("batch_norm_forward", a, pointer(a.running_mean), pointer(a.running_var),
                  pointer(a.batches, "int64"), a.cumulative, a.momentum, a.eps, pointer(a.y),
                  pointer(a.affine));
}

void batch_norm_backward(const BatchNormBackward& a, Context&) {
  const py::gil_scoped_acquire gil;
  call_batch_norm("batch_norm_backward", a, pointer(a.grad_y), pointer(a.grad_x),
                  pointer(a.grad_residual), pointer(a.grad_weight), pointer(a.grad_bias));
}

// One row of 64-bit words for each tensor: the columns of fastreg/_kernels/triton/sgd.py.
void sgd_step(const SgdStep& a, Context&) {
  const auto address = [](const void* p) { return reinterpret_cast<int64_t>(p); };
  const auto bits = [](double x) { return std::bit_cast<int64_t>(x); };
  std::vector<int64_t> table;
  for (const SgdTensor& t : a.tensors) {
    const SgdOptions& o = *t.options;
    table.insert(table.end(), {0,
                               address(t.param.data),
                               address(t.grad),
                               address(t.buffer),
                               address(t.compensation),
                               address(o.stored_lr),
                               t.numel,
                               t.row,
                               static_cast<int64_t>(t.param.dtype),
                               t.first,
                               o.nesterov,
                               o.maximize,
                               o.decoupled,
                               o.proximal,
                               bits(o.lr),
                               bits(o.momentum),
                               bits(o.dampening),
                               bits(o.weight_decay),
                               bits(o.l1),
                               bits(o.max_norm)});
  }
  const py::gil_scoped_acquire gil;
  launchers.attr("sgd_step")(
      py::bytes(reinterpret_cast<const char*>(table.data()), table.size() * 8),
      pointer(a.grad_scale, "float32"), pointer(a.found_inf, "float32"));
}

void augment(const Augment& a, Context&) {
  const py::gil_scoped_acquire gil;
  launchers.attr("apply_augment")(
      a.count, a.channels, py::make_tuple(a.source_height, a.source_width, a.height, a.width),
      a.interleaved, a.bytes ? pointer(a.images.data, "uint8") : pointer(a.images),
      pointer(a.draws, "float32"), pointer(a.noise_key, "int64"), pointer(a.mean, "float32"),
      pointer(a.std, "float32"), pointer(a.out));
}

constexpr Backend kBackend{dropout_forward,     dropout_backward, batch_norm_forward,
                           batch_norm_backward, sgd_step,         augment};

}  // namespace python_backend

void use_python_backend(const std::string& device, pybind11::object launchers) {
  python_backend::launchers = launchers.release();
  use_backend(device, &python_backend::kBackend);
}

}  // namespace fastreg::ops
