// y = dropout(activation(drop_path(batch_norm(x)) + residual))
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/zeros_like.h>

#include "ops/collectives.h"
#include "ops/dispatch.h"
#include "ops/ops.h"

namespace fastreg::ops {
namespace batch_norm_op {

constexpr const char* kName = "fastreg.batch_norm";

void check_inputs(const Check& check, const MaybeTensor& weight, const MaybeTensor& bias,
                  const MaybeTensor& residual, const Epilogue& e) {
  check.floating("input", check.x);
  TORCH_CHECK(check.x.dim() >= 2, kName, ": input must have shape (N, C, ...), got ",
              check.x.sym_sizes());
  check.along("weight", weight, 1);
  check.along("bias", bias, 1);
  e.check(check, residual);
}

void check_statistics(const Check& check, const MaybeTensor& mean, const MaybeTensor& variance,
                      const MaybeTensor& batches, bool training, bool pooled, double eps) {
  const Tensor& x = check.x;
  TORCH_CHECK_VALUE(
      !training || pooled || x.sym_numel() == 0 || x.sym_numel() != x.sym_size(1), kName,
      ": Expected more than 1 value per channel when training, got input size ", x.sym_sizes());
  TORCH_CHECK_VALUE(training ? eps > 0 : eps >= 0, kName, ": eps must be ",
                    training ? "positive in training" : "non-negative", ", got ", eps);
  TORCH_CHECK(training || (has(mean) && has(variance)), kName,
              ": running_mean and running_var must be given in evaluation mode");
  TORCH_CHECK_VALUE(has(mean) == has(variance), kName,
                    ": running_mean and running_var must be given together");
  check.along("running_mean", mean, 1);
  check.along("running_var", variance, 1);
  if (has(batches)) check.exactly("num_batches_tracked", *batches, {}, at::kLong);
}

// Without the residual the activation's input cannot be recomputed, and a bit is cheaper to keep.
// Beside dropout's bit it is free.
bool gate_in_mask(const Epilogue& e, const MaybeTensor& residual) {
  return e.parsed_activation().is_gate() && (e.p > 0 || has(residual));
}

at::ScalarType arithmetic_type(at::ScalarType type) { return is_16_bit(type) ? at::kFloat : type; }

// The arguments that both passes read, dense, and alive until the launch.
struct Inputs {
  Held x, weight, bias, residual, path;

  Inputs(const Layout& layout, at::ScalarType type, const Tensor& x, const MaybeTensor& weight,
         const MaybeTensor& bias, const MaybeTensor& residual, const MaybeTensor& path,
         const Tensor& spare = {})
      : x(layout.arrange(x, type, spare)),
        weight(contiguous(weight)),
        bias(contiguous(bias)),
        residual(layout.arrange(residual, type)),
        path(contiguous(path)) {}

