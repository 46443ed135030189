// Work on every pair of a row of x and a row of y, checked.
#pragma once

#include <optional>
#include <vector>

#include "common/broadcast.h"
#include "common/call.h"

namespace jaxops {

// A distance for each pair of a row of x (n, d) and a row of y (m, d), or a derivative of it.
struct PairwiseProblem {
  enum Kind {
    kDistances,  // result (n, m)
    kVjpX,       // result (n, d) from the cotangent `seed` (n, m) and the distances
    kVjpY,       // result (m, d), likewise
    kJvpX,       // result (n, m) from x's tangent `seed` (n, d) and the distances
    kJvpY,       // result (n, m) from y's tangent `seed` (m, d), likewise
  };
  enum Role { kX, kY, kSeed, kResidual, kResult, kRoles };

  Kind kind;
  size_t metric;  // Index into Metrics.
  double p;
  DType compute;  // The residual, which holds the distances, has this dtype.
  Buffer arrays[kRoles];
  int64_t n, m, d;
  // Collapsed; strides follow `arrays`. Only a VJP's result may repeat, and so sum, along an axis.
  // Batches that share one y have been folded into n.
  Axes batches;
  int64_t result_size;  // Never 0.
};

// In the order of PairwiseProblem::Kind.
inline constexpr std::string_view kPairwiseTargets[] = {"cdist", "cdist_vjp_x1", "cdist_vjp_x2",
                                                        "cdist_jvp_x1", "cdist_jvp_x2"};

std::optional<PairwiseProblem> pairwise_problem(size_t target, const Call& call);

}  // namespace jaxops
