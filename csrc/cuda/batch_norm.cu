// Each direction is one kernel with two stages: sum over the batch, then apply.
//
//   one launch   A block has whole channels. It runs both stages, and keeps its input in shared
//                memory between them.
//   two passes   Blocks share channels. The stages are launched apart, with a merge of the blocks'
//                sums between them.
//   grid sync    As two passes, but in one cooperative launch that keeps the input on chip.
//                Chosen only under FASTREG_CUDA_GRID_SYNC=1.
#include <cooperative_groups.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "common/batch_norm.h"
#include "cuda/channels.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/kernels.h"

namespace fastreg::cuda {
namespace {

// The rows of a block's coefficient table; see common/batch_norm.h.
enum Row { kMean, kScale, kShift, kSlope, kOffset, kRows };

// What one launch does.
struct Stages {
  bool sum, apply;
  int kept;             // of each thread's first packs, this many stay in shared memory
  PartialSums partial;  // unless one block sums and applies. Merged totals are in part 0.
};

template <class A>
struct alignas(16) Shared {
  SumSpace<A> space;
  A table[kRows][kMaxSlab];
};

// The packs that stay on chip. A thread reads only what it wrote itself.
template <class T, int kArrays>
struct Stash {
  static constexpr int kStepBytes = kArrays * kThreads * sizeof(Stored<T>);

  static FASTREG_DEVICE uint4& at(int step, int array, int quad) {
    uint4* const quads = reinterpret_cast<uint4*>(shared_memory<Shared<Arithmetic<T>>>() + 1);
    return quads[((step * kArrays + array) * Stored<T>::kQuads + quad) * kThreads + threadIdx.x];
  }
  static FASTREG_DEVICE void put(int step, int array, const Stored<T>& pack) {
    FASTREG_UNROLL
    for (int q = 0; q < pack.kQuads; ++q) at(step, array, q) = pack.quads[q];
  }
  static FASTREG_DEVICE Stored<T> get(int step, int array) {
    Stored<T> pack;
    FASTREG_UNROLL
    for (int q = 0; q < pack.kQuads; ++q) pack.quads[q] = at(step, array, q);
    return pack;
  }
};

// A block's state, and what both directions do with it. Thread c looks after the slab's channel c.
template <class T>
struct Block {
  using A = Arithmetic<T>;
  const BatchNorm& a;
  const Plan& plan;
  const Stages& stages;
  const Tile tile;
  Shared<A>& shared;

  // A pass that only applies runs backwards, starting with what the last one left in L2.
  FASTREG_DEVICE Block(const BatchNorm& a, const Plan& plan, const Stages& stages)
      : a(a),
        plan(plan),
        stages(stages),
        tile(plan, stages.sum ? blockIdx.x : gridDim.x - 1 - blockIdx.x),
        shared(*shared_memory<Shared<A>>()) {}

  FASTREG_DEVICE bool has_channel() const { return threadIdx.x < tile.channels; }
  FASTREG_DEVICE int64_t channel() const { return tile.first + threadIdx.x; }
  FASTREG_DEVICE A& own(Row row) const { return shared.table[row][threadIdx.x]; }
  FASTREG_DEVICE double& own_total(int which) const {
    return shared.space.totals[which][threadIdx.x];
  }
  FASTREG_DEVICE A& saved(int field) const {
    return static_cast<A*>(a.statistics.data)[field * plan.channels + channel()];
  }
  FASTREG_DEVICE Lanes<A> lanes(Row row) const { return tile.spread(shared.table[row]); }

  FASTREG_DEVICE void normalize_rows(Statistics<A> s) const {
    const A weight = read<A>(a.weight, channel(), 1);
    own(kMean) = s.mean_high;
    own(kScale) = s.scale(weight);
    own(kShift) = s.shift(weight, read<A>(a.bias, channel(), 0));
  }

