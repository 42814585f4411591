// One launch steps hundreds of tensors, by any rule. They are listed in the kernel's parameters, so
// nothing is copied to the device first, and a CUDA graph records the list with the launch.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/pack.cuh"
#include "cuda/tensor_list.cuh"

namespace fastreg::cuda::optimizer {

inline constexpr int64_t kChunk = 2 * kThreads * kPack;  // elements for a block

template <class Rule>
struct Entry {
  void *param, *grad, *moments[Rule::kMoments];
  float* compensation;
  int64_t numel, row;
  DType dtype;
  uint8_t options;  // an index
  bool first;
  uint8_t team_log2;  // a team of threads takes a whole row under max-norm, and else a whole chunk
  uint8_t turns;      // rows for each team

  FASTREG_INLINE int team() const { return 1 << team_log2; }
  FASTREG_INLINE int64_t run() const { return row ? row : kChunk; }
  FASTREG_INLINE int64_t chunk() const { return run() * turns * (kThreads >> team_log2); }

  // Up to a length where the block can share a row with little waste, a team stays within a warp,
  // and needs no barrier.
  void share_out() {
    const uint64_t packs = ceil_div(run(), kPack);
    const int threads = packs > kThreads ? kThreads : std::min<int>(std::bit_ceil(packs), kWarp);
    team_log2 = std::countr_zero<unsigned>(threads);
    turns = std::clamp<int64_t>(kChunk / (run() * (kThreads / threads)), 1, 16);
  }
};

template <class R, int kEntries, int kOptions>
struct List {
  using Rule = R;
  int count;
  Scaling scaling;
  typename Rule::Corrections* corrections;  // for each entry, if the rule counts steps
  uint32_t first_block[kEntries];
  float* step_counts[Rule::kCountsSteps ? kEntries : 1];
  Entry<Rule> entries[kEntries];
  typename Rule::Options options[kOptions];
};
// A launch copies all of its parameters, so a small model gets a small list.
template <class Rule>
using ShortList = List<Rule, 48, 8>;
template <class Rule>
using LongList = List<Rule, Rule::kMoments == 1 ? 480 : 320, 48>;

// A pack of weights with their compensations.
template <class Rule, class T>
struct Weights {
  using Entry = optimizer::Entry<Rule>;
  using A = Arithmetic<T>;
  Lanes<A> value, rest;

  static FASTREG_DEVICE bool compensated(const Entry& e) {
    return sizeof(T) == 2 && e.compensation;
  }

  template <class S>
  FASTREG_DEVICE Weights(const Entry& e, S s) {
    const Stored<T> param = fetch<T>(e.param, s);
    const Stored<float> saved = compensated(e) ? fetch<float>(e.compensation, s) : Stored<float>{};
    value = param.widen();
    FASTREG_EACH_LANE(l) rest[l] = -A(0);
    if constexpr (sizeof(T) == 2) {
      if (!e.compensation) return;
      const Lanes<A> wide = saved.widen();
      FASTREG_EACH_LANE(l) {
        set(l, Weight<A>::compensated(value[l], wide[l], std::is_same_v<T, __half>));
      }
    }
  }

  FASTREG_DEVICE Weight<A> get(int l) const { return {value[l], rest[l]}; }
  FASTREG_DEVICE void set(int l, Weight<A> w) {
    value[l] = w.value;
    rest[l] = w.rest;
  }

  // Returns the sum of the squares of what was saved.
  template <class S>
  FASTREG_DEVICE A save(const Entry& e, S s) const {
    Lanes<A> saved;
    FASTREG_EACH_LANE(l) saved[l] = get(l).total();
    store<T>(e.param, s, saved);
    if constexpr (sizeof(T) == 2) {
      const Lanes<A> rounded = Stored<T>::narrow(saved).widen();
      if (e.compensation) {
        Lanes<A> left_over;
        FASTREG_EACH_LANE(l) left_over[l] = get(l).left_over(rounded[l]);
        store<float>(e.compensation, s, left_over);
      } else {
        saved = rounded;
      }
    }
    A square = 0;
    FASTREG_EACH_LANE(l) if (l < s.n) square = madd(saved[l], saved[l], square);
    return square;
  }
};

// A pack of one moment. If it is `wide` it is stored as float32, and else as T.
template <class T>
struct Moment {
  using A = Arithmetic<T>;
  Stored<A> raw{};  // a pack of 16-bit values takes the first half

