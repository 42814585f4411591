#include "common/adamw.h"
#include "cuda/kernels.h"
#include "cuda/optimizer.cuh"

void fastreg::cuda::adamw_step(const OptimizerStep& a, Context& context) {
  optimizer::step<AdamW>(a, context);
}
