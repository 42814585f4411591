// Philox on vectors of consecutive counters.
#pragma once

#include "common/philox.h"
#include "cpu/shuffle.h"

#if defined(__x86_64__)
template <>
FASTREG_INLINE fastreg::cpu::Vec<uint64_t> fastreg::multiply_wide(cpu::Vec<uint64_t> a,
                                                                  uint32_t b) {
  using U = cpu::Vec<uint64_t>;
#if defined(CPU_CAPABILITY_AVX512)
  return U(_mm512_mul_epu32(__m512i(a), _mm512_set1_epi64(b)));
#elif defined(CPU_CAPABILITY_AVX2)
  return U(_mm256_mul_epu32(__m256i(a), _mm256_set1_epi64x(b)));
#else
  return U(_mm_mul_epu32(__m128i(a), _mm_set1_epi64x(b)));
#endif
}
#elif defined(__aarch64__)
template <>
FASTREG_INLINE fastreg::cpu::Vec<uint64_t> fastreg::multiply_wide(cpu::Vec<uint64_t> a,
                                                                  uint32_t b) {
  return vmull_n_u32(vmovn_u64(a), b);
}
#endif

namespace fastreg::cpu {

// The outputs of the counters from `first` on, for N vectors with one counter in each 32-bit lane.
template <int N>
FASTREG_INLINE std::array<Words<Vec<uint32_t>>, N> random_words(Key key, uint64_t first) {
  using Counters = Vec<uint64_t>;
  using Narrow = Vec<uint32_t>;
  // Two vectors take the counters in pairs by turns, so that joining them stays within 16 bytes.
  const Counters lanes = lane_numbers<Counters>(), pairs = lanes + (lanes & ~uint64_t{1});
  const auto join = [](Counters a, Counters b) FASTREG_LAMBDA {
    constexpr auto kSource = [](int l) {
      return l / 4 * 4 + l % 2 * 2 + l / 2 % 2 * kLanes<float>;
    };
    return Narrow(shuffle<kSource>(Vec<float>(a), Vec<float>(b)));
  };
  Words<Counters> c[2 * N];
  FASTREG_UNROLL
  for (int b = 0; b < 2 * N; ++b) {
    c[b] = mask_counter(key, pairs + (first + b / 2 * kLanes<uint32_t> + b % 2 * 2));
  }
  philox(c, key.seed);
  std::array<Words<Narrow>, N> random;
  FASTREG_UNROLL
  for (int b = 0; b < N; ++b) {
    FASTREG_UNROLL
    for (int k = 0; k < 4; ++k) random[b].w[k] = join(c[2 * b].w[k], c[2 * b + 1].w[k]);
  }
  return random;
}

}  // namespace fastreg::cpu
