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

struct ValueCounts {
  int64_t reals, integers;

  int64_t all() const { return reals + integers; }
  bool operator==(const ValueCounts&) const = default;
};

// As jaxops15/_jit/steps.py describes it. Only a CPU's has values for more than the own rows.
struct FormulaCode {
  const void* entry;
  FormulaReducer reducer;
  bool float64;
  bool within;  // Whether it takes only the pairs within a radius, and each image of them.
  int64_t own, other, parameters, pairs;  // The columns that it reads of each operand.
  ValueCounts for_own, for_other;         // A pair's values for its row of x, and of y.
  bool mutual;                            // Whether y is x, and those values are of both ways.
  int64_t totals;                         // Its values that are summed over all pairs.
  int64_t deposits, deposited;            // Those that go to a place of its choice, and the places.
  int64_t scratch;                        // The vectors that it needs on a CPU.
  double instructions;                    // Per pair, roughly.

  bool has_both_sides() const { return mutual || for_other.all(); }
};

// What FormulaReducer calls the result and second, for the rows of one side.
struct SideResults {
  Operand values, second;
  Buffer shifts;  // The smallest within a radius have them, as (n, reals * d).
};

struct FormulaProblem : PairProblem {
  FormulaCode code;
  Operand parameters;  // (1, parameters)
  Operand pairs;       // (pairs, m, n), if it has any.
  Operand second;
  int64_t k;
  std::optional<Space> space;  // If the code is for pairs within a radius.
  Operand deposits;            // (deposited + totals). It may sum over any of the batches.
  int64_t deposits_size;
  Buffer shifts;
  SideResults other_results;  // If the code has values for them, and is not mutual.
  bool diagonal;              // Whether mutual code within a radius takes the pairs (i, i, 0).

  SideResults own_results() const { return {result, second, shifts}; }
};

}  // namespace jaxops
