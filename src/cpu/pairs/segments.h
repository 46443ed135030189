// The rows that meet each other, where both sides are sorted by segment.
#pragma once

#include <vector>

#include "cpu/batch.h"

namespace jaxops::cpu {

struct Rows {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// The rows of y that those of x from `first` to `last` meet. Without spans, that is all of them.
inline Rows span_of(const PairProblem& problem, const Batch& batch, int64_t first, int64_t last) {
  if (!problem.spans) return {0, problem.m};
  const Matrix spans = batch[problem.spans];
  const int64_t begin = std::clamp<int64_t>(spans.index(first, 0), 0, problem.m);
  return {begin, std::clamp(spans.index(last, 1), begin, problem.m)};
}

struct Segment {
  Rows own, other;
};

// Of one batch. Each own row is in one of them, though it may meet nothing.
std::vector<Segment> segments_of(const PairProblem& problem, const Batch& batch, bool owns_x);

}  // namespace jaxops::cpu
