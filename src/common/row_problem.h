// Work along one axis of an array, checked. Only the CPU has kernels for it.
#pragma once

#include <array>
#include <optional>

#include "common/call.h"

namespace jaxops {

struct RowProblem {};

inline constexpr std::array<std::string_view, 0> kRowTargets = {};

inline std::optional<RowProblem> row_problem(size_t, const Call&) { return std::nullopt; }

}  // namespace jaxops
