#include "common/sgd.h"
#include "cuda/kernels.h"
#include "cuda/optimizer.cuh"

void fastreg::cuda::sgd_step(const OptimizerStep& a, Context& context) {
  optimizer::step<Sgd>(a, context);
}

// Any use of a kernel starts the runtime and loads code. This one has the most parameters.
const char* fastreg_cuda_error() {
  using namespace fastreg::cuda;
  using namespace optimizer;
  const cudaError_t status =
      cudaFuncSetAttribute(step_kernel<LongList<fastreg::Sgd>, false>,
                           cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
