#include "common/problem.h"

namespace jaxops {

std::string_view target_name(size_t target) {
  if (target < MapOps::kSize) return MapOps::names()[target];
  if (target < kCudaTargets) return kPairwiseTargets[target - MapOps::kSize];
  return kRowTargets[target - kCudaTargets];
}

std::optional<Problem> make_problem(size_t target, const Call& call) {
  if (target < MapOps::kSize) return map_problem(target, call);
  if (target < kCudaTargets) return pairwise_problem(target - MapOps::kSize, call);
  return row_problem(target - kCudaTargets, call);
}

}  // namespace jaxops
