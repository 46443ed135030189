// The CPU's loops over pairs of rows, one for each kind of problem.
#pragma once

#include "cpu/plan.h"

namespace jaxops::cpu {

Job plan_distances(const PairwiseProblem& problem);
Job plan_paired(const PairwiseProblem& problem);
Job plan_jvp(const PairwiseProblem& problem);
Job plan_vjp(const PairwiseProblem& problem);
Job plan_neighbours(const PairwiseProblem& problem);
Job plan_kernel_sum(const PairwiseProblem& problem);
Job plan_kernel_vjp(const PairwiseProblem& problem);
Job plan_squareform(const PairwiseProblem& problem);

}  // namespace jaxops::cpu
