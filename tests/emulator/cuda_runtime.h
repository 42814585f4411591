// As much of CUDA as csrc/cuda uses, on a CPU. With this folder first on the include path, the real
// kernel sources and launch plans compile as C++. See emulator.cpp for how threads run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

// UBSan checks this alignment at each access, as a GPU does.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  unsigned x, y, z;
};

inline dim3 threadIdx, blockIdx, gridDim;
inline uint4* dynamic_shared_memory;

int __syncthreads_or(int predicate);
inline void __syncthreads() { __syncthreads_or(0); }
double __shfl_xor_sync(unsigned lanes, double value, int distance);

inline void __stwb(uint4* to, uint4 value) { *to = value; }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

// Threads switch only where they wait, so this is atomic as it stands.
inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorCooperativeLaunchTooLarge,
  cudaErrorLaunchFailure,
};
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrReservedSharedMemoryPerBlock,
  cudaDevAttrCooperativeLaunch,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID { cudaLaunchAttributeCooperative };
using cudaStream_t = void*;

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int cooperative;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulator {
cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> thread);
cudaError_t allow_shared(const void* kernel, int bytes);
void sync_grid();
}  // namespace emulator

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return std::memset(to, value, bytes), cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel* kernel,
                               const Arguments&... arguments) {
  return emulator::run(*config, reinterpret_cast<const void*>(kernel),
                       [&] { kernel(arguments...); });
}
