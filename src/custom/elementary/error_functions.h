// The error function, its complement and the shape of their slope.
#pragma once

#include "custom/elementary/exponentials.h"

namespace jaxops::math {
namespace internal {

// Here the 2^k of exp(-a^2) flushes to 0.
template <class V>
inline constexpr ScalarOf<V> kGaussianEnd = sizeof(ScalarOf<V>) == 4 ? 9.38 : 26.63;

// For a >= 0, erfc(a) = exp(-a^2) (1 + p) / (1 + 2 a), where p is below 0.3 and smooth in
// u = a / (a + 3) (after Shepherd and Laframboise, 1981). The roundings of a^2 and of the divisor
// are made up for in the exponential's argument.
template <class V>
JAXOPS_INLINE V positive_erfc(V a) {
  a = min(splat<V>(kGaussianEnd<V>), a);
  const V u = a / (a + 3), p = u * erfc_tail(add_multiple(splat<V>(-1), u, 2));
  const Extended<V> square = exact_product(a, a), divisor = exact_sum(splat<V>(1), a + a);
  const auto [k, excess] = centred_exp(-square.high, -square.low - divisor.low / divisor.high);
  return (1 + (p + fma(p, excess, excess))) / divisor.high * power_of_two(k);
}

}  // namespace internal

// exp(-x^2), without the error that rounding x^2 would bring.
template <class V>
JAXOPS_INLINE V gaussian(V x) {
  using namespace internal;
  const V a = min(splat<V>(kGaussianEnd<V>), abs(x));
  const Extended<V> square = exact_product(a, a);
  const auto [k, excess] = centred_exp(-square.high, -square.low);
  return (1 + excess) * power_of_two(k);
}

// In float32, u = n (1 - erfc^(1/n)) is close to a short polynomial for n = 4. Then u - u^2 / (2 n)
// halves n, and n = 1 gives erf. Such a step cancels nothing near 0, and damps errors near 1.
template <OnCpu V>
JAXOPS_INLINE V erf(V x) {
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    const V a = min(splat<V>(4), abs(x));               // Here it rounds to 1.
    constexpr float kUp = internal::kFuses<V> ? 1 : 8;  // Or a tiny product would flush.
    const V u = fma(erf_root_tail(a), a * kUp, a * kUp), v = fma(u * (-0.125f / kUp), u, u);
    return times_sign(fma(v * (-0.25f / kUp), v, v) / kUp, x);
  } else {
    const V a = abs(x);
    return times_sign(a < 1 ? a * (1 + erf_tail(a * a)) : 1 - internal::positive_erfc(a), x);
  }
}

// A GPU takes this too, since CUDA's can err by more than 4 ulp.
template <class V>
JAXOPS_INLINE V erfc(V x) {
  const V y = internal::positive_erfc(abs(x));
  return x < 0 ? 2 - y : y;
}

}  // namespace jaxops::math
