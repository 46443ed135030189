// What every pairwise kernel shares: its arrays, its tiles, and one pair reduced by a few lanes.
#pragma once

#include "cuda/pairwise.h"
#include "cuda/teams.h"
#include "cuda/walk.h"
#include "ops/metric_list.h"

namespace jaxops::cuda {

using Role = PairwiseProblem::Role;
inline constexpr Role kX = Role::kX, kY = Role::kY, kSeed = Role::kSeed,
                      kResidual = Role::kResidual, kResult = Role::kResult;

// Terms that are summed plainly before they join a compensated total. At most this many half
// roundings accumulate, and fewer cost more compensation.
inline constexpr int kPlainTerms = 128;

struct Pair {
  int64_t i, j;
};

// Some features of one pair's rows, and the tangent and the distance if a derivative needs them.
struct Rows {
  Buffer x, y, seed, distance;
  int64_t d;
  bool plain;
};

struct Pairs {
  using Offsets = Walk<Role::kRoles>::Offsets;

  Buffer arrays[Role::kRoles];
  int64_t n, m, d, result_size;
  bool of_x;  // Whether a derivative is with respect to x.
  bool plain[Role::kRoles];
  Walk<Role::kRoles> batches;

  explicit Pairs(const PairwiseProblem& problem)
      : n(problem.n),
        m(problem.m),
        d(problem.d),
        result_size(problem.result_size),
        of_x(problem.kind == PairwiseProblem::kVjpX || problem.kind == PairwiseProblem::kJvpX),
        batches(sums_last(partition(problem.batches, kResult))) {
    using enum PairwiseProblem::Kind;
    const bool vjp = problem.kind == kVjpX || problem.kind == kVjpY;
    const int64_t widths[] = {d, d, vjp ? m : d, m, vjp ? d : m};
    for (int role = 0; role < Role::kRoles; ++role) {
      arrays[role] = problem.arrays[role];
      plain[role] = arrays[role].dtype == problem.compute && widths[role] % kRun == 0 &&
                    is_aligned<Run<float>>(arrays[role].data);
    }
  }

  JAXOPS_DEVICE bool plain_rows() const { return plain[kX] && plain[kY]; }
  JAXOPS_DEVICE bool plain_gradient() const {
    return plain_rows() && plain[kSeed] && plain[kResidual];
  }

  JAXOPS_DEVICE Rows rows(const Offsets& at, Pair pair, int64_t begin, int64_t end) const {
    return {arrays[kX] + (at[kX] + pair.i * d + begin),
            arrays[kY] + (at[kY] + pair.j * d + begin),
            arrays[kSeed] + (at[kSeed] + (of_x ? pair.i : pair.j) * d + begin),
            arrays[kResidual] + (at[kResidual] + pair.i * m + pair.j),
            end - begin,
            plain_rows()};
  }
  JAXOPS_DEVICE int64_t result_index(const Offsets& at, Pair pair) const {
    return at[kResult] + pair.i * m + pair.j;
  }
};

// Square tiles of every batch's pairs, numbered along the rows.
struct Tiling {
  struct Tile {
    int64_t batch;
    Pair corner;
  };

  int side;
  Divisor across, down;
  int64_t count;

  Tiling(const PairwiseProblem& problem, int side)
      : side(side),
        across(ceil_div(problem.m, side)),
        down(ceil_div(problem.n, side)),
        count(volume(problem.batches) * across.value() * down.value()) {}

  JAXOPS_DEVICE Tile operator[](int64_t index) const {
    const int64_t j = across.pop(index) * side, i = down.pop(index) * side;
    return {index, {i, j}};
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

// Calls step(state, x, y, seed) on each feature, shared among `team` adjacent lanes, and gives all
// of them the merged state. A lane fetches kInFlight runs of each row at a time.
template <class Reducer, bool kSeeded, int kInFlight = 1, class Step>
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
        if (kSeeded) raw[r][kSeed] = fetch<T>(rows.seed, first, count);
      }
    });
    JAXOPS_UNROLL
    for (int r = 0; r < kInFlight; ++r) {
      const Run<T> x = decode<T>(raw[r][kX], rows.x.dtype), y = decode<T>(raw[r][kY], rows.y.dtype);
      const Run<T> seed = decode<T>(raw[r][kSeed], rows.seed.dtype);
      const int count = run_length(rows.d - k - r * stride);
      JAXOPS_UNROLL
      for (int e = 0; e < kRun; ++e) {
        if (e < count) step(state, x[e], y[e], seed[e]);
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

// Stores recompute(rows, team) for each of this thread's marked pairs, which start at `first`, and
// whose rows and runs of columns are `spacing` apart. The whole warp must call it.
// A value is stored by the thread that marked it, and so after anything that it stored before.
template <class Recompute>
JAXOPS_COLD void repair(const Pairs& pairs, int64_t batch, Pair first, Pair spacing, uint64_t marks,
                        Recompute recompute) {
  const int lane = thread_index() % kWarp, member = lane % kRepairTeam;
  const Pairs::Offsets at = pairs.batches.locate(batch);
  while (true) {
    Pair pair{};
    for (; marks; marks &= marks - 1) {
      const int bit = lowest_bit(marks);
      pair = {first.i + bit / 8 * spacing.i, first.j + bit / 4 % 2 * spacing.j + bit % 4};
      if (pair.i < pairs.n && pair.j < pairs.m) break;
    }
    const uint32_t waiting = ballot(marks != 0);
    if (!waiting) return;
    const uint32_t in_team = waiting >> (lane - member) & ((1 << kRepairTeam) - 1);
    if (!in_team) continue;
    const int owner = lowest_bit(in_team);
    pair = {shuffle(pair.i, owner, kRepairTeam), shuffle(pair.j, owner, kRepairTeam)};
    const auto value = recompute(pairs.rows(at, pair, 0, pairs.d), kRepairTeam);
    if (member == owner) {
      write(pairs.arrays[kResult], pairs.result_index(at, pair), Run<decltype(+value)>{value}, 1);
      marks &= marks - 1;
    }
  }
}

}  // namespace jaxops::cuda
