// The direct kernels, which reduce each pair from its differences: a register tile for pairs that
// are many, and a team of lanes per pair for shapes that would leave a tile mostly empty.
#pragma once

#include <cstddef>

#include "cuda/pairs/nearest.h"
#include "cuda/pairs/tile.h"

namespace jaxops::cuda {

// Few pairs with many features are cut along the features. Each part leaves its states in scratch,
// as [part][result], for a second kernel to merge.
template <class State>
struct Parts {
  Divisor count;
  int64_t features;  // Per part.
  State* states;     // Null if there is one part.

  JAXOPS_DEVICE int64_t begin(int64_t part) const { return part * features; }
  JAXOPS_DEVICE int64_t end(int64_t part, int64_t d) const { return min_of(d, begin(part + 1)); }
};

// Stores this thread's values of a tile, in any dtype and either form.
template <class Shape, class T>
JAXOPS_COLD void store_values(const Pairs& pairs, Tiling::Tile tile,
                              typename Shape::template Values<T>& values) {
  const int64_t batch = pairs.batches.locate(tile.batch)[kResult];
  JAXOPS_NO_UNROLL
  for (int run = 0; run < Shape::kSpan * Shape::kRuns; ++run) {
    const int r = run / Shape::kRuns, h = run % Shape::kRuns;
    const Pair first = Shape::pair_at(tile.corner, r, h * kRun);
    if (first.i < pairs.n) pairs.store_run<false>(batch, first, Shape::run_at(values, r, h));
  }
}

// What becomes of a tile is chosen at run time, so that each metric's tile is compiled once. A
// block that looks for neighbours goes through many tiles, and any other has one.
template <class Formula>
struct DirectTile {
  using T = typename Formula::T;
  using State = typename Formula::State;
  using Shape = TileShape<sizeof(State) == 4 && Formula::kCost <= 3 ? 2 : 1>;
  using Shared = typename Tile<Formula, Shape>::Shared;
  static constexpr int kThreads = kTileThreads, kResident = sizeof(T) == 4 ? 2 : 1;
  static constexpr int kSide = Shape::kSide;

  Formula formula;
  Pairs pairs;
  Tiling tiling;
  Parts<State> parts;
  const bool* wanted;  // Which tiles to compute, or null for all.
  NearestLists lists;

  JAXOPS_INLINE bool selects() const { return !Formula::kSeeded && lists.k > 0; }
  JAXOPS_INLINE bool stores_from_registers() const {
    return Tile<Formula, Shape>::kSpecialized && pairs.plain[kResult] && !selects();
  }
  size_t shared_bytes() const {
    if (parts.features > kPlainTerms<typename Formula::Accumulator>) return sizeof(Shared);
    return offsetof(Shared, values) + (stores_from_registers() ? 0 : sizeof(Shared::values));
  }

  JAXOPS_DEVICE void operator()(Shared& shared) const {
    const auto [index, part] = parts.count.divide(block_index());
    if (wanted && !load(wanted + index)) return;
    Tiling::Tile place = tiling[index];
    const Span columns = columns_of(place);
    const int64_t begin = place.corner.j = columns.begin;
    [[maybe_unused]] T limit = quiet_nan<T>();
    JAXOPS_NO_UNROLL
    do {
      const Tile<Formula, Shape> tile(formula, pairs, place, parts.begin(part),
                                      parts.end(part, pairs.d), shared);
      if (parts.states) return tile.store_states(parts.states + part * pairs.result_size);
      tile.finish(shared, stores_from_registers());
      if (stores_from_registers()) return;
      if (!selects()) return store_values<Shape, T>(pairs, place, shared.values);
      if constexpr (!Formula::kSeeded) {
        sync_block();
        limit = select_nearest<Shape>(pairs, lists, uint32_t(block_index()) % uint32_t(lists.parts),
                                      place, place.corner.j == begin, shared.values, limit);
      }
      place.corner.j += kSide;
    } while (place.corner.j < columns.end);
  }

 private:
  // A block takes at least one tile, which is what clears its lists.
  JAXOPS_DEVICE Span columns_of(Tiling::Tile place) const {
    const Span all{place.corner.j, min_of(place.corner.j + tiling.width(), pairs.m)};
    if (!selects() || !lists.spans) return all;
    const Span met = lists.span(pairs.batches.locate(place.batch), place.corner.i,
                                min_of(place.corner.i + kSide, pairs.n) - 1);
    const int64_t first = met.begin / kSide * kSide;
    return {first > all.begin && first < all.end ? first : all.begin,
            first < all.end ? min_of(all.end, met.end) : 0};
  }
};

template <class Formula>
struct DirectTeams {
  using T = typename Formula::T;
  using State = typename Formula::State;
  using Accumulator = typename Formula::Accumulator;
  using Shared = NoShared;
  static constexpr int kThreads = 128, kResident = sizeof(T) == 4 ? 8 : 4;

  Formula formula;
  Pairs pairs;
  Parts<State> parts;
  bool merges;  // Whether the parts' states are there already.
  int team;
  bool down_first;  // Whether consecutive teams take consecutive rows of x, rather than of y.
  Tiling singles;   // Of one pair each, and transposed if so.
  Divisor results;

  int64_t teams() const { return pairs.result_size * (merges ? 1 : parts.count.value()); }

