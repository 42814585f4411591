// Dropping elements and samples, one vector at a time.
#pragma once

#include "cpu/memory.h"

namespace fastreg::cpu {

inline constexpr int kDrawBytes = kVectorBytes;  // of a mask, that are drawn at once

// Draws `count` bytes of a mask, from byte `first` on.
void draw_bytes(Key key, double p, int64_t first, int64_t count, uint8_t* to);

// Draws the bits of elements [begin, end). `begin` is a multiple of 8, and so is `end` unless it is
// the end of the mask.
void draw_mask(const Mask& mask, int64_t begin, int64_t end);

// A vector's position `i` is a multiple of 8, or of its number of lanes.
template <class A>
class MaskLanes {
  using V = Lanes<A>;

 public:
  explicit MaskLanes(const Mask& mask)
      : bits_(mask.bits),
        scale_(keep_scale(mask.p)),
        drops_(mask.p > 0),
        gates_(mask.gate),
        multiplies_(mask.multiplies()) {}

  // A multiplication and not a selection, so that a dropped NaN or Inf shows.
  FASTREG_INLINE V drop(int64_t i, int n, V v) const {
    return v * where_bits(get(i, n), splat<V>(scale_));
  }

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
    return bits_ ? where_open(i, n, g * scale_) : g;
  }

  FASTREG_INLINE void save_gate(int64_t i, int n, const Gate<V>& gate, V z, bool drawn) const {
    if (!gates_) return;
    const uint32_t closed =
        gate.closed(z, [](V a, V b) FASTREG_LAMBDA { return bits_at_most(a, b); });
    put(i, n, (drawn ? get(i, n) : (1u << n) - 1) & ~closed);
  }

  FASTREG_INLINE V where_open(int64_t i, int n, V g) const { return where_bits(get(i, n), g); }

 private:
  FASTREG_INLINE uint32_t get(int64_t i, int n) const {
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
  bool drops_, gates_, multiplies_;
};

// Drop path's factors for the kWidth<A> elements from `i` on. Returns where the sample of the last
// of them ends.
template <class A>
int64_t path_factors(const DropPath& path, int64_t i, A* factors);

// Drop path inside a loop. It remembers the sample that it last met, so each thread needs its own
// copy.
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
    return v * look_up(i);
  }

  // Calls f(i, n, factors) for each vector in [begin, end), with no test inside a sample.
  template <class F>
  FASTREG_INLINE void for_each_vector(int64_t begin, int64_t end, F f) {
    constexpr int W = kWidth<A>;
    for (int64_t i = begin; i < end;) {
      f(i, static_cast<int>(std::min<int64_t>(W, end - i)), look_up(i));
      const V factors = splat<V>(factor_);
      const int64_t stop = std::min(end, end_);
      for (i += W; i + W <= stop; i += W) f(i, W, factors);
    }
  }

 private:
  FASTREG_INLINE V look_up(int64_t i) {
    A factors[kWidth<A>];
    end_ = path_factors(*path_, i, factors);
    begin_ = end_ - path_->samples.stride;
    factor_ = factors[kWidth<A> - 1];
    return load(factors);
  }

  const DropPath* path_;
  int64_t begin_ = 0;
  int64_t end_ = 0;
  A factor_ = 0;
};

}  // namespace fastreg::cpu
