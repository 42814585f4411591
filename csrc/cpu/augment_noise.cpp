// A pixel's counter gives four channels their noise, by two Box-Muller transforms.
#include "cpu/augment.h"
#include "cpu/philox.h"

namespace fastreg::cpu {
namespace {

using V = Lanes<float>;
using Integers = Vec<int32_t>;

FASTREG_INLINE V uniform(const uint32_t* words) {  // in (0, 1)
  return from_vectors<float>([words](int lane) FASTREG_LAMBDA {
    Vec<uint32_t> v;
    std::memcpy(&v, words + lane, sizeof v);
    return (__builtin_convertvector(Integers(v >> 9), Vec<float>) + 0.5f) * 0x1p-23f;
  });
}

// sqrt(-2 ln(u)), with u = 2^n (1 + r) and 1 + r within a factor of sqrt(2) of 1.
FASTREG_INLINE V radius(V u) {
  constexpr int32_t kLeast = std::bit_cast<int32_t>(static_cast<float>(kSqrtHalf));
  const auto exponent = [](Vec<float> v) FASTREG_LAMBDA { return (Integers(v) - kLeast) >> 23; };
  const V n = vectorwise(
      [=](auto v) FASTREG_LAMBDA { return __builtin_convertvector(exponent(v), Vec<float>); }, u);
  const V r =
      vectorwise([=](auto v)
                     FASTREG_LAMBDA { return Vec<float>(Integers(v) - exponent(v) * (1 << 23)); },
                 u) -
      1;
  const V square = madd(n, splat<V>(-1.38629436f),
                        r * horner(r, -0.17487891f, 0.287546605f, -0.298981905f, 0.331213921f,
                                   -0.399139553f, 0.500043094f, -0.666683674f, 0.999999762f, -2.f));
  return Math<V>::sqrt(square);
}

// sin(2 pi t), for t within [-1/4, 1/4].
FASTREG_INLINE V sine(V t) {
  return t * horner(t * t, 39.7607231f, -76.5812836f, 81.602478f, -41.3416824f, 6.28318548f);
}

}  // namespace

void add_noise(const Band& a, int64_t image, const Picture& picture) {
  constexpr int kStep = kBatch * kLanes<uint32_t>;
  constexpr int kBlock = 8 * kStep;
  const int64_t pixels = a.height * a.width;
  const int64_t before = (image * a.full_height + a.top) * a.width;
  const V sigma = splat<V>(a.draws[image].noise);
  const auto add = [sigma](float* x, V z)
                       FASTREG_LAMBDA { store(x, unit(madd(z, sigma, load(x)))); };
  alignas(V) uint32_t words[4][kBlock];
  for (int64_t first = 0; first < a.channels; first += 4) {
    const Key key{a.noise_key->seed, a.noise_key->stream + first / 4};
    for (int64_t start = 0; start < pixels; start += kBlock) {
      const int64_t length = std::min<int64_t>(kBlock, pixels - start);
      for (int64_t i = 0; i < length; i += kStep) {
        Words<Vec<uint32_t>> random[kBatch];
        draw_words(key, before + start + i, random);
        FASTREG_UNROLL
        for (int k = 0; k < 4 * kBatch; ++k) {
          std::memcpy(&words[k % 4][i + k / 4 * kLanes<uint32_t>], &random[k / 4].w[k % 4],
                      kVectorBytes);
        }
      }
      for (int64_t c = first; c < std::min(first + 4, a.channels); c += 2) {
        float* const x = picture[c] + start;
        float* const y = c + 1 < a.channels ? picture[c + 1] + start : nullptr;
        for (int64_t i = 0; i < length; i += kWidth<float>) {
          const V size = radius(uniform(words[c - first] + i));
          const V t = 0.5f - uniform(words[c - first + 1] + i);  // from half a turn, backwards
          add(x + i, size * sine(Math<V>::larger(t, -t) - 0.25f));
          if (y) add(y + i, size * sine(clamp(t, -0.5f - t, 0.5f - t)));
        }
      }
    }
  }
}

}  // namespace fastreg::cpu
