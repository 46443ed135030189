// Sums whose error does not grow with their length.
#pragma once

#include "common/lanes.h"

namespace jaxops {

// Kahan's step for blocks: adds `partial` to `total`, and leaves in `partial` what the addition
// rounded away, for the next block to start from.
template <class V>
JAXOPS_INLINE void carry(V& total, V& partial) {
  const V sum = total + partial;
  partial = is_finite(sum) ? partial - (sum - total) : V{};
  total = sum;
}

// A running sum of terms of type T, kept in float64.
template <class T>
struct Sum;

// Terms of float32 can neither overflow it nor lose bits that matter.
template <>
struct Sum<float> {
  double total = 0;

  JAXOPS_INLINE void add(double term) { total += term; }
  JAXOPS_INLINE double value() const { return total; }
};

template <>
struct Sum<double> {
  double total = 0, rest = 0;

  JAXOPS_INLINE void add(double term) { carry(total, rest += term); }
  JAXOPS_INLINE double value() const { return total + rest; }
};

}  // namespace jaxops
