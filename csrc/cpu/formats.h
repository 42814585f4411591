// Between each dtype's bits and the lanes that arithmetic is done in.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include "cpu/functions.h"

namespace fastreg::cpu {

using c10::BFloat16;
using c10::Half;

namespace detail {

using Words = Vec<uint32_t>;
using Shorts = Vec<uint16_t, kLanes<float>>;

// Between shorts and the upper halves of words. In AVX2 a shuffle is quick only within 16 bytes.
FASTREG_INLINE Words as_upper_halves(Shorts v) {
#if defined(CPU_CAPABILITY_AVX512)
  return Words(_mm512_cvtepu16_epi32(__m256i(v))) << 16;
#elif defined(CPU_CAPABILITY_AVX2)
  const Words bytes = lane_numbers<Words>() * 0x02020000 + 0x01008080;  // 0x80 gives zero
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(v)), __m256i(bytes)));
#else
  return __builtin_convertvector(v, Words) << 16;
#endif
}

FASTREG_INLINE Shorts upper_halves(Words v) {
#if defined(CPU_CAPABILITY_AVX2)
  constexpr int64_t kBytes = 0x0f0e0b0a07060302;
  const __m256i apart = _mm256_shuffle_epi8(__m256i(v), __m256i{kBytes, -1, -1, kBytes});
  return Shorts(_mm256_castsi256_si128(apart) | _mm256_extracti128_si256(apart, 1));
#else
  const auto shorts = cast_bits<Vec<uint16_t>>(v);
  return [shorts]<int... I>(std::integer_sequence<int, I...>) FASTREG_LAMBDA {
    return __builtin_shufflevector(shorts, shorts, (2 * I + 1)...);
  }(std::make_integer_sequence<int, kLanes<float>>{});
#endif
}

// How V is stored as T.
template <class T, class V = Vec<Arithmetic<T>>>
struct Format {
  using Stored = Vec<T>;
  static FASTREG_INLINE Stored widen(Stored v) { return v; }
  static FASTREG_INLINE Stored round(Stored v) { return v; }
};

template <>
struct Format<BFloat16> {
  using Stored = Shorts;
  static FASTREG_INLINE Vec<float> widen(Shorts v) { return Vec<float>(as_upper_halves(v)); }
  static FASTREG_INLINE Shorts round(Vec<float> v) { return upper_halves(round_upper(v)); }

  // To nearest even. A NaN is cut instead: arithmetic has set a bit in its upper half.
  static FASTREG_INLINE Words round_upper(Vec<float> v) {
    const Words bits = cast_bits<Words>(v);
#if defined(CPU_CAPABILITY_AVX512)
    // vcvtneps2bf16 flushes subnormals, and a test for them costs more than it saves.
    const __mmask16 number = _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q);
    const __m512i raw = __m512i(bits);
    const __m512i half = _mm512_set1_epi32(0x8000);
    const __mmask16 odd = _mm512_mask_test_epi32_mask(number, raw, _mm512_set1_epi32(0x10000));
    const __m512i even = _mm512_mask_add_epi32(raw, number, raw, _mm512_set1_epi32(0x7fff));
    return Words(_mm512_mask_add_epi32(even, odd, raw, half));
#else
    const Words number = Words(v == v);
    const Words odd = bits >> 16 & 1;
    return bits + ((odd + 0x7fff) & number);
#endif
  }
};