  // Turns the block's totals into the batch's. Returns false if a later launch has to go on.
  FASTREG_DEVICE bool exchange_totals() const {
    const PartialSums& partial = stages.partial;
    if (!partial.values) return true;
    if (stages.sum && has_channel()) {
      for (int s = 0; s < 2; ++s)
        partial.at(s * plan.channels + channel(), tile.part) = own_total(s);
    }
    if (!stages.apply) return false;
    if (stages.sum) {
      cooperative_groups::this_grid().sync();
      partial.merge([&](int64_t index, double total) { partial.at(index, 0) = total; });
      cooperative_groups::this_grid().sync();
    }
    if (has_channel()) {
      for (int s = 0; s < 2; ++s) own_total(s) = partial.at(s * plan.channels + channel(), 0);
    }
    return true;
  }
};

// The same in every block that shares the channel.
template <class T>
FASTREG_DEVICE Arithmetic<T> choose_pivot(const Block<T>& b) {
  const auto sample = [&](int k) {
    const Plan& p = b.plan;
    const int64_t i =
        b.channel() * p.inner + sample_offset(k, p.rows, p.channels * p.inner, p.inner);
    return static_cast<Arithmetic<T>>(static_cast<const T*>(b.a.x.data)[i]);
  };
  return median(sample(0), sample(1), sample(2));
}

// Leaves the block's sums of (x - pivot) and of its square in its totals.
template <class T>
FASTREG_DEVICE void sum_moments(const Block<T>& b, double pivot) {
  using A = Arithmetic<T>;
  const double count = b.tile.count();
  if (b.has_channel()) b.own(kMean) = pivot;
  __syncthreads();
  for (bool retried = false;; retried = true) {
    const Lanes<A> centre = b.lanes(kMean);
    Lanes<A> first{}, second{};
    b.tile.template walk<8 / sizeof(T)>([&](int, Span s) { return fetch<T>(b.a.x.data, s); },
                                        [&](int step, Span s, const Stored<T>& stored) {
                                          if (step < b.stages.kept)
                                            Stash<T, 1>::put(step, 0, stored);
                                          const Lanes<A> x = stored.widen();
                                          FASTREG_EACH_LANE(l) {
                                            const A d = l < s.n ? x[l] - centre[l] : 0;
                                            first[l] += d, second[l] = madd(d, d, second[l]);
                                          }
                                        });
    b.tile.total(first, b.shared.space, 0);
    b.tile.total(second, b.shared.space, 1);
    bool poor = false;
    if (b.has_channel() && !retried) {
      const Moments m = Moments::around(pivot, b.own_total(0) / count, b.own_total(1) / count);
      poor = m.pivot_was_poor();
      if (poor) b.own(kMean) = m.mean();
    }
    if (!__syncthreads_or(poor)) break;
  }
  if (b.has_channel()) {  // back to the common pivot: doubles can afford the cancellation
    const double moved = b.own(kMean) - pivot;
    b.own_total(1) += moved * (2 * b.own_total(0) + count * moved);
    b.own_total(0) += count * moved;
  }
}

// The moments that the channel is normalised by, and how many values they come from.
template <class T>
FASTREG_DEVICE Moments settle(const BatchNormForward& a, const Block<T>& b, double pivot,
                              double& count) {
  const int64_t c = b.channel();
  if (a.pool.all) {
    const PoolEntry all = PoolEntry::merged(a.pool.all, a.pool.ranks, b.plan.channels, c);
    count = all.count;
    return {all.first, 0, all.second};
  }
  count = b.plan.rows * b.plan.inner;
  return a.training ? Moments::around(pivot, b.own_total(0) / count, b.own_total(1) / count)
                    : Moments{read<double>(a.running_mean, c), 0, read<double>(a.running_var, c)};
}

// Of the blocks that share a channel, one saves its statistics and updates the running ones.
template <class T>
FASTREG_DEVICE Statistics<Arithmetic<T>> record(const BatchNormForward& a, const Block<T>& b,
                                                double pivot) {
  const int64_t c = b.channel();
  double count;
  const Moments m = settle(a, b, pivot, count);
  const auto s = Statistics<Arithmetic<T>>::of(m, a.eps);
  if (b.tile.part != 0) return s;
  if (a.statistics) b.saved(0) = s.mean_high, b.saved(1) = s.mean_low, b.saved(2) = s.invstd;
  if (a.pool.own) PoolEntry{count, m.mean(), m.variance}.put(a.pool.own, b.plan.channels, c);
  if (a.training && count > 1) {
    const double momentum = a.cumulative ? 1.0 / *a.batches : a.momentum;
    const auto update = [&](Array running, double batch) {
      write(running, c, moving_average(read<double>(running, c), batch, momentum));
    };
    update(a.running_mean, m.mean());
    update(a.running_var, m.variance * (count / (count - 1)));
  }
  return s;
}

// Doubles need twice the registers.
template <class T>
constexpr int kBlocksPerProcessor = sizeof(T) == 8 ? 1 : 2;

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor<T>)
    batch_norm_forward_kernel(const __grid_constant__ BatchNormForward a,
                              const __grid_constant__ Epilogue<Arithmetic<T>> epilogue,
                              const __grid_constant__ Plan plan,
                              const __grid_constant__ Stages stages) {
  using A = Arithmetic<T>;
  const Block<T> b(a, plan, stages);
  const double pivot = a.training && b.has_channel() ? choose_pivot(b) : 0;
  if (stages.sum) {
    if (a.batches && blockIdx.x == 0 && threadIdx.x == 0) ++*a.batches;
    sum_moments(b, pivot);
  }
  if (!b.exchange_totals()) return;
  if (b.has_channel()) b.normalize_rows(record(a, b, pivot));
  if (!a.y) return;
  __syncthreads();

  struct Fetched {
    Stored<T> x, residual;
  };
  const Lanes<A> mean = b.lanes(kMean), scale = b.lanes(kScale), shift = b.lanes(kShift);
  b.tile.template walk<sizeof(T) == 8 ? 1 : 2>(
      [&](int step, Span s) {
        return Fetched{step < stages.kept ? Stash<T, 1>::get(step, 0) : fetch<T>(a.x.data, s),
                       a.residual ? fetch<T>(a.residual.data, s) : Stored<T>{}};
      },
      [&](int, Span s, const Fetched& in) {
        Lanes<A> z = in.x.widen();
        FASTREG_EACH_LANE(l) z[l] = madd(z[l] - mean[l], scale[l], shift[l]);
        epilogue.through_path(s, z);
        if (a.residual) z += in.residual.widen();
        epilogue.forward(s, epilogue.drawn_bits(s), z);
        store<T>(a.y.data, s, z);
      });
}

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor<T>)
    batch_norm_backward_kernel(const __grid_constant__ BatchNormBackward a,
                               const __grid_constant__ Epilogue<Arithmetic<T>> epilogue,
                               const __grid_constant__ Plan plan,
                               const __grid_constant__ Stages stages) {
  using A = Arithmetic<T>;
  using Kept = Stash<T, 2>;
  constexpr int kBatch = sizeof(T) == 2 ? 2 : 1;
  const Block<T> b(a, plan, stages);
  const auto statistics = [&] { return Statistics<A>{b.saved(0), b.saved(1), b.saved(2)}; };
  if (b.has_channel()) b.normalize_rows(statistics());
  __syncthreads();

  struct Fetched {
    Stored<T> x, grad;
    uint32_t bits;
  };
  const auto from_memory = [&](int, Span s) {
    return Fetched{fetch<T>(a.x.data, s), fetch<T>(a.grad_y.data, s), epilogue.saved_bits(s)};
  };
  const Lanes<A> mean = b.lanes(kMean), scale = b.lanes(kScale), shift = b.lanes(kShift);
  // Sets d = x - mean, and returns the gradient of the normalised value.
  const auto gradient = [&](Span s, const Fetched& in, Lanes<A>& d, Array grad_residual) {
    d = in.x.widen();
    FASTREG_EACH_LANE(l) d[l] -= mean[l];
    Lanes<A> g = in.grad.widen();
    epilogue.through_mask(in.bits, g);
    if (a.activation.kind) {
      Lanes<A> z;
      FASTREG_EACH_LANE(l) z[l] = madd(d[l], scale[l], shift[l]);
      epilogue.through_path(s, z);
      if (a.residual) z += load<T>(a.residual.data, s);
      epilogue.through_activation(z, g);
    }
    if (grad_residual) store<T>(grad_residual.data, s, g);
    epilogue.through_path(s, g);
    return g;
  };

  if (stages.sum) {
    Lanes<A> sum_g{}, sum_gd{};
    b.tile.template walk<kBatch>(from_memory, [&](int step, Span s, const Fetched& in) {
      if (step < stages.kept) Kept::put(step, 0, in.x), Kept::put(step, 1, in.grad);
      Lanes<A> d;
      const Lanes<A> g = gradient(s, in, d, {});
      FASTREG_EACH_LANE(l) if (l < s.n) sum_g[l] += g[l], sum_gd[l] = madd(g[l], d[l], sum_gd[l]);
    });
    b.tile.total(sum_g, b.shared.space, 0);
    b.tile.total(sum_gd, b.shared.space, 1);
  }
  if (!b.exchange_totals()) return;
  if (b.has_channel() && a.needs_sums()) {
    const PoolEntry sums =
        a.pool.all ? PoolEntry::at(a.pool.all, 0, plan.channels, b.channel())
                   : PoolEntry{double(plan.rows * plan.inner), b.own_total(0), b.own_total(1)};
    const auto g = ChannelGradient<A>::of(statistics(), b.own(kScale), sums.first, sums.second,
                                          a.training ? 1 / sums.count : 0);
    b.own(kSlope) = g.slope, b.own(kOffset) = g.offset;
    if (b.tile.part == 0) {
      write(a.grad_weight, b.channel(), g.weight), write(a.grad_bias, b.channel(), g.bias);
      if (a.pool.own) sums.put(a.pool.own, plan.channels, b.channel());
    }
  }
  if (!a.grad_x) return;
  __syncthreads();

  const Lanes<A> slope = b.lanes(kSlope), offset = b.lanes(kOffset);
  b.tile.template walk<kBatch>(
      [&](int step, Span s) {
        if (step >= stages.kept) return from_memory(step, s);
        return Fetched{Kept::get(step, 0), Kept::get(step, 1), epilogue.saved_bits(s)};
      },
      [&](int, Span s, const Fetched& in) {
        Lanes<A> d;
        Lanes<A> g = gradient(s, in, d, a.grad_residual);
        // In eval mode an element's gradient depends on no other, not even on a NaN.
        FASTREG_EACH_LANE(l)
        g[l] = madd(g[l], scale[l], a.training ? madd(d[l], slope[l], offset[l]) : 0);
        store<T>(a.grad_x.data, s, g);
      });
}

