// Lanes<S>: what the loops of dropout, BatchNorm and SGD take in one step.
//
// With AVX2 that is a pair of vectors. A formula's two chains of instructions then overlap, a
// loop's tests and prefetches come once a cache line, and bfloat16 is rounded 16 values at a time.
#pragma once

#include "cpu/simd.h"

namespace fastreg::cpu {

using fastreg::where;

template <class V>
struct Pair {
  V low, high;

  FASTREG_INLINE Pair() : low{}, high{} {}
  // Copied as one block, a pair would go through the stack.
  FASTREG_INLINE Pair(const Pair& other) : low(other.low), high(other.high) {}
  FASTREG_INLINE Pair& operator=(const Pair& other) {
    low = other.low;
    high = other.high;
    return *this;
  }
  FASTREG_INLINE Pair(V low, V high) : low(low), high(high) {}
  FASTREG_INLINE Pair(Lane<V> x) : low(x - V{}), high(low) {}  // as splat

#define FASTREG_PAIRWISE(op)                               \
  friend FASTREG_INLINE auto operator op(Pair a, Pair b) { \
    return join(a.low op b.low, a.high op b.high);         \
  }
  FASTREG_PAIRWISE(+);
  FASTREG_PAIRWISE(-);
  FASTREG_PAIRWISE(*);
  FASTREG_PAIRWISE(/);
  FASTREG_PAIRWISE(<);
  FASTREG_PAIRWISE(<=);
  FASTREG_PAIRWISE(>);
  FASTREG_PAIRWISE(>=);
  FASTREG_PAIRWISE(==);
#undef FASTREG_PAIRWISE
  friend FASTREG_INLINE Pair operator-(Pair a) { return {-a.low, -a.high}; }
  friend FASTREG_INLINE Pair& operator+=(Pair& a, Pair b) { return a = a + b; }

 private:
  template <class W>
  static FASTREG_INLINE Pair<W> join(W low, W high) {
    return {low, high};
  }
};

#if defined(CPU_CAPABILITY_AVX2)
template <class S>
using Lanes = Pair<Vec<S>>;
#else
template <class S>
using Lanes = Vec<S>;
#endif

template <class S>
inline constexpr int kWidth = sizeof(Lanes<S>) / sizeof(S);

// From f(lane), the vector that starts at that lane.
template <class S, class F>
FASTREG_INLINE Lanes<S> from_vectors(F f) {
  if constexpr (kWidth<S> == kLanes<S>) {
    return f(0);
  } else {
    return {f(0), f(kLanes<S>)};
  }
}

// f on each vector of its arguments.
template <class F, class... V>
FASTREG_INLINE auto vectorwise(F f, V... v) {
  return f(v...);
}
template <class F, class... V>
FASTREG_INLINE auto vectorwise(F f, Pair<V>... v) {
  return Pair<decltype(f(v.low...))>{f(v.low...), f(v.high...)};
}

// What simd.h has for a vector, for a pair.

template <class F, class V>
FASTREG_INLINE Pair<V> where(Pair<F> flags, Pair<V> a, Pair<V> b) {
  return {flags.low ? a.low : b.low, flags.high ? a.high : b.high};
}

template <class V>
FASTREG_INLINE Pair<V> first_lanes(int n, Pair<V> a, Pair<V> b) {
  return {first_lanes(n, a.low, b.low), first_lanes<V, kLanes<Lane<V>>>(n, a.high, b.high)};
}

template <class V>
FASTREG_INLINE Pair<V> where_bits(uint32_t bits, Pair<V> v) {
  return {where_bits(bits, v.low), where_bits<V, kLanes<Lane<V>>>(bits, v.high)};
}

template <class V>
FASTREG_INLINE uint32_t bits_at_most(Pair<V> a, Pair<V> b) {
  return bits_at_most(a.low, b.low) | bits_at_most(a.high, b.high) << kLanes<Lane<V>>;
}

template <class V>
FASTREG_INLINE Lane<V> sum_lanes(Pair<V> v) {
  return sum_lanes(v.low + v.high);
}

template <class V>
FASTREG_INLINE Lane<V> largest_lane(Pair<V> v) {
  return largest_lane(v.low > v.high ? v.low : v.high);
}

template <class V>
FASTREG_INLINE Vec<double> widen_sum(Pair<V> v) {
  return widen_sum(v.low + v.high);
}

}  // namespace fastreg::cpu
