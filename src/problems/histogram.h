// Sums over the pairs in bins of Euclidean distance.
#pragma once

#include "problems/space.h"

namespace jaxops {

enum class Tally {
  kCounts,      // The result has a row of bins for each segment.
  kOntoBins,    // Likewise, and a pair counts as the product of its weights.
  kOntoQueries  // For each query: its points' weights, each times the table's entry for its bin.
};

// If it has y, those are the points, and there is no tree. Both sides are then sorted by segment.
struct HistogramProblem : PairProblem {
  Tally tally;
  Space space;  // If it is mutual, so are the weights, and only a query's own point is omitted.
  int64_t segments, bins;  // The pairs of later segments are dropped.
  Operand limits;          // (bins + 1). Bin b is from above limit b up to limit b + 1.
  // (n), (m) and (segments, bins). They have the results' dtype, which may be wider than the rows'.
  Operand query_weights, point_weights, table;
  // As in a SearchProblem. If the user's sides are mirrored, it has a row for each point instead.
  Operand omitted;
  int64_t omissions;
  bool mirrored;
  Operand rests;  // A result: what rounding has taken from the first.
};

}  // namespace jaxops
