// The sizes that decide how much scratch the pairwise kernels can use.
//
// Scratch is sized while a program is traced, perhaps from symbolic shapes and on a machine without
// CUDA. So the formulas are in jaxops15/_pairs/scratch.py, which gets these from the CPU module.
#pragma once

#include <string_view>
#include <utility>

namespace jaxops::cuda {

// The side of the smallest register tile, and of a tile on tensor cores.
inline constexpr int kSmallTileSide = 64, kTensorSide = 128;

// Work that is too little to fill the GPU is cut into parts, of at least this many features of a
// pair or chunks of the other side's rows. Shorter ones leave more partial results to merge.
inline constexpr int kLeastPartFeatures = 512, kLeastPartChunks = 4;

// With fewer features, the direct tile is as fast as tensor cores.
inline constexpr int kLeastTensorFeatures = 16;
// For those, a row is packed in chunks of this many features, beside its scale and its norm.
inline constexpr int kChunkFeatures = 32, kRowSummaryBytes = 16;

// A search on tensor cores has a bound for each query and each group of this many points.
inline constexpr int kBoundedPoints = 16;
// A measured pair costs about as much as ten of the direct tile's, and a query measures somewhat
// more than k groups. With fewer groups per neighbour, the bounds save nothing.
inline constexpr int kLeastGroupsPerNeighbour = 32;
// With fewer queries, packing the points takes longer than the direct tile does.
inline constexpr int kFewestQueries = 32;

// A block's pairs that have one row are added in pieces of at most this many.
inline constexpr int kPiecePairs = 256;

inline constexpr int kScratchAlignment = 16;

inline constexpr std::pair<std::string_view, int> kSizes[] = {
    {"small_tile_side", kSmallTileSide},
    {"tensor_side", kTensorSide},
    {"least_part_features", kLeastPartFeatures},
    {"least_part_chunks", kLeastPartChunks},
    {"least_tensor_features", kLeastTensorFeatures},
    {"chunk_features", kChunkFeatures},
    {"row_summary_bytes", kRowSummaryBytes},
    {"bounded_points", kBoundedPoints},
    {"least_groups_per_neighbour", kLeastGroupsPerNeighbour},
    {"fewest_queries", kFewestQueries},
    {"piece_pairs", kPiecePairs},
    {"alignment", kScratchAlignment}};

}  // namespace jaxops::cuda
