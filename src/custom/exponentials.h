// The CPU's float32 exponentials and logarithms. A call to the C library would keep a loop from
// being vectorised; these have no calls, tables or branches. They work in float64, where plain
// Taylor series are enough, and are within 0.52 ulp.
#pragma once

#include "custom/real.h"

namespace jaxops::custom {
namespace internal {

// Adding this leaves a number's nearest integer in the low bits of the mantissa.
inline constexpr double kRounder = 0x1.8p52;

// first + x (second + x (...)).
JAXOPS_INLINE double polynomial(double, double last) { return last; }
template <class... Rest>
JAXOPS_INLINE double polynomial(double x, double first, double second, Rest... rest) {
#if defined(__FMA__) || defined(__FP_FAST_FMA)
  return __builtin_fma(polynomial(x, second, rest...), x, first);
#else
  return polynomial(x, second, rest...) * x + first;
#endif
}

// exp(x) - offset, from exp(x) = 2^k exp(r) with |r| <= ln(2) / 2. The next term is 6e-10 r.
JAXOPS_INLINE double exp_minus(double x, double offset) {
  x = x < -110 ? -110 : x;  // Beyond these, float32 has only 0 and infinity.
  x = x > 110 ? 110 : x;
  const double rounded = x * (1 / kLn2) + kRounder, r = x - (rounded - kRounder) * kLn2;
  const double scale = bit_cast<double>((bit_cast<uint64_t>(rounded) + 1023) << 52);
  const double series =
      polynomial(r, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320);
  return polynomial(scale * r, scale - offset, series);
}

// With x = 2^k m and m within a factor of sqrt(2) of 1, log(m) = 2 atanh(s) for
// s = (m - 1) / (m + 1). The next term is 5e-11 of it.
JAXOPS_INLINE double logarithm(double x) {
  const uint64_t one = bit_cast<uint64_t>(1.0), bits = bit_cast<uint64_t>(x);
  const uint64_t exponent = (bits + (one - bit_cast<uint64_t>(0.7071067811865476))) >> 52;
  const double k = bit_cast<double>(exponent + bit_cast<uint64_t>(kRounder)) - (kRounder + 1023);
  const double m = bit_cast<double>(bits - (exponent << 52) + one), s = (m - 1) / (m + 1);
  const double result =
      k * kLn2 + s * polynomial(s * s, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11);
  const double infinity = __builtin_huge_val();
  const double special = x == 0 ? -infinity : x < 0 ? __builtin_nan("") : x;
  return x > 0 && x < infinity ? result : special;
}

}  // namespace internal

JAXOPS_INLINE float exp(float x) { return internal::exp_minus(x, 0); }
JAXOPS_INLINE float exp2(float x) { return internal::exp_minus(x * internal::kLn2, 0); }
JAXOPS_INLINE float expm1(float x) { return __builtin_copysignf(internal::exp_minus(x, 1), x); }

JAXOPS_INLINE float log(float x) { return internal::logarithm(x); }
JAXOPS_INLINE float log2(float x) { return internal::logarithm(x) * (1 / internal::kLn2); }
JAXOPS_INLINE float log10(float x) { return internal::logarithm(x) * (1 / internal::kLn10); }
// Where 1 + x would round even in float64, the result rounds to x.
JAXOPS_INLINE float log1p(float x) {
  const float result = internal::logarithm(1.0 + x);
  return __builtin_fabsf(x) < 0x1p-25f ? x : result;
}

JAXOPS_INLINE float sinh(float x) {
  const double e = internal::exp_minus(__builtin_fabsf(x), 1);
  return __builtin_copysignf((e + e / (e + 1)) / 2, x);
}
JAXOPS_INLINE float cosh(float x) {
  const double e = internal::exp_minus(x, 0);
  return (e + 1 / e) / 2;
}
JAXOPS_INLINE float tanh(float x) {
  const double e = internal::exp_minus(2.0 * __builtin_fabsf(x), 1);
  return __builtin_copysignf(e / (e + 2), x);
}

}  // namespace jaxops::custom
