#include "cpu/pairs/segments.h"

namespace jaxops::cpu {

std::vector<Segment> segments_of(const PairProblem& problem, const Batch& batch, bool owns_x) {
  std::vector<Segment> of_x, of_y;
  for (int64_t i = 0; i < problem.n; ++i) {
    const Rows span = span_of(problem, batch, i, i);
    if (i == 0 || span.begin != of_x.back().other.begin || span.end != of_x.back().other.end)
      of_x.push_back({{i, i}, span});
    ++of_x.back().own.end;
  }
  if (owns_x) return of_x;

  int64_t reached = 0;
  const auto go_to = [&](int64_t end, Rows other) {
    if (end > reached) of_y.push_back({{reached, end}, other}), reached = end;
  };
  for (const auto [x, y] : of_x) go_to(y.begin, {}), go_to(y.end, x);
  go_to(problem.m, {});
  return of_y;
}

}  // namespace jaxops::cpu
