// What BatchNorm's two directions share.
#pragma once

#include "common/batch_norm.h"
#include "cpu/channels.h"
#include "cpu/mask.h"

namespace fastreg::cpu {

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
    mean_high[c] = s.mean_high;
    mean_low[c] = s.mean_low;
    invstd[c] = s.invstd;
  }
};

// Fills the mean, scale and shift rows.
template <class A>
void normalize_rows(const BatchNorm& a, const Group& group, const Saved<A> saved,
                    const Table<A>& table) {
  A* const mean = table[kMean];
  A* const scale = table[kScale];
  A* const shift = table[kShift];
  read(a.weight, group.first, group.channels, scale, A(1));
  read(a.bias, group.first, group.channels, shift, A(0));
  for_each_scalar(group.channels, [=](int64_t c) FASTREG_LAMBDA {
    mean[c] = saved.mean_high[c];
    shift[c] = saved.get(c).shift(scale[c], shift[c]);
    scale[c] = saved.get(c).scale(scale[c]);
  });
  table.spread(kMean, kShift + 1);
}

inline void share_sums(const BatchNorm& a, const Group& group, const Scratch<double>& sums) {
  if (!a.cross_rank.own) return;
  for (int64_t c = 0; c < group.channels; ++c) {
    CrossRankEntry{double(a.numel / a.channels.size), sums[0][c], sums[1][c]}.put(
        a.cross_rank.own, a.channels.size, group.first + c);
  }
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
  // So short that a sum that is not needed would show.
  static constexpr bool kLean = kForm != Form::General && !std::is_same_v<Act, Curve<V>>;
  static constexpr bool kShortcut = kForm == Form::Shortcut;
  const T* residual;
  Act activation;
  MaskLanes<A> mask;
  PathLanes<A> path;

  explicit Epilogue(const BatchNorm& a)
      : residual(static_cast<const T*>(a.residual.data)),
        activation(a.activation),
        mask(a.mask),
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
void with_epilogue(const BatchNorm& a, bool plain, bool shortcut, F f) {
  using V = Wide<T>;
  const bool drops = a.mask.p > 0 || a.path.uniform;
  if (shortcut && !drops) return f(Epilogue<T, Gate<V>, Form::Shortcut>(a));
  with_activation<V>(a.activation, [&]<class Act>(Act) {
    if (plain && !drops && !a.residual && !a.mask.bits) return f(Epilogue<T, Act, Form::Plain>(a));
    f(Epilogue<T, Act, Form::General>(a));
  });
}

inline Plan plan(const BatchNorm& a, bool two_passes) {
  // A gate after a residual has bits only if there is a backward pass. The plan sets the order of
  // the sums, so it must be the same without one.
  const bool may_have_bits = a.mask.bits || (a.activation.is_gate() && a.residual);
  return Plan(a.numel, a.channels,
              {.two_passes = two_passes,
               .mask = may_have_bits,
               .path = a.path.uniform != nullptr,
               .costly = a.activation.is_curve()});
}

}  // namespace fastreg::cpu
