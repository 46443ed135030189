// The nearest neighbours, by way of a tree.
#include "cpu/memory.h"
#include "cpu/tree/results.h"

namespace jaxops::cpu {
namespace {

// One group's search.
template <class T>
class Searcher {
  using Entry = Candidate<T>;
  using Keys = typename Group<T>::Keys;

 public:
  Searcher(const SearchProblem& problem, Group<T>& group)
      : problem_(problem),
        group_(group),
        results_(problem, group.batch, group.images, group.part.box) {
    for (int lane = 0; lane < kLanes<T>; ++lane)
      own_[lane] = results_.excluded(group.queries[lane]);
  }

  void nearest() {
    const bool labels = problem_.point_wraps || problem_.k > Smallest<T>::kLongestList;
    Smallest<T> best(kLanes<T>, problem_.k, labels ? INT64_MAX : problem_.m);
    const auto offer = [&](const Hits<T>& hits) {
      if (hits.code != group_.images.centre()) best.keep_distinct();
      for (int h = 0; h < hits.count; ++h) {
        const uint32_t lanes = hits.lanes[h] & bits_of(own_ != hits.indices[h]);
        best.offer(0, keys(hits, h, lanes), labels ? hits.label(h) : hits.indices[h]);
      }
    };
    if (!takes_lowest_indices(best, labels, offer)) {
      group_.lower_bar(Keys{} + Entry::kMissing, Keys{});
      group_.find_nearest(problem_.k, [&](const Hits<T>& hits) {
        offer(hits);
        group_.lower_bar(best.bar(0).keys, best.bar(0).indices);
      });
    }
    for (int lane = 0; lane < group_.count; ++lane) {
      results_.put_neighbours(group_.queries[lane], best, lane, labels);
      results_.put_count(group_.queries[lane], problem_.k);
    }
  }

 private:
  JAXOPS_INLINE Keys keys(const Hits<T>& hits, int h, uint32_t lanes) const {
    const Keys all = Entry::template keys_of<Keys>(group_.distances(hits, h));
    return mask_of<T>(lanes) ? all : Entry::kMissing;
  }

  // Stray queries' distances tie, so their neighbours are most often the first points. A bar at a
  // low index finds those far sooner than one that has to fall there. Failing that, `best` is
  // empty.
  bool takes_lowest_indices(Smallest<T>& best, bool labels, const auto& offer) {
    const std::optional<Keys> least = group_.keys_of_strays();
    for (int64_t last = problem_.k; least && last < problem_.m / 16 && last < 32 * problem_.k;
         last *= 3) {
      group_.lower_bar(*least, Keys{} + typename Entry::Key(last));
      group_.find_nearest(problem_.k, offer);
      bool are_found = true;
      for (int lane = 0; lane < group_.count; ++lane) {
        best.for_each(lane, [&](int64_t, Entry entry) {
          are_found &= entry.key == (*least)[lane] && entry.index >> (labels ? 32 : 0) <= last;
        });
      }
      if (are_found) return true;
      best.clear(kLanes<T>);
    }
    return false;
  }

  const SearchProblem& problem_;
  Group<T>& group_;
  const SearchResults results_;
  Keys own_;
};

template <class T>
Job find_nearest(const SearchProblem& given, std::shared_ptr<const Groups<T>> groups) {
  const auto search = [problem = std::make_shared<const SearchProblem>(given)](Group<T>& group) {
    Searcher<T>(*problem, group).nearest();
  };
  return {{groups->tasks(), 30 * groups->vectors_of_pairs(),
           [=](int64_t task) { groups->for_task(task, search); }}};
}

}  // namespace

Job plan(const SearchProblem& problem) {
  const int64_t slots = problem.result_size * (problem.search == Search::kPairs ? 1 : problem.k);
  if (problem.distances) request_huge_pages(problem.distances.first, slots);
  request_huge_pages(problem.indices.first, slots);
  if (problem.point_wraps) request_huge_pages(problem.shifts.first, slots * problem.d);

  return visit_compute_type(problem.compute, [&]<class T>(T) {
    const auto groups = std::make_shared<const Groups<T>>(problem, problem.space, problem.norm);
    Job job = groups->stages();
    const auto search = problem.search == Search::kNearest ? find_nearest<T> : list_near_pairs<T>;
    for (Stage& stage : search(problem, groups)) job.push_back(std::move(stage));
    return job;
  });
}

}  // namespace jaxops::cpu
