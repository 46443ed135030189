// The pairwise kernels' entry points, one for each kind of problem.
#pragma once

#include "cuda/run.h"

namespace jaxops::cuda {

void run_distances(const PairwiseProblem& problem, const Device& device, Scratch scratch);
void run_jvp(const PairwiseProblem& problem, const Device& device, Scratch scratch);
void run_vjp(const PairwiseProblem& problem, const Device& device, Scratch scratch);

}  // namespace jaxops::cuda
