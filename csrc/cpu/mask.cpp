#include "cpu/mask.h"

#include "cpu/philox.h"

namespace fastreg::cpu {
namespace {

// Vectors of counters in flight: as many as the registers hold.
constexpr int kBatch = kVectorBytes == 64 ? 2 : 1;
constexpr int kBatchBytes = kBatch * kLanes<uint32_t>;

FASTREG_INLINE void draw_batch(Key key, Threshold threshold, uint64_t byte, uint8_t* to) {
  const auto random = random_words<kBatch>(key, byte);
  FASTREG_UNROLL
  for (int b = 0; b < kBatch; ++b) {
    const auto bytes =
        __builtin_convertvector(keep_bits(random[b], threshold), Vec<uint8_t, kLanes<uint32_t>>);
    std::memcpy(to + b * sizeof bytes, &bytes, sizeof bytes);
  }
}

}  // namespace

std::unique_ptr<float[]> spread_draws(DropPath& path) {
  constexpr int W = kLanes<float>;
  const auto [size, stride] = path.samples;
  if (!path.uniform || stride >= W) return nullptr;
  const int64_t period = size * stride;
  std::unique_ptr<float[]> draws(new float[period + 2 * W]);
  // 0 and 1 stand for the outcomes, which float compares as double does.
  for (int64_t i = 0, n = 0; i < period + W; i += stride, n = n + 1 < size ? n + 1 : 0) {
    store(&draws[i], splat<Vec<float>>(path.uniform[n] >= path.p));
  }
  path = {draws.get(), {period, 1}, 0.5, path.scale};
  return draws;
}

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
