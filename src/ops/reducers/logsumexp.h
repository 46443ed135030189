// Sums of exponentials, which are kept divided by exp(shift).
//
// The shift is within kShiftMargin of the largest logit so far, so that no term overflows and not
// all underflow. `exp` is the back end's exponential, which must be exactly 1 at 0.
#pragma once

#include <cmath>

#include "ops/reducers/sum.h"

namespace jaxops {

// A shift moves only when a logit passes it by this much. Each move rounds the sums, so sorted
// logits would otherwise pile up a rounding apiece.
inline constexpr float kShiftMargin = 1;

// The shift before any term. It is finite, so that exp(-inf - shift) is 0.
template <class T>
inline constexpr T kLeastShift = -(2 - Format<T>::kEpsilon) * (2 / Format<T>::kLeast);

template <class V>
JAXOPS_INLINE auto passes_shift(V peak, V shift) {
  return peak - shift > kShiftMargin;
}

// The shift that makes room for logits up to `peak`, and that of two states once they are merged.
template <class V>
JAXOPS_INLINE V shift_for(V peak, V shift) {
  return passes_shift(peak, shift) ? peak : shift;
}
template <class V>
JAXOPS_INLINE V merged_shift(V shift, V other) {
  return max(shift, other);
}

// What sums must be scaled by when their shift rises.
template <class V, class Exp>
JAXOPS_INLINE V rescaling(V from, V to, Exp exp) {
  return from == to ? splat<V>(1) : exp(from - to);
}

// Unlike a sum of weighted values, that of the weights keeps a NaN even if the factor is 0.
template <class V>
JAXOPS_INLINE Compensated<V> scaled_weights(Compensated<V> weights, V factor) {
  return {weights.total * factor, weights.rest * factor};
}

// One such sum. `Exp` is a type that calls the exponential.
template <class T, class Exp>
struct LogSum {
  T shift = kLeastShift<T>;
  Compensated<T> weights;

  // Returns the factor that the weights were scaled by.
  JAXOPS_INLINE T move_to(T to) {
    const T factor = rescaling(shift, to, Exp{});
    weights = scaled_weights(weights, factor), shift = to;
    return factor;
  }
  JAXOPS_INLINE void add(T logit) {
    if (passes_shift(logit, shift)) move_to(logit);
    weights.add(Exp{}(logit - shift));
  }
  JAXOPS_INLINE void merge(LogSum other) {
    move_to(merged_shift(shift, other.shift)), other.move_to(shift);
    weights.merge(other.weights);
  }
};

// The logsumexp, and the mean of values that sum to `sum`. With no terms they are -inf and 0.
template <class T>
JAXOPS_INLINE T log_total(T shift, T total) {
  return shift == infinity<T>() ? shift : shift + std::log(total);
}
template <class T>
JAXOPS_INLINE T mean_of(T sum, T total) {
  return total == 0 ? T{} : sum / total;
}

}  // namespace jaxops
