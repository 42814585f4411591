// A thread's unit of work: up to eight consecutive elements, which is one byte of mask, one Philox
// counter, and one or more 16-byte accesses. Widen on load, round once on store.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/launch.cuh"

#define FASTREG_EACH_LANE(l) _Pragma("unroll") for (int l = 0; l < kPack; ++l)

namespace fastreg::cuda {

inline constexpr int kPack = 8;

using Types = StorageTypes<__nv_bfloat16, __half>;

// Where a pack is. It has no elements if n <= 0.
struct Span {
  int64_t i;
  int n;

  // The pack that starts at `first`, cut to [begin, end).
  static FASTREG_DEVICE Span within(int64_t first, int64_t begin, int64_t end) {
    const int64_t i = first > begin ? first : begin;
    const int64_t stop = first + kPack < end ? first + kPack : end;
    return {i, stop > i ? static_cast<int>(stop - i) : 0};
  }
};

template <class A>
struct Lanes {
  A values[kPack];
  FASTREG_DEVICE A& operator[](int l) { return values[l]; }
  FASTREG_DEVICE A operator[](int l) const { return values[l]; }
  FASTREG_DEVICE void operator+=(const Lanes& other) { FASTREG_EACH_LANE(l) values[l] += other[l]; }
};

// A pack as it is in memory. Kernels fetch several before they widen any, so that the loads
// overlap.
template <class T>
struct Stored {
  static constexpr int kQuads = sizeof(T) * kPack / sizeof(uint4);
  uint4 quads[kQuads];

  FASTREG_DEVICE Lanes<Arithmetic<T>> widen() const {
    T elements[kPack];
    memcpy(elements, quads, sizeof quads);
    Lanes<Arithmetic<T>> wide;
    FASTREG_EACH_LANE(l) wide[l] = static_cast<Arithmetic<T>>(elements[l]);
    return wide;
  }
};

FASTREG_DEVICE bool is_whole(const void* address, int n) {
  return n == kPack && reinterpret_cast<uintptr_t>(address) % sizeof(uint4) == 0;
}

// Lanes past the span are zero.
template <class T>
FASTREG_DEVICE Stored<T> fetch(const void* array, Span s) {
  Stored<T> stored{};
  if (s.n <= 0) return stored;
  const T* const from = static_cast<const T*>(array) + s.i;
  if (is_whole(from, s.n)) {
    FASTREG_UNROLL
    for (int q = 0; q < stored.kQuads; ++q)
      stored.quads[q] = reinterpret_cast<const uint4*>(from)[q];
  } else {
    T elements[kPack];
    FASTREG_EACH_LANE(l) elements[l] = l < s.n ? from[l] : T{};
    memcpy(stored.quads, elements, sizeof elements);
  }
  return stored;
}

template <class T>
FASTREG_DEVICE Lanes<Arithmetic<T>> load(const void* array, Span s) {
  return fetch<T>(array, s).widen();
}

template <class T>
FASTREG_DEVICE void store(void* array, Span s, const Lanes<Arithmetic<T>>& wide) {
  T* const to = static_cast<T*>(array) + s.i;
  T elements[kPack];
  FASTREG_EACH_LANE(l) elements[l] = static_cast<T>(wide[l]);
  if (is_whole(to, s.n)) {
    Stored<T> stored;
    memcpy(stored.quads, elements, sizeof elements);
    FASTREG_UNROLL
    for (int q = 0; q < stored.kQuads; ++q) reinterpret_cast<uint4*>(to)[q] = stored.quads[q];
  } else {
    FASTREG_EACH_LANE(l) if (l < s.n) to[l] = elements[l];
  }
}

// One value of an array of any dtype, or `absent` if there is no array.
template <class A>
FASTREG_DEVICE A read(Array array, int64_t index, A absent = 0) {
  if (!array) return absent;
  Types::with(array.dtype, [&](auto t) {
    absent =
        static_cast<Arithmetic<decltype(t)>>(static_cast<const decltype(t)*>(array.data)[index]);
  });
  return absent;
}

FASTREG_DEVICE void write(Array array, int64_t index, double value) {
  if (!array) return;
  Types::with(array.dtype, [&](auto t) {
    using T = decltype(t);
    static_cast<T*>(array.data)[index] = static_cast<T>(static_cast<Arithmetic<T>>(value));
  });
}

}  // namespace fastreg::cuda
