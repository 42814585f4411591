// SIMD vectors of the build's native width, and their arithmetic.
//
// These are the compiler's own vector types. They take the same operators as scalars, so the
// formulas in common/ serve both, and they compile to SSE2 or NEON in the baseline build.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <bit>
#include <cstring>
#include <utility>

#include "common/math.h"

#define FASTREG_LAMBDA __attribute__((always_inline))

namespace fastreg::cpu {

#if defined(CPU_CAPABILITY_AVX512)
inline constexpr int kVectorBytes = 64;
#elif defined(CPU_CAPABILITY_AVX2)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class S>
inline constexpr int kLanes = kVectorBytes / sizeof(S);

template <class S, int N>
struct VectorOf {
  typedef S type __attribute__((vector_size(N * sizeof(S))));
};
template <class S, int N = kLanes<S>>
using Vec = typename VectorOf<S, N>::type;

template <class V>
using Lane = std::remove_cvref_t<decltype(V{}[0])>;

// What comparing two V gives: all ones where true.
template <class V>
using Flags = decltype(V{} < V{});

template <class To, class From>
FASTREG_INLINE To cast_bits(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V>
FASTREG_INLINE V lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>)
             FASTREG_LAMBDA { return V{I...}; }(std::make_integer_sequence<int, kLanes<Lane<V>>>{});
}

// `a` in the first n lanes and `b` in the others.
template <class V>
FASTREG_INLINE V first_lanes(int n, V a, V b) {
  return lane_numbers<Flags<V>>() < static_cast<Lane<Flags<V>>>(n) ? a : b;
}

// `v` in the lanes whose bit is set, and zero in the others.
template <class V>
FASTREG_INLINE V where_bits(uint32_t bits, V v) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(Lane<V>) == 4) {
    return _mm512_maskz_mov_ps(bits, v);
  } else {
    return _mm512_maskz_mov_pd(bits, v);
  }
#else
  const Flags<V> own = 1 << lane_numbers<Flags<V>>();
  return (own & static_cast<Lane<Flags<V>>>(bits)) == own ? v : V{};
#endif
}

// One bit for each lane in which a <= b.
template <class V>
FASTREG_INLINE uint32_t bits_at_most(V a, V b) {
  using F = Flags<V>;
  [[maybe_unused]] constexpr bool kNarrow = sizeof(Lane<V>) == 4;
  [[maybe_unused]] const F flags = a <= b;
#if defined(CPU_CAPABILITY_AVX512)
  return kNarrow ? _mm512_cmp_ps_mask(__m512(a), __m512(b), _CMP_LE_OQ)
                 : _mm512_cmp_pd_mask(__m512d(a), __m512d(b), _CMP_LE_OQ);
#elif defined(CPU_CAPABILITY_AVX2)
  return kNarrow ? _mm256_movemask_ps(__m256(flags)) : _mm256_movemask_pd(__m256d(flags));
#elif defined(__SSE2__)
  return kNarrow ? _mm_movemask_ps(__m128(flags)) : _mm_movemask_pd(__m128d(flags));
#else
  const F bits = flags & (1 << lane_numbers<F>());
  uint32_t all = 0;
  for (int i = 0; i < kLanes<Lane<F>>; ++i) all += bits[i];
  return all;
#endif
}

// The lower and the upper half of a vector.
template <class S, int N, class V>
FASTREG_INLINE std::pair<Vec<S, N / 2>, Vec<S, N / 2>> halves(V v) {
  return [v]<int... I>(std::integer_sequence<int, I...>) FASTREG_LAMBDA {
    return std::pair(__builtin_shufflevector(v, v, I...),
                     __builtin_shufflevector(v, v, (I + N / 2)...));
  }(std::make_integer_sequence<int, N / 2>{});
}

// A vector of doubles with the same total as `v`.
FASTREG_INLINE Vec<double> widen_sum(Vec<double> v) { return v; }
FASTREG_INLINE Vec<double> widen_sum(Vec<float> v) {
  const auto [low, high] = halves<float, kLanes<float>>(v);
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_cvtps_pd(low + high);
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_cvtps_pd(low + high);
#else
  return __builtin_convertvector(low + high, Vec<double>);
#endif
}

