// The maths functions of a user's source, for built-in numbers, reals and duals, with their slopes.
// Values come from the platform's own library, unless cpu_functions.h has an overload.
#pragma once

#include "custom/dual.h"
#include "ops/math/exponential.h"

#ifndef JAXOPS_KERNELS_ONLY
#include "custom/cpu_functions.h"
#endif

// <cmath> would double the time to compile a kernel.
#ifdef __CUDACC_RTC__
#define JAXOPS_LIBM(name) ::name
#else
#define JAXOPS_LIBM(name) __builtin_##name
#endif
#ifndef INFINITY
#define INFINITY __builtin_huge_valf()
#define NAN __builtin_nanf("")
#endif
#ifndef M_PI
#define M_PI 3.14159265358979323846
#define M_E 2.7182818284590452354
#endif

namespace jaxops::custom {
namespace internal {

// As in <cmath>, integers count as double.
template <class U>
struct Promoted {
  using Type = double;
};
template <>
struct Promoted<float> {
  using Type = float;
};

template <class V>
inline constexpr bool kIsFloat = sizeof(typename Element<V>::Type) == 4;

// The one type among A and B that is a Number, or that both are.
template <class A, class B>
struct Common {};
template <Number N>
struct Common<N, N> {
  using Type = N;
};
template <Number N, Builtin U>
struct Common<N, U> : Common<N, N> {};
template <Builtin U, Number N>
struct Common<U, N> : Common<N, N> {};
template <class A, class B>
using CommonOf = typename Common<A, B>::Type;

template <class Function, class V, class... Rest>
JAXOPS_INLINE Real<V> each_lane(Function function, Real<V> first, Rest... rest) {
  if constexpr (Real<V>::kLanes == 1) {
    first.lanes = function(first.lanes, rest.lanes...);
  } else {
    constexpr int kLanes = Real<V>::kLanes;
    typename Real<V>::Scalar results[kLanes];
    for (int l = 0; l < kLanes; ++l) results[l] = function(first.lanes[l], rest.lanes[l]...);
    __builtin_memcpy(&first.lanes, results, sizeof results);
  }
  return first;
}

// Whether cpu_functions.h stands in for the library.
#ifdef JAXOPS_KERNELS_ONLY
inline constexpr bool kOwn = false;
#else
inline constexpr bool kOwn = true;
#endif

}  // namespace internal

// A function of built-in numbers, and of reals. Those that are inlined take vectors. The
// library's do not, since lanes that are dropped later would pay for calls that they must repeat.
#define JAXOPS_VALUE(name, in_vectors)                                                \
  template <Builtin... U>                                                             \
  JAXOPS_INLINE auto name(U... x) {                                                   \
    if constexpr (sizeof((typename internal::Promoted<U>::Type{} + ...)) == 4) {      \
      return JAXOPS_LIBM(name##f)(x...);                                              \
    } else {                                                                          \
      return JAXOPS_LIBM(name)(double(x)...);                                         \
    }                                                                                 \
  }                                                                                   \
  template <class V, class... W>                                                      \
    requires(in_vectors || Real<V>::kLanes == 1)                                      \
  JAXOPS_INLINE Real<V> name(Real<V> first, Real<W>... rest) {                        \
    return internal::each_lane([](auto... x) { return name(x...); }, first, rest...); \
  }

// y = name(x), whose tangent is `rule` for a tangent t of x. Where nothing moves, a slope from the
// library is not worth its call.
#define JAXOPS_UNARY(name, in_vectors, rule)             \
  JAXOPS_VALUE(name, in_vectors)                         \
  template <class N>                                     \
  JAXOPS_INLINE Dual<N> name(Dual<N> a) {                \
    using namespace internal;                            \
    using V [[maybe_unused]] = typename N::Raw;          \
    [[maybe_unused]] const N x = a.value, t = a.tangent; \
    const N y = name(x);                                 \
    if (!in_vectors && is_zero(t)) return {y, 0};        \
    return {y, rule};                                    \
  }

// Lets either argument be a built-in number.
#define JAXOPS_MIXED(name)                                        \
  template <class A, class B, class N = internal::CommonOf<A, B>> \
    requires(Builtin<A> || Builtin<B>)                            \
  JAXOPS_INLINE N name(A a, B b) {                                \
    return name(N(a), N(b));                                      \
  }

// y = name(a, b), whose tangent is `rule` for tangents da and db.
#define JAXOPS_BINARY(name, in_vectors, rule)                       \
  JAXOPS_VALUE(name, in_vectors)                                    \
  template <class N>                                                \
  JAXOPS_INLINE Dual<N> name(Dual<N> first, Dual<N> second) {       \
    using namespace internal;                                       \
    [[maybe_unused]] const N a = first.value, da = first.tangent;   \
    [[maybe_unused]] const N b = second.value, db = second.tangent; \
    const N y = name(a, b);                                         \
    return {y, rule};                                               \
  }                                                                 \
  JAXOPS_MIXED(name)

// The value alone: no derivative flows through it.
template <class U>
JAXOPS_INLINE U stop_gradient(U x) {
  return x;
}
template <class N>
JAXOPS_INLINE Dual<N> stop_gradient(Dual<N> x) {
  return Dual<N>::of(x.raw());
}

// clang-format off
JAXOPS_UNARY(floor, true, N(0))
JAXOPS_UNARY(ceil, true, N(0))
JAXOPS_UNARY(trunc, true, N(0))
JAXOPS_UNARY(round, true, N(0))
JAXOPS_UNARY(rint, true, N(0))
JAXOPS_UNARY(fabs, true, choose(x.raw() < 0, -t, t))
JAXOPS_UNARY(sqrt, true, over(t, 2 * y))
JAXOPS_BINARY(copysign, true, choose(y.raw() == a.raw(), da, -da))

namespace internal {
// a / h for h = hypot(a, b), which is 0 at the origin and 1 or -1 for an infinite a. The quotient
// rule would cancel where b is small.
template <class V>
JAXOPS_INLINE Real<V> share(Real<V> a, Real<V>, Real<V> h) {
  return fabs(a) == INFINITY ? copysign(1, a) : over(a, h);
}
template <class N>
JAXOPS_INLINE Dual<N> share(Dual<N> a, Dual<N> b, Dual<N> h) {
  const N own = share(a.value, b.value, h.value), other = share(b.value, a.value, h.value);
  return {own, over(other * (times(a.tangent, other) - times(b.tangent, own)), h.value)};
}

// The tangent of atan2(a, b).
template <class N>
JAXOPS_INLINE N turn(N a, N b, N da, N db) {
  const N h = hypot(a, b);
  return over(times(da, share(b, a, h)) - times(db, share(a, b, h)), h);
}

// Factors keep the value from cancelling near 1; they would make its tangent cancel near 0.
template <class V>
JAXOPS_INLINE Real<V> one_minus_square(Real<V> x) {
  return (1 - x) * (1 + x);
}
template <class N>
JAXOPS_INLINE Dual<N> one_minus_square(Dual<N> x) {
  return {one_minus_square(x.value), times(x.tangent, -2 * x.value)};
}
}  // namespace internal

JAXOPS_BINARY(hypot, internal::kOwn, times(da, share(a, b, y)) + times(db, share(b, a, y)))
JAXOPS_UNARY(cbrt, internal::kOwn, over(t, 3 * y * y))

JAXOPS_UNARY(exp, internal::kOwn, times(t, y))
JAXOPS_UNARY(exp2, internal::kOwn, times(t, y * kLn2))
JAXOPS_UNARY(expm1, internal::kOwn, times(t, exp(x)))
JAXOPS_UNARY(log, internal::kOwn, over(t, x))
JAXOPS_UNARY(log2, internal::kOwn, over(t / kLn2, x))
JAXOPS_UNARY(log10, internal::kOwn, over(t / kLn10, x))
JAXOPS_UNARY(log1p, internal::kOwn, over(t, 1 + x))
// The inner products make x^0 flat at x = 0, and 0^b flat in b.
JAXOPS_BINARY(pow, internal::kOwn,
              (is_zero(da) ? N(0) : times(da, times(b, pow(a, b - 1)))) +
                  (is_zero(db) ? N(0) : times(db, times(y, log(a)))))
// clang-format on

// A whole power of a float32 is a few products in float64, which a compiler can vectorise.
template <class V, Integer U>
  requires internal::kIsFloat<V>
JAXOPS_INLINE Real<V> pow(Real<V> a, U power) {
  const auto of_lane = [power](float x) {
    double result = 1, factor = x;
    uint64_t left = int64_t(power) < 0 ? -uint64_t(power) : power;
    const auto step = [&] { result *= left % 2 ? factor : 1, factor *= factor, left /= 2; };
    JAXOPS_UNROLL  // So that a small constant power leaves no loop.
        for (int bit = 0; bit < 6; ++bit) step();
    while (left) step();
    return float(int64_t(power) < 0 ? 1 / result : result);
  };
  return internal::each_lane(of_lane, a);
}
template <class N, Integer U>
  requires internal::kIsFloat<typename N::Raw>
JAXOPS_INLINE Dual<N> pow(Dual<N> a, U power) {
  using internal::times;
  return {pow(a.value, power), times(a.tangent, times(N(power), pow(a.value, int64_t(power) - 1)))};
}

// clang-format off
JAXOPS_UNARY(sin, internal::kOwn, times(t, cos(x)))
JAXOPS_UNARY(cos, internal::kOwn, times(t, -sin(x)))
JAXOPS_UNARY(tan, internal::kOwn, times(t, 1 + y * y))
JAXOPS_UNARY(asin, internal::kOwn, over(t, sqrt(one_minus_square(x))))
JAXOPS_UNARY(acos, internal::kOwn, over(-t, sqrt(one_minus_square(x))))
JAXOPS_UNARY(atan, internal::kOwn, over(t, 1 + x * x))
JAXOPS_BINARY(atan2, internal::kOwn, turn(a, b, da, db))

JAXOPS_UNARY(sinh, internal::kOwn, times(t, cosh(x)))
JAXOPS_UNARY(cosh, internal::kOwn, times(t, sinh(x)))
// 1 - y^2 would cancel in the tails.
JAXOPS_UNARY(tanh, internal::kOwn, over(over(t, cosh(x)), cosh(x)))
JAXOPS_UNARY(asinh, internal::kOwn, over(t, hypot(x, 1)))
JAXOPS_UNARY(acosh, internal::kOwn, over(t, sqrt(x - 1) * sqrt(x + 1)))
JAXOPS_UNARY(atanh, internal::kOwn, over(t, one_minus_square(x)))

JAXOPS_BINARY(fmod, false, da - times(db, round((a - y) / b)))
JAXOPS_BINARY(remainder, false, da - times(db, round((a - y) / b)))

namespace internal {

// The derivative of log gamma, or that one's own: by reflection, a recurrence up to 16, and then
// the asymptotic series (Abramowitz and Stegun, 6.3.18 and 6.4.12), whose next term is below 1e-17.
inline double polygamma(bool second, double x) {
  double sum = 0, sign = 1;
  if (x <= 0) {
    const double angle = kPi * (x - rint(x));
    sum = second ? kPi * kPi / (sin(angle) * sin(angle)) : -kPi / tan(angle);
    sign = second ? -1 : 1;
    x = 1 - x;
  }
  for (; x < 16; x += 1) sum += sign * (second ? 1 / (x * x) : -1 / x);
  const double bernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6};
  const double z = 1 / (x * x);
  double series = 0;
  for (int k = 7; k > 0; --k) series = (series + bernoulli[k - 1] / (second ? 1 : 2 * k)) * z;
  return sum + sign * (second ? (1 + 0.5 / x + series) / x : log(x) - 0.5 / x - series);
}
template <class V>
JAXOPS_INLINE Real<V> digamma(Real<V> x) {
  return polygamma(false, x.lanes);
}
template <class V>
JAXOPS_INLINE Dual<Real<V>> digamma(Dual<Real<V>> x) {
  return {digamma(x.value), times(x.tangent, Real<V>(polygamma(true, x.raw())))};
}

// exp(-x^2).
template <Number N>
JAXOPS_INLINE N gaussian(N x) {
  return exp(-x * x);
}

}  // namespace internal

JAXOPS_UNARY(erf, internal::kOwn, times(t, kTwoOverRootPi * gaussian(x)))
JAXOPS_UNARY(erfc, internal::kOwn, times(t, -kTwoOverRootPi * gaussian(x)))
JAXOPS_UNARY(lgamma, false, times(t, digamma(x)))
JAXOPS_UNARY(tgamma, false, times(t, y * digamma(x)))
// clang-format on

JAXOPS_VALUE(fma, true)
template <class N>
JAXOPS_INLINE Dual<N> fma(Dual<N> a, Dual<N> b, Dual<N> c) {
  return {fma(a.value, b.value, c.value), (a * b + c).tangent};
}
template <class A, class B, class C, class N = decltype(A{} * B{} + C{})>
  requires(Number<N> && (Builtin<A> || Builtin<B> || Builtin<C>))
JAXOPS_INLINE N fma(A a, B b, C c) {
  return fma(N(a), N(b), N(c));
}

template <class U>
JAXOPS_INLINE auto abs(U x) {
  if constexpr (Integer<U>) {
    return x < 0 ? -x : +x;
  } else {
    return fabs(x);
  }
}

// One of a and b, with its derivative, and at a tie a. As in jax.numpy, min and max spread NaN;
// fmin and fmax skip it.
#define JAXOPS_EXTREME(name, op, nan_side)                                     \
  template <Builtin A, Builtin B>                                              \
  JAXOPS_INLINE auto name(A a, B b) {                                          \
    return a op b || nan_side != nan_side ? a : b;                             \
  }                                                                            \
  template <Number N>                                                          \
  JAXOPS_INLINE N name(N first, N second) {                                    \
    const auto a = first.raw(), b = second.raw();                              \
    return internal::choose((a op b) | (nan_side != nan_side), first, second); \
  }                                                                            \
  JAXOPS_MIXED(name)

JAXOPS_EXTREME(min, <=, a)
JAXOPS_EXTREME(max, >=, a)
JAXOPS_EXTREME(fmin, <=, b)
JAXOPS_EXTREME(fmax, >=, b)

template <class U>
JAXOPS_INLINE bool isnan(U x) {
  return x != x;
}
template <class U>
JAXOPS_INLINE bool isfinite(U x) {
  return x - x == 0;
}
template <class U>
JAXOPS_INLINE bool isinf(U x) {
  return !isfinite(x) && !isnan(x);
}
template <class U>
JAXOPS_INLINE bool signbit(U x) {
  return copysign(1, x) < 0;
}

#undef JAXOPS_LIBM
#undef JAXOPS_VALUE
#undef JAXOPS_UNARY
#undef JAXOPS_MIXED
#undef JAXOPS_BINARY
#undef JAXOPS_EXTREME

}  // namespace jaxops::custom
