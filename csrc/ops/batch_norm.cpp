// y = dropout(activation(drop_path(batch_norm(x)) + residual))
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/zeros_like.h>

#include "ops/collectives.h"
#include "ops/epilogue.h"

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

void check_counter(const Check& check, const MaybeTensor& batches) {
  if (has(batches)) check.exactly("num_batches_tracked", *batches, {}, at::kLong);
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
  check_counter(check, batches);
}

// Without the residual the activation's input cannot be recomputed, and a bit is cheaper to keep.
// Beside dropout's bit it is free.
bool gate_in_mask(const Epilogue& e, const MaybeTensor& residual) {
  return e.activation.is_gate() && (e.p > 0 || has(residual));
}

// The arguments that both passes read, dense, and alive until the launch.
struct Inputs {
  DenseInput x, weight, bias, residual, path;

  Inputs(const Layout& layout, at::ScalarType type, const Tensor& x, const MaybeTensor& weight,
         const MaybeTensor& bias, const MaybeTensor& residual, const MaybeTensor& path,
         const Tensor& spare = {})
      : x(layout.arrange(x, type, spare)),
        weight(contiguous(weight)),
        bias(contiguous(bias)),
        residual(layout.arrange(residual, type)),
        path(contiguous(path)) {}

  BatchNorm describe(const Layout& layout, const Epilogue& e, bool training, Array statistics,
                     Mask mask, CrossRankStatistics cross_rank) const {
    return {.numel = x->numel(),
            .channels = layout.axis(1),
            .training = training,
            .x = input(*x),
            .weight = input(*weight),
            .bias = input(*bias),
            .residual = input(*residual),
            .statistics = statistics,
            .activation = e.activation,
            .mask = mask,
            .path = e.drop_path({kName, *x}, layout, *path),
            .cross_rank = cross_rank};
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

// Counts the batch, and returns this rank's row of the forward pass; see CrossRankStatistics.
Tensor moments(const Tensor& x, const MaybeTensor& batches, at::IntArrayRef dim_order) {
  const Epilogue e{.dim_order = at::DimVector(dim_order)};
  const Check check{kName, x};
  check_inputs(check, /*weight=*/{}, /*bias=*/{}, /*residual=*/{}, e);
  check_counter(check, batches);
  const Layout layout(x, dim_order);
  const Tensor own = empty_row(x, at::kDouble);
  if (x.is_meta()) return own;
  if (x.numel() == 0) {
    if (counter(batches)) batches->add_(1);
    return own.zero_();
  }
  const DenseInput dense_x = layout.arrange(x, x.scalar_type());
  BatchNormForward call{{.numel = x.numel(),
                         .channels = layout.axis(1),
                         .training = true,
                         .x = input(*dense_x),
                         .cross_rank = {.own = writable<double>(own)}}};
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
    const Epilogue& e, const Tensor& x, const MaybeTensor& running_mean,
    const MaybeTensor& running_var, const MaybeTensor& batches, const MaybeTensor& fixed_mean,
    const MaybeTensor& fixed_var, const MaybeTensor& weight, const MaybeTensor& bias,
    const MaybeTensor& residual, const MaybeTensor& key, const MaybeTensor& path,
    const MaybeTensor& pooled, std::optional<double> momentum, double eps, bool for_backward,
    bool with_affine) {
  const Check check{kName, x};
  const bool training = !has(fixed_mean);
  const bool gate = for_backward && gate_in_mask(e, residual);
  const MaybeTensor& mean = training ? running_mean : fixed_mean;
  const MaybeTensor& variance = training ? running_var : fixed_var;
  check_inputs(check, weight, bias, residual, e);
  check_statistics(check, mean, variance, batches, training, has(pooled), eps);
  const c10::SymInt ranks = has(pooled) && pooled->dim() ? pooled->sym_size(0) / 3 : 0;
  if (has(pooled)) check.exactly("pooled", *pooled, {3 * ranks, x.sym_size(1)}, at::kDouble);
  const Layout layout(x, e.dim_order);
  const at::ScalarType type = promoted(x, x.scalar_type(), residual);
  const Tensor y = layout.empty(type);
  const Tensor statistics =
      for_backward ? allocate(x, arithmetic_type(type), {saved_rows(with_affine), x.sym_size(1)})
                   : Tensor();
  const Tensor bits = Epilogue::empty_mask(x, e.p > 0 || gate);
  if (x.is_meta()) return {y, statistics, bits};
  if (x.numel() == 0) {
    if (!has(pooled) && counter(batches)) batches->add_(1);
    if (has(pooled) && x.size(1) > 0) {  // the running statistics follow the other ranks' batches
      forward({.dim_order = {0, 1}}, x.new_zeros({1, x.size(1)}), running_mean, running_var,
              batches,
              /*fixed_mean=*/{}, /*fixed_var=*/{}, /*weight=*/{}, /*bias=*/{}, /*residual=*/{},
              /*key=*/{}, /*path=*/{}, pooled, momentum, eps, /*for_backward=*/false,
              /*with_affine=*/false);
    }
    return {y, zeroed(statistics), bits};
  }

  const bool updates = training && has(mean) && !in_backward();
  if (updates) {
    at::assert_no_internal_overlap(*mean);
    at::assert_no_internal_overlap(*variance);
  }
  const Inputs inputs(layout, type, x, weight, bias, residual, path, *only_if(!training, y));
  const DenseInput dense_mean = contiguous(only_if(updates || !training, mean));
  const DenseInput dense_variance = contiguous(only_if(updates || !training, variance));
  const DenseInput dense_key = contiguous(key);
  const DenseInput rows = contiguous(pooled);
  const Mask mask = e.forward_mask(check, bits, *dense_key, gate);
  const CrossRankStatistics cross_rank{.all = readable<double>(*rows), .ranks = ranks.expect_int()};
  BatchNormForward call{inputs.describe(layout, e, training, output(statistics), mask, cross_rank)};
  call.running_mean = updates ? output(*dense_mean) : input(*dense_mean);
  call.running_var = updates ? output(*dense_variance) : input(*dense_variance);
  call.batches = counter(batches);
  call.cumulative = !momentum && call.batches;
  call.momentum = momentum.value_or(0);
  call.eps = eps;
  call.y = output(y);
  if (for_backward && with_affine) call.affine = from_row(statistics, kWeightRow);
  Launcher(x.device()).run(&Backend::batch_norm_forward, call);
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
    const Epilogue& e, const Tensor& grad, const Tensor& x, const MaybeTensor& weight,
    const MaybeTensor& bias, const MaybeTensor& residual, const Tensor& statistics,
    const MaybeTensor& mask, const MaybeTensor& path, const MaybeTensor& pooled, bool training,
    double /*eps*/, std::string_view /*group*/, std::array<bool, 4> wanted,
    std::optional<at::ScalarType> bias_type) {
  const Check check{kName, x};
  const at::ScalarType type = grad.scalar_type();
  check_inputs(check, weight, bias, residual, e);
  check.floating("grad", grad);
  check.shape("grad", grad, x.sym_sizes());
  check.exactly("statistics", statistics, {saved_rows(has_affine(statistics)), x.sym_size(1)},
                arithmetic_type(type));
  const Layout layout(x, e.dim_order);
  if (has(bias)) bias_type = bias->scalar_type();
  if (has(pooled)) check.exactly("pooled", *pooled, {3, x.sym_size(1)}, at::kDouble);
  const auto [x_wanted, weight_wanted, bias_wanted, residual_wanted] = wanted;
  Tensor first;
  if (kShares) {
    first = empty_row(x, at::kDouble);
  } else if (x_wanted || residual_wanted) {  // one pass writes both gradients
    first = layout.empty(type);
  }
  const Tensor grad_residual = residual_wanted && !kShares ? layout.empty(type) : Tensor();
  const Tensor grad_weight =
      weight_wanted && has(weight) ? allocate(x, weight->scalar_type(), x.sym_size(1)) : Tensor();
  const Tensor grad_bias =
      bias_wanted && bias_type ? allocate(x, *bias_type, x.sym_size(1)) : Tensor();
  if (grad_bias.defined()) check.floating("bias", grad_bias);
  if (x.is_meta()) return {first, grad_weight, grad_bias, grad_residual};
  if (x.numel() == 0) return {zeroed(first), zeroed(grad_weight), zeroed(grad_bias), grad_residual};

  const Inputs inputs(layout, type, x, weight, bias, residual, path);
  const DenseInput dense_grad = layout.arrange(grad, type);
  const DenseInput total = contiguous(pooled);
  const DenseInput dense_statistics = contiguous(statistics);
  const DenseInput bits = contiguous(mask);
  const CrossRankStatistics cross_rank =
      kShares ? CrossRankStatistics{writable<double>(first)}
              : CrossRankStatistics{nullptr, readable<double>(*total)};
  BatchNorm shared =
      inputs.describe(layout, e, training || kShares || has(pooled), input(*dense_statistics),
                      e.backward_mask(check, *bits), cross_rank);
  shared.activation = e.recomputed_activation(has(mask));
  if (has_affine(statistics)) {
    shared.weight = from_row(*dense_statistics, kWeightRow);
    shared.bias = from_row(*dense_statistics, kBiasRow);
  }
  BatchNormBackward call{shared};
  call.grad_y = input(*dense_grad);
  if (!kShares) call.grad_x = output(first);
  call.grad_residual = output(grad_residual);
  call.grad_weight = output(grad_weight);
  call.grad_bias = output(grad_bias);
  Launcher(x.device()).run(&Backend::batch_norm_backward, call);
  return {first, grad_weight, grad_bias, grad_residual};
}

using GradientsOp = KernelOp<backward<false>>;
using SumsOp = KernelOp<backward<true>>;

// It does not save the output, the bias or the running statistics, so they may change before it
// runs.
struct Backward {
  static constexpr const char* kName = "fastreg::BatchNormBackward";
  static constexpr size_t kOutputs = 1, kInputs = 4, kSaved = 6;
  enum Input { kX, kWeight, kBias, kResidual };

  Epilogue epilogue;
  bool training;
  double eps;
  std::string group;
  at::ScalarType y_type;
  std::optional<at::ScalarType> bias_type;

  auto key() const { return std::tuple(epilogue.key(), training, eps, group, y_type, bias_type); }

  variable_list backward(const BackwardCall<kInputs, kSaved>& call) const {
    const auto& [x, saved_weight, residual, statistics, mask, path] = call.saved;
    const Tensor& given = call.grads[0];
    variable_list result(kInputs);
    if (!given.defined() && group.empty()) return result;
    // The other ranks wait for this one's sums, even if they are zero.
    const Tensor grad = given.defined() ? given : at::zeros_like(*x, y_type);
    const bool differentiable = needs_reference(grad);
    MaybeTensor weight = saved_weight;
    MaybeTensor bias;
    if (differentiable && has_affine(*statistics)) {
      weight = with_gradient_edge((*statistics)[kWeightRow], call.edges[kWeight]);
      bias = with_gradient_edge((*statistics)[kBiasRow], call.edges[kBias]);
    } else if (differentiable && bias_type) {  // no gradient depends on its values
      bias = with_gradient_edge(at::zeros_like((*statistics)[0]), call.edges[kBias]);
    }
    // With nothing after the addition, the residual's gradient is the incoming one.
    std::array<bool, kInputs> wanted = call.wanted;
    const bool passes_through = !mask && !residual && std::exchange(wanted[kResidual], false);

    const auto run = [&]<class Op>(Op, const MaybeTensor& pooled, std::array<bool, kInputs> which) {
      return Op::call_backward(differentiable, epilogue, grad, *x, weight, bias, residual,
                               *statistics, mask, path, pooled, training, eps, group, which,
                               bias_type);
    };
    if (group.empty() || !wanted[kX] || differentiable) {
      std::tie(result[kX], result[kWeight], result[kBias], result[kResidual]) =
          run(GradientsOp{}, /*pooled=*/{}, wanted);
    } else {  // the parameters' gradients stay this rank's own, as in any other layer
      Tensor row;
      std::tie(row, result[kWeight], result[kBias], std::ignore) =
          run(SumsOp{}, /*pooled=*/{}, wanted);
      std::tie(result[kX], std::ignore, std::ignore, result[kResidual]) =
          run(GradientsOp{}, all_reduce(row, group), {true, false, false, wanted[kResidual]});
    }
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!wanted[i]) result[i].reset();
    }
    if (passes_through) result[kResidual] = grad;
    return result;
  }
};

