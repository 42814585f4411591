#include "cpu/channels.h"
#include "cpu/kernels.h"
#include "cpu/mask.h"

namespace fastreg::cpu {
namespace {

// Bits are drawn this many at a time, just before use, so that drawing overlaps with the loads
// and stores still in flight.
constexpr int64_t kDrawLength = 2048;

template <class A>
Table<A> bias_table(const Group& group, Array bias) {
  Table<A> table(group, 1);
  read(bias, group.first, group.channels, table[0], A(-0.0));  // x + -0 is x, even for x = -0
  table.spread(0, 1);
  return table;
}

// Calls f(piece) for all of `tile`, each time after the piece's bits are drawn.
template <class F>
void after_drawing(const Mask& mask, Tile tile, F f) {
  if (!mask.draw) return f(tile);
  for (int64_t done = 0; done < tile.length; done += kDrawLength) {
    const Tile piece{tile.begin + done, std::min(kDrawLength, tile.length - done)};
    draw_mask(mask, piece.begin, piece.begin + piece.length);
    f(piece);
  }
}

// Dropout with nothing fused, in either direction.
template <class From, class To>
__attribute__((noinline)) void drop(const From* from, Output<To> to, const Mask& mask, Tile tile) {
  const MaskLanes<Arithmetic<From>> lanes(mask);
  for_each_vector<Arithmetic<From>>(tile.begin, tile.begin + tile.length,
                                    [=](int64_t i, int n) FASTREG_LAMBDA {
                                      to.store(i, lanes.drop(i, n, load(from + i, n)), n);
                                    });
}

template <class X, class Y>
void forward(const DropoutForward& a) {
  using A = Arithmetic<X>;
  const auto* x = static_cast<const X*>(a.x.data);
  const auto* residual = static_cast<const Y*>(a.residual.data);
  const Output<Y> y(a.y, a.numel, a.y.data == a.x.data);
  const Group group = Plan::whole(a.numel, {a.bias_size});

  if (a.mask.p > 0 && !a.bias && !residual && !a.path.uniform && !a.activation.kind) {
    return for_each_tile(group, [&](Tile tile) {
      after_drawing(a.mask, tile, [&](Tile piece) { drop(x, y, a.mask, piece); });
    });
  }
  const Table<A> bias = bias_table<A>(group, a.bias);
  with_activation<Vec<A>>(a.activation, [&](auto activation) {
    const auto body = [=, mask = MaskLanes<A>(a.mask), path = PathLanes<A>(a.path)](
                          int64_t i, int n, Coefficients<A, 1> k) mutable FASTREG_LAMBDA {
      Vec<A> v = path.apply(i, mask.forward(i, n, activation, load(x + i, n) + k[0]));
      if (residual) v += load(residual + i, n);
      y.store(i, v, n);
    };
    for_each_tile(group, [&](Tile tile) {
      after_drawing(a.mask, tile,
                    [&](Tile piece) { map_tile<1, false>(group, piece, bias, body); });
    });
  });
}

template <class X, class Y>
void backward(const DropoutBackward& a) {
  using A = Arithmetic<X>;
  const auto* x = static_cast<const X*>(a.x.data);
  const auto* grad_y = static_cast<const Y*>(a.grad_y.data);
  const Output<X> grad_x(a.grad_x, a.numel);
  const Group group = Plan::whole(a.numel, {a.bias_size});

  if (a.mask.p > 0 && !a.grad_bias && !a.path.uniform && !a.activation.kind) {
    return for_each_tile(group, [&](Tile tile) { drop(grad_y, grad_x, a.mask, tile); });
  }
  const Table<A> bias = bias_table<A>(group, a.bias);
  with_activation<Vec<A>>(a.activation, [&](auto activation) {
    const auto body = [=, mask = MaskLanes<A>(a.mask), path = PathLanes<A>(a.path)](
                          int64_t i, int n, Coefficients<A, 1> k) mutable FASTREG_LAMBDA {
      Vec<A> g = mask.backward(i, n, path.apply(i, load(grad_y + i, n)));
      if constexpr (!std::is_same_v<decltype(activation), Identity<Vec<A>>>) {
        g = activation.gradient(load(x + i, n) + k[0], g);
      }
      grad_x.store(i, g, n);
      return Terms<A, 1>{g};
    };
    if (a.grad_bias) {
      write(a.grad_bias, 0, a.bias_size, sum_channels<1, 1, false>(group, bias, body)[0]);
    } else {
      for_each_tile(group, [&](Tile tile) { map_tile<1, false>(group, tile, bias, body); });
    }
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
