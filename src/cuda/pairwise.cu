#include "cuda/pairwise.h"

namespace jaxops::cuda {

void run_pairwise(const PairwiseProblem& problem, const Device& device, Scratch scratch) {
  switch (problem.kind) {
    case PairwiseProblem::kDistances:
      return run_distances(problem, device, scratch);
    case PairwiseProblem::kVjpX:
    case PairwiseProblem::kVjpY:
      return run_vjp(problem, device, scratch);
    case PairwiseProblem::kJvpX:
    case PairwiseProblem::kJvpY:
      return run_jvp(problem, device, scratch);
  }
}

}  // namespace jaxops::cuda
