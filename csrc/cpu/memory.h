// Loads and stores for every dtype: widen on load, round once on store.
#pragma once

#include <algorithm>
#include <memory>

#include "common/backend.h"
#include "cpu/simd.h"

namespace fastreg::cpu {

using c10::BFloat16;
using c10::Half;

template <class T>
using Wide = Vec<Arithmetic<T>>;

using Types = StorageTypes<BFloat16, Half>;

namespace detail {

using Words = Vec<uint32_t>;
using Shorts = Vec<uint16_t, kLanes<float>>;

// Between shorts and the upper halves of words. In AVX2 a shuffle is quick only within 16 bytes.
FASTREG_INLINE Words as_upper_halves(Shorts v) {
#if defined(CPU_CAPABILITY_AVX512)
  return Words(_mm512_cvtepu16_epi32(__m256i(v))) << 16;
#elif defined(CPU_CAPABILITY_AVX2)
  const Words bytes = lane_numbers<Words>() * 0x02020000 + 0x01008080;  // 0x80 gives zero
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(v)), __m256i(bytes)));
#else
  return __builtin_convertvector(v, Words) << 16;
#endif
}

FASTREG_INLINE Shorts upper_halves(Words v) {
#if defined(CPU_CAPABILITY_AVX2)
  constexpr int64_t kBytes = 0x0f0e0b0a07060302;
  const __m256i apart = _mm256_shuffle_epi8(__m256i(v), __m256i{kBytes, -1, -1, kBytes});
  return Shorts(_mm256_castsi256_si128(apart) | _mm256_extracti128_si256(apart, 1));
#else
  const auto shorts = cast_bits<Vec<uint16_t>>(v);
  return [shorts]<int... I>(std::integer_sequence<int, I...>) FASTREG_LAMBDA {
    return __builtin_shufflevector(shorts, shorts, (2 * I + 1)...);
  }(std::make_integer_sequence<int, kLanes<float>>{});
#endif
}

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
template <class V>
FASTREG_INLINE void stream(void* to, V v) {
  if constexpr (sizeof v == 16) _mm_stream_si128(static_cast<__m128i*>(to), __m128i(v));
  if constexpr (sizeof v == 32) _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(v));
  if constexpr (sizeof v == 64) _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(v));
}
#endif

// How a vector of T is stored.
template <class T>
struct Format {
  using Stored = Vec<T>;
  static FASTREG_INLINE Stored widen(Stored v) { return v; }
  static FASTREG_INLINE Stored round(Stored v) { return v; }
};

template <>
struct Format<BFloat16> {
  using Stored = Shorts;
  static FASTREG_INLINE Vec<float> widen(Shorts v) { return Vec<float>(as_upper_halves(v)); }
  static FASTREG_INLINE Shorts round(Vec<float> v) { return upper_halves(round_upper(v)); }

  // To nearest even. A NaN is cut instead: arithmetic has set a bit in its upper half.
  static FASTREG_INLINE Words round_upper(Vec<float> v) {
    const Words bits = cast_bits<Words>(v);
#if defined(CPU_CAPABILITY_AVX512)
    // vcvtneps2bf16 flushes subnormals, and a test for them costs more than it saves.
    const __mmask16 number = _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q);
    const __m512i raw = __m512i(bits), half = _mm512_set1_epi32(0x8000);
    const __mmask16 odd = _mm512_mask_test_epi32_mask(number, raw, _mm512_set1_epi32(0x10000));
    const __m512i even = _mm512_mask_add_epi32(raw, number, raw, _mm512_set1_epi32(0x7fff));
    return Words(_mm512_mask_add_epi32(even, odd, raw, half));
#else
    const Words number = Words(v == v), odd = bits >> 16 & 1;
    return bits + ((odd + 0x7fff) & number);
#endif
  }
};