template <class V>
FASTREG_INLINE Lane<V> sum_lanes(V v) {
  constexpr int kCount = sizeof(V) / sizeof(Lane<V>);
  if constexpr (kCount == 2) {
    return v[0] + v[1];
  } else {
    const auto [low, high] = halves<Lane<V>, kCount>(v);
    return sum_lanes(low + high);
  }
}

template <class S>
struct VectorMath {
  using Scalar = S;
  using V = Vec<S>;

  static FASTREG_INLINE V fma(V a, V b, V c) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
    return at::vec::fmadd(Aten(a), Aten(b), Aten(c));
#else
    return a * b + c;
#endif
  }
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  // One instruction each, which GCC does not find when one side is a constant.
  static FASTREG_INLINE V larger(V a, V b) { return at::vec::clamp_min(Aten(b), Aten(a)); }
  static FASTREG_INLINE V smaller(V a, V b) { return at::vec::clamp_max(Aten(b), Aten(a)); }
#else
  static FASTREG_INLINE V larger(V a, V b) { return a > b ? a : b; }
  static FASTREG_INLINE V smaller(V a, V b) { return a < b ? a : b; }
#endif
  static FASTREG_INLINE V exp(V x) {
    return through_aten(x, [](Aten v) { return v.exp(); });
  }
  static FASTREG_INLINE V normal_cdf(V z) {
    return through_aten(z * S(kSqrtHalf), [](Aten v) { return v.erf(); }) * S(0.5) + S(0.5);
  }

  // f(x) on at::vec's type, which in the baseline build can be wider than V.
  using Aten = at::vec::Vectorized<S>;
  template <class F>
  static FASTREG_INLINE V through_aten(V x, F f) {
    f(Aten::loadu(&x, kLanes<S>)).store(&x, kLanes<S>);
    return x;
  }
};

}  // namespace fastreg::cpu

// at::vec calls out to Sleef for these, which spills every register of the loop around it and made
// BatchNorm + SiLU no faster than stock.
template <>
struct fastreg::Math<fastreg::cpu::Vec<float>> : fastreg::cpu::VectorMath<float> {
  // exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, to about one ulp. Zero below -87.7, Inf above 88.4.
  static FASTREG_INLINE V exp(V x) {
    x = clamp(x, splat<V>(-88), splat<V>(89));
    const V biased = fma(x, splat<V>(1.44269504f), splat<V>(kRounder)), n = biased - kRounder;
    const V r = fma(n, splat<V>(2.12194440e-4f), fma(n, splat<V>(-0.693359375f), x));
    return power(biased) * horner(r, 0.00138144649f, 0.00836878084f, 0.0416683927f, 0.166665196f,
                                  0.49999994f, 1.f, 1.f);
  }

  static FASTREG_INLINE V binade(V x) {
    return cpu::cast_bits<V>(cpu::cast_bits<cpu::Vec<uint32_t>>(x) & 0x7f800000);
  }

  // The tail is 2 to the power of a polynomial, fitted for the least absolute error: 2e-8.
  static FASTREG_INLINE V normal_cdf(V z) {
    const V size = cpu::cast_bits<V>(cpu::cast_bits<cpu::Vec<uint32_t>>(z) & 0x7fffffff);
    const V tail =
        exp2(horner(size, -2.33494211e-06f, 3.37377314e-05f, -0.000161293428f, -0.000191704516f,
                    0.00712686637f, -0.0525336154f, -0.459198296f, -1.151106f, -1.f));
    return z > 0 ? 1 - tail : tail;
  }

 private:
  static constexpr float kRounder = 0x1.8p23f + 127;  // leaves n + 127 in the low bits of a sum

  static FASTREG_INLINE V power(V biased) {
    return cpu::cast_bits<V>(cpu::cast_bits<cpu::Vec<uint32_t>>(biased) << 23);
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
    x = larger(splat<V>(-126.5f), x);
    const V biased = (x - 0.5f) + kRounder;
    return power(biased) * from_0_to_1(x - (biased - kRounder));
#endif
  }

  template <class... Rest>
  static FASTREG_INLINE V horner(V x, float highest, Rest... rest) {
    V sum = splat<V>(highest);
    ((sum = fma(sum, x, splat<V>(rest))), ...);
    return sum;
  }
};

template <>
struct fastreg::Math<fastreg::cpu::Vec<double>> : fastreg::cpu::VectorMath<double> {};
