// Kernel sums: the logits of all points, and the sums of their exponentials.
#include "cpu/pairs/formulas/logits.h"
#include "cpu/pairs/reduce.h"
#include "cpu/pairs/reducers/logsumexp.h"
#include "cpu/pairs/traversals/all.h"

namespace jaxops::cpu {
namespace {

template <class T>
void store_sums(const KernelSumProblem& problem, const Share& share, ExponentialSums<T>& sums) {
  T* totals = static_cast<T*>(problem.totals.first.data) + 2 * share.row;
  T* result = static_cast<T*>(problem.result.first.data) + problem.channels * share.row;
  for (int q = 0; q < share.count; ++q) {
    const T total = problem.reduction == Reduction::kSum ? 1 : sums.total(q);
    *totals++ = sums.shift(q), *totals++ = total;
    for (int64_t c = 0; c < problem.channels; ++c) {
      *result++ =
          problem.has_values() ? mean_of(sums.sum(q, c), total) : log_total(sums.shift(q), total);
    }
  }
}

template <class T>
Job plan_sums(const KernelSumProblem& problem) {
  const auto work = std::make_shared<KernelWork<T, KernelSumProblem>>(problem, true);
  const int64_t group = std::min<int64_t>(work->shares.group_rows,
                                          problem.spans ? work->shares.usual_own : INT64_MAX);
  // Derivatives subtract a shift from logits that they compute again, so those need the same bits.
  if (problem.reduction == Reduction::kSum)
    work->expansion = Expansion::of(problem, 1.0 / group + 100.0 / work->shares.usual_other);
  const int64_t values = problem.has_values() ? problem.channels : 0;
  return reduce(
      work->shares, problem.d * work->constants.cost + 32 + values, AllRows{},
      [work](const Share& share) { return Logits<T, true>(*work, share); },
      [work, values](const Share& share) {
        const bool shifts = work->problem.reduction != Reduction::kSum;
        return ExponentialSums<T>(share, work->shares.most_chunk_rows(), values, shifts);
      },
      [work](const Share& share, ExponentialSums<T>& sums) {
        store_sums(work->problem, share, sums);
      });
}

}  // namespace

Job plan(const KernelSumProblem& problem) {
  return visit_compute_type(problem.compute, [&]<class T>(T) { return plan_sums<T>(problem); });
}

}  // namespace jaxops::cpu
