#include "cuda/batch_norm.cuh"
#include "cuda/kernels.h"

namespace fastreg::cuda {
namespace batch_norm {
namespace {

// Packs in flight for each thread.
template <class T, class S>
constexpr int kSumBatch = (S::kWhole ? 2 : 1) * (sizeof(T) == 2 ? 2 : 1);
template <class T>
constexpr int kApplyBatch = sizeof(T) == 2 ? 2 : 1;

// The same in every block that shares the channel.
template <class T>
FASTREG_DEVICE Arithmetic<T> choose_pivot(const Block<T>& b) {
  const Plan& plan = b.plan;
  const T* const x = static_cast<const T*>(b.a.x.data) + b.tile.channel() * plan.inner;
  const auto sample = [&](int k) {
    return static_cast<Arithmetic<T>>(
        x[sample_offset(k, plan.rows, plan.row_length(), plan.inner)]);
  };
  return median(sample(0), sample(1), sample(2));
}

// Leaves the block's sums of (x - pivot) and of its square in its totals. The table's mean has to
// start as the pivot.
template <class T, class Walk>
FASTREG_DEVICE void sum_moments(const Block<T>& b, Walk& walk, double pivot) {
  using A = Arithmetic<T>;
  const double count = b.tile.count();
  const double share = 1 / count;
  FASTREG_NO_UNROLL
  for (bool retried = false;; retried = true) {
    const Lanes<A> centre = b.lanes(kMean);
    Lanes<A> sums[2] = {};
    walk.for_each([&](int step, auto s, const Stored<T>& in) {
      if (step < b.stages.kept) Stash<T, 1>::put(step, 0, in);
      const Lanes<A> x = in.widen();
      FASTREG_EACH_LANE(l) {
        const A d = l < s.n ? x[l] - centre[l] : 0;
        sums[0][l] += d;
        sums[1][l] = madd(d, d, sums[1][l]);
      }
    });
    b.tile.total(sums, b.shared.space);
    bool poor = false;
    if (b.tile.has_channel() && !retried) {
      const Moments m = Moments::around(pivot, b.own_total(0) * share, b.own_total(1) * share);
      poor = m.pivot_was_poor();
      if (poor) b.own(kMean) = m.mean();
    }
    if (!__syncthreads_or(poor)) break;
    walk.restart();
  }
  if (b.tile.has_channel()) {  // back to the common pivot: doubles can afford the cancellation
    const double moved = b.own(kMean) - pivot;
    b.own_total(1) += moved * (2 * b.own_total(0) + count * moved);
    b.own_total(0) += count * moved;
  }
}

// The moments that the channel is normalised by, and how many values they come from.
template <class T>
FASTREG_DEVICE Moments settle(const BatchNormForward& a, const Block<T>& b, double pivot,
                              double& count) {
  if (a.cross_rank.all) {
    const CrossRankEntry all = CrossRankEntry::merged(a.cross_rank.all, a.cross_rank.ranks,
                                                      b.plan.channels, b.tile.channel());
    count = all.count;
    return {all.first, 0, all.second};
  }
  count = b.plan.rows * b.plan.inner;
  return a.training ? Moments::around(pivot, b.own_total(0) / count, b.own_total(1) / count)
                    : Moments{b.own(kRunningMean), 0, b.own(kRunningVar)};
}

// Of the blocks that share a channel, one saves its statistics and updates the running ones.
template <class T>
FASTREG_DEVICE Statistics<Arithmetic<T>> record(const BatchNormForward& a, const Block<T>& b,
                                                double pivot) {
  const int64_t c = b.tile.channel();
  double count;
  const Moments m = settle(a, b, pivot, count);
  const auto s = Statistics<Arithmetic<T>>::of(m, a.eps);
  if (b.tile.part != 0) return s;
  if (a.statistics) {
    b.saved(0) = s.mean_high;
    b.saved(1) = s.mean_low;
    b.saved(2) = s.invstd;
  }
  if (a.affine) {
    auto* const affine = static_cast<Arithmetic<T>*>(a.affine.data);
    affine[c] = b.own(kWeight);
    affine[b.plan.channels + c] = b.own(kBias);
  }
  if (a.cross_rank.own)
    CrossRankEntry{count, m.mean(), m.variance}.put(a.cross_rank.own, b.plan.channels, c);
  if (a.training && count > 1) {
    const double momentum = a.cumulative ? 1.0 / *a.batches : a.momentum;
    const double unbiased = m.variance * (count / (count - 1));
    const double mean = moving_average(b.own(kRunningMean), m.mean(), momentum);
    const double variance = moving_average(b.own(kRunningVar), unbiased, momentum);
    if (is_storable(mean, largest_finite(a.running_mean.dtype)) &&
        is_storable(variance, largest_finite(a.running_var.dtype))) {
      write(a.running_mean, c, mean);
      write(a.running_var, c, variance);
    }
  }
  return s;
}

template <class T, class S>
__global__ void __launch_bounds__(kThreads, kResident<T>)
    batch_norm_forward_kernel(const __grid_constant__ BatchNormForward a,
                              const __grid_constant__ Epilogue<Arithmetic<T>> epilogue,
                              const __grid_constant__ Plan plan,
                              const __grid_constant__ Stages stages) {
  using A = Arithmetic<T>;
  struct Fetched {
    Stored<T> x, residual;
  };
  const Block<T> b(a, plan, stages);
  A pivot = 0;
  const auto read_channels = [&] {
    if (a.training && b.tile.has_channel()) pivot = choose_pivot(b);
    // In training, only the block that updates the running statistics may read them.
    const bool reads = !a.training || b.tile.part == 0;
    b.read_inputs(reads ? a.running_mean : Array{}, reads ? a.running_var : Array{});
    if (b.tile.has_channel()) b.own(kMean) = pivot;
    __syncthreads();
  };

  if (stages.sum) {
    auto walk =
        start_walk<S, kSumBatch<T, S>>(b.tile, [&](int, S s) { return fetch<T>(a.x.data, s); });
    read_channels();
    if (a.batches && blockIdx.x == 0 && threadIdx.x == 0) ++*a.batches;
    sum_moments(b, walk, pivot);
    b.publish_totals();
    if (!stages.apply) return;
  }
  auto walk = start_walk<S, kApplyBatch<T>>(b.tile, [&](int step, S s) {
    return Fetched{step < stages.kept ? Stash<T, 1>::get(step, 0) : fetch<T>(a.x.data, s),
                   fetch_if<T>(bool(a.residual), a.residual.data, s)};
  });
  if (!stages.sum) read_channels();
  const KeySchedule key = epilogue.template key<S>();
  b.gather_totals();
  if (b.tile.has_channel()) b.set_coefficients(record(a, b, pivot));
  if (!a.y) return;
  __syncthreads();

  const Lanes<A> mean = b.lanes(kMean);
  const Lanes<A> scale = b.lanes(kScale);
  const Lanes<A> shift = b.lanes(kShift);
  walk.for_each([&](int, S s, const Fetched& in) {
    Lanes<A> z = in.x.widen();
    FASTREG_EACH_LANE(l) z[l] = madd(z[l] - mean[l], scale[l], shift[l]);
    epilogue.through_path(s, z);
    if (a.residual) z += in.residual.widen();
    epilogue.forward(s, key, z);
    store<T>(a.y.data, s, z);
  });
}

template <class T>
void forward(const BatchNormForward& a, Context& context) {
  const Needs needs{
      .sums = a.training && !a.cross_rank.all,
      .barrier = a.cumulative,  // the average reads the counter that the first stage increments
      .step_bytes = Stash<T, 1>::kStepBytes};
  const Plan plan(a.numel, a.channels, {.sums = needs.sums, .resident = kResident<T>});
  plan.prepare_mask(a.mask, context);
  const bool whole = plan.is_whole_in(a.x, a.residual, a.y);
  const auto kernel =
      whole ? batch_norm_forward_kernel<T, FastSpan<T>> : batch_norm_forward_kernel<T, Span>;
  run<T>("batch_norm", kernel, a, plan, needs, context);
}

}  // namespace
}  // namespace batch_norm

void batch_norm_forward(const BatchNormForward& a, Context& context) {
  Types::with(a.x.dtype, [&]<class T>(T) { batch_norm::forward<T>(a, context); });
}

}  // namespace fastreg::cuda
