#include "cuda/direct.h"

namespace jaxops::cuda {

void run_jvp(const PairwiseProblem& problem, const Device& device, Scratch scratch) {
  visit_metric(problem, [&]<class Metric>(const Metric& metric) {
    if constexpr (Differentiable<Metric>) {
      run_direct(Tangent<Metric>(metric, problem), problem, device, scratch);
    }
  });
}

}  // namespace jaxops::cuda