  template <class S>
  FASTREG_DEVICE void load(const void* array, bool wide, S s) {
    if (sizeof(T) > 2 || wide) {
      raw = fetch<A>(array, s);
    } else {
      raw.quads[0] = fetch<T>(array, s).quads[0];
    }
  }

  FASTREG_DEVICE Lanes<A> widen(bool wide) const {
    return sizeof(T) > 2 || wide ? raw.widen() : Stored<T>{{raw.quads[0]}}.widen();
  }

  template <class S>
  static FASTREG_DEVICE void save(void* array, bool wide, S s, const Lanes<A>& values) {
    if (sizeof(T) > 2 || wide) return store<A>(array, s, values);
    store<T>(array, s, values);
  }
};

#define FASTREG_EACH_MOMENT(k) _Pragma("unroll") for (int k = 0; k < Rule::kMoments; ++k)

// Steps one pack, and returns the sum of its new weights' squares.
template <class T, class Rule, class A, class S>
FASTREG_DEVICE A step_pack(const Entry<Rule>& e, const WeightUpdate<Rule, A>& update, bool unscales,
                           A unscale, S s) {
  const bool wide = Rule::kWideMoments && Weights<Rule, T>::compensated(e);
  const Stored<T> grad = fetch<T>(e.grad, s);
  Moment<T> fetched[Rule::kMoments];
  FASTREG_EACH_MOMENT(k) {
    if (e.moments[k] && !e.first) fetched[k].load(e.moments[k], wide, s);
  }
  Weights<Rule, T> w(e, s);

  Lanes<A> g = grad.widen();
  if (unscales) {
    FASTREG_EACH_LANE(l) g[l] *= unscale;
    store<T>(e.grad, s, g);
  }
  Lanes<A> moments[Rule::kMoments];
  FASTREG_EACH_MOMENT(k) moments[k] = fetched[k].widen(wide);
  FASTREG_EACH_LANE(l) {
    A own[Rule::kMoments];
    FASTREG_EACH_MOMENT(k) own[k] = moments[k][l];
    w.set(l, update.step(w.get(l), g[l], own));
    FASTREG_EACH_MOMENT(k) moments[k][l] = own[k];
  }
  FASTREG_EACH_MOMENT(k) {
    if (e.moments[k]) Moment<T>::save(e.moments[k], wide, s, moments[k]);
  }
  return w.save(e, s);
}

// Steps the block's elements from `start` on. A row is measured as it is stepped. If it is too
// long, each thread scales the packs that it has just written, which are still in cache.
template <class T, class S, class Rule>
FASTREG_DEVICE void step_chunk(const Entry<Rule>& e, const typename Rule::Options& options,
                               typename Rule::Corrections corrections, const Scaling& scaling,
                               int64_t start) {
  using A = Arithmetic<T>;
  const WeightUpdate<Rule, A> update(options, e.first, corrections, scaling);
  const A unscale = scaling.grad_scale ? 1 / A(*scaling.grad_scale) : 1;
  const int member = threadIdx.x & (e.team() - 1);
  int64_t begin = start + (threadIdx.x >> e.team_log2) * e.run();

  // Every thread makes the same number of turns, with an empty row if need be, since all must meet.
  FASTREG_NO_UNROLL
  for (int turn = 0; turn < e.turns; ++turn, begin += (kThreads >> e.team_log2) * e.run()) {
    const int64_t end = begin + e.run() < e.numel ? begin + e.run() : e.numel;
    const auto for_each_pack = [&](auto f) {
      if (begin >= end) return;
      FASTREG_NO_UNROLL
      for (int64_t i = (begin & -kPack) + member * kPack; i < end; i += e.team() * kPack) {
        f(S::within(i, begin, end));
      }
    };
    double square = 0;
    for_each_pack([&](S s) {
      const A pack_square = step_pack<T>(e, update, scaling.grad_scale, unscale, s);
      if (e.row) square += pack_square;
    });
    if (!e.row) return;
    square = sum_over(e.team(), square);
    const double limit = options.norm_limit();
    if (!(square > limit * limit)) continue;
    const A factor = max_norm_factor(std::sqrt(square), limit);
    for_each_pack([&](S s) {
      Weights<Rule, T> w(e, s);
      FASTREG_EACH_LANE(l) w.set(l, {w.get(l).total() * factor, -A(0)});
      w.save(e, s);
    });
  }
}

// Doubles need more registers, so only a launch that has some carries their code.
template <class L, bool kDoubles>
__global__ void __launch_bounds__(kThreads, kDoubles                 ? 1
                                            : L::Rule::kMoments == 1 ? 3
                                                                     : 2)
    step_kernel(const __grid_constant__ L list) {
  using Rule = typename L::Rule;
  if (list.scaling.skips()) return;
  const int index = find_entry(list);
  const Entry<Rule>& e = list.entries[index];
  const typename Rule::Options& options = list.options[e.options];
  typename Rule::Corrections corrections{};
  if constexpr (Rule::kCountsSteps) corrections = list.corrections[index];

  const int64_t start = (blockIdx.x - list.first_block[index]) * e.chunk();
  const bool ragged_end = e.numel % kPack != 0 && start + e.chunk() > e.numel;
  bool whole = !ragged_end && e.row % kPack == 0 && aligned(e.param, e.grad, e.compensation);
  FASTREG_EACH_MOMENT(k) whole &= aligned(e.moments[k]);
  Types::with(e.dtype, [&]<class T>(T) {
    if constexpr (kDoubles) {
      step_chunk<T, Span>(e, options, corrections, list.scaling, start);
    } else if constexpr (sizeof(T) < 8) {
      if (whole) return step_chunk<T, WholeSpan>(e, options, corrections, list.scaling, start);
      step_chunk<T, Span>(e, options, corrections, list.scaling, start);
    }
  });
}

// A thread for each tensor. Within the step, a block could not tell whether another had counted.
template <class L>
__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ L list) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= list.count || list.scaling.skips()) return;
  const auto& options = list.options[list.entries[index].options];
  list.corrections[index] = L::Rule::corrections(options, ++*list.step_counts[index]);
}

