#include "common/map_problem.h"

#include "common/check.h"
#include "ops/map_list.h"

namespace jaxops {

std::optional<MapProblem> map_problem(size_t op, const Call& call) {
  MapProblem problem{};
  problem.op = op;
  MapOps::visit(op, [&]<class Op>(std::type_identity<Op>) {
    problem.mean = kIsMean<Op>;
    call.expect(Op::kArity + kIsMean<Op>);
  });
  const auto operands = call.operands;
  const Array result = call.results[0];
  problem.compute = compute_type(operands, result);

  std::vector<Shape> shapes;
  for (const Array& array : operands) {
    problem.arrays.push_back(array.buffer);
    shapes.push_back(array.shape);
  }
  problem.arrays.push_back(result.buffer);
  shapes.push_back(result.shape);
  const Axes axes = broadcast(shapes, std::vector<int64_t>(shapes.size(), 1));
  check_spanned(std::span(shapes).first(operands.size()), result.shape);
  for (size_t i = 0; problem.mean && i < axes.size(); ++i) {
    check(result.shape[i] != 1 || operands.back().shape[i] == 1, "the count's shape ",
          operands.back().shape, " must broadcast to the result's shape ", result.shape);
  }

  problem.result_size = element_count(result.shape);
  if (problem.result_size == 0) return std::nullopt;
  problem.axes = collapse(axes);
  return problem;
}

}  // namespace jaxops
