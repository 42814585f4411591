#include "cpu/channels.h"
#include "cpu/kernels.h"
#include "cpu/mask.h"

namespace fastreg::cpu {
namespace {

// Bits are drawn this many at a time, just before use, so that drawing overlaps with the loads
// and stores still in flight.
constexpr int64_t kDrawLength = 2048;

// The bias is the one coefficient of a walk. One value for all elements is quickest as one plane.
Plan plan(int64_t numel, Axis bias, const Mask& mask, const DropPath& path) {
  return Plan(numel, bias.size > 1 ? bias : Axis{1, numel},
              {.two_passes = false, .mask = mask.bits != nullptr, .path = path.uniform != nullptr});
}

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
  if (tile.count > 1) {
    for (int64_t run = 0, i = tile.begin; run < tile.count; ++run, i += tile.stride) {
      draw_mask(mask, i, i + tile.length);
    }
    return f(tile);
  }
  for (int64_t done = 0; done < tile.length; done += kDrawLength) {
    const Tile piece{tile.begin + done, std::min(kDrawLength, tile.length - done)};
    draw_mask(mask, piece.begin, piece.begin + piece.length);
    f(piece);
  }
}

// Dropout with no bias and no activation, in either direction. kPlain: nothing but the mask.
template <bool kPlain, class From, class To>
__attribute__((noinline)) void drop(const From* from, const To* residual, Output<To> to,
                                    const Mask& mask, const DropPath& samples, Tile tile) {
  using A = Arithmetic<From>;
  const auto body = [=, lanes = MaskLanes<A>(mask), path = PathLanes<A>(samples)](
                        int64_t i, int n) mutable FASTREG_LAMBDA {
    Lanes<A> v = read_ahead(from, i, n);
    v = kPlain ? lanes.drop(i, n, v) : path.apply(i, lanes.backward(i, n, v));
    to.store(i, !kPlain && residual ? v + read_ahead(residual, i, n) : v, n);
  };
  for_each_vector<Lanes<A>>(tile.begin, tile.begin + tile.length, body);
}

// Drop path alone. The samples are the channels of a walk, which is quick however short they are.
template <class From, class To>
void drop_samples(int64_t numel, const From* from, const To* residual, Output<To> to,
                  const DropPath path) {
  using A = Arithmetic<From>;
  const Group group = Plan::whole(numel, path.samples);
  const Table<A> table(group, 1);
  for_each_scalar(path.samples.size, [=, factors = table[0]](int64_t n)
                                         FASTREG_LAMBDA { factors[n] = path.factor(n); });
  table.spread(0, 1);
  const auto body = [=](int64_t i, int n, const Coefficients<A, 1>& k) FASTREG_LAMBDA {
    const Lanes<A> v = read_ahead(from, i, n) * k[0];
    to.store(i, residual ? v + read_ahead(residual, i, n) : v, n);
  };
  for_each_tile(group, [&](Tile tile) { map_tile<1>(group, tile, table, body); });
}

template <class From, class To>
void drop_all(int64_t numel, const From* from, const To* residual, Output<To> to, const Mask& mask,
              const DropPath& path) {
  if (path.uniform && !mask.bits) return drop_samples(numel, from, residual, to, path);
  const SpreadPath spread(path);
  const auto loop =
      mask.p > 0 && !residual && !path.uniform ? drop<true, From, To> : drop<false, From, To>;
  for_each_tile(numel, [&](Tile tile) {
    after_drawing(mask, tile, [&](Tile piece) { loop(from, residual, to, mask, spread, piece); });
  });
}

template <class X, class Y>
void forward(const DropoutForward& a) {
  using A = Arithmetic<X>;
  const auto* x = static_cast<const X*>(a.x.data);
  const auto* residual = static_cast<const Y*>(a.residual.data);
  const bool drops = a.mask.bits || a.path.uniform;
  const Stream apart = drops ? Stream::Training : Stream::Inference;
  const Output<Y> y(a.y, a.numel, a.y.data == x ? Stream::InPlace : apart);
  if (!a.bias && !a.activation.kind) return drop_all(a.numel, x, residual, y, a.mask, a.path);

  const SpreadPath spread(a.path);
  const auto run = [&]<bool kDrops>(auto activation, std::bool_constant<kDrops>) {
    const auto body = [=, mask = MaskLanes<A>(a.mask), path = PathLanes<A>(spread)](
                          int64_t i, int n, const Coefficients<A, 1>& k) mutable FASTREG_LAMBDA {
      Lanes<A> v = read_ahead(x, i, n) + k[0];
      v = kDrops ? path.apply(i, mask.forward(i, n, activation, v)) : activation.value(v);
      if (residual) [[unlikely]]  // keeps the loop without one free of a jump
        v += read_ahead(residual, i, n);
      y.store(i, v, n);
    };
    plan(a.numel, a.bias_axis, a.mask, a.path).for_each_group([&](const Group& group) {
      const Table<A> bias = bias_table<A>(group, a.bias);
      for_each_tile(group, [&](Tile tile) {
        after_drawing(a.mask, tile, [&](Tile piece) { map_tile<1>(group, piece, bias, body); });
      });
    });
  };
  with_activation<Lanes<A>>(a.activation, [&](auto activation) {
    if (drops) return run(activation, std::true_type{});
    run(activation, std::false_type{});  // inference, where the tests would halve the speed
  });
}

template <class X, class Y>
void backward(const DropoutBackward& a) {
  using A = Arithmetic<X>;
  const auto* x = static_cast<const X*>(a.x.data);
  const auto* grad_y = static_cast<const Y*>(a.grad_y.data);
  const Output<X> grad_x(a.grad_x, a.numel,
                         a.grad_x.data == grad_y ? Stream::InPlace : Stream::Training);
  if (!a.grad_bias && !a.activation.kind) {
    return drop_all<Y, X>(a.numel, grad_y, nullptr, grad_x, a.mask, a.path);
  }

  const SpreadPath spread(a.path);
  with_activation<Lanes<A>>(a.activation, [&](auto activation) {
    const auto body = [=, mask = MaskLanes<A>(a.mask), path = PathLanes<A>(spread)](
                          int64_t i, int n, const Coefficients<A, 1>& k) mutable FASTREG_LAMBDA {
      Lanes<A> g = mask.backward(i, n, path.apply(i, read_ahead(grad_y, i, n)));
      if constexpr (!std::is_same_v<decltype(activation), Identity<Lanes<A>>>) {
        g = activation.gradient(read_ahead(x, i, n) + k[0], g);
      }
      grad_x.store(i, g, n);
      return Terms<A, 1>{g};
    };
    plan(a.numel, a.bias_axis, a.mask, a.path).for_each_group([&](const Group& group) {
      const Table<A> bias = bias_table<A>(group, a.bias);
      if (a.grad_bias) {
        write(a.grad_bias, group.first, group.channels, sum_channels<1, 1>(group, bias, body)[0]);
      } else {
        for_each_tile(group, [&](Tile tile) { map_tile<1>(group, tile, bias, body); });
      }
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
