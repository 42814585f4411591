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

bool has_mask(const Epilogue& e) { return e.p > 0 || e.parsed_activation().is_gate(); }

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

  const Tensor dense_x = layout.arrange(x, kernel_input_type(x.scalar_type(), type));
  const Tensor dense_residual = layout.arrange(residual, type);
  const Tensor dense_bias = contiguous(bias), path = contiguous(draws.path),
               key = contiguous(draws.key);
  const Array y_array = output(y);  // first: a copy-on-write x moves when it is y too
  Launcher(x.device())
      .run(&Backend::dropout_forward, {.numel = x.numel(),
                                       .x = input(dense_x),
                                       .bias = input(dense_bias),
                                       .bias_axis = has(bias) ? layout.axis(x.dim() - 1) : Axis{},
                                       .activation = activation,
                                       .mask = e.forward_mask(check, bits, key, gate),
                                       .path = e.drop_path(check, layout, path),
                                       .residual = input(dense_residual),
                                       .y = y_array});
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
  const Tensor grad_bias =
      empty_vector(grad, bias_type.value_or(x_type), bias_type ? grad.sym_size(-1) : 0);
  check_arguments(check, bias, std::nullopt, e);
  if (bias_type) check_arguments(check, grad_bias, std::nullopt, e);
  const Activation parsed = e.parsed_activation();
  TORCH_CHECK(has(x) || !parsed.kind, check.op, ": an activation needs the forward input");
  if (has(x)) check.exactly("x", *x, grad.sym_sizes(), x_type);
  if (grad.is_meta()) return {grad_x, grad_bias};
  if (grad.numel() == 0) return {grad_x, grad_bias.zero_()};

  const Tensor dense_grad = layout.arrange(grad, grad.scalar_type());
  const Tensor dense_x = layout.arrange(x, grad_x.scalar_type());
  const Tensor dense_bias = contiguous(bias), bits = contiguous(mask), uniform = contiguous(path);
  Launcher(grad.device())
      .run(&Backend::dropout_backward,
           {.numel = grad.numel(),
            .grad_y = input(dense_grad),
            .x = input(dense_x),
            .bias = input(dense_bias),
            .bias_axis = has(bias) || bias_type ? layout.axis(grad.dim() - 1) : Axis{},
            .activation = parsed,
            .mask = e.backward_mask(check, bits),
            .path = e.drop_path(check, layout, uniform),
            .grad_x = output(grad_x),
            .grad_bias = output(grad_bias)});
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

struct Result {
  Tensor y;
  MaybeTensor mask, path;
  Epilogue e;
};

MaybeTensor if_used(const Tensor& mask, const Epilogue& e) {
  return has_mask(e) ? maybe(mask) : std::nullopt;
}

// Attaches the history to a result that is already computed.
struct Dropout : torch::autograd::Function<Dropout> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x, const MaybeTensor& bias,
                        const MaybeTensor& residual, Result result) {
    const Activation activation = result.e.parsed_activation();
    const bool recompute = activation.kind && !activation.is_gate();

    if (!recompute) result.e.activation = "none";
    result.e.save(ctx, x.scalar_type(),
                  has(bias) ? c10::IValue(bias->scalar_type()) : c10::IValue(), has(residual));
    ctx->save_for_backward({recompute ? x : Tensor(), recompute && has(bias) ? *bias : Tensor(),
                            result.mask.value_or(Tensor()), result.path.value_or(Tensor())});
    return result.y;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    static const auto reference =
        find_op<decltype(dropout_op::backward)>("fastreg::_dropout_backward_reference");
    const Tensor& grad = grads[0];
    at::DimVector order;
    const auto [e, own] = Epilogue::restore(ctx, order);
    const at::ScalarType x_type = own[0].toScalarType();
    auto bias_type = own[1].toOptional<at::ScalarType>();
    const bool has_residual = own[2].toBool();
    const auto [x_wanted, bias_wanted, residual_wanted] =
        wanted_gradients<3>(ctx, {true, bias_type.has_value(), has_residual});
    // The engine casts the residual's gradient, and sums it over broadcast dimensions.
    variable_list result{{}, {}, residual_wanted ? grad : Tensor(), {}};
    if (!x_wanted && !bias_wanted) return result;
    if (!bias_wanted) bias_type.reset();

    const variable_list saved = ctx->get_saved_variables();
    if (!saved[0].defined() && !saved[2].defined() && !at::isTensorSubclassLike(grad) &&
        grad.is_non_overlapping_and_dense()) {
      // Nothing saved has a layout, so the gradient keeps its own.
      std::ranges::stable_sort(order, std::greater(),
                               [&](int64_t dim) { return grad.stride(dim); });
    }
    const auto [grad_x, grad_bias] = call_backward(
        backward_op(), reference, grad, maybe(saved[0]), maybe(saved[1]), maybe(saved[2]),
        maybe(saved[3]), x_type, bias_type, FASTREG_EPILOGUE_FIELDS(e.));
    if (x_wanted) result[0] = grad_x;
    if (bias_wanted) result[1] = grad_bias;
    return result;
  }
};

}  // namespace dropout_op
}  // namespace fastreg::ops

