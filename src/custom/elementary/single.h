// Exponentials and logarithms of a float32 within 0.52 ulp. Rounding the float64 functions would do
// that too, but these find only the few further bits that it takes, and so save up to half the
// time.
#pragma once

#include "custom/elementary/powers.h"

namespace jaxops::math::single {

// For a positive normal x = 2^k m, log(m) = 2 atanh(s) with s = (m - 1) / (m + 1). The next term is
// 5e-11 of it.
JAXOPS_INLINE double short_log(double x) {
  const auto [k, m] = factor_out_exponent(x);
  const double s = (m - 1) / (m + 1);
  return fma(s, horner(s * s, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11), k * kLn2);
}
JAXOPS_INLINE float scaled_log(float x, double scale) {
  return internal::with_log_limits<float>(x, short_log(x) * scale);
}

JAXOPS_INLINE float log(float x) { return scaled_log(x, 1); }
JAXOPS_INLINE float log2(float x) { return scaled_log(x, kLog2E); }
JAXOPS_INLINE float log10(float x) { return scaled_log(x, kLog2E * Log10Of2Parts<double>::k0); }
// Where 1 + x would round even in float64, the result rounds to x.
JAXOPS_INLINE float log1p(float x) {
  return internal::unless_tiny(x, internal::with_log_limits<float>(1 + x, short_log(1.0 + x)));
}

JAXOPS_INLINE float exp(float x) { return exp2_minus(x * kLog2E, 0); }
JAXOPS_INLINE float exp2(float x) { return exp2_minus(x, 0); }
JAXOPS_INLINE float expm1(float x) { return __builtin_copysignf(exp2_minus(x * kLog2E, 1), x); }

JAXOPS_INLINE float sinh(float x) {
  const double e = exp2_minus(abs(x) * kLog2E, 1);
  return times_sign<float>((e + e / (e + 1)) / 2, x);
}
JAXOPS_INLINE float cosh(float x) {
  const double e = exp2_minus(x * kLog2E, 0);
  return (e + 1 / e) / 2;
}
JAXOPS_INLINE float tanh(float x) {
  const double e = exp2_minus(abs(x) * (2 * kLog2E), 1);
  return times_sign<float>(e / (e + 2), x);
}

// The exponent magnifies the logarithm's error, so that one has all of float64's bits.
JAXOPS_INLINE float pow(float x, float y) {
  return internal::signed_power<float>(x, y, exp2_minus(math::log<double>(abs(x)) * kLog2E * y, 0));
}

}  // namespace jaxops::math::single
