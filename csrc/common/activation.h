// Each activation and its derivative.
#pragma once

#include "common/math.h"

namespace fastreg {

struct Activation {
  enum Kind { None, Relu, Relu6, LeakyRelu, Silu, Gelu, GeluTanh, Hardswish };
  Kind kind = None;
  double slope = 0;  // of LeakyRelu

  // The derivative is 0 or 1, so one mask bit can stand in for the input in the backward pass.
  FASTREG_INLINE bool is_gate() const { return kind == Relu || kind == Relu6; }
  FASTREG_INLINE bool is_curve() const { return kind != None && !is_gate(); }
};

// The functors below are what kernels are specialised on. Each has `value(z)` and
// `gradient(z, g)`, which is g times the derivative at z.

template <class V>
struct Identity {
  static constexpr bool kGate = false;
  FASTREG_INLINE explicit Identity(Activation) {}
  FASTREG_INLINE V value(V z) const { return z; }
  FASTREG_INLINE V gradient(V, V g) const { return g; }
};

// ReLU and ReLU6. ReLU's ceiling is NaN, which no comparison reaches, not even from infinity.
template <class V>
struct Gate {
  static constexpr bool kGate = true;
  V ceiling;

  FASTREG_INLINE explicit Gate(Activation a)
      : ceiling(splat<V>(a.kind == Activation::Relu6 ? 6 : NAN)) {}
  FASTREG_INLINE V value(V z) const { return clamp(z, V{}, ceiling); }
  // `at_most(a, b)` gives a <= b as bits.
  template <class F>
  FASTREG_INLINE uint32_t closed(V z, F at_most) const {
    return at_most(z, V{}) | at_most(ceiling, z);
  }
  FASTREG_INLINE V gradient(V z, V g) const {
    return where(z <= V{}, V{}, where(z >= ceiling, V{}, g));
  }
};

// The rest, chosen at run time: a predictable branch costs little beside an exponential, and each
// specialisation is build time that users wait for.
template <class V>
struct Curve {
  using S = typename Math<V>::Scalar;
  static constexpr bool kGate = false;
  static constexpr S kNormalPeak = 0.39894228040143267794;  // 1 / sqrt(2 pi)
  // (1 + tanh(u)) / 2 = sigmoid(2u), and for GELU 2u = z * (kLinear + kCubic * z^2).
  static constexpr S kLinear = 1.59576912160573071176;
  static constexpr S kCubic = 1.59576912160573071176 * 0.044715;

  Activation::Kind kind;
  S slope;

  FASTREG_INLINE explicit Curve(Activation a) : kind(a.kind), slope(static_cast<S>(a.slope)) {}

  FASTREG_INLINE V value(V z) const {
    if (kind == Activation::LeakyRelu) return where(z > V{}, z, z * slope);
    if (kind == Activation::Silu) return times_sigmoid(z, z);
    if (kind == Activation::Gelu) return z * Math<V>::normal_cdf(z);
    if (kind == Activation::Hardswish) return z * (clamp(z + 3, V{}, splat<V>(6)) * S(1.0 / 6));
    return times_sigmoid(z, cubic(z, kCubic));
  }

  FASTREG_INLINE V gradient(V z, V g) const {
    if (kind == Activation::LeakyRelu) return where(z > V{}, g, g * slope);
    if (kind == Activation::Silu) return through_sigmoid(g, z, z);
    if (kind == Activation::Gelu) {
      return g * madd(z * kNormalPeak, Math<V>::exp(z * z * S(-0.5)), Math<V>::normal_cdf(z));
    }
    if (kind == Activation::Hardswish) {
      return where(z <= -3, V{}, where(z >= 3, g, g * madd(z, splat<V>(1.0 / 3), splat<V>(0.5))));
    }
    return through_sigmoid(g, cubic(z, kCubic), cubic(z, 3 * kCubic));
  }

 private:
  static FASTREG_INLINE V cubic(V z, S c) {
    return z * madd(z * z, splat<V>(c), splat<V>(kLinear));
  }
  static FASTREG_INLINE V times_sigmoid(V z, V logit) {
    return Math<V>::divide(z, Math<V>::exp(-logit) + 1);
  }
  // g times the derivative of z * sigmoid(logit(z)), where rate = z * logit'(z).
  static FASTREG_INLINE V through_sigmoid(V g, V logit, V rate) {
    const V s = times_sigmoid(splat<V>(1), logit);
    return g * s * madd(rate, 1 - s, splat<V>(1));
  }
};

// Calls `f` with the functor for `a`.
template <class V, class F>
FASTREG_INLINE void with_activation(Activation a, F&& f) {
  if (a.kind == Activation::None) return f(Identity<V>(a));
  if (a.is_gate()) return f(Gate<V>(a));
  return f(Curve<V>(a));
}

}  // namespace fastreg
