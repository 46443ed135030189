// The periodic images that a search goes through. An image is a whole shift along each lattice
// vector, from -reach to reach, and its code is those shifts as bit fields, the first on top.
#pragma once

#include "ops/space/tree.h"

namespace jaxops {

// With more, a search would not end in reasonable time. Python has the same limit.
inline constexpr int64_t kMostImages = 1 << 20;

class Images {
 public:
  // reach(c) gives axis c's. If one is negative, or they are too many, there are no images at all.
  JAXOPS_INLINE Images(int d, auto reach) {
    int64_t count = 1;
    int bits = 0;
    JAXOPS_UNROLL
    for (int c = kMostAxes - 1; c >= 0; --c) {
      const int64_t own = c < d ? reach(c) : 0;
      count = own < 0 || count * (2 * own + 1) > kMostImages ? 0 : count * (2 * own + 1);
      reaches_[c] = count ? own : 0, places_[c] = bits;
      while ((2 * reaches_[c]) >> (bits - places_[c])) ++bits;
      centre_ |= reaches_[c] << places_[c];
    }
    count_ = count;
  }

  JAXOPS_INLINE int count() const { return count_; }
  // The code of the image without a shift.
  JAXOPS_INLINE int centre() const { return centre_; }
  JAXOPS_INLINE int shift(int code, int c) const {
    const int above = c ? code & ((1 << places_[c - 1]) - 1) : code;
    return (above >> places_[c]) - reaches_[c];
  }
  // Its place in ascending order, counted from the centre's.
  JAXOPS_INLINE int number(int code) const {
    int number = 0;
    JAXOPS_UNROLL
    for (int c = 0; c < kMostAxes; ++c) number = number * (2 * reaches_[c] + 1) + shift(code, c);
    return number;
  }
  // The sum of the shift along each of d vectors a times weight(a). It may wrap around.
  JAXOPS_INLINE uint32_t combined(int code, int d, auto weight) const {
    uint32_t sum = 0;
    JAXOPS_UNROLL
    for (int a = 0; a < kMostAxes; ++a) {
      if (a < d) sum += uint32_t(shift(code, a)) * uint32_t(weight(a));
    }
    return sum;
  }

  // Calls visit(code) for each, in ascending order, or else with the centre ahead of the others.
  JAXOPS_INLINE void for_each(bool centre_first, auto visit) const {
    for (int turn = centre_first ? -1 : 0; count_ && turn <= 2 * centre_; turn = after(turn)) {
      if (turn != centre_ || !centre_first) visit(turn < 0 ? centre_ : turn);
    }
  }

 private:
  JAXOPS_INLINE int after(int code) const {
    if (code < 0) return 0;
    JAXOPS_UNROLL
    for (int c = kMostAxes - 1; c >= 0; --c) {
      if (shift(code, c) < reaches_[c]) return code + (1 << places_[c]);
      code -= 2 * reaches_[c] << places_[c];
    }
    return kNoIndex;
  }

  int reaches_[kMostAxes], places_[kMostAxes], centre_ = 0, count_;
};

}  // namespace jaxops
