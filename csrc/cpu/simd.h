// SIMD vectors of the build's native width, and their arithmetic.
//
// These are the compiler's own vector types. They take the same operators as scalars, so the
// formulas in common/ serve both, and they compile to SSE2 or NEON in the baseline build.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <bit>
#include <cstring>
#include <utility>

#include "common/math.h"

#define FASTREG_LAMBDA __attribute__((always_inline))
#ifdef __clang__  // each compiler refuses the other's order
#define FASTREG_MUTABLE_LAMBDA FASTREG_LAMBDA mutable
#else
#define FASTREG_MUTABLE_LAMBDA mutable FASTREG_LAMBDA
#endif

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

// `a` in the first n lanes and `b` in the others. Here and below, lanes count from kFirst.
template <class V, int kFirst = 0>
FASTREG_INLINE V first_lanes(int n, V a, V b) {
  return lane_numbers<Flags<V>>() + kFirst < static_cast<Lane<Flags<V>>>(n) ? a : b;
}

// `v` in the lanes whose bit is set, and zero in the others.
template <class V, int kFirst = 0>
FASTREG_INLINE V where_bits(uint32_t bits, V v) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(Lane<V>) == 4) {
    return _mm512_maskz_mov_ps(bits, v);
  } else {
    return _mm512_maskz_mov_pd(bits, v);
  }
#else
  const Flags<V> own = 1 << kFirst << lane_numbers<Flags<V>>();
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

// It may pass over a NaN.
template <class V>
FASTREG_INLINE Lane<V> largest_lane(V v) {
  constexpr int kCount = sizeof(V) / sizeof(Lane<V>);
  if constexpr (kCount == 2) {
    return v[0] > v[1] ? v[0] : v[1];
  } else {
    const auto [low, high] = halves<Lane<V>, kCount>(v);
    return largest_lane(low > high ? low : high);
  }
}

}  // namespace fastreg::cpu
