// How a search keeps each query's nearest points, and offers a tile's distances to them.
#pragma once

#include "cuda/pairs/pairs.h"
#include "cuda/pairs/spans.h"
#include "cuda/pairs/warp_list.h"

namespace jaxops::cuda {

// If too few blocks would run, the points are cut into parts that each have their own lists. The
// first part's are the result, and the others' are in scratch until `join` merges them into those.
struct NearestLists {
  enum { kPresent = kOwnRoles, kExcluded };

  Buffer distances, indices, spare_distances, spare_indices;
  const uint8_t* present = nullptr;
  Operand excluded;
  Spans spans;
  int64_t k = 0, m = 0, queries = 0, parts = 1;

  NearestLists() = default;
  explicit NearestLists(const NeighbourProblem& problem)
      : distances(problem.result.first),
        indices(problem.indices),
        present(static_cast<const uint8_t*>(problem.present.first.data)),
        excluded(problem.excluded),
        spans{problem.spans},
        k(problem.k),
        m(problem.m),
        queries(problem.result_size / problem.k) {}

  // Makes parts of `blocks` until about `wanted` would run. Returns the points per part, which are
  // a multiple of `step`.
  int64_t cut(int step, int64_t blocks, int64_t wanted, Scratch& scratch);
  void join(const Device& device) const;

  JAXOPS_DEVICE Span span(const Pairs::Offsets& at, int64_t first, int64_t last) const {
    return spans.of(at[kExcluded], first, last, m);
  }

  // Queries are counted through all batches.
  template <class T>
  JAXOPS_DEVICE Nearest<T> list(int64_t part, int64_t query) const {
    const int64_t first = ((part ? part - 1 : 0) * queries + query) * k;
    return {static_cast<T*>((part ? spare_distances : distances).data) + first,
            (part ? spare_indices : indices) + first, k, m};
  }
};

inline Pairs pairs_of(const NeighbourProblem& problem) {
  return {problem, Pairs::operands_of(problem, {}, {}, {problem.present, problem.excluded})};
}

// The points that one batch's queries may find.
struct Eligible {
  const uint8_t* present;
  Buffer excluded;
  int64_t step, m;

  JAXOPS_DEVICE Eligible(const NearestLists& lists, const Pairs::Offsets& at)
      : present(lists.present + at[lists.kPresent]),
        excluded(lists.excluded.first + at[lists.kExcluded]),
        step(lists.excluded.stride),
        m(lists.m) {}

  JAXOPS_DEVICE bool is_present(int64_t j) const { return j < m && load(present + j); }
  JAXOPS_DEVICE int64_t left_out_by(int64_t i) const { return load_index(excluded, i * step); }
};

// Offers a tile's values to its rows' lists in one part. A warp serves the rows that it computed,
// and its lane r holds the limit of row r: this takes that limit, and returns the new one.
template <class Shape, class T>
JAXOPS_COLD T select_nearest(const Pairs& pairs, const NearestLists& lists, int64_t part,
                             Tiling::Tile tile, bool is_first,
                             const typename Shape::template Values<T>& values, T own_limit) {
  constexpr int kRounds = Shape::kSide / kWarp;
  const Pairs::Offsets at = pairs.batches.locate(tile.batch);
  const Eligible eligible(lists, at);
  const int lane = lane_index();
  const int64_t first_row = tile.corner.i + Shape::warp_row(), first_column = tile.corner.j + lane;
  const int rows = min_of(pairs.n - first_row, Shape::kWarpRows);
  uint32_t present = 0;
  JAXOPS_UNROLL
  for (int e = 0; e < kRounds; ++e) present |= eligible.is_present(first_column + e * kWarp) << e;

  JAXOPS_NO_UNROLL
  for (int r = 0; r < rows; ++r) {
    const auto value = [&](int e) {
      return values[Shape::warp_row() + r][(lane + e * kWarp) / kRun][lane % kRun];
    };
    T limit = shuffle(own_limit, r, kWarp);
    uint32_t near = 0;
    JAXOPS_UNROLL
    for (int e = 0; e < kRounds; ++e) near |= !(value(e) > limit) << e;
    if (!is_first && !ballot(near & present)) continue;

    const Nearest<T> list = lists.list<T>(part, tile.batch * pairs.n + first_row + r);
    if (is_first) list.clear();
    const int64_t left_out = eligible.left_out_by(first_row + r);
    const Span span = lists.span(at, first_row + r, first_row + r);
    JAXOPS_NO_UNROLL
    for (int e = 0; e < kRounds; ++e) {
      const int64_t j = first_column + e * kWarp;
      const bool offered = (present >> e & 1) && j != left_out && j >= span.begin && j < span.end &&
                           !(value(e) > limit);
      if (ballot(offered))
        limit = list.offer(offered ? Candidate<T>::at(value(e), j) : Candidate<T>{});
    }
    if (lane == r) own_limit = limit;
  }
  return own_limit;
}

}  // namespace jaxops::cuda