// In training, statistics are pooled over the `ranks` of the process group named `group`, if any.
Tensor batch_norm(const Epilogue& e, const Tensor& x, const MaybeTensor& running_mean,
                  const MaybeTensor& running_var, const MaybeTensor& batches,
                  const MaybeTensor& weight, const MaybeTensor& bias, const MaybeTensor& residual,
                  bool training, std::optional<double> momentum, double eps, std::string_view group,
                  int64_t ranks, MaybeGenerator generator) {
  if (has(batches) && batches->is_floating_point()) {  // as Module.type() leaves it
    const Tensor before = batches->to(at::kLong);
    const Tensor after = before.clone();
    const Tensor y = batch_norm(e, x, running_mean, running_var, after, weight, bias, residual,
                                training, momentum, eps, group, ranks, generator);
    batches->add_(after.sub(before));
    return y;
  }
  const Check check{kName, x};
  check_inputs(check, weight, bias, residual, e);  // before the generator moves
  if (!training) group = "";
  check_statistics(check, running_mean, running_var, batches, training, !group.empty(), eps);
  TORCH_CHECK(!needs_grad({running_mean, running_var}), kName,
              ": not differentiable with respect to running_mean and running_var");

  const Draws draws = e.draw(x, generator);
  MaybeTensor pooled;
  if (!group.empty()) {
    pooled = all_gather(KernelOp<moments>::call(x, batches, e.dim_order), group, ranks);
  }
  const bool for_backward = needs_grad({x, weight, bias, residual});
  const bool recomputes = e.activation.kind && !gate_in_mask(e, residual);
  const bool with_affine = recomputes && (has(weight) || has(bias));
  const MaybeTensor none;
  const auto moving = [&](const MaybeTensor& t) -> auto& { return training ? t : none; };
  const auto fixed = [&](const MaybeTensor& t) -> auto& { return training ? none : t; };
  const auto [y, statistics, mask] = KernelOp<forward>::call(
      e, x, moving(running_mean), moving(running_var), moving(batches), fixed(running_mean),
      fixed(running_var), weight, bias, residual, draws.key, draws.path, pooled, momentum, eps,
      for_backward, with_affine);
  if (!for_backward) return y;
  BackwardNode<Backward>::attach(
      {.epilogue = e,
       .training = training,
       .eps = eps,
       .group = std::string(group),
       .y_type = y.scalar_type(),
       .bias_type = has(bias) ? std::optional(bias->scalar_type()) : std::nullopt},
      {.outputs = {y},
       .inputs = {x, weight, bias, residual},
       .saved = {x, weight, only_if(recomputes, residual), statistics, mask, draws.path}});
  return y;
}

