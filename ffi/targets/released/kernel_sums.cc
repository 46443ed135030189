// The first version of the kernel sums.
#include "targets/kernel_sums.h"

#include "common/check.h"
#include "targets/targets.h"

namespace jaxops {
namespace {

using enum Reader::Type;

// A row of x (n, e) ends in its scale, and one of y (m, f) in its log-weight
// and then its values.
void read_packed_pairs(const Call& call, Reader& read, size_t first, KernelProblem& problem) {
  const Shape x = call.operands[first].shape;
  check(x.empty() || x.back() > 0, "rows of x must end in their scale");
  if (!x.empty()) read.size('d') = x.back() - 1;
  read.rows(problem, first, "ne", "mf", kCompute);
  read_formula(call, read, problem);
  const int64_t values = read.size('f') - read.size('e');
  check(problem.has_values() ? values > 0 : values == 0,
        "rows of y must end in their log-weight and, unless this is a logsumexp, some values");
  problem.channels = read.size('c') = std::max<int64_t>(values, 1);
  const auto from_column = [](Operand rows, int64_t column) {
    return Operand{rows.first + column, rows.stride, rows.slot};
  };
  problem.scales = from_column(problem.x, problem.d);
  problem.log_weights = from_column(problem.y, problem.d);
  if (values) problem.values = from_column(problem.y, problem.d + 1);
}

std::optional<Problem> packed_gradient(const Call& call, bool of_x, std::string_view wrt) {
  Reader read(call, 5, 1, true);
  if (wrt == "w") call.expect(6);
  KernelGradientProblem problem{};
  read_packed_pairs(call, read, 1, problem);
  const Operand sums = read.operand(3, "nc", kCompute);
  if (problem.reduction == Reduction::kMean) problem.sums = sums;
  problem.totals = read.operand(4, "n2", kCompute);
  if (!of_x && !problem.has_values()) wrt.remove_suffix(1);
  read_gradient(read, 0, of_x, wrt, problem);
  return read.finish(problem, true);
}

}  // namespace

std::optional<Problem> kernel_sum_v1(const Call& call) {
  Reader read(call, 2, 2, true);
  KernelSumProblem problem{};
  read_packed_pairs(call, read, 0, problem);
  return finish_sum(read, problem);
}

std::optional<Problem> kernel_sum_vjp_x_v1(const Call& c) { return packed_gradient(c, true, "xs"); }
std::optional<Problem> kernel_sum_vjp_y_v1(const Call& c) {
  return packed_gradient(c, false, "ybv");
}
std::optional<Problem> kernel_sum_vjp_w_v1(const Call& c) { return packed_gradient(c, true, "w"); }

}  // namespace jaxops
