#include <vector>

#include "cpu/channels.h"
#include "cpu/kernels.h"

namespace fastreg::cpu {
namespace {

// Under max-norm, rows are updated and measured about this many elements at a time, and then
// scaled while they are still in cache.
constexpr int64_t kBlock = 8192;

template <class T>
struct Weights {
  using V = Wide<T>;
  T* param;
  float* compensation;

  Weights(const SgdTensor& t, int64_t begin)
      : param(static_cast<T*>(t.param.data) + begin),
        compensation(t.compensation ? t.compensation + begin : nullptr) {}

  FASTREG_INLINE Weight<V> get(int64_t i, int n) const {
    const V value = read_ahead(param, i, n);
    if constexpr (sizeof(T) == 2) {
      if (compensation) return compensated(value, read_ahead(compensation, i, n));
    }
    return {value, -V{}};  // adding -0 changes nothing, so the compiler drops it
  }

  // A stale compensation is rare. Behind a branch, the step does not wait for the test, which
  // would cost a loop in cache up to 13%.
  static FASTREG_INLINE Weight<V> compensated(V value, V rest) {
    constexpr bool kFloat16 = std::is_same_v<T, Half>;
    constexpr uint32_t kAllLanes = ~(~0u << kWidth<float>);
    const V nearest = kFloat16 ? rounded<T>(value + rest) : nearest_bfloat16(value + rest);
    const uint32_t current = bits_at_most(nearest, value) & bits_at_most(value, nearest);
    if (current == kAllLanes) [[likely]] {
      return {value, rest};
    }
    return Weight<V>::compensated(value, rest, kFloat16);
  }

  // Returns the weight as it is now stored.
  FASTREG_INLINE V set(int64_t i, int n, Weight<V> w) const {
    const V total = w.total(), stored = rounded<T>(total);
    store(param + i, total, n);
    if constexpr (sizeof(T) == 2) {
      if (compensation) return store(compensation + i, w.left_over(stored), n), total;
    }
    return stored;
  }
};

// Steps the elements from `begin` on. kCommon: the tests for the rarer options are compiled out.
template <class T, bool kCommon>
class Update {
  using V = Wide<T>;

 public:
  Update(const SgdTensor& t, const float* grad_scale, int64_t begin)
      : weights_(t, begin),
        rule_(*t.options, t.first),
        grad_(static_cast<T*>(t.grad) + begin),
        buffer_(t.buffer ? static_cast<T*>(t.buffer) + begin : nullptr),
        unscales_(grad_scale),
        unscale_(grad_scale ? 1.0 / *grad_scale : 1) {}

  FASTREG_INLINE V operator()(int64_t i, int n) const {
    V g = read_ahead(grad_, i, n);
    if (!kCommon && unscales_) store(grad_ + i, g = g * unscale_, n);
    const bool reads = rule_.has_momentum && (kCommon || !rule_.first);
    V velocity = reads ? read_ahead(buffer_, i, n) : V{};
    const Weight<V> w = rule_.template step<kCommon>(weights_.get(i, n), g, velocity);
    if (rule_.has_momentum) store(buffer_ + i, velocity, n);
    return weights_.set(i, n, w);
  }

 private:
  Weights<T> weights_;
  SgdRule<V> rule_;
  T *grad_, *buffer_;
  bool unscales_;
  Arithmetic<T> unscale_;
};

template <class T>
void limit_rows(const Group& group, const Table<Arithmetic<T>>& factors, const Weights<T> weights) {
  using V = Wide<T>;
  map_tile<1>(group, group.tile, factors,
              [=](int64_t i, int n, const Coefficients<Arithmetic<T>, 1>& k) FASTREG_LAMBDA {
                const Weight<V> w = weights.get(i, n);
                if constexpr (sizeof(T) > 2) return weights.set(i, n, {w.total() * k[0], -V{}});
                // A row within the limit keeps all digits of its compensation.
                const auto stays = k[0] == 1;
                return weights.set(
                    i, n, {where(stays, w.value, w.total() * k[0]), where(stays, w.rest, -V{})});
              });
}

// A block's rows are the channels of a walk, so short ones share their vectors.
template <class T, class Update>
void step_rows(const SgdTensor& t, const Update update, int64_t begin, int64_t length) {
  using A = Arithmetic<T>;
  using V = Wide<T>;
  const int64_t rows = length / t.row;
  const Group group = Plan::whole(length, {rows, t.row});
  const Table<A> factors(group, 1);
  const Scratch<double> sums = sum_channels<0, 1>(
      group, factors, [=](int64_t i, int n, const Coefficients<A, 0>&) FASTREG_LAMBDA {
        const V w = update(i, n);
        return Terms<A, 1>{w * w};
      });
  const double* const squares = sums[0];
  const double limit = t.options->norm_limit();
  const auto over = [=](int64_t r) FASTREG_LAMBDA { return squares[r] > limit * limit; };
  if (!count_scalars(rows, over)) return;

  for_each_scalar(rows, [=, factor = factors[0]](int64_t r) FASTREG_LAMBDA {
    const double smaller = max_norm_factor(std::sqrt(squares[r]), limit);
    factor[r] = over(r) ? smaller : 1;
  });
  factors.spread(0, 1);
  limit_rows<T>(group, factors, Weights<T>(t, begin));
}

template <class A, class Update>
__attribute__((noinline)) void step_elements(const Update& update, int64_t length) {
  for_each_vector<Lanes<A>>(0, length, update);
}

// Threads cut a tensor only at multiples of this, so that the order of a row's sum is fixed.
int64_t unit(const SgdTensor& t) { return t.row ? round_up(kBlock, t.row) : 32; }

template <class T, bool kCommon>
void step(const SgdTensor& t, const float* grad_scale, int64_t begin, int64_t end) {
  using Form = Update<T, kCommon>;
  if (!t.row) return step_elements<Arithmetic<T>>(Form(t, grad_scale, begin), end - begin);
  for (const int64_t block = unit(t); begin < end; begin += block) {
    step_rows<T>(t, Form(t, grad_scale, begin), begin, std::min(block, end - begin));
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
      const auto cut = [&](int64_t position) {
        const int64_t offset = std::clamp<int64_t>(position - starts[k], 0, t.numel);
        const bool within = offset > 0 && offset < t.numel;  // most are not, and need no division
        return within ? std::min(round_up(offset, unit(t)), t.numel) : offset;
      };
      const bool common = !a.grad_scale && is_common(*t.options, t.first);
      Types::with(t.param.dtype, [&]<class T>(T) {
        (common ? step<T, true> : step<T, false>)(t, a.grad_scale, cut(begin), cut(end));
      });
    }
  });
}

}  // namespace fastreg::cpu