FASTREG_LEAN_NODE(fastreg::ops::dropout_op::Dropout)

namespace fastreg::ops {

namespace dropout_op {

Result compute(const Tensor& x, const MaybeTensor& bias, const MaybeTensor& residual,
               const Epilogue& e, const MaybeGenerator& generator) {
  check_arguments({"fastreg.dropout", x}, bias, residual, e);  // before the generator moves
  const Draws draws = e.draw(x, generator);
  const bool history = needs_grad(maybe(x), bias, residual);
  auto [y, mask] = call_kernel(forward_op(), x, bias, residual, draws.key, draws.path, history,
                               FASTREG_EPILOGUE_FIELDS(e.));
  if (history) {
    y = Dropout::apply(x, bias, residual, Result{y, if_used(mask, e), draws.path, e});
  }
  return {y, mask, draws.path, e};
}

Epilogue mask_only(at::IntArrayRef dim_order, double p) {
  return {dim_order, "none", 0, p, 0, true};
}

}  // namespace dropout_op

Tensor dropout(const Tensor& x, const MaybeTensor& bias, const MaybeTensor& residual,
               FASTREG_EPILOGUE_PARAMETERS, MaybeGenerator generator) {
  return dropout_op::compute(x, bias, residual, {FASTREG_EPILOGUE_FIELDS()}, generator).y;
}

Tensor dropout_(const Tensor& x, const MaybeTensor& bias, const MaybeTensor& residual,
                FASTREG_EPILOGUE_PARAMETERS, MaybeGenerator generator) {
  using namespace dropout_op;
  const Epilogue e{FASTREG_EPILOGUE_FIELDS()};
  check_arguments({"fastreg.dropout", x}, bias, residual, e);
  const bool history = needs_grad(maybe(x), bias, residual);
  torch::autograd::check_inplace(x, history);
  const auto in_the_way = [&](const MaybeTensor& t) {
    return has(t) && (t->is_alias_of(x) || t->is_neg());
  };
  if (at::isTensorSubclassLike(x) || x.is_neg() || x.is_inference() || e.parsed_activation().kind ||
      in_the_way(bias) || in_the_way(residual) ||
      result_type(x, bias, residual) != x.scalar_type() || !Layout(x, dim_order).holds(x)) {
    return x.copy_(compute(x, bias, residual, e, generator).y);
  }
  const Draws draws = e.draw(x, generator);
  const auto [y, mask] = run_forward(x, bias, residual, draws, e, history, x.tensor_data());
  // What mark_dirty does, which compiled autograd rejects. A view renews its history when it sees
  // a new version, so the version must change after the old history has been read.
  const Tensor tracked =
      history ? Dropout::apply(x, bias, residual, Result{y, if_used(mask, e), draws.path, e})
              : Tensor();
  torch::autograd::increment_version(x);
  if (history) {
    torch::autograd::impl::rebase_history(x, torch::autograd::impl::gradient_edge(tracked));
  }
  return x;
}

std::tuple<Tensor, Tensor> dropout_with_mask(const Tensor& x, at::IntArrayRef dim_order, double p,
                                             MaybeGenerator generator) {
  const auto result =
      dropout_op::compute(x, {}, {}, dropout_op::mask_only(dim_order, p), generator);
  return {result.y, *result.mask};
}

// Dropout is its own adjoint, so its backward kernel applies a mask that exists.
Tensor apply_mask(const Tensor& x, const Tensor& mask, at::IntArrayRef dim_order, double p) {
  using namespace dropout_op;
  const Epilogue e = mask_only(dim_order, p);
  const MaybeTensor none;
  const Tensor y =
      std::get<0>(call_kernel(backward_op(), x, none, none, mask, none, x.scalar_type(),
                              std::nullopt, FASTREG_EPILOGUE_FIELDS(e.)));
  return needs_grad(maybe(x)) ? Dropout::apply(x, none, none, Result{y, mask, none, e}) : y;
}

TORCH_LIBRARY_FRAGMENT(fastreg, m) {
  m.def("dropout(Tensor x, Tensor? bias, Tensor? residual, " FASTREG_EPILOGUE_SCHEMA
        ", Generator? generator) -> Tensor",
        &dropout, {at::Tag::nondeterministic_seeded});
  m.def(
      "dropout_with_mask(Tensor x, int[] dim_order, float p, Generator? generator) -> "
      "(Tensor, Tensor)",
      &dropout_with_mask, {at::Tag::nondeterministic_seeded});
  m.def("apply_mask(Tensor x, Tensor mask, int[] dim_order, float p) -> Tensor", &apply_mask);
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