  BatchNorm describe(const Layout& layout, const Epilogue& e, bool training, Array statistics,
                     Mask mask, Pool pool) const {
    return {.numel = x->numel(),
            .channels = layout.axis(1),
            .training = training,
            .x = input(*x),
            .weight = input(*weight),
            .bias = input(*bias),
            .residual = input(*residual),
            .statistics = statistics,
            .activation = e.parsed_activation(),
            .mask = mask,
            .path = e.drop_path({kName, *x}, layout, *path),
            .pool = pool};
  }
};

Tensor empty_row(const Tensor& x, at::ScalarType type) {
  return allocate(x, type, {3, x.sym_size(1)});
}

// The saved statistics have three rows, which the weight and the bias follow where the backward
// pass recomputes an activation's input. The parameters themselves may have changed by then.
constexpr int64_t kWeightRow = 3, kBiasRow = 4;

int64_t saved_rows(bool with_affine) { return with_affine ? kBiasRow + 1 : kWeightRow; }

bool has_affine(const Tensor& statistics) {
  return statistics.dim() == 2 && statistics.sym_size(0) == saved_rows(true);
}

Array from_row(const Tensor& statistics, int64_t row) {
  Array array = input(statistics);
  array.data = static_cast<char*>(array.data) + row * statistics.size(1) * statistics.itemsize();
  return array;
}

// The counter to increment, if any. A batch that is recomputed was counted the first time.
int64_t* counter(const MaybeTensor& batches) {
  return has(batches) && !in_backward() ? writable<int64_t>(*batches) : nullptr;
}

// Counts the batch, and returns this rank's row of the forward pass; see Pool.
Tensor moments(const Tensor& x, const MaybeTensor& batches, at::IntArrayRef dim_order) {
  const Epilogue e{dim_order, "none", 0, 0, 0, true};
  const Check check{kName, x};
  check_inputs(check, {}, {}, {}, e);
  check_statistics(check, {}, {}, batches, true, true, 1);
  const Layout layout(x, dim_order);
  const Tensor own = empty_row(x, at::kDouble);
  if (x.is_meta()) return own;
  if (x.numel() == 0) {
    if (counter(batches)) batches->add_(1);
    return own.zero_();
  }
  const Inputs inputs(layout, x.scalar_type(), x, {}, {}, {}, {});
  BatchNormForward call{inputs.describe(layout, e, true, {}, {}, {writable<double>(own)})};
  call.batches = counter(batches);
  call.eps = 1;
  Launcher(x.device()).run(&Backend::batch_norm_forward, call);
  return own;
}

// Returns y, the statistics and the mask. Evaluation passes `fixed_mean` and `fixed_var`, which
// the schema does not declare as written; training passes the running ones, if it has any.
// `pooled` is what moments() returned on every rank. The statistics, and a ReLU's gate in the mask,
// are kept only `for_backward`, and the weight and the bias beside them only `with_affine`.
std::tuple<Tensor, Tensor, Tensor> forward(
    const Tensor& x, const MaybeTensor& running_mean, const MaybeTensor& running_var,
    const MaybeTensor& batches, const MaybeTensor& fixed_mean, const MaybeTensor& fixed_var,
    const MaybeTensor& weight, const MaybeTensor& bias, const MaybeTensor& residual,
    const MaybeTensor& key, const MaybeTensor& path, const MaybeTensor& pooled,
    std::optional<double> momentum, double eps, FASTREG_EPILOGUE_PARAMETERS, bool for_backward,
    bool with_affine) {
  const Epilogue e{FASTREG_EPILOGUE_FIELDS()};
  const Check check{kName, x};
  const bool training = !has(fixed_mean), gate = for_backward && gate_in_mask(e, residual);
  const MaybeTensor& mean = training ? running_mean : fixed_mean;
  const MaybeTensor& variance = training ? running_var : fixed_var;
  check_inputs(check, weight, bias, residual, e);
  check_statistics(check, mean, variance, batches, training, has(pooled), eps);
  const c10::SymInt ranks = has(pooled) && pooled->dim() ? pooled->sym_size(0) / 3 : 0;
  if (has(pooled)) check.exactly("pooled", *pooled, {3 * ranks, x.sym_size(1)}, at::kDouble);
  const Layout layout(x, dim_order);
  const at::ScalarType type = promoted(x, x.scalar_type(), residual);
  const Tensor y = layout.empty(type);
  const Tensor statistics =
      for_backward ? allocate(x, arithmetic_type(type), {saved_rows(with_affine), x.sym_size(1)})
                   : Tensor();
  const Tensor bits = Epilogue::empty_mask(x, p > 0 || gate);
  if (x.is_meta()) return {y, statistics, bits};
  if (x.numel() == 0) {
    if (!has(pooled) && counter(batches)) batches->add_(1);
    if (has(pooled) && x.size(1) > 0) {  // the running statistics follow the other ranks' batches
      forward(x.new_zeros({1, x.size(1)}), running_mean, running_var, batches, {}, {}, {}, {}, {},
              {}, {}, pooled, momentum, eps, {0, 1}, "none", 0, 0, 0, true, false, false);
    }
    return {y, zeroed(statistics), bits};
  }

  const bool updates = training && has(mean) && !in_backward();
  if (updates) at::assert_no_internal_overlap(*mean), at::assert_no_internal_overlap(*variance);
  const Inputs inputs(layout, type, x, weight, bias, residual, path, *only_if(!training, y));
  const Held dense_mean = contiguous(only_if(updates || !training, mean));
  const Held dense_variance = contiguous(only_if(updates || !training, variance));
  const Held dense_key = contiguous(key), rows = contiguous(pooled);
  int64_t* const count = counter(batches);
  Launcher(x.device())
      .run(&Backend::batch_norm_forward,
           {inputs.describe(layout, e, training, output(statistics),
                            e.forward_mask(check, bits, *dense_key, gate),
                            {nullptr, readable<double>(*rows), ranks.expect_int()}),
            /*running_mean=*/updates ? output(*dense_mean) : input(*dense_mean),
            /*running_var=*/updates ? output(*dense_variance) : input(*dense_variance),
            /*batches=*/count,
            /*cumulative=*/!momentum && count, momentum.value_or(0), eps, output(y),
            /*affine=*/for_backward && with_affine ? from_row(statistics, kWeightRow) : Array{}});
  if (updates && !dense_mean->is_same(*mean)) mean->copy_(*dense_mean);
  if (updates && !dense_variance->is_same(*variance)) variance->copy_(*dense_variance);
  return {y, statistics, bits};
}

// Returns the gradients of x, weight, bias and residual, as far as they are `wanted`. With
// kShares, the first is instead this rank's row of sums; `pooled` is the total of those rows.
// Only the reference reads `eps` and `group`. `bias_type` takes the place of a `bias` that is
// absent.
template <bool kShares>
std::tuple<Tensor, Tensor, Tensor, Tensor> backward(
    const Tensor& grad, const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias,
    const MaybeTensor& residual, const Tensor& statistics, const MaybeTensor& mask,
    const MaybeTensor& path, const MaybeTensor& pooled, bool training, double /*eps*/,
    std::string_view /*group*/, std::array<bool, 4> wanted, FASTREG_EPILOGUE_PARAMETERS,
    std::optional<at::ScalarType> bias_type) {
  const Epilogue e{FASTREG_EPILOGUE_FIELDS()};
  const Check check{kName, x};
  const at::ScalarType type = grad.scalar_type();
  check_inputs(check, weight, bias, residual, e);
  check.floating("grad", grad);
  check.shape("grad", grad, x.sym_sizes());
  check.exactly("statistics", statistics, {saved_rows(has_affine(statistics)), x.sym_size(1)},
                arithmetic_type(type));
  const Layout layout(x, dim_order);
  if (has(bias)) bias_type = bias->scalar_type();
  if (has(pooled)) check.exactly("pooled", *pooled, {3, x.sym_size(1)}, at::kDouble);
  // One pass writes the gradients of x and of the residual.
  const Tensor first = kShares                  ? empty_row(x, at::kDouble)
                       : wanted[0] || wanted[3] ? layout.empty(type)
                                                : Tensor();
  const Tensor grad_residual = wanted[3] && !kShares ? layout.empty(type) : Tensor();
  const Tensor grad_weight =
      wanted[1] && has(weight) ? allocate(x, weight->scalar_type(), x.sym_size(1)) : Tensor();
  const Tensor grad_bias =
      wanted[2] && bias_type ? allocate(x, *bias_type, x.sym_size(1)) : Tensor();
  if (grad_bias.defined()) check.floating("bias", grad_bias);
  if (x.is_meta()) return {first, grad_weight, grad_bias, grad_residual};
  if (x.numel() == 0) return {zeroed(first), zeroed(grad_weight), zeroed(grad_bias), grad_residual};

  const Inputs inputs(layout, type, x, weight, bias, residual, path);
  const Held dense_grad = layout.arrange(grad, type), total = contiguous(pooled);
  const Held dense_statistics = contiguous(statistics), bits = contiguous(mask);
  const Pool pool =
      kShares ? Pool{writable<double>(first)} : Pool{nullptr, readable<double>(*total)};
  BatchNorm shared = inputs.describe(layout, e, training || kShares || has(pooled),
                                     input(*dense_statistics), e.backward_mask(check, *bits), pool);
  shared.activation = e.recomputed_activation(has(mask));
  if (has_affine(statistics)) {
    shared.weight = from_row(*dense_statistics, kWeightRow);
    shared.bias = from_row(*dense_statistics, kBiasRow);
  }
  Launcher(x.device())
      .run(&Backend::batch_norm_backward,
           {shared, input(*dense_grad), kShares ? Array{} : output(first), output(grad_residual),
            output(grad_weight), output(grad_bias)});
  return {first, grad_weight, grad_bias, grad_residual};
}

// It does not save the output, the bias or the running statistics, so they may change before it
// runs.
struct Backward {
  static constexpr const char* kName = "fastreg::BatchNormBackward";
  static constexpr size_t kInputs = 4, kSaved = 6;

