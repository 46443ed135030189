#include "targets/formulas.h"

#include "common/check.h"
#include "targets/space.h"

namespace jaxops {

std::optional<Problem> formula_problem(const FormulaCode& code, const Call& call) {
  using enum Reader::Type;
  using enum FormulaReducer;
  const bool has_shifts = code.within && code.reducer == kSmallest;
  const bool has_deposits = code.deposited + code.totals > 0;
  const bool has_other_results = code.has_both_sides() && !code.mutual;
  const size_t own_results = code.reducer == kStore ? 1 : 2 + (has_shifts || has_deposits);
  const size_t after_space = 4 + code.within * space_operands(call);
  const bool has_order = code.within && has_other_results;
  const bool has_spans = !code.within && call.attributes.flag("spans");
  Reader read(call, after_space + has_order + has_spans, own_results + 2 * has_other_results,
              false);
  FormulaProblem problem{};
  problem.code = code;
  problem.compute = call.results[0].buffer.dtype;
  check(problem.compute == (code.float64 ? DType::kFloat64 : DType::kFloat32),
        "the result does not have the formula's precision");

  const auto columns = [](int64_t count) { return std::max<int64_t>(count, 1); };
  read.size('a') = columns(code.own), read.size('b') = columns(code.other);
  read.size('p') = columns(code.parameters), read.size('q') = code.pairs;
  problem.x = read.operand(0, "na", kWord);
  problem.y = read.operand(1, "mb", kWord);
  problem.parameters = read.operand(2, "1p", kWord);
  if (code.pairs) {
    const bool are_reals = is_floating(call.operands[3].buffer.dtype);
    problem.pairs = read.operand(3, "qmn", are_reals ? kCompute : kWord);
  }
  problem.n = read.size('n'), problem.m = read.size('m');
  check(!code.mutual || problem.n == problem.m, "mutual code needs the same rows on both sides");
  if (code.within) {
    problem.space = read_euclidean_space(read, call, 4, problem);
    problem.space->mutual |= code.mutual;
    problem.diagonal = code.mutual && call.attributes.integer("diagonal");
  }
  if (has_order) problem.space->order = read.operand(after_space, "n", kInt32);
  if (has_spans) problem.spans = read.operand(after_space, "n2", kIndex);

  if (code.reducer == kStore) {
    problem.result = read.result(0, "mn", kCompute);
    return read.finish(problem);
  }
  problem.k = code.reducer == kSmallest ? call.attributes.integer("k") : 1;
  check(problem.k >= 1 && problem.k <= std::max<int64_t>(problem.m, 1), "cannot keep ", problem.k,
        " values of ", problem.m);
  read.size('r') = columns(code.for_own.reals) * problem.k;
  read.size('s') = code.reducer == kSum ? columns(code.for_own.integers) : read.size('r');
  problem.result = read.result(0, "nr", kCompute);
  problem.second = read.result(1, "ns", code.reducer == kLogSumExp ? kCompute : kIndex);
  check(code.reducer != kSum || size_of(problem.second.first.dtype) == size_of(problem.compute),
        "the sums of integers must be as wide as the others");
  check(code.reducer != kSmallest || problem.second.first.dtype == DType::kInt64 ||
            problem.m <= INT32_MAX,
        "too many rows for int32 indices");
  if (has_shifts) {
    check(problem.k == 1, "only the least value within a radius can be kept");
    read.size('t') = code.for_own.reals * problem.d;
    problem.shifts = read.result(2, "nt", kInt32).first;
  }
  const auto batch_of = [&](int i) {
    return call.results[i].shape.first(call.results[i].shape.size() - 2);
  };
  check(std::ranges::equal(batch_of(0), batch_of(1)), "the results must have one batch shape");
  if (has_other_results) {
    read.size('v') = columns(code.for_other.reals),
    read.size('i') = columns(code.for_other.integers);
    SideResults& other = problem.other_results;
    other.values = read.result(own_results, "mv", kCompute);
    other.second = read.result(own_results + 1, "mi", kIndex);
    check(other.second.first.dtype == problem.second.first.dtype,
          "both sides' integers must have one type");
    check(std::ranges::equal(batch_of(own_results), batch_of(own_results + 1)),
          "the other side's results must have one batch shape");
    check(problem.n > 0 && problem.m > 0 && element_count(call.results[0].shape) > 0 &&
              element_count(call.results[own_results].shape) > 0,
          "both sides need some rows");
  }
  if (has_deposits) {
    read.size('e') = code.deposited + code.totals;
    problem.deposits = read.total(2, "e", kCompute);
    problem.deposits_size = element_count(call.results[2].shape);
    check(element_count(call.results[0].shape) > 0, "deposits need some rows");
  }
  return read.finish(problem, code.reducer == kSum && !code.within);
}

}  // namespace jaxops
