// The CPU back end.
#pragma once

#include "common/backend.h"

namespace fastreg::cpu {

void dropout_forward(const DropoutForward&);
void dropout_backward(const DropoutBackward&);
void batch_norm_forward(const BatchNormForward&);
void batch_norm_backward(const BatchNormBackward&);
void sgd_step(const SgdStep&);

inline constexpr Backend kBackend{dropout_forward, dropout_backward, batch_norm_forward,
                                  batch_norm_backward, sgd_step};

}  // namespace fastreg::cpu