  static variable_list backward(const Tensor& given, std::array<bool, kInputs> wanted,
                                const std::array<MaybeTensor, kSaved>& saved,
                                at::ArrayRef<c10::IValue> options, const edge_list& edges) {
    using Signature = decltype(batch_norm_op::backward<false>);
    static const auto kernel = find_op<Signature>("fastreg::_batch_norm_backward");
    static const auto reference = find_op<Signature>("fastreg::_batch_norm_backward_reference");
    const auto& [x, saved_weight, residual, statistics, mask, path] = saved;
    const bool training = options[0].toBool();
    const double eps = options[1].toDouble();
    const std::string_view group = options[2].isNone() ? "" : options[2].toStringView();
    variable_list result(kInputs);
    if (!given.defined() && group.empty()) return result;
    // The other ranks wait for this one's sums, even if they are zero.
    const Tensor grad = given.defined() ? given : at::zeros_like(*x, options[3].toScalarType());
    at::DimVector order;
    const Epilogue e = Epilogue::restore(options.slice(5), order);
    const auto bias_type = options[4].toOptional<at::ScalarType>();
    MaybeTensor weight = saved_weight, bias;
    if (needs_reference(grad) && has_affine(*statistics)) {
      weight = with_gradient_edge((*statistics)[kWeightRow], edges[1]);
      bias = with_gradient_edge((*statistics)[kBiasRow], edges[2]);
    } else if (needs_reference(grad) && bias_type) {  // no gradient depends on its values
      bias = with_gradient_edge(at::zeros_like((*statistics)[0]), edges[2]);
    }
    // With nothing after the addition, the residual's gradient is the incoming one.
    const bool passes_through = !mask && !residual && std::exchange(wanted[3], false);

    const auto run = [&](const auto& op, const MaybeTensor& pooled, std::array<bool, 4> which) {
      return call_backward(op, reference, grad, *x, weight, bias, residual, *statistics, mask, path,
                           pooled, training, eps, group, which, FASTREG_EPILOGUE_FIELDS(e.),
                           bias_type);
    };
    if (group.empty() || !wanted[0] || needs_reference(grad)) {
      std::tie(result[0], result[1], result[2], result[3]) = run(kernel, {}, wanted);
    } else {  // the parameters' gradients stay this rank's own, as in any other layer
      static const auto sums = find_op<Signature>("fastreg::_batch_norm_sums");
      Tensor row;
      std::tie(row, result[1], result[2], std::ignore) = run(sums, {}, wanted);
      std::tie(result[0], std::ignore, std::ignore, result[3]) =
          run(kernel, all_reduce(row, group), {true, false, false, wanted[3]});
    }
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!wanted[i]) result[i].reset();
    }
    if (passes_through) result[3] = grad;
    return result;
  }
};

}  // namespace batch_norm_op

