// Each query's nearest points so far: a sorted list in global memory that one warp keeps.
#pragma once

#include "cuda/pairs.h"

namespace jaxops::cuda {

// A point, in a form whose order is that of a result: by distance, with NaN after infinity and a
// missing point after that, and then by index.
template <class T>
struct Candidate {
  using Bits = typename Format<T>::Bits;
  static constexpr Bits kMissing = ~Bits{}, kNan = kMissing - 1, kSign = ~(kMissing >> 1);

  Bits key = kMissing;
  int64_t index = 0;

  static JAXOPS_DEVICE Candidate at(T distance, int64_t index) {
    const Bits bits = to_bits(distance + 0);  // Adding zero turns -0 into 0.
    return {distance != distance ? kNan : bits & kSign ? ~bits : bits | kSign, index};
  }

  JAXOPS_DEVICE bool is_missing() const { return key == kMissing; }
  // NaN for a missing point, so that no distance is greater.
  JAXOPS_DEVICE T distance() const { return bit_cast<T>(key & kSign ? key ^ kSign : ~key); }

  JAXOPS_DEVICE bool operator<(Candidate other) const {
    return key < other.key || (key == other.key && index < other.index);
  }
  JAXOPS_DEVICE Candidate of_lane(int lane) const {
    return {shuffle(key, lane, kWarp), shuffle(index, lane, kWarp)};
  }

  // Batcher's network. This sorts each `size` lanes that rise and then fall, or fall and then rise.
  JAXOPS_DEVICE Candidate merged(int size = kWarp) const {
    Candidate own = *this;
    const int lane = lane_index();
    JAXOPS_NO_UNROLL
    for (int step = size / 2; step > 0; step /= 2) {
      const Candidate other = own.of_lane(lane ^ step);
      const bool keeps_less = !(lane & step) == !(lane & size);
      if ((other < own) == keeps_less) own = other;
    }
    return own;
  }
  JAXOPS_DEVICE Candidate sorted() const {
    Candidate own = *this;
    JAXOPS_NO_UNROLL
    for (int size = 2; size <= kWarp; size *= 2) own = own.merged(size);
    return own;
  }
};

JAXOPS_DEVICE int64_t load_index(Buffer array, int64_t offset) {
  return array.dtype == DType::kInt64 ? load(static_cast<const int64_t*>(array.data) + offset)
                                      : load(static_cast<const int32_t*>(array.data) + offset);
}

// Only lane s % 32 ever touches slot s, so the lanes need no barrier.
template <class T>
struct Nearest {
  T* distances;
  Buffer indices;
  int64_t k, m;

  JAXOPS_DEVICE Candidate<T> operator[](int64_t slot) const {
    const int64_t index = load_index(indices, slot);
    const T distance = load(distances + slot);
    return index == m ? Candidate<T>{} : Candidate<T>::at(distance, index);
  }

  JAXOPS_DEVICE void set(int64_t slot, Candidate<T> point) const {
    store(distances + slot, point.is_missing() ? infinity<T>() : point.distance());
    const int64_t index = point.is_missing() ? m : point.index;
    indices.dtype == DType::kInt64
        ? store(static_cast<int64_t*>(indices.data) + slot, index)
        : store(static_cast<int32_t*>(indices.data) + slot, int32_t(index));
  }

  JAXOPS_DEVICE void clear() const {
    JAXOPS_NO_UNROLL
    for (int64_t slot = lane_index(); slot < k; slot += kWarp) set(slot, {});
  }

