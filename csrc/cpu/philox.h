// Philox on vectors of consecutive counters.
#pragma once

#include "common/philox.h"
#include "cpu/shuffle.h"

template <>
FASTREG_INLINE fastreg::Product<fastreg::cpu::Vec<uint32_t>> fastreg::multiply_wide(
    cpu::Vec<uint32_t> a, uint32_t b) {
  using U = cpu::Vec<uint32_t>;
  using Long = cpu::Vec<uint64_t>;
  const auto even_lanes = [b](Long v) FASTREG_LAMBDA {
#if defined(CPU_CAPABILITY_AVX512)
    return Long(_mm512_mul_epu32(__m512i(v), _mm512_set1_epi32(b)));
#elif defined(CPU_CAPABILITY_AVX2)
    return Long(_mm256_mul_epu32(__m256i(v), _mm256_set1_epi32(b)));
#elif defined(__x86_64__)
    return Long(_mm_mul_epu32(__m128i(v), _mm_set1_epi32(b)));
#elif defined(__aarch64__)
    return Long(vmull_n_u32(vmovn_u64(v), b));
#else
    return (v & 0xffffffff) * b;
#endif
  };
  const Long even = even_lanes(Long(a));
  const Long odd = even_lanes(Long(a) >> 32);
#if defined(CPU_CAPABILITY_AVX2)  // which would take two instructions for each shuffle below
  return {U(_mm256_blend_epi32(__m256i(even >> 32), __m256i(odd), 0xaa)), a * b};
#else
  constexpr auto kHigh = [](int l) { return l % 2 ? l + cpu::kLanes<uint32_t> : l + 1; };
  constexpr auto kLow = [](int l) { return l % 2 ? l + cpu::kLanes<uint32_t> - 1 : l; };
  return {cpu::shuffle<kHigh>(U(even), U(odd)), cpu::shuffle<kLow>(U(even), U(odd))};
#endif
}

namespace fastreg::cpu {

inline constexpr int kBatch = 4;  // vectors of counters in flight

// Fills the vectors with the outputs of the counters from `first` on, one in each lane.
FASTREG_INLINE void draw_words(Key key, uint64_t first, Words<Vec<uint32_t>> (&words)[kBatch]) {
  using U = Vec<uint32_t>;
  const uint32_t low = first;
  const uint32_t high = first >> 32;
  FASTREG_UNROLL
  for (int b = 0; b < kBatch; ++b) {
    const U own = lane_numbers<U>() + b * kLanes<uint32_t> + low;
    words[b] = mask_counter(key, own, high - U(own < low));  // true is -1
  }
  philox(words, key.seed);
}

}  // namespace fastreg::cpu
