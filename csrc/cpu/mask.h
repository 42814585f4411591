// Dropping elements and samples, one vector at a time.
#pragma once

#include "cpu/memory.h"

namespace fastreg::cpu {

// Draws the bits of elements [begin, end), or sets them if nothing is dropped. `begin` is a
// multiple of 8, and so is `end` unless it is the end of the mask.
void draw_mask(const Mask& mask, int64_t begin, int64_t end);

// The n bits from position i, where other threads may be writing to the rest of their bytes.
FASTREG_INLINE uint32_t read_bits(const uint8_t* mask, int64_t i, int n) {
  const auto byte = [mask](int64_t at) FASTREG_LAMBDA {
    return __atomic_load_n(mask + (at >> 3), __ATOMIC_RELAXED);
  };
  const int64_t last = i + n - 1;
  return (byte(i) | byte(std::min(i + 8, last)) << 8 | byte(last) << 16) >> (i & 7);
}

// Clears those of them that are set in `bits`.
FASTREG_INLINE void clear_bits(uint8_t* mask, int64_t i, int n, uint32_t bits) {
  auto* word = reinterpret_cast<uint32_t*>(mask) + (i >> 5);
  for (uint64_t rest = uint64_t{bits & ((1u << n) - 1)} << (i & 31); rest; rest >>= 32) {
    __atomic_fetch_and(word++, ~rest, __ATOMIC_RELAXED);
  }
}

// A vector's position `i` is a multiple of 8, or of its number of lanes. With kAnywhere it need not
// be if the walk `cuts_bytes`: draw_mask must then have run, even for a gate alone.
template <class A, bool kAnywhere = false>
class MaskLanes {
  using V = Lanes<A>;

 public:
  explicit MaskLanes(const Mask& mask, bool cuts_bytes = false)
      : bits_(mask.bits),
        scale_(keep_scale(mask.p)),
        drops_(mask.p > 0),
        gates_(mask.gate),
        multiplies_(mask.multiplies()),
        cuts_bytes_(cuts_bytes) {}

  // A multiplication and not a selection, so that a dropped NaN or Inf shows.
  FASTREG_INLINE V drop(int64_t i, int n, V v) const {
    return v * where_bits(get(i, n), splat<V>(scale_));
  }

  FASTREG_INLINE V select(int64_t i, int n, V g) const { return where_open(i, n, g * scale_); }

  // mask * activation(z)
  template <class Act>
  FASTREG_INLINE V forward(int64_t i, int n, const Act& activation, V z) const {
    V y = activation.value(z);
    if (drops_) y = drop(i, n, y);
    if constexpr (Act::kGate) save_gate(i, n, activation, z, drops_);
    return y;
  }

  FASTREG_INLINE V backward(int64_t i, int n, V g) const {
    if (multiplies_) return drop(i, n, g);
    return bits_ ? select(i, n, g) : g;
  }

  FASTREG_INLINE void save_gate(int64_t i, int n, const Gate<V>& gate, V z, bool drawn) const {
    if (!gates_) return;
    const uint32_t closed =
        gate.closed(z, [](V a, V b) FASTREG_LAMBDA { return bits_at_most(a, b); });
    if (kAnywhere && cuts_bytes_) [[unlikely]]
      return clear_bits(bits_, i, n, closed);
    put(i, n, (drawn ? get(i, n) : (1u << n) - 1) & ~closed);
  }

  FASTREG_INLINE V where_open(int64_t i, int n, V g) const { return where_bits(get(i, n), g); }

 private:
  FASTREG_INLINE uint32_t get(int64_t i, int n) const {
    if (kAnywhere && cuts_bytes_) [[unlikely]]
      return read_bits(bits_, i, n);
    const uint8_t* byte = bits_ + (i >> 3);
    if constexpr (kWidth<A> < 8) return *byte >> (i & 7);
    if (kWidth<A> == 8 || n <= 8) return *byte;
    uint16_t bits;
    std::memcpy(&bits, byte, 2);
    return bits;
  }

  FASTREG_INLINE void put(int64_t i, int n, uint32_t bits) const {
    uint8_t* byte = bits_ + (i >> 3);
    if constexpr (kWidth<A> < 8) {
      // Drawn bits of later lanes are still to be read. Otherwise they are uninitialised.
      const uint32_t own = ((1u << n) - 1) << (i & 7);
      const uint32_t others = drops_ || (i & 7) ? *byte & ~own : 0;
      *byte = others | (bits << (i & 7) & own);
    } else if (kWidth<A> == 8 || n <= 8) {
      *byte = bits;
    } else {
      std::memcpy(byte, &bits, 2);
    }
  }

  uint8_t* bits_;
  A scale_;
  bool drops_, gates_, multiplies_, cuts_bytes_;
};

// The same path. Where a vector would meet several samples, their draws are repeated so that each
// element of one period has its own.
class SpreadPath : public DropPath {
 public:
  explicit SpreadPath(const DropPath& path);

 private:
  std::unique_ptr<float[]> draws_;
};

// Drop path inside another loop. It takes a SpreadPath's fields, and remembers what it last looked
// up, so each thread needs its own copy.
template <class A>
class PathLanes {
  using V = Lanes<A>;

 public:
  explicit PathLanes(const DropPath& path) : path_(path.uniform ? &path : nullptr) {}

  FASTREG_INLINE V apply(int64_t i, V v) {
    if (!path_) return v;
    if (i >= begin_ && i + kWidth<A> <= end_) [[likely]] {
      return v * factor_;
    }
    const Axis samples = path_->samples;
    if (samples.stride == 1) {
      if (i < begin_ || i >= begin_ + samples.size) begin_ = i - i % samples.size;
      const V draws = from_vectors<A>([&](int lane) FASTREG_LAMBDA {
        Vec<float, kLanes<A>> narrow;
        std::memcpy(&narrow, path_->uniform + (i - begin_) + lane, sizeof narrow);
        return __builtin_convertvector(narrow, Vec<A>);
      });
      return v * where(draws >= A(path_->p), splat<V>(path_->scale), V{});
    }
    int64_t n = i / samples.stride;
    end_ = n * samples.stride;
    n %= samples.size;
    V factors{};
    for (; end_ < i + kWidth<A>; n = n + 1 < samples.size ? n + 1 : 0) {
      begin_ = end_;
      end_ += samples.stride;
      factor_ = path_->factor(n);
      factors = first_lanes(std::max<int64_t>(begin_ - i, 0), factors, splat<V>(factor_));
    }
    return v * factors;
  }

 private:
  const DropPath* path_;
  int64_t begin_ = 0, end_ = 0;
  A factor_ = 0;
};

}  // namespace fastreg::cpu
