// The careful path: when a fast result cannot be trusted, and how either back end recomputes it.
#pragma once

#include "ops/metrics.h"

namespace jaxops {

template <class Metric, class V = typename Metric::Scalar>
using StateOf = Pack<V, Metric::kWidth>;

template <class Metric>
concept Differentiable = requires { Metric::kWeights; };

// A sum of powers of the differences, which can leave the range that its root is in.
template <class Metric>
concept SumOfPowers = requires(Metric metric) { metric.degree(); };

// Tells which sums of powers of d differences are free of overflow and underflow.
template <class T>
struct Trust {
  // In a sum this large, d terms that were flushed to zero are less than a rounding.
  T least_sum = 0;
  // Values that are zero or at least this large are equal, or differ by enough to have a non-zero
  // power. Between rows of such values a sum of 0 is exact, so that duplicates stay fast.
  T least_value = 0;

  template <class Metric>
  Trust(const Metric& metric, int64_t d) {
    if constexpr (SumOfPowers<Metric>) {
      least_sum = Format<T>::kLeast / Format<T>::kEpsilon * T(d);
      least_value = 4 / Format<T>::kEpsilon *
                    std::pow(Format<T>::kLeast, 1 / std::max<T>(metric.degree(), 1));
    }
  }

  // A NaN is trusted: the terms are not negative, so it can only have come from the rows.
  template <class V>
  JAXOPS_INLINE auto doubts(V sum) const {
    return (sum < least_sum) | (sum == infinity<V>());
  }
  template <class V>
  JAXOPS_INLINE auto is_tiny(V value) const {
    return (abs(value) < least_value) & (value != 0);
  }
};

// A metric on differences that are divided by the largest one, so that the sum is in [1, d].
template <class Metric>
struct Scaled : Metric {
  typename Metric::Scalar scale;

  template <class V>
  JAXOPS_INLINE void step(StateOf<Metric, V>& state, V a, V b) const {
    Metric::step(state, (a - b) / scale, V{});
  }
};

// The distance of one pair. reduce(metric) must return any metric's state over the pair's features.
template <SumOfPowers Metric, class Reduce>
JAXOPS_INLINE auto careful_distance(const Metric& metric, Reduce reduce) {
  using T = typename Metric::Scalar;
  const T scale = reduce(Chebyshev<T>{})[0];
  if (scale == 0 || !is_finite(scale)) return scale;
  return metric.rescale(metric.finish(reduce(Scaled<Metric>{metric, scale})), scale);
}

// One term of a derivative, for a cotangent or a tangent g. A zero g silences NaN and infinity in
// the rows, and a coincident pair silences them in g.
template <Differentiable Metric, class V>
JAXOPS_INLINE V careful_term(const Metric& metric, V g, V a, V b, V distance) {
  const V slope = metric.slope(a, b, distance);
  return g == 0 ? V{} : abs(slope) + distance == 0 ? V{} : g * slope;
}

}  // namespace jaxops
