// Logarithms, exponentials and powers for any lane type, without tables or branches.
#pragma once

#include "common/lanes.h"
#include "ops/polynomials.h"

namespace jaxops {

inline constexpr double kLn2 = 0.6931471805599453, kLog2E = 1.4426950408889634;

// Adding this leaves a number's nearest integer in the low bits of the mantissa.
template <class V>
inline constexpr ScalarOf<V> kRounder = 1.5 / FormatOf<V>::kEpsilon;

// An integer k with x - k in [0, 1].
template <class V>
JAXOPS_INLINE V whole_part(V x) {
  if constexpr (requires { Lanes<V>::floor(x); }) {
    return Lanes<V>::floor(x);
  } else {
    return (x - ScalarOf<V>(0.5) + kRounder<V>)-kRounder<V>;
  }
}

// The value of a small unsigned integer. Few instruction sets convert 64-bit lanes directly.
template <class V>
JAXOPS_INLINE V from_integer(BitsOf<V> k) {
  return bit_cast<V>(k + to_bits(kRounder<V>)) - kRounder<V>;
}

// 2^k for an integer k from -bias, which gives 0, to bias + 1, which gives infinity.
template <class V>
JAXOPS_INLINE V power_of_two(V k) {
  return bit_cast<V>(to_bits(k + (kRounder<V> + FormatOf<V>::kBias)) << FormatOf<V>::kMantissa);
}

// 2^x for x in [0, 1].
template <class V>
JAXOPS_INLINE V exp2_fraction(V x) {
  return fma(exp2_tail(x), x, splat<V>(1));
}

// k ln 2 = k high + k low, where the first product is exact for any exponent k.
template <class T>
struct Ln2 {
  static constexpr T kHigh = sizeof(T) == 4 ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  static constexpr T kLow = sizeof(T) == 4 ? 1.4286068203094173e-06 : 1.9082149292705877e-10;
};

// A number as head * tail, where tail is a power of two that differs from 1 only where the number
// would underflow. A caller that has a large factor to apply multiplies by the tail last.
template <class V>
struct Tiny {
  V head, tail;
};

// exp(-a) for a >= 0.
template <class V>
JAXOPS_INLINE Tiny<V> exp_negative(V a) {
  using T = ScalarOf<V>;
  constexpr T kLeastExponent = 1 - Format<T>::kBias;
  const V x = -min(splat<V>(T((0.5 - 2 * kLeastExponent) * kLn2)), a);  // Here the tail is 0.
  const V k = whole_part(x * T(kLog2E));
  const V rest = fma(k, splat<V>(-Ln2<T>::kLow), fma(k, splat<V>(-Ln2<T>::kHigh), x));
  const V first = max(k, splat<V>(kLeastExponent + 1));
  const V second = max(k - first, splat<V>(kLeastExponent - 1));
  return {exp2_fraction(rest * T(kLog2E)) * power_of_two(first), power_of_two(second)};
}

// log(1 + e) / e for e in [0, 1], from log(1 + e) = 2 atanh(e / (2 + e)).
template <class V>
JAXOPS_INLINE V log1p_ratio(V e) {
  const V r = 1 / fma(e, splat<V>(0.5), splat<V>(1));
  const V s = e * r * ScalarOf<V>(0.5), z = s * s;
  return fma(atanh_tail(z), z * r, r);
}

// A base-2 logarithm in two parts, so that its error is that of the fraction at any magnitude.
template <class V>
struct Log2 {
  V whole, fraction;

  JAXOPS_INLINE Log2 operator-(Log2 other) const {
    return {whole - other.whole, fraction - other.fraction};
  }
};

// For a positive normal x = 2^whole m, with m within a factor of sqrt(2) of 1.
template <class V>
JAXOPS_INLINE Log2<V> log2_parts(V x) {
  using T = ScalarOf<V>;
  const auto lowest = to_bits(T(0.7071067811865476));
  const auto exponent = (to_bits(x) + (to_bits(T(1)) - lowest)) >> Format<T>::kMantissa;
  const V m = bit_cast<V>(to_bits(x) - (exponent << Format<T>::kMantissa) + to_bits(T(1)));
  const V s = (m - 1) / (m + 1), z = s * s, scaled = s * T(2 * kLog2E);
  return {from_integer<V>(exponent) - T(Format<T>::kBias),
          fma(short_atanh_tail(z), z * scaled, scaled)};
}

// An exponent, split so that `high` times the whole part of a logarithm is exact.
template <class T>
struct Exponent {
  T value, high, low;

  explicit Exponent(long double p) : value(p) {
    constexpr int kDropped = 12;  // The bits of a whole part, or of the difference of two.
    high = bit_cast<T>(to_bits(value) >> kDropped << kDropped);
    low = p - high;
  }
  long double exact() const { return static_cast<long double>(high) + low; }
};

// 2^(p log), or 0 or infinity outside the normal range.
template <class V>
JAXOPS_INLINE V exp2_product(Exponent<ScalarOf<V>> p, Log2<V> log) {
  constexpr ScalarOf<V> kBias = FormatOf<V>::kBias;
  const V high = log.whole * p.high;
  const V low = fma(log.whole, splat<V>(p.low), log.fraction * p.value);
  const V k = whole_part(high + low);
  return exp2_fraction((high - k) + low) *
         power_of_two(min(max(k, splat<V>(-kBias)), splat<V>(kBias + 1)));
}

// x^p for x >= 0 and p > 0.
template <class V>
JAXOPS_INLINE V pow(V x, Exponent<ScalarOf<V>> p) {
  const V power = exp2_product(p, log2_parts(x));
  return x < FormatOf<V>::kLeast ? V{} : x < infinity<V>() ? power : x;
}

template <int kPower, class V>
JAXOPS_INLINE V pow(V x) {
  if constexpr (kPower == 1) {
    return x;
  } else if constexpr (kPower % 2) {
    return pow<kPower - 1>(x) * x;
  } else {
    return pow<kPower / 2>(x * x);
  }
}

}  // namespace jaxops
