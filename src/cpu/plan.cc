#include "cpu/plan.h"

#include "cpu/memory.h"

namespace jaxops::cpu {
namespace {

void prepare_results(const MapProblem& problem) {
  request_huge_pages(problem.arrays.back(), problem.result_size);
  for (Buffer other : problem.other_results) request_huge_pages(other, problem.result_size);
}
void prepare_results(const RowProblem&) {}    // Their plans know the sizes.
void prepare_results(const BlockProblem&) {}  // They are in use already.
void prepare_results(const auto& pairs) {
  request_huge_pages(pairs.result.first, pairs.result_size);
}

}  // namespace

template <class Kind>
Job plan_of(const Kind& problem) {
  Job plan(const Kind&);
  return prepare_results(problem), plan(problem);
}

}  // namespace jaxops::cpu

void jaxops15_plan(const jaxops::Problem& problem, jaxops::cpu::Job& job) {
  job = std::visit([](const auto& specific) { return jaxops::cpu::plan_of(specific); }, problem);
}
