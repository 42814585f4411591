// The SGD update of one weight.
#pragma once

#include "common/math.h"

namespace fastreg {

struct SgdOptions {
  double lr, momentum, dampening, weight_decay, l1;
  double max_norm;  // infinity: off
  bool nesterov, maximize, decoupled, proximal;
  const float* stored_lr = nullptr;  // on the device; if present, it replaces `lr`

  FASTREG_INLINE double learning_rate() const { return stored_lr ? *stored_lr : lr; }

  // A step at a learning rate of zero moves no weight: torch takes one just to create the state.
  FASTREG_INLINE double norm_limit() const { return learning_rate() == 0 ? HUGE_VAL : max_norm; }
};

// Whether SgdRule::step may be told kCommon.
FASTREG_INLINE bool is_common(const SgdOptions& o, bool first) {
  return !(first && o.momentum != 0) && !o.decoupled && !o.proximal && !o.maximize &&
         o.dampening == 0;
}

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

template <class V>
struct SgdRule {
  using S = typename Math<V>::Scalar;
  S lr, sign, momentum, intake, l2, decay, l1, shrink;
  bool has_l2, has_l1, has_decay, has_shrink, has_momentum, first, nesterov;

  // `first`: the momentum buffer holds nothing yet.
  FASTREG_INLINE SgdRule(const SgdOptions& o, bool first)
      : lr(o.learning_rate()),
        sign(o.maximize ? -1 : 1),
        momentum(o.momentum),
        intake(1 - o.dampening),
        l2(o.decoupled ? 0 : o.weight_decay),
        decay(o.decoupled ? o.weight_decay : 0),
        l1(o.proximal ? 0 : o.l1),
        shrink(o.proximal ? lr * S(o.l1) : 0),
        has_l2(l2 != 0),
        has_l1(l1 != 0),
        has_decay(decay != 0),
        has_shrink(shrink != 0),
        has_momentum(o.momentum != 0),
        first(first),
        nesterov(o.nesterov) {}

  // Terms that are off are skipped and not multiplied by zero, which would turn Inf into NaN.
  template <bool kCommon = false>
  FASTREG_INLINE Weight<V> step(Weight<V> w, V grad, V& buffer) const {
    const V before = w.total();
    V g = kCommon ? grad : grad * sign;
    if (has_l2) g = madd(before, splat<V>(l2), g);
    if (has_l1) g += where(before > 0, splat<V>(l1), where(before < 0, splat<V>(-l1), V{}));
    if (has_momentum) {
      buffer = !kCommon && first ? g : madd(buffer, splat<V>(momentum), kCommon ? g : g * intake);
      g = nesterov ? madd(buffer, splat<V>(momentum), g) : buffer;
    }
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