template <>
struct Format<Half> {
  using Stored = Shorts;
#if defined(CPU_CAPABILITY_AVX512)
  static FASTREG_INLINE Vec<float> widen(Shorts v) { return _mm512_cvtph_ps(__m256i(v)); }
  static FASTREG_INLINE Shorts round(Vec<float> v) { return Shorts(_mm512_cvtps_ph(v, 0)); }
#elif defined(CPU_CAPABILITY_AVX2)
  static FASTREG_INLINE Vec<float> widen(Shorts v) { return _mm256_cvtph_ps(__m128i(v)); }
  static FASTREG_INLINE Shorts round(Vec<float> v) { return Shorts(_mm256_cvtps_ph(v, 0)); }
#elif defined(__aarch64__)
  static FASTREG_INLINE Vec<float> widen(Shorts v) { return vcvt_f32_f16(float16x4_t(v)); }
  static FASTREG_INLINE Shorts round(Vec<float> v) { return Shorts(vcvt_f16_f32(v)); }
#else
  // The exponent biases differ by 112. A subnormal half counts in steps of 2^-24, as does the
  // mantissa of a float just above 0.5, so adding or subtracting 0.5 converts it.
  static FASTREG_INLINE Vec<float> widen(Shorts v) {
    const Words size = as_upper_halves(v) >> 16 & 0x7fff;
    const Words subnormal = cast_bits<Words>(cast_bits<Vec<float>>(size | 0x3f000000) - 0.5f);
    const Words normal = (size << 13) + (112 << 23);
    const Words bits = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
    return cast_bits<Vec<float>>(bits | (as_upper_halves(v) & 0x80000000));
  }
  static FASTREG_INLINE Shorts round(Vec<float> v) {
    const Words size = cast_bits<Words>(v) & 0x7fffffff;
    const Vec<float> magnitude = cast_bits<Vec<float>>(size);
    const Words subnormal = cast_bits<Words>(magnitude + 0.5f);
    const Words normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    const Words special = v == v ? Words{} + 0x7c00 : Words{} + 0x7e00;
    const Words bits = magnitude < 0x1p-14f ? subnormal : magnitude < 65520.f ? normal : special;
    return upper_halves(bits << 16 | (cast_bits<Words>(v) & 0x80000000));
  }
#endif
};

}  // namespace detail

// The first n lanes from memory, and zeros in the others. Do not test n with __builtin_constant_p:
// GCC 12's inliner then takes a live branch for unreachable.
template <class T>
FASTREG_INLINE Wide<T> load(const T* from, int n = kLanes<Arithmetic<T>>) {
  typename detail::Format<T>::Stored v;
  if (n == kLanes<Arithmetic<T>>) [[likely]] {
    std::memcpy(&v, from, sizeof v);
  } else {
#if defined(CPU_CAPABILITY_AVX512)
    if constexpr (sizeof(T) == 2) v = decltype(v)(_mm256_maskz_loadu_epi16((1u << n) - 1, from));
    if constexpr (sizeof(T) == 4) v = _mm512_maskz_loadu_ps((1u << n) - 1, from);
    if constexpr (sizeof(T) == 8) v = _mm512_maskz_loadu_pd((1u << n) - 1, from);
#else
    decltype(v) part{};
    std::memcpy(&part, from, n * sizeof(T));
    v = part;
#endif
  }
  return detail::Format<T>::widen(v);
}

template <class T>
FASTREG_INLINE void store(T* to, Wide<T> wide, int n = kLanes<Arithmetic<T>>) {
  const auto v = detail::Format<T>::round(wide);
  if (n == kLanes<Arithmetic<T>>) [[likely]] {
    std::memcpy(static_cast<void*>(to), &v, sizeof v);
  } else {
#if defined(CPU_CAPABILITY_AVX512)
    if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(to, (1u << n) - 1, __m256i(v));
    if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, (1u << n) - 1, v);
    if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, (1u << n) - 1, v);
#else
    const auto part = v;
    std::memcpy(static_cast<void*>(to), &part, n * sizeof(T));
#endif
  }
}

inline constexpr int64_t kLeadBytes = 2048;  // how far ahead to prefetch a stream

// Asks for an address that need not be valid: into the first-level cache, or else the second.
template <bool kSoon = true, class T>
FASTREG_INLINE void prefetch(const T* array, int64_t i) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + i * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kSoon ? 3 : 2);
}

// A load from an array that is read in order.
template <class T>
FASTREG_INLINE Wide<T> read_ahead(const T* array, int64_t i, int n) {
  prefetch(array, i + kLeadBytes / sizeof(T));
  return load(array + i, n);
}

