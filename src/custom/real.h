// The type T of a user's source: one element, or a vector of elements that take the same path.
//
// It is a class even for one element, so that a literal takes T's precision, as in jax.numpy, and
// so that values, vectors and dual numbers all round alike and take the same branches.
//
// No compiler vectorises a loop whose length depends on the data, so vectors go by speculation. A
// comparison answers for one lane, the leader, and drops the lanes that disagree. Those that are
// left at the end have done just what they would have done alone. The others are run again.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace jaxops::custom {

template <class U>
concept Builtin = !__is_class(U) && requires(U u) { double(u * 1.0); };
template <class U>
concept Integer = Builtin<U> && requires(U u) { u % 2; };

// Argument-dependent lookup does not reach in here, so these never compete with a user's helpers.
namespace internal {

template <class V>
struct Element {
  using Type = V;
  static constexpr int kLanes = 1;
};
template <class V>
  requires requires(V v) { v[0]; }
struct Element<V> {
  using Type = decltype(+V{}[0]);
  static constexpr int kLanes = sizeof(V) / sizeof(Type);
};

JAXOPS_INLINE bool decide(bool condition) { return condition; }

#ifndef JAXOPS_KERNELS_ONLY
// Bit i stands for lane i.
struct Speculation {
  uint32_t leader, followers;
};
inline thread_local Speculation speculation;

// These are the builtins behind <immintrin.h>, which takes longer to read than a kernel to compile.
template <class Mask>
JAXOPS_INLINE uint32_t bits_of(Mask mask) {
  constexpr int kLanes = Element<Mask>::kLanes;
  [[maybe_unused]] constexpr bool kWide = sizeof mask[0] == 8;
  typedef float Floats __attribute__((vector_size(sizeof mask), unused));
  typedef double Doubles __attribute__((vector_size(sizeof mask), unused));
#if defined(__AVX512F__)
  typedef long long Longs __attribute__((vector_size(64)));
  typedef int Ints __attribute__((vector_size(64)));
  const uint32_t bits =
      kWide ? __builtin_ia32_cvtq2mask512((Longs)mask) : __builtin_ia32_cvtd2mask512((Ints)mask);
#elif defined(__AVX2__)
  const uint32_t bits =
      kWide ? __builtin_ia32_movmskpd256((Doubles)mask) : __builtin_ia32_movmskps256((Floats)mask);
#elif defined(__x86_64__)
  const uint32_t bits =
      kWide ? __builtin_ia32_movmskpd((Doubles)mask) : __builtin_ia32_movmskps((Floats)mask);
#else
  uint32_t bits = 0;
  for (int l = 0; l < kLanes; ++l) bits |= mask[l] & 1 << l;
#endif
  static_assert(kLanes <= 32);
  return bits;
}

template <class Mask>
  requires(Element<Mask>::kLanes > 1)
JAXOPS_INLINE bool decide(Mask condition) {
  const uint32_t bits = bits_of(condition);
  if (bits & speculation.leader) return speculation.followers &= bits, true;
  return speculation.followers &= ~bits, false;
}

// The leader's value as an integer, with the lanes whose own is the same.
template <class U, class V>
JAXOPS_INLINE U agreed_integer(V value) {
  const U chosen = U(value[__builtin_ctz(speculation.leader)]);
  const auto whole = static_cast<typename Element<V>::Type>(chosen);
  const V rest = value - whole;
  speculation.followers &= bits_of(whole > 0   ? (rest >= 0) & (rest < 1)
                                   : whole < 0 ? (rest <= 0) & (rest > -1)
                                               : (rest > -1) & (rest < 1));
  return chosen;
}
#else
template <class U, class V>
U agreed_integer(V value);
#endif

}  // namespace internal

// Operators are friends rather than templates, so that either side may be a built-in number.
#define JAXOPS_ASSIGNMENTS(N)                                              \
  friend JAXOPS_INLINE constexpr N operator+(N a) { return a; }            \
  JAXOPS_INLINE constexpr N& operator+=(N b) { return *this = *this + b; } \
  JAXOPS_INLINE constexpr N& operator-=(N b) { return *this = *this - b; } \
  JAXOPS_INLINE constexpr N& operator*=(N b) { return *this = *this * b; } \
  JAXOPS_INLINE constexpr N& operator/=(N b) { return *this = *this / b; } \
  JAXOPS_INLINE constexpr N& operator++() { return *this += 1; }           \
  JAXOPS_INLINE constexpr N& operator--() { return *this -= 1; }           \
  JAXOPS_INLINE constexpr N operator++(int) {                              \
    const N before = *this;                                                \
    return ++*this, before;                                                \
  }                                                                        \
  JAXOPS_INLINE constexpr N operator--(int) {                              \
    const N before = *this;                                                \
    return --*this, before;                                                \
  }

#define JAXOPS_COMPARISON(N, op) \
  friend JAXOPS_INLINE bool operator op(N a, N b) { return internal::decide(a.raw() op b.raw()); }
#define JAXOPS_COMPARISONS(N) \
  JAXOPS_COMPARISON(N, ==)    \
  JAXOPS_COMPARISON(N, !=)    \
  JAXOPS_COMPARISON(N, <)     \
  JAXOPS_COMPARISON(N, <=)    \
  JAXOPS_COMPARISON(N, >)     \
  JAXOPS_COMPARISON(N, >=)

template <class V>
struct Real {
  using Raw = V;
  using Scalar = typename internal::Element<V>::Type;
  static constexpr int kLanes = internal::Element<V>::kLanes, kOrder = 0;

  V lanes{};

  constexpr Real() = default;
  // Subtracting zero fills a vector, and changes no value, not even -0.
  template <Builtin U>
  JAXOPS_INLINE constexpr Real(U number) : lanes(Scalar(number) - V{}) {}

  static JAXOPS_INLINE constexpr Real of(V lanes) {
    Real real;
    real.lanes = lanes;
    return real;
  }
  JAXOPS_INLINE constexpr V raw() const { return lanes; }

  JAXOPS_INLINE explicit operator bool() const { return *this != 0; }
  template <Builtin U>
    requires(kLanes == 1 || Integer<U>)
  JAXOPS_INLINE explicit operator U() const {
    if constexpr (kLanes == 1) {
      return U(lanes);
    } else {
      return internal::agreed_integer<U>(lanes);
    }
  }

  friend JAXOPS_INLINE constexpr Real operator-(Real a) { return of(-a.lanes); }
  friend JAXOPS_INLINE constexpr Real operator+(Real a, Real b) { return of(a.lanes + b.lanes); }
  friend JAXOPS_INLINE constexpr Real operator-(Real a, Real b) { return of(a.lanes - b.lanes); }
  friend JAXOPS_INLINE constexpr Real operator*(Real a, Real b) { return of(a.lanes * b.lanes); }
  friend JAXOPS_INLINE constexpr Real operator/(Real a, Real b) { return of(a.lanes / b.lanes); }
  JAXOPS_ASSIGNMENTS(Real)
  JAXOPS_COMPARISONS(Real)
};

}  // namespace jaxops::custom
