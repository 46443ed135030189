// Sums over the points y of a kernel of their distances to each query x, and their derivatives. All
// floating arrays have the compute dtype.
#pragma once

#include "ops/metrics/profile.h"
#include "problems/pairs.h"

namespace jaxops {

enum class Reduction {
  kLogSumExp,  // The logarithm of the sum of a query's weights. It has one channel, and no values.
  kSum,        // The weighted sum of the values. Its shift is 0, and its total counts as 1.
  kMean,       // That, divided by the sum of the weights.
};

struct KernelProblem : PairProblem {
  Reduction reduction;
  Profile<double> profile;
  int64_t channels;
  Operand scales;       // (n)
  Operand log_weights;  // (m)
  Exclusions excluded;  // It may be missing.
  Operand values;       // (m, channels)
  Operand totals;       // (n, 2): each query's shift, and the sum of its shifted weights.

  bool has_values() const { return reduction != Reduction::kLogSumExp; }
};

// The results are (n, channels) and the totals. Derivatives are given both.
struct KernelSumProblem : KernelProblem {};

// A row of the result has the parts that are wanted, side by side and in this order.
struct KernelGradientProblem : KernelProblem {
  Operand cotangent, sums;  // (n, channels)
  bool of_x;
  bool features;    // d: the gradient for the row itself, or else
  bool of_weights;  // a query's share of that for the features' weights.
  bool scalar;      // 1: for a query's scale, or a point's log-weight.
  bool of_values;   // channels: for a point's values.

  int64_t feature_columns() const { return features || of_weights ? d : 0; }
  int64_t value_columns() const { return of_values ? channels : 0; }
  int64_t columns() const { return feature_columns() + scalar + value_columns(); }
};

// Those that a call lacks are zero.
struct KernelTangents {
  Operand x, y, weights, scales, log_weights, values;
};

// The result is the tangent of the sums, (n, channels).
struct KernelTangentProblem : KernelProblem {
  Operand sums;
  KernelTangents tangents;
};

// The result is the tangent of a gradient. The tangents of the sums and of the logarithms of their
// totals must go with the others.
struct KernelCurvatureProblem : KernelGradientProblem {
  KernelTangents tangents;
  Operand cotangent_tangent, sum_tangents, log_total_tangents;
};

}  // namespace jaxops
