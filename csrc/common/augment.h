// An image's random draws, and the colour formulas. They are torchvision's, for values in [0, 1].
#pragma once

#include "common/math.h"

namespace fastreg {

struct Box {
  float top, left, bottom, right;
};

// A row of the table in fastreg/reference/_augment_params.py. Users may write anything into it.
struct Draw {
  float top, left, flip;
  float angle, translate_x, translate_y, scale;
  float brightness, contrast, saturation, hue;
  float noise;
  Box erase, cutout, cutmix;
  float mixup;

  bool warps() const { return angle != 0 || translate_x != 0 || translate_y != 0 || scale != 1; }
};

template <class V>
FASTREG_INLINE V unit(V x) {
  return clamp(x, V{}, splat<V>(1));
}

template <class V>
FASTREG_INLINE V blend(V x, V other, float factor) {
  return unit(madd(x, splat<V>(factor), other * (1 - factor)));
}

template <class V>
struct Rgb {
  V r, g, b;

  FASTREG_INLINE V grey() const {
    return madd(b, splat<V>(0.114f), madd(g, splat<V>(0.587f), r * 0.2989f));
  }

  FASTREG_INLINE Rgb blended(V other, float factor) const {
    return {blend(r, other, factor), blend(g, other, factor), blend(b, other, factor)};
  }

  // Through HSV and back, with the hue in sixths of a turn. `sixths` is in [0, 6].
  FASTREG_INLINE Rgb rotated(float sixths) const {
    using M = Math<V>;
    const V most = M::larger(b, M::larger(g, r));
    const V chroma = most - M::smaller(M::smaller(r, g), b);
    const V lean = where(r == most, g - b, where(g == most, b - r, r - g));
    const V sector = where(r == most, V{}, where(g == most, splat<V>(2), splat<V>(4)));
    V hue = sector + lean / where(chroma > 0, chroma, splat<V>(1)) + sixths;
    hue = where(hue >= 5, hue - 6, hue);  // in [-1, 5)
    const auto channel = [&](float offset) __attribute__((always_inline)) {
      V k = hue + offset;
      k = where(k >= 6, k - 6, k);
      return most - chroma * unit(M::smaller(k, 4 - k));
    };
    return {channel(5), channel(3), channel(1)};
  }
};

}  // namespace fastreg
