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
}  // namespace jaxops::cpu

void jaxops15_plan(const jaxops::Problem& problem, jaxops::cpu::Job& job) {
  std::visit([](const auto& specific) { jaxops::cpu::prepare_results(specific); }, problem);
  job = std::visit([](const auto& specific) { return jaxops::cpu::plan(specific); }, problem);
}
