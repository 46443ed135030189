// How threads share out all the pairs.
#pragma once

#include "cuda/pairs/formula_kernel.h"
#include "custom/cuda_formula/types.h"

namespace jaxops::formula {

using cuda::kWarp;
using Kernel = cuda::FormulaKernel<T>;

// One own row in one batch, against every `step`-th other row from `first` on. Its `take(j,
// values)` gets each of them. With kInStep, all lanes go on to the same round, on values that are
// absent.
template <class Formula, class Take, bool kInStep>
struct Thread {
  const Kernel& kernel;
  Pack<int64_t, Kernel::kArrays> at;
  int64_t i;
  int first, step;
  Take& take;

  JAXOPS_DEVICE Real read(Kernel::Array array, int64_t index) const {
    return cuda::load(kernel.arrays[array] + at[array] + index);
  }

  struct Row {
    const Thread& thread;
    int64_t j;

    JAXOPS_DEVICE Real other(int c) const {
      return thread.read(Kernel::kOther, j * Formula::kOther + c);
    }
    JAXOPS_DEVICE Real pair(int c) const {
      return thread.read(Kernel::kPairs, (c * thread.kernel.m + j) * thread.kernel.n + thread.i);
    }
  };

  JAXOPS_DEVICE Real own(int c) const { return read(Kernel::kOwn, i * Formula::kOwn + c); }
  JAXOPS_DEVICE Real parameter(int c) const { return read(Kernel::kParameters, c); }
  JAXOPS_DEVICE Real lookup(Integer place) const {
    return read(Kernel::kParameters, Formula::kParameters + below(Formula::kTable, place));
  }

  template <class Body>
  JAXOPS_DEVICE void each(Real absent, Body body) const {
    JAXOPS_NO_UNROLL
    for (int64_t j = first; j - (kInStep ? first : 0) < kernel.m; j += step) {
      auto values = body(Row{*this, j < kernel.m ? j : kernel.m - 1});
      if (kInStep) values.keep &= j < kernel.m;
      if (kInStep || Formula::kMasks) values.mask(absent);
      take(j, values);
    }
  }
};

// A thread's place, where lanes are own rows.
template <class Formula>
struct AllPairs : Kernel {
  JAXOPS_DEVICE int64_t batch() const { return blocks.divide(cuda::block_index()).quotient; }
  JAXOPS_DEVICE int64_t own() const {
    return blocks.divide(cuda::block_index()).remainder * kWarp + cuda::thread_index() % kWarp;
  }
  // Whether this thread stores its row's results.
  JAXOPS_DEVICE bool leads() const { return cuda::thread_index() < kWarp && own() < n; }

  // Calls take(j, values) for this thread's pairs. Returns the row of its results.
  template <class Take>
  JAXOPS_DEVICE int64_t for_pairs(Take take) const {
    JAXOPS_NO_UNROLL
    for (int64_t b = 0; own() < n && b < summed; ++b) {
      Formula::run(Thread<Formula, Take, false>{*this, batches.locate(batch() * summed + b), own(),
                                                cuda::thread_index() / kWarp, kWarps, take});
    }
    return batch() * n + own();
  }

  // In the first warp, calls merge(a, b) with each later warp's words. The whole block must call
  // it.
  template <class Merge>
  static JAXOPS_DEVICE void across_warps(Shared& shared, T a, T b, Merge merge) {
    cuda::sync_block();
    shared[0][cuda::thread_index()] = a, shared[1][cuda::thread_index()] = b;
    cuda::sync_block();
    JAXOPS_NO_UNROLL
    for (int t = cuda::thread_index() + kWarp; cuda::thread_index() < kWarp && t < kThreads;
         t += kWarp)
      merge(shared[0][t], shared[1][t]);
  }
};

}  // namespace jaxops::formula
