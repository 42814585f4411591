// One optimizer step over many tensors.
#pragma once

#include "ops/tensors.h"

namespace fastreg::ops {

struct SgdGroup {
  SgdOptions options;
  Tensor lr;  // if it is a tensor. options.lr has its value only if that is on the CPU
  bool kahan;
};

struct SgdParameter {
  Tensor param, grad;
  // The state. Undefined if there is none yet; sgd_step creates it, and replaces state whose
  // layout, dtype or device is no longer the parameter's.
  Tensor buffer, compensation;
  SgdGroup* group;
};

// Whether a kernel can step this parameter. The rest go to the reference.
bool sgd_covers(const SgdParameter& p);

// Whether a step leaves this parameter with any state.
bool sgd_keeps_state(const SgdParameter& p);

// Everything is checked before anything is changed.
void sgd_step(std::span<SgdParameter> parameters, const MaybeTensor& grad_scale,
              const MaybeTensor& found_inf);

}  // namespace fastreg::ops