// An output array. A large one is written past the caches: that saves reading each line before it
// is overwritten, and keeps the inputs cached for a second pass.
template <class T>
class Output {
  using Stored = typename detail::Format<T>::Stored;
  static constexpr int64_t kStreamBytes = 8 << 20;

 public:
  Output(Array array, int64_t numel, int64_t ahead = kLeadBytes / sizeof(T), bool in_place = false)
      : data_(static_cast<T*>(array.data)),
        ahead_(ahead),
        misfit_(numel * int64_t{sizeof(T)} >= kStreamBytes && !in_place ? sizeof(Stored) - 1 : -1) {
  }

  explicit operator bool() const { return data_ != nullptr; }

  FASTREG_INLINE void store(int64_t i, Wide<T> v, int n) const {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
    if (n == kLanes<Arithmetic<T>> && !(reinterpret_cast<uintptr_t>(data_ + i) & misfit_))
        [[unlikely]] {  // a loop that streams waits for memory, and can afford the jump
      return detail::stream(data_ + i, detail::Format<T>::round(v));
    }
#endif
    prefetch(data_, i + ahead_);
    cpu::store(data_ + i, v, n);
  }

 private:
  T* data_;
  int64_t ahead_;
  uintptr_t misfit_;  // address bits that rule a streaming store out
};

// Makes this thread's streaming stores visible to the others.
FASTREG_INLINE void finish_stores() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// What `v` would be after a store to T and a load.
template <class T>
FASTREG_INLINE Wide<T> rounded(Wide<T> v) {
  using Format = detail::Format<T>;
  if constexpr (std::is_same_v<T, BFloat16>) return Wide<T>(Format::round_upper(v) & 0xffff0000);
  return Format::widen(Format::round(v));
}

// Calls f(i, n) for each vector of A in [begin, end). Only the last can have fewer than all lanes.
template <class A, class F>
FASTREG_INLINE void for_each_vector(int64_t begin, int64_t end, F f) {
  for (; begin + kLanes<A> <= end; begin += kLanes<A>) f(begin, kLanes<A>);
  if (begin < end) f(begin, static_cast<int>(end - begin));
}

// Copies between arrays of any two dtypes. For per-channel values, which are few.
template <class To, class From>
void convert(To* to, const From* from, int64_t count) {
  if constexpr (std::is_same_v<Arithmetic<To>, Arithmetic<From>>) {
    for_each_vector<Arithmetic<To>>(
        0, count, [=](int64_t i, int n) FASTREG_LAMBDA { store(to + i, load(from + i, n), n); });
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(double(from[i]));
  }
}

// to[0, count) = array[first, first + count), or `absent` if there is no array.
template <class A>
void read(Array array, int64_t first, int64_t count, A* to, A absent = 0) {
  if (!array) return void(std::fill_n(to, count, absent));
  Types::with(array.dtype,
              [&]<class T>(T) { convert(to, static_cast<T*>(array.data) + first, count); });
}

// array[first, first + count) = from[0, count), if there is an array.
template <class A>
void write(Array array, int64_t first, int64_t count, const A* from) {
  if (!array) return;
  Types::with(array.dtype,
              [&]<class T>(T) { convert(static_cast<T*>(array.data) + first, from, count); });
}

// Uninitialised working memory: `rows` rows, each aligned for vectors and one vector longer than
// asked for. A whole vector can be loaded from any element.
template <class S>
class Scratch {
 public:
  Scratch(int64_t rows, int64_t length)
      : pitch_(round_up(length, kLanes<float>) + kLanes<float>),
        memory_(new S[rows * pitch_ + 2 * kLanes<S>]),
        start_(reinterpret_cast<S*>(
            round_up(reinterpret_cast<intptr_t>(memory_.get()), kVectorBytes))) {}

  S* operator[](int64_t row) const { return start_ + row * pitch_; }
  int64_t pitch() const { return pitch_; }

 private:
  int64_t pitch_;
  std::unique_ptr<S[]> memory_;
  S* start_;
};

}  // namespace fastreg::cpu
