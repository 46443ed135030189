// The custom-call targets, and how a call to one becomes a checked problem. Shared by all modules.
#pragma once

#include <optional>
#include <string>

#include "common/problem.h"
#include "ops/lists.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

namespace ffi = xla::ffi;

// The targets are the elementwise ops and then these, in the order of PairwiseProblem::Kind.
inline constexpr const char* kPairwiseTargets[] = {"cdist", "cdist_vjp_x1", "cdist_vjp_x2",
                                                   "cdist_jvp_x1", "cdist_jvp_x2"};
inline constexpr size_t kTargets = MapOps::kSize + std::size(kPairwiseTargets);

std::string target_name(size_t target);

// Reads a call that has one result and then `scratch_results` more. Throws if it is malformed.
std::optional<Problem> parse_call(size_t target, ffi::RemainingArgs args, ffi::RemainingRets rets,
                                  ffi::Dictionary attributes, size_t scratch_results);

// The exception that is being handled, as an XLA error that names the target.
ffi::Error current_error(size_t target);

}  // namespace jaxops
