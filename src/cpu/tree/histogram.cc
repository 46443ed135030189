// Histograms of pairs, which a tree finds, or else measuring them all.
#include <map>

#include "cpu/tree/bins.h"
#include "cpu/tree/dense.h"

namespace jaxops::cpu {
namespace {

void put(const HistogramProblem& problem, const Batch& batch, int64_t at, Total sum) {
  visit_compute_type(problem.result.first.dtype, [&]<class R>(R) {
    const R rounded = sum.total;
    static_cast<R*>(batch[problem.result].first.data)[at] = rounded;
    static_cast<R*>(batch[problem.rests].first.data)[at] =
        is_finite(rounded) ? (sum.total - rounded) + sum.rest : 0;
  });
}

// A part is a run of the groups' tasks, of one batch, with sums of its own.
template <class T, class Groups>
class Histogram {
  // Parts are fewer than tasks if their sums would be more than these, but some must remain.
  static constexpr int64_t kMostSums = 1 << 20, kLeastParts = 16;

 public:
  Histogram(const HistogramProblem& problem, Groups groups)
      : problem_(problem),
        groups_(std::move(groups)),
        tasks_(groups_.tasks() / volume(problem.batches)),
        parts_(std::min(
            tasks_, std::max(kMostSums / (volume(problem.batches) * problem.bins), kLeastParts))),
        rows_(volume(problem.batches) * parts_) {
    const Axes kept = partition(problem.batches, problem.limits.slot).kept;
    for (int64_t set = 0; set < volume(kept); ++set) {
      const T* limits = Batch{}.moved(kept, set).start<T>(problem.limits);
      bins_.emplace_back(std::vector<T>(limits, limits + problem.bins + 1));
    }
  }

  static Job plan(const HistogramProblem& problem, Groups groups) {
    const auto self = std::make_shared<Histogram>(problem, std::move(groups));
    const double size = problem.result_size;
    Job job = self->groups_.stages();
    job.push_back({1, size, [=](int64_t) { self->clear(); }});
    if (problem.n == 0) return job;
    job.push_back({std::ssize(self->rows_), 30 * self->groups_.vectors_of_pairs(),
                   [=](int64_t part) { self->search(part); }});
    job.push_back({volume(problem.batches), 4 * size, [=](int64_t batch) { self->merge(batch); }});
    return job;
  }

 private:
  // By segment, the sums of all slots.
  using Rows = std::map<int32_t, std::vector<Total>>;

  void clear() const {
    for (const Operand& result : {problem_.result, problem_.rests})
      std::memset(result.first.data, 0, problem_.result_size * size_of(result.first.dtype));
  }

  void search(int64_t part) {
    const auto visit = [&]<class Group>(Group& group) {
      const int32_t segment = group.part.segment;
      if (segment < 0 || segment >= problem_.segments) return;
      const Bins<T>& bins = bins_[group.batch.offsets[problem_.limits.slot] / (problem_.bins + 1)];
      const bool onto_queries = problem_.tally == Tally::kOntoQueries;
      Total of_lanes[kLanes<T>];
      Total* const sums =
          onto_queries ? of_lanes
                       : rows_[part].try_emplace(segment, problem_.bins + 2).first->second.data();
      Binner<T, Group>(problem_, group, bins, sums).run();
      for (int lane = 0; onto_queries && lane < group.count; ++lane)
        put(problem_, group.batch, group.queries[lane], sums[lane]);
    };
    for (int64_t task = part * tasks_ / parts_; task < (part + 1) * tasks_ / parts_; ++task)
      groups_.for_task(task, visit);
  }

  void merge(int64_t batch) {
    Rows& all = rows_[batch * parts_];
    for (Rows& rows : std::span(&all + 1, parts_ - 1)) {
      all.merge(rows);  // That leaves the segments which both have.
      for (const auto& [segment, sums] : rows) {
        Total* const totals = all[segment].data();
        for (size_t slot = 0; slot < sums.size(); ++slot) totals[slot].merge(sums[slot]);
      }
    }
    const Batch own = Batch{}.moved(problem_.batches, batch);
    for (const auto& [segment, sums] : all) {
      for (int64_t b = 0; b < problem_.bins; ++b)
        put(problem_, own, segment * problem_.bins + b, sums[b + 1]);
    }
  }

  const HistogramProblem problem_;
  const Groups groups_;
  const int64_t tasks_, parts_;  // Of each batch.
  std::vector<Bins<T>> bins_;
  std::vector<Rows> rows_;  // Of each part.
};

}  // namespace

Job plan(const HistogramProblem& problem) {
  return visit_compute_type(problem.compute, [&]<class T>(T) {
    if (problem.y)
      return Histogram<T, DenseGroups<T>>::plan(problem,
                                                {problem, problem.space, problem.mirrored});
    return Histogram<T, Groups<T>>::plan(problem, {problem, problem.space, Norm::kEuclidean});
  });
}

}  // namespace jaxops::cpu
