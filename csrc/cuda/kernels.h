// The CUDA back end. It includes no torch header.
#pragma once

#include "common/backend.h"

namespace fastreg::cuda {

void dropout_forward(const DropoutForward&, Context&);
void dropout_backward(const DropoutBackward&, Context&);
void batch_norm_forward(const BatchNormForward&, Context&);
void batch_norm_backward(const BatchNormBackward&, Context&);
void sgd_step(const OptimizerStep&, Context&);
void adamw_step(const OptimizerStep&, Context&);
void grad_norm(const GradNorm&, Context&);

}  // namespace fastreg::cuda

// Why the kernels cannot run on the current device, or null if they can.
extern "C" __attribute__((visibility("default"))) const char* fastreg_cuda_error();