  JAXOPS_DEVICE void operator()(Shared&) const {
    int64_t part = block_index() * (kThreads / team) + thread_index() / team;
    const int64_t number = results.pop(part);
    if (part >= (merges ? 1 : parts.count.value())) return;
    const auto [batch, corner] = singles[number];
    const Pair pair = down_first ? Pair{corner.j, corner.i} : corner;
    const Pairs::Offsets at = pairs.batches.locate(batch);
    const int64_t index = at[kResult] + pairs.place(pair);
    const bool leads = (thread_index() & (team - 1)) == 0;

    const RowPair rows =
        pairs.rows(at, pair, parts.begin(part), merges ? pairs.d : parts.end(part, pairs.d));
    const State state = merges ? merge_parts(index) : reduce_pair(formula, rows, team);
    if (parts.states && !merges) {
      if (leads) store(parts.states + part * pairs.result_size + index, state);
      return;
    }
    const T value = settle(formula, state, rows, team);
    if (leads) write(pairs.arrays[kResult], index, Run<T>{value}, 1);
  }

 private:
  JAXOPS_DEVICE State merge_parts(int64_t index) const {
    State total{}, rest{};
    JAXOPS_NO_UNROLL
    for (int64_t part = thread_index() & (team - 1); part < parts.count.value(); part += team) {
      Accumulator::merge(rest, load(parts.states + part * pairs.result_size + index));
      Accumulator::absorb(total, rest);
    }
    return merge_lanes<Accumulator>(total, team);
  }
};

// A team's pair costs about as much as this many of a tile's, since it reuses no value that it
// loads.
inline constexpr int kTeamCost = 6;

template <class Formula>
void launch_tiles(const Formula& formula, const auto& problem, const Device& device,
                  Parts<typename Formula::State> parts, const bool* wanted = nullptr) {
  const Tiling tiling(problem, DirectTile<Formula>::kSide);
  const DirectTile<Formula> kernel{formula, Pairs(problem), tiling, parts, wanted, {}};
  launch(device, tiling.count() * parts.count.value(), kernel, kernel.shared_bytes());
}

template <class Formula>
void launch_teams(const Formula& formula, const auto& problem, const Device& device,
                  Parts<typename Formula::State> parts, int team, bool merges = false) {
  // Where rows outweigh results, the longer side is read once and the shorter stays in cache.
  const bool down_first = problem.n < problem.m && team >= kRepairTeam;
  const Pair size = down_first ? Pair{problem.m, problem.n} : Pair{problem.n, problem.m};
  const Tiling singles(volume(problem.batches), size, problem.triangle, 1, 1);
  const DirectTeams<Formula> kernel{formula, Pairs(problem), parts,   merges,
                                    team,    down_first,     singles, problem.result_size};
  launch(device, ceil_div(kernel.teams() * team, kernel.kThreads), kernel);
}

inline int team_for_features(int64_t d) {
  return team_for(ceil_div(d, kRun), d < kLeastPartFeatures ? kRepairTeam : kWarp);
}

template <class Formula>
void run_direct(const Formula& formula, const auto& problem, const Device& device,
                Scratch scratch) {
  using State = typename Formula::State;
  using Tiles = DirectTile<Formula>;
  using Teams = DirectTeams<Formula>;
  const int64_t d = problem.d, size = problem.result_size;
  const auto parts_for = [&](int64_t blocks, int resident) {
    return part_count(blocks, device.multiprocessors * resident, d / kLeastPartFeatures,
                      scratch.room_for<State>() / size);
  };

  // Tiles pay for their padding, and for the multiprocessors that they leave idle.
  const int64_t tiles = Tiling(problem, Tiles::kSide).count();
  const int64_t tile_parts = parts_for(tiles, Tiles::kResident);
  const bool tiled =
      std::max<int64_t>(tiles * tile_parts, device.multiprocessors) * Tiles::kSide * Tiles::kSide <=
      size * tile_parts * kTeamCost;
  const int team = team_for_features(d);
  const int64_t count =
      tiled ? tile_parts : parts_for(ceil_div(size * team, Teams::kThreads), 2 * Teams::kResident);

  Parts<State> parts{1, d, nullptr};
  if (count > 1) {
    const int64_t features =
        round_up(ceil_div(d, count), kPlainTerms<typename Formula::Accumulator>);
    parts = {ceil_div(d, features), features, scratch.take<State>(count * size)};
  }
  tiled ? launch_tiles(formula, problem, device, parts)
        : launch_teams(formula, problem, device, parts, team);
  if (count > 1) launch_teams(formula, problem, device, parts, team_for(count / kRun, kWarp), true);
}

template <class Formula>
void run_direct_neighbours(const Formula& formula, const NeighbourProblem& problem,
                           const Device& device, Scratch scratch) {
  using Tiles = DirectTile<Formula>;
  NearestLists lists(problem);
  const int64_t points = lists.cut(Tiles::kSide, Tiling(problem, Tiles::kSide, problem.m).count(),
                                   device.multiprocessors * Tiles::kResident, scratch);
  const Tiling tiling(problem, Tiles::kSide, points);
  launch(device, tiling.count(),
         Tiles{formula, pairs_of(problem), tiling, {1, problem.d, nullptr}, nullptr, lists});
  lists.join(device);
}

}  // namespace jaxops::cuda
