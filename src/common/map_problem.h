// An elementwise op on broadcast operands, checked.
#pragma once

#include <optional>
#include <vector>

#include "common/broadcast.h"
#include "common/call.h"

namespace jaxops {

// result = op(operands...), element by element, summed along every axis on which the result
// repeats. A sum of nothing is 0.
struct MapProblem {
  size_t op;  // Index into MapOps.
  DType compute;
  std::vector<Buffer> arrays;  // The op's operands, then a mean's count, then the result.
  Axes axes;                   // Collapsed; strides follow `arrays`.
  int64_t result_size;         // Never 0.
  bool mean;                   // Each sum is divided by the count, which broadcasts to the result.

  size_t result() const { return arrays.size() - 1; }
  size_t count() const { return arrays.size() - 2; }
  bool sums() const { return mean || volume(axes) != result_size; }
};

std::optional<MapProblem> map_problem(size_t op, const Call& call);

}  // namespace jaxops
