// Brightness, contrast, saturation and hue.
#include "cpu/augment.h"

namespace fastreg::cpu {
namespace {

using V = Lanes<float>;
constexpr int W = kWidth<float>;

// The mean of grey(i), which reads a vector of pixels.
template <class F>
FASTREG_INLINE float mean_of(int64_t pixels, F grey) {
  Vec<double> total{};
  for (int64_t start = 0; start < pixels; start += 64 * W) {
    V sum{};
    for_each_vector<V>(start, std::min(start + 64 * W, pixels),
                       [&](int64_t i, int n) FASTREG_LAMBDA {
                         sum += n == W ? grey(i) : first_lanes(n, grey(i), V{});
                       });
    total += widen_sum(sum);
  }
  return sum_lanes(total) / pixels;
}

struct Planes {
  float *r, *g, *b;

  FASTREG_INLINE Rgb<V> get(int64_t i) const { return {load(r + i), load(g + i), load(b + i)}; }
  FASTREG_INLINE void set(int64_t i, const Rgb<V>& x) const {
    store(r + i, x.r);
    store(g + i, x.g);
    store(b + i, x.b);
  }
};

// A loop for each step, so that none has a test or runs out of registers.
void adjust_rgb(const Draw d, const Planes p, int64_t pixels) {
  const auto map = [=](auto f) FASTREG_LAMBDA {
    for_each_pixel(pixels, [=](int64_t i) FASTREG_LAMBDA { p.set(i, f(p.get(i))); });
  };
  float mean = 0;
  if (d.brightness != 1) {
    mean = mean_of(pixels, [=](int64_t i) FASTREG_LAMBDA {
      const auto [r, g, b] = p.get(i);
      const Rgb<V> x{unit(r * d.brightness), unit(g * d.brightness), unit(b * d.brightness)};
      p.set(i, x);
      return x.grey();
    });
  } else if (d.contrast != 1) {
    mean = mean_of(pixels, [=](int64_t i) FASTREG_LAMBDA { return p.get(i).grey(); });
  }
  const auto contrasted = [=](const Rgb<V>& x)
                              FASTREG_LAMBDA { return x.blended(splat<V>(mean), d.contrast); };
  const auto saturated = [=](const Rgb<V>& x)
                             FASTREG_LAMBDA { return x.blended(x.grey(), d.saturation); };
  if (d.contrast != 1 && d.saturation != 1) {
    map([=](const Rgb<V>& x) FASTREG_LAMBDA { return saturated(contrasted(x)); });
  } else if (d.contrast != 1) {
    map(contrasted);
  } else if (d.saturation != 1) {
    map(saturated);
  }
  if (d.hue != 0) {
    map([sixths = 6 * (d.hue - std::floor(d.hue))](const Rgb<V>& x)
            FASTREG_LAMBDA { return x.rotated(sixths); });
  }
}

}  // namespace

void adjust_colours(const Band& a, const Draw& d, const Picture& picture) {
  const int64_t pixels = a.height * a.width;
  if (a.channels == 3) return adjust_rgb(d, {picture[0], picture[1], picture[2]}, pixels);
  const auto blend_plane = [=](float* x, float other, float factor) {
    for_each_pixel(pixels, [=](int64_t i) FASTREG_LAMBDA {
      store(x + i, blend(load(x + i), splat<V>(other), factor));
    });
  };
  for (int64_t c = 0; c < a.channels && d.brightness != 1; ++c)
    blend_plane(picture[c], 0, d.brightness);
  if (a.channels == 1 && d.contrast != 1) {
    float* const x = picture[0];
    blend_plane(x, mean_of(pixels, [=](int64_t i) FASTREG_LAMBDA { return load(x + i); }),
                d.contrast);
  }
}

}  // namespace fastreg::cpu