bool grid_sync_allowed() {
  const char* const setting = std::getenv("FASTREG_CUDA_GRID_SYNC");
  return setting && std::string_view(setting) == "1" && current_device().cooperative;
}

// What decides between the forms.
struct Needs {
  bool sums;
  bool barrier;    // between the stages and across blocks, even if none share a channel
  int step_bytes;  // of shared memory, to keep one more pack a thread
};

template <class T, class Arguments, class... Rest>
void run(const char* name, void (*kernel)(Arguments, Rest...), const Arguments& a, const Plan& plan,
         Needs needs, Context& context) {
  constexpr int kFixed = sizeof(Shared<Arithmetic<T>>);
  const Epilogue<Arithmetic<T>> epilogue(a);
  const auto start = [&](Stages stages, bool cooperative = false) {
    const Grid grid{plan.blocks(), kFixed + stages.kept * needs.step_bytes, cooperative};
    launch(name, kernel, grid, context, a, epilogue, plan, stages);
  };
  if (!needs.sums || a.pool.all) return start({false, true, 0, {}});

  const Device& device = current_device();
  const int reread = a.pool.own ? 0 : plan.steps;
  const int kept = std::clamp((device.shared_bytes - kFixed) / needs.step_bytes, 0, reread);
  if (plan.parts == 1 && !needs.barrier) return start({true, true, kept, {}});

  const PartialSums partial = PartialSums::allocate(plan, 2, context);
  if (plan.blocks() <= kBlocksPerProcessor<T> * device.multiprocessors && grid_sync_allowed()) {
    return start({true, true, kept, partial}, true);
  }
  start({true, false, 0, partial});
  if (plan.parts > 1) merge(partial, {partial.values, DType::Float64}, plan.parts, context);
  start({false, true, 0, partial});
}

