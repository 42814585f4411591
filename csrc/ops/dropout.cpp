// y = residual + drop_path(dropout(activation(x + bias)))
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "ops/dispatch.h"
#include "ops/ops.h"

namespace fastreg::ops {
namespace dropout_op {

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
  const Check check{"fastreg.dropout", x};
  check_arguments(check, bias, residual, e);
  const Layout layout(x, e.dim_order);
  const Activation activation = e.parsed_activation();
  const at::ScalarType type = result_type(x, bias, residual);
  if (!y.defined()) y = layout.empty(type);
  const bool gate = for_backward && activation.is_gate();
  const Tensor bits = Epilogue::empty_mask(x, e.p > 0 || gate);
  if (x.is_meta() || x.numel() == 0) return {y, bits};

  Launcher launcher(x.device());
  const auto [dense_x, gaps] =
      layout.arrange(x, kernel_input_type(x.scalar_type(), type), y, launcher.reads_gaps());
  const Held dense_residual = layout.arrange(residual, type);
  const Held dense_bias = contiguous(bias), path = contiguous(draws.path),
             key = contiguous(draws.key);
  const Array y_array = output(y);  // first: a copy-on-write x moves when it is y too
  launcher.run(&Backend::dropout_forward,
               {.numel = x.numel(),
                .x = input(*dense_x),
                .bias = input(*dense_bias),
                .bias_axis = has(bias) ? layout.axis(x.dim() - 1) : Axis{},
                .activation = activation,
                .mask = e.forward_mask(check, bits, *key, gate),
                .path = e.drop_path(check, layout, *path),
                .residual = input(*dense_residual),
                .y = y_array,
                .gaps = gaps});
  return {y, bits};
}

std::tuple<Tensor, Tensor> forward(const Tensor& x, const MaybeTensor& bias,
                                   const MaybeTensor& residual, const MaybeTensor& key,
                                   const MaybeTensor& path, bool for_backward,
                                   FASTREG_EPILOGUE_PARAMETERS) {
  return run_forward(x, bias, residual, {key, path}, {FASTREG_EPILOGUE_FIELDS()}, for_backward, {});
}

// Returns the gradients of x, in `x_type`, and of the bias if `bias_type` is given.
std::tuple<Tensor, Tensor> backward(const Tensor& grad, const MaybeTensor& x,
                                    const MaybeTensor& bias, const MaybeTensor& mask,
                                    const MaybeTensor& path, at::ScalarType x_type,
                                    std::optional<at::ScalarType> bias_type,
                                    FASTREG_EPILOGUE_PARAMETERS) {
  const Epilogue e{FASTREG_EPILOGUE_FIELDS()};
  const Check check{"fastreg.apply_mask", grad};
  const Layout layout(grad, dim_order);
  const Tensor grad_x = layout.empty(kernel_input_type(x_type, grad.scalar_type()));
  TORCH_CHECK(!bias_type || grad.dim() > 0, check.op, ": a bias needs at least one dimension");
  const Tensor grad_bias = bias_type ? allocate(grad, *bias_type, grad.sym_size(-1)) : Tensor();
  check_arguments(check, bias, std::nullopt, e);
  if (bias_type) check_arguments(check, grad_bias, std::nullopt, e);
  const Activation parsed = e.recomputed_activation(has(mask));
  TORCH_CHECK(has(x) || !parsed.kind, check.op, ": an activation needs the forward input");
  if (has(x)) check.exactly("x", *x, grad.sym_sizes(), x_type);
  if (grad.is_meta()) return {grad_x, grad_bias};
  if (grad.numel() == 0) return {grad_x, zeroed(grad_bias)};

  Launcher launcher(grad.device());
  const auto [dense_grad, gaps] = layout.arrange(
      grad, grad.scalar_type(), grad_x, launcher.reads_gaps() && !parsed.kind && !bias_type);
  const Held dense_x = layout.arrange(x, grad_x.scalar_type());
  const Held dense_bias = contiguous(bias), bits = contiguous(mask), uniform = contiguous(path);
  launcher.run(&Backend::dropout_backward,
               {.numel = grad.numel(),
                .grad_y = input(*dense_grad),
                .x = input(*dense_x),
                .bias = input(*dense_bias),
                .bias_axis = has(bias) || bias_type ? layout.axis(grad.dim() - 1) : Axis{},
                .activation = parsed,
                .mask = e.backward_mask(check, *bits),
                .path = e.drop_path(check, layout, *uniform),
                .grad_x = output(grad_x),
                .grad_bias = output(grad_bias),
                .gaps = gaps});
  return {grad_x, grad_bias};
}

const auto& forward_op() {
  static const auto op = find_op<decltype(forward)>("fastreg::_dropout_forward");
  return op;
}

const auto& backward_op() {
  static const auto op = find_op<decltype(backward)>("fastreg::_dropout_backward");
  return op;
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
  static constexpr size_t kInputs = 3, kSaved = 4;

  static void attach(const Tensor& y, const Tensor& x, const MaybeTensor& bias,
                     const MaybeTensor& residual, TensorRef mask, const MaybeTensor& path,
                     const Epilogue& e) {
    const bool recomputes = e.parsed_activation().is_curve();
    // torch would save the sum, and so let the bias change before the backward pass.
    const Tensor bias_copy = recomputes && has(bias) ? snapshot(*bias) : Tensor();
    History<Backward>::attach(y, {x, bias, residual},
                              {only_if(recomputes, x), bias_copy, mask, path},
                              e.save(x.scalar_type(), (has(bias) ? *bias : x).scalar_type()));
  }

  static variable_list backward(const Tensor& grad, std::array<bool, kInputs> wanted,
                                const std::array<MaybeTensor, kSaved>& saved,
                                at::ArrayRef<c10::IValue> options, const edge_list& edges) {
    static const auto reference =
        find_op<decltype(dropout_op::backward)>("fastreg::_dropout_backward_reference");
    const auto [x_wanted, bias_wanted, residual_wanted] = wanted;
    variable_list result(kInputs);
    // The engine casts the residual's gradient, and sums it over broadcast dimensions.
    if (residual_wanted) result[2] = grad;
    if (!grad.defined() || !(x_wanted || bias_wanted)) return result;

    const auto& [x, bias_copy, mask, path] = saved;
    const MaybeTensor bias =
        bias_copy && needs_reference(grad) ? with_gradient_edge(*bias_copy, edges[1]) : bias_copy;
    at::DimVector order;
    const Epilogue e = Epilogue::restore(options.slice(2), order);
    if (!x && !mask && !at::isTensorSubclassLike(grad) && grad.is_non_overlapping_and_dense()) {
      // Nothing saved has a layout, so the gradient keeps its own.
      std::ranges::stable_sort(order, std::greater(),
                               [&](int64_t dim) { return grad.stride(dim); });
    }
    std::tie(result[0], result[1]) = call_backward(
        backward_op(), reference, grad, x, bias, mask, path, options[0].toScalarType(),
        bias_wanted ? std::optional(options[1].toScalarType()) : std::nullopt,
        FASTREG_EPILOGUE_FIELDS(e.));
    if (!x_wanted) result[0].reset();
    if (!bias_wanted) result[1].reset();
    return result;
  }
};

// Returns y and the mask.
std::tuple<Tensor, Tensor> compute(const Tensor& x, const MaybeTensor& bias,
                                   const MaybeTensor& residual, const Epilogue& e,
                                   const MaybeGenerator& generator) {
  check_arguments({"fastreg.dropout", x}, bias, residual, e);  // before the generator moves
  const Draws draws = e.draw(x, generator);
  const bool history = needs_grad({x, bias, residual});
  auto result = call_kernel(forward_op(), x, bias, residual, draws.key, draws.path, history,
                            FASTREG_EPILOGUE_FIELDS(e.));
  const auto& [y, mask] = result;
  if (history) Backward::attach(y, x, bias, residual, mask, draws.path, e);
  return result;
}

Epilogue mask_only(at::IntArrayRef dim_order, double p) {
  return {dim_order, "none", 0, p, 0, true};
}

}  // namespace dropout_op

