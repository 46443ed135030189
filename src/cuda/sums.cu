#include "cuda/sums.h"

namespace jaxops::cuda {
namespace {

// Brings the parts of a sum to one shift and adds them, with a team for each value of the result.
template <class T>
struct MergeSums {
  using Shared = NoShared;
  static constexpr int kThreads = 128, kResident = 4;

  KernelSum<T> sum;
  Divisor channels;
  int team;

  JAXOPS_DEVICE void operator()(Shared&) const {
    const int64_t index = block_index() * (kThreads / team) + thread_index() / team;
    if (index >= sum.pairs.result_size) return;
    const auto [query, channel] = channels.divide(index);
    const int member = thread_index() & (team - 1);

    T shift = kLeastShift<T>;
    for (int64_t part = member; part < sum.parts.value(); part += team) {
      shift = max(shift, load(sum.result_row(part, query) + sum.channels));
    }
    shift = across_lanes(shift, team, [](T a, T b) { return max(a, b); }, team);

    Sum<T> weights, values;
    for (int64_t part = member; part < sum.parts.value(); part += team) {
      const T* row = sum.result_row(part, query);
      const double factor = exponential(load(row + sum.channels) - shift);
      weights.add(factor * load(row + sum.channels + 1));
      if (factor != 0) values.add(factor * load(row + channel));
    }
    const T total = sum_lanes(weights.value(), team, team);
    const T value = sum_lanes(values.value(), team, team);
    if (member == 0) sum.store_result(query, channel, shift, total, value);
  }
};

template <class T>
void run_sum(const PairwiseProblem& problem, const Device& device, Scratch scratch) {
  KernelSum<T> sum(problem);
  bool launched = false;
  if constexpr (sizeof(T) == 4) launched = launch_short_sums(sum, problem, device, scratch);
  if (!launched) launch_tiled_sums(sum, problem, device, scratch);

  if (problem.kind != PairwiseProblem::kKernelSum) return sum.join(device);
  if (sum.parts.value() == 1) return;
  const int team = team_for(sum.parts.value() / kRun, kWarp);
  launch(device, ceil_div(problem.result_size * team, MergeSums<T>::kThreads),
         MergeSums<T>{sum, sum.channels, team});
}

}  // namespace

void run_kernel_sum(const PairwiseProblem& problem, const Device& device, Scratch scratch) {
  visit_compute_type(problem.compute, [&]<class T>(T) { run_sum<T>(problem, device, scratch); });
}

}  // namespace jaxops::cuda
