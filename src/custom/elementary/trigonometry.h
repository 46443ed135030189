// Trigonometric functions, for any lane type of the CPU.
#pragma once

#include "cpu/vector_types.h"
#include "custom/elementary/basics.h"
#include "ops/math/exponential.h"

namespace jaxops::math {
namespace internal {

// Up to this angle, the parts of pi / 2 leave a remainder with all its bits, even next to a
// multiple. Without fusing, it is also where their multiples stop being exact.
template <class V>
inline constexpr ScalarOf<V> kLargestAngle =
    sizeof(ScalarOf<V>) == 4 ? (kFuses<V> ? 0x1p17 : 0x1p12) : (kFuses<V> ? 0x1p40 : 0x1p24);

// |x| = k pi / 2 + r. Since sin, cos and tan all start from this, a compiler finds it only once.
template <class V>
struct Quadrant {
  BitsOf<V> k;  // In the lowest bits.
  V r, sine, cosine;

  // The sign is that of bit 1 of `turns`.
  static JAXOPS_INLINE V signed_by(V y, BitsOf<V> turns) {
    return times_sign(y, bit_cast<V>(turns << (8 * sizeof(ScalarOf<V>) - 2)));
  }
  // SSE2 cannot compare 64-bit integers, so the mask comes from a subtraction.
  JAXOPS_INLINE V by_parity(V even, V odd) const {
    return bit_cast<V>(to_bits(even) ^ ((to_bits(even) ^ to_bits(odd)) & -(k & 1)));
  }
};

template <class V>
JAXOPS_INLINE Quadrant<V> quadrant(V x) {
  using T = ScalarOf<V>;
  const V shifted = add_multiple(splat<V>(kRounder<V>), abs(x), 1 / HalfPiParts<double>::k0);
  const V k = shifted - kRounder<V>;
  V r = abs(x);
  if constexpr (kFuses<V>) {
    using Parts = HalfPiParts<T>;
    r = add_multiple(add_multiple(add_multiple(r, k, -Parts::k0), k, -Parts::k1), k, -Parts::k2);
  } else {
    using Parts = ShortHalfPiParts<T>;
    r = r - k * Parts::k0 - k * Parts::k1 - k * Parts::k2 - k * Parts::k3;
  }
  const V z = r * r;
  return {to_bits(shifted), r, fma(sin_tail(z), z * r, r), fma(cos_tail(z), z, splat<V>(1))};
}

// These three are for angles up to kLargestAngle.
template <class V>
JAXOPS_INLINE V near_sin(V x) {
  const auto q = quadrant(x);
  return times_sign(q.signed_by(q.by_parity(q.sine, q.cosine), q.k), x);
}
template <class V>
JAXOPS_INLINE V near_cos(V x) {
  const auto q = quadrant(x);
  return q.signed_by(q.by_parity(q.cosine, q.sine), q.k + 1);
}
template <class V>
JAXOPS_INLINE V near_tan(V x) {
  const auto q = quadrant(x);
  return times_sign(q.by_parity(q.sine, -q.cosine) / q.by_parity(q.cosine, q.sine), x);
}

template <class V, class Function>
[[gnu::noinline, gnu::cold, gnu::const]] V redo_large_angles(V x, V y, Function function) {
  for (unsigned l = 0; l < sizeof x / sizeof x[0]; ++l) {
    if (abs(x[l]) > kLargestAngle<V>) y[l] = function(x[l]);
  }
  return y;
}

// y, but the C library's function of x in the lanes whose angle is too large for `quadrant`.
// Callers take that of the next wider type: next to a multiple of pi / 2, glibc's cos can err by 14
// ulp.
template <class V, class Function>
JAXOPS_INLINE V with_large_angles(V x, V y, Function function) {
  if constexpr (Vector<V>) {
    return cpu::bits_of(abs(x) > kLargestAngle<V>) ? redo_large_angles(x, y, function) : y;
  } else {
    return abs(x) > kLargestAngle<V> ? V(function(x)) : y;
  }
}

}  // namespace internal

template <class V>
JAXOPS_INLINE V sin(V x) {
  const auto far = [](auto a) { return sizeof a == 4 ? __builtin_sin(a) : __builtin_sinl(a); };
  return internal::with_large_angles(x, internal::near_sin(x), far);
}

template <class V>
JAXOPS_INLINE V cos(V x) {
  const auto far = [](auto a) { return sizeof a == 4 ? __builtin_cos(a) : __builtin_cosl(a); };
  return internal::with_large_angles(x, internal::near_cos(x), far);
}

template <class V>
JAXOPS_INLINE V tan(V x) {
  const auto far = [](auto a) { return sizeof a == 4 ? __builtin_tan(a) : __builtin_tanl(a); };
  return internal::with_large_angles(x, internal::near_tan(x), far);
}

}  // namespace jaxops::math