  // Takes a candidate from each lane, and returns the list's limit: no greater distance can enter.
  // The candidates pass down the list, and leave the lesser half with each 32 slots.
  JAXOPS_DEVICE T offer(Candidate<T> passing) const {
    const int lane = lane_index(), last_lane = (k - 1) % kWarp;
    Candidate<T> held = (lane == last_lane ? (*this)[k - 1] : Candidate<T>{}).of_lane(last_lane);
    const uint32_t entering = ballot(passing < held);
    if (!entering) return held.distance();
    if (entering & (entering - 1)) {
      passing = passing.sorted();
    } else {
      passing = passing.of_lane(lowest_bit(entering));
      if (lane > 0) passing = {};
    }
    JAXOPS_NO_UNROLL
    for (int64_t first = 0; first < k; first += kWarp) {
      const int64_t slot = first + lane;
      held = slot < k ? (*this)[slot] : Candidate<T>{};
      const Candidate<T> mirrored = passing.of_lane(kWarp - 1 - lane);
      const bool swaps = mirrored < held;
      if (!ballot(swaps)) continue;
      if (first + kWarp < k) passing = (swaps ? held : mirrored).merged();
      held = (swaps ? mirrored : held).merged();
      if (slot < k) set(slot, held);
    }
    return shuffle(held.distance(), last_lane, kWarp);
  }
};

// If too few blocks would run, the points are cut into parts that each have their own lists. The
// first part's are the result, and the others' are in scratch until `join` merges them into those.
struct NearestLists {
  Buffer distances, indices, spare_distances, spare_indices;
  int64_t k = 0, m = 0, queries = 0, parts = 1;

  NearestLists() = default;
  explicit NearestLists(const PairwiseProblem& problem)
      : distances(problem.arrays[kResult]),
        indices(problem.arrays[PairwiseProblem::kIndices]),
        k(problem.k),
        m(problem.m),
        queries(problem.result_size / problem.k) {}

  // Makes parts of `blocks` until about `wanted` would run. Returns the points per part, which are
  // a multiple of `step`.
  int64_t cut(int step, int64_t blocks, int64_t wanted, Scratch& scratch);
  void join(const Device& device) const;

  // Queries are counted through all batches.
  template <class T>
  JAXOPS_DEVICE Nearest<T> list(int64_t part, int64_t query) const {
    const int64_t first = ((part ? part - 1 : 0) * queries + query) * k;
    return {static_cast<T*>((part ? spare_distances : distances).data) + first,
            (part ? spare_indices : indices) + first, k, m};
  }
};

// The points that one batch's queries may find.
struct Eligible {
  const uint8_t* mask;
  Buffer excluded;
  int64_t m;

  JAXOPS_DEVICE Eligible(const Pairs& pairs, const Pairs::Offsets& at)
      : mask(pairs.start<uint8_t>(PairwiseProblem::kMask, at)),
        excluded(pairs.arrays[PairwiseProblem::kExcluded] + at[PairwiseProblem::kExcluded]),
        m(pairs.m) {}

  JAXOPS_DEVICE bool is_present(int64_t j) const { return j < m && load(mask + j); }
  JAXOPS_DEVICE int64_t left_out_by(int64_t i) const { return load_index(excluded, i); }
};

// Offers a tile's values to its rows' lists in one part. A warp serves the rows that it computed,
// and its lane r holds the limit of row r: this takes that limit, and returns the new one.
template <class Shape, class T>
JAXOPS_COLD T select_nearest(const Pairs& pairs, const NearestLists& lists, int64_t part,
                             Tiling::Tile tile, bool is_first,
                             const typename Shape::template Values<T>& values, T own_limit) {
  constexpr int kRounds = Shape::kSide / kWarp;
  const Eligible eligible(pairs, pairs.batches.locate(tile.batch));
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
    JAXOPS_NO_UNROLL
    for (int e = 0; e < kRounds; ++e) {
      const int64_t j = first_column + e * kWarp;
      const bool offered = (present >> e & 1) && j != left_out && !(value(e) > limit);
      if (ballot(offered))
        limit = list.offer(offered ? Candidate<T>::at(value(e), j) : Candidate<T>{});
    }
    if (lane == r) own_limit = limit;
  }
  return own_limit;
}

}  // namespace jaxops::cuda
