#include "ops/optimizer.h"

#include <ATen/MemoryOverlap.h>
#include <torch/csrc/autograd/variable.h>

namespace fastreg::ops {
namespace optimizer_op {

bool limits_norm(const StepParameter& p) {
  return std::isfinite(p.group->options->max_norm) && p.param.dim() >= 2;
}

bool compensates(const StepParameter& p) {
  return p.group->kahan && is_16_bit(p.param.scalar_type());
}

bool lacks_moments(const StepParameter& p) { return p.group->moments && !p.state[0].defined(); }

// A count and the moments that it corrects come together, or the next step would be far off.
void check_count(const StepRule& rule, const StepParameter& p) {
  const Tensor& count = p.state[kStepCount];
  for (const int slot : {0, 1}) {
    const auto [has, lacks] = count.defined() ? std::pair<int, int>(kStepCount, slot)
                                              : std::pair<int, int>(slot, kStepCount);
    TORCH_CHECK(p.state[slot].defined() == count.defined(), rule.name, ": a parameter's state has ",
                rule.keys[has], " but no ", rule.keys[lacks]);
  }
  TORCH_CHECK(!count.defined() || count.numel() == 1, rule.name,
              ": step must have one element, got shape ", count.sizes());
}

void check(const StepRule& rule, const StepParameter& p) {
  const Check check{rule.name, p.param};
  check.exactly("a gradient", p.grad, p.param.sym_sizes(), p.param.scalar_type());
  for (int slot = 0; slot < kStepCount; ++slot) {
    if (p.state[slot].defined()) check.shape(rule.keys[slot], p.state[slot], p.param.sym_sizes());
  }
  if (rule.counts_steps()) check_count(rule, p);
  at::assert_no_internal_overlap(p.param);
  TORCH_CHECK(!p.param.is_inference() || c10::InferenceMode::is_enabled(), check.op,
              ": a parameter made in inference mode cannot be updated outside it");
}

bool same_layout(const Tensor& a, const Tensor& b) {
  const at::IntArrayRef sizes = a.sizes();
  const at::IntArrayRef ours = a.strides();
  const at::IntArrayRef theirs = b.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1 && ours[dim] != theirs[dim]) return false;
  }
  return true;
}

Tensor empty_like(const Tensor& dense, at::ScalarType type) {
  return at::empty_strided(dense.sizes(), dense.strides(), dense.options().dtype(type));
}

// Whether `t` has this dtype, and matches `dense` element for element.
bool matches(const Tensor& t, const Tensor& dense, at::ScalarType type) {
  return t.scalar_type() == type && t.device() == dense.device() && same_layout(t, dense);
}

Tensor matching_copy(const Tensor& t, const Tensor& dense, at::ScalarType type) {
  return empty_like(dense, type).copy_(t);
}

// A parameter as the kernel needs it: dense, with each max-norm row in one piece, and with its
// gradient and state in the same order. What is not so already is copied.
class Staged {
 public:
  // `may_skip`: the kernel may leave new state as it finds it.
  Staged(const StepRule& rule, StepParameter& p, bool may_skip)
      : p_(p), first_(lacks_moments(p) && !rule.counts_steps() && !may_skip) {
    const Tensor& w = p.param;
    const bool rows_apart = limits_norm(p) && w.size(0) > 1 && w.stride(0) * w.size(0) != w.numel();
    const bool in_place = w.is_non_overlapping_and_dense() && !rows_apart;
    param_ = in_place ? DenseInput::borrowed(w) : DenseInput::owned(w.contiguous());
    grad_ = matches(p.grad, *param_, w.scalar_type())
                ? DenseInput::borrowed(p.grad)
                : DenseInput::owned(matching_copy(p.grad, *param_, w.scalar_type()));
    const bool wide = rule.wide_moments && compensates(p);
    for (int k = 0; k < p.group->moments; ++k) {
      provide(p.state[k], wide ? at::kFloat : w.scalar_type(), !first_);
    }
    if (compensates(p)) provide(p.state[kCompensation], at::kFloat, true);
    if (rule.counts_steps()) provide_count(p.state[kStepCount]);
  }

  StepTensor describe(bool unscales) const {
    const int64_t numel = param_->numel();
    StepTensor t{
        .numel = numel,
        .row = limits_norm(p_) && numel ? numel / param_->size(0) : 0,
        .param = output(*param_),
        .grad = unscales ? writable(*grad_) : const_cast<void*>(readable(*grad_)),
        .compensation = compensates(p_) ? writable<float>(p_.state[kCompensation]) : nullptr,
        .step_count = writable<float>(p_.state[kStepCount]),
        .first = first_,
        .options = p_.group->options.get()};
    for (int k = 0; k < p_.group->moments; ++k) t.moments[k] = writable(p_.state[k]);
    return t;
  }

  void finish(bool unscales) const {
    if (!param_->is_same(p_.param)) p_.param.copy_(*param_);
    if (unscales && !grad_->is_same(p_.grad)) p_.grad.copy_(*grad_);
    if (!p_.param.is_inference()) torch::autograd::impl::bump_version(p_.param);
  }

 private:
  void provide(Tensor& state, at::ScalarType type, bool zero_if_new) const {
    if (!state.defined()) {
      state = empty_like(*param_, type);
      if (zero_if_new) state.zero_();
    } else if (!matches(state, *param_, type)) {
      state = matching_copy(state, *param_, type);
    }
  }

  // On the device, so that a skipped or a captured step counts right.
  void provide_count(Tensor& count) const {
    if (!count.defined()) {
      count = allocate(*param_, at::kFloat, {}).zero_();
    } else if (count.scalar_type() != at::kFloat || count.device() != param_->device()) {
      count = count.to(param_->device(), at::kFloat);
    }
  }

