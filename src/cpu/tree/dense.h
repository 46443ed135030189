// What group.h has, for rows with too many dimensions for a tree. Both sides are sorted by segment,
// and a group measures all the points of its own. So a place is an index.
#pragma once

#include <numeric>

#include "cpu/pairs/formulas/distances.h"
#include "cpu/plan.h"
#include "cpu/tree/group.h"

namespace jaxops::cpu {

template <class T>
struct DenseGroup {
  static constexpr bool kHasStates = false;  // Hits have distances in their place.

  void find_around(auto take) const {
    Hits<T> hits;
    std::ranges::fill(hits.states, quiet_nan<Vec<T>>());
    hits.code = images.centre();
    const int begin = meets_once ? std::max(part.regular.begin, first) : part.regular.begin;
    for (int top = begin; top < part.regular.end; top += hits.count) {
      hits.count = std::min(hits.kMost, part.regular.end - top);
      const Matrix result{{hits.states, kDTypeOf<T>}, kLanes<T>};
      filler.compute({batch[problem.y].from(top),
                      batch[space.queries].from(first),
                      result,
                      {},
                      problem.d,
                      hits.count,
                      count},
                     top > begin);
      std::iota(hits.places, hits.places + hits.count, top);
      take(hits);
    }
  }
  static int index(int place) { return place; }

  const PairProblem& problem;
  const Space& space;
  Filler<Distances<T>>& filler;
  const Batch batch;
  const Images images{0, [](int) { return 0; }};
  TreePart part{};
  int first = 0, count = 0;
  int queries[kLanes<T>] = {};
  bool meets_once = false;
};

// The points are the problem's y. Of the space, it takes the queries and the segments.
template <class T>
class DenseGroups {
 public:
  // Distances have the bits of cdist's, for which the points are the first side if it is mirrored.
  DenseGroups(const PairProblem& problem, const Space& space, bool mirrored)
      : problem_(problem),
        space_(space),
        constants_(problem.metric),
        rows_(round_up(volume(problem.batches) * problem.n / (8 * kEnoughTasks) + 1, kLanes<T>)) {
    constants_.suit(std::min<int64_t>(mirrored ? problem.m : problem.n, kBlockRows),
                    mirrored ? problem.n : problem.m, problem.d);
  }

  Job stages() const { return {}; }
  int64_t tasks() const { return volume(problem_.batches) * ceil_div(problem_.n, rows_); }
  double vectors_of_pairs() const {
    return double(volume(problem_.batches)) * ceil_div(problem_.n, kLanes<T>) * problem_.m;
  }

  void for_task(int64_t task, auto visit) const {
    const int64_t per_batch = ceil_div(problem_.n, rows_), top = task % per_batch * rows_;
    const int end = std::min(top + rows_, problem_.n);
    Filler<Distances<T>> filler(constants_);
    DenseGroup<T> group{problem_, space_, filler,
                        Batch{}.moved(problem_.batches, task / per_batch)};
    const auto of_queries = group.batch[space_.query_segments].template as<int32_t>();
    const auto of_points = group.batch[space_.point_segments].template as<int32_t>();
    for (group.first = top; group.first < end; group.first += group.count) {
      const int32_t segment = group.part.segment = *of_queries[group.first];
      const int most = std::min(kLanes<T>, end - group.first);
      for (group.count = 1;
           group.count < most && *of_queries[group.first + group.count] == segment;)
        ++group.count;
      for (int lane = 0; lane < kLanes<T>; ++lane)
        group.queries[lane] = group.first + std::min(lane, group.count - 1);
      group.part.regular = {
          int(bisect(0, problem_.m, [&](int64_t j) { return *of_points[j] < segment; })),
          int(bisect(0, problem_.m, [&](int64_t j) { return *of_points[j] <= segment; }))};
      visit(group);
    }
  }

 private:
  const PairProblem problem_;
  const Space space_;
  typename Distances<T>::Constants constants_;
  const int64_t rows_;  // Of a task.
};

}  // namespace jaxops::cpu
