// The two ends of a loop in which XLA evaluates a formula: one lists pairs, and one keeps values.
#pragma once

#include "problems/formulas.h"

namespace jaxops {

// A stretch of the pairs within a radius. They are numbered batch after batch, and query after
// query in the space's order. The stretch has one batch of its own.
struct StretchProblem : PairProblem {
  Space space;
  Operand first;  // (1): the place of its first query, among those of all batches.
  Operand
      offsets;  // (window + 1): where each query's pairs begin, counted from the stretch's start.
  int64_t window, length;

  // The result is each pair's query, among those of all batches.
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
