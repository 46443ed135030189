#include "cuda/direct.h"

namespace jaxops::cuda {

void run_distances(const PairwiseProblem& problem, const Device& device, Scratch scratch) {
  visit_metric(problem, [&]<class Metric>(const Metric& metric) {
    run_direct(Distance<Metric>(metric, problem), problem, device, scratch);
  });
}

}  // namespace jaxops::cuda
