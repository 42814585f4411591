// One kernel each way. A bias's elements are the walk's channels, so a thread keeps its eight in
// registers, and adds their gradients up there.
#include "cuda/channels.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/kernels.h"

namespace fastreg::cuda {
namespace {

// Blocks on a multiprocessor. Doubles need twice the registers.
template <class Y>
constexpr int kResident = sizeof(Y) == 8 ? 1 : 2;

// Packs in flight for each thread.
template <class Y>
constexpr int kBatch = sizeof(Y) == 2 ? 2 : 1;

template <class A>
struct Shared {
  A bias[kMaxSlab];
  SumSpace<A, 1> space;  // only if the bias has a gradient
};

// The whole block must call it.
template <class A>
FASTREG_DEVICE Lanes<A> bias_lanes(const Tile& tile, Array bias) {
  if (!bias) return {};
  A* const values = shared_memory<Shared<A>>()->bias;
  if (tile.has_channel()) values[threadIdx.x] = read<A>(bias, tile.channel());
  __syncthreads();
  return tile.spread(values);
}

template <class X, class Y, class S>
__global__ void __launch_bounds__(kThreads, kResident<Y>)
    dropout_forward_kernel(const __grid_constant__ DropoutForward a,
                           const __grid_constant__ Epilogue<Arithmetic<X>> epilogue,
                           const __grid_constant__ Plan plan) {
  using A = Arithmetic<X>;
  struct Fetched {
    Stored<X> x;
    Stored<Y> residual;
  };
  const KeySchedule key = epilogue.template key<S>();
  const Tile tile(plan, blockIdx.x);
  auto walk = start_walk<S, kBatch<X>>(tile, [&](int, S s) {
    return Fetched{fetch<X>(a.x.data, s), fetch_if<Y>(bool(a.residual), a.residual.data, s)};
  });
  const Lanes<A> bias = bias_lanes<A>(tile, a.bias);
  walk.for_each([&](int, S s, const Fetched& in) {
    Lanes<A> v = in.x.widen();
    if (a.bias) v += bias;
    epilogue.forward(s, key, v);
    epilogue.through_path(s, v);
    if (a.residual) v += in.residual.widen();
    store<Y>(a.y.data, s, v);
  });
}

template <class X, class Y, class S>
__global__ void __launch_bounds__(kThreads, kResident<Y>)
    dropout_backward_kernel(const __grid_constant__ DropoutBackward a,
                            const __grid_constant__ Epilogue<Arithmetic<X>> epilogue,
                            const __grid_constant__ Plan plan, const PartialSums partial) {
  using A = Arithmetic<X>;
  struct Fetched {
    Stored<Y> grad;
    Stored<X> x;
    uint32_t bits;
  };
  const Tile tile(plan, blockIdx.x);
  auto walk = start_walk<S, kBatch<Y>>(tile, [&](int, S s) {
    return Fetched{fetch<Y>(a.grad_y.data, s), fetch_if<X>(a.activation.kind, a.x.data, s),
                   epilogue.saved_bits(s)};
  });
  const Lanes<A> bias = bias_lanes<A>(tile, a.bias);
  Lanes<A> sums[1] = {};
  walk.for_each([&](int, S s, const Fetched& in) {
    Lanes<A> g = in.grad.widen();
    epilogue.through_path(s, g);
    epilogue.through_mask(in.bits, g);
    if (a.activation.kind) {
      Lanes<A> z = in.x.widen();
      z += bias;
      epilogue.through_activation(z, g);
    }
    store<X>(a.grad_x.data, s, g);
    FASTREG_EACH_LANE(l) if (l < s.n) sums[0][l] += g[l];
  });
  if (!a.grad_bias) return;

  SumSpace<A, 1>& space = shared_memory<Shared<A>>()->space;
  tile.total(sums, space);
  if (!tile.has_channel()) return;
  const double total = space.totals[0][threadIdx.x];
  if (plan.parts == 1) return write(a.grad_bias, tile.channel(), total);
  partial.at(tile.channel(), tile.part) = total;
}

template <class X, class Y>
void forward(const DropoutForward& a, Context& context) {
  using A = Arithmetic<X>;
  const Plan plan(a.numel, a.bias_axis, {.sums = false, .resident = kResident<Y>});
  plan.prepare_mask(a.mask, context);
  const bool whole = plan.is_whole_in(a.x, a.residual, a.y);
  const auto kernel =
      whole ? dropout_forward_kernel<X, Y, FastSpan<X>> : dropout_forward_kernel<X, Y, Span>;
  const Grid grid{.blocks = plan.blocks(), .shared_bytes = sizeof(Shared<A>::bias)};
  launch("dropout", kernel, grid, context, a, Epilogue<A>(a), plan);
}

template <class X, class Y>
void backward(const DropoutBackward& a, Context& context) {
  using A = Arithmetic<X>;
  const Plan plan(a.numel, a.bias_axis, {.sums = bool(a.grad_bias), .resident = kResident<Y>});
  const bool merges = a.grad_bias && plan.parts > 1;
  const PartialSums partial = merges ? PartialSums::allocate(plan, 1, context) : PartialSums{};
  const bool whole = plan.is_whole_in(a.grad_y, a.x, a.grad_x);
  const auto kernel =
      whole ? dropout_backward_kernel<X, Y, FastSpan<X>> : dropout_backward_kernel<X, Y, Span>;
  const Grid grid{.blocks = plan.blocks(), .shared_bytes = sizeof(Shared<A>)};
  launch("dropout's backward pass", kernel, grid, context, a, Epilogue<A>(a), plan, partial);
  if (merges) merge(partial, a.grad_bias, 1, context);
}

}  // namespace

void dropout_forward(const DropoutForward& a, Context& context) {
  Types::with(a.x.dtype, a.y.dtype, [&]<class X, class Y>(X, Y) { forward<X, Y>(a, context); });
}

void dropout_backward(const DropoutBackward& a, Context& context) {
  Types::with(a.grad_x.dtype, a.grad_y.dtype,
              [&]<class X, class Y>(X, Y) { backward<X, Y>(a, context); });
}

}  // namespace fastreg::cuda