Tensor batch_norm(const Tensor& x, const MaybeTensor& running_mean, const MaybeTensor& running_var,
                  const MaybeTensor& batches, const MaybeTensor& weight, const MaybeTensor& bias,
                  const MaybeTensor& residual, bool training, std::optional<double> momentum,
                  double eps, FASTREG_EPILOGUE_PARAMETERS, MaybeGenerator generator,
                  std::string_view group, int64_t ranks) {
  using namespace batch_norm_op;
  static const auto kernel = find_op<decltype(forward)>("fastreg::_batch_norm_forward");
  if (has(batches) && batches->is_floating_point()) {  // as Module.type() leaves it
    const Tensor before = batches->to(at::kLong);
    const Tensor after = before.clone();
    const Tensor y =
        batch_norm(x, running_mean, running_var, after, weight, bias, residual, training, momentum,
                   eps, FASTREG_EPILOGUE_FIELDS(), generator, group, ranks);
    batches->add_(after.sub(before));
    return y;
  }
  const Epilogue e{FASTREG_EPILOGUE_FIELDS()};
  const Check check{kName, x};
  check_inputs(check, weight, bias, residual, e);  // before the generator moves
  if (!training) group = "";
  check_statistics(check, running_mean, running_var, batches, training, !group.empty(), eps);
  TORCH_CHECK(!needs_grad({running_mean, running_var}), kName,
              ": not differentiable with respect to running_mean and running_var");

  const Draws draws = e.draw(x, generator);
  const MaybeTensor none;
  MaybeTensor pooled;
  if (!group.empty()) {
    static const auto own = find_op<decltype(moments)>("fastreg::_batch_norm_moments");
    pooled = all_gather(call_kernel(own, x, batches, dim_order), group, ranks);
  }
  const bool history = needs_grad({x, weight, bias, residual});
  const bool recomputes = e.parsed_activation().kind && !gate_in_mask(e, residual);
  const bool with_affine = recomputes && (has(weight) || has(bias));
  const auto [y, statistics, mask] =
      call_kernel(kernel, x, training ? running_mean : none, training ? running_var : none,
                  training ? batches : none, training ? none : running_mean,
                  training ? none : running_var, weight, bias, residual, draws.key, draws.path,
                  pooled, momentum, eps, FASTREG_EPILOGUE_FIELDS(), history, with_affine);
  if (history) {
    History<Backward>::attach(
        y, {x, weight, bias, residual},
        {x, weight, only_if(recomputes, residual), statistics, mask, draws.path},
        e.save(training, eps, group.empty() ? c10::IValue() : group, y.scalar_type(),
               has(bias) ? bias->scalar_type() : c10::IValue()));
  }
  return y;
}

