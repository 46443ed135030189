// Every problem whose values are distances, so that they share each metric's kernels.
#include "cuda/pairs/direct.h"
#include "cuda/pairs/tensor.h"

namespace jaxops::cuda {
namespace {

// Calls visitor(formula, the parts of uncut rows).
void visit_formula(const PairProblem& problem, auto visitor) {
  visit_compute_type(problem.compute, [&]<class T>(T) {
    visit_distance<T>(problem.metric, [&]<class Metric>(const Metric& metric) {
      visitor(Distance<Metric>(metric, problem), Parts<StateOf<Metric>>{1, problem.d, nullptr});
    });
  });
}

}  // namespace

void run(const DistanceProblem& problem, const Device& device, Scratch scratch) {
  visit_formula(problem, [&]<class Metric>(const Distance<Metric>& distance, auto whole) {
    if constexpr (kExpands<Metric>) {
      static_assert(DirectTile<Distance<Metric>>::kSide == kTensorSide);
      const bool* left = problem.by_differences
                             ? nullptr
                             : launch_tensor_distances(distance.metric, problem, device, scratch);
      if (left) return launch_tiles(distance, problem, device, whole, left);
    }
    run_direct(distance, problem, device, scratch);
  });
}

void run(const PairedProblem& problem, const Device& device, Scratch) {
  visit_formula(problem, [&](const auto& distance, auto whole) {
    launch_teams(distance, problem, device, whole, team_for_features(problem.d));
  });
}

void run(const NeighbourProblem& problem, const Device& device, Scratch scratch) {
  visit_formula(problem, [&]<class Metric>(const Distance<Metric>& distance, auto) {
    if constexpr (kExpands<Metric>) {
      if (!problem.spans && launch_tensor_neighbours(distance.metric, problem, device, scratch))
        return;
    }
    run_direct_neighbours(distance, problem, device, scratch);
  });
}

}  // namespace jaxops::cuda
