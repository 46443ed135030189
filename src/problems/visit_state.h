// From a block's reducer to the type of its state.
#pragma once

#include "ops/reducers/blocks.h"
#include "problems/blocks.h"

namespace jaxops {

// Calls visitor(state, T{}) with the state of no pairs.
auto visit_state(const BlockProblem& problem, auto visitor) {
  return visit_compute_type(problem.compute, [&]<class T>(T zero) {
    if (problem.reducer == FormulaReducer::kSum) return visitor(SumState<T>{}, zero);
    if (problem.reducer == FormulaReducer::kLogSumExp) return visitor(LogSumState<T>{}, zero);
    return visitor(LeastState<T>{}, zero);
  });
}

}  // namespace jaxops
