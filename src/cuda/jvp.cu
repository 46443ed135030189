#include "cuda/direct.h"

namespace jaxops::cuda {

void run_jvp(const PairwiseProblem& problem, const Device& device, Scratch scratch) {
  visit_slope(problem, [&]<class Metric>(const Metric& metric) {
    run_direct(Tangent<Metric>(metric, problem), problem, device, scratch);
  });
}

}  // namespace jaxops::cuda
