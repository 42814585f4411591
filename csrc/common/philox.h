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

// The full product of the low 32 bits of `a` and `b`. Specialised for vectors.
template <class U>
FASTREG_INLINE U multiply_wide(U a, uint32_t b) {
  return (a & 0xffffffffu) * b;
}

// `U` has 64-bit lanes, so that a product needs no shuffle. Only the low 32 bits of a word count.
template <class U>
FASTREG_INLINE Words<U> philox_round(Words<U> c, U key0, U key1) {
  const U p0 = multiply_wide(c.w[0], 0xd2511f53u);
  const U p1 = multiply_wide(c.w[2], 0xcd9e8d57u);
  return {{(p1 >> 32) ^ c.w[1] ^ key0, p1, (p0 >> 32) ^ c.w[3] ^ key1, p0}};
}

// Encrypts N counters in place. Their rounds are interleaved to hide the multiplier's latency.
template <class U, int N>
FASTREG_INLINE void philox(Words<U> (&counters)[N], uint64_t seed) {
  FASTREG_UNROLL
  for (uint64_t round = 0; round < 10; ++round) {
    const U key0 = U{} + (seed + round * 0x9e3779b9u);
    const U key1 = U{} + ((seed >> 32) + round * 0xbb67ae85u);
    FASTREG_UNROLL
    for (int i = 0; i < N; ++i) counters[i] = philox_round(counters[i], key0, key1);
  }
}

template <class U>
FASTREG_INLINE Words<U> mask_counter(Key key, U byte) {
  return {{U{} + key.stream, U{} + (key.stream >> 32), byte, byte >> 32}};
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
