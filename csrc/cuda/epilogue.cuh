// Activations and both kinds of dropping, a pack at a time. What is fused is decided at run time:
// a branch that all threads take alike costs little beside eight elements' traffic.
#pragma once

#include "cuda/pack.cuh"

namespace fastreg::cuda {

// Calls `f` with the activation's functor, if there is one. Each functor is made from a constant
// kind, so the choice is made once for a pack, and not again for each element.
template <class A, class F>
FASTREG_DEVICE void with_constant_activation(Activation a, F f) {
  if (a.kind == Activation::None) return;
  if (a.kind == Activation::Relu) return f(Gate<A>({Activation::Relu}));
  if (a.kind == Activation::Gelu) return f(Curve<A>({Activation::Gelu}));
  if (a.kind == Activation::Silu) return f(Curve<A>({Activation::Silu}));
  if (a.kind == Activation::Relu6) return f(Gate<A>({Activation::Relu6}));
  if (a.kind == Activation::GeluTanh) return f(Curve<A>({Activation::GeluTanh}));
  if (a.kind == Activation::Hardswish) return f(Curve<A>({Activation::Hardswish}));
  return f(Curve<A>({Activation::LeakyRelu, a.slope}));
}

// A mask's key, with Philox's key for each round worked out.
struct KeySchedule {
  Key key;
  RoundKey rounds[kPhiloxRounds];
};

template <class A>
class Epilogue {
 public:
  template <class Arguments>
  explicit Epilogue(const Arguments& a)
      : activation_(a.activation),
        mask_(a.mask),
        path_(a.path),
        numel_(a.numel),
        threshold_(a.mask.p),
        multiplies_(a.mask.multiplies()),
        keep_scale_(keep_scale(a.mask.p)),
        path_scale_(a.path.scale),
        samples_(a.path.samples.size),
        sample_stride_(a.path.samples.stride) {}

  // Only a kernel for whole packs has the registers to keep all of it.
  template <class S>
  FASTREG_DEVICE KeySchedule key() const {
    KeySchedule s;
    s.key = mask_.draw ? *mask_.key : Key{};
    FASTREG_UNROLL
    for (int round = 0; round < kPhiloxRounds; ++round) {
      const RoundKey key = round_key(s.key.seed, round);
      s.rounds[round] = S::kWhole ? RoundKey{opaque(key.low), opaque(key.high)} : key;
    }
    return s;
  }

  // z = mask * activation(z), drawing and writing the mask.
  template <class S>
  FASTREG_DEVICE void forward(S s, const KeySchedule& key, Lanes<A>& z) const {
    uint32_t bits = (1u << s.n) - 1;
    with_constant_activation<A>(activation_, [&]<class F>(F f) {
      if constexpr (F::kGate) {
        const auto at_most = [](A a, A b) { return a <= b; };
        if (mask_.gate) FASTREG_EACH_LANE(l) bits &= ~(f.closed(z[l], at_most) << l);
      }
      FASTREG_EACH_LANE(l) z[l] = f.value(z[l]);
    });
    if (mask_.draw) {
      const uint32_t kept = gather_bits(s, [&](uint64_t byte) { return draw(key, byte); });
      drop(kept, keep_scale_, z);
      bits &= kept;
    }
    if (mask_.bits) put(s, bits);
  }

  // Read apart from its use, so that the load overlaps with those of the data.
  template <class S>
  FASTREG_DEVICE uint32_t saved_bits(S s) const {
    if (!mask_.bits) return 0xff;
    return gather_bits(s, [&](int64_t byte) { return mask_.bits[byte]; });
  }

  FASTREG_DEVICE void through_mask(uint32_t bits, Lanes<A>& g) const {
    if (multiplies_) return drop(bits, keep_scale_, g);
    if (mask_.bits) FASTREG_EACH_LANE(l) g[l] = bits >> l & 1 ? g[l] * keep_scale_ : 0;
  }

  FASTREG_DEVICE void through_activation(const Lanes<A>& z, Lanes<A>& g) const {
    with_constant_activation<A>(activation_, [&](auto f) {
      FASTREG_EACH_LANE(l) g[l] = f.gradient(z[l], g[l]);
    });
  }

  template <class S>
  FASTREG_DEVICE void through_path(S s, Lanes<A>& v) const {
    if (!path_.uniform) return;
    uint32_t kept = 0;
    // One turn for each sample that the pack reaches into.
    FASTREG_NO_UNROLL
    for (int64_t i = s.i; i < s.i + s.n;) {
      const int64_t passed = sample_stride_.quotient(i);
      const uint32_t from_here = 0xff << static_cast<int>(i - s.i);
      kept = path_.factor(samples_.remainder(passed)) != 0 ? kept | from_here : kept & ~from_here;
      i = (passed + 1) * sample_stride_.value();
    }
    drop(kept, path_scale_, v);
  }

 private:
  // The keep bits of the eight elements of one byte of the mask.
  FASTREG_DEVICE uint32_t draw(const KeySchedule& key, uint64_t byte) const {
    Words<uint32_t> words = mask_counter<uint32_t>(key.key, byte, byte >> 32);
    FASTREG_UNROLL
    for (const RoundKey& round : key.rounds) words = philox_round(words, round);
    return opaque(keep_bits(words, threshold_));
  }

  // A multiplication and not a selection, so that a dropped NaN or Inf shows.
  static FASTREG_DEVICE void drop(uint32_t kept, A scale, Lanes<A>& v) {
    FASTREG_EACH_LANE(l) v[l] *= kept >> l & 1 ? scale : 0;
  }

  // A span that does not start on a byte may reach into the next.
  template <class S, class F>
  static FASTREG_DEVICE uint32_t gather_bits(S s, F byte_at) {
    const int shift = S::kWhole ? 0 : s.i & 7;
    uint32_t bits = byte_at(s.i >> 3);
    if (shift + s.n > 8) bits |= byte_at((s.i >> 3) + 1) << 8;
    return bits >> shift;
  }

  // A byte that other threads share has been zeroed before the launch.
  template <class S>
  FASTREG_DEVICE void put(S s, uint32_t bits) const {
    if (S::kWhole || ((s.i & 7) == 0 && (s.n == kPack || s.i + s.n == numel_))) {
      mask_.bits[s.i >> 3] = bits;
      return;
    }
    unsigned* const word = reinterpret_cast<unsigned*>(mask_.bits) + (s.i >> 5);
    const uint64_t placed = uint64_t{bits} << (s.i & 31);
    atomicOr(word, static_cast<unsigned>(placed));
    if (placed >> 32) atomicOr(word + 1, static_cast<unsigned>(placed >> 32));
  }

  Activation activation_;
  Mask mask_;
  DropPath path_;
  int64_t numel_;
  // Worked out on the host: most GPUs are slow at doubles.
  Threshold threshold_;
  bool multiplies_;
  A keep_scale_, path_scale_;
  Divisor samples_, sample_stride_;
};

}  // namespace fastreg::cuda
