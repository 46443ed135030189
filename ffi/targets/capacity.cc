#include "targets/capacity.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "common/check.h"
#include "targets/targets.h"

namespace jaxops {
namespace {

template <class Count>
void check_counts(const Array& operand, const Array& result, int64_t max_pairs, const Copy& copy) {
  std::vector<Count> counts(element_count(operand.shape));
  if (counts.empty()) return;
  copy(counts.data(), operand.buffer.data, counts.size() * sizeof(Count));
  const int64_t needed = std::ranges::max(counts);
  check(needed <= max_pairs, "radius_pairs: max_pairs is ", max_pairs, ", but there are ", needed,
        " pairs. Pass max_pairs=", needed, " or more, or overflow=\"truncate\" to list the first.");
  copy(result.buffer.data, counts.data(), counts.size() * sizeof(Count));
}

}  // namespace

void check_capacity(const Call& call, const Copy& copy) {
  call.expect(1);
  const Array &operand = call.operands[0], &result = call.results[0];
  const DType dtype = operand.buffer.dtype;
  check(dtype == DType::kInt32 || dtype == DType::kInt64, "counts must be int32 or int64");
  check(result.buffer.dtype == dtype && std::ranges::equal(result.shape, operand.shape),
        "the result must have the dtype of the counts, and their shape ", operand.shape);
  const auto checker = dtype == DType::kInt32 ? check_counts<int32_t> : check_counts<int64_t>;
  checker(operand, result, call.attributes.integer("max_pairs"), copy);
}

std::optional<Problem> capacity(const Call& call) {
  check_capacity(call, [](void* to, const void* from, size_t n) { std::memcpy(to, from, n); });
  return std::nullopt;
}

}  // namespace jaxops
