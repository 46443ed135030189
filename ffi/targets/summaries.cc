// The targets that sum up a cloud of points: as a histogram, as groups, or by a few of them.
#include "common/check.h"
#include "targets/space.h"
#include "targets/targets.h"

namespace jaxops {
namespace {

using enum Reader::Type;

// It reads the space with which the operands begin.
template <class Specific>
Specific in_space(Reader& read, const Call& call) {
  Specific problem{};
  problem.compute = read_compute(read, call);
  problem.space = read_euclidean_space(read, call, 0, problem);
  return problem;
}

void make_mutual(Space& space, const PairProblem& problem) {
  check(problem.n == problem.m, "the queries must be the points");
  space.mutual = true;
}

// The last operands: the limits, what is omitted, the queries' weights, the points', and the table.
constexpr size_t kOfBins = 5;

std::optional<Problem> read_bins(Reader& read, const Call& call, HistogramProblem problem) {
  size_t next = call.operands.size() - kOfBins;
  if (call.attributes.integer("once")) make_mutual(problem.space, problem);
  problem.tally = Tally(choice(call, "onto", {"counts", "bins", "queries"}));
  problem.limits = read.operand(next++, "e", kCompute);
  problem.mirrored = call.attributes.integer("mirrored");
  problem.omitted = read.operand(next++, problem.mirrored ? "Mx2" : "Nx2", kInt32);
  problem.omissions = read.size('x');
  problem.bins = read.size('b') = read.size('e') - 1;
  check(problem.bins > 0 && problem.bins < 1 << 30, "expected from 1 to 2^30 bins");

  read.compute() = call.results[0].buffer.dtype;
  check(size_of(read.compute()) >= size_of(problem.compute), "the results are too narrow");
  problem.query_weights = read.operand(next++, "N", kCompute);
  problem.point_weights = read.operand(next++, "M", kCompute);
  problem.table = read.operand(next++, "sb", kCompute);
  problem.segments = read.size('s');
  const bool onto_queries = problem.tally == Tally::kOntoQueries;
  check(!(onto_queries && problem.space.mutual), "sums for the queries meet pairs both ways");
  problem.result = read.result(0, onto_queries ? "n1" : "sb", kCompute);
  problem.rests = read.result(1, onto_queries ? "n1" : "sb", kCompute);
  return read.finish(problem);
}

}  // namespace

std::optional<Problem> pair_histogram(const Call& call) {
  Reader read(call, space_operands(call) + kOfBins, 2, false);
  const auto problem = in_space<HistogramProblem>(read, call);
  check(!problem.space.columns, "a histogram takes a tree");
  return read_bins(read, call, problem);
}

// It begins with (queries, points, the queries' segments, the points').
std::optional<Problem> dense_histogram(const Call& call) {
  Reader read(call, 4 + kOfBins, 2, false);
  HistogramProblem problem{};
  problem.compute = read_compute(read, call);
  problem.space.queries = read.operand(0, "nd", kCompute);
  problem.y = read.operand(1, "md", kCompute);
  problem.space.query_segments = read.operand(2, "N", kInt32);
  problem.space.point_segments = read.operand(3, "M", kInt32);
  make_euclidean(read, problem);
  check(std::max(problem.n, problem.m) < kNoIndex, "too many rows for a histogram");
  return read_bins(read, call, problem);
}

std::optional<Problem> radius_components(const Call& call) {
  Reader read(call, space_operands(call), 1, false);
  auto problem = in_space<ComponentsProblem>(read, call);
  make_mutual(problem.space, problem);
  problem.symmetric = call.attributes.integer("symmetric");
  problem.result = read.result(0, "m", kIndex);
  return read.finish(problem);
}

// (a Space, the first point of each segment)
std::optional<Problem> farthest_points(const Call& call) {
  Reader read(call, space_operands(call) + 1, 1, false);
  auto problem = in_space<FarthestProblem>(read, call);
  check(!problem.space.columns, "farthest points take a tree");
  make_mutual(problem.space, problem);
  problem.firsts = read.operand(space_operands(call), "s", kIndex);
  problem.result = read.result(0, "sk", kIndex);
  problem.segments = read.size('s'), problem.k = read.size('k');
  check(problem.segments < kNoIndex, "too many segments");
  return read.finish(problem);
}

}  // namespace jaxops
