#include "cuda/batch_norm.cuh"
#include "cuda/kernels.h"

namespace fastreg::cuda {
namespace batch_norm {
namespace {

// Packs in flight for each thread.
template <class T, class S>
constexpr int kBatch = S::kWhole && sizeof(T) == 2 ? 2 : 1;

// Turns the channel's totals into the table's slope and offset. Of the blocks that share the
// channel, one writes its parameters' gradients.
template <class T>
FASTREG_DEVICE void record(const BatchNormBackward& a, const Block<T>& b) {
  const Plan& plan = b.plan;
  const int64_t c = b.tile.channel();
  const CrossRankEntry sums =
      a.cross_rank.all
          ? CrossRankEntry::at(a.cross_rank.all, 0, plan.channels, c)
          : CrossRankEntry{double(plan.rows * plan.inner), b.own_total(0), b.own_total(1)};
  const auto g = ChannelGradient<Arithmetic<T>>::of(b.own_statistics(), b.own(kScale), sums.first,
                                                    sums.second, a.training ? 1 / sums.count : 0);
  b.own(kSlope) = g.slope;
  b.own(kOffset) = g.offset;
  if (b.tile.part != 0) return;
  write(a.grad_weight, c, g.weight);
  write(a.grad_bias, c, g.bias);
  if (a.cross_rank.own) sums.put(a.cross_rank.own, plan.channels, c);
}

template <class T, class S>
__global__ void __launch_bounds__(kThreads, kResident<T>)
    batch_norm_backward_kernel(const __grid_constant__ BatchNormBackward a,
                               const __grid_constant__ Epilogue<Arithmetic<T>> epilogue,
                               const __grid_constant__ Plan plan,
                               const __grid_constant__ Stages stages) {
  using A = Arithmetic<T>;
  using Kept = Stash<T, 2>;
  struct Fetched {
    uint32_t bits;
    Stored<T> x, grad;
  };
  const Block<T> b(a, plan, stages);
  bool applying = !stages.sum;
  auto walk = start_walk<S, kBatch<T, S>>(b.tile, [&](int step, S s) {
    if (applying && step < stages.kept) {
      return Fetched{epilogue.saved_bits(s), Kept::get(step, 0), Kept::get(step, 1)};
    }
    return Fetched{epilogue.saved_bits(s), fetch<T>(a.x.data, s), fetch<T>(a.grad_y.data, s)};
  });
  const Statistics<A> saved{b.saved(0), b.saved(1), b.saved(2)};
  b.read_inputs({}, {});
  __syncthreads();
  if (b.tile.has_channel()) b.set_coefficients(saved);
  __syncthreads();

  const Lanes<A> mean = b.lanes(kMean);
  const Lanes<A> scale = b.lanes(kScale);
  const Lanes<A> shift = b.lanes(kShift);
  // Sets d = x - mean, and returns the gradient of the normalised value.
  const auto gradient = [&](S s, const Fetched& in, Lanes<A>& d, Array grad_residual) {
    d = in.x.widen();
    FASTREG_EACH_LANE(l) d[l] -= mean[l];
    Lanes<A> g = in.grad.widen();
    epilogue.through_mask(in.bits, g);
    if (a.activation.kind) {
      Lanes<A> z;
      FASTREG_EACH_LANE(l) z[l] = madd(d[l], scale[l], shift[l]);
      epilogue.through_path(s, z);
      if (a.residual) z += fetch<T>(a.residual.data, s).widen();
      epilogue.through_activation(z, g);
    }
    if (grad_residual) store<T>(grad_residual.data, s, g);
    epilogue.through_path(s, g);
    return g;
  };

  if (stages.sum) {
    Lanes<A> sums[2] = {};
    walk.for_each([&](int step, S s, const Fetched& in) {
      if (step < stages.kept) {
        Kept::put(step, 0, in.x);
        Kept::put(step, 1, in.grad);
      }
      Lanes<A> d;
      const Lanes<A> g = gradient(s, in, d, {});
      FASTREG_EACH_LANE(l) {
        if (l >= s.n) continue;
        sums[0][l] += g[l];
        sums[1][l] = madd(g[l], d[l], sums[1][l]);
      }
    });
    b.tile.total(sums, b.shared.space);
    b.publish_totals();
    if (!stages.apply) return;
    applying = true;
    walk.restart();
  }
  b.gather_totals();
  if (b.tile.has_channel() && a.needs_sums()) record(a, b);
  if (!a.grad_x) return;
  __syncthreads();

  const Lanes<A> slope = b.lanes(kSlope);
  const Lanes<A> offset = b.lanes(kOffset);
  walk.for_each([&](int, S s, const Fetched& in) {
    Lanes<A> d;
    Lanes<A> g = gradient(s, in, d, a.grad_residual);
    FASTREG_EACH_LANE(l) {
      // In eval mode an element's gradient depends on no other, not even on a NaN.
      g[l] = madd(g[l], scale[l], a.training ? madd(d[l], slope[l], offset[l]) : 0);
    }
    store<T>(a.grad_x.data, s, g);
  });
}

template <class T>
void backward(const BatchNormBackward& a, Context& context) {
  const Needs needs{.sums = a.needs_sums() && !a.cross_rank.all,
                    .barrier = false,
                    .step_bytes = Stash<T, 2>::kStepBytes};
  const Plan plan(a.numel, a.channels, {.sums = needs.sums, .resident = kResident<T>});
  const bool whole = plan.is_whole_in(a.x, a.residual, a.grad_y, a.grad_x, a.grad_residual);
  const auto kernel =
      whole ? batch_norm_backward_kernel<T, FastSpan<T>> : batch_norm_backward_kernel<T, Span>;
  run<T>("batch_norm's backward pass", kernel, a, plan, needs, context);
}

}  // namespace
}  // namespace batch_norm

void batch_norm_backward(const BatchNormBackward& a, Context& context) {
  Types::with(a.x.dtype, [&]<class T>(T) { batch_norm::backward<T>(a, context); });
}

}  // namespace fastreg::cuda
