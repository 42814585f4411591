#include <numbers>

#include "cpu/augment.h"
#include "cpu/shuffle.h"

namespace fastreg::cpu {
namespace {

using V = Vec<float>;
constexpr int W = kLanes<float>;

// A whole vector is quicker than part of one, so this stops only at the end of the batch, and
// looks for that only if kNearEnd.
template <bool kNearEnd, class T>
FASTREG_INLINE V load_pixels(const T* batch, int64_t i, int64_t size) {
  const int count = kNearEnd ? std::clamp<int64_t>(size - i, 0, W) : W;
  const T* const from = batch + (kNearEnd ? std::min(i, size) : i);
  if constexpr (std::is_same_v<T, uint8_t>) {
    Vec<uint8_t, W> bytes{};
    if (count == W) [[likely]] {
      std::memcpy(&bytes, from, W);
    } else {
      decltype(bytes) part{};
      std::memcpy(&part, from, count);
      bytes = part;
    }
#if defined(CPU_CAPABILITY_AVX512)
    const auto words = Vec<int32_t>(_mm512_cvtepu8_epi32(__m128i(bytes)));
#elif defined(CPU_CAPABILITY_AVX2)
    const auto words =
        Vec<int32_t>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(cast_bits<int64_t>(bytes))));
#else
    const auto words = __builtin_convertvector(bytes, Vec<int32_t>);
#endif
    return __builtin_convertvector(words, V) * (1.f / 255);
  } else {
    return count == W ? load_as<V>(from, W) : load_as<V>(from, count);
  }
}

// The part of a crop that lies within the image, as rows. A flipped one is written backwards, from
// its last row on.
struct Window {
  int64_t rows, length;
  int64_t from;   // the first row that is written, in a plane of the source
  int64_t first;  // where the window starts in a plane of the picture

  Window(const Band& a, const Draw& draw) {
    const int64_t top = whole(draw.top, -a.full_height, a.source_height) + a.top;
    const int64_t left = whole(draw.left, -a.width, a.source_width);
    const int64_t y0 = std::max<int64_t>(-top, 0);
    const int64_t y1 = std::min(a.height, a.source_height - top);
    const int64_t x0 = std::max<int64_t>(-left, 0);
    const int64_t x1 = std::min(a.width, a.source_width - left);
    const bool flip = draw.flip != 0;
    rows = y1 - y0;
    length = x1 - x0;
    from = ((flip ? y1 - 1 : y0) + top) * a.source_width + left + x0;
    first = y0 * a.width + (flip ? a.width - x1 : x0);
    if (!flip && length == a.width && length == a.source_width) {  // the rows are one run
      length *= rows;
      rows = 1;
    }
  }
};

template <class T, bool kInterleaved, bool kNearEnd, bool kFlip>
void crop(const Band& a, int64_t image, const Picture& to) {
  const Window w(a, a.draws[image]);
  const int64_t width = a.width;
  const int64_t pixels = a.height * width;
  if (w.rows <= 0 || w.length <= 0) {
    for (int64_t c = 0; c < a.channels; ++c) std::fill_n(to[c], pixels, 0.f);
    return;
  }
  const int64_t plane = a.source_height * a.source_width;
  const int64_t source_width = a.source_width;
  const T* const source = static_cast<const T*>(a.images.data) + image * a.channels * plane;
  const int64_t left_in_batch = (a.count - image) * a.channels * plane;
  const int64_t end = w.first + (w.rows - 1) * width + w.length;
  const int64_t last = (w.length - 1) / W * W;
  const Flags<V> last_lanes = lane_numbers<Flags<V>>() < static_cast<int32_t>(w.length - last);
  constexpr int kStep = kInterleaved ? 3 : 1;
  constexpr int kDirection = kFlip ? -1 : 1;

  for (int64_t c = 0; c < a.channels; c += kStep) {
    float* const planes[3] = {to[c], to[c + kStep / 2], to[c + kStep - 1]};
    for (int k = 0; k < kStep; ++k) {
      std::fill(planes[k], planes[k] + w.first, 0.f);
      std::fill(planes[k] + end, planes[k] + pixels, 0.f);
    }
    int64_t from = c * plane + w.from * kStep;
    int64_t at = kFlip ? end - W : w.first;
    const auto put = [&](int channel, int64_t x, V v) FASTREG_LAMBDA {
      store(planes[channel] + at + kDirection * x, kFlip ? pick<W - 1, -1>(v, v) : v);
    };
    const auto copy = [&](int64_t x, bool is_last) FASTREG_LAMBDA {
      const auto part = [&](int j) FASTREG_LAMBDA {
        return load_pixels<kNearEnd>(source, from + x * kStep + j * W, left_in_batch);
      };
      const auto cut = [&](V v) FASTREG_LAMBDA { return is_last ? where(last_lanes, v, V{}) : v; };
      if constexpr (kInterleaved) {
        const auto [r, g, b] = deinterleave(part(0), part(1), part(2));
        put(0, x, cut(r));
        put(1, x, cut(g));
        put(2, x, cut(b));
      } else {
        put(0, x, cut(part(0)));
      }
    };
    // A row's last vector spills zeros into padding, or into the row that is written next.
    for (int64_t rows = w.rows; true;
         from += kDirection * source_width * kStep, at += kDirection * width) {
      for (int64_t x = 0; x < last; x += W) copy(x, false);
      copy(last, true);
      if (--rows == 0) break;
      for (int64_t x = last + W; x < width; x += W) {
        put(0, x, V{});
        if (kInterleaved) {
          put(1, x, V{});
          put(2, x, V{});
        }
      }
    }
  }
}

