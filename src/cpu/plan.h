// The loops of the CPU back end.
#pragma once

#include "cpu/job.h"

namespace jaxops::cpu {

// A loop that has fewer tasks than this cuts its sums into parts. More would feed more cores, at
// the price of more partial results to store and add.
inline constexpr int64_t kEnoughTasks = 64;

Job plan_map(const MapProblem& problem);
Job plan_rows(const RowProblem& problem);
Job plan_pairwise(const PairwiseProblem& problem);

}  // namespace jaxops::cpu
