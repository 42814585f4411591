// BatchNorm's formulas for one channel. `A` is the arithmetic type: double for double input, else
// float. With d = x - mean_high:
//
//   z  = d * scale + shift
//   dx = g * scale + d * slope + offset
#pragma once

#include <cfloat>

#include "common/math.h"

namespace fastreg {

// Sums are taken around a pivot, so that a large mean costs no digits. The median of three samples
// is near the mean even beside an outlier, and is exact for a constant channel.
template <class A>
FASTREG_INLINE A median(A a, A b, A c) {
  return clamp(c, where(a < b, a, b), where(a < b, b, a));
}

// Where a channel's k-th sample is, after its first element: in different rows, and away from the
// corners of a plane.
FASTREG_INLINE int64_t sample_offset(int k, int64_t rows, int64_t row, int64_t inner) {
  return rows * (2 * k + 1) / 6 * row + inner * (2 * k + 3) / 11;
}

struct Moments {
  double pivot;
  double excess;  // mean - pivot
  double variance;

  // From the means of (x - pivot) and of its square.
  static FASTREG_INLINE Moments around(double pivot, double first, double second) {
    const double variance = second - first * first;
    return {pivot, first, variance < 0 ? 0 : variance};
  }

  FASTREG_INLINE double mean() const { return pivot + excess; }

  // The variance lost over four bits to cancellation: sum again, around mean().
  FASTREG_INLINE bool pivot_was_poor() const { return excess * excess > 16 * variance; }
};

// One channel's part of a row that ranks exchange; see CrossRankStatistics in backend.h.
struct CrossRankEntry {
  double count, first, second;

  static FASTREG_INLINE CrossRankEntry at(const double* rows, int64_t rank, int64_t size,
                                          int64_t c) {
    const double* const row = rows + 3 * rank * size + c;
    return {row[0], row[size], row[2 * size]};
  }

  FASTREG_INLINE void put(double* row, int64_t size, int64_t c) const {
    row[c] = count, row[size + c] = first, row[2 * size + c] = second;
  }

  // The count, mean and variance of all ranks' batches together.
  static FASTREG_INLINE CrossRankEntry merged(const double* rows, int64_t ranks, int64_t size,
                                              int64_t c) {
    double count = 0;
    double sum = 0;
    double spread = 0;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const CrossRankEntry e = at(rows, rank, size, c);
      count += e.count, sum += e.count * e.first;
    }
    if (count == 0) return {};
    const double mean = sum / count;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const CrossRankEntry e = at(rows, rank, size, c);
      spread += e.count * (e.second + (e.first - mean) * (e.first - mean));
    }
    return {count, mean, spread / count};
  }
};

// What the forward pass saves. The mean is two numbers: one float is off by 0.03 at 1e6.
template <class A>
struct Statistics {
  A mean_high, mean_low, invstd;

  static FASTREG_INLINE Statistics of(Moments m, double eps) {
    const A high = static_cast<A>(m.mean());
    return {high, static_cast<A>((m.pivot - high) + m.excess),
            static_cast<A>(1 / std::sqrt(m.variance + eps))};
  }

  FASTREG_INLINE A scale(A weight) const { return weight * invstd; }
  FASTREG_INLINE A shift(A weight, A bias) const { return bias - mean_low * scale(weight); }
};

template <class A>
struct ChannelGradient {
  A weight, bias, slope, offset;

  // From the sums of g and g * d. `share` is 1 / count, or 0 if the statistics are constants.
  static FASTREG_INLINE ChannelGradient of(Statistics<A> s, A scale, double sum_g, double sum_gd,
                                           double share) {
    const double weight = (sum_gd - s.mean_low * sum_g) * s.invstd;
    const double slope = -weight * share * s.invstd * scale;
    const double offset = -sum_g * share * scale - slope * s.mean_low;
    return {static_cast<A>(weight), static_cast<A>(sum_g), static_cast<A>(slope),
            static_cast<A>(offset)};
  }
};

FASTREG_INLINE double moving_average(double running, double batch, double momentum) {
  return (1 - momentum) * running + momentum * batch;
}

FASTREG_INLINE double largest_finite(DType dtype) {
  if (dtype == DType::Float16) return 65504;
  if (dtype == DType::BFloat16) return 0x1.fep127;
  return dtype == DType::Float32 ? FLT_MAX : DBL_MAX;
}

// Whether a running statistic would be finite in its dtype. One that is not never recovers.
template <class S>
FASTREG_INLINE bool is_storable(S value, S largest) {
  return std::fabs(value) <= largest;
}

}  // namespace fastreg