template <>
struct Format<Half> {
  using Stored = Shorts;
#if defined(CPU_CAPABILITY_AVX512)
  static FASTREG_INLINE Vec<float> widen(Shorts v) { return _mm512_cvtph_ps(__m256i(v)); }
  static FASTREG_INLINE Shorts round(Vec<float> v) { return Shorts(_mm512_cvtps_ph(v, 0)); }
#elif defined(CPU_CAPABILITY_AVX2)
  static FASTREG_INLINE Vec<float> widen(Shorts v) { return _mm256_cvtph_ps(__m128i(v)); }
  static FASTREG_INLINE Shorts round(Vec<float> v) { return Shorts(_mm256_cvtps_ph(v, 0)); }
#elif defined(__aarch64__)
  static FASTREG_INLINE Vec<float> widen(Shorts v) { return vcvt_f32_f16(float16x4_t(v)); }
  static FASTREG_INLINE Shorts round(Vec<float> v) { return Shorts(vcvt_f16_f32(v)); }
#else
  // The exponent biases differ by 112. A subnormal half counts in steps of 2^-24, as does the
  // mantissa of a float just above 0.5, so adding or subtracting 0.5 converts it.
  static FASTREG_INLINE Vec<float> widen(Shorts v) {
    const Words size = as_upper_halves(v) >> 16 & 0x7fff;
    const Words subnormal = cast_bits<Words>(cast_bits<Vec<float>>(size | 0x3f000000) - 0.5f);
    const Words normal = (size << 13) + (112 << 23);
    const Words bits = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
    return cast_bits<Vec<float>>(bits | (as_upper_halves(v) & 0x80000000));
  }
  static FASTREG_INLINE Shorts round(Vec<float> v) {
    const Words size = cast_bits<Words>(v) & 0x7fffffff;
    const Vec<float> magnitude = cast_bits<Vec<float>>(size);
    const Words subnormal = cast_bits<Words>(magnitude + 0.5f);
    const Words normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    const Words special = v == v ? Words{} + 0x7c00 : Words{} + 0x7e00;
    const Words bits = magnitude < 0x1p-14f ? subnormal : magnitude < 65520.f ? normal : special;
    return upper_halves(bits << 16 | (cast_bits<Words>(v) & 0x80000000));
  }
#endif
};

#if defined(CPU_CAPABILITY_AVX2)
// Rounds in 16-bit lanes. They are in the order of AVX2's unpacking: quarters 0, 2, 1 and 3.
FASTREG_INLINE __m256i round_in_quarters(Lanes<float> v) {
  constexpr int64_t kUpper = 0x0f0e0b0a07060302;
  constexpr int64_t kLower = 0x0d0c090805040100;
  const __m256i apart{kUpper, kLower, kUpper, kLower};
  const __m256i a = _mm256_shuffle_epi8(__m256i(v.low), apart);
  const __m256i b = _mm256_shuffle_epi8(__m256i(v.high), apart);
  const __m256i upper = _mm256_unpacklo_epi64(a, b);
  const __m256i lower = _mm256_unpackhi_epi64(a, b);
  // The carry of lower + 0x7fff + odd. An average keeps it, and adds one itself.
  const auto almost_half = __m256i((Vec<uint16_t>(upper) & 1) | 0x7ffe);
  const __m256i carry = _mm256_srli_epi16(_mm256_avg_epu16(lower, almost_half), 15);
  // A NaN with all bits set must not wrap, whichever its sign.
  return _mm256_max_epu16(_mm256_adds_epi16(upper, carry), upper);
}

template <class T, class V>
struct Format<T, Pair<V>> {
  using One = Format<T>;
  struct Stored {
    typename One::Stored low, high;
  };
  static FASTREG_INLINE Pair<V> widen(Stored v) { return {One::widen(v.low), One::widen(v.high)}; }
  static FASTREG_INLINE auto round(Pair<V> v) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return _mm256_permute4x64_epi64(round_in_quarters(v), 0b11'01'10'00);
    } else {
      return Stored{One::round(v.low), One::round(v.high)};
    }
  }
};
#endif

}  // namespace detail

// What `v` would be after a store to T and a load.
template <class T, class V>
FASTREG_INLINE V rounded(V v) {
  using Format = detail::Format<T, V>;
  if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(CPU_CAPABILITY_AVX2)
    const __m256i shorts = detail::round_in_quarters(v);
    return {Vec<float>(_mm256_unpacklo_epi16(__m256i{}, shorts)),
            Vec<float>(_mm256_unpackhi_epi16(__m256i{}, shorts))};
#else
    return V(Format::round_upper(v) & 0xffff0000);
#endif
  } else {
    return Format::widen(Format::round(v));
  }
}

}  // namespace fastreg::cpu
