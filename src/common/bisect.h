// A binary search for both back ends.
#pragma once

#include "common/portable.h"

namespace jaxops {

// The first number from `begin` on that is not `ahead`, or else `end`.
JAXOPS_INLINE int64_t bisect(int64_t begin, int64_t end, auto is_ahead) {
  while (begin < end) {
    const int64_t middle = begin + (end - begin) / 2;
    is_ahead(middle) ? begin = middle + 1 : end = middle;
  }
  return begin;
}

}  // namespace jaxops
