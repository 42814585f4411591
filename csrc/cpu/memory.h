// Loads and stores for every dtype: widen on load, round once on store.
#pragma once

#include <algorithm>
#include <memory>

#include "common/backend.h"
#include "cpu/formats.h"

namespace fastreg::cpu {

template <class T>
using Wide = Lanes<Arithmetic<T>>;

using Types = StorageTypes<BFloat16, Half>;

namespace detail {

// Between memory and a stored form, one register at a time: a pair copied whole goes by the stack.
template <class Stored>
FASTREG_INLINE Stored get(const void* from) {
  Stored v;
  if constexpr (requires { v.low; }) {
    using Half = decltype(v.low);
    v = {get<Half>(from), get<Half>(static_cast<const char*>(from) + sizeof(Half))};
  } else {
    std::memcpy(&v, from, sizeof v);
  }
  return v;
}

template <bool kStream = false, class Stored>
FASTREG_INLINE void put(void* to, Stored v) {
  if constexpr (requires { v.low; }) {
    put<kStream>(to, v.low);
    put<kStream>(static_cast<char*>(to) + sizeof v.low, v.high);
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  } else if constexpr (kStream) {
    if constexpr (sizeof v == 16) _mm_stream_si128(static_cast<__m128i*>(to), __m128i(v));
    if constexpr (sizeof v == 32) _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(v));
    if constexpr (sizeof v == 64) _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(v));
#endif
  } else {
    std::memcpy(to, &v, sizeof v);
  }
}

}  // namespace detail

template <class V>
inline constexpr int kLanesOf = sizeof(V) / sizeof(typename Math<V>::Scalar);

// The first n lanes from memory, and zeros in the others. Do not test n with __builtin_constant_p:
// GCC 12's inliner then takes a live branch for unreachable.
template <class V, class T>
FASTREG_INLINE V load_as(const T* from, int n = kLanesOf<V>) {
  using Format = detail::Format<T, V>;
  typename Format::Stored v;
  if (n == kLanesOf<V>) [[likely]] {
    v = detail::get<decltype(v)>(from);
  } else {
#if defined(CPU_CAPABILITY_AVX512)
    if constexpr (sizeof(T) == 2) v = decltype(v)(_mm256_maskz_loadu_epi16((1u << n) - 1, from));
    if constexpr (sizeof(T) == 4) v = _mm512_maskz_loadu_ps((1u << n) - 1, from);
    if constexpr (sizeof(T) == 8) v = _mm512_maskz_loadu_pd((1u << n) - 1, from);
#else
    decltype(v) part{};
    std::memcpy(&part, from, n * sizeof(T));
    v = detail::get<decltype(v)>(&part);
#endif
  }
  return Format::widen(v);
}

template <class T>
FASTREG_INLINE Wide<T> load(const T* from, int n = kLanesOf<Wide<T>>) {
  return load_as<Wide<T>>(from, n);
}

template <class T, class V>
FASTREG_INLINE void store(T* to, V wide, int n = kLanesOf<V>) {
  const auto v = detail::Format<T, V>::round(wide);
  if (n == kLanesOf<V>) [[likely]] {
    detail::put(to, v);
  } else {
#if defined(CPU_CAPABILITY_AVX512)
    if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(to, (1u << n) - 1, __m256i(v));
    if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, (1u << n) - 1, v);
    if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, (1u << n) - 1, v);
#else
    char part[sizeof v];
    detail::put(part, v);
    std::memcpy(static_cast<void*>(to), part, n * sizeof(T));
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

// The size in bytes from which an output is written past the caches. That saves reading each line
// before it is overwritten, and keeps the inputs cached for a second pass.
enum class Stream : int64_t {
  Training = 8 << 20,
  Inference = 32 << 20,  // with nothing else to keep, more stays in cache for the next layer
  Never = INT64_MAX,
};

template <class T, class V = Wide<T>>
class Output {
  using Format = detail::Format<T, V>;

 public:
  // An array that is its loop's `input` too has been read into the caches anyway.
  Output(Array array, int64_t numel, Stream from = Stream::Training, const void* input = nullptr,
         int64_t ahead = kLeadBytes / sizeof(T))
      : data_(static_cast<T*>(array.data)),
        ahead_(ahead),
        alignment_mask_(numel * int64_t{sizeof(T)} >= int64_t(from) && data_ != input
                            ? sizeof(typename Format::Stored) - 1
                            : -1) {}

  explicit operator bool() const { return data_ != nullptr; }

  FASTREG_INLINE void store(int64_t i, V v, int n) const {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
    if (n == kLanesOf<V> && !(reinterpret_cast<uintptr_t>(data_ + i) & alignment_mask_))
        [[unlikely]] {  // a loop that streams waits for memory, and can afford the jump
      return detail::put<true>(data_ + i, Format::round(v));
    }
#endif
    prefetch(data_, i + ahead_);
    cpu::store(data_ + i, v, n);
  }

 private:
  T* data_;
  int64_t ahead_;
  uintptr_t alignment_mask_;  // address bits that rule a streaming store out
};

// Makes this thread's streaming stores visible to the others.
FASTREG_INLINE void finish_stores() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// Calls f(i, n) for each V in [begin, end). Only the last can have fewer than all lanes.
template <class V, class F>
FASTREG_INLINE void for_each_vector(int64_t begin, int64_t end, F f) {
  constexpr int W = kLanesOf<V>;
  for (; begin + W <= end; begin += W) f(begin, W);
  if (begin < end) f(begin, static_cast<int>(end - begin));
}

// Calls f(i) for each i below `count`, in a loop that the compiler vectorises. It would not, were
// the locals of f declared in the loop itself.
template <class F>
FASTREG_INLINE void for_each_scalar(int64_t count, F f) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) f(i);
}

// The same, and how many of the calls return true.
template <class F>
FASTREG_INLINE int64_t count_scalars(int64_t count, F f) {
  int64_t found = 0;
#pragma omp simd reduction(+ : found)
  for (int64_t i = 0; i < count; ++i) found += f(i);
  return found;
}

// Copies between arrays of any two dtypes. For per-channel values, which are few.
template <class To, class From>
void convert(To* to, const From* from, int64_t count) {
  if constexpr (std::is_same_v<Arithmetic<To>, Arithmetic<From>>) {
    for_each_vector<Wide<To>>(0, count, [=](int64_t i, int n) FASTREG_LAMBDA {
      prefetch(to, i + kLeadBytes / sizeof(To));
      store(to + i, read_ahead(from, i, n), n);
    });
  } else {
    for_each_scalar(count,
                    [=](int64_t i) FASTREG_LAMBDA { to[i] = static_cast<To>(double(from[i])); });
  }
}

// to[0, count) = array[first, first + count), or `absent` if there is no array.
template <class A>
void read(Array array, int64_t first, int64_t count, A* to, A absent = 0) {
  if (!array) {
    std::fill_n(to, count, absent);
    return;
  }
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
      : pitch_(round_up(length, kWidth<float>) + kWidth<float>),
        memory_(new S[rows * pitch_ + 2 * kWidth<S>]),
        start_(reinterpret_cast<S*>(
            round_up(reinterpret_cast<intptr_t>(memory_.get()), sizeof(Lanes<S>)))) {}

  S* operator[](int64_t row) const { return start_ + row * pitch_; }
  int64_t pitch() const { return pitch_; }

 private:
  int64_t pitch_;
  std::unique_ptr<S[]> memory_;
  S* start_;
};

}  // namespace fastreg::cpu
