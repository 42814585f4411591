// Moving values between the lanes of vectors.
#pragma once

#include <array>

#include "cpu/simd.h"

namespace fastreg::cpu {

// Lane l is lane Source(l) of a and b laid end to end.
template <auto Source, class V>
FASTREG_INLINE V shuffle(V a, V b) {
  return [=]<int... L>(std::integer_sequence<int, L...>) FASTREG_LAMBDA {
    return __builtin_shufflevector(a, b, Source(L)...);
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(Lane<V>)>{});
}

// The same from three vectors.
template <auto Source, class V>
FASTREG_INLINE V shuffle(V a, V b, V c) {
  constexpr int W = kLanes<Lane<V>>;
  const V early = shuffle<[](int l) { return Source(l) < 2 * W ? Source(l) : 0; }>(a, b);
  return shuffle<[](int l) { return Source(l) < 2 * W ? l : Source(l) - W; }>(early, c);
}

// Lanes kFirst, kFirst + kStep, and so on.
template <int kFirst, int kStep, class... V>
FASTREG_INLINE auto pick(V... vectors) {
  return shuffle<[](int l) { return kFirst + kStep * l; }>(vectors...);
}

// From r g b r g b ... to a vector of each.
template <class V>
FASTREG_INLINE std::array<V, 3> deinterleave(V a, V b, V c) {
  return {pick<0, 3>(a, b, c), pick<1, 3>(a, b, c), pick<2, 3>(a, b, c)};
}

// Vector kPart of the three that hold r g b r g b ...
template <int kPart, class V>
FASTREG_INLINE V interleave(V r, V g, V b) {
  constexpr int W = kLanes<Lane<V>>;
  return shuffle<[](int l) { return (kPart * W + l) % 3 * W + (kPart * W + l) / 3; }>(r, g, b);
}

FASTREG_INLINE void transpose(Vec<float, 4> (&m)[4]) {
  const auto a = __builtin_shufflevector(m[0], m[1], 0, 4, 1, 5);
  const auto b = __builtin_shufflevector(m[2], m[3], 0, 4, 1, 5);
  const auto c = __builtin_shufflevector(m[0], m[1], 2, 6, 3, 7);
  const auto d = __builtin_shufflevector(m[2], m[3], 2, 6, 3, 7);
  m[0] = __builtin_shufflevector(a, b, 0, 1, 4, 5);
  m[1] = __builtin_shufflevector(a, b, 2, 3, 6, 7);
  m[2] = __builtin_shufflevector(c, d, 0, 1, 4, 5);
  m[3] = __builtin_shufflevector(c, d, 2, 3, 6, 7);
}

}  // namespace fastreg::cpu
