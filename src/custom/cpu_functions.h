// Gives a user's kernel on the CPU the functions of elementary.h, as overloads that win over those
// of functions.h. A call to the C library would keep a loop from being vectorised.
//
// A float32 function rounds a float64 result, and so is within 0.52 ulp; only erf stays in float32.
// A built-in double keeps the library's function, which makes log(2.0) an exact constant.
#pragma once

#include "custom/elementary.h"
#include "custom/elementary/single.h"
#include "custom/real.h"

namespace jaxops::custom {
namespace internal {

template <class S>
concept Single = __is_same(S, float);

template <class Function, class S, int kCount, class... Same>
JAXOPS_INLINE auto of_elements(Function function, Pack<S, kCount> x, Same... y) {
#ifdef __clang__  // Once unrolled, a long function would stay scalar.
#pragma nounroll
#endif
  for (int l = 0; l < kCount; ++l) x[l] = function(x[l], y[l]...);
  return x;
}

// A compiler vectorises this once for each function, however often a source calls it.
template <class Function, class V, class... Same>
[[gnu::noinline, gnu::const]] V of_vectors(Function function, V x, Same... y) {
  using Elements = Pack<typename Element<V>::Type, Element<V>::kLanes>;
  return bit_cast<V>(of_elements(function, bit_cast<Elements>(x), bit_cast<Elements>(y)...));
}

template <class Function, class V, class... Same>
JAXOPS_INLINE Real<V> apply(Function function, Real<V> x, Same... y) {
  if constexpr (Real<V>::kLanes == 1) {
    return function(x.lanes, y.lanes...);
  } else {
    return Real<V>::of(of_vectors(function, x.lanes, y.lanes...));
  }
}

// `near` calls nothing, and gives the bits of `any` unless an angle is huge.
template <class V, class Near, class Any>
JAXOPS_INLINE Real<V> of_angle(Near near, Any any, Real<V> x) {
  if constexpr (Real<V>::kLanes > 1) {
    constexpr typename Real<V>::Scalar kLargest = math::internal::kLargestAngle<double>;
    if (!cpu::bits_of(x.lanes * x.lanes >= kLargest * kLargest)) return apply(near, x);
  }
  return apply(any, x);
}

}  // namespace internal

// `single` is the function of floats x. That of doubles is math's.
#define JAXOPS_OF_LANES(name, single)       \
  [](auto... x) JAXOPS_LAMBDA {             \
    if constexpr (sizeof((x + ...)) == 4) { \
      return float(single(x...));           \
    } else {                                \
      return math::name(x...);              \
    }                                       \
  }
#define JAXOPS_OF_ONE(name, single)                           \
  template <internal::Single S>                               \
  JAXOPS_INLINE S name(S x) {                                 \
    return single(x);                                         \
  }                                                           \
  template <class V>                                          \
  JAXOPS_INLINE Real<V> name(Real<V> a) {                     \
    return internal::apply(JAXOPS_OF_LANES(name, single), a); \
  }
#define JAXOPS_OF_TWO(name, single)                              \
  template <internal::Single S>                                  \
  JAXOPS_INLINE S name(S x, S y) {                               \
    return single(x, y);                                         \
  }                                                              \
  template <class V>                                             \
  JAXOPS_INLINE Real<V> name(Real<V> a, Real<V> b) {             \
    return internal::apply(JAXOPS_OF_LANES(name, single), a, b); \
  }
#define JAXOPS_SHORT(name) JAXOPS_OF_ONE(name, math::single::name)
#define JAXOPS_ROUNDED(name) JAXOPS_OF_ONE(name, math::name<double>)

#define JAXOPS_OF_ANGLE(name)                                                                \
  template <class V>                                                                         \
  JAXOPS_INLINE Real<V> name(Real<V> a) {                                                    \
    const auto near = [](double x) JAXOPS_LAMBDA { return math::internal::near_##name(x); }; \
    return internal::of_angle(near, JAXOPS_OF_LANES(name, math::name<double>), a);           \
  }

// clang-format off
JAXOPS_SHORT(exp) JAXOPS_SHORT(exp2) JAXOPS_SHORT(expm1) JAXOPS_SHORT(log) JAXOPS_SHORT(log1p)
JAXOPS_SHORT(log2) JAXOPS_SHORT(log10) JAXOPS_SHORT(sinh) JAXOPS_SHORT(cosh) JAXOPS_SHORT(tanh)
JAXOPS_ROUNDED(asinh) JAXOPS_ROUNDED(acosh) JAXOPS_ROUNDED(atanh)
JAXOPS_ROUNDED(asin) JAXOPS_ROUNDED(acos) JAXOPS_ROUNDED(atan) JAXOPS_ROUNDED(cbrt)
JAXOPS_OF_ANGLE(sin) JAXOPS_OF_ANGLE(cos) JAXOPS_OF_ANGLE(tan)
JAXOPS_OF_TWO(atan2, math::atan2<double>) JAXOPS_OF_TWO(hypot, math::hypot<double>)
JAXOPS_OF_TWO(pow, math::single::pow) JAXOPS_ROUNDED(erfc) JAXOPS_OF_ONE(erf, math::erf)
namespace internal { JAXOPS_OF_ONE(gaussian, math::gaussian) }
// clang-format on

#undef JAXOPS_OF_LANES
#undef JAXOPS_OF_ONE
#undef JAXOPS_SHORT
#undef JAXOPS_ROUNDED
#undef JAXOPS_OF_ANGLE
#undef JAXOPS_OF_TWO

}  // namespace jaxops::custom
