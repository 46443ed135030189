// Rounding to whole numbers, and remainders. All are exact.
#pragma once

#include "custom/elementary/library.h"

namespace jaxops::math {

// From 1 / epsilon on, every number is whole.
template <class V>
JAXOPS_INLINE V round_even(V x) {
  constexpr ScalarOf<V> kWhole = 1 / FormatOf<V>::kEpsilon;
  const V a = abs(x);
  return times_sign(a < kWhole ? a + kWhole - kWhole : a, x);
}

template <class V>
JAXOPS_INLINE V floor(V x) {
  if constexpr (requires { Lanes<V>::floor(x); }) {
    return Lanes<V>::floor(x);
  } else {
    const V nearest = round_even(x);
    return nearest - (nearest > x ? splat<V>(1) : V{});
  }
}

template <class V>
JAXOPS_INLINE V ceil(V x) {
  return -floor(-x);
}

template <class V>
JAXOPS_INLINE V trunc(V x) {
  return times_sign(floor(abs(x)), x);
}

// Adding a full half would take the number just below 1/2 to 1.
template <class V>
JAXOPS_INLINE V round_away(V x) {
  constexpr ScalarOf<V> kBelowHalf = 0.5 - FormatOf<V>::kEpsilon / 4;
  return times_sign(floor(abs(x) + kBelowHalf), x);
}

template <Vector V>
[[gnu::noinline, gnu::const]] V fmod(V x, V y) {
  for (unsigned l = 0; l < sizeof x / sizeof x[0]; ++l) x[l] = fmod(x[l], y[l]);
  return x;
}

}  // namespace jaxops::math
