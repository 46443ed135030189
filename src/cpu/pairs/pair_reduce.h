// The loops around a user's formula that have files of their own.
#pragma once

#include "cpu/job.h"

namespace jaxops::cpu {

Job reduce_near_pairs(const FormulaProblem& problem);
// Of all pairs, where the formula has values for the other rows too.
Job sum_for_both_sides(const FormulaProblem& problem);

}  // namespace jaxops::cpu
