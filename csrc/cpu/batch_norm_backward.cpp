#include "cpu/batch_norm.h"
#include "cpu/kernels.h"

namespace fastreg::cpu {
namespace {

// Fills the slope and offset rows from the sums of g and g * d, and writes the parameters'
// gradients.
template <class A>
void gradient_rows(const BatchNormBackward& a, const Group& group, const double* sum_g,
                   const double* sum_gd, double count, const Table<A>& table) {
  const Saved<A> saved(a, group);
  const double share = 1 / count;
  const Scratch<A> memory(2, group.channels);
  A* const weight = memory[0];
  A* const bias = memory[1];
  A* const slope = table[kSlope];
  A* const offset = table[kOffset];

  read(a.weight, group.first, group.channels, weight, A(1));
  for_each_scalar(group.channels, [=](int64_t c) FASTREG_LAMBDA {
    const Statistics<A> s = saved.get(c);
    const auto g = ChannelGradient<A>::of(s, s.scale(weight[c]), sum_g[c], sum_gd[c], share);
    weight[c] = g.weight;
    bias[c] = g.bias;
    slope[c] = g.slope;
    offset[c] = g.offset;
  });
  write(a.grad_weight, group.first, group.channels, weight);
  write(a.grad_bias, group.first, group.channels, bias);
}

template <class T, class E, class A>
void input_gradient(const BatchNormBackward& a, const Group& group, const Table<A>& table,
                    E epilogue, Array from, Array to_residual) {
  using V = Lanes<A>;
  const auto* x = static_cast<const T*>(a.x.data);
  const auto* grad_y = static_cast<const T*>(from.data);
  const int64_t near = group.near(sizeof(T));
  const int64_t far = group.far(sizeof(T));
  const Output<T> grad_x(a.grad_x, a.numel, Stream::Training, grad_y, near);
  const Output<T> grad_residual(to_residual, a.numel, Stream::Training, nullptr, near);
  table.spread(kSlope, kOffset + 1);
  const auto body = [=](int64_t i, int n, const Coefficients<A, 5>& k) FASTREG_MUTABLE_LAMBDA {
    const V d = load(x + i, n) - k[kMean];
    const V g =
        epilogue.backward(i, n, madd(d, k[kScale], k[kShift]), load(grad_y + i, n), grad_residual);
    grad_x.store(i, madd(g, k[kScale], madd(d, k[kSlope], k[kOffset])), n);
    prefetch<false>(x, i + far);
    prefetch<false>(grad_y, i + far);
  };
  for_each_tile(group, [&](Tile tile) { map_tile<5>(group, tile, table, body); });
}

// The body of the first pass, whose terms are g and g * d. With constant statistics it is the only
// pass, and stores the gradients. If it `keeps_g`, the second pass finds g in grad_x.
template <class T, bool kStores, class E>
auto first_pass(const BatchNormBackward& a, const Group& group, E epilogue, bool keeps_g) {
  using A = Arithmetic<T>;
  using V = Lanes<A>;
  const auto* x = static_cast<const T*>(a.x.data);
  const auto* grad_y = static_cast<const T*>(a.grad_y.data);
  const int64_t near = group.near(sizeof(T));
  const bool stores = keeps_g || !a.training;
  const bool needs_x = a.needs_sums() || a.activation.kind;
  const Output<T> grad_x(stores ? a.grad_x : Array{}, a.numel,
                         keeps_g ? Stream::Never : Stream::Training, nullptr, near);
  const Output<T> grad_residual(stores ? a.grad_residual : Array{}, a.numel, Stream::Training,
                                nullptr, near);
  // An x that nothing depends on is not fetched: the gradient stands in for it.
  return [=, x = needs_x ? x : grad_y](int64_t i, int n,
                                       const Coefficients<A, 3>& k) FASTREG_MUTABLE_LAMBDA {
    prefetch(x, i + near);
    prefetch(grad_y, i + near);
    const V d = load(x + i, n) - k[kMean];
    const V g = epilogue.backward(i, n, madd(d, k[kScale], k[kShift]), load(grad_y + i, n),
                                  kStores ? grad_residual : Output<T>({}, 0));
    if (kStores && grad_x) grad_x.store(i, E::kCostly && keeps_g ? g : g * k[kScale], n);
    return Terms<A, 2>{g, g * d};
  };
}

template <class T>
void backward(const BatchNormBackward& a, const Group& group) {
  using A = Arithmetic<T>;
  const Table<A> table(group, 5);
  normalize_rows(a, group, Saved<A>(a, group), table);

  const bool shortcut = a.mask.bits && !a.activation.kind;
  with_epilogue<T>(a, !a.grad_residual, shortcut, [&]<class E>(E epilogue) {
    const bool second_pass = a.training && a.grad_x;
    const bool keeps_g = E::kCostly && second_pass && !a.cross_rank.all &&
                         a.activation.kind != Activation::LeakyRelu &&
                         a.activation.kind != Activation::Hardswish;
    const auto storing = first_pass<T, true>(a, group, epilogue, keeps_g);
    if constexpr (E::kLean) {
      if (!a.needs_sums()) {
        return for_each_tile(group, [&](Tile tile) { map_tile<3>(group, tile, table, storing); });
      }
    }
    if (a.cross_rank.all) {
      const double* const row = a.cross_rank.all + group.first;
      gradient_rows(a, group, row + a.channels.size, row + 2 * a.channels.size, *row, table);
    } else {
      // Only a shortcut's loop gains from being compiled a second time without its stores.
      const auto summing = first_pass<T, !E::kShortcut>(a, group, epilogue, keeps_g);
      const Scratch<double> sums = a.training ? sum_channels<3, 2>(group, table, summing)
                                              : sum_channels<3, 2>(group, table, storing);
      share_sums(a, group, sums);
      gradient_rows(a, group, sums[0], sums[1], a.numel / a.channels.size, table);
    }
    if (keeps_g) {
      input_gradient<T>(a, group, table, Epilogue<T, Identity<Lanes<A>>, Form::Plain>(a), a.grad_x,
                        {});
    } else if (second_pass) {
      input_gradient<T>(a, group, table, epilogue, a.grad_y, a.grad_residual);
    }
  });
}

}  // namespace

void batch_norm_backward(const BatchNormBackward& a, Context&) {
  Types::with(a.x.dtype, [&]<class T>(T) {
    plan(a, true).for_each_group([&](const Group& g) { backward<T>(a, g); });
  });
}

}  // namespace fastreg::cpu
