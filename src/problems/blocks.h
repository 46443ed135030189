// The two ends of a loop in which XLA evaluates a formula: one lists pairs, and one keeps values.
#pragma once

#include "ops/space/cursor.h"
#include "problems/formulas.h"

namespace jaxops {

// A stretch of the pairs within a radius. It has one batch of its own, for all the space's.
struct StretchProblem : PairProblem {
  Space space;
  Operand counts;  // (n): of each query's pairs.
  const Cursor* cursor;
  int64_t length;  // The most pairs that it may have,
  int64_t window;  // and the most queries.

  // The result is each pair's query, among those of all batches.
  Cursor* next;
  int32_t* offsets;  // (window + 1): where each query's pairs begin, for the kernels' own use.
  Operand points;
  Operand shifts;  // With d columns, or none.
};

// Adds m rows of d values to n rows of states, in place.
struct BlockProblem : PairProblem {
  static constexpr int kFields = 3;

  FormulaReducer reducer;
  Operand fields[kFields];  // (n, d). One that a reducer lacks has no data.
  Operand values;           // (m, d)
  Operand rows;             // (m). A value whose row does not exist is dropped.
  Operand indices, images;  // (m): the labels, for the smallest.
  Operand order;            // (m), if the rows are sorted: the value that each of them belongs to.
};

}  // namespace jaxops
