// What every pairwise kernel shares: its arrays, and one pair reduced by a few lanes.
#pragma once

#include "cuda/pairwise.h"
#include "cuda/teams.h"
#include "cuda/tiling.h"
#include "cuda/walk.h"
#include "ops/metric_list.h"

namespace jaxops::cuda {

using Role = PairwiseProblem::Role;
inline constexpr Role kX = Role::kX, kY = Role::kY, kSeed = Role::kSeed,
                      kResidual = Role::kResidual, kResult = Role::kResult,
                      kWeights = Role::kWeights, kTotals = Role::kTotals;

// Terms that are summed plainly before they join a compensated total. At most this many half
// roundings accumulate, and fewer cost more compensation.
inline constexpr int kPlainTerms = 128;

JAXOPS_DEVICE int lane_index() { return thread_index() % kWarp; }

// Some features of one pair's rows. `extra` is the tangent of one of them, or else the weights.
struct Rows {
  Buffer x, y, extra, distance;
  int64_t d;
  bool plain;
};

struct Pairs {
  using Offsets = Walk<Role::kRoles>::Offsets;

  Buffer arrays[Role::kRoles];
  int64_t n, m, d, x_width, y_width, result_size;
  bool of_x;  // False for the distances' derivatives with respect to y.
  bool condensed;
  bool plain[Role::kRoles];
  Walk<Role::kRoles> batches;

  explicit Pairs(const PairwiseProblem& problem)
      : n(problem.n),
        m(problem.m),
        d(problem.d),
        x_width(problem.x_width),
        y_width(problem.y_width),
        result_size(problem.result_size),
        of_x(problem.kind != PairwiseProblem::kVjpY && problem.kind != PairwiseProblem::kJvpY),
        condensed(problem.kind == PairwiseProblem::kCondensed),
        batches(sums_last(partition(problem.batches, kResult))) {
    using enum PairwiseProblem::Kind;
    const bool vjp = problem.kind == kVjpX || problem.kind == kVjpY;
    // Rows of a length that is no multiple of a run, or of many lengths, have unaligned runs.
    const int64_t lengths[Role::kRoles] = {
        d | x_width, d | y_width, vjp ? m : d, m, vjp ? d : condensed ? 1 : m, d, 1};
    for (int role = 0; role < Role::kRoles; ++role) {
      arrays[role] = problem.arrays[role];
      plain[role] = arrays[role].dtype == problem.compute && lengths[role] % kRun == 0 &&
                    is_aligned<Run<float>>(arrays[role].data);
    }
  }

  JAXOPS_DEVICE bool plain_rows() const { return plain[kX] && plain[kY]; }
  JAXOPS_DEVICE bool plain_gradient() const {
    return plain_rows() && plain[kSeed] && plain[kResidual];
  }
  JAXOPS_DEVICE bool has(Pair pair) const {
    return pair.i < n && pair.j < m && (!condensed || pair.i < pair.j);
  }

  // Where a batch of an array of known dtype begins.
  template <class T>
  JAXOPS_DEVICE const T* start(Role role, const Offsets& at) const {
    return static_cast<const T*>(arrays[role].data) + at[role];
  }

  JAXOPS_DEVICE Rows rows(const Offsets& at, Pair pair, int64_t begin, int64_t end) const {
    return {arrays[kX] + (at[kX] + pair.i * x_width + begin),
            arrays[kY] + (at[kY] + pair.j * y_width + begin),
            arrays[kWeights].data
                ? arrays[kWeights] + (at[kWeights] + begin)
                : arrays[kSeed] + (at[kSeed] + (of_x ? pair.i : pair.j) * d + begin),
            arrays[kResidual] + (at[kResidual] + pair.i * m + pair.j),
            end - begin,
            plain_rows()};
  }

  // A pair's place in its batch of the result.
  JAXOPS_DEVICE int64_t place(Pair pair) const {
    return (condensed ? condensed_start(pair.i, n) - pair.i - 1 : pair.i * m) + pair.j;
  }

