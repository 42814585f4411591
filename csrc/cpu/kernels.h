// The CPU back end.
#pragma once

#include "common/backend.h"

namespace fastreg::cpu {

void dropout_forward(const DropoutForward&);
void dropout_backward(const DropoutBackward&);
void batch_norm_forward(const BatchNormForward&);
void batch_norm_backward(const BatchNormBackward&);
void sgd_step(const SgdStep&);

}  // namespace fastreg::cpu
