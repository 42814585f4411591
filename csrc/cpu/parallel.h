// torch's own thread pool.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <cstdint>
#include <stdexcept>

namespace fastreg::cpu {

// Fewer elements than this are not worth waking a thread for.
inline constexpr int64_t kGrain = 16384;
// The same for a loop that does little but move memory.
inline constexpr int64_t kLightGrain = 4 * kGrain;

// at::parallel_for as compiled into libtorch. The inline one needs -fopenmp: without the flag it
// silently runs on one thread, and with another compiler than torch's it starts a second pool.
// Inside a parallel region it runs serially.
template <class F>
void parallel_for(int64_t size, int64_t grain, const F& f) {
  if (size <= grain) return f(int64_t{0}, size);
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<const F*>(context))(begin, end);
  };
  if (torch_parallel_for(0, size, grain, call, const_cast<F*>(&f)) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("fastreg: a CPU kernel could not allocate its working memory");
  }
}

}  // namespace fastreg::cpu
