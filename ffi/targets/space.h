// What the targets that walk a tree share.
#pragma once

#include "targets/reader.h"

namespace jaxops {

// Reads (queries, radius, lattice, reaches) and the tree's four arrays, from operand `first` on.
// Columns follow them if the call has the attribute "by_columns".
size_t space_operands(const Call& call);
Space read_space(Reader& read, const Call& call, size_t first);

// The same, and it gives the problem its sizes and the Euclidean metric.
Space read_euclidean_space(Reader& read, const Call& call, size_t first, PairProblem& problem);

inline constexpr size_t kWraps = 2;  // Operands: the queries' and the points'.

// A search, which in a box has so many operands more.
std::optional<Problem> read_neighbours(const Call& call, size_t of_box);
std::optional<Problem> read_pairs(const Call& call, size_t of_box);

}  // namespace jaxops
