// A user's formula over pairs, compiled while the program runs, and what is kept of its values.
//
// The rows of x are those that the results keep. Operands hold words of the compute type's size,
// and are labelled with that type: only the formula knows which of them are integers.
#pragma once

#include <optional>

#include "problems/space.h"

namespace jaxops {

enum class FormulaReducer {
  kSum,        // result (n, reals) and second (n, integers), each of at least one column.
  kStore,      // result (m, n), of the one real value.
  kLogSumExp,  // result and second (n, reals): the shifts and the totals.
  kSmallest,   // result and second (n, reals * k): the values and their indices.
};

struct FormulaCode {
  const void* entry;
  FormulaReducer reducer;
  bool float64;
  bool within;  // Whether it takes only the pairs within a radius, and each image of them.
  int64_t own, other, parameters, pairs;  // The columns that it reads of each operand.
  int64_t reals, integers;                // Its values for each row.
  int64_t deposited;                      // The sums that all its pairs add to, on a CPU.
  int64_t scratch;                        // The vectors that it needs on a CPU.
  double instructions;                    // Per pair, roughly.
};

struct FormulaProblem : PairProblem {
  FormulaCode code;
  Operand parameters;  // (1, parameters)
  Operand pairs;       // (pairs, m, n), if it has any.
  Buffer second;
  int64_t k;
  std::optional<Space> space;  // If the code is for pairs within a radius.
  Operand deposits;            // (deposited). It may sum over any of the batches.
  int64_t deposits_size;
  Buffer shifts;  // Then the smallest have them, as (n, reals * d).
};

}  // namespace jaxops
