// One launch steps hundreds of tensors. They are listed in the kernel's parameters, so nothing is
// copied to the device first, and a CUDA graph records the list with the launch.
#include <algorithm>
#include <bit>

#include "cuda/kernels.h"
#include "cuda/pack.cuh"

namespace fastreg::cuda {
namespace {

constexpr int64_t kChunk = 2 * kThreads * kPack;  // elements for a block
constexpr int kWarps = kThreads / kWarp;
constexpr int kSharedBytes = kWarps * sizeof(double);

struct Entry {
  void *param, *grad, *buffer;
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

template <int kEntries, int kOptions>
struct List {
  int count;
  const float *grad_scale, *found_inf;
  uint32_t first_block[kEntries];
  Entry entries[kEntries];
  SgdOptions options[kOptions];
};
// A launch copies all of its parameters, so a small model gets a small list.
using ShortList = List<48, 8>;
using LongList = List<480, 48>;
static_assert(sizeof(ShortList) <= 4096 && sizeof(LongList) <= 32764);

// A pack of weights with their compensations.
template <class T>
struct Weights {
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

// The sum over a team. The whole block must call it.
FASTREG_DEVICE double sum_over(int team, double value) {
  value = team_sum(value, team < kWarp ? team : kWarp);
  if (team <= kWarp) return value;
  double* const warp_sums = shared_memory<double>();
  __syncthreads();  // the last turn's sums have been read
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  return team_sum(warp_sums[threadIdx.x % kWarps], kWarps);
}

// Steps the block's elements from `start` on. A row is measured as it is stepped. If it is too
// long, each thread scales the packs that it has just written, which are still in cache.
template <class T, class S>
FASTREG_DEVICE void step_chunk(const Entry& e, const SgdOptions& options, const float* grad_scale,
                               int64_t start) {
  using A = Arithmetic<T>;
  const SgdRule<A> rule(options, e.first);
  const A unscale = grad_scale ? 1 / A(*grad_scale) : 1;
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
      const Stored<T> grad = fetch<T>(e.grad, s);
      const Stored<T> buffer = e.buffer && !e.first ? fetch<T>(e.buffer, s) : Stored<T>{};
      Weights<T> w(e, s);
      Lanes<A> g = grad.widen();
      Lanes<A> velocity = buffer.widen();
      if (grad_scale) {
        FASTREG_EACH_LANE(l) g[l] *= unscale;
        store<T>(e.grad, s, g);
      }
      FASTREG_EACH_LANE(l) w.set(l, rule.step(w.get(l), g[l], velocity[l]));
      if (e.buffer) store<T>(e.buffer, s, velocity);
      const A pack_square = w.save(e, s);
      if (e.row) square += pack_square;
    });
    if (!e.row) return;
    square = sum_over(e.team(), square);
    const double limit = options.norm_limit();
    if (!(square > limit * limit)) continue;
    const A factor = max_norm_factor(std::sqrt(square), limit);
    for_each_pack([&](S s) {
      Weights<T> w(e, s);
      FASTREG_EACH_LANE(l) w.set(l, {w.get(l).total() * factor, -A(0)});
      w.save(e, s);
    });
  }
}

// Doubles need more registers, so only a launch that has some carries their code.
template <class L, bool kDoubles>
__global__ void __launch_bounds__(kThreads, kDoubles ? 1 : 3)
    sgd_kernel(const __grid_constant__ L list) {
  if (list.found_inf && *list.found_inf != 0) return;
  int low = 0;
  for (int high = list.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (list.first_block[middle] <= blockIdx.x ? low : high) = middle;
  }
  const Entry& e = list.entries[low];
  const SgdOptions& options = list.options[e.options];
  const int64_t start = (blockIdx.x - list.first_block[low]) * e.chunk();
  const bool ragged_end = e.numel % kPack != 0 && start + e.chunk() > e.numel;
  const bool whole =
      !ragged_end && e.row % kPack == 0 && aligned(e.param, e.grad, e.buffer, e.compensation);
  Types::with(e.dtype, [&]<class T>(T) {
    if constexpr (kDoubles) {
      step_chunk<T, Span>(e, options, list.grad_scale, start);
    } else if constexpr (sizeof(T) < 8) {
      if (whole) return step_chunk<T, WholeSpan>(e, options, list.grad_scale, start);
      step_chunk<T, Span>(e, options, list.grad_scale, start);
    }
  });
}

// Launches as many of the tensors as fit in the list, and returns their number.
template <class L>
size_t step_some(const SgdStep& a, std::span<const SgdTensor> tensors, Context& context) {
  L list{0, a.grad_scale, a.found_inf};
  int64_t blocks = 0;
  bool doubles = false;
  size_t options = 0;
  const SgdOptions* previous = nullptr;
  for (const SgdTensor& t : tensors.first(std::min(tensors.size(), std::size(list.entries)))) {
    if (t.options != previous) {
      if (options == std::size(list.options)) break;
      list.options[options++] = *(previous = t.options);
    }
    list.first_block[list.count] = blocks;
    Entry& e = list.entries[list.count++];
    e = {.param = t.param.data,
         .grad = t.grad,
         .buffer = t.buffer,
         .compensation = t.compensation,
         .numel = t.numel,
         .row = t.row,
         .dtype = t.param.dtype,
         .options = static_cast<uint8_t>(options - 1),
         .first = t.first};
    e.share_out();
    blocks += ceil_div(e.numel, e.chunk());
    doubles |= e.dtype == DType::Float64;
  }
  const auto kernel = doubles ? sgd_kernel<L, true> : sgd_kernel<L, false>;
  launch("the SGD step", kernel, {blocks, kSharedBytes}, context, list);
  return list.count;
}

}  // namespace

void sgd_step(const SgdStep& a, Context& context) {
  for (auto rest = a.tensors; !rest.empty();) {
    const auto step = rest.size() <= std::extent_v<decltype(ShortList::entries)>
                          ? step_some<ShortList>
                          : step_some<LongList>;
    rest = rest.subspan(step(a, rest, context));
  }
}

}  // namespace fastreg::cuda

// Any use of a kernel starts the runtime and loads code. This one has the most parameters.
const char* fastreg_cuda_error() {
  using namespace fastreg::cuda;
  const cudaError_t status = cudaFuncSetAttribute(
      sgd_kernel<LongList, false>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
