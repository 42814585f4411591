// What dropout and BatchNorm share: the activation, the two kinds of dropping, and their draws.
#pragma once

#include <ATen/ops/rand.h>

#include "ops/dispatch.h"
#include "ops/key.h"

namespace fastreg::ops {

// The random inputs of a forward kernel. Each is absent when its probability is zero.
struct Draws {
  MaybeTensor key;   // int64[2], on the input's device
  MaybeTensor path;  // float32[N], uniform in [0, 1)
};

struct Epilogue {
  at::DimVector dim_order;
  Activation activation = {};
  double p = 0;
  double path_p = 0;
  bool scale_by_keep = true;

  static constexpr std::string_view kNames[] = {"none", "relu", "relu6",     "leaky_relu",
                                                "silu", "gelu", "gelu_tanh", "hardswish"};

  static Activation::Kind parse(std::string_view activation) {
    const auto found = std::ranges::find(kNames, activation);
    TORCH_CHECK_VALUE(found != std::end(kNames), "fastreg: unknown activation '", activation, "'");
    return static_cast<Activation::Kind>(found - kNames);
  }

  auto key() const {
    const std::vector<c10::IValue> order(dim_order.begin(), dim_order.end());
    return std::tuple(c10::ivalue::Tuple::create(order), int64_t{activation.kind}, activation.slope,
                      p, path_p, scale_by_keep);
  }

  // What a backward pass has to recompute. A mask that comes with a ReLU holds its gate.
  Activation recomputed_activation(bool has_mask) const {
    return has_mask && activation.is_gate() ? Activation{} : activation;
  }

  void check(const Check& check, const MaybeTensor& residual) const {
    TORCH_CHECK_VALUE(p >= 0 && p <= 1 && path_p >= 0 && path_p <= 1, check.op,
                      ": probabilities must be in [0, 1], got ", p, " and ", path_p);
    TORCH_CHECK_VALUE(path_p == 0 || check.x.dim() > 0, check.op,
                      ": dropping samples needs an input with a batch dimension");
    if (!has(residual)) return;
    check.floating("residual", *residual);
    check.broadcasts("residual", *residual, "the input's", check.x.sym_sizes());
  }

  Draws draw(const Tensor& x, const MaybeGenerator& generator) const {
    Draws draws;
    if (x.sym_numel() == 0) return draws;
    if (generator && (p > 0 || path_p > 0)) check_repeatable(*generator);
    if (path_p > 0 && x.is_cpu() && !at::isTensorSubclassLike(x)) {  // as rand, but sooner
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      draws.path = allocate(x, at::kFloat, x.sym_size(0)).uniform_(0, 1, generator);
    } else if (path_p > 0) {
      // The overloads with a generator take no symbolic sizes.
      const auto options = x.options().dtype(at::kFloat);
      draws.path = generator ? at::rand({x.size(0)}, generator, options)
                             : at::rand_symint(x.sym_size(0), options);
    }
    if (p > 0) draws.key = draw_key(x, generator);
    return draws;
  }

  // The rest is for kernel ops with real tensors that have elements.

  Mask forward_mask(const Check& check, const Tensor& bits, const Tensor& key, bool gate) const {
    Mask mask{writable<uint8_t>(bits), p, p > 0, gate};
    if (mask.draw) mask.key = checked_key(check, key);
    return mask;
  }

  Mask backward_mask(const Check& check, const Tensor& bits) const {
    TORCH_CHECK(p == 0 || bits.defined(), check.op, ": p > 0 needs a mask");
    if (bits.defined()) check.exactly("mask", bits, mask_bytes(check.x), at::kByte);
    return {.bits = const_cast<uint8_t*>(readable<uint8_t>(bits)),
            .p = p,
            .gate = bits.defined() && activation.is_gate()};
  }

  DropPath drop_path(const Check& check, const Layout& layout, const Tensor& uniform) const {
    if (path_p == 0) return {};
    TORCH_CHECK(uniform.defined(), check.op, ": path_p > 0 needs a draw for each sample");
    check.exactly("path", uniform, check.x.sym_size(0), at::kFloat);
    return {readable<float>(uniform), layout.axis(0), path_p,
            scale_by_keep ? keep_scale(path_p) : 1};
  }

  static c10::SymInt mask_bytes(const Tensor& x) { return (x.sym_numel() + 7) / 8; }

  // Its storage ends on a whole word, which a GPU's atomics need.
  static Tensor empty_mask(const Tensor& x, bool needed) {
    if (!needed) return {};
    const c10::SymInt bytes = mask_bytes(x);
    if (x.is_meta() || bytes % 4 == 0) return allocate(x, at::kByte, bytes);
    Tensor bits = allocate(x, at::kByte, bytes + 3);
    bits.unsafeGetTensorImpl()->set_sizes_contiguous({bytes.expect_int()});
    return bits;
  }
};

// A function takes its epilogue first, and its schema ends in the epilogue's fields.
template <class Result, class... Own, Result (*kFunction)(const Epilogue&, Own...)>
struct Flat<kFunction> {
  static constexpr const char* kMoreArguments =
      ", int[] dim_order=[], str activation='none', float slope=0., float p=0., float path_p=0., "
      "bool scale_by_keep=True";

  static Result flat(Own... own, at::IntArrayRef dim_order, std::string_view activation,
                     double slope, double p, double path_p, bool scale_by_keep) {
    const Epilogue epilogue{.dim_order = at::DimVector(dim_order),
                            .activation = {Epilogue::parse(activation), slope},
                            .p = p,
                            .path_p = path_p,
                            .scale_by_keep = scale_by_keep};
    return kFunction(epilogue, std::forward<Own>(own)...);
  }
  static constexpr auto kFlat = flat;

  template <class Op>
  static Result call(const Op& op, const Epilogue& e, Own... own) {
    return op.call(std::forward<Own>(own)..., e.dim_order, Epilogue::kNames[e.activation.kind],
                   e.activation.slope, e.p, e.path_p, e.scale_by_keep);
  }
};

// The dtype of x + other, by torch's promotion.
inline at::ScalarType promoted(const Tensor& x, at::ScalarType type, const MaybeTensor& other) {
  if (!has(other) || (other->dim() == 0 && x.dim() > 0)) return type;
  return at::promote_types(type, other->scalar_type());
}

}  // namespace fastreg::ops