// Launches as many of the tensors as fit in the list, and returns their number.
template <class L>
size_t step_some(std::span<const StepTensor> tensors, const Scaling& scaling, Context& context) {
  using Rule = typename L::Rule;
  static_assert(sizeof(L) <= kMaxParameterBytes);
  L list{.scaling = scaling};
  int64_t blocks = 0;
  bool doubles = false;
  size_t options = 0;
  const StepOptions* previous = nullptr;
  for (const StepTensor& t : tensors.first(std::min(tensors.size(), std::size(list.entries)))) {
    if (t.options != previous) {
      if (options == std::size(list.options)) break;
      list.options[options++] = t.template options_of<Rule>();
      previous = t.options;
    }
    list.first_block[list.count] = blocks;
    if constexpr (Rule::kCountsSteps) list.step_counts[list.count] = t.step_count;
    Entry<Rule>& e = list.entries[list.count++];
    e = {.param = t.param.data,
         .grad = t.grad,
         .moments = {},  // nvcc mistranslates a list that leaves it out
         .compensation = t.compensation,
         .numel = t.numel,
         .row = t.row,
         .dtype = t.param.dtype,
         .options = static_cast<uint8_t>(options - 1),
         .first = t.first};
    std::copy_n(t.moments, Rule::kMoments, e.moments);
    e.share_out();
    blocks += ceil_div(e.numel, e.chunk());
    doubles |= e.dtype == DType::Float64;
  }
  if constexpr (Rule::kCountsSteps) {
    list.corrections = allocate<typename Rule::Corrections>(list.count, context);
    launch("counting steps", count_kernel<L>, {ceil_div(list.count, kThreads)}, context, list);
  }
  const auto kernel = doubles ? step_kernel<L, true> : step_kernel<L, false>;
  if (blocks) launch("an optimizer step", kernel, {blocks, kSharedBytes}, context, list);
  return list.count;
}

template <class Rule>
void step(const OptimizerStep& a, Context& context) {
  for (auto rest = a.tensors; !rest.empty();) {
    const bool few = rest.size() <= std::extent_v<decltype(ShortList<Rule>::entries)>;
    const auto some = few ? step_some<ShortList<Rule>> : step_some<LongList<Rule>>;
    rest = rest.subspan(some(rest, a.scaling, context));
  }
}

}  // namespace fastreg::cuda::optimizer