TORCH_LIBRARY_FRAGMENT(fastreg, m) {
  m.def(
      "batch_norm(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
      "Tensor(c!)? batches, Tensor? weight, Tensor? bias, Tensor? residual, bool training, "
      "float? momentum, float eps, " FASTREG_EPILOGUE_SCHEMA
      ", Generator? generator, str group, int ranks) -> Tensor",
      &batch_norm, {at::Tag::nondeterministic_seeded});
  define_kernel(
      m, "_batch_norm_forward",
      "(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
      "Tensor(c!)? batches, Tensor? fixed_mean, Tensor? fixed_var, Tensor? weight, "
      "Tensor? bias, Tensor? residual, Tensor? key, Tensor? path, Tensor? pooled, float? momentum, "
      "float eps, " FASTREG_EPILOGUE_SCHEMA
      ", bool for_backward=True, bool with_affine=False) -> (Tensor, Tensor, Tensor)",
      TORCH_FN(batch_norm_op::forward));
  define_kernel(m, "_batch_norm_moments",
                "(Tensor x, Tensor(a!)? batches, int[] dim_order) -> Tensor",
                TORCH_FN(batch_norm_op::moments));
  const char* const backward =
      "(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor statistics, "
      "Tensor? mask, Tensor? path, Tensor? pooled, bool training, float eps, str group, "
      "bool[4] wanted, " FASTREG_EPILOGUE_SCHEMA
      ", ScalarType? bias_type=None) -> (Tensor, Tensor, Tensor, Tensor)";
  define_backward(m, "_batch_norm_backward", backward, TORCH_FN(batch_norm_op::backward<false>));
  define_kernel(m, "_batch_norm_sums", backward, TORCH_FN(batch_norm_op::backward<true>));
}

}  // namespace fastreg::ops
