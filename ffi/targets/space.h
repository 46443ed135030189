// What the targets that walk a tree share.
#pragma once

#include "targets/reader.h"

namespace jaxops {

// Reads (queries, radius, lattice, reaches) and the tree's four arrays, from operand `first` on.
// Columns follow them if the call has the attribute "by_columns".
size_t space_operands(const Call& call);
Space read_space(Reader& read, const Call& call, size_t first);

// The first operand's dtype, which becomes the reader's.
DType read_compute(Reader& read, const Call& call);
// Gives the problem the sizes that have been read, and the Euclidean metric.
void make_euclidean(Reader& read, PairProblem& problem);
// That, after read_space.
Space read_euclidean_space(Reader& read, const Call& call, size_t first, PairProblem& problem);

inline constexpr size_t kWraps = 2;  // Operands: the queries' and the points'.

// A search, which in a box has so many operands more.
std::optional<Problem> read_neighbours(const Call& call, size_t of_box);
std::optional<Problem> read_pairs(const Call& call, size_t of_box);

}  // namespace jaxops
