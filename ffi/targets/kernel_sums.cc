// The targets of kernel sums and their derivatives.
//
// An attribute names arrays by letters: x, y, s for the scales, b for the log-weights, v for the
// values, w for the features' weights, and g for a cotangent. An array that a call does not need,
// such as a logsumexp's values, still has its place among the operands, and may have any shape.
#include "targets/kernel_sums.h"

#include "common/check.h"
#include "targets/targets.h"

namespace jaxops {
namespace {

using enum Reader::Type;

bool is_in_kernel_sums(size_t distance) {
  bool found = false;
  DistancesOf<float>::visit(
      distance, [&]<class Metric>(std::type_identity<Metric>) { found = kInKernelSums<Metric>; });
  return found;
}

// (x, y, scales, log-weights, excluded), from operand `first` on.
void read_pairs(const Call& call, Reader& read, size_t first, KernelProblem& problem) {
  read.rows(problem, first, "nd", "md", kCompute);
  read_formula(call, read, problem);
  problem.scales = read.operand(first + 2, "N", kCompute);
  problem.log_weights = read.operand(first + 3, "M", kCompute);
  problem.excluded = read.exclusions(problem, first + 4);
  if (!problem.has_values()) read.size('c') = 1;
}

// Those, and then (values, sums, totals). Returns the sums, if a derivative needs them.
Operand read_residuals(const Call& call, Reader& read, size_t first, KernelProblem& problem,
                       bool needs_values = true) {
  read_pairs(call, read, first, problem);
  problem.totals = read.operand(first + 7, "N2", kCompute);
  if (!needs_values || !problem.has_values()) return {};
  problem.values = read.operand(first + 5, "mc", kCompute);
  return problem.reduction == Reduction::kMean ? read.operand(first + 6, "nc", kCompute)
                                               : Operand{};
}

// Some of the `allowed` letters, in their order.
std::string_view letters(const Call& call, std::string_view attribute, std::string_view allowed) {
  const std::string_view given = call.attributes.text(attribute);
  size_t next = 0;
  for (const char letter : given) {
    next = allowed.find(letter, next) + 1;
    check(next > 0, attribute, " must be some of \"", allowed, "\", not \"", given, "\"");
  }
  return given;
}
bool has(std::string_view letters, char letter) { return letters.find(letter) != letters.npos; }

// Those of (x, y, s, b, v, w), from operand `first` on, that are `moving`.
KernelTangents read_tangents(Reader& read, size_t first, std::string_view moving,
                             const KernelProblem& problem) {
  check((!has(moving, 'v') || problem.has_values()) && (!has(moving, 'w') || problem.weights),
        "there is a tangent for an operand that is missing");
  const auto next = [&](char letter, std::string_view core) {
    return ++first, has(moving, letter) ? read.operand(first - 1, core, kCompute) : Operand{};
  };
  KernelTangents tangents;
  tangents.x = next('x', "nd"), tangents.y = next('y', "md");
  tangents.scales = next('s', "N"), tangents.log_weights = next('b', "M");
  tangents.values = next('v', "mc"), tangents.weights = next('w', "1d");
  return tangents;
}

std::optional<Problem> gradient(const Call& call, bool of_x) {
  Reader read(call, 9, 1, true);
  KernelGradientProblem problem{};
  problem.sums = read_residuals(call, read, 1, problem);
  read_gradient(read, 0, of_x, letters(call, "wrt", of_x ? "xws" : "ybv"), problem);
  return read.finish(problem, true);
}

// (tangents of g, x, y, s, b, v and w; those of the sums and of the totals' logarithms; and then a
// gradient's operands)
std::optional<Problem> curvature(const Call& call, bool of_x) {
  Reader read(call, 18, 1, true);
  KernelCurvatureProblem problem{};
  const std::string_view wrt = letters(call, "wrt", of_x ? "xws" : "ybv");
  const std::string_view moving = letters(call, "moving", "gxysbvw");
  problem.sums = read_residuals(call, read, 10, problem, wrt != "v");
  read_gradient(read, 9, of_x, wrt, problem);
  problem.tangents = read_tangents(read, 1, moving, problem);
  if (has(moving, 'g')) problem.cotangent_tangent = read.operand(0, "nc", kCompute);
  if (problem.sums) problem.sum_tangents = read.operand(7, "nc", kCompute);
  if (problem.reduction != Reduction::kSum)
    problem.log_total_tangents = read.operand(8, "N1", kCompute);
  return read.finish(problem, true);
}

}  // namespace

void read_formula(const Call& call, const Reader& read, KernelProblem& problem) {
  constexpr Profile<double> kProfiles[] = {{0, 0}, {1, 0}, {1, 1.0 / 3}};
  read.distance(problem, is_in_kernel_sums);
  read.slope(problem);
  problem.profile = kProfiles[choice(call, "kernel", {"exp", "matern32", "matern52"})];
  problem.profile.smooth =
      !problem.profile.is_flat() && call.attributes.text("metric") == "euclidean";
  problem.reduction = Reduction(choice(call, "reduction", {"logsumexp", "sum", "mean"}));
}

void read_gradient(Reader& read, size_t cotangent, bool of_x, std::string_view wrt,
                   KernelGradientProblem& problem) {
  problem.cotangent = read.operand(cotangent, "nc", kCompute);
  problem.channels = read.size('c');
  problem.of_x = of_x;
  problem.features = has(wrt, 'x') || has(wrt, 'y'), problem.of_weights = has(wrt, 'w');
  problem.scalar = has(wrt, 's') || has(wrt, 'b'), problem.of_values = has(wrt, 'v');
  check(!problem.of_weights || (problem.weights && !problem.features),
        "the weights' gradient needs weights, and a call of its own");
  check(!problem.of_values || problem.has_values(), "a logsumexp has no values");
  read.size('r') = problem.columns();
  problem.result = read.result(0, of_x ? "nr" : "mr", kCompute);
}

std::optional<Problem> finish_sum(Reader& read, KernelSumProblem& problem) {
  problem.result = read.result(0, "nc", kCompute);
  problem.totals = read.result(1, "n2", kCompute);
  problem.channels = read.size('c');
  check(problem.channels > 0, "expected some values");
  return read.finish(problem);
}

std::optional<Problem> kernel_sum(const Call& call) {
  Reader read(call, 6, 2, true);
  KernelSumProblem problem{};
  read_pairs(call, read, 0, problem);
  if (problem.has_values()) problem.values = read.operand(5, "mc", kCompute);
  return finish_sum(read, problem);
}

std::optional<Problem> kernel_sum_vjp_x(const Call& call) { return gradient(call, true); }
std::optional<Problem> kernel_sum_vjp_y(const Call& call) { return gradient(call, false); }

// The transposed product: a gradient for the values alone, which depends on none.
std::optional<Problem> kernel_sum_vjp_v(const Call& call) {
  Reader read(call, 9, 1, true);
  KernelGradientProblem problem{};
  read_residuals(call, read, 1, problem, false);
  read_gradient(read, 0, false, "v", problem);
  return read.finish(problem, true);
}

std::optional<Problem> kernel_sum_jvp(const Call& call) {
  Reader read(call, 14, 1, true);
  KernelTangentProblem problem{};
  problem.sums = read_residuals(call, read, 6, problem);
  problem.tangents = read_tangents(read, 0, letters(call, "moving", "xysbvw"), problem);
  problem.result = read.result(0, "nc", kCompute);
  problem.channels = read.size('c');
  return read.finish(problem);
}

std::optional<Problem> kernel_sum_hvp_x(const Call& call) { return curvature(call, true); }
std::optional<Problem> kernel_sum_hvp_y(const Call& call) { return curvature(call, false); }

}  // namespace jaxops
