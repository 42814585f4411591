// Launching kernels, and what launch plans need to know about the device.
#pragma once

#include <cuda_runtime.h>

#include "common/backend.h"

#define FASTREG_DEVICE __device__ __forceinline__
#define FASTREG_NO_UNROLL _Pragma("unroll 1")

namespace fastreg::cuda {

inline constexpr int kThreads = 256;  // in every block
inline constexpr int kWarp = 32;

// Throws if `status` is an error.
void check(cudaError_t status, const char* what);

struct Device {
  int multiprocessors;
  int shared_bytes;  // that a block may use, if two are to fit on a multiprocessor
  bool cooperative;
};

const Device& current_device();

struct Grid {
  int64_t blocks;
  int shared_bytes = 0;
  bool cooperative = false;  // all blocks are resident together, or the launch fails
};

// More than 48 KB of shared memory has to be asked for.
template <class... Parameters>
void allow_shared(void (*kernel)(Parameters...), int bytes) {
  if (bytes <= 48 << 10) return;
  // Always the same limit, since another thread may be about to launch this kernel.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             current_device().shared_bytes),
        "reserving shared memory");
}

template <class... Parameters>
void launch(const char* name, void (*kernel)(Parameters...), Grid grid, Context& context,
            const std::type_identity_t<Parameters>&... arguments) {
  if (grid.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, name);
  allow_shared(kernel, grid.shared_bytes);
  cudaLaunchAttribute together{};
  together.id = cudaLaunchAttributeCooperative;
  together.val.cooperative = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = {static_cast<unsigned>(grid.blocks), 1, 1};
  config.blockDim = {kThreads, 1, 1};
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &together;
  config.numAttrs = grid.cooperative;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

// All shared memory is dynamic.
template <class T>
FASTREG_DEVICE T* shared_memory() {
#ifdef __CUDACC__
  extern __shared__ uint4 dynamic_shared_memory[];
#endif
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

// The sum over each aligned group of `team` lanes, a power of two. The whole warp must call it.
FASTREG_DEVICE double team_sum(double v, int team) {
  for (int distance = team / 2; distance > 0; distance /= 2) {
    v += __shfl_xor_sync(0xffffffff, v, distance);
  }
  return v;
}

}  // namespace fastreg::cuda
