#include "cpu/gaps.h"
#include "cpu/kernels.h"
#include "cpu/mask.h"

namespace fastreg::cpu {
namespace {

// Bits are drawn this many at a time, just before use, so that drawing overlaps with the loads
// and stores still in flight.
constexpr int64_t kDrawLength = 2048;

// The bias is the one coefficient of a walk. One value for all elements is quickest as one plane.
template <class Pass>
Plan plan(const Pass& a) {
  return Plan(a.numel, a.bias_axis.size > 1 ? a.bias_axis : Axis{1, a.numel},
              {.two_passes = false,
               .mask = a.mask.bits != nullptr,
               .path = a.path.uniform != nullptr,
               .costly = a.mask.draw || a.activation.is_curve()});
}

template <class A>
Table<A> bias_table(const Group& group, Array bias) {
  Table<A> table(group, 1);
  read(bias, group.first, group.channels, table[0], A(-0.0));  // x + -0 is x, even for x = -0
  table.spread(0, 1);
  return table;
}

// A load that may reach a store to `To` with no arithmetic between. Rounding would then take a
// signalling NaN for infinity.
template <class To, class From>
FASTREG_INLINE Wide<From> read_quiet(const From* array, int64_t i, int n) {
  const Wide<From> v = read_ahead(array, i, n);
  return sizeof(To) < sizeof(From) ? where(v == v, v, splat<Wide<From>>(NAN)) : v;
}

// An input, which may have gaps.
template <class T>
struct Source {
  const T* data;
  Gaps gaps;

