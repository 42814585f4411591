#include "cuda/channels.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/kernels.h"

namespace fastreg::cuda {
namespace {

// Packs for each thread: 32 bytes of an input in flight, or more.
template <class T>
constexpr int kBatch = sizeof(T) == 2 ? 2 : 1;

// Calls use(span, fetch(span)) for this thread's packs of a flat array, all fetches first.
template <int kCount, class Fetch, class Use>
FASTREG_DEVICE void walk_flat(int64_t numel, Fetch fetch, Use use) {
  const auto span = [&](int b) {
    const int64_t i = ((int64_t{blockIdx.x} * kCount + b) * kThreads + threadIdx.x) * kPack;
    return Span::within(i, i, numel);
  };
  decltype(fetch(Span{})) fetched[kCount];
  FASTREG_UNROLL
  for (int b = 0; b < kCount; ++b) fetched[b] = fetch(span(b));
  FASTREG_UNROLL
  for (int b = 0; b < kCount; ++b) {
    if (span(b).n > 0) use(span(b), fetched[b]);
  }
}

template <class T>
Grid flat_grid(int64_t numel) {
  return {ceil_div(numel, kBatch<T> * kThreads * kPack)};
}

template <class A>
FASTREG_DEVICE void add_bias(Array bias, Axis axis, Span s, Lanes<A>& z) {
  if (!bias) return;
  const int64_t size = axis.size, plane = axis.stride == 1 ? s.i : s.i / axis.stride;
  int64_t column = plane % size, left = (plane + 1) * axis.stride - s.i;
  Types::with(bias.dtype, [&](auto t) {
    using T = decltype(t);
    if (axis.stride == 1 && column + kPack <= size) {
      const auto values = load<T>(bias.data, {column, kPack});
      FASTREG_EACH_LANE(l) z[l] += values[l];
      return;
    }
    FASTREG_EACH_LANE(l) {
      z[l] += static_cast<Arithmetic<T>>(static_cast<const T*>(bias.data)[column]);
      if (--left == 0) left = axis.stride, column = column + 1 < size ? column + 1 : 0;
    }
  });
}

// With nothing fused a kernel needs few registers. Left to choose for itself, the compiler spills.
template <class X, bool kPlain>
constexpr int kBlocksPerProcessor = kPlain && sizeof(X) < 8 ? 4 : 3;

template <class X, class Y, bool kPlain>
__global__ void __launch_bounds__(kThreads, (kBlocksPerProcessor<X, kPlain>))
    dropout_forward_kernel(const __grid_constant__ DropoutForward a,
                           const __grid_constant__ Epilogue<Arithmetic<X>> epilogue) {
  struct Fetched {
    Stored<X> x;
    Stored<Y> residual;
    uint32_t kept;  // drawn while the loads are under way
  };
  const bool adds = !kPlain && a.residual;
  walk_flat<kBatch<X>>(
      a.numel,
      [&](Span s) {
        return Fetched{fetch<X>(a.x.data, s), adds ? fetch<Y>(a.residual.data, s) : Stored<Y>{},
                       kPlain || a.mask.draw ? epilogue.draw(s.i >> 3) : 0xff};
      },
      [&](Span s, const Fetched& in) {
        auto v = in.x.widen();
        if constexpr (!kPlain) add_bias(a.bias, a.bias_axis, s, v);
        epilogue.template forward<kPlain>(s, in.kept, v);
        if constexpr (!kPlain) epilogue.through_path(s, v);
        if (adds) v += in.residual.widen();
        store<Y>(a.y.data, s, v);
      });
}

template <class X, class Y, bool kPlain>
struct Backward {
  using A = Arithmetic<X>;
  struct Fetched {
    Stored<Y> grad;
    Stored<X> x;
    uint32_t bits;
  };
  const DropoutBackward& a;
  const Epilogue<A>& epilogue;

  FASTREG_DEVICE bool recomputes() const { return !kPlain && a.activation.kind; }