  StepParameter& p_;
  bool first_;
  DenseInput param_, grad_;
};

// One-element tensors where a device's kernels can read them.
class Scalars {
 public:
  Scalars(const char* op, at::Device device) : op_(op), device_(device) {}

  template <class T = float>
  const T* place(const Tensor& t) {
    if (!t.defined()) return nullptr;
    TORCH_CHECK(t.numel() == 1, op_, ": lr, grad_scale and found_inf must have one element");
    return readable<T>(kept_.emplace_back(t.to(device_, c10::CppTypeToScalarType<T>::value)));
  }

  void place(StepGroup& group) {
    for (const auto& [setting, t] : group.tensor_settings) {
      const bool kernel_reads = !t.is_cpu() || (device_.is_cpu() && t.scalar_type() == at::kFloat);
      setting->stored = kernel_reads ? place(t) : nullptr;
    }
  }

 private:
  const char* op_;
  at::Device device_;
  std::vector<Tensor> kept_;
};

// The parameters are on one device.
void launch(const StepRule& rule, std::span<StepParameter* const> parameters,
            const StepScaling& given, bool may_skip) {
  const at::Device device = parameters[0]->param.device();
  Scalars scalars(rule.name, device);
  const Scaling scaling{.grad_scale = scalars.place(given.grad_scale),
                        .found_inf = scalars.place(given.found_inf),
                        .grad_norm = scalars.place<double>(given.grad_norm),
                        .max_grad_norm = given.max_grad_norm};
  const bool unscales = given.grad_scale.defined();

  std::vector<Staged> staged;
  std::vector<StepTensor> tensors;
  staged.reserve(parameters.size());
  tensors.reserve(parameters.size());
  const StepGroup* previous = nullptr;
  for (StepParameter* p : parameters) {
    if (std::exchange(previous, p->group) != p->group) scalars.place(*p->group);
    tensors.push_back(staged.emplace_back(rule, *p, may_skip).describe(unscales));
  }
  Launcher(device).run(rule.kernel, {tensors, scaling});
  for (const Staged& s : staged) s.finish(unscales);
}

// A skipped first step should leave no state behind, which only the host can see to. It waits for a
// GPU's verdict only where moments of zero would change the next step.
bool host_decides(std::span<const StepParameter> parameters) {
  return std::ranges::any_of(parameters, [](const StepParameter& p) {
    return lacks_moments(p) && (p.param.is_cpu() || !p.group->starts_from_zero);
  });
}

// A parameter that is listed twice counts two steps, from the first on.
void continue_state(std::span<const StepParameter> parameters, StepParameter& p) {
  for (const StepParameter* earlier = parameters.data(); earlier != &p; ++earlier) {
    if (earlier->param.is_same(p.param)) p.state = earlier->state;
  }
}

bool share_memory(std::span<const StepParameter> parameters) {
  std::vector<std::pair<const char*, const char*>> spans;
  spans.reserve((2 + kStateSlots) * parameters.size());
  const auto add = [&](const Tensor& t) {
    if (!t.defined() || t.numel() == 0) return;
    const auto* begin = static_cast<const char*>(readable(t));
    spans.emplace_back(begin, begin + extent(t));
  };
  for (const StepParameter& p : parameters) {
    add(p.param);
    add(p.grad);
    std::ranges::for_each(p.state, add);
  }
  std::sort(spans.begin(), spans.end());
  return std::adjacent_find(spans.begin(), spans.end(), [](const auto& a, const auto& b) {
           return b.first < a.second;
         }) != spans.end();
}

}  // namespace optimizer_op

bool StepScaling::may_skip() const { return found_inf.defined() || grad_norm.defined(); }

bool StepScaling::skips() const {
  return (found_inf.defined() && found_inf.is_nonzero()) ||
         (grad_norm.defined() && !std::isfinite(grad_norm.item<double>()));
}

bool kernel_covers(const StepRule& rule, const StepParameter& p) {
  return find_backend(p.param.device(), rule.kernel) && kernel_dtype(p.param.scalar_type()) &&
         p.grad.scalar_type() == p.param.scalar_type() && is_plain(p.param) && is_plain(p.grad) &&
         std::ranges::all_of(p.state, is_plain);
}

bool keeps_state(const StepParameter& p) {
  return p.group->moments || optimizer_op::compensates(p);
}

bool optimizer_step(const StepRule& rule, std::span<StepParameter> parameters,
                    const StepScaling& scaling) {
  using namespace optimizer_op;
  const at::NoGradGuard no_grad;
  for (const StepParameter& p : parameters) check(rule, p);
  const bool decides_here = scaling.may_skip() && host_decides(parameters);
  if (decides_here && scaling.skips()) return false;

  // Tensors that share memory go one at a time and in order, as in torch's loop.
  const bool together = !share_memory(parameters);
  std::vector<StepParameter*> queue;
  queue.reserve(parameters.size());
  for (StepParameter& p : parameters) queue.push_back(&p);
  for (auto begin = queue.begin(), end = begin; begin != queue.end(); begin = end) {
    const auto beside = [device = (*begin)->param.device()](const StepParameter* p) {
      return p->param.device() == device;
    };
    end = together ? std::stable_partition(begin, queue.end(), beside) : begin + 1;
    if (!together && rule.counts_steps()) continue_state(parameters, **begin);
    launch(rule, {begin, end}, scaling, scaling.may_skip() && !decides_here);
  }
  return true;
}

}  // namespace fastreg::ops
