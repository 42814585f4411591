// One optimizer step over many tensors. The rules share this file, and so max-norm's loops.
#include "common/adamw.h"
#include "common/sgd.h"
#include "cpu/channels.h"
#include "cpu/kernels.h"
#include "cpu/tensor_list.h"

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

  Weights(const StepTensor& t, int64_t begin)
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
    const V total = w.total();
    const V stored = rounded<T>(total);
    store(param + i, total, n);
    if constexpr (sizeof(T) == 2) {
      if (compensation) {
        store(compensation + i, w.left_over(stored), n);
        return total;
      }
    }
    return stored;
  }
};

// Steps the elements from `begin` on. kCommon: the tests for the rarer options are compiled out.
template <class Rule, class T, bool kCommon>
class Update {
  using V = Wide<T>;

 public:
  Update(const StepTensor& t, typename Rule::Corrections corrections, const Scaling& scaling,
         int64_t begin)
      : weights_(t, begin),
        update_(t.options_of<Rule>(), t.first, corrections, scaling),
        grad_(static_cast<T*>(t.grad) + begin),
        first_(t.first),
        unscales_(scaling.grad_scale),
        unscale_(scaling.grad_scale ? 1.0 / *scaling.grad_scale : 1) {
    const int64_t offset = begin * (has_wide_moments() ? sizeof(float) : sizeof(T));
    for (int k = 0; k < Rule::kMoments; ++k) {
      moments_[k] = t.moments[k] ? static_cast<char*>(t.moments[k]) + offset : nullptr;
    }
  }

  // Returns the weights as they are now stored.
  FASTREG_INLINE V operator()(int64_t i, int n) const {
    V g = read_ahead(grad_, i, n);
    if (!kCommon && unscales_) {
      g = g * unscale_;
      store(grad_ + i, g, n);
    }
    V moments[Rule::kMoments]{};
    if (kCommon || Rule::kCountsSteps || !first_) {
      for_each_moment([&](auto* array, int k)
                          FASTREG_LAMBDA { moments[k] = read_ahead(array, i, n); });
    }
    const Weight<V> w = update_.template step<kCommon>(weights_.get(i, n), g, moments);
    for_each_moment([&](auto* array, int k) FASTREG_LAMBDA { store(array + i, moments[k], n); });
    return weights_.set(i, n, w);
  }

 private:
  FASTREG_INLINE bool has_wide_moments() const {
    return Rule::kWideMoments && sizeof(T) == 2 && weights_.compensation;
  }

  // Calls f(array, k) for each moment that is in use.
  template <class F>
  FASTREG_INLINE void for_each_moment(F f) const {
    const auto stored_as = [&]<class M>(M) FASTREG_LAMBDA {
      FASTREG_UNROLL
      for (int k = 0; k < Rule::kMoments; ++k) {
        if (update_.formula.uses(k)) f(static_cast<M*>(moments_[k]), k);
      }
    };
    if constexpr (Rule::kWideMoments && sizeof(T) == 2) {
      if (has_wide_moments()) return stored_as(float{});
    }
    stored_as(T{});
  }

  Weights<T> weights_;
  WeightUpdate<Rule, V> update_;
  T* grad_;
  void* moments_[Rule::kMoments];
  bool first_, unscales_;
  Arithmetic<T> unscale_;
};

// Reads the weights that an Update has left.
template <class T>
struct Reread {
  Weights<T> weights;

  FASTREG_INLINE Wide<T> operator()(int64_t i, int n) const { return weights.get(i, n).total(); }
};

template <class T>
void scale_rows(const Group& group, const Table<Arithmetic<T>>& factors, const Weights<T> weights) {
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

// Max-norm on a block of the weights that `source` gives. Its rows are the channels of a walk, so
// short ones share their vectors.
template <class T, class Source>
void limit_block(const StepTensor& t, const Source source, int64_t begin, int64_t length) {
  using A = Arithmetic<T>;
  using V = Wide<T>;
  const int64_t rows = length / t.row;
  const Group group = Plan::whole(length, {rows, t.row});
  const Table<A> factors(group, 1);
  const Scratch<double> sums = sum_channels<0, 1>(
      group, factors, [=](int64_t i, int n, const Coefficients<A, 0>&) FASTREG_LAMBDA {
        const V w = source(i, n);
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
  scale_rows<T>(group, factors, Weights<T>(t, begin));
}

template <class A, class Update>
__attribute__((noinline)) void step_elements(const Update& update, int64_t length) {
  for_each_vector<Lanes<A>>(0, length, update);
}

int64_t block_length(const StepTensor& t) { return t.row ? round_up(kBlock, t.row) : 32; }

template <class Rule, class T, bool kCommon>
void step_range(const StepTensor& t, typename Rule::Corrections corrections, const Scaling& scaling,
                int64_t begin, int64_t end) {
  for (const int64_t block = t.row ? block_length(t) : t.numel; begin < end; begin += block) {
    const Update<Rule, T, kCommon> update(t, corrections, scaling, begin);
    const int64_t length = std::min(block, end - begin);
    // Only the common form measures rows as it steps them, since that takes two more copies of its
    // loop to build.
    if constexpr (kCommon) {
      if (t.row) {
        limit_block<T>(t, update, begin, length);
        continue;
      }
    }
    step_elements<Arithmetic<T>>(update, length);
    if (t.row) limit_block<T>(t, Reread<T>{{t, begin}}, begin, length);
  }
}

template <class Rule>
void step(const OptimizerStep& a) {
  if (a.scaling.skips()) return;
  std::vector<typename Rule::Corrections> corrections(a.tensors.size());
  if constexpr (Rule::kCountsSteps) {
    std::ranges::transform(a.tensors, corrections.begin(), [](const StepTensor& t) {
      return Rule::corrections(t.options_of<Rule>(), ++*t.step_count);
    });
  }
  for_each_share(a.tensors, kGrain, block_length, [&](size_t k, int64_t begin, int64_t end) {
    const StepTensor& t = a.tensors[k];
    Types::with(t.param.dtype, [&]<class T>(T) {
      if constexpr (Rule::kHasCommonForm) {
        if (WeightUpdate<Rule, Wide<T>>::is_common(t.options_of<Rule>(), t.first, a.scaling)) {
          return step_range<Rule, T, true>(t, corrections[k], a.scaling, begin, end);
        }
      }
      step_range<Rule, T, false>(t, corrections[k], a.scaling, begin, end);
    });
  });
}

}  // namespace

void sgd_step(const OptimizerStep& a, Context&) { step<Sgd>(a); }
void adamw_step(const OptimizerStep& a, Context&) { step<AdamW>(a); }

}  // namespace fastreg::cpu
