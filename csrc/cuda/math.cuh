// The device's own ways to do arithmetic.
#pragma once

#include <bit>

#include "cuda/launch.cuh"

namespace fastreg {

template <>
struct Math<float> : ScalarMath<float> {
#if __CUDA_ARCH__ >= 800
  // One instruction and not two. `a` is a bound, and is never NaN where the result matters.
  static FASTREG_INLINE float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif

  // To two ulps, without the call that an exactly rounded quotient needs.
  static FASTREG_INLINE float divide(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fdividef(a, b);
#else
    return a / b;
#endif
  }

  // To an ulp, likewise.
  static FASTREG_INLINE float sqrt(float x) {
#ifdef __CUDA_ARCH__
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return std::sqrt(x);
#endif
  }

  // Half the instructions of erf, for the same absolute error.
  static FASTREG_INLINE float normal_cdf(float z) {
    const float tail = exp2(log2_normal_tail(std::fabs(z)));
    return z > 0 ? 1 - tail : tail;
  }

 private:
  // One instruction, since a subnormal result becomes zero.
  static FASTREG_INLINE float exp2(float x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return std::exp2(x);
#endif
  }
};

#ifdef __CUDA_ARCH__
template <>
struct Math<double> : ScalarMath<double> {
  // Inlined for a whole pack, this would take more registers than there are.
  static __host__ __device__ __noinline__ double normal_cdf(double z) {
    return ScalarMath::normal_cdf(z);
  }
};

// Written as a product of 64-bit numbers, each one gets an addition of zero from the compiler.
template <>
FASTREG_INLINE Product<uint32_t> multiply_wide(uint32_t a, uint32_t b) {
  Product<uint32_t> product;
  asm("{ .reg .b64 t; mul.wide.u32 t, %2, %3; mov.b64 {%0, %1}, t; }"
      : "=r"(product.low), "=r"(product.high)
      : "r"(a), "r"(b));
  return product;
}
#endif

}  // namespace fastreg

namespace fastreg::cuda {

// Hides from the compiler how `x` was made, so that it keeps the value in a register and does not
// work it out again at each use.
FASTREG_DEVICE uint32_t opaque(uint32_t x) {
#ifdef __CUDA_ARCH__
  asm volatile("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(x));
#endif
  return x;
}

// Divides numbers below 2^63 by a multiplication, since a GPU has no instruction for division. See
// Granlund and Montgomery, "Division by invariant integers using multiplication", 1994.
class Divisor {
 public:
  explicit Divisor(int64_t value = 1)
      : value_(value),
        shift_(std::bit_width(static_cast<uint64_t>(value - 1))),
        multiplier_((__uint128_t{1} << (63 + shift_)) / value + 1) {}

  FASTREG_INLINE int64_t value() const { return value_; }
  FASTREG_INLINE int64_t quotient(int64_t n) const {
    const __uint128_t product = __uint128_t{multiplier_} * (static_cast<uint64_t>(n) << 1);
    return static_cast<uint64_t>(product >> 64) >> shift_;
  }
  FASTREG_INLINE int64_t remainder(int64_t n) const { return n - quotient(n) * value_; }

 private:
  int64_t value_;
  int shift_;
  uint64_t multiplier_;
};

}  // namespace fastreg::cuda
