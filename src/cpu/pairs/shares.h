// How a reduction over one side is cut into tasks.
//
// A task owns a group of one side's rows and keeps them in the lanes. The other side's rows pass by
// in chunks, whose values stay in cache. So every running result is a vector with a lane per own
// row, and none needs a step across lanes.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/pairs/block.h"
#include "cpu/pairs/segments.h"
#include "cpu/plan.h"

namespace jaxops::cpu {

// A task's share: some own rows of one batch, against a run of the chunks.
struct Share {
  Batch batch;
  int64_t first;
  int count, width;  // Own rows, and those rounded up to whole vectors.
  int64_t row;       // The first one's number among those of all batches, and so in the result.
  Rows others;       // Those that they meet, from the first of which chunks are counted.
  int64_t begin, end;
  int64_t task = 0;
};

// Some other rows against some of a share's lanes, in one of the batches that the result sums over.
struct Chunk {
  Batch batch;
  int64_t first;
  int count;
  int lane, width;
  bool again;  // Whether the chunk before had the same batch and lanes.

  int64_t index(int j) const { return first + j; }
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
  int64_t groups, parts;
  int64_t usual_own, usual_other;  // The rows of the segment that an average pair is in.

  // A part has at least `least_part` other rows, and a group from `least_group` to `most_group` own
  // rows. With `widens`, groups grow beyond a block's columns where the other side is tiny.
  template <class T>
  static Shares of(const PairProblem& problem, bool owns_x, int64_t least_part,
                   int64_t most_group = kBlockColumns<T>, bool widens = false,
                   int64_t least_group = 1) {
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
        std::max(std::min(kept * s.own / (kEnoughTasks / 2), widest) / kPanelWidth<T>,
                 ceil_div(least_group, kPanelWidth<T>));
    s.group_rows = std::min(panels * kPanelWidth<T>, std::max<int64_t>(most_group, 1));
    s.groups = kept * ceil_div(s.own, s.group_rows), s.usual_own = s.own, s.usual_other = s.other;
    s.vectors_ = double(kept) * ceil_div(s.own, s.lanes) * s.other;
    if (problem.spans) s.list_groups(problem, owns_x);
    s.parts = std::clamp<int64_t>(summed * s.usual_other / least_part, 1,
                                  ceil_div(kEnoughTasks / 4, s.groups));
    return s;
  }

  int64_t tasks() const { return groups * parts; }
  int most_chunk_rows() const { return std::min<int64_t>(chunk_rows, other); }
  double vectors_of_pairs() const { return vectors_ * volume(batches.summed); }

  Share operator[](int64_t task) const {
    const auto [batch, rows, others] = group(task / parts);
    const int64_t part = task % parts;
    const int64_t chunks = volume(batches.summed) * ceil_div(others.size(), chunk_rows);
    return {Batch{}.moved(batches.kept, batch),
            rows.begin,
            int(rows.size()),
            int(round_up(rows.size(), lanes)),
            batch * own + rows.begin,
            others,
            chunks * part / parts,
            chunks * (part + 1) / parts,
            task};
  }

 private:
  struct Group {
    int64_t batch;
    Rows rows, others;
  };

  Group group(int64_t number) const {
    if (listed_) return (*listed_)[number];
    const int64_t per_batch = ceil_div(own, group_rows), first = number % per_batch * group_rows;
    return {number / per_batch, {first, std::min(first + group_rows, own)}, {0, other}};
  }

  // No group has rows of two segments.
  void list_groups(const PairProblem& problem, bool owns_x) {
    listed_ = std::make_shared<std::vector<Group>>(), vectors_ = 0;
    double pairs = 0, own_sizes = 0, other_sizes = 0;
    for (int64_t batch = 0; batch < volume(batches.kept); ++batch) {
      for (const auto [rows, others] :
           segments_of(problem, Batch{}.moved(batches.kept, batch), owns_x)) {
        for (int64_t first = rows.begin; first < rows.end; first += group_rows)
          listed_->push_back({batch, {first, std::min(first + group_rows, rows.end)}, others});
        const double count = double(rows.size()) * others.size();
        pairs += count, own_sizes += count * rows.size(), other_sizes += count * others.size();
        vectors_ += double(ceil_div(rows.size(), lanes)) * others.size();
      }
    }
    groups = listed_->size();
    usual_own = pairs ? std::round(own_sizes / pairs) : 1;
    usual_other = pairs ? std::round(other_sizes / pairs) : 1;
  }

  std::shared_ptr<std::vector<Group>> listed_;  // If there are spans.
  double vectors_;                              // Of pairs, in the batches that are kept.
};

}  // namespace jaxops::cpu
