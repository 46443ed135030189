// Exponentials and hyperbolic functions, from the parts in exponential.h.
#pragma once

#include "custom/elementary/library.h"
#include "ops/math/exponential.h"

namespace jaxops::math {
namespace internal {

// The k of 2^t = 2^k 2^f. It stops at the largest exponent, and f grows instead. The polynomial's
// terms are positive, so the product then overflows just where it should.
template <class V>
JAXOPS_INLINE V exponent_of_power(V t) {
  return whole_part(min(splat<V>(FormatOf<V>::kBias + 0.5), t));
}

// 2 to this power flushes to 0.
template <class V>
inline constexpr ScalarOf<V> kVanishing = 0.25 - FormatOf<V>::kBias;

// 2^(t + low), for a small `low`.
template <class V>
JAXOPS_INLINE V exp2_of_sum(V t, V low) {
  t = max(splat<V>(kVanishing<V>), t);
  const V k = exponent_of_power(t);
  return exp2_parts(k, t - k + low);
}

// 2^k (1 + excess). The excess lies around 0, so that subtracting 1 cancels nothing.
template <class V>
struct Centred {
  V k, excess;
};

// exp(x + low), for an x within or near the exponential's range, and a small `low`.
template <class V>
JAXOPS_INLINE Centred<V> centred_exp(V x, V low = -V{}) {
  using T = ScalarOf<V>;
  const V k = add_multiple(splat<V>(kRounder<V>), x, kLog2E) - kRounder<V>;
  const V r = add_multiple(x, k, -Ln2<T>::kHigh) + add_multiple(low, k, -Ln2<T>::kLow);
  return {k, fma(exp_tail(r), r * r, r)};
}

// (exp(x) - 1) / 4, which is finite wherever sinh is.
template <class V>
JAXOPS_INLINE V quarter_expm1(V x) {
  const auto [k, excess] = centred_exp(min(splat<V>((FormatOf<V>::kBias + 2.25) * kLn2), x));
  const V scale = power_of_two(k - 2);
  return fma(scale, excess, scale - ScalarOf<V>(0.25));
}

// exp(-x) is lost beside 1 from here on.
template <class V>
inline constexpr ScalarOf<V> kSaturated = 40;

// y, or x where that is so small that y would round to it, unless a step underflows.
template <class V>
JAXOPS_INLINE V unless_tiny(V x, V y) {
  return abs(x) < FormatOf<V>::kEpsilon / 4 ? x : y;
}

}  // namespace internal

template <OnCpu V>
JAXOPS_INLINE V exp(V x) {
  using namespace internal;
  using T = ScalarOf<V>;
  x = max(splat<V>(kVanishing<V> * kLn2), x);
  const V k = exponent_of_power(x * T(kLog2E));
  if constexpr (kFuses<V>) {
    using Parts = Log2EParts<T>;
    return exp2_parts(k, add_multiple(add_multiple(-k, x, Parts::k0), x, Parts::k1));
  } else {
    return exp2_parts(k, (x - k * Ln2<T>::kHigh - k * Ln2<T>::kLow) * T(kLog2E));
  }
}

template <OnCpu V>
JAXOPS_INLINE V exp2(V x) {
  return internal::exp2_of_sum(x, -V{});
}

template <OnCpu V>
JAXOPS_INLINE V expm1(V x) {
  using namespace internal;
  return unless_tiny(x, 4 * quarter_expm1(max(splat<V>(-kSaturated<V>), x)));
}

// Where the exponential overflows, the result is subnormal.
template <class V>
JAXOPS_INLINE V logistic(V x) {
  return 1 / (1 + exp(-x));
}

// (e + e / (e + 1)) / 2, for e = expm1(|x|).
template <OnCpu V>
JAXOPS_INLINE V sinh(V x) {
  using namespace internal;
  const V q = quarter_expm1(abs(x));
  return unless_tiny(x, times_sign(add_multiple(q + q, q / (q + ScalarOf<V>(0.25)), 0.5), x));
}

template <OnCpu V>
JAXOPS_INLINE V cosh(V x) {
  const V half = internal::add_multiple(splat<V>(0.5), internal::quarter_expm1(abs(x)), 2);
  return half + ScalarOf<V>(0.25) / half;
}

// e / (e + 2), for e = expm1(2 |x|).
template <OnCpu V>
JAXOPS_INLINE V tanh(V x) {
  using namespace internal;
  const auto [k, excess] = centred_exp(min(splat<V>(kSaturated<V>), 2 * abs(x)));
  const V scale = power_of_two(k), e = fma(scale, excess, scale - 1);
  return times_sign(e / (e + 2), x);
}

}  // namespace jaxops::math
