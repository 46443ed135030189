#include "cpu/pairs/plan.h"

#include "cpu/memory.h"

namespace jaxops::cpu {

Job plan_pairwise(const PairwiseProblem& problem) {
  request_huge_pages(problem.arrays[PairwiseProblem::kResult], problem.result_size);
  switch (problem.kind) {
    using enum PairwiseProblem::Kind;
    case kDistances:
    case kCondensed:
      return plan_distances(problem);
    case kPaired:
      return plan_paired(problem);
    case kVjpX:
    case kVjpY:
      return plan_vjp(problem);
    case kJvpX:
    case kJvpY:
      return plan_jvp(problem);
    case kNeighbours:
      return plan_neighbours(problem);
    case kKernelSum:
      return plan_kernel_sum(problem);
    case kKernelVjpX:
    case kKernelVjpY:
    case kKernelVjpW:
      return plan_kernel_vjp(problem);
    case kToSquare:
    case kToCondensed:
      break;
  }
  return plan_squareform(problem);
}

}  // namespace jaxops::cpu
