// Reductions over one side that never store the matrix: neighbours and kernel sums.
//
// A task owns a group of one side's rows and keeps them in the lanes, packed once. The other side's
// rows stream past in chunks, whose distances stay in cache. So every running result is a vector
// with a lane per own row, and none needs a step across lanes.
#pragma once

#include <vector>

#include "cpu/pairs/distances.h"

namespace jaxops::cpu {

template <class T>
struct Stream {
  // A task's share: some own rows of one batch, against some of the chunks.
  struct Share {
    Batch batch;
    int64_t batch_index, part, first;
    int count, width;  // Own rows, and those rounded up to whole vectors.
    int64_t begin, end;
  };
  // Some other rows, in one of the batches that the result sums over.
  struct Chunk {
    Batch batch;
    int64_t first;
    int count;
    bool fresh;  // Whether the batch differs from that of the chunk before.
  };

  // Longer chunks spread the cost of compensating sums, but leave the first-level cache. Rows
  // beyond kDepth are packed again for every chunk, so they take the longest that there may be.
  static constexpr int kChunkRows = 96;
  // A narrow group's chunk stays in that cache. With kWideFrom features, a wider one pays.
  static constexpr int kNarrowGroup = 256 / sizeof(T), kWideFrom = 32;

  PairwiseProblem problem;
  typename Distances<T>::Constants constants;
  int64_t own, other;
  Partition batches;
  int chunk_rows, group_rows;
  int64_t groups, chunks, parts;

  // A part has at least `least_part` other rows, and a group at most `most_group` own rows.
  Stream(const PairwiseProblem& problem, bool owns_x, int64_t least_part,
         int64_t most_group = kBlockColumns<T>)
      : problem(problem),
        constants(problem),
        own(owns_x ? problem.n : problem.m),
        other(owns_x ? problem.m : problem.n),
        batches(partition(problem.batches, kResult)),
        chunk_rows(problem.d > kDepth ? kBlockRows : kChunkRows) {
    const int64_t kept = volume(batches.kept);
    const int64_t widest =
        std::min<int64_t>(most_group, problem.d < kWideFrom ? kNarrowGroup : kBlockColumns<T>);
    const int64_t panels =
        std::max<int64_t>(std::min(kept * own / (kEnoughTasks / 2), widest) / kPanelWidth<T>, 1);
    group_rows = std::min(panels * kPanelWidth<T>, std::max<int64_t>(most_group, 1));
    groups = ceil_div(own, group_rows);
    chunks = volume(batches.summed) * ceil_div(other, chunk_rows);
    parts = std::clamp<int64_t>(volume(batches.summed) * other / least_part, 1,
                                ceil_div(kEnoughTasks / 4, kept * groups));
  }

  // The first stage of a job, whose tasks take `cost` instructions per pair beyond the distance.
  template <class Run>
  Stage stage(double cost, Run run) const {
    const double pairs = double(volume(problem.batches)) * round_up(own, kLanes<T>) * other;
    const int64_t tasks = volume(batches.kept) * groups * parts;
    return {tasks, pairs * (problem.d * constants.cost + cost) / kLanes<T> + 2000.0 * tasks, run};
  }

  Share share(int64_t task) const {
    const int64_t part = task % parts, first = task / parts % groups * group_rows;
    const int count = std::min<int64_t>(group_rows, own - first);
    return {Batch{&problem}.moved(batches.kept, task / parts / groups),
            task / parts / groups,
            part,
            first,
            count,
            int(round_up(count, kLanes<T>)),
            chunks * part / parts,
            chunks * (part + 1) / parts};
  }

  // Calls visit(chunk, distances) for each chunk. Other row j has its distances from j * width on,
  // and the lanes beyond the own rows hold zeros.
  template <class Visit>
  void run(const Share& share, bool owns_x, Visit visit) const {
    Sweeper<Distances<T>> sweeper(constants);
    Aligned<T> distances(std::min<int64_t>(chunk_rows, other) * share.width);
    const int64_t per_batch = ceil_div(other, chunk_rows);
    Chunk chunk{};
    for (int64_t c = share.begin; c < share.end; ++c) {
      chunk.fresh = c == share.begin || c % per_batch == 0;
      if (chunk.fresh) chunk.batch = share.batch.moved(batches.summed, c / per_batch);
      chunk.first = c % per_batch * chunk_rows;
      chunk.count = std::min<int64_t>(chunk_rows, other - chunk.first);
      const Matrix x = chunk.batch.x(), y = chunk.batch.y();
      sweeper.compute({(owns_x ? y : x).from(chunk.first),
                       (owns_x ? x : y).from(share.first),
                       {{distances.data(), kDTypeOf<T>}, share.width},
                       chunk.batch[kWeights],
                       problem.d,
                       chunk.count,
                       share.count},
                      !chunk.fresh);
      visit(chunk, distances.data());
    }
  }
};

}  // namespace jaxops::cpu
