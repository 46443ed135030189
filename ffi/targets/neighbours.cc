// The targets of a search among all points, and of what prepares its rows.
#include "common/check.h"
#include "targets/reader.h"
#include "targets/targets.h"

namespace jaxops {
namespace {

using enum Reader::Type;

// (x, y, present, excluded)
NeighbourProblem read_search(Reader& read) {
  NeighbourProblem problem{};
  read.rows(problem, 0, "nd", "md");
  read.distance(problem);
  problem.present = read.operand(2, "m", kBoolean);
  problem.excluded = read.exclusions(problem, 3);
  check(problem.excluded.columns == 1, "a query can leave out only one point");
  problem.result = read.result(0, "nk", kCompute);
  problem.indices = read.result(1, "nk", kIndex).first;
  problem.k = read.size('k');
  check(problem.k <= problem.m, "cannot find ", problem.k, " neighbours among ", problem.m,
        " points");
  check(problem.indices.dtype == DType::kInt64 || problem.m <= INT32_MAX,
        "too many points for int32 indices");
  return problem;
}

bool is_cosine(const Call& call) { return call.attributes.text("metric") == "cosine"; }

}  // namespace

std::optional<Problem> knn(const Call& call) {
  Reader read(call, 4, 2, true);
  NeighbourProblem problem = read_search(read);
  return read.finish(problem);
}

// As `knn`, but the points of the cosine distance are not yet of norm 1. An index may follow:
// (centre, words, summaries).
std::optional<Problem> knn_of_raw(const Call& call) {
  const bool has_index = call.operands.size() > 4;
  Reader read(call, has_index ? 7 : 4, 2, false);
  NeighbourProblem problem = read_search(read);
  problem.raw_points = is_cosine(call);
  if (has_index) {
    check(problem.compute == DType::kFloat32, "an index serves only float32");
    read.size('w') = words_of(problem.d);
    problem.index = {read.operand(4, "1d", kCompute), read.operand(5, "mw", kInt32),
                     read.operand(6, "m3", kCompute)};
  }
  return read.finish(problem);
}

// (points, centre) -> (words, summaries)
std::optional<Problem> rounded_rows(const Call& call) {
  Reader read(call, 2, 2, false);
  RoundingProblem problem{};
  problem.points = read.operand(0, "md", kFloating);
  problem.m = read.size('m'), problem.d = read.size('d'), problem.to_unit = is_cosine(call);
  check(problem.d > 0, "rows need a feature to be rounded");
  read.size('w') = words_of(problem.d);
  problem.rounded = {read.operand(1, "1d", kCompute), read.result(0, "mw", kInt32),
                     read.result(1, "m3", kCompute)};
  problem.result = problem.rounded.words;
  return read.finish(problem);
}

std::optional<Problem> unit_rows(const Call& call) {
  Reader read(call, 1, 1, false);
  UnitProblem problem{};
  problem.rows = read.operand(0, "d", kFloating);
  problem.result = read.result(0, "d", kCompute);
  problem.d = read.size('d');
  return read.finish(problem);
}

}  // namespace jaxops
