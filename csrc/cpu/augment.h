// What the files of the augmentation kernel share.
#pragma once

#include "common/backend.h"
#include "cpu/memory.h"

namespace fastreg::cpu {

// The same call on some rows of each output image: `height` of them, from `top` on.
struct Band : Augment {
  int64_t top, full_height;
};

// One image's band, as a plane of floats for each channel. A vector may be stored that reaches a
// little before or after any plane.
class Picture {
 public:
  explicit Picture(const Band& a) : planes_(a.channels, a.height * a.width + 2 * kMargin) {}
  float* operator[](int64_t channel) const { return planes_[channel] + kMargin; }

 private:
  static constexpr int64_t kMargin = kWidth<float>;
  Scratch<float> planes_;
};

// `x` rounded down, within [low, high]. NaN gives `low`.
inline int64_t whole(float x, int64_t low, int64_t high) {
  return x >= high ? high : x > low ? static_cast<int64_t>(std::floor(x)) : low;
}

// Crops, flips and warps. It keeps working memory, so each thread needs its own.
class Geometry {
 public:
  explicit Geometry(const Band& a) : a_(a) {}
  void apply(int64_t image, const Picture& to);

 private:
  void warp(const Draw& draw, const Picture& picture);

  const Band& a_;
  std::unique_ptr<Vec<float, 4>[]> pixels_;
};

// Calls f(i) for whole Lanes, so the last reaches into the picture's margin.
template <class F>
FASTREG_INLINE void for_each_pixel(int64_t pixels, F f) {
  for (int64_t i = 0; i < pixels; i += kWidth<float>) f(i);
}

// Contrast needs the whole image in one band, as a warp does.
void adjust_colours(const Band& a, const Draw& d, const Picture& picture);

// Adds an image's Gaussian noise, and clips.
void add_noise(const Band& a, int64_t image, const Picture& picture);

}  // namespace fastreg::cpu
