#include "cpu/plan.h"

#include "cpu/memory.h"

namespace jaxops::cpu {
namespace {

Job plan(const MapProblem& problem) {
  request_huge_pages(problem.arrays.back(), problem.result_size);
  for (Buffer other : problem.other_results) request_huge_pages(other, problem.result_size);
  return plan_map(problem);
}

Job plan(const PairwiseProblem& problem) { return plan_pairwise(problem); }
Job plan(const RowProblem& problem) { return plan_rows(problem); }

}  // namespace
}  // namespace jaxops::cpu

void jaxops15_plan(const jaxops::Problem& problem, jaxops::cpu::Job& job) {
  job = std::visit([](const auto& specific) { return jaxops::cpu::plan(specific); }, problem);
}
