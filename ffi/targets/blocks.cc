// The targets around a formula that XLA evaluates on blocks of pairs.
#include "common/check.h"
#include "targets/space.h"
#include "targets/targets.h"

namespace jaxops {
namespace {

using enum Reader::Type;

// (the fields of the states, values, rows, any labels, and perhaps the order)
std::optional<Problem> block(const Call& call, FormulaReducer reducer, size_t fields) {
  const bool has_labels = reducer == FormulaReducer::kSmallest;
  const size_t unsorted = fields + 2 + 2 * has_labels;
  const bool is_sorted = call.operands.size() > unsorted;
  Reader read(call, unsorted + is_sorted, fields, false);
  BlockProblem problem{};
  problem.reducer = reducer, problem.compute = read.compute();
  for (size_t i = 0; i < fields; ++i) {
    const bool is_image = has_labels && i == 2;
    const Reader::Type type = has_labels && i > 0 ? kInt32 : kCompute;
    const Operand given = read.operand(i, is_image ? "ne" : "nd", type);
    const Operand kept = read.result(i, is_image ? "ne" : "nd", type);
    if (is_image && read.size('e') == 0) continue;
    check(!is_image || read.size('e') == read.size('d'), "images need a column for each value");
    check(given.first.data == kept.first.data, "each state must alias its result");
    problem.fields[i] = kept;
  }
  problem.result = problem.fields[0];
  problem.values = read.operand(fields, "md", kCompute);
  problem.rows = read.operand(fields + 1, "m", kInt32);
  if (has_labels) {
    problem.indices = read.operand(fields + 2, "m", kInt32);
    problem.images = read.operand(fields + 3, "m", kInt32);
  }
  if (is_sorted) problem.order = read.operand(unsorted, "m", kInt32);
  problem.n = read.size('n'), problem.m = read.size('m'), problem.d = read.size('d');
  return problem.m ? read.finish(problem) : std::nullopt;
}

}  // namespace

// (a Space, the queries' order, their counts, the cursor)
std::optional<Problem> tree_stretch(const Call& call) {
  const size_t next = space_operands(call);
  Reader read(call, next + 3, 5, false);
  StretchProblem problem{};
  problem.compute = read_compute(read, call);
  problem.space = read_euclidean_space(read, call, 0, problem);
  problem.space.order = read.operand(next, "n", kInt32);
  problem.counts = read.operand(next + 1, "n", kInt32);
  read.size('c') = sizeof(Cursor) / sizeof(int32_t);
  problem.cursor = static_cast<Cursor*>(read.operand(next + 2, "c", kInt32).first.data);
  problem.result = read.result(0, "k", kInt32);
  problem.points = read.result(1, "k", kInt32);
  problem.shifts = read.result(2, "ks", kInt32);
  problem.next = static_cast<Cursor*>(read.result(3, "c", kInt32).first.data);
  problem.offsets = static_cast<int32_t*>(read.result(4, "o", kInt32).first.data);
  problem.window = read.size('o') - 1, problem.length = read.size('k');
  check(read.size('s') == 0 || read.size('s') == problem.d, "shifts need a column for each axis");
  check(problem.window > 0 && problem.length > 0 && problem.length < 1 << 30,
        "a stretch needs room for some queries, and for fewer than 2^30 pairs");
  check(problem.window == call.attributes.integer("window"), "the offsets do not fit the window");
  check(element_count(call.results[0].shape) == problem.length, "a stretch has one batch");
  const auto found = read.finish(problem, true);
  const int64_t queries = found ? volume(std::get<StretchProblem>(*found).batches) * problem.n : 0;
  check(queries > 0 && queries < 1 << 30, "a stretch is of 1 to 2^30 queries, not ", queries);
  return found;
}

std::optional<Problem> block_sum(const Call& call) { return block(call, FormulaReducer::kSum, 2); }
std::optional<Problem> block_logsumexp(const Call& call) {
  return block(call, FormulaReducer::kLogSumExp, 3);
}
std::optional<Problem> block_smallest(const Call& call) {
  return block(call, FormulaReducer::kSmallest, 3);
}

}  // namespace jaxops
