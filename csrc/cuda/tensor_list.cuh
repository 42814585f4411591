// What the kernels share whose parameters list many tensors.
#pragma once

#include "cuda/launch.cuh"

namespace fastreg::cuda {

inline constexpr size_t kMaxParameterBytes = 32764;

template <class T>
T* allocate(int64_t count, Context& context) {
  return static_cast<T*>(context.allocate(count * sizeof(T)));
}

// The index of the tensor that this block works on.
template <class List>
FASTREG_DEVICE int find_entry(const List& list) {
  int low = 0;
  for (int high = list.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (list.first_block[middle] <= blockIdx.x ? low : high) = middle;
  }
  return low;
}

inline constexpr int kSharedBytes = kThreads / kWarp * sizeof(double);  // for sum_over

// The sum over a team, which is within a warp or else the whole block. The whole block must call
// it.
FASTREG_DEVICE double sum_over(int team, double value) {
  constexpr int kWarps = kThreads / kWarp;
  value = team_sum(value, team < kWarp ? team : kWarp);
  if (team <= kWarp) return value;
  double* const warp_sums = shared_memory<double>();
  __syncthreads();  // the last call's sums have been read
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  return team_sum(warp_sums[threadIdx.x % kWarps], kWarps);
}

}  // namespace fastreg::cuda
