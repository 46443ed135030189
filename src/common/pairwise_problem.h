// Work on pairs of a row of x (n, d) and a row of y (m, d), checked.
#pragma once

#include <optional>
#include <vector>

#include "common/broadcast.h"
#include "common/call.h"
#include "ops/kernel_sums.h"

namespace jaxops {

struct PairwiseProblem {
  enum Kind {
    kDistances,  // result (n, m)
    kVjpX,       // result (n, d) from the cotangent `seed` (n, m) and the distances, `residual`
    kVjpY,       // result (m, d), likewise
    kJvpX,       // result (n, m) from x's tangent `seed` (n, d) and the distances
    kJvpY,       // result (n, m) from y's tangent `seed` (m, d), likewise

    // kDistances with n = m = 1, in an order that depends on d alone. Rows are normalised by it, so
    // equal rows must get equal bits from calls of any two shapes.
    kPaired,
    // The distances of the pairs i < j, row after row, where m = n.
    kCondensed,
    // The k nearest rows of y that `mask` (m) has, but for row `excluded[i]` (n), in order of
    // distance and then of index, and with NaN after infinity. result (n, k) has the compute dtype;
    // it and `indices` (n, k) are filled up with infinity and m.
    kNeighbours,

    // Rows of x end in their scale, and rows of y in their log-weight and then their values. All
    // arrays have the compute dtype. result (n, channels) is the reduction, and `totals` (n, 2)
    // holds each row's shift and the sum of its weights; a plain sum has 0 and 1 there.
    kKernelSum,
    // result is shaped like x, from the cotangent `seed`, the sum `residual` and `totals`.
    kKernelVjpX,
    kKernelVjpY,  // result is shaped like y, likewise.
    kKernelVjpW,  // result (n, d) is each row's share of the weights' gradient, likewise.

    // Between x and result, of one dtype, which may be any: a symmetric (n, n) matrix with a zero
    // diagonal, and its entries above the diagonal.
    kToSquare,
    kToCondensed,
  };
  // `weights` (1, d) is there if the metric takes them. An array that a kind lacks is null.
  enum Role { kX, kY, kSeed, kResidual, kResult, kWeights, kTotals, kRoles };
  static constexpr Role kMask = kSeed, kExcluded = kResidual, kIndices = kTotals;

  Kind kind;
  size_t distance, slope;  // Indexes into DistancesOf and SlopesOf, for the kinds that use them.
  int variant;
  double p;
  DType compute;  // The residual has this dtype, and rows of words are labelled with it.
  Buffer arrays[kRoles];
  int64_t n, m, d;
  int64_t x_width, y_width;  // More than d in kernel sums.
  int64_t k, channels;       // A logsumexp has one channel, and no values.
  Reduction reduction;
  Profile<double> profile;
  // Collapsed; strides follow `arrays`. Only a VJP's result may repeat, and so sum, along an axis.
  // Batches that share one y have been folded into n, where the kind allows any n and m.
  Axes batches;
  int64_t result_size;  // Never 0.
};

// In the order of PairwiseProblem::Kind.
inline constexpr std::string_view kPairwiseTargets[] = {"cdist",
                                                        "cdist_vjp_x1",
                                                        "cdist_vjp_x2",
                                                        "cdist_jvp_x1",
                                                        "cdist_jvp_x2",
                                                        "paired",
                                                        "pdist",
                                                        "knn",
                                                        "kernel_sum",
                                                        "kernel_sum_vjp_x",
                                                        "kernel_sum_vjp_y",
                                                        "kernel_sum_vjp_w",
                                                        "to_square",
                                                        "to_condensed"};

std::optional<PairwiseProblem> pairwise_problem(size_t target, const Call& call);

// Where the pairs (i, i + 1), (i, i + 2) ... begin among the pairs of n rows.
JAXOPS_INLINE int64_t condensed_start(int64_t i, int64_t n) { return i * (2 * n - i - 1) / 2; }

}  // namespace jaxops
