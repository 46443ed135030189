// What a back end is asked to compute. A problem has been checked, and owns all but its elements.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "common/array.h"
#include "common/broadcast.h"

namespace jaxops {

// result = op(operands...), element by element, summed along every axis on which the result
// repeats. A sum of nothing is 0.
struct MapProblem {
  size_t op;                   // Index into MapOps.
  DType compute;               // Float64 goes with float64 and bool alone; float32 with the rest.
  std::vector<Buffer> arrays;  // The op's operands, then a mean's count, then the result.
  Axes axes;                   // Collapsed; strides follow `arrays`.
  int64_t result_size;         // Never 0.
  bool mean;                   // Each sum is divided by the count, which broadcasts to the result.

  size_t result() const { return arrays.size() - 1; }
  size_t count() const { return arrays.size() - 2; }
  bool sums() const { return mean || volume(axes) != result_size; }
};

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

using Problem = std::variant<MapProblem, PairwiseProblem>;

// These throw std::invalid_argument for a malformed call, and return nothing for an empty result.
std::optional<Problem> map_problem(size_t op, std::span<const Array> operands, Array result);
std::optional<Problem> pairwise_problem(PairwiseProblem::Kind kind, std::string_view metric,
                                        double p, std::span<const Array> operands, Array result);

}  // namespace jaxops
