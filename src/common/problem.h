// What a back end is asked to compute. A problem has been checked, and owns all but its elements.
#pragma once

#include <optional>
#include <variant>

#include "common/map_problem.h"
#include "common/pairwise_problem.h"
#include "common/row_problem.h"
#include "ops/map_list.h"

namespace jaxops {

using Problem = std::variant<MapProblem, PairwiseProblem, RowProblem>;

// The custom-call targets are numbered in the order of those three. CUDA has the first two kinds.
inline constexpr size_t kCudaTargets = MapOps::kSize + std::size(kPairwiseTargets);
inline constexpr size_t kTargets = kCudaTargets + std::size(kRowTargets);

std::string_view target_name(size_t target);

// Throws std::invalid_argument for a malformed call, and returns nothing if all results are empty.
std::optional<Problem> make_problem(size_t target, const Call& call);

}  // namespace jaxops
