// Connected groups, by union-find on the blocks of a search. All threads share one forest. Its
// shape depends on their timing, but which points end up in one tree does not.
#include <atomic>
#include <numeric>

#include "cpu/memory.h"
#include "cpu/near/tiles.h"

namespace jaxops::cpu {
namespace {

// Of places, so that neighbours' entries are near each other. A parent is never above its child,
// and an entry that another thread has replaced still leads to the same root.
class Forest {
 public:
  explicit Forest(int32_t* parents) : parents_(parents) {}

  JAXOPS_INLINE int parent(int place) const { return entry(place).load(kRelaxed); }

  // It halves the path on its way, which keeps any order of joins cheap.
  JAXOPS_INLINE int root(int place) const {
    for (;;) {
      const int above = parent(place), next = parent(above);
      if (next == above) return above;
      entry(place).store(next, kRelaxed), place = next;
    }
  }

  // Returns what was their root just now.
  JAXOPS_INLINE int join(int a, int b) const {
    for (;;) {
      const int first = root(a), second = root(b);
      a = min(first, second), b = max(first, second);
      if (a == b || entry(b).compare_exchange_weak(b, a, kRelaxed)) return a;
    }
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  JAXOPS_INLINE std::atomic_ref<int32_t> entry(int place) const {
    return std::atomic_ref(parents_[place]);
  }

  int32_t* const parents_;
};

template <class T>
class Components {
 public:
  explicit Components(const ComponentsProblem& problem)
      : problem_(problem),
        meeting_(problem.symmetric ? Meeting::kOnce : Meeting::kBothWays),
        groups_(problem, problem.space, Norm::kEuclidean),
        tiles_(groups_, meeting_, false),
        parents_(allocate<int32_t>(problem.result_size)),
        lowest_(allocate<int32_t>(problem.result_size)) {}

  static Job stages(std::shared_ptr<Components> self) {
    const int64_t batches = self->groups_.batch_count(), tiles = self->tiles_.size();
    const double points = self->problem_.result_size;
    const auto stage = [&](int64_t tasks, double instructions, auto step) {
      return Stage{tasks, instructions, [=](int64_t task) { (*self.*step)(task); }};
    };
    return {stage(tiles, points, &Components::separate),
            stage(tiles, 30 * self->groups_.vectors_of_pairs(), &Components::join),
            stage(batches, 10 * points, &Components::find_lowest),
            stage(tiles, 10 * points, &Components::label)};
  }

 private:
  int32_t* parents_of(int64_t batch) const { return parents_.get() + batch * problem_.m; }
  int32_t* lowest_of(int64_t batch) const { return lowest_.get() + batch * problem_.m; }

  void separate(int64_t tile) const {
    int32_t* const parents = parents_of(tiles_.batch_number(tile));
    for (const auto [begin, end] : tiles_.queries(tile))
      std::iota(parents + begin, parents + end, begin);
  }

  void join(int64_t tile) const {
    const Forest forest(parents_of(tiles_.batch_number(tile)));
    const typename NearSearch<T>::Take take = [forest](const NearBlock<T>& block) {
      block.for_each_query([&](int query, int first, int count) {
        int root = forest.root(query);
        for (const int point : std::span(block.points + first, count)) {
          if (forest.parent(point) != root) root = forest.join(root, point);
        }
      });
    };
    NearSearch<T>(groups_, tiles_.batch_number(tile))
        .for_segments(tiles_.queries(tile), [&](const NearSearch<T>& search, auto queries) {
          search.find(queries, meeting_, take);
        });
  }

  // Afterwards each parent is a root, and a root has its tree's lowest index.
  void find_lowest(int64_t batch) const {
    const NearSearch<T> search(groups_, batch);
    int32_t *const parents = parents_of(batch), *const lowest = lowest_of(batch);
    for (int place = 0; place < problem_.m; ++place) {
      const int root = parents[place] = parents[parents[place]];
      lowest[place] = search.point(place), lowest[root] = min(lowest[root], lowest[place]);
    }
  }

  void label(int64_t tile) const {
    const int64_t batch = tiles_.batch_number(tile);
    const NearSearch<T> search(groups_, batch);
    const int32_t *const parents = parents_of(batch), *const lowest = lowest_of(batch);
    const Buffer labels = search.batch[problem_.result].first;
    for (const auto [begin, end] : tiles_.queries(tile)) {
      for (int place = begin; place < end; ++place)
        put_index(labels, search.point(place), lowest[parents[place]]);
    }
  }

  const ComponentsProblem problem_;
  const Meeting meeting_;
  const Groups<T> groups_;
  const Tiles tiles_;
  const std::shared_ptr<int32_t[]> parents_, lowest_;
};

}  // namespace

Job plan(const ComponentsProblem& problem) {
  return visit_compute_type(problem.compute, [&]<class T>(T) {
    return Components<T>::stages(std::make_shared<Components<T>>(problem));
  });
}

}  // namespace jaxops::cpu
