// y = residual + drop_path(dropout(activation(x + bias)))
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "ops/epilogue.h"

namespace fastreg::ops {
namespace dropout_op {

// As users call it.
const char* name_of(const Epilogue& e) {
  return e.path_p > 0 && e.p == 0 ? "fastreg.drop_path" : "fastreg.dropout";
}

void check_arguments(const Check& check, const MaybeTensor& bias, const MaybeTensor& residual,
                     const Epilogue& e) {
  check.floating("input", check.x);
  check.along("bias", bias, -1);
  e.check(check, residual);
}

at::ScalarType result_type(const Tensor& x, const MaybeTensor& bias, const MaybeTensor& residual) {
  return promoted(x, promoted(x, x.scalar_type(), bias), residual);
}

// Kernels read 16-bit x beside a float32 result, as under autocast. Other mixtures cast x first.
at::ScalarType kernel_input_type(at::ScalarType x, at::ScalarType y) {
  return is_16_bit(x) && y == at::kFloat ? x : y;
}

// Writes into `y` if that is defined. The mask records a ReLU's gate only `for_backward`.
std::tuple<Tensor, Tensor> run_forward(const Tensor& x, const MaybeTensor& bias,
                                       const MaybeTensor& residual, const Draws& draws,
                                       const Epilogue& e, bool for_backward, Tensor y) {
  const Check check{name_of(e), x};
  check_arguments(check, bias, residual, e);
  const Layout layout(x, e.dim_order);
  const at::ScalarType type = result_type(x, bias, residual);
  if (!y.defined()) y = layout.empty(type);
  const bool gate = for_backward && e.activation.is_gate();
  const Tensor bits = Epilogue::empty_mask(x, e.p > 0 || gate);
  if (x.is_meta() || x.numel() == 0) return {y, bits};

  Launcher launcher(x.device());
  const bool reads_gaps = launcher.backend_of(&Backend::dropout_forward).reads_gaps;
  const auto [dense_x, gaps] =
      layout.arrange(x, kernel_input_type(x.scalar_type(), type), y, reads_gaps);
  const DenseInput dense_residual = layout.arrange(residual, type);
  const DenseInput dense_bias = contiguous(bias);
  const DenseInput path = contiguous(draws.path);
  const DenseInput key = contiguous(draws.key);
  const Array y_array = output(y);  // first: a copy-on-write x moves when it is y too
  launcher.run(&Backend::dropout_forward,
               {.numel = x.numel(),
                .x = input(*dense_x),
                .bias = input(*dense_bias),
                .bias_axis = has(bias) ? layout.axis(x.dim() - 1) : Axis{},
                .activation = e.activation,
                .mask = e.forward_mask(check, bits, *key, gate),
                .path = e.drop_path(check, layout, *path),
                .residual = input(*dense_residual),
                .y = y_array,
                .gaps = gaps});
  return {y, bits};
}

std::tuple<Tensor, Tensor> forward(const Epilogue& e, const Tensor& x, const MaybeTensor& bias,
                                   const MaybeTensor& residual, const MaybeTensor& key,
                                   const MaybeTensor& path, bool for_backward) {
  return run_forward(x, bias, residual, {key, path}, e, for_backward, /*y=*/{});
}

// Returns the gradients of x, in `x_type`, and of the bias if `bias_type` is given.
std::tuple<Tensor, Tensor> backward(const Epilogue& e, const Tensor& grad, const MaybeTensor& x,
                                    const MaybeTensor& bias, const MaybeTensor& mask,
                                    const MaybeTensor& path, at::ScalarType x_type,
                                    std::optional<at::ScalarType> bias_type) {
  const Check check{"fastreg.apply_mask", grad};
  const Layout layout(grad, e.dim_order);
  const Tensor grad_x = layout.empty(kernel_input_type(x_type, grad.scalar_type()));
  TORCH_CHECK(!bias_type || grad.dim() > 0, check.op, ": a bias needs at least one dimension");
  const Tensor grad_bias = bias_type ? allocate(grad, *bias_type, grad.sym_size(-1)) : Tensor();
  check_arguments(check, bias, std::nullopt, e);
  if (bias_type) check_arguments(check, grad_bias, std::nullopt, e);
  const Activation recomputed = e.recomputed_activation(has(mask));
  TORCH_CHECK(has(x) || !recomputed.kind, check.op, ": an activation needs the forward input");
  if (has(x)) check.exactly("x", *x, grad.sym_sizes(), x_type);
  if (grad.is_meta()) return {grad_x, grad_bias};
  if (grad.numel() == 0) return {grad_x, zeroed(grad_bias)};

  Launcher launcher(grad.device());
  const bool reads_gaps =
      launcher.backend_of(&Backend::dropout_backward).reads_gaps && !recomputed.kind && !bias_type;
  const auto [dense_grad, gaps] = layout.arrange(grad, grad.scalar_type(), grad_x, reads_gaps);
  const DenseInput dense_x = layout.arrange(x, grad_x.scalar_type());
  const DenseInput dense_bias = contiguous(bias);
  const DenseInput bits = contiguous(mask);
  const DenseInput uniform = contiguous(path);
  launcher.run(&Backend::dropout_backward,
               {.numel = grad.numel(),
                .grad_y = input(*dense_grad),
                .x = input(*dense_x),
                .bias = input(*dense_bias),
                .bias_axis = has(bias) || bias_type ? layout.axis(grad.dim() - 1) : Axis{},
                .activation = recomputed,
                .mask = e.backward_mask(check, *bits),
                .path = e.drop_path(check, layout, *uniform),
                .grad_x = output(grad_x),
                .grad_bias = output(grad_bias),
                .gaps = gaps});
  return {grad_x, grad_bias};
}

// A copy of a vector, with no history. On a CPU, clone() would cost a fifth of a small call.
Tensor snapshot(const Tensor& vector) {
  if (!vector.is_cpu() || at::isTensorSubclassLike(vector) || is_lazy(vector) ||
      !vector.is_contiguous() || vector.numel() == 0) {
    const at::NoGradGuard no_grad;
    return vector.clone();
  }
  Tensor copy = allocate(vector, vector.scalar_type(), vector.sym_sizes());
  std::memcpy(copy.mutable_data_ptr(), readable(vector), vector.nbytes());
  return copy;
}

struct Backward {
  static constexpr const char* kName = "fastreg::DropoutBackward";
  static constexpr size_t kOutputs = 1, kInputs = 3, kSaved = 4;

