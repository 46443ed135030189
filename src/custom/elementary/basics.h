// What the elementary functions share: kinds of lane type, and sums and products without error.
#pragma once

#include "common/lanes.h"

namespace jaxops::math {

template <class V>
concept Vector = sizeof(V) > sizeof(ScalarOf<V>);
// A function with this constraint gives way to CUDA's, which library.h names.
template <class V>
concept OnCpu =
#ifdef __CUDACC__
    false;
#else
    true;
#endif

namespace internal {

// Whether `fma` is sure to round only once.
template <class V>
inline constexpr bool kFuses =
#if defined(__CUDA_ARCH__) || defined(__FMA__)
    true;
#elif defined(__aarch64__)
    Vector<V>;
#else
      false;
#endif

// c + a b, where b is a constant.
template <class V>
JAXOPS_INLINE V add_multiple(V c, V a, ScalarOf<V> b) {
  return fma(a, splat<V>(b), c);
}

// high + low, with about twice the precision of either.
template <class V>
struct Extended {
  V high, low;
};

// For |a| >= |b|, or a = 0.
template <class V>
JAXOPS_INLINE Extended<V> exact_sum(V a, V b) {
  const V sum = a + b;
  return {sum, b - (sum - a)};
}

template <class V>
JAXOPS_INLINE Extended<V> exact_product(V a, V b) {
  const V product = a * b;
  if constexpr (kFuses<V>) {
    return {product, fma(a, b, -product)};
  } else {  // Dekker's, with halves that are cut by a mask, which cannot overflow.
    constexpr auto kUpper = ~typename FormatOf<V>::Bits{} << (FormatOf<V>::kMantissa / 2 + 1);
    const V a1 = bit_cast<V>(to_bits(a) & kUpper), a2 = a - a1;
    const V b1 = bit_cast<V>(to_bits(b) & kUpper), b2 = b - b1;
    return {product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2};
  }
}

template <class V>
JAXOPS_INLINE Extended<V> operator*(Extended<V> a, V b) {
  const Extended<V> product = exact_product(a.high, b);
  return {product.high, fma(a.low, b, product.low)};
}
template <class V>
JAXOPS_INLINE Extended<V> operator*(Extended<V> a, Extended<V> b) {
  const Extended<V> product = a * b.high;
  return {product.high, fma(a.high, b.low, product.low)};
}

}  // namespace internal
}  // namespace jaxops::math
