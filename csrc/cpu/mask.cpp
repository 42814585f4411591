#include "cpu/mask.h"

#include "cpu/philox.h"

namespace fastreg::cpu {
namespace {

static_assert(kDrawBytes == kBatch * kLanes<uint32_t>);

// GCC's own conversion goes lane by lane below AVX-512.
FASTREG_INLINE auto low_bytes(Vec<uint32_t> v) {
#if defined(CPU_CAPABILITY_AVX2)
  const __m256i apart = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400));
  return _mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(apart), _mm256_extracti128_si256(apart, 1)));
#else
  return __builtin_convertvector(v, Vec<uint8_t, kLanes<uint32_t>>);
#endif
}

FASTREG_INLINE void draw_batch(Key key, Threshold threshold, uint64_t byte, uint8_t* to) {
  Words<Vec<uint32_t>> random[kBatch];
  draw_words(key, byte, random);
  FASTREG_UNROLL
  for (int b = 0; b < kBatch; ++b) {
    const auto bytes = low_bytes(keep_bits(random[b], threshold));
    std::memcpy(to + b * sizeof bytes, &bytes, sizeof bytes);
  }
}

}  // namespace

template <class A>
int64_t path_factors(const DropPath& path, int64_t i, A* factors) {
  const auto [count, length] = path.samples;
  const int64_t before = i / length;
  int64_t sample = before < count ? before : before % count;
  int64_t end = (before + 1) * length;
  auto lanes = splat<Lanes<A>>(path.factor(sample));
  for (; end < i + kWidth<A>; end += length) {
    sample = sample + 1 < count ? sample + 1 : 0;
    lanes = first_lanes(end - i, lanes, splat<Lanes<A>>(path.factor(sample)));
  }
  store(factors, lanes);
  return end;
}

template int64_t path_factors(const DropPath&, int64_t, float*);
template int64_t path_factors(const DropPath&, int64_t, double*);

void draw_bytes(Key key, double p, int64_t first, int64_t count, uint8_t* to) {
  const Threshold threshold(p);
  uint8_t tail[kDrawBytes];
  for (int64_t done = 0; done < count; done += kDrawBytes) {
    const bool whole = done + kDrawBytes <= count;
    draw_batch(key, threshold, first + done, whole ? to + done : tail);
    if (!whole) std::memcpy(to + done, tail, count - done);
  }
}

void draw_mask(const Mask& mask, int64_t begin, int64_t end) {
  const int64_t first = begin / 8;
  const int64_t last = ceil_div(end, 8);
  draw_bytes(*mask.key, mask.p, first, last - first, mask.bits + first);
  if (end % 8) mask.bits[last - 1] &= (1 << end % 8) - 1;
}

}  // namespace fastreg::cpu
