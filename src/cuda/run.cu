#include "cuda/run.h"

#include "common/check.h"
#include "cuda/platform.h"

namespace jaxops::cuda {

Device current_device(CUstream_st* stream) {
  const int capability = compute_capability();
  check(capability >= 80, "the CUDA kernels need sm_80 or later, but this GPU is sm_", capability,
        "; reinstall with JAXOPS15_CUDA=OFF to use plain JAX on it");
  return {stream, capability, multiprocessor_count()};
}

void run(const Problem& problem, const Device& device, Scratch scratch) {
  if (const auto* map = std::get_if<MapProblem>(&problem)) return run_map(*map, device, scratch);
  run_pairwise(std::get<PairwiseProblem>(problem), device, scratch);
}

}  // namespace jaxops::cuda
