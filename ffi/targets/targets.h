// The custom-call targets. Each adapts a call, whose form saved programs depend on, to a problem.
//
// They throw std::invalid_argument for a malformed call, and return nothing if there is no work.
#pragma once

#include <optional>

#include "ops/maps/list.h"
#include "problems/problem.h"
#include "targets/call.h"

namespace jaxops {

using Adapter = std::optional<Problem>(const Call& call);

Adapter cdist, pdist, paired, knn, to_square, to_condensed;
Adapter knn_of_raw, rounded_rows, unit_rows;
Adapter cdist_vjp_x1, cdist_vjp_x2, cdist_jvp_x1, cdist_jvp_x2;
Adapter kernel_sum, kernel_sum_vjp_x, kernel_sum_vjp_y, kernel_sum_vjp_v;
Adapter tree, columns, tree_neighbours, tree_pairs, capacity, select_ranks, searchsorted;
Adapter tree_stretch, block_sum, block_logsumexp, block_smallest, reduce_basis;
Adapter pair_histogram, dense_histogram, radius_components, farthest_points;
Adapter kernel_sum_jvp, kernel_sum_hvp_x, kernel_sum_hvp_y;

// Only saved programs call these, which are in released/.
Adapter kernel_sum_v1, kernel_sum_vjp_x_v1, kernel_sum_vjp_y_v1, kernel_sum_vjp_w_v1;
Adapter tree_neighbours_v1, tree_pairs_v1;

// A name without a version is the first.
struct PairTarget {
  std::string_view name;
  Adapter* adapter;
};
inline constexpr PairTarget kPairTargets[] = {{"cdist", cdist},
                                              {"cdist_vjp_x1", cdist_vjp_x1},
                                              {"cdist_vjp_x2", cdist_vjp_x2},
                                              {"cdist_jvp_x1", cdist_jvp_x1},
                                              {"cdist_jvp_x2", cdist_jvp_x2},
                                              {"paired", paired},
                                              {"pdist", pdist},
                                              {"knn", knn},
                                              {"to_square", to_square},
                                              {"to_condensed", to_condensed},
                                              {"kernel_sum", kernel_sum_v1},
                                              {"kernel_sum_vjp_x", kernel_sum_vjp_x_v1},
                                              {"kernel_sum_vjp_y", kernel_sum_vjp_y_v1},
                                              {"kernel_sum_vjp_w", kernel_sum_vjp_w_v1},
                                              {"kernel_sum_v2", kernel_sum},
                                              {"kernel_sum_vjp_x_v2", kernel_sum_vjp_x},
                                              {"kernel_sum_vjp_y_v2", kernel_sum_vjp_y},
                                              {"kernel_sum_vjp_v", kernel_sum_vjp_v},
                                              {"tree_neighbours", tree_neighbours_v1},
                                              {"tree_pairs", tree_pairs_v1},
                                              {"tree_neighbours_v2", tree_neighbours},
                                              {"tree_pairs_v2", tree_pairs},
                                              {"tree_stretch", tree_stretch},
                                              {"block_sum", block_sum},
                                              {"block_logsumexp", block_logsumexp},
                                              {"block_smallest", block_smallest},
                                              {"capacity", capacity}};
inline constexpr PairTarget kCpuPairTargets[] = {{"kernel_sum_jvp", kernel_sum_jvp},
                                                 {"kernel_sum_hvp_x", kernel_sum_hvp_x},
                                                 {"kernel_sum_hvp_y", kernel_sum_hvp_y},
                                                 {"tree", tree},
                                                 {"select_ranks", select_ranks},
                                                 {"searchsorted", searchsorted},
                                                 {"reduce_basis", reduce_basis},
                                                 {"columns", columns},
                                                 {"pair_histogram", pair_histogram},
                                                 {"dense_histogram", dense_histogram},
                                                 {"radius_components", radius_components},
                                                 {"farthest_points", farthest_points},
                                                 {"knn_of_raw", knn_of_raw},
                                                 {"rounded_rows", rounded_rows},
                                                 {"unit_rows", unit_rows}};

// In the order of RowProblem::Kind.
inline constexpr std::string_view kRowTargets[] = {"sort",   "argsort", "sort_key_val", "top_k",
                                                   "argmax", "argmin",  "cumsum",       "mean_var"};

std::optional<MapProblem> map_problem(size_t op, const Call& call);
std::optional<RowProblem> row_problem(size_t kind, const Call& call);

// The arrays and the axes, not yet collapsed, of a call's operands and its first result.
MapProblem broadcast_problem(const Call& call);

// Targets are numbered: the maps, and then the three lists above. CUDA has the first ones.
inline constexpr size_t kCudaTargets = MapOps::kSize + std::size(kPairTargets);
inline constexpr size_t kTargets =
    kCudaTargets + std::size(kCpuPairTargets) + std::size(kRowTargets);

// On a GPU it takes check_capacity in place of its adapter, which reads the host's memory.
inline constexpr size_t kCapacityTarget = kCudaTargets - 1;
static_assert(kPairTargets[kCapacityTarget - MapOps::kSize].name == "capacity");

std::string_view target_name(size_t target);
std::optional<Problem> make_problem(size_t target, const Call& call);

}  // namespace jaxops