Tensor dropout(const Tensor& x, const MaybeTensor& bias, const MaybeTensor& residual,
               FASTREG_EPILOGUE_PARAMETERS, MaybeGenerator generator) {
  return std::get<0>(
      dropout_op::compute(x, bias, residual, {FASTREG_EPILOGUE_FIELDS()}, generator));
}

Tensor dropout_(const Tensor& x, const MaybeTensor& bias, const MaybeTensor& residual,
                FASTREG_EPILOGUE_PARAMETERS, MaybeGenerator generator) {
  using namespace dropout_op;
  const Epilogue e{FASTREG_EPILOGUE_FIELDS()};
  check_arguments({"fastreg.dropout", x}, bias, residual, e);
  const bool history = needs_grad({x, bias, residual});
  torch::autograd::check_inplace(x, history);
  const auto in_the_way = [&](const MaybeTensor& t) {
    return has(t) && (t->is_alias_of(x) || is_lazy(*t));
  };
  if (at::isTensorSubclassLike(x) || is_lazy(x) || x.is_inference() || e.parsed_activation().kind ||
      in_the_way(bias) || in_the_way(residual) ||
      result_type(x, bias, residual) != x.scalar_type() || !Layout(x, dim_order).holds(x)) {
    return x.copy_(std::get<0>(compute(x, bias, residual, e, generator)));
  }
  const Draws draws = e.draw(x, generator);
  const auto [y, mask] = run_forward(x, bias, residual, draws, e, history, x.tensor_data());
  // A view renews its history when it sees a new version, so the version must change after the old
  // history has been read.
  if (history) Backward::attach(y, x, bias, residual, mask, draws.path, e);
  torch::autograd::increment_version(x);
  if (history) {
    torch::autograd::impl::rebase_history(x, torch::autograd::impl::gradient_edge(y));
  }
  return x;
}

