// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011), and the
// rule that turns its output into mask bits.
#pragma once

#include "common/math.h"

namespace fastreg {

// Byte `b` of a mask comes from the counter (stream, b) under the Philox key `seed`.
struct Key {
  uint64_t seed;
  uint64_t stream;
};

template <class U>
struct Words {
  U w[4];
};

template <class U>
struct Product {
  U high, low;
};

// `U` is a 32-bit word or a vector of them, for which a back end specialises this.
template <class U>
FASTREG_INLINE Product<U> multiply_wide(U a, uint32_t b) {
  const uint64_t product = uint64_t{a} * b;
  return {static_cast<U>(product >> 32), static_cast<U>(product)};
}

inline constexpr int kPhiloxRounds = 10;

struct RoundKey {
  uint32_t low, high;
};

FASTREG_INLINE RoundKey round_key(uint64_t seed, uint32_t round) {
  return {.low = static_cast<uint32_t>(seed) + round * 0x9e3779b9u,
          .high = static_cast<uint32_t>(seed >> 32) + round * 0xbb67ae85u};
}

template <class U>
FASTREG_INLINE Words<U> philox_round(Words<U> c, RoundKey key) {
  const Product<U> p0 = multiply_wide(c.w[0], 0xd2511f53u);
  const Product<U> p1 = multiply_wide(c.w[2], 0xcd9e8d57u);
  return {{p1.high ^ c.w[1] ^ key.low, p1.low, p0.high ^ c.w[3] ^ key.high, p0.low}};
}

// Encrypts N counters in place. Their rounds are interleaved to hide the multiplier's latency.
template <class U, int N>
FASTREG_INLINE void philox(Words<U> (&counters)[N], uint64_t seed) {
  FASTREG_UNROLL
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const RoundKey key = round_key(seed, round);
    FASTREG_UNROLL
    for (int i = 0; i < N; ++i) counters[i] = philox_round(counters[i], key);
  }
}

// From the two halves of a byte's position.
template <class U>
FASTREG_INLINE Words<U> mask_counter(Key key, U low, U high) {
  return {{U{} + static_cast<uint32_t>(key.stream), U{} + static_cast<uint32_t>(key.stream >> 32),
           low, high}};
}

// p * 2^32 as two 16-bit digits; `high` is 65536 at p = 1.
struct Threshold {
  uint32_t high, low;

  FASTREG_INLINE explicit Threshold(double p) {
    const uint64_t scaled = static_cast<uint64_t>(p * 4294967296.0 + 0.5);
    high = static_cast<uint32_t>(scaled >> 16);
    low = static_cast<uint32_t>(scaled & 0xffff);
  }
};

// Eight keep bits from one Philox output, in 32-bit lanes. Element k is kept if the k-th 16-bit
// half is at least the threshold. Sixteen bits alone cannot express p = 1e-5, so the threshold is
// raised by one with probability low / 2^16. The XOR of all four words decides that: it is
// independent of any two halves. The probability of a drop is then right to 2^-32.
template <class U>
FASTREG_INLINE U keep_bits(Words<U> random, Threshold threshold) {
  const U dither = (random.w[0] ^ random.w[1] ^ random.w[2] ^ random.w[3]) & 0xffff;
  // For a and b within 2^24 of each other, each of the top eight bits of a - b says a < b.
  const U last_dropped = ((dither - threshold.low) >> 31) + (threshold.high - 1);
  U bits{};
  FASTREG_UNROLL
  for (int i = 0; i < 4; ++i) {
    bits |= (last_dropped - (random.w[i] & 0xffff)) & 1u << (24 + 2 * i);
    bits |= (last_dropped - (random.w[i] >> 16)) & 1u << (25 + 2 * i);
  }
  return bits >> 24;
}

// What a kept element is multiplied by. At p = 1 nothing is kept.
FASTREG_INLINE double keep_scale(double p) { return p < 1 ? 1 / (1 - p) : 0; }

}  // namespace fastreg
