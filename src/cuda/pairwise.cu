#include "cuda/pairwise.h"

namespace jaxops::cuda {

void run_pairwise(const PairwiseProblem& problem, const Device& device, Scratch scratch) {
  using enum PairwiseProblem::Kind;
  switch (problem.kind) {
    case kDistances:
    case kPaired:
    case kCondensed:
    case kNeighbours:
      return run_distances(problem, device, scratch);
    case kVjpX:
    case kVjpY:
      return run_vjp(problem, device, scratch);
    case kJvpX:
    case kJvpY:
      return run_jvp(problem, device, scratch);
    case kKernelSum:
    case kKernelVjpX:
    case kKernelVjpY:
    case kKernelVjpW:
      return run_kernel_sum(problem, device, scratch);
    case kToSquare:
    case kToCondensed:
      return run_squareform(problem, device);
  }
}

}  // namespace jaxops::cuda
