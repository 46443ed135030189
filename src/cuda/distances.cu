#include "cuda/direct.h"
#include "cuda/tensor.h"

namespace jaxops::cuda {

void run_distances(const PairwiseProblem& problem, const Device& device, Scratch scratch) {
  visit_metric(problem, [&]<class Metric>(const Metric& metric) {
    const Distance<Metric> distance(metric, problem);
    if constexpr (kExpands<Metric>) {
      static_assert(DirectTile<Distance<Metric>>::kSide == kTensorSide);
      if (const bool* left =
              launch_tensor_distances(problem, kIsSquared<Metric>, device, scratch)) {
        return launch_tiles(distance, problem, device, {1, problem.d, nullptr}, left);
      }
    }
    run_direct(distance, problem, device, scratch);
  });
}

}  // namespace jaxops::cuda
