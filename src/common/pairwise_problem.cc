#include "common/pairwise_problem.h"

#include <algorithm>
#include <array>

#include "common/check.h"
#include "ops/metric_list.h"

namespace jaxops {

namespace {

size_t find_metric(std::string_view name, double p) {
  size_t found = Metrics::kSize;
  for (size_t i = Metrics::kSize; i-- > 0;) {
    Metrics::visit(i, [&]<class Metric>(std::type_identity<Metric>) {
      if (Metric::kName == name && Metric::accepts(p)) found = i;
    });
  }
  check(found < Metrics::kSize, "no kernel has metric \"", name, "\" with p = ", p);
  return found;
}

}  // namespace

std::optional<PairwiseProblem> pairwise_problem(size_t target, const Call& call) {
  using P = PairwiseProblem;
  const auto kind = P::Kind(target);
  const bool derivative = kind != P::kDistances, vjp = kind == P::kVjpX || kind == P::kVjpY;
  call.expect(derivative ? 4 : 2);
  const auto operands = call.operands;
  const Array result = call.results[0];
  const std::string_view metric = call.attributes.text("metric");
  const double p = call.attributes.number("p");

  P problem{};
  problem.kind = kind;
  problem.metric = find_metric(metric, p);
  problem.p = p;
  problem.compute = compute_type(operands, result);
  Metrics::visit(problem.metric, [&]<class Metric>(std::type_identity<Metric>) {
    check(!derivative || Differentiable<Metric>, "metric \"", metric, "\" has no derivative");
  });

  // Without a derivative, the result stands in for the two roles that nothing reads.
  const std::array<Array, P::kRoles> arrays =
      derivative ? std::array{operands[1], operands[2], operands[0], operands[3], result}
                 : std::array{operands[0], operands[1], result, result, result};
  for (const Array& array : arrays) {
    check(array.shape.size() >= 2, "expected matrices, got shape ", array.shape);
    check(array.buffer.dtype != DType::kBool, "expected floating dtypes, got bool");
  }
  check(!derivative || arrays[P::kResidual].buffer.dtype == problem.compute,
        "the distances must be float32 or float64");
  const int64_t n = arrays[P::kX].shape.last(2)[0], m = arrays[P::kY].shape.last(2)[0];
  const int64_t d = arrays[P::kX].shape.back();

  // `step` is how far a row of x moves an array.
  struct Matrix {
    std::array<int64_t, 2> shape;
    int64_t step;
  };
  const Matrix like_x{{n, d}, d}, like_y{{m, d}, 0}, pairs{{n, m}, m};
  const Matrix matrices[] = {like_x, like_y,
                             kind == P::kJvpX   ? like_x
                             : kind == P::kJvpY ? like_y
                                                : pairs,
                             pairs,
                             kind == P::kVjpX   ? like_x
                             : kind == P::kVjpY ? like_y
                                                : pairs};
  std::vector<Shape> batch_shapes;
  std::vector<int64_t> units;
  Axis rows{n, {}};
  for (int role = 0; role < P::kRoles; ++role) {
    const Shape shape = arrays[role].shape, core = matrices[role].shape;
    check(std::ranges::equal(shape.last(2), core), "expected a shape that ends in ", core, ", got ",
          shape);
    problem.arrays[role] = arrays[role].buffer;
    batch_shapes.push_back(shape.first(shape.size() - 2));
    units.push_back(element_count(core));
    rows.strides.push_back(matrices[role].step);
  }
  const Axes batches = broadcast(batch_shapes, units);
  check_spanned(std::span(batch_shapes).first(derivative ? 4 : 2), batch_shapes.back());
  for (size_t i = 0; !vjp && i < batches.size(); ++i) {
    check(result.shape[i] == batches[i].size, "dimension ", i, " of the result's shape ",
          result.shape, " must be ", batches[i].size);
  }

  problem.result_size = element_count(result.shape);
  if (problem.result_size == 0) return std::nullopt;
  problem.batches = collapse(batches);
  problem.n = n, problem.m = m, problem.d = d;
  if (n > 0 && !problem.batches.empty() && continues(problem.batches.back(), rows)) {
    problem.n *= problem.batches.back().size;
    problem.batches.pop_back();
  }
  return problem;
}

}  // namespace jaxops
