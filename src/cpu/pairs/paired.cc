// One distance per batch, with lanes along the features.
#include "common/list.h"
#include "cpu/pairs/measure.h"
#include "cpu/pairs/plan.h"

namespace jaxops::cpu {
namespace {

// Pairs that are finished together, and the features that a task takes at least.
constexpr int kRun = 256, kTaskFeatures = 1 << 15;

template <class T>
void measure_pairs(const PairwiseProblem& problem, const Measure<T>& measure, int64_t first,
                   int count) {
  T sums[4][kRun], staging[kRun];
  const States<T> states{sums[0], kRun};
  const auto rows_of = [&](const Batch& batch) {
    return RowPair{batch[kX], batch[kY], batch[kWeights], problem.d};
  };
  for_each_batch(Batch{&problem}, problem.batches, first, count,
                 [&](int64_t p, const Batch& batch) { measure.pair(rows_of(batch), states + p); });
  write_with(problem.arrays[kResult] + first, count, staging, [&](T* out) {
    if (!measure.finish(states, count, out)) return;
    for_each_batch(
        Batch{&problem}, problem.batches, first, count, [&](int64_t p, const Batch& batch) {
          if (measure.trust.doubts(Pack<T, 2>{sums[0][p], sums[measure.states.width - 1][p]}))
            out[p] = measure.careful(rows_of(batch));
        });
  });
}

}  // namespace

Job plan_paired(const PairwiseProblem& problem) {
  Job job;
  visit_compute_type(problem.compute, [&]<class T>(T) {
    const auto measure = Measure<T>::of(problem);
    const int64_t size = problem.result_size,
                  pairs = ceil_div(kTaskFeatures, problem.d + kLanes<T>);
    const double instructions =
        size * (60.0 + ceil_div(problem.d, kLanes<T>) * (measure->cost + 16));
    job = {{ceil_div(size, pairs), instructions, [=](int64_t task) {
              const int64_t end = std::min(size, (task + 1) * pairs);
              for (int64_t first = task * pairs; first < end; first += kRun) {
                measure_pairs(problem, *measure, first, std::min<int64_t>(kRun, end - first));
              }
            }}};
  });
  return job;
}

}  // namespace jaxops::cpu
