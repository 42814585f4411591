// A thread carries an image, or a band of a large one, through all its steps while it is in cache.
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
void for_each_row(const Band& a, Box box, F f) {
  if (!(box.top < box.bottom && box.left < box.right)) return;
  const auto column = [&](float at) { return whole(std::ceil(at), 0, a.width); };
  const auto row = [&](float at) { return whole(std::ceil(at), a.top, a.top + a.height) - a.top; };
  const int64_t left = column(box.left);
  const int64_t length = column(box.right) - left;
  const int64_t top = row(box.top);
  const int64_t bottom = row(box.bottom);
  for (int64_t c = 0; c < a.channels; ++c) {
    for (int64_t y = top; y < bottom; ++y) f(c, y * a.width + left, length);
  }
}

// Every step before the mixing.
void prepare(const Band& a, int64_t image, Geometry& geometry, const Picture& picture) {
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
void mix(const Band& a, const Draw& d, const Picture& own, const Picture& partner,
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

// `last` is the image before which this thread stops.
template <class T>
void normalize(const Band& a, int64_t image, const Picture& picture, int64_t last) {
  const int64_t pixels = a.height * a.width;
  const int64_t plane = a.full_height * a.width;
  const int64_t start = image * a.channels * plane + a.top * a.width * (a.interleaved ? 3 : 1);
  const auto reader = [&]<class V>(int64_t c, V) FASTREG_LAMBDA {
    return [x = picture[c], mean = a.mean[c], scale = 1 / a.std[c]](int64_t i)
               FASTREG_LAMBDA { return (load_as<V>(x + i) - mean) * scale; };
  };
  // A whole vector is quicker than part of one, and what comes next may overwrite the excess.
  const auto writer = [&]<class V>(V, int64_t own_end) FASTREG_LAMBDA {
    const int64_t end = pixels == plane ? last * a.channels * plane : own_end;
    return [out = Output<T, V>(a.out, a.count * a.channels * plane), end](int64_t i, V v)
               FASTREG_LAMBDA {
                 if (i + kLanesOf<V> <= end) [[likely]]
                   return out.store(i, v, kLanesOf<V>);
                 if (i < end) out.store(i, v, end - i);
               };
  };
  if (a.interleaved) {
    using V = Vec<float>;
    constexpr int W = kLanes<float>;
    const auto red = reader(0, V{});
    const auto green = reader(1, V{});
    const auto blue = reader(2, V{});
    const auto put = writer(V{}, start + 3 * pixels);
    for (int64_t i = 0, at = start; i < pixels; i += W, at += 3 * W) {
      const V r = red(i);
      const V g = green(i);
      const V b = blue(i);
      put(at, interleave<0>(r, g, b));
      put(at + W, interleave<1>(r, g, b));
      put(at + 2 * W, interleave<2>(r, g, b));
    }
    return;
  }
  for (int64_t c = 0; c < a.channels; ++c) {
    const int64_t at = start + c * plane;
    for_each_pixel(pixels, [at, x = reader(c, Lanes<float>{}),
                            put = writer(Lanes<float>{}, at + pixels)](int64_t i)
                               FASTREG_LAMBDA { put(at + i, x(i)); });
  }
}

void augment_images(const Band& a, int64_t begin, int64_t end) {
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
      if constexpr (sizeof(T) < 8) normalize<T>(a, image, is_mixed ? *mixed : own, end);
    });
    if (partner) std::swap(own, *partner);
  }
}

// Bands have whole vectors, and so keep the alignment of their image.
int64_t band_height(const Augment& a) {
  constexpr int64_t kValues = 1 << 15;
  const auto needs_all = [](const Draw& d) { return d.warps() || d.contrast != 1; };
  const int64_t bands = a.channels * a.height * a.width / kValues;
  const int64_t fewest =
      a.count < 8 ? 2 : 8;  // a batch gains only once an image outgrows the cache
  if (bands < fewest || std::any_of(a.draws, a.draws + a.count, needs_all)) return a.height;
  return round_up(ceil_div(a.height, bands), kWidth<float>);
}

}  // namespace

void augment(const Augment& a, Context&) {
  const int64_t height = band_height(a);
  const int64_t bands = ceil_div(a.height, height);
  const int64_t grain = std::max<int64_t>(kGrain / (a.channels * height * a.width), 1);
  // One band of all images after another, so that each image's partner is the one just done.
  parallel_for(bands * a.count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t k = begin / a.count; k * a.count < end; ++k) {
      Band band{a, k * height, a.height};
      band.height = std::min(height, a.height - band.top);
      augment_images(band, std::max<int64_t>(begin - k * a.count, 0),
                     std::min(end - k * a.count, a.count));
    }
    finish_stores();
  });
}

}  // namespace fastreg::cpu
