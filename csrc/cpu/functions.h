// Math<V> for vectors and for pairs of them.
#pragma once

#include "cpu/lanes.h"

namespace fastreg::cpu {

// `V` is a vector of S, or a pair.
template <class S, class V>
struct VectorMath {
  using Scalar = S;

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  static FASTREG_INLINE V fma(V a, V b, V c) {
    return in_aten([](auto... v) FASTREG_LAMBDA { return at::vec::fmadd(v...); }, a, b, c);
  }
  // One instruction each, which GCC does not find when one side is a constant.
  static FASTREG_INLINE V larger(V a, V b) {
    return in_aten([](auto... v) FASTREG_LAMBDA { return at::vec::clamp_min(v...); }, b, a);
  }
  static FASTREG_INLINE V smaller(V a, V b) {
    return in_aten([](auto... v) FASTREG_LAMBDA { return at::vec::clamp_max(v...); }, b, a);
  }
#else
  static FASTREG_INLINE V fma(V a, V b, V c) { return a * b + c; }
  static FASTREG_INLINE V larger(V a, V b) { return a > b ? a : b; }
  static FASTREG_INLINE V smaller(V a, V b) { return a < b ? a : b; }
#endif
  static FASTREG_INLINE V divide(V a, V b) { return a / b; }
  static FASTREG_INLINE V exp(V x) {
    return in_aten([](auto v) { return v.exp(); }, x);
  }
  static FASTREG_INLINE V normal_cdf(V z) {
    return in_aten([](auto v) { return v.erf(); }, z * S(kSqrtHalf)) * S(0.5) + S(0.5);
  }

  // f on at::vec's type, which in the baseline build can be wider than a vector.
  template <class F, class... Vs>
  static FASTREG_INLINE V in_aten(F f, Vs... x) {
    const auto one = [f](auto... v) FASTREG_LAMBDA -> Vec<S> {
      using Aten = at::vec::Vectorized<S>;
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
      return f(Aten(v)...);
#else
      Vec<S> result;
      f(Aten::loadu(&v, kLanes<S>)...).store(&result, kLanes<S>);
      return result;
#endif
    };
    return vectorwise(one, x...);
  }
};

// at::vec calls out to Sleef for these, which spills every register of the loop around it and made
// BatchNorm + SiLU no faster than stock.
template <class V>
struct FloatMath : VectorMath<float, V> {
  // exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, to about one ulp. Zero below -87.7, Inf above 88.4.
  static FASTREG_INLINE V exp(V x) {
    x = clamp(x, splat<V>(-88), splat<V>(89));
    const V biased = madd(x, splat<V>(1.44269504f), splat<V>(kRounder)), n = biased - kRounder;
    const V r = madd(n, splat<V>(2.12194440e-4f), madd(n, splat<V>(-0.693359375f), x));
    return power(biased) * horner(r, 0.00138144649f, 0.00836878084f, 0.0416683927f, 0.166665196f,
                                  0.49999994f, 1.f, 1.f);
  }

  static FASTREG_INLINE V binade(V x) { return only_bits(x, 0x7f800000); }

  static FASTREG_INLINE V normal_cdf(V z) {
    const V tail = exp2(log2_normal_tail(only_bits(z, 0x7fffffff)));
    return where(z > 0, 1 - tail, tail);
  }

 private:
  using Bits = Vec<uint32_t>;
  static constexpr float kRounder = 0x1.8p23f + 127;  // leaves n + 127 in the low bits of a sum

  static FASTREG_INLINE V only_bits(V x, uint32_t mask) {
    return vectorwise([mask](Vec<float> v) FASTREG_LAMBDA { return Vec<float>(Bits(v) & mask); },
                      x);
  }

  static FASTREG_INLINE V power(V biased) {
    return vectorwise([](Vec<float> v) FASTREG_LAMBDA { return Vec<float>(Bits(v) << 23); },
                      biased);
  }

  // For x <= 0.
  static FASTREG_INLINE V exp2(V x) {
    const auto from_0_to_1 = [](V r) FASTREG_LAMBDA {
      return horner(r, 0.00186714588f, 0.00901699718f, 0.0557999387f, 0.240164444f, 0.693151295f,
                    1.f);
    };
#if defined(CPU_CAPABILITY_AVX512)
    const __mmask16 normal = _mm512_cmp_ps_mask(x, splat<V>(-126), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(normal, from_0_to_1(_mm512_reduce_ps(x, _MM_FROUND_FLOOR)), x);
#else
    x = Math<V>::larger(splat<V>(-126.5f), x);
    const V biased = (x - 0.5f) + kRounder;
    return power(biased) * from_0_to_1(x - (biased - kRounder));
#endif
  }
};

}  // namespace fastreg::cpu

namespace fastreg {

template <>
struct Math<cpu::Vec<float>> : cpu::FloatMath<cpu::Vec<float>> {};
template <>
struct Math<cpu::Vec<double>> : cpu::VectorMath<double, cpu::Vec<double>> {};
template <>
struct Math<cpu::Pair<cpu::Vec<float>>> : cpu::FloatMath<cpu::Pair<cpu::Vec<float>>> {};
template <>
struct Math<cpu::Pair<cpu::Vec<double>>> : cpu::VectorMath<double, cpu::Pair<cpu::Vec<double>>> {};

}  // namespace fastreg