template <class T>
void forward(const BatchNormForward& a, Context& context) {
  const Plan plan(a.numel, a.channels);
  if (a.mask.bits && plan.ragged()) {
    check(cudaMemsetAsync(a.mask.bits, 0, ceil_div(a.numel, 32) * 4,
                          static_cast<cudaStream_t>(context.stream)),
          "clearing a mask");
  }
  // A cumulative average reads the counter that the first stage increments.
  run<T>("batch_norm", batch_norm_forward_kernel<T>, a, plan,
         {a.training, a.cumulative, Stash<T, 1>::kStepBytes}, context);
}

template <class T>
void backward(const BatchNormBackward& a, Context& context) {
  run<T>("batch_norm's backward pass", batch_norm_backward_kernel<T>, a, Plan(a.numel, a.channels),
         {a.needs_sums(), false, Stash<T, 2>::kStepBytes}, context);
}

}  // namespace

void batch_norm_forward(const BatchNormForward& a, Context& context) {
  Types::with(a.x.dtype, [&]<class T>(T) { forward<T>(a, context); });
}

void batch_norm_backward(const BatchNormBackward& a, Context& context) {
  Types::with(a.x.dtype, [&]<class T>(T) { backward<T>(a, context); });
}

}  // namespace fastreg::cuda
