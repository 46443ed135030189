// Reads the spans of a problem whose rows are sorted by segment.
#pragma once

#include "common/bisect.h"
#include "cuda/elements.h"
#include "problems/pairs.h"

namespace jaxops::cuda {

struct Span {
  int64_t begin, end;
};

// A batch's spans begin at its `origin`.
struct Spans {
  Operand array;

  JAXOPS_INLINE explicit operator bool() const { return array.slot > 0; }

  // Those of m points that the queries from `first` to `last` meet.
  JAXOPS_DEVICE Span of(int64_t origin, int64_t first, int64_t last, int64_t m) const {
    if (!*this) return {0, m};
    const auto clamped = [&](int64_t j) { return j < 0 ? 0 : min_of(j, m); };
    return {clamped(read(origin, first, 0)), clamped(read(origin, last, 1))};
  }

  // Those of n queries that meet the points from `first` to `last`.
  JAXOPS_DEVICE Span meeting(int64_t origin, int64_t first, int64_t last, int64_t n) const {
    return {bisect(0, n, [&](int64_t i) { return read(origin, i, 1) <= first; }),
            bisect(0, n, [&](int64_t i) { return read(origin, i, 0) <= last; })};
  }

 private:
  JAXOPS_DEVICE int64_t read(int64_t origin, int64_t i, int end) const {
    return load_index(array.first, origin + i * array.stride + end);
  }
};

}  // namespace jaxops::cuda