  Epilogue epilogue;
  at::ScalarType x_type;
  at::ScalarType bias_type;

  auto key() const { return std::tuple(epilogue.key(), x_type, bias_type); }

  static void attach(const Epilogue& e, const Tensor& y, const Tensor& x, const MaybeTensor& bias,
                     const MaybeTensor& residual, TensorRef mask, const MaybeTensor& path) {
    const bool recomputes = e.activation.is_curve();
    // torch would save the sum, and so let the bias change before the backward pass.
    const Tensor bias_copy = recomputes && has(bias) ? snapshot(*bias) : Tensor();
    BackwardNode<Backward>::attach({.epilogue = e,
                                    .x_type = x.scalar_type(),
                                    .bias_type = (has(bias) ? *bias : x).scalar_type()},
                                   {.outputs = {y},
                                    .inputs = {x, bias, residual},
                                    .saved = {only_if(recomputes, x), bias_copy, mask, path}});
  }

  variable_list backward(const BackwardCall<kInputs, kSaved>& call) const {
    const Tensor& grad = call.grads[0];
    const auto [x_wanted, bias_wanted, residual_wanted] = call.wanted;
    variable_list result(kInputs);
    // The engine casts the residual's gradient, and sums it over broadcast dimensions.
    if (residual_wanted) result[2] = grad;
    if (!grad.defined() || !(x_wanted || bias_wanted)) return result;

    const auto& [x, bias_copy, mask, path] = call.saved;
    const bool differentiable = needs_reference(grad);
    const MaybeTensor bias =
        bias_copy && differentiable ? with_gradient_edge(*bias_copy, call.edges[1]) : bias_copy;
    Epilogue e = epilogue;
    if (!x && !mask && !at::isTensorSubclassLike(grad) && grad.is_non_overlapping_and_dense()) {
      // Nothing saved has a layout, so the gradient keeps its own.
      std::ranges::stable_sort(e.dim_order, std::greater(),
                               [&](int64_t dim) { return grad.stride(dim); });
    }
    auto [grad_x, grad_bias] = KernelOp<dropout_op::backward>::call_backward(
        differentiable, e, grad, x, bias, mask, path, x_type,
        bias_wanted ? std::optional(bias_type) : std::nullopt);
    if (x_wanted) result[0] = std::move(grad_x);
    if (bias_wanted) result[1] = std::move(grad_bias);
    return result;
  }
};

// Returns y and the mask.
std::tuple<Tensor, Tensor> compute(const Epilogue& e, const Tensor& x, const MaybeTensor& bias,
                                   const MaybeTensor& residual, const MaybeGenerator& generator) {
  check_arguments({name_of(e), x}, bias, residual, e);  // before the generator moves
  const Draws draws = e.draw(x, generator);
  const bool for_backward = needs_grad({x, bias, residual});
  auto result = KernelOp<forward>::call(e, x, bias, residual, draws.key, draws.path, for_backward);
  const auto& [y, mask] = result;
  if (for_backward) Backward::attach(e, y, x, bias, residual, mask, draws.path);
  return result;
}

Tensor dropout(const Epilogue& e, const Tensor& x, const MaybeTensor& bias,
               const MaybeTensor& residual, MaybeGenerator generator) {
  return std::get<0>(compute(e, x, bias, residual, generator));
}

// Eager mode only: a schema that returns its mutated input does not compile.
Tensor dropout_(const Epilogue& e, const Tensor& x, const MaybeTensor& bias,
                const MaybeTensor& residual, MaybeGenerator generator) {
  check_arguments({name_of(e), x}, bias, residual, e);
  const bool for_backward = needs_grad({x, bias, residual});
  torch::autograd::check_inplace(x, for_backward);
  const auto in_the_way = [&](const MaybeTensor& t) {
    return has(t) && (t->is_alias_of(x) || is_lazy(*t));
  };
  if (at::isTensorSubclassLike(x) || is_lazy(x) || x.is_inference() || e.activation.kind ||
      in_the_way(bias) || in_the_way(residual) ||
      result_type(x, bias, residual) != x.scalar_type() || !Layout(x, e.dim_order).holds(x)) {
    return x.copy_(dropout(e, x, bias, residual, generator));
  }
  const Draws draws = e.draw(x, generator);
  const auto [y, mask] = run_forward(x, bias, residual, draws, e, for_backward, x.tensor_data());
  // A view renews its history when it sees a new version, so the version must change after the old
  // history has been read.
  if (for_backward) Backward::attach(e, y, x, bias, residual, mask, draws.path);
  torch::autograd::increment_version(x);
  if (for_backward) {
    torch::autograd::impl::rebase_history(x, torch::autograd::impl::gradient_edge(y));
  }
  return x;
}

std::tuple<Tensor, Tensor> dropout_with_mask(const Tensor& x, at::IntArrayRef dim_order, double p,
                                             MaybeGenerator generator) {
  const Epilogue e{.dim_order = at::DimVector(dim_order), .p = p};
  return compute(e, x, /*bias=*/{}, /*residual=*/{}, generator);
}

// Dropout is its own adjoint, so its backward kernel applies a mask that exists.
Tensor apply_mask(const Tensor& x, const MaybeTensor& mask, c10::SymIntArrayRef shape,
                  at::IntArrayRef dim_order, double p) {
  TORCH_CHECK(x.sym_sizes() == shape, "fastreg.apply_mask: input must have the mask's shape (",
              c10::Join(", ", shape), "), got (", c10::Join(", ", x.sym_sizes()), ")");
  const Epilogue e{.dim_order = at::DimVector(dim_order), .p = p};
  const MaybeTensor none;
  Tensor y = std::get<0>(KernelOp<backward>::call(e, /*grad=*/x, /*x=*/none, /*bias=*/none, mask,
                                                  /*path=*/none, x.scalar_type(),
                                                  /*bias_type=*/std::nullopt));
  if (needs_grad({x}))
    Backward::attach(e, y, x, /*bias=*/none, /*residual=*/none, mask, /*path=*/none);
  return y;
}

TORCH_LIBRARY_FRAGMENT(fastreg, library) {
  constexpr auto kKernel = &Backend::dropout_forward;
  define_op<dropout, kKernel>(
      library,
      {.name = "dropout",
       .arguments = "Tensor x, Tensor? bias=None, Tensor? residual=None, Generator? generator=None",
       .results = "Tensor"},
      {at::Tag::nondeterministic_seeded});
  define_eager<Flat<dropout_>::kFlat, kKernel>("dropout_", /*schema_name=*/"dropout");
  define_op<dropout_with_mask, kKernel>(
      library,
      {.name = "dropout_with_mask",
       .arguments = "Tensor x, int[] dim_order, float p, Generator? generator=None",
       .results = "(Tensor, Tensor)"},
      {at::Tag::nondeterministic_seeded});
  define_op<apply_mask, kKernel>(
      library, {.name = "apply_mask",
                .arguments = "Tensor x, Tensor? mask, SymInt[] shape, int[] dim_order, float p",
                .results = "Tensor"});
  KernelOp<forward>::define(
      library, {.name = "_dropout_forward",
                .arguments = "Tensor x, Tensor? bias, Tensor? residual, Tensor? key, Tensor? path, "
                             "bool for_backward",
                .results = "(Tensor, Tensor)"});
  KernelOp<backward>::define_backward(
      library, {.name = "_dropout_backward",
                .arguments = "Tensor grad, Tensor? x, Tensor? bias, Tensor? mask, Tensor? path, "
                             "ScalarType x_type, ScalarType? bias_type",
                .results = "(Tensor, Tensor)"});
}

}  // namespace dropout_op
}  // namespace fastreg::ops
