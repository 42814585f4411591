// Each thread takes whole images, and carries one through all its steps while it is in cache.
#include "cpu/augment.h"

#include <optional>

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/shuffle.h"

namespace fastreg::cpu {
namespace {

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
                            share = splat<Lanes<float>>(d.mixup)](int64_t i) FASTREG_LAMBDA {
      store(out + i, madd(load(x + i) - load(y + i), share, load(y + i)));
    });
  }
  for_each_row(a, d.cutmix,
               [&](int64_t c, int64_t i, int64_t n) { std::copy_n(partner[c] + i, n, to[c] + i); });
}

// `end` is where this thread's part of the output ends. Up to there a whole vector is stored, which
// is quicker than part of one: what comes next overwrites the excess.
template <class T>
void normalize(const Augment& a, int64_t image, const Picture& picture, int64_t end) {
  const int64_t pixels = a.height * a.width, start = image * a.channels * pixels;
  const auto reader = [&]<class V>(int64_t c, V) FASTREG_LAMBDA {
    return [x = picture[c], mean = a.mean[c], scale = 1 / a.std[c]](int64_t i)
               FASTREG_LAMBDA { return (load_as<V>(x + i) - mean) * scale; };
  };
  const auto writer = [&]<class V>(V) FASTREG_LAMBDA {
    return [out = Output<T, V>(a.out, a.count * a.channels * pixels), end](int64_t i, V v)
               FASTREG_LAMBDA {
                 if (i + kLanesOf<V> <= end) [[likely]]
                   return out.store(i, v, kLanesOf<V>);
                 if (i < end) out.store(i, v, end - i);
               };
  };
  if (a.interleaved) {
    using V = Vec<float>;
    constexpr int W = kLanes<float>;
    const auto red = reader(0, V{}), green = reader(1, V{}), blue = reader(2, V{});
    const auto put = writer(V{});
    for (int64_t i = 0, at = start; i < pixels; i += W, at += 3 * W) {
      const V r = red(i), g = green(i), b = blue(i);
      put(at, interleave<0>(r, g, b));
      put(at + W, interleave<1>(r, g, b));
      put(at + 2 * W, interleave<2>(r, g, b));
    }
    return;
  }
  for (int64_t c = 0; c < a.channels; ++c) {
    for_each_pixel(pixels,
                   [at = start + c * pixels, x = reader(c, Lanes<float>{}),
                    put = writer(Lanes<float>{})](int64_t i) FASTREG_LAMBDA { put(at + i, x(i)); });
  }
}

}  // namespace

void augment(const Augment& a, Context&) {
  const int64_t size = a.channels * a.height * a.width;
  parallel_for(a.count, std::max<int64_t>(kGrain / size, 1), [&](int64_t begin, int64_t end) {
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
        if constexpr (sizeof(T) < 8) normalize<T>(a, image, is_mixed ? *mixed : own, end * size);
      });
      if (partner) std::swap(own, *partner);
    }
    finish_stores();
  });
}

}  // namespace fastreg::cpu
