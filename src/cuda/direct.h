// The direct kernels, which reduce each pair from its differences: a register tile for pairs that
// are many, and a team of lanes per pair for shapes that would leave a tile mostly empty.
#pragma once

#include <cstddef>

#include "cuda/reductions.h"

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

template <class Reduction>
struct DirectTile {
  using T = typename Reduction::T;
  using State = typename Reduction::State;
  using Reducer = typename Reduction::Reducer;

  // A thread has kSpan x kSpan pairs, in runs that are kGap rows or columns apart. A larger span
  // needs fewer reads of shared memory per step, which only the cheapest steps notice.
  static constexpr int kThreads = 256, kResident = sizeof(T) == 4 ? 2 : 1, kGap = 16 * kRun;
  static constexpr int kRuns = sizeof(T) == 4 && Reduction::kCost <= 3 ? 2 : 1;
  static constexpr int kSpan = kRuns * kRun, kSide = kRuns * kGap;
  // Features per stage, such that each thread fetches one run of each panel.
  static constexpr int kDepth = kThreads * kRun / kSide;
  // Only the largest tile is quick enough to notice whether arrays are plain.
  static constexpr bool kSpecialized = kRuns > 1 && !Reduction::kSeeded;
  static constexpr int kPanels = 2 + Reduction::kSeeded;

  // [feature][row], padded so that the transposing stores fall in different banks.
  using Panel = Run<T>[kDepth][kSide / kRun + 1];
  struct Shared {
    Panel panels[2][kPanels];
    State totals[kSpan * kSpan][kThreads];  // Only for more than kPlainTerms features.
  };

  Reduction reduction;
  Pairs pairs;
  Tiling tiling;
  Parts<State> parts;
  const bool* wanted;  // Which tiles to compute, or null for all.

  size_t shared_bytes() const {
    return parts.features > kPlainTerms ? sizeof(Shared) : offsetof(Shared, totals);
  }

  JAXOPS_DEVICE void operator()(Shared& shared) const {
    const auto [index, part] = parts.count.divide(block_index());
    if (wanted && !load(wanted + index)) return;
    const Tiling::Tile tile = tiling[index];
    State states[kSpan][kSpan] = {};
    const bool hidden = reduce(tile, parts.begin(part), parts.end(part, pairs.d), states, shared);
    if (any_in_block(hidden)) each([&](int r, int c) { reduction.flag(states[r][c]); });
    if (parts.states) return store_states(tile, part, states);
    store_results(tile, states);
  }

 private:
  using States = State[kSpan][kSpan];
  using Weights = typename Reduction::Weights[kSpan][kSpan];

  template <class Visit>
  static JAXOPS_DEVICE void each(Visit visit) {
    JAXOPS_UNROLL
    for (int r = 0; r < kSpan; ++r) {
      JAXOPS_UNROLL
      for (int c = 0; c < kSpan; ++c) visit(r, c);
    }
  }

  // A thread's rows are adjacent, and its runs of columns lie beside those of the next lanes.
  static JAXOPS_DEVICE int first_row() { return thread_index() / 16 * kSpan; }
  static JAXOPS_DEVICE int first_column() { return thread_index() % 16 * kRun; }
  static JAXOPS_DEVICE Pair pair_at(Tiling::Tile tile, int r, int c) {
    return {tile.corner.i + first_row() + r,
            tile.corner.j + first_column() + c / kRun * kGap + c % kRun};
  }
  // Whether a panel holds rows of x. The panels are in the order of the roles.
  JAXOPS_DEVICE bool like_x(int panel) const {
    return panel == kX || (panel == kSeed && pairs.of_x);
  }

  // Returns whether this thread staged a value that may have vanished from a sum.
  JAXOPS_DEVICE bool reduce(Tiling::Tile tile, int64_t begin, int64_t end, States& states,
                            Shared& shared) const {
    const Pairs::Offsets at = pairs.batches.locate(tile.batch);
    // Rows beyond the edge repeat the last one. Their results are never stored.
    const auto clamped = [&](Pair pair) {
      return Pair{min_of(pair.i, pairs.n - 1), min_of(pair.j, pairs.m - 1)};
    };
    Weights weights;
    each([&](int r, int c) {
      const Rows rows = pairs.rows(at, clamped(pair_at(tile, r, c)), 0, 0);
      weights[r][c] = reduction.weigh(static_cast<const T*>(rows.distance.data));
    });

    const int row = thread_index() / (kDepth / kRun),
              feature = thread_index() % (kDepth / kRun) * kRun;
    const Pair staged = clamped({tile.corner.i + row, tile.corner.j + row});
    int64_t offsets[kPanels];
    Raw<T> next[kPanels];
    JAXOPS_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      offsets[p] = at[p] + (like_x(p) ? staged.i : staged.j) * pairs.d + begin + feature;
    }
    const auto prefetch = [&](int64_t left) {
      specialize(kSpecialized && pairs.plain_rows(), [&](auto plain) {
        JAXOPS_UNROLL
        for (int p = 0; p < kPanels; ++p) {
          next[p] = fetch<T, plain.value>(pairs.arrays[p], offsets[p], run_length(left - feature));
          offsets[p] += kDepth;
        }
      });
    };
    const auto total = [&](int r, int c) -> State& {
      return shared.totals[r * kSpan + c][thread_index()];
    };

