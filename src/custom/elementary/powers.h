// Powers and roots, and the logarithms that share a power's extra bits.
#pragma once

#include "custom/elementary/exponentials.h"
#include "custom/elementary/logarithms.h"
#include "custom/elementary/rounding.h"

namespace jaxops::math {
namespace internal {

// log2(x) for a positive normal x, with the further 7 or 10 bits that a power's exponent takes.
// As in `log`, it comes from atanh(s) = s + s^3 (1/3 + s^2 tail), for s = (m - 1) / (m + 1).
template <class V>
JAXOPS_INLINE Extended<V> extended_log2(V x) {
  using T = ScalarOf<V>;
  using Third = ThirdParts<T>;
  using Log2E = Log2EParts<T>;
  const auto [k, m] = factor_out_exponent(x);
  const Extended<V> divisor = exact_sum(splat<V>(1), m);  // 1 has no smaller an exponent.
  const V inverse = 1 / divisor.high, s = (m - 1) * inverse;
  const Extended<V> back = divisor * s, square = exact_product(s, s);
  const V z = square.high, missing = (m - 1 - back.high - back.low) * inverse;

  const V tail = fma(long_atanh_tail(z), z, splat<V>(Third::k1));
  const Extended<V> rest = square * s * exact_sum(splat<V>(Third::k0), tail);
  Extended<V> half_log = exact_sum(s, rest.high);
  half_log.low += fma(missing, fma(z, z, z), missing) + rest.low;  // The slope is 1 / (1 - z).

  const auto fraction = half_log * Extended<V>{splat<V>(2 * Log2E::k0), splat<V>(2 * Log2E::k1)};
  const Extended<V> sum = exact_sum(k, fraction.high);
  return {sum.high, sum.low + fraction.low};
}

// 2^t. Little but the last sum rounds, so that a result that the format can hold is exact.
template <class V>
JAXOPS_INLINE V extended_exp2(Extended<V> t) {
  using Parts = Ln2Parts<ScalarOf<V>>;
  constexpr ScalarOf<V> kBeyond = 1.5 * FormatOf<V>::kBias;
  const V bounded = min(splat<V>(kBeyond), max(splat<V>(-kBeyond), t.high));
  const V k = nearest_integer(bounded), half = nearest_integer(k * ScalarOf<V>(0.5));
  const auto r =
      Extended<V>{splat<V>(Parts::k0), splat<V>(Parts::k1)} * exact_sum(bounded - k, t.low);
  const Extended<V> sum = exact_sum(splat<V>(1), r.high);
  const V rest = fma(exp_tail(r.high), r.high * r.high, fma(r.low, sum.high, sum.low));
  return (sum.high + rest) * power_of_two(half) * power_of_two(k - half);
}

// x^y, given 2^(y log2 |x|).
template <class V>
JAXOPS_INLINE V signed_power(V x, V y, V power) {
  using T = ScalarOf<V>;
  const V a = abs(x), half = y * T(0.5);
  const V size = ((a == 1) | (y == 0)) ? splat<V>(1) : power;
  const V if_whole = floor(half) == half ? size : times_sign(size, x);
  const auto negative = (x <= -Format<T>::kLeast) & (a < infinity<V>());
  const V otherwise = negative ? quiet_nan<V>() : size;
  return floor(y) == y ? if_whole : otherwise;
}

}  // namespace internal

// These two are exact at whole powers of their base.
template <class V>
JAXOPS_INLINE V log2(V x) {
  const auto log = internal::extended_log2(x);
  return internal::with_log_limits(x, log.high + log.low);
}

template <class V>
JAXOPS_INLINE V log10(V x) {
  using namespace internal;
  using Parts = Log10Of2Parts<ScalarOf<V>>;
  const auto log = extended_log2(x) * Extended<V>{splat<V>(Parts::k0), splat<V>(Parts::k1)};
  return with_log_limits(x, log.high + log.low);
}

template <class V>
JAXOPS_INLINE V pow(V x, V y) {
  using namespace internal;
  const V a = abs(x);
  Extended<V> log = extended_log2(a);
  log.high = with_log_limits(a, log.high);
  const Extended<V> t = log * y;
  // Far out of range, the low part is large or NaN.
  const V low = abs(t.high) < ScalarOf<V>(2 * FormatOf<V>::kBias) ? t.low : V{};
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    return signed_power(x, y, exp2_of_sum(t.high, low));
  } else {  // Users' kernels take this, and count on pow(10, 2) being 100.
    return signed_power(x, y, extended_exp2<V>({t.high, low}));
  }
}

// The processors' estimates differ between makers, and one Newton step from their 12 bits can leave
// over 3 ulp before any rounding.
template <class V>
JAXOPS_INLINE V rsqrt(V x) {
  return 1 / sqrt(x);
}

// A power of two keeps the larger square in range.
template <class V>
JAXOPS_INLINE V hypot(V x, V y) {
  constexpr ScalarOf<V> kFar = sizeof(ScalarOf<V>) == 4 ? 0x1p45 : 0x1p400;
  const V larger = max(abs(x), abs(y)), up = splat<V>(kFar * kFar), down = 1 / up;
  const V scale = larger > kFar ? down : larger < 1 / kFar ? up : splat<V>(1);
  const V a = x * scale, b = y * scale, length = sqrt(fma(a, a, b * b)) / scale;
  return ((abs(x) == infinity<V>()) | (abs(y) == infinity<V>())) ? infinity<V>() : length;
}

// Newton's step squares the error of the estimate, which is that of a few hundred roundings.
template <class V>
JAXOPS_INLINE V cbrt(V x) {
  constexpr ScalarOf<V> kThird = 1.0 / 3;
  const V a = abs(x), y = exp(log(a) * kThird);
  const V refined = internal::add_multiple(y, a / (y * y) - y, kThird);
  return times_sign(((y > 0) & (y < infinity<V>())) ? refined : y, x);
}

}  // namespace jaxops::math
