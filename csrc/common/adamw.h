// The rule of AdamW. optimizer.h says what a rule is, and has the weight decay.
#pragma once

#include "common/optimizer.h"

namespace fastreg {

struct AdamW {
  struct Options : StepOptions {
    Setting beta1, beta2;
    double eps;
    bool amsgrad;
  };

  // The factors that undo the moments' start from zero.
  struct Corrections {
    double mean, deviation;
  };

  static constexpr int kMoments = 3;  // the mean, the mean square, and AMSGrad's largest one
  static constexpr bool kWideMoments = true;
  static constexpr bool kCountsSteps = true;
  static constexpr bool kHasCommonForm = false;  // beside a root and a quotient, tests are free

  // In double, since 1 - 0.999f is off by 1e-5 of itself.
  static FASTREG_INLINE Corrections corrections(const Options& o, double count) {
    return {.mean = 1 / (1 - std::pow(o.beta1.get(), count)),
            .deviation = 1 / std::sqrt(1 - std::pow(o.beta2.get(), count))};
  }

  template <class V>
  struct Formula {
    typename Math<V>::Scalar beta1, intake1, beta2, intake2, mean_factor, deviation_factor, eps;
    bool amsgrad;

    FASTREG_INLINE Formula(const Options& o, bool, Corrections corrections)
        : beta1(o.beta1.get()),
          intake1(1 - o.beta1.get()),
          beta2(o.beta2.get()),
          intake2(1 - o.beta2.get()),
          mean_factor(corrections.mean),
          deviation_factor(corrections.deviation),
          eps(o.eps),
          amsgrad(o.amsgrad) {}

    FASTREG_INLINE bool uses(int k) const { return k < 2 || amsgrad; }

    template <bool kCommon>
    FASTREG_INLINE V direction(V g, V (&moments)[kMoments]) const {
      auto& [mean, square, largest] = moments;
      mean = madd(mean, splat<V>(beta1), g * intake1);
      square = madd(g * intake2, g, square * beta2);  // g * g would overflow sooner
      V variance = square;  // choosing by `?:` would send the moments through the stack
      if (amsgrad) variance = largest = Math<V>::larger(largest, square);
      const V deviation = Math<V>::sqrt(variance);
      const V divisor = madd(deviation, splat<V>(deviation_factor), splat<V>(eps));
      return Math<V>::divide(mean * mean_factor, divisor);
    }
  };
};

}  // namespace fastreg