    const bool blocked = end - begin > kPlainTerms;
    if (blocked) each([&](int r, int c) { total(r, c) = {}; });
    bool hidden = false;
    prefetch(end - begin);
    unsigned stage = 0;
    JAXOPS_NO_UNROLL
    for (int64_t left = end - begin; left > 0; left -= kDepth) {
      Panel* panels = shared.panels[stage++ % 2];
      JAXOPS_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        const Run<T> values = decode<T>(next[p], pairs.arrays[p].dtype);
        JAXOPS_UNROLL
        for (int e = 0; e < kRun; ++e) {
          panels[p][feature + e][row / kRun][row % kRun] = values[e];
          hidden |= reduction.hides(values[e]);
        }
      }
      sync_block();
      prefetch(left - kDepth);
      const int depth = min_of(left, kDepth);
      Reduction::kSeeded&& pairs.of_x ? step<true>(panels, depth, weights, states)
                                      : step<false>(panels, depth, weights, states);
      if (blocked && (stage % (kPlainTerms / kDepth) == 0 || left <= kDepth)) {
        each([&](int r, int c) { Reducer::absorb(total(r, c), states[r][c]); });
      }
    }
    if (blocked) each([&](int r, int c) { states[r][c] = total(r, c); });
    return hidden;
  }

  template <bool kSeedLikeX>
  JAXOPS_DEVICE void step(const Panel* panels, int depth, const Weights& weights,
                          States& states) const {
    JAXOPS_NO_UNROLL
    for (int k = 0; k < depth; ++k) {
      Run<T> x[kRuns], y[kRuns], seed[kRuns];
      JAXOPS_UNROLL
      for (int h = 0; h < kRuns; ++h) {
        const int row = first_row() / kRun + h, column = (first_column() + h * kGap) / kRun;
        x[h] = panels[kX][k][row], y[h] = panels[kY][k][column];
        seed[h] = panels[kPanels - 1][k][kSeedLikeX ? row : column];
      }
      each([&](int r, int c) {
        const int s = kSeedLikeX ? r : c;
        reduction.step(states[r][c], weights[r][c], x[r / kRun][r % kRun], y[c / kRun][c % kRun],
                       seed[s / kRun][s % kRun]);
      });
    }
  }

  JAXOPS_DEVICE void store_states(Tiling::Tile tile, int64_t part, const States& states) const {
    const Pair first = pair_at(tile, 0, 0);
    State* to = parts.states + part * pairs.result_size +
                pairs.result_index(pairs.batches.locate(tile.batch), first);
    const int rows = min_of(pairs.n - first.i, kSpan), columns = min_of(pairs.m - first.j, kSide);
    JAXOPS_UNROLL
    for (int r = 0; r < kSpan; ++r, to += pairs.m) {
      if (r >= rows) break;
      JAXOPS_UNROLL
      for (int c = 0; c < kSpan; ++c) {
        const int column = c / kRun * kGap + c % kRun;
        if (column < columns) store(to + column, states[r][c]);
      }
    }
  }

  JAXOPS_DEVICE void store_results(Tiling::Tile tile, const States& states) const {
    const Pair first = pair_at(tile, 0, 0);
    const int64_t corner = pairs.result_index(pairs.batches.locate(tile.batch), first);
    const int rows = min_of(pairs.n - first.i, kSpan), columns = min_of(pairs.m - first.j, kSide);
    uint64_t marks = 0;
    specialize(kSpecialized && pairs.plain[kResult], [&](auto plain) {
      JAXOPS_UNROLL
      for (int r = 0; r < kSpan; ++r) {
        if (r >= rows) break;
        JAXOPS_UNROLL
        for (int h = 0; h < kRuns; ++h) {
          Run<T> values;
          JAXOPS_UNROLL
          for (int e = 0; e < kRun; ++e) {
            values[e] = reduction.finish(states[r][h * kRun + e]);
            if (reduction.doubts(states[r][h * kRun + e])) marks |= mark(r, h * kRun + e);
          }
          write<plain.value>(pairs.arrays[kResult], corner + r * pairs.m + h * kGap, values,
                             run_length(columns - h * kGap));
        }
      }
    });
    if constexpr (Reduction::kMayDoubt) {
      if (!ballot(marks != 0)) return;
      repair(pairs, tile.batch, first, {1, kGap}, marks,
             [this](const Rows& rows, int team) { return reduction.careful(rows, team); });
    }
  }
};

template <class Reduction>
struct DirectTeams {
  using T = typename Reduction::T;
  using State = typename Reduction::State;
  using Reducer = typename Reduction::Reducer;
  using Shared = NoShared;
  static constexpr int kThreads = 128, kResident = sizeof(T) == 4 ? 8 : 4;

