// Dual numbers: a value and its tangent. A dual of duals carries a second derivative.
//
// A tangent of zero stays zero whatever slope it meets. So an argument that is not being
// differentiated adds nothing to a derivative, even where its own slope is infinite or NaN.
#pragma once

#include "common/lanes.h"
#include "custom/real.h"

namespace jaxops::custom {

template <class N>
struct Dual;

namespace internal {

// `a` in the lanes where a comparison of raw values holds, and `b` in the others. It drops no lane.
template <class Mask, class V>
JAXOPS_INLINE constexpr Real<V> choose(Mask mask, Real<V> a, Real<V> b) {
  return Real<V>::of(mask ? a.lanes : b.lanes);
}
template <class Mask, class N>
JAXOPS_INLINE constexpr Dual<N> choose(Mask mask, Dual<N> a, Dual<N> b) {
  return {choose(mask, a.value, b.value), choose(mask, a.tangent, b.tangent)};
}

template <class N>
JAXOPS_INLINE constexpr N unless_zero(N t, N result) {
  return choose(t.raw() == 0, N(0), result);
}

#ifndef __CUDACC__
// By a mask. GCC would merge the choices along a chain of tangents into several times the work.
template <class V>
  requires(Real<V>::kLanes == 1)
JAXOPS_INLINE constexpr Real<V> unless_zero(Real<V> t, Real<V> result) {
  using Bits = typename Format<V>::Bits;
  return __builtin_bit_cast(V, __builtin_bit_cast(Bits, result.lanes) & -Bits{t.lanes != 0});
}
#endif

// t s and t / s for a tangent t. In a dual of duals, the slope's own tangent counts as one too.
template <class V>
JAXOPS_INLINE constexpr Real<V> times(Real<V> t, Real<V> s) {
  return unless_zero(t, t * s);
}
template <class V>
JAXOPS_INLINE constexpr Real<V> over(Real<V> t, Real<V> s) {
  return unless_zero(t, t / s);
}
template <class N>
JAXOPS_INLINE constexpr Dual<N> times(Dual<N> t, Dual<N> s) {
  return {times(t.value, s.value),
          times(t.tangent, s.value) + unless_zero(t.value, times(s.tangent, t.value))};
}
template <class N>
JAXOPS_INLINE constexpr Dual<N> over(Dual<N> t, Dual<N> s) {
  const N q = over(t.value, s.value);
  return {q, over(t.tangent - unless_zero(q, times(s.tangent, q)), s.value)};
}

template <class V>
JAXOPS_INLINE bool is_zero(Real<V> a) {
  return a == 0;
}
template <class N>
JAXOPS_INLINE bool is_zero(Dual<N> a) {
  return is_zero(a.value) && is_zero(a.tangent);
}

}  // namespace internal

template <class N>
struct Dual {
  using Raw = typename N::Raw;
  using Scalar = typename N::Scalar;
  static constexpr int kLanes = N::kLanes, kOrder = N::kOrder + 1;

  N value, tangent;

  constexpr Dual() = default;
  template <Builtin U>
  JAXOPS_INLINE constexpr Dual(U number) : value(number) {}
  JAXOPS_INLINE constexpr Dual(N value, N tangent) : value(value), tangent(tangent) {}

  static JAXOPS_INLINE constexpr Dual of(Raw lanes) { return {N::of(lanes), 0}; }
  JAXOPS_INLINE constexpr Raw raw() const { return value.raw(); }

  // There is no conversion to float or double, which would drop the tangent in silence.
  JAXOPS_INLINE constexpr explicit operator bool() const { return bool(value); }
  template <Integer U>
  JAXOPS_INLINE constexpr explicit operator U() const {
    return U(value);
  }

  friend JAXOPS_INLINE constexpr Dual operator-(Dual a) { return {-a.value, -a.tangent}; }
  friend JAXOPS_INLINE constexpr Dual operator+(Dual a, Dual b) {
    return {a.value + b.value, a.tangent + b.tangent};
  }
  friend JAXOPS_INLINE constexpr Dual operator-(Dual a, Dual b) {
    return {a.value - b.value, a.tangent - b.tangent};
  }
  friend JAXOPS_INLINE constexpr Dual operator*(Dual a, Dual b) {
    return {a.value * b.value,
            internal::times(a.tangent, b.value) + internal::times(b.tangent, a.value)};
  }
  // Unlike the textbook's rule, this squares nothing, so it stays in range.
  friend JAXOPS_INLINE constexpr Dual operator/(Dual a, Dual b) {
    const N q = a.value / b.value;
    return {q, internal::over(a.tangent - internal::times(b.tangent, q), b.value)};
  }
  JAXOPS_ASSIGNMENTS(Dual)
  JAXOPS_COMPARISONS(Dual)
};

#undef JAXOPS_ASSIGNMENTS
#undef JAXOPS_COMPARISON
#undef JAXOPS_COMPARISONS

template <class N>
concept Number = requires { N::kOrder; };

}  // namespace jaxops::custom
