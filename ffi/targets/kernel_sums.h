// What both versions of the kernel sums read alike.
#pragma once

#include "targets/reader.h"

namespace jaxops {

// Comes after the rows.
void read_formula(const Call& call, const Reader& read, KernelProblem& problem);
// Reads the cotangent and the result, which has the parts `wrt`.
void read_gradient(Reader& read, size_t cotangent, bool of_x, std::string_view wrt,
                   KernelGradientProblem& problem);
std::optional<Problem> finish_sum(Reader& read, KernelSumProblem& problem);

}  // namespace jaxops