template <class T, bool kInterleaved, bool kNearEnd>
void crop(const Band& a, int64_t image, const Picture& to) {
  if (a.draws[image].flip != 0) return crop<T, kInterleaved, kNearEnd, true>(a, image, to);
  crop<T, kInterleaved, kNearEnd, false>(a, image, to);
}

template <class T>
void crop(const Band& a, int64_t image, const Picture& to) {
  const bool near_end =
      (a.count - image - 1) * a.channels * a.source_height * a.source_width < 3 * W;
  if (near_end) return (a.interleaved ? crop<T, true, true> : crop<T, false, true>)(a, image, to);
  (a.interleaved ? crop<T, true, false> : crop<T, false, false>)(a, image, to);
}

}  // namespace

void Geometry::apply(int64_t image, const Picture& to) {
  if (a_.bytes) {
    crop<uint8_t>(a_, image, to);
  } else {
    Types::with(a_.images.dtype, [&]<class T>(T) {
      if constexpr (sizeof(T) < 8) crop<T>(a_, image, to);
    });
  }
  if (a_.draws[image].warps()) warp(a_.draws[image], to);
}

// Bilinear sampling. Gathers are slow, so up to four channels are first put side by side: a tap is
// then one load. A border of zeros around them saves all tests for the edge.
void Geometry::warp(const Draw& draw, const Picture& picture) {
  using Pixel = Vec<float, 4>;
  const int64_t height = a_.height;
  const int64_t width = a_.width;
  const int64_t pitch = width + 3;
  const int64_t origin = pitch + 1;
  if (!pixels_) pixels_.reset(new Pixel[(height + 3) * pitch]());
  Pixel* const pixels = pixels_.get() + origin;
  const double angle = draw.angle * std::numbers::pi / 180;
  const float cos = std::cos(angle) / draw.scale;
  const float sin = std::sin(angle) / draw.scale;
  const float centre_x = (width - 1) / 2.f;
  const float centre_y = (height - 1) / 2.f;

  for (int64_t first = 0; first < a_.channels; first += 4) {
    const int count = std::min<int64_t>(a_.channels - first, 4);
    float* planes[4];
    for (int c = 0; c < 4; ++c) planes[c] = picture[first + std::min(c, count - 1)];
    for (int64_t y = 0; y < height; ++y) {
      int64_t x = 0;
      for (; x + 4 <= width; x += 4) {
        Pixel block[4];
        FASTREG_UNROLL
        for (int c = 0; c < 4; ++c)
          std::memcpy(&block[c], planes[c] + y * width + x, sizeof(Pixel));
        transpose(block);
        FASTREG_UNROLL
        for (int k = 0; k < 4; ++k) pixels[y * pitch + x + k] = block[k];
      }
      for (int64_t i = y * width + x; x < width; ++x, ++i) {
        pixels[y * pitch + x] = Pixel{planes[0][i], planes[1][i], planes[2][i], planes[3][i]};
      }
    }

    for (int64_t y = 0; y < height; ++y) {
      const float dy = y - centre_y - draw.translate_y;
      for (int64_t x = 0; x < width; x += W) {
        const V dx = lane_numbers<V>() + (x - centre_x - draw.translate_x);
        // The cell before a coordinate, and how far into it. NaN lands in the border.
        const auto locate = [](V at, float size) FASTREG_LAMBDA {
          at = at > -1 ? at : splat<V>(-1);
          at = at < size ? at : splat<V>(size);
          const auto cell = __builtin_convertvector(at + 1, Vec<int32_t>) - 1;
          return std::pair(cell, at - __builtin_convertvector(cell, V));
        };
        const auto [column, across] =
            locate(madd(dx, splat<V>(cos), splat<V>(sin * dy + centre_x)), width);
        const auto [row, down] =
            locate(madd(dx, splat<V>(-sin), splat<V>(cos * dy + centre_y)), height);
        int32_t offsets[W];
        float rights[W], downs[W];
        const auto offset = row * static_cast<int32_t>(pitch) + column;
        std::memcpy(offsets, &offset, sizeof offset);
        store(rights, across);
        store(downs, down);

        for (int l = 0; l < std::min<int64_t>(W, width - x); l += 4) {
          Pixel block[4];
          FASTREG_UNROLL
          for (int k = 0; k < 4; ++k) {
            const Pixel* above = pixels + offsets[l + k];
            const Pixel* below = above + pitch;
            const Pixel upper = above[0] + (above[1] - above[0]) * rights[l + k];
            const Pixel lower = below[0] + (below[1] - below[0]) * rights[l + k];
            block[k] = upper + (lower - upper) * downs[l + k];
          }
          transpose(block);
          FASTREG_UNROLL
          for (int c = 0; c < 4; ++c) {  // any excess is overwritten by the next row
            if (c < count) std::memcpy(planes[c] + y * width + x + l, &block[c], sizeof(Pixel));
          }
        }
      }
    }
  }
}

}  // namespace fastreg::cpu
