// Where a stretch of the pairs within a radius begins. Those are numbered query after query.
#pragma once

#include "common/portable.h"

namespace jaxops {

// As a call's array has it.
struct Cursor {
  int32_t query;  // Its place in the queries' order, counted through all batches.
  int32_t given;  // How many of its pairs earlier stretches had.
  int32_t found;  // How many pairs the stretch before had.

  // The next, if the pairs of the query at `place` are from `begin` to `end` in a stretch of this
  // length, and no later query has a part in that.
  static JAXOPS_INLINE Cursor after(int64_t place, int64_t begin, int64_t end, int64_t length) {
    if (end <= length) return {int32_t(place + 1), 0, int32_t(end > 0 ? end : 0)};
    return {int32_t(place), int32_t(length - begin), int32_t(length)};
  }
};

// A query's index among n, from an entry of an order. It may be a complement, and is not trusted.
JAXOPS_INLINE int query_of(int32_t entry, int n) {
  const int index = entry < 0 ? ~entry : entry;
  return index < n ? index : 0;
}

}  // namespace jaxops
