// The loops of the CPU back end. Each kind of problem has a file that defines
//
//   Job plan(const Kind& problem);
#pragma once

#include "cpu/job.h"

namespace jaxops::cpu {

// A loop that has fewer tasks than this cuts its sums into parts. More would feed more cores, at
// the price of more partial results to store and add.
inline constexpr int64_t kEnoughTasks = 64;

}  // namespace jaxops::cpu
