// Every kind of problem whose result is distances, so that they share each metric's kernels.
#include "cuda/direct.h"
#include "cuda/tensor.h"

namespace jaxops::cuda {

void run_distances(const PairwiseProblem& problem, const Device& device, Scratch scratch) {
  visit_distance(problem, [&]<class Metric>(const Metric& metric) {
    const Distance<Metric> distance(metric, problem);
    const Parts<StateOf<Metric>> whole{1, problem.d, nullptr};
    if (problem.kind == PairwiseProblem::kPaired) {
      return launch_teams(distance, problem, device, whole, team_for_features(problem.d));
    }
    if (problem.kind == PairwiseProblem::kNeighbours) {
      if constexpr (kExpands<Metric>) {
        if (launch_tensor_neighbours(metric, problem, device, scratch)) return;
      }
      return run_direct_neighbours(distance, problem, device, scratch);
    }
    if constexpr (kExpands<Metric>) {
      static_assert(DirectTile<Distance<Metric>>::kSide == kTensorSide);
      if (const bool* left = launch_tensor_distances(metric, problem, device, scratch)) {
        return launch_tiles(distance, problem, device, whole, left);
      }
    }
    run_direct(distance, problem, device, scratch);
  });
}

}  // namespace jaxops::cuda
