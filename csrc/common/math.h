// The arithmetic that formulas are written in. `V` is float, double or a SIMD vector of either.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define FASTREG_INLINE __host__ __device__ __forceinline__
#define FASTREG_UNROLL _Pragma("unroll")
#else
#define FASTREG_INLINE inline __attribute__((always_inline))
#define FASTREG_UNROLL _Pragma("GCC unroll 16")
#endif

namespace fastreg {

inline constexpr double kSqrtHalf = 0.70710678118654752440;

// The operations that have no operator, or for which a back end may have a quicker way.
template <class V>
struct ScalarMath {
  using Scalar = V;
  static FASTREG_INLINE V fma(V a, V b, V c) { return std::fma(a, b, c); }
  // Both give b if either is NaN.
  static FASTREG_INLINE V larger(V a, V b) { return a > b ? a : b; }
  static FASTREG_INLINE V smaller(V a, V b) { return a < b ? a : b; }
  static FASTREG_INLINE V divide(V a, V b) { return a / b; }
  static FASTREG_INLINE V sqrt(V x) { return std::sqrt(x); }
  static FASTREG_INLINE V exp(V x) { return std::exp(x); }
  static FASTREG_INLINE V normal_cdf(V z) {
    return fma(std::erf(z * V(kSqrtHalf)), V(0.5), V(0.5));
  }

  // The largest power of two in |x|, or zero if x is subnormal. For float only.
  static FASTREG_INLINE V binade(V x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits &= 0x7f800000;
    memcpy(&x, &bits, sizeof bits);
    return x;
  }
};

// A back end specialises this for its own types.
template <class V>
struct Math : ScalarMath<V> {};

// `x` in every lane. Subtracting zero keeps the sign of -0, which adding it would not.
template <class V, class S>
FASTREG_INLINE V splat(S x) {
  return static_cast<typename Math<V>::Scalar>(x) - V{};
}

// Builds turn contraction off and spell each fused multiply-add, so that the backward pass
// recomputes the very bits that the forward pass gated on.
template <class V>
FASTREG_INLINE V madd(V a, V b, V c) {
  return Math<V>::fma(a, b, c);
}

// A polynomial, from its highest coefficient.
template <class V, class... Rest>
FASTREG_INLINE V horner(V x, float highest, Rest... rest) {
  V sum = splat<V>(highest);
  ((sum = madd(sum, x, splat<V>(rest))), ...);
  return sum;
}

// The chance that a standard normal exceeds z >= 0 is 2 to this power. The polynomial is fitted for
// the least absolute error of that chance, 2e-8, which suits float.
template <class V>
FASTREG_INLINE V log2_normal_tail(V z) {
  return horner(z, -2.33494211e-06f, 3.37377314e-05f, -0.000161293428f, -0.000191704516f,
                0.00712686637f, -0.0525336154f, -0.459198296f, -1.151106f, -1.f);
}

// The conditional operator, which a type of several vectors could not overload.
template <class Flags, class V>
FASTREG_INLINE V where(Flags flags, V a, V b) {
  return flags ? a : b;
}

template <class V>
FASTREG_INLINE V clamp(V x, V low, V high) {  // NaN passes through
  return Math<V>::smaller(high, Math<V>::larger(low, x));
}

enum class DType { Float32, Float64, BFloat16, Float16 };

// The type that arithmetic on T is done in.
template <class T>
using Arithmetic = std::conditional_t<std::is_same_v<T, double>, double, float>;

FASTREG_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FASTREG_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace fastreg
