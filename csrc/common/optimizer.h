// The update of one weight, for any rule.
//
// A rule turns a gradient into the direction in which to move, with the help of its moments. All
// else is shared: scaling, clipping, the regularizers and Kahan summation. A rule is a struct of
//   Options         StepOptions, with the rule's own settings
//   Corrections     what it derives from a tensor's step count
//   Formula<V>      uses(k), whether moment k is there, and direction(gradient, moments)
//   kMoments        how many arrays of moments it can have
//   kWideMoments    whether they are float32 beside a compensation, and not of the weight's dtype
//   kCountsSteps    whether each tensor has a step count; if so, corrections(options, count)
//   kHasCommonForm  whether it is so light that the usual options deserve a loop of their own; if
//                   so, is_common(options, first)
#pragma once

#include "common/math.h"

namespace fastreg {

inline constexpr int kMaxMoments = 3;

// A number that a captured CUDA graph can follow.
struct Setting {
  double value;
  const float* stored;  // on the device; if present, it replaces `value`

  FASTREG_INLINE double get() const { return stored ? *stored : value; }
};

struct StepOptions {
  Setting lr;
  double weight_decay, l1;
  double max_norm;  // infinity: off
  bool maximize, decoupled, proximal;

  // A step at a learning rate of zero moves no weight: torch takes one just to create the state.
  FASTREG_INLINE double norm_limit() const { return lr.get() == 0 ? HUGE_VAL : max_norm; }
};

// What is done to all gradients of a step. Each pointer is to the device, and may be null.
struct Scaling {
  const float* grad_scale;  // gradients are divided by it in place
  const float* found_inf;   // if it is not zero, nothing is changed
  const double* grad_norm;  // of all gradients, unscaled. If it is not finite, nothing is changed
  double max_grad_norm;

  FASTREG_INLINE bool skips() const {
    return (found_inf && *found_inf != 0) || (grad_norm && !(*grad_norm < HUGE_VAL));
  }

  // The factor of torch's clip_grad_norm_. The rule gets it, and the gradients in memory do not.
  FASTREG_INLINE double clip() const {
    if (!grad_norm) return 1;
    const double factor = max_grad_norm / (*grad_norm + 1e-6);
    return factor < 1 ? factor : 1;
  }
};

// The next two round a float to a 16-bit type's precision, ties to even, in float arithmetic: they
// add a number whose last bit is worth the 16-bit type's last bit, and take it away again.

// The number is -2^16 x, so that the sum does not leave its binade upwards. A subnormal keeps more
// digits than bfloat16 has, and from 2^112 on the result is infinite.
template <class V>
FASTREG_INLINE V nearest_bfloat16(V x) {
  const V shift = splat<V>(0x1p16f);
  return madd(x, shift, madd(x, -shift, x));
}

// The number is 1.5 * 2^13 times x's binade, or times float16's least one for its subnormals.
template <class V>
FASTREG_INLINE V nearest_float16(V x) {
  const V binade = Math<V>::larger(Math<V>::binade(x), splat<V>(0x1p-14f));
  const V shift = splat<V>(0x1.8p13f);
  return madd(binade, -shift, madd(binade, shift, x));
}

// A weight is `value + rest`. `rest` is what 16-bit storage could not hold, and the step is added
// to it first, where a small step is not rounded away.
template <class V>
struct Weight {
  V value, rest;
  FASTREG_INLINE V total() const { return value + rest; }

  // The compensation to keep, once total() has been rounded to `stored`.
  FASTREG_INLINE V left_over(V stored) const { return rest - (stored - value); }

  // From a 16-bit weight and its compensation. If their sum does not round to the weight, something
  // else has written the weight since, and the compensation is stale.
  static FASTREG_INLINE Weight compensated(V value, V rest, bool float16) {
    const V sum = value + rest;
    const V nearest = float16 ? nearest_float16(sum) : nearest_bfloat16(sum);
    return {value, where(nearest == value, rest, V{})};
  }
};

template <class Rule, class V>
struct WeightUpdate {
  using S = typename Math<V>::Scalar;
  typename Rule::template Formula<V> formula;
  S lr, gain, l2, decay, l1, shrink;
  bool has_l2, has_l1, has_decay, has_shrink;

  // Whether step() may be told kCommon.
  static FASTREG_INLINE bool is_common(const typename Rule::Options& o, bool first,
                                       const Scaling& scaling) {
    return Rule::is_common(o, first) && !o.decoupled && !o.proximal && !o.maximize &&
           !scaling.grad_scale && !scaling.grad_norm;
  }

  // `first`: the moments hold nothing yet.
  FASTREG_INLINE WeightUpdate(const typename Rule::Options& o, bool first,
                              typename Rule::Corrections corrections, const Scaling& scaling)
      : formula(o, first, corrections),
        lr(o.lr.get()),
        gain(scaling.clip() * (o.maximize ? -1 : 1)),
        l2(o.decoupled ? 0 : o.weight_decay),
        decay(o.decoupled ? o.weight_decay : 0),
        l1(o.proximal ? 0 : o.l1),
        shrink(o.proximal ? lr * S(o.l1) : 0),
        has_l2(l2 != 0),
        has_l1(l1 != 0),
        has_decay(decay != 0),
        has_shrink(shrink != 0) {}

  // Terms that are off are skipped and not multiplied by zero, which would turn Inf into NaN.
  template <bool kCommon = false>
  FASTREG_INLINE Weight<V> step(Weight<V> w, V grad, V (&moments)[Rule::kMoments]) const {
    const V before = w.total();
    V g = kCommon ? grad : grad * gain;
    if (has_l2) g = madd(before, splat<V>(l2), g);
    if (has_l1) g += where(before > 0, splat<V>(l1), where(before < 0, splat<V>(-l1), V{}));
    g = formula.template direction<kCommon>(g, moments);
    if (!kCommon && has_decay) g = madd(before, splat<V>(decay), g);
    w.rest = madd(g, splat<V>(-lr), w.rest);
    if (!kCommon && has_shrink) {
      const V after = w.total();
      const V pull = clamp(after, splat<V>(-shrink), splat<V>(shrink));
      w.rest = where(pull == after, -w.value, w.rest - pull);
    }
    return w;
  }
};

// What torch.renorm multiplies a row by, once its norm is known to exceed the limit.
FASTREG_INLINE double max_norm_factor(double norm, double max_norm) {
  return max_norm / (norm + 1e-7);
}

}  // namespace fastreg