std::tuple<Tensor, Tensor> dropout_with_mask(const Tensor& x, at::IntArrayRef dim_order, double p,
                                             MaybeGenerator generator) {
  return dropout_op::compute(x, {}, {}, dropout_op::mask_only(dim_order, p), generator);
}

// Dropout is its own adjoint, so its backward kernel applies a mask that exists.
Tensor apply_mask(const Tensor& x, const MaybeTensor& mask, c10::SymIntArrayRef shape,
                  at::IntArrayRef dim_order, double p) {
  using namespace dropout_op;
  TORCH_CHECK(x.sym_sizes() == shape, "fastreg.apply_mask: input must have the mask's shape (",
              c10::Join(", ", shape), "), got (", c10::Join(", ", x.sym_sizes()), ")");
  const Epilogue e = mask_only(dim_order, p);
  const MaybeTensor none;
  Tensor y = std::get<0>(call_kernel(backward_op(), x, none, none, mask, none, x.scalar_type(),
                                     std::nullopt, FASTREG_EPILOGUE_FIELDS(e.)));
  if (needs_grad({x})) Backward::attach(y, x, none, none, mask, none, e);
  return y;
}

TORCH_LIBRARY_FRAGMENT(fastreg, m) {
  m.def("dropout(Tensor x, Tensor? bias, Tensor? residual, " FASTREG_EPILOGUE_SCHEMA
        ", Generator? generator) -> Tensor",
        &dropout, {at::Tag::nondeterministic_seeded});
  m.def(
      "dropout_with_mask(Tensor x, int[] dim_order, float p, Generator? generator) -> "
      "(Tensor, Tensor)",
      &dropout_with_mask, {at::Tag::nondeterministic_seeded});
  m.def("apply_mask(Tensor x, Tensor? mask, SymInt[] shape, int[] dim_order, float p) -> Tensor",
        &apply_mask);
  define_kernel(m, "_dropout_forward",
                "(Tensor x, Tensor? bias, Tensor? residual, Tensor? key, Tensor? "
                "path, bool for_backward, " FASTREG_EPILOGUE_SCHEMA ") -> (Tensor, Tensor)",
                TORCH_FN(dropout_op::forward));
  define_backward(m, "_dropout_backward",
                  "(Tensor grad, Tensor? x, Tensor? bias, Tensor? mask, Tensor? path, "
                  "ScalarType x_type, ScalarType? bias_type, " FASTREG_EPILOGUE_SCHEMA
                  ") -> (Tensor, Tensor)",
                  TORCH_FN(dropout_op::backward));
}

}  // namespace fastreg::ops
