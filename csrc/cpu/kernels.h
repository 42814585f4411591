// The CPU back end.
#pragma once

#include "common/backend.h"

namespace fastreg::cpu {

void dropout_forward(const DropoutForward&, Context&);
void dropout_backward(const DropoutBackward&, Context&);
void batch_norm_forward(const BatchNormForward&, Context&);
void batch_norm_backward(const BatchNormBackward&, Context&);
void sgd_step(const OptimizerStep&, Context&);
void adamw_step(const OptimizerStep&, Context&);
void grad_norm(const GradNorm&, Context&);
void augment(const Augment&, Context&);
void attention_forward(const AttentionForward&, Context&);
void attention_backward(const AttentionBackward&, Context&);

}  // namespace fastreg::cpu
