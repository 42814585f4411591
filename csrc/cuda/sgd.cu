// One launch steps hundreds of tensors. They are listed in the kernel's parameters, so nothing is
// copied to the device first, and a CUDA graph records the list with the launch.
#include <algorithm>
#include <bit>

#include "cuda/kernels.h"
#include "cuda/pack.cuh"

namespace fastreg::cuda {
namespace {

constexpr int64_t kChunk = 2 * kThreads * kPack;  // elements for a block

struct Entry {
  void *param, *grad, *buffer;
  float* compensation;
  int64_t numel, row;
  DType dtype;
  uint8_t options;  // an index
  bool first;

  // Under max-norm a block takes whole rows.
  FASTREG_INLINE int64_t chunk() const {
    return row == 0 ? kChunk : row < kChunk ? kChunk / row * row : row;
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

template <class T>
struct Weights {
  using A = Arithmetic<T>;
  Lanes<A> value, rest;

  FASTREG_DEVICE Weights(const Entry& e, Span s) : value(load<T>(e.param, s)) {
    FASTREG_EACH_LANE(l) rest[l] = -A(0);
    if constexpr (sizeof(T) == 2) {
      if (!e.compensation) return;
      const Lanes<A> saved = load<float>(e.compensation, s);
      FASTREG_EACH_LANE(l)
      set(l, Weight<A>::compensated(value[l], saved[l], std::is_same_v<T, __half>));
    }
  }

  FASTREG_DEVICE Weight<A> get(int l) const { return {value[l], rest[l]}; }
  FASTREG_DEVICE void set(int l, Weight<A> w) { value[l] = w.value, rest[l] = w.rest; }

  FASTREG_DEVICE void save(const Entry& e, Span s) const {
    Lanes<A> out;
    FASTREG_EACH_LANE(l) out[l] = get(l).total();
    store<T>(e.param, s, out);
    if constexpr (sizeof(T) == 2) {
      if (!e.compensation) return;
      FASTREG_EACH_LANE(l) out[l] = get(l).left_over(static_cast<A>(static_cast<T>(out[l])));
      store<float>(e.compensation, s, out);
    }
  }
};

// Calls f(span) for one team member's packs of [begin, end).
template <class F>
FASTREG_DEVICE void for_each_pack(int64_t begin, int64_t end, int member, int team, F f) {
  for (int64_t i = begin - begin % kPack + member * kPack; i < end; i += team * kPack) {
    f(Span::within(i, begin, end));
  }
}

template <class T>
FASTREG_DEVICE void update(const Entry& e, const SgdOptions& options, const float* grad_scale,
                           int64_t begin, int64_t end) {
  using A = Arithmetic<T>;
  const SgdRule<A> rule(options, e.first);
  const A unscale = grad_scale ? 1 / A(*grad_scale) : 1;
  for_each_pack(begin, end, threadIdx.x, kThreads, [&](Span s) {
    const Stored<T> stored_grad = fetch<T>(e.grad, s);
    const Stored<T> stored_buffer = e.buffer && !e.first ? fetch<T>(e.buffer, s) : Stored<T>{};
    Weights<T> w(e, s);
    Lanes<A> g = stored_grad.widen(), velocity = stored_buffer.widen();
    if (grad_scale) {
      FASTREG_EACH_LANE(l) g[l] *= unscale;
      store<T>(e.grad, s, g);
    }
    FASTREG_EACH_LANE(l) w.set(l, rule.step(w.get(l), g[l], velocity[l]));
    w.save(e, s);
    if (e.buffer) store<T>(e.buffer, s, velocity);
  });
}

// A team of threads measures each row, which is still in cache, and scales it if it is too long.
template <class T>
FASTREG_DEVICE void limit_norms(const Entry& e, double limit, int64_t begin, int64_t end) {
  using A = Arithmetic<T>;
  int team = 1;
  while (team < kWarp && team * kPack < e.row) team *= 2;
  if (e.row > kChunk / (kThreads / kWarp)) team = kThreads;
  const int member = threadIdx.x % team;
  double* const warp_sums = shared_memory<double>();

  // Every thread makes the same number of turns, with an empty row if need be, since all must meet.
  for (int64_t turn = begin; turn < end; turn += kThreads / team * e.row) {
    const int64_t start = turn + threadIdx.x / team * e.row;
    const int64_t from = start < end ? start : 0, to = start < end ? start + e.row : 0;
    double square = 0;
    for_each_pack(from, to, member, team, [&](Span s) {
      const Weights<T> w(e, s);
      A sum = 0;
      FASTREG_EACH_LANE(l) sum = madd(w.get(l).total(), w.get(l).total(), sum);
      square += sum;
    });
    square = team_sum(square, team < kWarp ? team : kWarp);
    if (team == kThreads) {
      __syncthreads();  // the last turn's sums have been read
      if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = square;
      __syncthreads();
      square = team_sum(warp_sums[threadIdx.x % (kThreads / kWarp)], kThreads / kWarp);
    }
    if (!(square > limit * limit)) continue;
    const A factor = max_norm_factor(std::sqrt(square), limit);
    for_each_pack(from, to, member, team, [&](Span s) {
      Weights<T> w(e, s);
      FASTREG_EACH_LANE(l) w.set(l, {w.get(l).total() * factor, -A(0)});
      w.save(e, s);
    });
  }
}

template <class L>
__global__ void __launch_bounds__(kThreads) sgd_kernel(const __grid_constant__ L list) {
  if (list.found_inf && *list.found_inf != 0) return;
  int low = 0;
  for (int high = list.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (list.first_block[middle] <= blockIdx.x ? low : high) = middle;
  }
  const Entry& e = list.entries[low];
  const SgdOptions& options = list.options[e.options];
  const int64_t begin = (blockIdx.x - list.first_block[low]) * e.chunk();
  const int64_t end = begin + e.chunk() < e.numel ? begin + e.chunk() : e.numel;
  Types::with(e.dtype, [&](auto t) {
    update<decltype(t)>(e, options, list.grad_scale, begin, end);
    if (!e.row) return;
    __syncthreads();  // rows are measured by other threads than wrote them
    limit_norms<decltype(t)>(e, options.max_norm, begin, end);
  });
}

// Launches as many of the tensors as fit in the list, and returns their number.
template <class L>
size_t step_some(const SgdStep& a, std::span<const SgdTensor> tensors, Context& context) {
  L list{0, a.grad_scale, a.found_inf};
  int64_t blocks = 0;
  size_t options = 0;
  const SgdOptions* previous = nullptr;
  for (const SgdTensor& t : tensors.first(std::min(tensors.size(), std::size(list.entries)))) {
    if (t.options != previous) {
      if (options == std::size(list.options)) break;
      list.options[options++] = *(previous = t.options);
    }
    list.first_block[list.count] = blocks;
    const Entry& e = list.entries[list.count++] = {
        t.param.data, t.grad, t.buffer,      t.compensation,
        t.numel,      t.row,  t.param.dtype, static_cast<uint8_t>(options - 1),
        t.first};
    blocks += ceil_div(e.numel, e.chunk());
  }
  launch("the SGD step", sgd_kernel<L>, {blocks, kThreads / kWarp * sizeof(double)}, context, list);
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