TORCH_LIBRARY_FRAGMENT(fastreg, library) {
  define_op<batch_norm, &Backend::batch_norm_forward>(
      library,
      {.name = "batch_norm",
       .arguments = "Tensor x, Tensor(a!)? running_mean=None, Tensor(b!)? running_var=None, "
                    "Tensor(c!)? batches=None, Tensor? weight=None, Tensor? bias=None, "
                    "Tensor? residual=None, bool training=False, float? momentum=None, "
                    "float eps=1e-5, str group='', int ranks=1, Generator? generator=None",
       .results = "Tensor"},
      {at::Tag::nondeterministic_seeded});
  KernelOp<forward>::define(
      library,
      {.name = "_batch_norm_forward",
       .arguments = "Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
                    "Tensor(c!)? batches, Tensor? fixed_mean, Tensor? fixed_var, Tensor? weight, "
                    "Tensor? bias, Tensor? residual, Tensor? key, Tensor? path, Tensor? pooled, "
                    "float? momentum, float eps, bool for_backward, bool with_affine",
       .results = "(Tensor, Tensor, Tensor)"});
  KernelOp<moments>::define(library, {.name = "_batch_norm_moments",
                                      .arguments = "Tensor x, Tensor(a!)? batches, int[] dim_order",
                                      .results = "Tensor"});
  Schema backward{
      .name = "_batch_norm_backward",
      .arguments =
          "Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, "
          "Tensor statistics, Tensor? mask, Tensor? path, Tensor? pooled, bool training, "
          "float eps, str group, bool[4] wanted, ScalarType? bias_type",
      .results = "(Tensor, Tensor, Tensor, Tensor)"};
  GradientsOp::define_backward(library, backward);
  backward.name = "_batch_norm_sums";
  SumsOp::define(library, backward);
}

}  // namespace batch_norm_op
}  // namespace fastreg::ops
