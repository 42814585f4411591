// A thread's unit of work: up to eight consecutive elements, which is one byte of mask, one Philox
// counter, and one or more 16-byte accesses. Widen on load, round once on store.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/math.cuh"

#define FASTREG_EACH_LANE(l) _Pragma("unroll") for (int l = 0; l < kPack; ++l)

namespace fastreg::cuda {

inline constexpr int kPack = 8;

using Types = StorageTypes<__nv_bfloat16, __half>;

// Where a pack is. Kernels are written once for both kinds of span, and the host picks the kind.
//
// This one may be partial or misaligned, which each access has to test.
struct Span {
  static constexpr bool kWhole = false;
  int64_t i;
  int n;  // elements

  // The pack that starts at `first`, cut to [begin, end).
  static FASTREG_DEVICE Span within(int64_t first, int64_t begin, int64_t end) {
    const int64_t i = first > begin ? first : begin;
    const int64_t stop = first + kPack < end ? first + kPack : end;
    return {i, stop > i ? static_cast<int>(stop - i) : 0};
  }
};

// This one has all its elements, starts on a byte of the mask, and is aligned in every array.
struct WholeSpan {
  static constexpr bool kWhole = true;
  static constexpr int n = kPack;
  int64_t i;

  static FASTREG_DEVICE WholeSpan within(int64_t first, int64_t, int64_t) { return {first}; }
};

// Doubles are for checking and not for speed, so they get no kernels of their own for whole packs.
template <class T>
using FastSpan = std::conditional_t<sizeof(T) == 8, Span, WholeSpan>;

// An absent array counts as aligned.
template <class... T>
FASTREG_INLINE bool aligned(const T*... addresses) {
  return (reinterpret_cast<uintptr_t>(addresses) | ...) % sizeof(uint4) == 0;
}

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

  static FASTREG_DEVICE Stored narrow(const Lanes<Arithmetic<T>>& wide) {
    T elements[kPack];
    FASTREG_EACH_LANE(l) elements[l] = static_cast<T>(wide[l]);
    Stored stored;
    memcpy(stored.quads, elements, sizeof elements);
    return stored;
  }

  FASTREG_DEVICE Lanes<Arithmetic<T>> widen() const {
    Lanes<Arithmetic<T>> wide;
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      // A bfloat16 is a float's high half. The library's cast moves that down and up again.
      uint32_t pairs[kPack / 2];
      memcpy(pairs, quads, sizeof quads);
      FASTREG_EACH_LANE(l) {
        const uint32_t bits = l % 2 ? pairs[l / 2] & 0xffff0000 : pairs[l / 2] << 16;
        memcpy(&wide[l], &bits, sizeof bits);
      }
    } else {
      T elements[kPack];
      memcpy(elements, quads, sizeof quads);
      FASTREG_EACH_LANE(l) wide[l] = static_cast<Arithmetic<T>>(elements[l]);
    }
    return wide;
  }
};

template <class S>
FASTREG_DEVICE bool is_whole(const void* address, S s) {
  return S::kWhole || (s.n == kPack && aligned(address));
}

// Lanes past the span are zero.
template <class T, class S>
FASTREG_DEVICE Stored<T> fetch(const void* array, S s) {
  Stored<T> stored;
  const T* const from = static_cast<const T*>(array) + s.i;
  if (is_whole(from, s)) {
    FASTREG_UNROLL
    for (int q = 0; q < stored.kQuads; ++q) {
      stored.quads[q] = reinterpret_cast<const uint4*>(from)[q];
    }
  } else {
    T elements[kPack];
    FASTREG_EACH_LANE(l) elements[l] = l < s.n ? from[l] : T{};
    memcpy(stored.quads, elements, sizeof elements);
  }
  return stored;
}

// Unset if there is no such array.
template <class T, class S>
FASTREG_DEVICE Stored<T> fetch_if(bool present, const void* array, S s) {
  Stored<T> stored;
  if (present) stored = fetch<T>(array, s);
  return stored;
}

template <class T, class S>
FASTREG_DEVICE void store(void* array, S s, const Lanes<Arithmetic<T>>& wide) {
  T* const to = static_cast<T*>(array) + s.i;
  if (is_whole(to, s)) {
    const Stored<T> stored = Stored<T>::narrow(wide);
    // An ordinary store, but one that the compiler cannot split into narrower ones.
    FASTREG_UNROLL
    for (int q = 0; q < stored.kQuads; ++q) {
      __stwb(reinterpret_cast<uint4*>(to) + q, stored.quads[q]);
    }
  } else {
    FASTREG_EACH_LANE(l) if (l < s.n) to[l] = static_cast<T>(wide[l]);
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