  // These store results in the batch that begins at `batch`. A run may overhang its row's ends.
  template <class T>
  JAXOPS_DEVICE void store_one(int64_t batch, Pair pair, T value) const {
    write(arrays[kResult], batch + place(pair), Run<T>{value}, 1);
  }
  template <bool kPlain, class T>
  JAXOPS_DEVICE void store_run(int64_t batch, Pair first, Run<T> values) const {
    if constexpr (kPlain) {
      write<true>(arrays[kResult], batch + first.i * m + first.j, values, first.j < m);
    } else {
      JAXOPS_NO_UNROLL
      for (int e = 0; condensed && first.j <= first.i; ++first.j) {
        if (++e == kRun) return;
        values = {values[1], values[2], values[3]};
      }
      // A run starts at a multiple of its length, unless the diagonal has cut it.
      const int count = run_length(min_of(m, (first.j | (kRun - 1)) + 1) - first.j);
      write(arrays[kResult], batch + place(first), values, count);
    }
  }
};

template <class Reducer>
JAXOPS_DEVICE StateOf<Reducer> merge_lanes(StateOf<Reducer> state, int team) {
  for (int step = team / 2; step > 0; step /= 2) {
    StateOf<Reducer> other;
    JAXOPS_UNROLL
    for (int w = 0; w < Reducer::kWidth; ++w) {
      other[w] = partner(state[w], step, team);
    }
    Reducer::merge(state, other);
  }
  return state;
}

// Calls step(state, x, y, extra) on each feature, shared among `team` adjacent lanes, and gives all
// of them the merged state. A lane fetches kInFlight runs of each row at a time.
template <class Reducer, bool kExtra, int kInFlight = 1, class Step>
JAXOPS_DEVICE StateOf<Reducer> reduce_features(const Rows& rows, int team, Step step) {
  using T = typename Reducer::Scalar;
  const int stride = team * kRun;
  StateOf<Reducer> total{}, state{};
  unsigned terms = 0;
  JAXOPS_NO_UNROLL
  for (int64_t k = (thread_index() & (team - 1)) * kRun; k < rows.d; k += kInFlight * stride) {
    Raw<T> raw[kInFlight][3] = {};
    specialize(rows.plain, [&](auto plain) {
      JAXOPS_UNROLL
      for (int r = 0; r < kInFlight; ++r) {
        const int64_t first = k + r * stride;
        const int count = run_length(rows.d - first);
        raw[r][kX] = fetch<T, plain.value>(rows.x, first, count),
        raw[r][kY] = fetch<T, plain.value>(rows.y, first, count);
        if (kExtra) raw[r][kSeed] = fetch<T>(rows.extra, first, count);
      }
    });
    JAXOPS_UNROLL
    for (int r = 0; r < kInFlight; ++r) {
      const Run<T> x = decode<T>(raw[r][kX], rows.x.dtype), y = decode<T>(raw[r][kY], rows.y.dtype);
      const Run<T> extra = decode<T>(raw[r][kSeed], rows.extra.dtype);
      const int count = run_length(rows.d - k - r * stride);
      JAXOPS_UNROLL
      for (int e = 0; e < kRun; ++e) {
        if (e < count) step(state, x[e], y[e], extra[e]);
      }
    }
    if ((terms += kInFlight * kRun) % kPlainTerms == 0) Reducer::absorb(total, state);
  }
  Reducer::absorb(total, state);
  return merge_lanes<Reducer>(total, team);
}

// Lanes per recomputed pair. Eight read a whole cache line of float32 at a time.
inline constexpr int kRepairTeam = 8;

// The bit for one of a thread's 8 x 8 pairs.
JAXOPS_DEVICE uint64_t mark(int r, int c) { return uint64_t{1} << (8 * r + c); }

// Calls put(pair, recompute(rows, team)) for each of this thread's marked pairs, which start at
// `first`, and whose rows and runs of columns are `spacing` apart. The whole warp must call it.
// A value is put by the thread that marked it, and so after anything that it stored before.
template <class Recompute, class Put>
JAXOPS_COLD void repair(const Pairs& pairs, int64_t batch, Pair first, Pair spacing, uint64_t marks,
                        Recompute recompute, Put put) {
  const int lane = lane_index(), member = lane % kRepairTeam;
  const Pairs::Offsets at = pairs.batches.locate(batch);
  while (true) {
    Pair pair{};
    for (; marks; marks &= marks - 1) {
      const int bit = lowest_bit(marks);
      pair = {first.i + bit / 8 * spacing.i, first.j + bit / 4 % 2 * spacing.j + bit % 4};
      if (pairs.has(pair)) break;
    }
    const uint32_t waiting = ballot(marks != 0);
    if (!waiting) return;
    const uint32_t in_team = waiting >> (lane - member) & ((1 << kRepairTeam) - 1);
    if (!in_team) continue;
    const int owner = lowest_bit(in_team);
    pair = {shuffle(pair.i, owner, kRepairTeam), shuffle(pair.j, owner, kRepairTeam)};
    const auto value = recompute(pairs.rows(at, pair, 0, pairs.d), kRepairTeam);
    if (member == owner) {
      put(pair, value);
      marks &= marks - 1;
    }
  }
}

}  // namespace jaxops::cuda
