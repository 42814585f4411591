// Math<V> for vectors and for pairs of them.
#pragma once

#include "cpu/lanes.h"

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#include <sleef.h>  // torch exports it
#endif

namespace fastreg::cpu {
namespace detail {

// What has no operator, on one vector. at::vec has these too, but parsing it would add most of a
// second to each translation unit. GCC does not find `max` and `min` when one side is a constant.
#if defined(CPU_CAPABILITY_AVX512)
FASTREG_INLINE Vec<float> fma(Vec<float> a, Vec<float> b, Vec<float> c) {
  return _mm512_fmadd_ps(a, b, c);
}
FASTREG_INLINE Vec<double> fma(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm512_fmadd_pd(a, b, c);
}
FASTREG_INLINE Vec<float> max(Vec<float> a, Vec<float> b) { return _mm512_max_ps(a, b); }
FASTREG_INLINE Vec<double> max(Vec<double> a, Vec<double> b) { return _mm512_max_pd(a, b); }
FASTREG_INLINE Vec<float> min(Vec<float> a, Vec<float> b) { return _mm512_min_ps(a, b); }
FASTREG_INLINE Vec<double> min(Vec<double> a, Vec<double> b) { return _mm512_min_pd(a, b); }
FASTREG_INLINE Vec<float> sqrt(Vec<float> x) { return _mm512_sqrt_ps(x); }
FASTREG_INLINE Vec<double> sqrt(Vec<double> x) { return _mm512_sqrt_pd(x); }
FASTREG_INLINE Vec<double> exp(Vec<double> x) { return Sleef_expd8_u10(x); }
FASTREG_INLINE Vec<double> erf(Vec<double> x) { return Sleef_erfd8_u10(x); }
#elif defined(CPU_CAPABILITY_AVX2)
FASTREG_INLINE Vec<float> fma(Vec<float> a, Vec<float> b, Vec<float> c) {
  return _mm256_fmadd_ps(a, b, c);
}
FASTREG_INLINE Vec<double> fma(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm256_fmadd_pd(a, b, c);
}
FASTREG_INLINE Vec<float> max(Vec<float> a, Vec<float> b) { return _mm256_max_ps(a, b); }
FASTREG_INLINE Vec<double> max(Vec<double> a, Vec<double> b) { return _mm256_max_pd(a, b); }
FASTREG_INLINE Vec<float> min(Vec<float> a, Vec<float> b) { return _mm256_min_ps(a, b); }
FASTREG_INLINE Vec<double> min(Vec<double> a, Vec<double> b) { return _mm256_min_pd(a, b); }
FASTREG_INLINE Vec<float> sqrt(Vec<float> x) { return _mm256_sqrt_ps(x); }
FASTREG_INLINE Vec<double> sqrt(Vec<double> x) { return _mm256_sqrt_pd(x); }
FASTREG_INLINE Vec<double> exp(Vec<double> x) { return Sleef_expd4_u10(x); }
FASTREG_INLINE Vec<double> erf(Vec<double> x) { return Sleef_erfd4_u10(x); }
#else
template <class V>
FASTREG_INLINE V fma(V a, V b, V c) {
  return a * b + c;
}
template <class V>
FASTREG_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
FASTREG_INLINE V min(V a, V b) {
  return a < b ? a : b;
}
template <class V>
FASTREG_INLINE V sqrt(V x) {  // the compiler makes one instruction of it
  V root;
  FASTREG_UNROLL
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) root[lane] = std::sqrt(x[lane]);
  return root;
}
FASTREG_INLINE Vec<double> exp(Vec<double> x) {
  return Vec<double>{std::exp(x[0]), std::exp(x[1])};
}
FASTREG_INLINE Vec<double> erf(Vec<double> x) {
  return Vec<double>{std::erf(x[0]), std::erf(x[1])};
}
#endif

}  // namespace detail

// `V` is a vector of S, or a pair.
template <class S, class V>
struct VectorMath {
  using Scalar = S;

  static FASTREG_INLINE V fma(V a, V b, V c) {
    return vectorwise([](auto... v) FASTREG_LAMBDA { return detail::fma(v...); }, a, b, c);
  }
  static FASTREG_INLINE V larger(V a, V b) {
    return vectorwise([](auto... v) FASTREG_LAMBDA { return detail::max(v...); }, a, b);
  }
  static FASTREG_INLINE V smaller(V a, V b) {
    return vectorwise([](auto... v) FASTREG_LAMBDA { return detail::min(v...); }, a, b);
  }
  static FASTREG_INLINE V divide(V a, V b) { return a / b; }
  static FASTREG_INLINE V sqrt(V x) {
    return vectorwise([](auto v) FASTREG_LAMBDA { return detail::sqrt(v); }, x);
  }
  static FASTREG_INLINE V exp(V x) {
    return vectorwise([](auto v) { return detail::exp(v); }, x);
  }
  static FASTREG_INLINE V normal_cdf(V z) {
    return vectorwise([](auto v) { return detail::erf(v); }, z * S(kSqrtHalf)) * S(0.5) + S(0.5);
  }
};

// For float these are inline. A call to Sleef spills every register of the loop around it, and made
// BatchNorm + SiLU no faster than stock.
template <class V>
struct FloatMath : VectorMath<float, V> {
  // exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, to about one ulp. Zero below -87.7, Inf above 88.4.
  static FASTREG_INLINE V exp(V x) {
    x = clamp(x, splat<V>(-88), splat<V>(89));
    const V biased = madd(x, splat<V>(1.44269504f), splat<V>(kRounder));
    const V n = biased - kRounder;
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