  // Calls f(piece, from) as across_gaps does, each time after the piece's bits are drawn.
  template <class F>
  void for_each_piece(const Mask& mask, Tile tile, F f) const {
    if (!mask.draw) return across_gaps(data, gaps, tile, f);
    for (int64_t run = 0, begin = tile.begin; run < tile.count; ++run, begin += tile.stride) {
      for (int64_t done = 0; done < tile.length; done += kDrawLength) {
        const Tile piece{begin + done, std::min(kDrawLength, tile.length - done)};
        draw_mask(mask, piece.begin, piece.begin + piece.length);
        across_gaps(data, gaps, piece, f);
      }
    }
  }
};

// Dropout with no bias and no activation, in either direction. With kMaskAlone there is only a
// mask, which multiplies.
template <bool kMaskAlone, class From, class To>
__attribute__((noinline)) void drop(const From* from, const To* residual, Output<To> to,
                                    const Mask& mask, const DropPath& samples, Tile tile) {
  using A = Arithmetic<From>;
  const MaskLanes<A> lanes(mask);
  PathLanes<A> path(samples);
  const auto body = [=](int64_t i, int n) FASTREG_MUTABLE_LAMBDA {
    Lanes<A> v = read_quiet<To>(from, i, n);
    if constexpr (kMaskAlone) return to.store(i, lanes.drop(i, n, v), n);
    v = path.apply(i, lanes.backward(i, n, v));
    to.store(i, residual ? v + read_ahead(residual, i, n) : v, n);
  };
  for_each_vector<Lanes<A>>(tile.begin, tile.begin + tile.length, body);
}

// Drop path with no mask.
template <class From, class To>
__attribute__((noinline)) void drop_samples(const From* from, const To* residual, Output<To> to,
                                            const Mask&, const DropPath& samples, Tile tile) {
  using V = Wide<From>;
  PathLanes<Arithmetic<From>>(samples).for_each_vector(
      tile.begin, tile.begin + tile.length, [=](int64_t i, int n, V factors) FASTREG_LAMBDA {
        const V v = read_ahead(from, i, n) * factors;
        to.store(i, residual ? v + read_ahead(residual, i, n) : v, n);
      });
}

template <class From, class To>
void drop_all(int64_t numel, Source<From> source, const To* residual, Output<To> to,
              const Mask& mask, const DropPath& path) {
  auto loop = drop<false, From, To>;
  if (mask.multiplies() && !residual && !path.uniform) loop = drop<true, From, To>;
  if (path.uniform && !mask.bits) loop = drop_samples<From, To>;
  for_each_tile(numel, Needs{.costly = mask.draw}.grain(), [&](Tile tile) {
    source.for_each_piece(mask, tile, [&](Tile piece, const From* from) {
      loop(from, residual, to, mask, path, piece);
    });
  });
}

template <class X, class Y>
void forward(const DropoutForward& a) {
  using A = Arithmetic<X>;
  const Source<X> source{static_cast<const X*>(a.x.data), a.gaps};
  const auto* residual = static_cast<const Y*>(a.residual.data);
  const bool drops = a.mask.bits || a.path.uniform;
  const Output<Y> y(a.y, a.numel, drops ? Stream::Training : Stream::Inference, a.x.data);
  if (!a.bias && !a.activation.kind) return drop_all(a.numel, source, residual, y, a.mask, a.path);

  const auto run = [&]<bool kDrops>(auto activation, std::bool_constant<kDrops>) {
    const auto body_for = [&](const X* x) {
      return [=, mask = MaskLanes<A>(a.mask), path = PathLanes<A>(a.path)](
                 int64_t i, int n, const Coefficients<A, 1>& k) FASTREG_MUTABLE_LAMBDA {
        Lanes<A> v = read_ahead(x, i, n) + k[0];
        v = kDrops ? path.apply(i, mask.forward(i, n, activation, v)) : activation.value(v);
        if (residual) [[unlikely]]  // keeps the loop without one free of a jump
          v += read_ahead(residual, i, n);
        y.store(i, v, n);
      };
    };
    plan(a).for_each_group([&](const Group& group) {
      const Table<A> bias = bias_table<A>(group, a.bias);
      for_each_tile(group, [&](Tile tile) {
        source.for_each_piece(a.mask, tile, [&](Tile piece, const X* x) {
          map_tile<1>(group, piece, bias, body_for(x));
        });
      });
    });
  };
  with_activation<Lanes<A>>(a.activation, [&](auto activation) {
    // Inference has loops without the tests for dropping, unless a curve hides their cost.
    if constexpr (!std::is_same_v<decltype(activation), Curve<Lanes<A>>>) {
      if (!drops) return run(activation, std::false_type{});
    }
    run(activation, std::true_type{});
  });
}

template <class X, class Y>
void backward(const DropoutBackward& a) {
  using A = Arithmetic<X>;
  const auto* x = static_cast<const X*>(a.x.data);
  const auto* grad_y = static_cast<const Y*>(a.grad_y.data);
  const Output<X> grad_x(a.grad_x, a.numel, Stream::Training, grad_y);
  if (!a.grad_bias && !a.activation.kind) {
    return drop_all<Y, X>(a.numel, {grad_y, a.gaps}, nullptr, grad_x, a.mask, a.path);
  }

  with_activation<Lanes<A>>(a.activation, [&](auto activation) {
    const auto body = [=, mask = MaskLanes<A>(a.mask), path = PathLanes<A>(a.path)](
                          int64_t i, int n, const Coefficients<A, 1>& k) FASTREG_MUTABLE_LAMBDA {
      Lanes<A> g = mask.backward(i, n, path.apply(i, read_quiet<X>(grad_y, i, n)));
      if constexpr (!std::is_same_v<decltype(activation), Identity<Lanes<A>>>) {
        g = activation.gradient(read_ahead(x, i, n) + k[0], g);
      }
      grad_x.store(i, g, n);
      return Terms<A, 1>{g};
    };
    plan(a).for_each_group([&](const Group& group) {
      const Table<A> bias = bias_table<A>(group, a.bias);
      // A second loop without the sums would save under 2%.
      write(a.grad_bias, group.first, group.channels, sum_channels<1, 1>(group, bias, body)[0]);
    });
  });
}

}  // namespace

void dropout_forward(const DropoutForward& a, Context&) {
  Types::with(a.x.dtype, a.y.dtype, [&]<class X, class Y>(X, Y) { forward<X, Y>(a); });
}

void dropout_backward(const DropoutBackward& a, Context&) {
  Types::with(a.grad_x.dtype, a.grad_y.dtype, [&]<class X, class Y>(X, Y) { backward<X, Y>(a); });
}

}  // namespace fastreg::cpu
