#include "common/batch_norm.h"

#include "cpu/channels.h"
#include "cpu/kernels.h"
#include "cpu/mask.h"

namespace fastreg::cpu {
namespace {

// The rows of a coefficient table; see common/batch_norm.h.
enum Row { kMean, kScale, kShift, kSlope, kOffset };

// A group's part of the saved statistics.
template <class A>
struct Saved {
  A *mean_high, *mean_low, *invstd;

  Saved(A* first, int64_t pitch)
      : mean_high(first), mean_low(first + pitch), invstd(mean_low + pitch) {}
  Saved(const BatchNorm& a, const Group& group)
      : Saved(static_cast<A*>(a.statistics.data) + group.first, a.channels.size) {}

  FASTREG_INLINE Statistics<A> get(int64_t c) const {
    return {mean_high[c], mean_low[c], invstd[c]};
  }
  FASTREG_INLINE void set(int64_t c, Statistics<A> s) const {
    mean_high[c] = s.mean_high, mean_low[c] = s.mean_low, invstd[c] = s.invstd;
  }
};

// Fills the mean, scale and shift rows.
template <class A>
void normalize_rows(const BatchNorm& a, const Group& group, const Saved<A> saved,
                    const Table<A>& table) {
  A *const mean = table[kMean], *const scale = table[kScale], *const shift = table[kShift];
  read(a.weight, group.first, group.channels, scale, A(1));
  read(a.bias, group.first, group.channels, shift, A(0));
  for_each_scalar(group.channels, [=](int64_t c) FASTREG_LAMBDA {
    mean[c] = saved.mean_high[c];
    shift[c] = saved.get(c).shift(scale[c], shift[c]);
    scale[c] = saved.get(c).scale(scale[c]);
  });
  table.spread(kMean, kShift + 1);
}

template <class T>
void choose_pivots(const BatchNorm& a, const Group& group, Arithmetic<T>* pivots) {
  const int64_t inner = group.inner, row = a.channels.size * inner, rows = a.numel / row;
  const auto sample = [&](int k) {
    return static_cast<const T*>(a.x.data) + group.first * inner +
           sample_offset(k, rows, row, inner);
  };
  const T *x0 = sample(0), *x1 = sample(1), *x2 = sample(2);
  if (inner == 1) {
    return for_each_vector<Wide<T>>(0, group.channels, [=](int64_t c, int n) FASTREG_LAMBDA {
      store(pivots + c, median(load(x0 + c, n), load(x1 + c, n), load(x2 + c, n)), n);
    });
  }
  const auto across = [=](auto step) FASTREG_LAMBDA {
    for_each_scalar(group.channels, [=](int64_t c) FASTREG_LAMBDA {
      pivots[c] = median<Arithmetic<T>>(x0[c * step], x1[c * step], x2[c * step]);
    });
  };
  if (!with_short_planes(inner, across)) across(inner);
}

void update_running(Array running, const Group& group, const double* batch, double momentum) {
  if (!running) return;
  Types::with(running.dtype, [&]<class T>(T) {
    const Scratch<Arithmetic<T>> memory(1, group.channels);
    Arithmetic<T>* const values = memory[0];
    read(running, group.first, group.channels, values);
    for_each_scalar(group.channels, [=](int64_t c) FASTREG_LAMBDA {
      values[c] = moving_average(values[c], batch[c], momentum);
    });
    write(running, group.first, group.channels, values);
  });
}

void share_sums(const BatchNorm& a, const Group& group, const Scratch<double>& sums) {
  if (!a.pool.own) return;
  for (int64_t c = 0; c < group.channels; ++c) {
    PoolEntry{double(a.numel / a.channels.size), sums[0][c], sums[1][c]}.put(
        a.pool.own, a.channels.size, group.first + c);
  }
}

template <class T, class A>
void batch_statistics(const BatchNormForward& a, const Group& group, const Saved<A> saved,
                      const Table<A>& table, double momentum) {
  const double count = a.numel / a.channels.size, share = 1 / count, eps = a.eps;
  const double unbiased = a.pool.own ? 1 : count / (count - 1);
  const auto body = [x = static_cast<const T*>(a.x.data), near = group.near(sizeof(T))](
                        int64_t i, int n, const Coefficients<A, 1>& k) FASTREG_LAMBDA {
    prefetch(x, i + near);
    const Lanes<A> d = load(x + i, n) - k[kMean];
    return Terms<A, 2>{d, d * d};
  };
  choose_pivots<T>(a, group, saved.mean_high);
  for (bool retried = false;; retried = true) {
    std::copy_n(saved.mean_high, group.channels, table[kMean]);
    table.spread(kMean, kMean + 1);
    const Scratch<double> sums = sum_channels<1, 2>(group, table, body);
    double *const first = sums[0], *const second = sums[1];
    const int64_t poor = count_scalars(group.channels, [=](int64_t c) FASTREG_LAMBDA {
      const Moments m = Moments::around(saved.mean_high[c], first[c] * share, second[c] * share);
      saved.set(c, Statistics<A>::of(m, eps));
      first[c] = m.mean();
      second[c] = m.variance * unbiased;
      return m.pivot_was_poor();
    });
    if (poor && !retried) continue;
    share_sums(a, group, sums);
    update_running(a.running_mean, group, first, momentum);
    update_running(a.running_var, group, second, momentum);
    return;
  }
}

template <class A>
void pooled_statistics(const BatchNormForward& a, const Group& group, const Saved<A> saved,
                       double momentum) {
  const Scratch<double> batch(2, group.channels);
  PoolEntry all{};
  for (int64_t c = 0; c < group.channels; ++c) {
    all = PoolEntry::merged(a.pool.all, a.pool.ranks, a.channels.size, group.first + c);
    saved.set(c, Statistics<A>::of({all.first, 0, all.second}, a.eps));
    batch[0][c] = all.first, batch[1][c] = all.second * (all.count / (all.count - 1));
  }
  if (all.count < 2) return;
  update_running(a.running_mean, group, batch[0], momentum);
  update_running(a.running_var, group, batch[1], momentum);
}

template <class A>
void running_statistics(const BatchNormForward& a, const Group& group, const Saved<A> saved) {
  const Scratch<double> running(2, group.channels);
  double *const mean = running[0], *const variance = running[1];
  const double eps = a.eps;
  read(a.running_mean, group.first, group.channels, mean);
  read(a.running_var, group.first, group.channels, variance);
  for_each_scalar(group.channels, [=](int64_t c) FASTREG_LAMBDA {
    saved.set(c, Statistics<A>::of({mean[c], 0, variance[c]}, eps));
  });
}

// The common epilogues have loops of their own, with the tests for everything else compiled out.
enum class Form {
  Plain,     // only an activation, or not even that
  Shortcut,  // a residual and then a gate, whose bits are in the mask if there is one
  General,
};

// Everything between the normalised value and the output.
template <class T, class Act, Form kForm>
struct Epilogue {
  using A = Arithmetic<T>;
  using V = Lanes<A>;
  // A gradient that may be worth keeping between the passes, with no rounding in the way.
  static constexpr bool kCostly = std::is_same_v<Act, Curve<V>> && std::is_same_v<T, A>;
  // So short that a test or a sum that is not needed would show.
  static constexpr bool kLean = kForm != Form::General && !std::is_same_v<Act, Curve<V>>;
  const T* residual;
  Act activation;
  MaskLanes<A, kForm == Form::General> mask;
  PathLanes<A> path;

