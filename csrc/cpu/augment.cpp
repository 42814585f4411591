// Each thread takes whole images, and carries one through all its steps while it is in cache.
#include "cpu/augment.h"

#include <optional>

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/shuffle.h"

namespace fastreg::cpu {
namespace {

using V = Vec<float>;
constexpr int W = kLanes<float>;

// Whole vectors, so the last reaches into the picture's margin.
template <class F>
FASTREG_INLINE void for_each_pixel(int64_t pixels, F f) {
  for (int64_t i = 0; i < pixels; i += W) f(i);
}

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

void adjust_rgb(const Draw d, const Picture& picture, int64_t pixels) {
  float *const r = picture[0], *const g = picture[1], *const b = picture[2];
  const auto get = [=](int64_t i) FASTREG_LAMBDA {
    return Rgb<V>{load_as<V>(r + i), load_as<V>(g + i), load_as<V>(b + i)};
  };
  const auto set = [=](int64_t i, Rgb<V> x)
                       FASTREG_LAMBDA { store(r + i, x.r), store(g + i, x.g), store(b + i, x.b); };
  const auto brighten = [=](int64_t i) FASTREG_LAMBDA {
    Rgb<V> x = get(i);
    if (d.brightness != 1)
      set(i, x = {unit(x.r * d.brightness), unit(x.g * d.brightness), unit(x.b * d.brightness)});
    return x.grey();
  };
  const float mean = d.brightness != 1 || d.contrast != 1 ? mean_of(pixels, brighten) : 0;
  if (d.contrast == 1 && d.saturation == 1 && d.hue == 0) return;
  const float sixths = 6 * (d.hue - std::floor(d.hue));
  for_each_pixel(pixels, [=](int64_t i) FASTREG_LAMBDA {
    Rgb<V> x = get(i);
    if (d.contrast != 1) x = x.blended(splat<V>(mean), d.contrast);
    if (d.saturation != 1) x = x.blended(x.grey(), d.saturation);
    set(i, d.hue != 0 ? x.rotated(sixths) : x);
  });
}

void adjust_colours(const Augment& a, const Draw& d, const Picture& picture) {
  const int64_t pixels = a.height * a.width;
  if (a.channels == 3) return adjust_rgb(d, picture, pixels);
  const auto blend_plane = [=](float* x, float other, float factor) {
    for_each_pixel(pixels, [=](int64_t i) FASTREG_LAMBDA {
      store(x + i, blend(load_as<V>(x + i), splat<V>(other), factor));
    });
  };
  for (int64_t c = 0; c < a.channels && d.brightness != 1; ++c)
    blend_plane(picture[c], 0, d.brightness);
  if (a.channels == 1 && d.contrast != 1) {
    float* const x = picture[0];
    blend_plane(x, mean_of(pixels, [=](int64_t i) FASTREG_LAMBDA { return load_as<V>(x + i); }),
                d.contrast);
  }
}

// Calls f(channel, offset, length) for each row of a box. A pixel is inside from top to before
// bottom.
template <class F>
void for_each_row(const Augment& a, Box box, F f) {
  if (!(box.top < box.bottom && box.left < box.right)) return;
  const auto edge = [](float at, int64_t size) { return whole(std::ceil(at), 0, size); };
  const int64_t left = edge(box.left, a.width), length = edge(box.right, a.width) - left;
  const int64_t top = edge(box.top, a.height), bottom = edge(box.bottom, a.height);
  for (int64_t c = 0; c < a.channels; ++c) {
    for (int64_t y = top; y < bottom; ++y) f(c, y * a.width + left, length);
  }
}

// Every step before the mixing.
void prepare(const Augment& a, int64_t image, Geometry& geometry, const Picture& picture) {
  const Draw& d = a.draws[image];
  geometry.apply(image, picture);
  adjust_colours(a, d, picture);
  if (d.noise != 0) add_noise(a, image, picture);
  for (const Box box : {d.erase, d.cutout}) {
    for_each_row(a, box, [&](int64_t c, int64_t i, int64_t n) {
      std::fill_n(picture[c] + i, n, a.mean[c]);
    });
  }
}

bool mixes(const Draw& d) {
  return d.mixup != 1 || (d.cutmix.top < d.cutmix.bottom && d.cutmix.left < d.cutmix.right);
}

// `own` stays as it is, to be the next image's partner.
void mix(const Augment& a, const Draw& d, const Picture& own, const Picture& partner,
         const Picture& to) {
  const int64_t pixels = a.height * a.width;
  for (int64_t c = 0; c < a.channels; ++c) {
    if (d.mixup == 1) {
      std::copy_n(own[c], pixels, to[c]);
      continue;
    }
    for_each_pixel(pixels, [x = own[c], y = partner[c], out = to[c],
                            share = splat<V>(d.mixup)](int64_t i) FASTREG_LAMBDA {
      store(out + i, madd(load_as<V>(x + i) - load_as<V>(y + i), share, load_as<V>(y + i)));
    });
  }
  for_each_row(a, d.cutmix,
               [&](int64_t c, int64_t i, int64_t n) { std::copy_n(partner[c] + i, n, to[c] + i); });
}

template <class T>
void normalize(const Augment& a, int64_t image, const Picture& picture) {
  const int64_t pixels = a.height * a.width, start = image * a.channels * pixels;
  const Output<T, V> out(a.out, a.count * a.channels * pixels);
  const auto reader = [&](int64_t c) {
    return [x = picture[c], mean = a.mean[c], scale = 1 / a.std[c]](int64_t i)
               FASTREG_LAMBDA { return (load_as<V>(x + i) - mean) * scale; };
  };
  if (a.interleaved) {
    for_each_vector<V>(
        0, pixels,
        [=, r = reader(0), g = reader(1), b = reader(2)](int64_t i, int n) FASTREG_LAMBDA {
          const auto put = [&](int part, V v) FASTREG_LAMBDA {
            if (3 * n > part * W)
              out.store(start + 3 * i + part * W, v, std::min(3 * n - part * W, W));
          };
          const Rgb<V> x{r(i), g(i), b(i)};
          put(0, interleave<0>(x.r, x.g, x.b)), put(1, interleave<1>(x.r, x.g, x.b)),
              put(2, interleave<2>(x.r, x.g, x.b));
        });
    return;
  }
  for (int64_t c = 0; c < a.channels; ++c) {
    for_each_vector<V>(0, pixels, [=, x = reader(c)](int64_t i, int n) FASTREG_LAMBDA {
      out.store(start + c * pixels + i, x(i), n);
    });
  }
}

}  // namespace

void augment(const Augment& a, Context&) {
  const int64_t grain = std::max<int64_t>(kGrain / (a.channels * a.height * a.width), 1);
  parallel_for(a.count, grain, [&](int64_t begin, int64_t end) {
    Geometry geometry(a);
    Picture own(a);
    std::optional<Picture> partner, mixed;
    if (std::any_of(a.draws + begin, a.draws + end, mixes)) {
      mixed.emplace(a);
      prepare(a, (begin + a.count - 1) % a.count, geometry, partner.emplace(a));
    }
    for (int64_t image = begin; image < end; ++image) {
      prepare(a, image, geometry, own);
      const bool is_mixed = mixes(a.draws[image]);
      if (is_mixed) mix(a, a.draws[image], own, *partner, *mixed);
      Types::with(a.out.dtype, [&]<class T>(T) {
        if constexpr (sizeof(T) < 8) normalize<T>(a, image, is_mixed ? *mixed : own);
      });
      if (partner) std::swap(own, *partner);
    }
    finish_stores();
  });
}

}  // namespace fastreg::cpu