  Reduction reduction;
  Pairs pairs;
  Parts<State> parts;
  bool merges;  // Whether the parts' states are there already.
  int team;
  bool down_first;  // Whether consecutive teams take consecutive rows of x, rather than of y.
  Divisor fast, slow, results;

  int64_t teams() const { return pairs.result_size * (merges ? 1 : parts.count.value()); }

  JAXOPS_DEVICE void operator()(Shared&) const {
    int64_t part = block_index() * (kThreads / team) + thread_index() / team;
    int64_t batch = results.pop(part);
    if (part >= (merges ? 1 : parts.count.value())) return;
    const int64_t near = fast.pop(batch), far = slow.pop(batch);
    const Pair pair = down_first ? Pair{near, far} : Pair{far, near};
    const Pairs::Offsets at = pairs.batches.locate(batch);
    const int64_t index = pairs.result_index(at, pair);
    const bool leads = (thread_index() & (team - 1)) == 0;

    const Rows rows =
        pairs.rows(at, pair, parts.begin(part), merges ? pairs.d : parts.end(part, pairs.d));
    const State state = merges ? merge_parts(index) : reduce_pair(reduction, rows, team);
    if (parts.states && !merges) {
      if (leads) store(parts.states + part * pairs.result_size + index, state);
      return;
    }
    const T value =
        reduction.doubts(state) ? reduction.careful(rows, team) : reduction.finish(state);
    if (leads) write(pairs.arrays[kResult], index, Run<T>{value}, 1);
  }

 private:
  JAXOPS_DEVICE State merge_parts(int64_t index) const {
    State total{}, rest{};
    JAXOPS_NO_UNROLL
    for (int64_t part = thread_index() & (team - 1); part < parts.count.value(); part += team) {
      Reducer::merge(rest, load(parts.states + part * pairs.result_size + index));
      Reducer::absorb(total, rest);
    }
    return merge_lanes<Reducer>(total, team);
  }
};

// A team's pair costs about as much as this many of a tile's, since it reuses no value that it
// loads.
inline constexpr int kTeamCost = 6;
// Shorter parts fill more of the GPU, and leave more states to store and merge.
inline constexpr int kLeastPartFeatures = 512;

template <class Reduction>
void launch_tiles(const Reduction& reduction, const PairwiseProblem& problem, const Device& device,
                  Parts<typename Reduction::State> parts, const bool* wanted = nullptr) {
  const Tiling tiling(problem, DirectTile<Reduction>::kSide);
  const DirectTile<Reduction> kernel{reduction, Pairs(problem), tiling, parts, wanted};
  launch(device, tiling.count * parts.count.value(), kernel, kernel.shared_bytes());
}

template <class Reduction>
void run_direct(const Reduction& reduction, const PairwiseProblem& problem, const Device& device,
                Scratch scratch) {
  using State = typename Reduction::State;
  using Tile = DirectTile<Reduction>;
  using Teams = DirectTeams<Reduction>;
  const int64_t d = problem.d, size = problem.result_size;
  const auto parts_for = [&](int64_t blocks, int resident) {
    return part_count(blocks, device.multiprocessors * resident, d / kLeastPartFeatures,
                      scratch.room_for<State>() / size);
  };
  const auto launch_teams = [&](Parts<State> parts, bool merges, int team) {
    // Where rows outweigh results, the longer side is read once and the shorter stays in cache.
    const bool down_first = problem.n < problem.m && team >= kRepairTeam;
    const Teams kernel{reduction,
                       Pairs(problem),
                       parts,
                       merges,
                       team,
                       down_first,
                       down_first ? problem.n : problem.m,
                       down_first ? problem.m : problem.n,
                       size};
    launch(device, ceil_div(kernel.teams() * team, Teams::kThreads), kernel);
  };

  // Tiles pay for their padding, and for the multiprocessors that they leave idle.
  const int64_t tiles = Tiling(problem, Tile::kSide).count;
  const int64_t tile_parts = parts_for(tiles, Tile::kResident);
  const bool tiled =
      std::max<int64_t>(tiles * tile_parts, device.multiprocessors) * Tile::kSide * Tile::kSide <=
      size * tile_parts * kTeamCost;
  const int team = team_for(ceil_div(d, kRun), d < kLeastPartFeatures ? kRepairTeam : kWarp);
  const int64_t count =
      tiled ? tile_parts : parts_for(ceil_div(size * team, Teams::kThreads), 2 * Teams::kResident);

  Parts<State> parts{1, d, nullptr};
  if (count > 1) {
    const int64_t features = round_up(ceil_div(d, count), kPlainTerms);
    parts = {ceil_div(d, features), features, scratch.take<State>(count * size)};
  }
  tiled ? launch_tiles(reduction, problem, device, parts) : launch_teams(parts, false, team);
  if (count > 1) launch_teams(parts, true, team_for(count / kRun, kWarp));
}

}  // namespace jaxops::cuda
