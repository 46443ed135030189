// The targets of distances, their derivatives and squareform.
#include "common/check.h"
#include "ops/reducers/store.h"
#include "targets/reader.h"
#include "targets/targets.h"

namespace jaxops {
namespace {

using enum Reader::Type;

int64_t pairs_among(int64_t n) {
  check(n <= INT32_MAX, "too many rows for their pairs to be counted");
  return condensed_start(n, n);
}

// (seed, x, y, distances)
template <class Derivative>
std::optional<Problem> derivative(const Call& call, bool of_x) {
  constexpr bool kGradient = std::is_same_v<Derivative, GradientProblem>;
  const std::string_view side = of_x ? "nd" : "md";
  Reader read(call, 4, 1, false);
  Derivative problem{};
  problem.of_x = of_x;
  problem.has_own_distances = call.attributes.has("own_distances");
  read.rows(problem, 1, "nd", "md");
  read.slope(problem, of_x);
  problem.seed = read.operand(0, kGradient ? "nm" : side, kFloating);
  problem.distances = read.operand(3, "nm", kCompute);
  problem.result = read.result(0, kGradient ? side : "nm", kFloating);
  return read.finish(problem, kGradient);
}

std::optional<Problem> squareform(Reader& read, SquareformProblem problem) {
  check(problem.from.first.dtype == problem.result.first.dtype,
        "the operand and the result must have one dtype");
  problem.n = read.size('n');
  return read.finish(problem);
}

}  // namespace

std::optional<Problem> cdist(const Call& call) {
  Reader read(call, 2, 1, true);
  DistanceProblem problem{};
  read.rows(problem, 0, "nd", "md");
  read.distance(problem);
  problem.result = read.result(0, "nm", kFloating);
  return read.finish(problem);
}

std::optional<Problem> pdist(const Call& call) {
  Reader read(call, 2, 1, true);
  DistanceProblem problem{};
  problem.triangle = true;
  read.rows(problem, 0, "nd", "nd");
  read.distance(problem);
  read.size('t') = pairs_among(problem.n);
  problem.result = read.result(0, "t", kFloating);
  return read.finish(problem);
}

std::optional<Problem> paired(const Call& call) {
  Reader read(call, 2, 1, true);
  PairedProblem problem{};
  read.rows(problem, 0, "1d", "1d");
  read.distance(problem);
  problem.result = read.result(0, "11", kFloating);
  return read.finish(problem);
}

std::optional<Problem> cdist_vjp_x1(const Call& c) { return derivative<GradientProblem>(c, true); }
std::optional<Problem> cdist_vjp_x2(const Call& c) { return derivative<GradientProblem>(c, false); }
std::optional<Problem> cdist_jvp_x1(const Call& c) { return derivative<TangentProblem>(c, true); }
std::optional<Problem> cdist_jvp_x2(const Call& c) { return derivative<TangentProblem>(c, false); }

// The second operand is there for its shape.
std::optional<Problem> to_square(const Call& call) {
  Reader read(call, 2, 1, false);
  SquareformProblem problem{};
  problem.to_square = true;
  read.operand(1, "n", kAny);
  read.size('t') = pairs_among(read.size('n'));
  problem.from = read.operand(0, "t", kAny);
  problem.result = read.result(0, "nn", kAny);
  return squareform(read, problem);
}

std::optional<Problem> to_condensed(const Call& call) {
  Reader read(call, 1, 1, false);
  SquareformProblem problem{};
  problem.from = read.operand(0, "nn", kAny);
  read.size('t') = pairs_among(read.size('n'));
  problem.result = read.result(0, "t", kAny);
  return squareform(read, problem);
}

}  // namespace jaxops
