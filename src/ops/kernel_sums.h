// The arithmetic of a kernel sum, for one pair.
//
// With r = scale distance, a pair's weight is height(r) exp(logit - shift), where the logit is
// log_weight - r. A row's shift is within kShiftMargin of its largest logit, so that no weight
// overflows and not all underflow. The gradient divides the same weights by the same total: at a
// large scale that holds only if its logits have the very bits that the sum's had.
#pragma once

#include "ops/math.h"

namespace jaxops {

enum class Reduction {
  kLogSumExp,  // The logarithm of the sum of a row's weights.
  kSum,        // The weighted sum of the values. Its shift is 0.
  kMean,       // That, divided by the sum of the weights.
};

// A shift moves only when a logit passes it by this much. Each move rounds the sums, so sorted
// points would otherwise pile up a rounding apiece.
inline constexpr float kShiftMargin = 1;

// The shift of a row that has met no point. It is finite, so that exp(-inf - shift) is 0.
template <class T>
inline constexpr T kLeastShift = -(2 - Format<T>::kEpsilon) * (2 / Format<T>::kLeast);

// A point whose log-weight is -inf is absent, whatever its distance.
template <class V>
JAXOPS_INLINE V logit(V log_weight, V scale, V distance) {
  return log_weight == -infinity<V>() ? log_weight : fma(-scale, distance, log_weight);
}

// exp(x) to about 2 + |x| roundings, which is what a rounding of x costs. It flushes to 0.
template <class V>
JAXOPS_INLINE V exp_logit(V x) {
  using T = ScalarOf<V>;
  const V t = x * T(kLog2E);
  if constexpr (requires { Lanes<V>::fraction(t); }) {
    return Lanes<V>::times_whole_power(exp2_fraction(Lanes<V>::fraction(t)), t);
  } else {
    constexpr T kBias = Format<T>::kBias;
    const V bounded = min(splat<V>(kBias + T(1.25)), max(splat<V>(T(0.25) - kBias), t));
    const V k = whole_part(bounded);
    return exp2_fraction(bounded - k) * power_of_two(k);
  }
}

// height(r) = 1 + linear r + square r^2: 1 for the exponential kernel, and a Matérn polynomial.
template <class T>
struct Profile {
  T linear, square;

  JAXOPS_INLINE bool is_flat() const { return linear == 0; }

  template <class V>
  JAXOPS_INLINE V height(V r) const {
    r = capped(r);
    return fma(fma(splat<V>(square), r, splat<V>(linear)), r, splat<V>(1));
  }
  // height(r) - height'(r), so that a weight's derivative is -fall(r) exp(logit - shift).
  template <class V>
  JAXOPS_INLINE V fall(V r) const {
    r = capped(r);
    return fma(fma(splat<V>(square), r, splat<V>(linear - 2 * square)), r, splat<V>(1 - linear));
  }

 private:
  // Beyond this, only a row's nearest points have any weight, and their heights are all alike.
  template <class V>
  static JAXOPS_INLINE V capped(V r) {
    constexpr T kMost = 0x1p10 / Format<T>::kEpsilon;
    return r < kMost ? r : splat<V>(kMost);
  }
};

// A row's logsumexp, and its mean of values that sum to `sum`. A row without points has -inf and 0.
template <class T>
JAXOPS_INLINE T log_total(T shift, T total) {
  return shift == infinity<T>() ? shift : shift + std::log(total);
}
template <class T>
JAXOPS_INLINE T mean_of(T sum, T total) {
  return total == 0 ? T{} : sum / total;
}

}  // namespace jaxops
