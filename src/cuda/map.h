// What the two kernels for elementwise maps and their sums have in common.
#pragma once

#include "common/sum.h"
#include "cuda/teams.h"
#include "ops/map_list.h"

namespace jaxops::cuda {

inline constexpr int kMapThreads = 256;
// More runs per thread spread the cost of starting it; fewer keep a small array on many
// multiprocessors.
inline constexpr int kRunsPerThread = 8;
// More blocks per multiprocessor even out the last wave, and leave more partial sums to add.
inline constexpr int kBlocksPerMultiprocessor = 24;

struct SumSlots {
  Run<double> slots[kMapThreads];
};

// The op on each element of a run of each operand.
template <class Op, class T>
JAXOPS_DEVICE Run<T> apply_to_runs(const Run<T> (&runs)[Op::kArity]) {
  Run<T> results;
  JAXOPS_UNROLL
  for (int e = 0; e < kRun; ++e) {
    Pack<T, Op::kArity> operands;
    JAXOPS_UNROLL
    for (int a = 0; a < Op::kArity; ++a) operands[a] = runs[a][e];
    results[e] = apply<Op>(operands);
  }
  return results;
}

}  // namespace jaxops::cuda
