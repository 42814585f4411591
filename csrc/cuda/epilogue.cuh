// Activations and both kinds of dropping, a pack at a time. What is fused is decided at run time:
// a branch that all threads take alike costs little beside eight elements' traffic.
#pragma once

#include "cuda/pack.cuh"

namespace fastreg::cuda {

template <class A>
struct Epilogue {
  Activation activation;
  Mask mask;
  DropPath path;
  int64_t numel;
  // Worked out on the host: most GPUs are slow at doubles.
  Threshold threshold;
  A scale;

  template <class Arguments>
  explicit Epilogue(const Arguments& a)
      : activation(a.activation),
        mask(a.mask),
        path(a.path),
        numel(a.numel),
        threshold(a.mask.p),
        scale(keep_scale(a.mask.p)) {}

  // The keep bits of the eight elements of one byte of the mask.
  FASTREG_DEVICE uint32_t draw(uint64_t byte) const {
    const Key key = *mask.key;
    Words<uint32_t> words[1] = {mask_counter<uint32_t>(key, byte, byte >> 32)};
    philox(words, key.seed);
    return keep_bits(words[0], threshold);
  }

  FASTREG_DEVICE uint32_t drawn_bits(Span s) const {
    return mask.draw ? gather_bits(s, [&](int64_t byte) { return draw(byte); }) : 0xff;
  }

  // z = mask * activation(z), writing the mask. kPlain: there is a draw and no activation.
  template <bool kPlain = false>
  FASTREG_DEVICE void forward(Span s, uint32_t kept, Lanes<A>& z) const {
    uint32_t closed = 0;
    if constexpr (!kPlain) {
      with_activation<A>(activation, [&](auto f) {
        FASTREG_EACH_LANE(l) {
          if constexpr (decltype(f)::kGate)
            closed |= f.closed(z[l], [](A a, A b) { return a <= b; }) << l;
          z[l] = f.value(z[l]);
        }
      });
    }
    if (kPlain || mask.draw) drop(kept, z);
    if (kPlain || mask.bits) put(s, kept & ~closed & ((1u << s.n) - 1));
  }

  // Read apart from its use, so that the load overlaps with those of the data.
  FASTREG_DEVICE uint32_t saved_bits(Span s) const {
    if (!mask.bits || s.n <= 0) return 0xff;
    return gather_bits(s, [&](int64_t byte) { return mask.bits[byte]; });
  }

  FASTREG_DEVICE void through_mask(uint32_t bits, Lanes<A>& g) const {
    if (mask.p > 0) return drop(bits, g);
    if (mask.bits) FASTREG_EACH_LANE(l) g[l] = bits >> l & 1 ? g[l] : 0;
  }

  FASTREG_DEVICE void through_activation(const Lanes<A>& z, Lanes<A>& g) const {
    with_activation<A>(activation, [&](auto f) {
      FASTREG_EACH_LANE(l) g[l] = f.gradient(z[l], g[l]);
    });
  }

  FASTREG_DEVICE void through_path(Span s, Lanes<A>& v) const {
    if (!path.uniform) return;
    const int64_t passed = s.i / path.samples.stride;
    int64_t sample = passed % path.samples.size, left = (passed + 1) * path.samples.stride - s.i;
    A factor = path.factor(sample);
    FASTREG_EACH_LANE(l) {
      if (left == l) {
        sample = sample + 1 < path.samples.size ? sample + 1 : 0;
        left += path.samples.stride;
        factor = path.factor(sample);
      }
      v[l] *= factor;
    }
  }

 private:
  // A multiplication and not a selection, so that a dropped NaN or Inf shows.
  FASTREG_DEVICE void drop(uint32_t bits, Lanes<A>& v) const {
    FASTREG_EACH_LANE(l) v[l] *= bits >> l & 1 ? scale : 0;
  }

  // A span that does not start on a byte may reach into the next.
  template <class F>
  static FASTREG_DEVICE uint32_t gather_bits(Span s, F byte_at) {
    const int shift = s.i & 7;
    uint32_t bits = byte_at(s.i >> 3);
    if (shift + s.n > 8) bits |= byte_at((s.i >> 3) + 1) << 8;
    return bits >> shift;
  }

  // A byte that other threads share has been zeroed before the launch.
  FASTREG_DEVICE void put(Span s, uint32_t bits) const {
    if ((s.i & 7) == 0 && (s.n == kPack || s.i + s.n == numel)) {
      mask.bits[s.i >> 3] = bits;
      return;
    }
    unsigned* const word = reinterpret_cast<unsigned*>(mask.bits) + (s.i >> 5);
    const uint64_t placed = uint64_t{bits} << (s.i & 31);
    atomicOr(word, static_cast<unsigned>(placed));
    if (placed >> 32) atomicOr(word + 1, static_cast<unsigned>(placed >> 32));
  }
};

}  // namespace fastreg::cuda
