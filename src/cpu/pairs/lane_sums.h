// Sums across the lanes of many vectors at once, for two shuffles a vector.
#pragma once

#include <functional>

#include "cpu/vector.h"

namespace jaxops::cpu {

// Lane i has the sum of the lanes of rows[i stride], where there are a vector's worth of rows. Each
// is added in the same order.
template <class T, int kRows = kLanes<T>, class Plus = std::plus<>>
JAXOPS_INLINE Vec<T> sums_of_lanes(const Vec<T>* rows, int64_t stride, Plus plus = {}) {
  if constexpr (kRows == 1) {
    return *rows;
  } else {
    constexpr int kHalf = kRows / 2;
    constexpr auto kOwn = [](int i) -> unsigned { return i & kHalf ? kLanes<T> + i : i; };
    constexpr auto kFar = [](int i) -> unsigned { return (i & kHalf ? kLanes<T> + i : i) ^ kHalf; };
    const Vec<T> a = sums_of_lanes<T, kHalf>(rows, stride, plus);
    const Vec<T> b = sums_of_lanes<T, kHalf>(rows + kHalf * stride, stride, plus);
    return plus(shuffle<kOwn>(a, b), shuffle<kFar>(a, b));
  }
}

}  // namespace jaxops::cpu
