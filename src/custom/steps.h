// The steps of a user's formula that are more than an operator, for a CPU's vectors and a GPU's
// scalars alike. The back end's header has defined the types: T, and its lanes Real, Integer,
// Unsigned and Truth. No step is undefined for any operand.
#pragma once

#include "custom/elementary.h"
#include "ops/reducers/smallest.h"

namespace jaxops::formula {

inline constexpr int kBits = 8 * sizeof(T);
inline constexpr auto kLeastWhole = Format<T>::Signed(Format<T>::Bits{1} << (kBits - 1));

JAXOPS_STEP Real real(Format<T>::Bits bits) { return bit_cast<Real>(Unsigned{} + bits); }
JAXOPS_STEP Integer integer(Format<T>::Bits bits) { return Integer(Unsigned{} + bits); }
JAXOPS_STEP Truth truth(int value) { return Integer{} != integer(value); }

// As in XLA, NaN wins.
JAXOPS_STEP Real greater(Real a, Real b) { return a == a ? max(a, b) : a; }
JAXOPS_STEP Real lesser(Real a, Real b) { return a == a ? min(a, b) : a; }
JAXOPS_STEP Real sign_of(Real a) { return abs(a) > 0 ? times_sign(splat<Real>(1), a) : a; }

// It saturates, and takes NaN to 0.
JAXOPS_STEP Integer to_integer(Real a) {
  constexpr T kLimit = -T(kLeastWhole);
  const Integer within = convert<Integer>(abs(a) < kLimit ? a : Real{});
  return a >= kLimit ? Integer{} + ~kLeastWhole : a <= -kLimit ? Integer{} + kLeastWhole : within;
}

JAXOPS_STEP Integer plus(Integer a, Integer b) { return Integer(Unsigned(a) + Unsigned(b)); }
JAXOPS_STEP Integer minus(Integer a, Integer b) { return Integer(Unsigned(a) - Unsigned(b)); }
JAXOPS_STEP Integer times(Integer a, Integer b) { return Integer(Unsigned(a) * Unsigned(b)); }
// As in XLA, a quotient by 0 is -1.
JAXOPS_STEP Integer quotient(Integer a, Integer b) {
  const Integer plain = a / ((b == 0) | (b == -1) ? Integer{} + 1 : b);
  return b == 0 ? Integer{} - 1 : b == -1 ? minus(Integer{}, a) : plain;
}

JAXOPS_STEP Integer shift_left(Integer a, Integer b) {
  return Unsigned(b) < kBits ? Integer(Unsigned(a) << Unsigned(b & (kBits - 1))) : Integer{};
}
JAXOPS_STEP Integer shift_right(Integer a, Integer b) {
  return Unsigned(b) < kBits ? Integer(Unsigned(a) >> Unsigned(b & (kBits - 1))) : Integer{};
}
JAXOPS_STEP Integer shift_sign(Integer a, Integer b) {
  return a >> (Unsigned(b) < kBits ? b : Integer{} + (kBits - 1));
}

// A place in an array of this size. Saved steps are not trusted to stay within it.
JAXOPS_STEP Integer below(int size, Integer place) {
  return Unsigned(place) < Format<T>::Bits(size) ? place : Integer{};
}

// A term of a sum, without what is not finite where it is silent.
JAXOPS_STEP Real muted(Truth silent, Real term) {
  if (__builtin_expect(any_lane(silent), 0)) return silent & !is_finite(term) ? Real{} : term;
  return term;
}

// What a formula gives for a pair. Unless it is kept, the pair does not count. If it is silent,
// those of its values that are not finite do not.
template <int kReals, int kIntegers>
struct Values {
  Truth keep, silent;
  Real reals[kReals ? kReals : 1];
  Integer integers[kIntegers ? kIntegers : 1];

  // Puts `absent` in the place of each value that does not count.
  JAXOPS_STEP void mask(Real absent) {
    if (__builtin_expect(any_lane(silent), 0)) {
      JAXOPS_UNROLL_VALUES
      for (Real& value : reals) value = silent & !is_finite(value) ? absent : value;
    }
    JAXOPS_UNROLL_VALUES
    for (Real& value : reals) value = keep ? value : absent;
    JAXOPS_UNROLL_VALUES
    for (Integer& value : integers) value = keep ? value : Integer{};
  }
};

// What stands for no value, among those that each reducer takes.
JAXOPS_STEP Real absent_for_sum() { return Real{}; }
JAXOPS_STEP Real absent_for_store() { return Real{}; }
JAXOPS_STEP Real absent_for_logsumexp() { return -infinity<Real>(); }
JAXOPS_STEP Real absent_for_smallest() { return real(Candidate<T>::kAbsentBits); }

}  // namespace jaxops::formula
