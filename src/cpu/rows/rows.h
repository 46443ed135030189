// The loops that work along an axis.
#pragma once

#include <algorithm>

#include "cpu/job.h"

namespace jaxops::cpu {

// A task has about this many elements. Fewer would balance threads better, and cost more claims.
inline constexpr int64_t kTaskElements = 1 << 15;

// A stage that calls run(i) for each i below `count`. A call handles about `elements` elements, at
// `cost` instructions each.
template <class Run>
Stage for_each(int64_t count, int64_t elements, double cost, Run run) {
  const int64_t grain = ceil_div(kTaskElements, std::max<int64_t>(elements, 1));
  return {ceil_div(count, grain), cost * count * elements, [=](int64_t task) {
            for (int64_t i = task * grain; i < std::min(count, (task + 1) * grain); ++i) run(i);
          }};
}

// These two need contiguous rows: `inner` is 1.
Job plan_sort(const RowProblem& problem);
Job plan_top_k(const RowProblem& problem);

Job plan_extreme(const RowProblem& problem);
Job plan_cumsum(const RowProblem& problem);
Job plan_mean_var(const RowProblem& problem);

}  // namespace jaxops::cpu
