// Neighbours by way of a tree: the nearest, those within a radius, and those as one list of pairs.
#include <algorithm>

#include "cpu/memory.h"
#include "cpu/pairs/reducers/smallest.h"
#include "cpu/rows/quicksort.h"
#include "cpu/tree/group.h"

namespace jaxops::cpu {
namespace {

void pad_pairs(const SearchProblem& problem, const Batch& batch) {
  const int64_t first = std::clamp<int64_t>(batch[problem.offsets].index(problem.n), 0, problem.k);
  for (const Operand& ends : {problem.sources, problem.indices}) {
    for (int64_t i = first; i < problem.k; ++i) put_index(batch[ends].first, i, problem.m);
  }
  const Matrix shifts = batch[problem.shifts];
  std::fill_n(static_cast<int32_t*>(shifts.row(first).data), (problem.k - first) * shifts.stride,
              0);
}

// One group's search.
template <class T>
class Searcher {
  using Entry = Candidate<T>;
  using Keys = typename Group<T>::Keys;

 public:
  Searcher(const SearchProblem& problem, Group<T>& group)
      : problem_(problem),
        group_(group),
        periodic_(problem.point_wraps),
        query_wraps_(group.batch.template start<uint32_t>(problem.query_wraps)),
        point_wraps_(group.batch.template start<uint32_t>(problem.point_wraps)),
        indices_(group.batch[problem.indices].first),
        shifts_(static_cast<int32_t*>(group.batch[problem.shifts].first.data)) {
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const int64_t own = group.batch[problem.excluded].index(group.queries[lane]);
      own_[lane] = own < 0 || own >= problem.m ? -1 : own;
    }
  }

  void nearest() {
    const bool labels = periodic_ || problem_.k > Smallest<T>::kLongestList;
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
    store(best, labels);
    for (int lane = 0; lane < group_.count; ++lane) put_count(lane, problem_.k);
  }

  void within() {
    std::optional<Smallest<T>> best;
    if (problem_.k) best.emplace(kLanes<T>, problem_.k, INT64_MAX);
    if (problem_.k) group_.numbers.sort();
    int64_t counts[kLanes<T>] = {};
    group_.find_within([&](const Hits<T>& hits) {
      const int image = group_.numbers.of(hits.code);
      Keys found{};
      for (int h = 0; h < hits.count; ++h) {
        const uint32_t lanes = allowed(hits, h, image);
        found -= mask_of<T>(lanes);
        if (best) best->offer(0, keys(hits, h, lanes), hits.label(h, image));
      }
      for (int lane = 0; lane < kLanes<T>; ++lane) counts[lane] += found[lane];
    });
    if (best) store(*best, true);
    for (int lane = 0; lane < group_.count; ++lane) put_count(lane, counts[lane]);
  }

  void pairs() {
    thread_local std::vector<int64_t> labels[kLanes<T>], sorted;
    int64_t offsets[kLanes<T>], sizes[kLanes<T>] = {};
    uint32_t wanted = 0;
    for (int lane = 0; lane < group_.count; ++lane) {
      offsets[lane] = group_.batch[problem_.offsets].index(group_.queries[lane]);
      wanted |= (offsets[lane] >= 0 && offsets[lane] < problem_.k) << lane;
    }
    // Only so many are stored, and a list that has grown to twice that is cut back.
    const auto settle = [&](int lane) {
      const int64_t kept = std::min(sizes[lane], problem_.k - offsets[lane]);
      sorted.resize(std::max<size_t>(sorted.size(), sizes[lane]));
      if (kept) quicksort(labels[lane].data(), sorted.data(), sizes[lane], kept);
      sizes[lane] = kept;
    };
    group_.numbers.sort();
    const auto take = [&](const Hits<T>& hits) {
      const int image = group_.numbers.of(hits.code);
      int64_t* ends[kLanes<T>];
      for (int lane = 0; lane < group_.count; ++lane) {
        if (sizes[lane] && sizes[lane] / 2 > problem_.k - offsets[lane])
          settle(lane), std::copy_n(sorted.data(), sizes[lane], labels[lane].data());
        labels[lane].resize(std::max<size_t>(labels[lane].size(), sizes[lane] + hits.count));
        ends[lane] = labels[lane].data() + sizes[lane];
      }
      for (int h = 0; h < hits.count; ++h) {
        for (uint32_t lanes = allowed(hits, h, image); lanes; lanes &= lanes - 1)
          *ends[std::countr_zero(lanes)]++ = hits.label(h, image);
      }
      for (int lane = 0; lane < group_.count; ++lane)
        sizes[lane] = ends[lane] - labels[lane].data();
    };
    if (wanted) group_.find_within(take, wanted);
    for (; wanted; wanted &= wanted - 1) {
      const int lane = std::countr_zero(wanted);
      settle(lane);
      const Buffer sources = group_.batch[problem_.sources].first;
      const int64_t first = offsets[lane], size = sizes[lane], *found = sorted.data();
      for (int64_t s = 0; s < size; ++s) put_index(sources, first + s, group_.queries[lane]);
      for (int64_t s = 0; s < size; ++s) put_label(lane, first + s, found[s]);
    }
    for (auto& list : labels) release_if_long(list);
    release_if_long(sorted);
  }

