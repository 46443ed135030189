#include "targets/space.h"

#include <algorithm>

#include "common/check.h"
#include "ops/space/reduction.h"
#include "targets/targets.h"

namespace jaxops {
namespace {

using enum Reader::Type;

// `array` is Reader::operand or Reader::result.
TreeArrays read_tree(Reader& read, auto array, size_t first) {
  const Operand rows = (read.*array)(first, "md", kCompute);
  const int64_t m = read.size('m'), d = read.size('d');
  check(d >= 1 && d <= kMostAxes, "a tree has from 1 to ", kMostAxes, " dimensions, not ", d);
  check(m < kNoIndex, "too many points for a tree");
  read.size('l') = ceil_div(m, kLeafRows);
  return {rows, (read.*array)(first + 1, "m", kInt32), (read.*array)(first + 2, "l4d", kCompute),
          (read.*array)(first + 3, "l2", kInt32)};
}

// Gives the letter w the size of the columns of the points.
void size_columns(Reader& read) {
  check(read.size('d') >= 1 && read.size('d') <= kColumnAxes, "columns have from 1 to ",
        kColumnAxes, " dimensions, not ", read.size('d'));
  check(read.size('m') < kNoIndex, "too many points for columns");
  read.size('w') = ColumnsLayout(read.size('m'), size_of(read.compute())).size;
}

// Programs that were saved before there were limits lack the attribute, and those operands.
bool has_limits(const Call& call) { return call.attributes.flag("limits"); }

// The operands are those of a Space; which point each query leaves out; with limits, what else it
// does; for pairs, their offsets; and with a lattice, the wraps, and from the second version on the
// basis.
SearchProblem read_search(Reader& read, const Call& call, Search search) {
  SearchProblem problem{};
  problem.search = search;
  problem.compute = read_compute(read, call);
  problem.space = read_space(read, call, 0);
  problem.n = read.size('n'), problem.m = read.size('m'), problem.d = read.size('d');
  problem.norm =
      Norm(choice(call, "metric", {"euclidean", "sqeuclidean", "cityblock", "chebyshev"}));
  check(!problem.space.columns || (search != Search::kNearest && problem.norm == Norm::kEuclidean),
        "columns serve only a Euclidean radius");
  problem.metric.options = {2, problem.d};
  read.distance(problem);
  problem.half = call.attributes.integer("half");

  size_t next = space_operands(call);
  problem.excluded = read.operand(next++, "N", kIndex);
  if (has_limits(call)) {
    problem.omitted = read.operand(next++, "Nx2", kInt32);
    problem.omissions = read.size('x');
  }
  read.size('o') = problem.n + 1;
  if (search == Search::kPairs) problem.offsets = read.operand(next++, "o", kIndex);
  read.size('s') = next < call.operands.size() ? problem.d : 0;
  if (read.size('s')) {
    problem.query_wraps = read.operand(next, "nd", kInt32);
    problem.point_wraps = read.operand(next + 1, "md", kInt32);
  }
  next += kWraps;
  if (next < call.operands.size())
    problem.space.basis = read.operand(next, has_limits(call) ? "Gdd" : "dd", kInt32);
  return problem;
}

size_t operand_count(const Call& call, size_t without_box, size_t of_box) {
  return without_box + of_box * (call.operands.size() > without_box);
}

}  // namespace

std::optional<Problem> read_neighbours(const Call& call, size_t of_box) {
  Reader read(call, operand_count(call, space_operands(call) + has_limits(call) + 1, of_box), 4,
              false);
  SearchProblem problem =
      read_search(read, call, Search(choice(call, "search", {"nearest", "within"})));
  problem.distances = read.result(0, "nk", kCompute);
  problem.indices = read.result(1, "nk", kIndex);
  problem.shifts = read.result(2, "nks", kInt32);
  problem.result = problem.counts = read.result(3, "n", kIndex);
  problem.k = read.size('k');
  check(problem.k > 0 || problem.search == Search::kWithin, "cannot find 0 neighbours");
  return read.finish(problem, false, 3);
}

std::optional<Problem> read_pairs(const Call& call, size_t of_box) {
  Reader read(call, operand_count(call, space_operands(call) + has_limits(call) + 2, of_box), 3,
              false);
  SearchProblem problem = read_search(read, call, Search::kPairs);
  problem.result = problem.sources = read.result(0, "k", kIndex);
  problem.indices = read.result(1, "k", kIndex);
  problem.shifts = read.result(2, "ks", kInt32);
  problem.k = read.size('k');
  check(problem.sources.first.dtype == problem.indices.first.dtype,
        "both ends of the pairs must have one type");
  return read.finish(problem);
}

size_t space_operands(const Call& call) {
  return (has_limits(call) ? 12 : 8) + call.attributes.has("by_columns");
}

Space read_space(Reader& read, const Call& call, size_t next) {
  const bool limits = has_limits(call);
  Space space;
  space.queries = read.operand(next++, "nd", kCompute);
  check(read.size('n') < kNoIndex, "too many queries for a tree");
  space.radii = read.operand(next++, limits ? "N" : "1", kCompute);
  space.radii.stride *= limits;
  space.lattice = read.operand(next++, limits ? "gdd" : "dd", kCompute);
  space.reaches = read.operand(next++, limits ? "gd" : "d", kInt32);
  space.tree = read_tree(read, &Reader::operand, next), next += 4;
  space.d = read.size('d');
  if (limits) {
    check(read.size('g') > 0 && read.size('g') < kNoIndex, "expected some boxes");
    space.boxes = read.size('g');
    space.query_segments = read.operand(next++, "N", kInt32);
    space.point_segments = read.operand(next++, "M", kInt32);
    space.point_radii = read.operand(next++, "M", kCompute);
    space.node_radii = read.operand(next++, space.point_radii.stride ? "l2" : "L2", kCompute);
  }
  if (!call.attributes.has("by_columns")) return space;
  check(!space.point_radii.stride, "columns do not serve points that have radii");
  size_columns(read), space.columns = read.operand(next, "w", kInt32);
  space.mutual = call.attributes.flag("mutual") && read.size('n') == read.size('m');
  return space;
}

DType read_compute(Reader& read, const Call& call) {
  read.compute() = call.operands[0].buffer.dtype;
  check(size_of(read.compute()) >= 4, "positions must be float32 or float64");
  return read.compute();
}

void make_euclidean(Reader& read, PairProblem& problem) {
  problem.n = read.size('n'), problem.m = read.size('m'), problem.d = read.size('d');
  problem.metric = {DistancesOf<float>::index_of<Euclidean<float>>(), 0, {2, problem.d}};
}

Space read_euclidean_space(Reader& read, const Call& call, size_t first, PairProblem& problem) {
  const Space space = read_space(read, call, first);
  return make_euclidean(read, problem), space;
}

std::optional<Problem> tree(const Call& call) {
  const size_t without_columns = 2 + has_limits(call);
  const bool has_columns = call.operands.size() > without_columns;
  Reader read(call, without_columns + has_columns, 4, false);
  TreeProblem problem{};
  problem.y = read.operand(0, "md", kCompute);
  problem.present = read.operand(1, "m", kBoolean);
  if (has_limits(call)) problem.segments = read.operand(2, "M", kInt32);
  problem.tree = read_tree(read, &Reader::result, 0);
  problem.result = problem.tree.rows;
  if (has_columns) size_columns(read), problem.columns = read.operand(without_columns, "w", kInt32);
  problem.compute = read.compute(), problem.m = read.size('m'), problem.d = read.size('d');
  return read.finish(problem);
}

std::optional<Problem> columns(const Call& call) {
  Reader read(call, 2, 1, false);
  ColumnsProblem problem{};
  problem.compute = read_compute(read, call);
  problem.y = read.operand(0, "md", kCompute);
  problem.radius = read.operand(1, "1", kCompute);
  size_columns(read);
  problem.result = read.result(0, "w", kInt32);
  problem.m = read.size('m'), problem.d = read.size('d');
  return read.finish(problem);
}

// A box takes about a microsecond, which is less than scheduling it would. So this does the work.
std::optional<Problem> reduce_basis(const Call& call) {
  Reader read(call, 1, 3, false);
  const Operand given = read.operand(0, "dd", kCompute), vectors = read.result(0, "dd", kCompute);
  const Operand basis = read.result(1, "dd", kInt32), inverse = read.result(2, "dd", kInt32);
  const int64_t d = read.size('d'), periodic = call.attributes.integer("periodic");
  check(d >= 1 && d <= kMostAxes, "a lattice has from 1 to ", kMostAxes, " dimensions, not ", d);
  const auto& shape = call.operands[0].shape;
  for (const Array& result : call.results)
    check(std::ranges::equal(result.shape, shape), "each result must have the shape ", shape);
  const auto reduce = [&]<class T>(const T* from) {
    for (int64_t at = 0; at < element_count(shape); at += d * d) {
      BasisReduction<T>(from + at, d, periodic)
          .store(static_cast<T*>(vectors.first.data) + at,
                 static_cast<int32_t*>(basis.first.data) + at,
                 static_cast<int32_t*>(inverse.first.data) + at);
    }
  };
  check(size_of(given.first.dtype) >= 4, "a lattice must be float32 or float64");
  visit_compute_type(read.compute(),
                     [&]<class T>(T) { reduce(static_cast<const T*>(given.first.data)); });
  return std::nullopt;
}

std::optional<Problem> tree_neighbours(const Call& call) {
  return read_neighbours(call, kWraps + 1);
}
std::optional<Problem> tree_pairs(const Call& call) { return read_pairs(call, kWraps + 1); }

}  // namespace jaxops
