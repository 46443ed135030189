// Division by a divisor that is fixed before a loop, as a multiplication and a shift.
#pragma once

#include <cstdint>

#include "common/portable.h"

#ifndef JAXOPS_KERNELS_ONLY
#include <bit>
#endif

namespace jaxops {

// Granlund and Montgomery's method, for a positive divisor and dividends from 0 to 2^63 - 1.
class Divisor {
 public:
  struct Division {
    int64_t quotient, remainder;
  };

#ifndef JAXOPS_KERNELS_ONLY
  Divisor(int64_t value = 1)
      : value_(value),
        shift_(std::bit_width(uint64_t(value - 1))),
        magic_((Wide((uint64_t{1} << shift_) - value) << 64) / value + 1) {}
#endif

  JAXOPS_INLINE int64_t value() const { return value_; }

  JAXOPS_INLINE Division divide(int64_t dividend) const {
    const uint64_t high = Wide(uint64_t(dividend)) * magic_ >> 64;
    const int64_t quotient = (high + dividend) >> shift_;
    return {quotient, dividend - quotient * value_};
  }

  // Removes the last digit, in this base, from `index` and returns it.
  JAXOPS_INLINE int64_t pop(int64_t& index) const {
    const Division division = divide(index);
    index = division.quotient;
    return division.remainder;
  }

 private:
  using Wide = unsigned __int128;

  int64_t value_;
  int shift_;
  uint64_t magic_;
};

}  // namespace jaxops