 private:
  // A thread keeps short lists for its next task.
  static void release_if_long(std::vector<int64_t>& list) {
    constexpr size_t kLongest = 4096;
    if (list.size() > kLongest) list = std::vector<int64_t>();
  }

  JAXOPS_INLINE Keys keys(const Hits<T>& hits, int h, uint32_t lanes) const {
    const Keys all = Entry::template keys_of<Keys>(group_.distances(hits, h));
    return mask_of<T>(lanes) ? all : Entry::kMissing;
  }

  // In all, for a lane's query.
  JAXOPS_INLINE int shift(int lane, int64_t label, int c) const {
    const int image = uint32_t(label), d = problem_.d;
    return group_.numbers.shift(image, c) + query_wraps_[int64_t{group_.queries[lane]} * d + c] -
           point_wraps_[(label >> 32) * d + c];
  }

  JAXOPS_INLINE uint32_t allowed(const Hits<T>& hits, int h, int image) const {
    uint32_t lanes = hits.lanes[h] & (problem_.half ? bits_of(own_ <= hits.indices[h]) : ~0u);
    for_each_lane(own_ == hits.indices[h], [&](int lane) {
      int first = 0;
      for (int c = 0; periodic_ && c < problem_.d && !first; ++c)
        first = shift(lane, hits.label(h, image), c);
      if (first == 0 || (problem_.half && first < 0)) lanes &= ~(1u << lane);
    });
    return lanes;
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

  void put_count(int lane, int64_t count) const {
    put_index(group_.batch[problem_.counts].first, group_.queries[lane], count);
  }
  // A negative label is that of a missing neighbour.
  JAXOPS_INLINE void put_label(int lane, int64_t at, int64_t label) const {
    put_index(indices_, at, label < 0 ? problem_.m : label >> 32);
    for (int c = 0, d = periodic_ ? problem_.d : 0; c < d; ++c)
      shifts_[at * d + c] = label < 0 ? 0 : shift(lane, label, c);
  }

  void store(Smallest<T>& best, bool labels) const {
    T* distances = static_cast<T*>(group_.batch[problem_.distances].first.data);
    for (int lane = 0; lane < group_.count; ++lane) {
      const int64_t first = group_.queries[lane] * problem_.k;
      best.for_each(lane, [&](int64_t s, Entry entry) {
        distances[first + s] = entry.stored_value();
        put_label(lane, first + s, entry.is_missing() ? -1 : entry.index << (labels ? 0 : 32));
      });
    }
  }

  const SearchProblem& problem_;
  Group<T>& group_;
  const bool periodic_;
  const uint32_t *const query_wraps_, *const point_wraps_;  // So that sums may wrap around.
  const Buffer indices_;
  int32_t* const shifts_;
  Keys own_;
};

}  // namespace

Job plan(const SearchProblem& given) {
  const auto problem = std::make_shared<const SearchProblem>(given);
  const int64_t slots = given.result_size * (given.search == Search::kPairs ? 1 : given.k);
  if (given.distances) request_huge_pages(given.distances.first, slots);
  request_huge_pages(given.indices.first, slots);
  if (given.point_wraps) request_huge_pages(given.shifts.first, slots * given.d);

  Job job;
  if (given.n > 0) {
    visit_compute_type(given.compute, [&]<class T>(T) {
      const auto groups = std::make_shared<const Groups<T>>(given, given.space, given.norm);
      job = groups->stages();
      const auto search = [problem](Group<T>& group) {
        Searcher<T> searcher(*problem, group);
        if (problem->search == Search::kNearest) return searcher.nearest();
        problem->search == Search::kWithin ? searcher.within() : searcher.pairs();
      };
      job.push_back({groups->tasks(), 30 * groups->vectors_of_pairs(),
                     [=](int64_t task) { groups->for_task(task, search); }});
    });
  }
  if (given.search != Search::kPairs) return job;
  request_huge_pages(given.sources.first, slots);
  job.push_back({volume(given.batches), double(slots), [problem](int64_t batch) {
                   pad_pairs(*problem, Batch{}.moved(problem->batches, batch));
                 }});
  return job;
}

}  // namespace jaxops::cpu
