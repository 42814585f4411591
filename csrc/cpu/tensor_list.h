// Threads share out the elements of many tensors, laid end to end.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "common/math.h"
#include "cpu/parallel.h"

namespace fastreg::cpu {

// Calls f(k, begin, end), in parallel, for ranges that cover each tensor k. A tensor is cut only at
// multiples of unit(tensor), so that the order of a sum does not depend on the number of threads.
template <class Tensor, class Unit, class F>
void for_each_share(std::span<const Tensor> tensors, int64_t grain, Unit unit, const F& f) {
  std::vector<int64_t> starts;
  starts.reserve(tensors.size() + 1);
  starts.push_back(0);
  for (const Tensor& t : tensors) starts.push_back(starts.back() + t.numel);

  parallel_for(starts.back(), grain, [&](int64_t begin, int64_t end) {
    size_t k = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
    for (; starts[k] < end; ++k) {
      const Tensor& t = tensors[k];
      const auto cut = [&](int64_t position) {
        const int64_t offset = std::clamp<int64_t>(position - starts[k], 0, t.numel);
        const bool within = offset > 0 && offset < t.numel;  // most are not, and need no division
        return within ? std::min(round_up(offset, unit(t)), t.numel) : offset;
      };
      f(k, cut(begin), cut(end));
    }
  });
}

}  // namespace fastreg::cpu