  FASTREG_DEVICE Fetched get(Span s) const {
    return {fetch<Y>(a.grad_y.data, s), recomputes() ? fetch<X>(a.x.data, s) : Stored<X>{},
            epilogue.saved_bits(s)};
  }

  // Stores the gradient of x, and returns it unrounded.
  FASTREG_DEVICE Lanes<A> put(Span s, const Fetched& in) const {
    Lanes<A> g = in.grad.widen();
    if constexpr (!kPlain) epilogue.through_path(s, g);
    epilogue.through_mask(in.bits, g);
    if (recomputes()) {
      Lanes<A> z = in.x.widen();
      add_bias(a.bias, a.bias_axis, s, z);
      epilogue.through_activation(z, g);
    }
    store<X>(a.grad_x.data, s, g);
    return g;
  }
};

template <class X, class Y, bool kPlain>
__global__ void __launch_bounds__(kThreads, (kBlocksPerProcessor<X, kPlain>))
    dropout_backward_kernel(const __grid_constant__ DropoutBackward a,
                            const __grid_constant__ Epilogue<Arithmetic<X>> epilogue) {
  const Backward<X, Y, kPlain> pass{a, epilogue};
  walk_flat<kBatch<X>>(
      a.numel, [&](Span s) { return pass.get(s); },
      [&](Span s, const auto& in) { pass.put(s, in); });
}

// The same, walking by columns to add the bias's gradient up on the way.
template <class X, class Y>
__global__ void __launch_bounds__(kThreads)
    dropout_bias_backward_kernel(const __grid_constant__ DropoutBackward a,
                                 const __grid_constant__ Epilogue<Arithmetic<X>> epilogue,
                                 const __grid_constant__ Plan plan, const PartialSums partial) {
  using A = Arithmetic<X>;
  const Backward<X, Y, false> pass{a, epilogue};
  const Tile tile(plan, blockIdx.x);
  Lanes<A> sum{};
  tile.walk<kBatch<X>>([&](int, Span s) { return pass.get(s); },
                       [&](int, Span s, const auto& in) {
                         const Lanes<A> g = pass.put(s, in);
                         FASTREG_EACH_LANE(l) sum[l] += l < s.n ? g[l] : 0;
                       });
  SumSpace<A>& space = *shared_memory<SumSpace<A>>();
  tile.total(sum, space, 0);
  if (threadIdx.x >= tile.channels) return;
  const double total = space.totals[0][threadIdx.x];
  if (plan.parts == 1) return write(a.grad_bias, tile.first + threadIdx.x, total);
  partial.at(tile.first + threadIdx.x, tile.part) = total;
}

template <class X, class Y>
void forward(const DropoutForward& a, Context& context) {
  const bool plain = a.mask.draw && !a.bias && !a.residual && !a.path.uniform && !a.activation.kind;
  // Only a bias or a residual makes Y differ from X.
  const auto kernel = plain && sizeof(X) == sizeof(Y) ? dropout_forward_kernel<X, X, true>
                                                      : dropout_forward_kernel<X, Y, false>;
  launch("dropout", kernel, flat_grid<X>(a.numel), context, a, Epilogue<Arithmetic<X>>(a));
}

template <class X, class Y>
void backward(const DropoutBackward& a, Context& context) {
  using A = Arithmetic<X>;
  const char* const name = "dropout's backward pass";
  if (!a.grad_bias) {
    const bool plain = !a.path.uniform && !a.activation.kind;
    const auto kernel =
        plain ? dropout_backward_kernel<X, Y, true> : dropout_backward_kernel<X, Y, false>;
    return launch(name, kernel, flat_grid<X>(a.numel), context, a, Epilogue<A>(a));
  }
  const Plan plan(a.numel, a.bias_axis);
  const PartialSums partial =
      plan.parts > 1 ? PartialSums::allocate(plan, 1, context) : PartialSums{};
  launch(name, dropout_bias_backward_kernel<X, Y>, {plan.blocks(), sizeof(SumSpace<A>)}, context, a,
         Epilogue<A>(a), plan, partial);
  if (plan.parts > 1) merge(partial, a.grad_bias, 1, context);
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
