// One optimizer step over many tensors, for any rule.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>

#include "ops/tensors.h"

namespace fastreg::ops {

// Whether a tensor is absent, or its memory holds its values.
inline bool is_plain(const Tensor& t) {
  return !t.defined() || (t.layout() == at::kStrided && !t.is_nested() && !is_lazy(t) &&
                          !at::isTensorSubclassLike(t));
}

// A parameter's state is its rule's moments, and then these.
enum StateSlot { kCompensation = kMaxMoments, kStepCount, kStateSlots };

// What the host must know of a rule of csrc/common/.
struct StepRule {
  const char* name;
  Entry<OptimizerStep> kernel;
  std::array<const char*, kStateSlots> keys;  // in the optimizer's state; null for an unused slot
  bool wide_moments;

  bool counts_steps() const { return keys[kStepCount]; }
};

struct StepGroup {
  std::shared_ptr<StepOptions> options;  // the rule's own kind
  // Those that were given as tensors. `value` is filled in only if the tensor is on the CPU.
  std::vector<std::pair<Setting*, Tensor>> tensor_settings;
  int moments;            // how many of the rule's are in use
  bool starts_from_zero;  // a first step is the same as a step from moments of zero
  bool kahan;
};

struct StepParameter {
  Tensor param, grad;
  // Undefined where there is none yet. A step creates that, and replaces state whose layout, dtype
  // or device is no longer the right one.
  std::array<Tensor, kStateSlots> state;
  StepGroup* group;
};

// The tensors of a `Scaling`, on any device. Each may be undefined.
struct StepScaling {
  Tensor grad_scale, found_inf, grad_norm;
  double max_grad_norm = HUGE_VAL;

  bool may_skip() const;
  bool skips() const;  // waits for the device
};

// Whether a kernel can step this parameter. The rest go to the reference.
bool kernel_covers(const StepRule& rule, const StepParameter& p);

// Whether a step leaves this parameter with any state.
bool keeps_state(const StepParameter& p);

// Everything is checked before anything is changed. False if the host has found that the step is
// skipped; where it has not looked, the kernels do.
bool optimizer_step(const StepRule& rule, std::span<StepParameter> parameters,
                    const StepScaling& scaling);

// Whether a kernel can take this gradient's norm.
bool norm_covers(const Tensor& grad);

// For each device, the norm of its gradients together, as a float64 tensor there.
std::vector<Tensor> grad_norms(std::vector<Tensor> grads);

}  // namespace fastreg::ops
