#include <vector>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace fastreg::cpu {
namespace {

// Under max-norm, rows are updated about this many elements at a time and then measured, while
// they are still in the first-level cache.
constexpr int64_t kBlock = 2048;

template <class T>
struct Weights {
  using V = Wide<T>;
  T* param;
  float* compensation;

  explicit Weights(const SgdTensor& t)
      : param(static_cast<T*>(t.param.data)), compensation(t.compensation) {}

  FASTREG_INLINE Weight<V> get(int64_t i, int n) const {
    const V value = read_ahead(param, i, n);
    if constexpr (sizeof(T) == 2) {
      if (compensation)
        return Weight<V>::compensated(value, read_ahead(compensation, i, n),
                                      std::is_same_v<T, Half>);
    }
    return {value, -V{}};  // adding -0 changes nothing, so the compiler drops it
  }

  FASTREG_INLINE void set(int64_t i, int n, Weight<V> w) const {
    store(param + i, w.total(), n);
    if constexpr (sizeof(T) == 2) {
      if (compensation) store(compensation + i, w.left_over(rounded<T>(w.total())), n);
    }
  }
};

template <class T>
__attribute__((noinline)) void update(const SgdTensor& t, const float* grad_scale, int64_t begin,
                                      int64_t end) {
  using V = Wide<T>;
  const Weights<T> weights(t);
  const SgdRule<V> rule(*t.options, t.first);
  T *const grad = static_cast<T*>(t.grad), *const buffer = static_cast<T*>(t.buffer);
  const Arithmetic<T> unscale = grad_scale ? 1.0 / *grad_scale : 1;
  for_each_vector<Arithmetic<T>>(begin, end, [=](int64_t i, int n) FASTREG_LAMBDA {
    V g = read_ahead(grad, i, n);
    if (grad_scale) store(grad + i, g *= unscale, n);
    V velocity = buffer && !rule.first ? read_ahead(buffer, i, n) : V{};
    weights.set(i, n, rule.step(weights.get(i, n), g, velocity));
    if (buffer) store(buffer + i, velocity, n);
  });
}

template <class T>
FASTREG_INLINE void limit_norm(const Weights<T> weights, int64_t begin, int64_t end, double limit) {
  using A = Arithmetic<T>;
  using V = Wide<T>;
  constexpr int64_t kChain = 128 * kLanes<A>;  // then the float sums move to doubles
  Vec<double> squares{};
  for (int64_t start = begin; start < end; start += kChain) {
    V even{}, odd{};  // two chains of additions in turn, to halve their latency
    for_each_vector<A>(start, std::min(start + kChain, end), [&](int64_t i, int n) FASTREG_LAMBDA {
      const V w = weights.get(i, n).total();
      even = std::exchange(odd, madd(w, w, even));
    });
    squares += widen_sum(even + odd);
  }
  const double square = sum_lanes(squares);
  if (!(square > limit * limit)) return;
  const A factor = max_norm_factor(std::sqrt(square), limit);
  for_each_vector<A>(begin, end, [=](int64_t i, int n) FASTREG_LAMBDA {
    weights.set(i, n, {weights.get(i, n).total() * factor, -V{}});
  });
}

template <class T>
void step(const SgdTensor& t, const float* grad_scale, int64_t begin, int64_t end) {
  if (!t.row) return update<T>(t, grad_scale, begin, end);
  for (const int64_t block = round_up(kBlock, t.row); begin < end; begin += block) {
    const int64_t stop = std::min(begin + block, end);
    update<T>(t, grad_scale, begin, stop);
    for (int64_t row = begin; row < stop; row += t.row) {
      limit_norm(Weights<T>(t), row, row + t.row, t.options->max_norm);
    }
  }
}

}  // namespace

void sgd_step(const SgdStep& a, Context&) {
  if (a.found_inf && *a.found_inf != 0) return;
  // Threads share out the elements of all tensors laid end to end.
  std::vector<int64_t> starts{0};
  starts.reserve(a.tensors.size() + 1);
  for (const SgdTensor& t : a.tensors) starts.push_back(starts.back() + t.numel);

  parallel_for(starts.back(), kGrain, [&](int64_t begin, int64_t end) {
    size_t k = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
    for (; starts[k] < end; ++k) {
      const SgdTensor& t = a.tensors[k];
      const auto cut = [&](int64_t position) {  // between rows, or else between cache lines
        const int64_t offset = std::max<int64_t>(position - starts[k], 0);
        return offset < t.numel ? std::min(round_up(offset, t.row ? t.row : 32), t.numel) : t.numel;
      };
      Types::with(t.param.dtype,
                  [&]<class T>(T) { step<T>(t, a.grad_scale, cut(begin), cut(end)); });
    }
  });
}

}  // namespace fastreg::cpu
