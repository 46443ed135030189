// The pairwise kernels' entry points, one for each family of problems.
#pragma once

#include "cuda/run.h"

namespace jaxops::cuda {

void run_distances(const PairwiseProblem& problem, const Device& device, Scratch scratch);
void run_jvp(const PairwiseProblem& problem, const Device& device, Scratch scratch);
void run_vjp(const PairwiseProblem& problem, const Device& device, Scratch scratch);
void run_kernel_sum(const PairwiseProblem& problem, const Device& device, Scratch scratch);
void run_squareform(const PairwiseProblem& problem, const Device& device);

}  // namespace jaxops::cuda
