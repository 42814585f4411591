// A sum of squares whose root is finite whenever a double can hold it.
#pragma once

#include "common/math.h"

namespace fastreg {

// After a multiplication by this, thousands of squares of any finite A add up without overflow.
template <class A>
inline constexpr A kShrink = sizeof(A) == sizeof(float) ? 0x1p-72 : 0x1p-600;

struct Squares {
  double plain;
  double shrunk;  // of the numbers times kShrink<double>; it counts only if `plain` has overflowed

  // From sums that were taken in A: of some numbers' squares, and the same after kShrink<A>. The
  // second is looked at only if the first is not finite.
  template <class A>
  static FASTREG_INLINE Squares of(double plain, double shrunk) {
    const bool finite = plain < HUGE_VAL;
    if (!finite && sizeof(A) == sizeof(double)) return {plain, shrunk};
    constexpr double kGrow = 1.0 / kShrink<A>;
    const double sum = finite ? plain : shrunk * kGrow * kGrow;
    return {sum, sum * kShrink<double> * kShrink<double>};
  }

  FASTREG_INLINE void operator+=(Squares other) {
    plain += other.plain;
    shrunk += other.shrunk;
  }

  FASTREG_INLINE double norm() const {
    return plain < HUGE_VAL ? std::sqrt(plain) : std::sqrt(shrunk) * (1 / kShrink<double>);
  }
};

}  // namespace fastreg