  Epilogue(const BatchNorm& a, const Group& group)
      : residual(static_cast<const T*>(a.residual.data)),
        activation(a.activation),
        mask(a.mask, group.cuts_bytes()),
        path(a.path) {}

  FASTREG_INLINE bool adds() const {
    return kForm == Form::General ? residual != nullptr : kForm == Form::Shortcut;
  }

  FASTREG_INLINE V activation_input(int64_t i, int n, V normalized) {
    const V z = kForm == Form::General ? path.apply(i, normalized) : normalized;
    return adds() ? z + load(residual + i, n) : z;
  }

  FASTREG_INLINE V forward(int64_t i, int n, V normalized) {
    const V z = activation_input(i, n, normalized);
    if constexpr (kForm == Form::General) return mask.forward(i, n, activation, z);
    if constexpr (kForm == Form::Shortcut) mask.save_gate(i, n, activation, z, false);
    return activation.value(z);
  }

  // The gradient of the normalised value. The residual's is stored if there is a place for it.
  FASTREG_INLINE V backward(int64_t i, int n, V normalized, V g, Output<T> grad_residual) {
    if constexpr (kForm == Form::Plain) return activation.gradient(normalized, g);
    g = kForm == Form::Shortcut ? mask.where_open(i, n, g) : mask.backward(i, n, g);
    if constexpr (kForm == Form::General && !std::is_same_v<Act, Identity<V>>) {
      g = activation.gradient(activation_input(i, n, normalized), g);
    }
    if (grad_residual) grad_residual.store(i, g, n);
    return kForm == Form::Shortcut ? g : path.apply(i, g);
  }
};

// `plain` and `shortcut`: whether the pass's own arguments allow that form.
template <class T, class F>
void with_epilogue(const BatchNorm& a, const Group& group, bool plain, bool shortcut, F f) {
  using V = Wide<T>;
  const bool drops = a.mask.p > 0 || a.path.uniform;
  if (shortcut && !drops && !(a.mask.bits && group.cuts_bytes()))
    return f(Epilogue<T, Gate<V>, Form::Shortcut>(a, group));
  with_activation<V>(a.activation, [&]<class Act>(Act) {
    if (plain && !drops && !a.residual && !a.mask.bits)
      return f(Epilogue<T, Act, Form::Plain>(a, group));
    f(Epilogue<T, Act, Form::General>(a, group));
  });
}

template <class T>
void forward(const BatchNormForward& a, const Group& group, double momentum) {
  using A = Arithmetic<T>;
  const auto* x = static_cast<const T*>(a.x.data);
  const int64_t near = group.near(sizeof(T)), far = a.training ? group.far(sizeof(T)) : near;
  const Output<T> y(a.y, a.numel, a.training ? Stream::Training : Stream::Inference, x, near);
  const Table<A> table(group, a.statistics ? 3 : 6);
  const Saved<A> saved = a.statistics ? Saved<A>(a, group) : Saved<A>(table[3], table.pitch());
  if (a.pool.all) {
    pooled_statistics(a, group, saved, momentum);
  } else if (a.training) {
    batch_statistics<T>(a, group, saved, table, momentum);
    if (a.pool.own) return;
  } else {
    running_statistics(a, group, saved);
  }
  normalize_rows(a, group, saved, table);

  with_epilogue<T>(a, group, true, a.activation.is_gate() && a.residual, [&](auto epilogue) {
    const auto body = [=](int64_t i, int n, const Coefficients<A, 3>& k) FASTREG_MUTABLE_LAMBDA {
      prefetch<false>(x, i + far);
      if (epilogue.adds()) prefetch(epilogue.residual, i + near);
      y.store(i, epilogue.forward(i, n, madd(load(x + i, n) - k[kMean], k[kScale], k[kShift])), n);
    };
    const auto apply = [&](Tile tile) { map_tile<3>(group, tile, table, body); };
    // In training, strips measured slower than whole rows.
    for_each_tile(
        group, [&](Tile tile) { a.training ? apply(tile) : for_each_strip(group, tile, apply); });
  });
}

// Fills the slope and offset rows from the sums of g and g * d, and writes the parameters'
// gradients.
template <class A>
void gradient_rows(const BatchNormBackward& a, const Group& group, const double* sum_g,
                   const double* sum_gd, double count, const Table<A>& table) {
  const Saved<A> saved(a, group);
  const double share = a.training ? 1 / count : 0;
  const Scratch<A> memory(2, group.channels);
  A *const weight = memory[0], *const bias = memory[1];
  A *const slope = table[kSlope], *const offset = table[kOffset];

  read(a.weight, group.first, group.channels, weight, A(1));
  for_each_scalar(group.channels, [=](int64_t c) FASTREG_LAMBDA {
    const Statistics<A> s = saved.get(c);
    const auto g = ChannelGradient<A>::of(s, s.scale(weight[c]), sum_g[c], sum_gd[c], share);
    weight[c] = g.weight, bias[c] = g.bias, slope[c] = g.slope, offset[c] = g.offset;
  });
  write(a.grad_weight, group.first, group.channels, weight);
  write(a.grad_bias, group.first, group.channels, bias);
}

template <class T, class E, class A>
void input_gradient(const BatchNormBackward& a, const Group& group, const Table<A>& table,
                    E epilogue, Array from, Array to_residual) {
  using V = Lanes<A>;
  const auto *x = static_cast<const T*>(a.x.data), *grad_y = static_cast<const T*>(from.data);
  const int64_t near = group.near(sizeof(T)), far = group.far(sizeof(T));
  const Output<T> grad_x(a.grad_x, a.numel, Stream::Training, grad_y, near);
  const Output<T> grad_residual(to_residual, a.numel, Stream::Training, nullptr, near);
  table.spread(kSlope, kOffset + 1);
  const auto body = [=](int64_t i, int n, const Coefficients<A, 5>& k) FASTREG_MUTABLE_LAMBDA {
    const V d = load(x + i, n) - k[kMean];
    const V g =
        epilogue.backward(i, n, madd(d, k[kScale], k[kShift]), load(grad_y + i, n), grad_residual);
    grad_x.store(i, madd(g, k[kScale], madd(d, k[kSlope], k[kOffset])), n);
    prefetch<false>(x, i + far), prefetch<false>(grad_y, i + far);
  };
  for_each_tile(group, [&](Tile tile) { map_tile<5>(group, tile, table, body); });
}

// The body of the first pass, whose terms are g and g * d. With constant statistics it is the only
// pass, and stores the gradients. If it `leaves` g, the second pass finds that in grad_x.
template <class T, bool kStores, class E>
auto first_pass(const BatchNormBackward& a, const Group& group, E epilogue, bool leaves) {
  using A = Arithmetic<T>;
  using V = Lanes<A>;
  const auto *x = static_cast<const T*>(a.x.data), *grad_y = static_cast<const T*>(a.grad_y.data);
  const int64_t near = group.near(sizeof(T));
  const bool stores = leaves || !a.training, needs_x = a.needs_sums() || a.activation.kind;
  const Output<T> grad_x(stores ? a.grad_x : Array{}, a.numel,
                         leaves ? Stream::Never : Stream::Training, nullptr, near);
  const Output<T> grad_residual(stores ? a.grad_residual : Array{}, a.numel, Stream::Training,
                                nullptr, near);
  // An x that nothing depends on is not fetched: the gradient stands in for it.
  return [=, x = needs_x ? x : grad_y](int64_t i, int n,
                                       const Coefficients<A, 3>& k) FASTREG_MUTABLE_LAMBDA {
    prefetch(x, i + near), prefetch(grad_y, i + near);
    const V d = load(x + i, n) - k[kMean];
    const V g = epilogue.backward(i, n, madd(d, k[kScale], k[kShift]), load(grad_y + i, n),
                                  kStores ? grad_residual : Output<T>({}, 0));
    if (kStores && grad_x) grad_x.store(i, E::kCostly && leaves ? g : g * k[kScale], n);
    return Terms<A, 2>{g, g * d};
  };
}

template <class T>
void backward(const BatchNormBackward& a, const Group& group) {
  using A = Arithmetic<T>;
  const Table<A> table(group, 5);
  normalize_rows(a, group, Saved<A>(a, group), table);

  const bool shortcut = a.mask.bits && !a.activation.kind;
  with_epilogue<T>(a, group, !a.grad_residual, shortcut, [&]<class E>(E epilogue) {
    const bool second_pass = a.training && a.grad_x;
    const bool leaves = E::kCostly && second_pass && !a.pool.all &&
                        a.activation.kind != Activation::LeakyRelu &&
                        a.activation.kind != Activation::Hardswish;
    const auto storing = first_pass<T, true>(a, group, epilogue, leaves);
    if constexpr (E::kLean) {
      if (!a.needs_sums()) {
        return for_each_tile(group, [&](Tile tile) { map_tile<3>(group, tile, table, storing); });
      }
    }
    if (a.pool.all) {
      const double* const row = a.pool.all + group.first;
      gradient_rows(a, group, row + a.channels.size, row + 2 * a.channels.size, *row, table);
    } else {
      const auto summing = first_pass<T, !E::kLean>(a, group, epilogue, leaves);
      const Scratch<double> sums = a.training ? sum_channels<3, 2>(group, table, summing)
                                              : sum_channels<3, 2>(group, table, storing);
      share_sums(a, group, sums);
      gradient_rows(a, group, sums[0], sums[1], a.numel / a.channels.size, table);
    }
    if (leaves) {
      input_gradient<T>(a, group, table, Epilogue<T, Identity<Lanes<A>>, Form::Plain>(a, group),
                        a.grad_x, {});
    } else if (second_pass) {
      input_gradient<T>(a, group, table, epilogue, a.grad_y, a.grad_residual);
    }
  });
}

Plan plan(const BatchNorm& a, bool two_passes) {
  // With few values a channel, sharing out the coefficients is worth a slow way to the mask.
  const bool wide = a.numel < 64 * a.channels.size && a.channels.stride < kAlignment;
  return Plan(
      a.numel, a.channels,
      {two_passes, a.mask.bits && !wide, a.path.uniform != nullptr, a.activation.is_curve()});
}

}  // namespace

void batch_norm_forward(const BatchNormForward& given, Context&) {
  BatchNormForward a = given;
  const SpreadPath spread(given.path);
  a.path = spread;
  const Plan work = plan(a, a.training && !a.pool.all);
  if (a.mask.draw || (a.mask.gate && work.group(0).cuts_bytes())) {
    for_each_tile(a.numel, kGrain,
                  [&](Tile tile) { draw_mask(a.mask, tile.begin, tile.begin + tile.length); });
  }
  if (a.batches && !a.pool.all) ++*a.batches;
  const double momentum = a.cumulative ? 1.0 / *a.batches : a.momentum;
  Types::with(a.x.dtype, [&]<class T>(T) {
    work.for_each_group([&](const Group& g) { forward<T>(a, g, momentum); });
  });
}

void batch_norm_backward(const BatchNormBackward& given, Context&) {
  BatchNormBackward a = given;
  const SpreadPath spread(given.path);
  a.path = spread;
  Types::with(a.x.dtype, [&]<class T>(T) {
    plan(a, true).for_each_group([&](const Group& g) { backward<T>(a, g); });
  });
}

}  // namespace fastreg::cpu
