#include "cuda/run.h"
#include "cuda/tree/formula_kernel.h"

namespace jaxops::cuda {

void run_within_radius(const FormulaProblem& problem, const Device& device) {
  visit_compute_type(problem.compute, [&]<class T>(T) {
    using Kernel = RadiusKernel<T>;
    const auto start = [](const Operand& operand) { return static_cast<T*>(operand.first.data); };
    const int64_t threads = volume(problem.batches) * problem.n;
    const std::vector<int> slots =
        SpaceArrays<T>::slots(*problem.space, {problem.x, problem.y, problem.parameters});
    launch_exported(problem.code.entry, device, ceil_div(threads, Kernel::kThreads),
                    Kernel{SpaceArrays<T>::of(problem, *problem.space, Norm::kEuclidean),
                           {start(problem.x), start(problem.y), start(problem.parameters)},
                           start(problem.result),
                           problem.second.first,
                           static_cast<int32_t*>(problem.shifts.data),
                           threads,
                           problem.n,
                           Walk<Kernel::kArrays>(problem.batches, slots)});
  });
}

}  // namespace jaxops::cuda
