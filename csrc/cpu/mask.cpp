#include "cpu/mask.h"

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
namespace {

using Counters = Vec<uint64_t>;
using Narrow = Vec<uint32_t>;

// Vectors of counters in flight: as many as the registers hold.
constexpr int kBatch = kVectorBytes == 64 ? 4 : 2;
constexpr int kBatchBytes = kBatch * kLanes<uint64_t>;

FASTREG_INLINE Narrow low_words(Counters a, Counters b) {
  return [=]<int... I>(std::integer_sequence<int, I...>) FASTREG_LAMBDA {
    return __builtin_shufflevector(Narrow(a), Narrow(b), (2 * I)...);
  }(std::make_integer_sequence<int, kLanes<uint32_t>>{});
}

FASTREG_INLINE void draw_batch(Key key, Threshold threshold, uint64_t byte, uint8_t* to) {
  Words<Counters> c[kBatch];
  FASTREG_UNROLL
  for (int b = 0; b < kBatch; ++b) {
    c[b] = mask_counter(key, lane_numbers<Counters>() + (byte + b * kLanes<uint64_t>));
  }
  philox(c, key.seed);
  FASTREG_UNROLL
  for (int b = 0; b < kBatch; b += 2) {
    Words<Narrow> random;
    FASTREG_UNROLL
    for (int k = 0; k < 4; ++k) random.w[k] = low_words(c[b].w[k], c[b + 1].w[k]);
    const auto bytes =
        __builtin_convertvector(keep_bits(random, threshold), Vec<uint8_t, kLanes<uint32_t>>);
    std::memcpy(to + b * kLanes<uint64_t>, &bytes, sizeof bytes);
  }
}

}  // namespace

void draw_mask(const Mask& mask, int64_t begin, int64_t end) {
  const Key key = mask.current_key();
  const Threshold threshold(mask.p);
  uint8_t* const bits = mask.bits;
  const int64_t last = ceil_div(end, 8);
  uint8_t tail[kBatchBytes];
  for (int64_t byte = begin / 8; byte < last; byte += kBatchBytes) {
    const bool whole = byte + kBatchBytes <= last;
    draw_batch(key, threshold, byte, whole ? bits + byte : tail);
    if (!whole) std::memcpy(bits + byte, tail, last - byte);
  }
  if (end % 8) bits[last - 1] &= (1 << end % 8) - 1;
}

}  // namespace fastreg::cpu
