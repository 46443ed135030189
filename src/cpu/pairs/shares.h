// How a reduction over one side is cut into tasks.
//
// A task owns a group of one side's rows and keeps them in the lanes. The other side's rows pass by
// in chunks, whose values stay in cache. So every running result is a vector with a lane per own
// row, and none needs a step across lanes.
#pragma once

#include <algorithm>

#include "cpu/pairs/block.h"
#include "cpu/plan.h"

namespace jaxops::cpu {

// A task's share: some own rows of one batch, against a run of the chunks.
struct Share {
  Batch batch;
  int64_t first;
  int count, width;  // Own rows, and those rounded up to whole vectors.
  int64_t row;       // The first one's number among those of all batches, and so in the result.
  int64_t begin, end;
  int64_t task = 0;
};

// Some other rows against some of a share's lanes, in one of the batches that the result sums over.
struct Chunk {
  Batch batch;
  int64_t first;
  int count;
  int lane, width;
  bool again;                     // Whether the chunk before had the same batch and lanes.
  const int64_t* rows = nullptr;  // Their indices, unless they are those from `first` on.

  int64_t index(int j) const { return rows ? rows[j] : first + j; }
};

struct Shares {
  // Longer chunks spread the cost of compensating sums, but leave the first-level cache. Rows
  // beyond kDepth are packed again for every chunk, so they take the longest that there may be.
  static constexpr int kChunkRows = 96;
  // A narrow group's chunk stays in that cache. With kWideFrom features, a wider one pays.
  static constexpr int kNarrowBytes = 256, kWideFrom = 32;

  int64_t own, other;
  Partition batches;
  int lanes, chunk_rows, group_rows;
  int64_t groups, chunks, parts;

  // A part has at least `least_part` other rows, and a group at most `most_group` own rows. With
  // `widens`, groups grow beyond a block's columns where the other side is tiny.
  template <class T>
  static Shares of(const PairProblem& problem, bool owns_x, int64_t least_part,
                   int64_t most_group = kBlockColumns<T>, bool widens = false) {
    Shares s;
    s.own = owns_x ? problem.n : problem.m, s.other = owns_x ? problem.m : problem.n;
    s.batches = partition(problem.batches, problem.result.slot);
    s.lanes = kLanes<T>, s.chunk_rows = problem.d > kDepth ? kBlockRows : kChunkRows;
    const int64_t kept = volume(s.batches.kept), summed = volume(s.batches.summed);
    const int64_t narrow = kNarrowBytes / sizeof(T) *
                           (widens ? std::clamp<int64_t>(kChunkRows / (s.other + 1), 1, 16) : 1);
    const int64_t widest =
        std::min<int64_t>(most_group, problem.d < kWideFrom ? narrow : kBlockColumns<T>);
    const int64_t panels =
        std::max<int64_t>(std::min(kept * s.own / (kEnoughTasks / 2), widest) / kPanelWidth<T>, 1);
    s.group_rows = std::min(panels * kPanelWidth<T>, std::max<int64_t>(most_group, 1));
    s.groups = kept * ceil_div(s.own, s.group_rows);
    s.chunks = summed * ceil_div(s.other, s.chunk_rows);
    s.parts =
        std::clamp<int64_t>(summed * s.other / least_part, 1, ceil_div(kEnoughTasks / 4, s.groups));
    return s;
  }

  int64_t tasks() const { return groups * parts; }
  int most_chunk_rows() const { return std::min<int64_t>(chunk_rows, other); }
  double vectors_of_pairs() const {
    return double(volume(batches.kept)) * volume(batches.summed) * ceil_div(own, lanes) * other;
  }

  Share operator[](int64_t task) const {
    const int64_t part = task % parts, per_batch = ceil_div(own, group_rows);
    const int64_t batch = task / parts / per_batch, first = task / parts % per_batch * group_rows;
    const int count = std::min<int64_t>(group_rows, own - first);
    return {Batch{}.moved(batches.kept, batch),
            first,
            count,
            int(round_up(count, lanes)),
            batch * own + first,
            chunks * part / parts,
            chunks * (part + 1) / parts,
            task};
  }
};

}  // namespace jaxops::cpu
