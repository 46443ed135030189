#include "cuda/pairs/formula_kernel.h"
#include "cuda/run.h"

namespace jaxops::cuda {

void run(const FormulaProblem& problem, const Device& device, Scratch) {
  if (problem.space) return run_within_radius(problem, device);
  visit_compute_type(problem.compute, [&]<class T>(T) {
    using Kernel = FormulaKernel<T>;
    const Partition batches = partition(problem.batches, problem.result.slot);
    const bool by_warps = problem.code.reducer == FormulaReducer::kSmallest;
    const int64_t blocks = ceil_div(problem.n, by_warps ? Kernel::kWarps : kWarp);
    const auto start = [](const Operand& operand) { return static_cast<T*>(operand.first.data); };
    const int slots[] = {problem.x.slot, problem.y.slot, problem.parameters.slot,
                         problem.pairs.slot};
    launch_exported(problem.code.entry, device, volume(batches.kept) * blocks,
                    Kernel{{start(problem.x), start(problem.y), start(problem.parameters),
                            start(problem.pairs)},
                           start(problem.result),
                           problem.second.first,
                           problem.n,
                           problem.m,
                           problem.k,
                           volume(batches.summed),
                           blocks,
                           Walk<Kernel::kArrays>(sums_last(batches), slots)});
  });
}

}  // namespace jaxops::cuda
