// Work on pairs of a row of x (n, d) and a row of y (m, d).
#pragma once

#include "common/broadcast.h"
#include "ops/metrics/list.h"

namespace jaxops {

// A matrix in each batch. A vector is a matrix of one column.
struct Operand {
  Buffer first;
  int64_t stride = 0;  // From one row to the next: 0 if they are all the same.
  // Which of the strides of a batch axis is its own. The first is always 0, and is that of an
  // operand which the call does not have.
  int slot = 0;

  explicit operator bool() const { return slot > 0; }
};
inline constexpr int kMostSlots = 27;

// The points that each query leaves out. An index that no point has stands for none.
struct Exclusions : Operand {
  int64_t columns = 1;
};

struct PairProblem {
  DType compute;  // Rows of words are labelled with it too.
  MetricChoice metric;
  int64_t n, m, d;
  bool triangle = false;        // Only the pairs i < j count, where m = n.
  bool by_differences = false;  // Whether distances must not come from products.
  Axes batches;  // Collapsed. Only a gradient's result may repeat, and so sum, along one.
  Operand x, y, result;
  Operand weights;      // (1, d), if the metric takes them.
  int64_t result_size;  // Never 0.
  // (n, 2), if a reduction's rows are sorted by segment: the first row of y that each row of x
  // meets, and the end. Spans ascend, and are equal or disjoint. No result sums over their batches.
  Operand spans;
};

// The result is (n, m), or a triangle's pairs row after row.
struct DistanceProblem : PairProblem {};

// One distance per batch, with n = m = 1, in an order that depends on d alone. Rows are normalised
// by it, so equal rows must get equal bits from calls of any two shapes.
struct PairedProblem : PairProblem {};

// A derivative of distances for one side.
struct DerivativeProblem : PairProblem {
  bool of_x;
  Operand seed;
  Operand distances;  // (n, m), of the compute dtype.
  // Whether they are those of these very rows. With weights, or at second order, they are not.
  bool has_own_distances;
};
// The seed is a cotangent (n, m), and the result is shaped like the side.
struct GradientProblem : DerivativeProblem {};
// The seed is a tangent of the side, and the result is (n, m).
struct TangentProblem : DerivativeProblem {};

// The row (d) of each batch, over its norm. The result is of the compute dtype.
struct UnitProblem {
  int64_t d;
  Axes batches;
  Operand rows, result;
  int64_t result_size;
};

// Points as the sieve takes them: see cpu/pairs/sieve/rounding.h.
struct RoundedRows {
  Operand centre;     // (1, d), float32.
  Operand words;      // (m, words_of(d)), int32.
  Operand summaries;  // (m, 3), float32.
};
inline int64_t words_of(int64_t d) { return ceil_div(d, 4); }

// Fills the words and the summaries, given the centre.
struct RoundingProblem {
  int64_t m, d;
  bool to_unit;  // Whether each row is first brought to norm 1.
  Axes batches;
  Operand points, result;  // The second is the words.
  RoundedRows rounded;
  int64_t result_size;
};

// The result (n, k), of the compute dtype, and `indices` hold each row of x's nearest rows of y.
struct NeighbourProblem : PairProblem {
  int64_t k;
  Operand present;      // (m), boolean: the rows that may be found.
  Exclusions excluded;  // One for each query.
  Buffer indices;
  // Only on a CPU.
  bool raw_points = false;  // Whether each row of y is to be brought to norm 1 as it is read.
  RoundedRows index;        // Of y, if the call has one.
};

// Between a symmetric (n, n) matrix with a zero diagonal, and its entries above the diagonal. They
// may have any dtype.
struct SquareformProblem {
  bool to_square;
  int64_t n;
  Axes batches;
  Operand from, result;
  int64_t result_size;
};

}  // namespace jaxops
