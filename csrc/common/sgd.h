// The rule of SGD. optimizer.h says what a rule is.
#pragma once

#include "common/optimizer.h"

namespace fastreg {

struct Sgd {
  struct Options : StepOptions {
    double momentum, dampening;
    bool nesterov;
  };
  struct Corrections {};

  static constexpr int kMoments = 1;  // the momentum buffer
  static constexpr bool kWideMoments = false;
  static constexpr bool kCountsSteps = false;
  static constexpr bool kHasCommonForm = true;

  static FASTREG_INLINE bool is_common(const Options& o, bool first) {
    return !(first && o.momentum != 0) && o.dampening == 0;
  }

  template <class V>
  struct Formula {
    typename Math<V>::Scalar momentum, intake;
    bool has_momentum, first, nesterov;

    FASTREG_INLINE Formula(const Options& o, bool first, Corrections)
        : momentum(o.momentum),
          intake(1 - o.dampening),
          has_momentum(o.momentum != 0),
          first(first),
          nesterov(o.nesterov) {}

    FASTREG_INLINE bool uses(int) const { return has_momentum; }

    template <bool kCommon>
    FASTREG_INLINE V direction(V g, V (&moments)[kMoments]) const {
      if (!has_momentum) return g;
      V& buffer = moments[0];
      buffer = !kCommon && first ? g : madd(buffer, splat<V>(momentum), kCommon ? g : g * intake);
      return nesterov ? madd(buffer, splat<V>(momentum), g) : buffer;
    }
  };
};

}  // namespace fastreg
