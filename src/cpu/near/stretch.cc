// Lists a stretch of the pairs within a radius.
#include <algorithm>
#include <optional>

#include "cpu/near/search.h"
#include "cpu/plan.h"

namespace jaxops::cpu {
namespace {

// Of some queries of one batch, whose offsets are given.
template <class T>
void list_pairs(const StretchProblem& problem, const NearSearch<T>& search, Places places,
                const int32_t* offsets) {
  const auto array = [](const Operand& of) { return static_cast<int32_t*>(of.first.data); };
  int32_t *const queries = array(problem.result), *const points = array(problem.points);
  const int columns = problem.shifts.stride, count = places.end - places.begin;
  std::vector<int64_t> next(offsets, offsets + count);
  for (int q = 0; q < count; ++q) {
    std::fill(queries + std::max(offsets[q], 0), queries + std::max(offsets[q + 1], 0),
              search.batch_number * problem.n + search.query(places.begin + q));
  }
  const typename NearSearch<T>::Take take = [&](const NearBlock<T>& block) {
    int32_t shift[kMostAxes];
    for (int c = 0; c < columns; ++c) shift[c] = search.images.shift(block.image, c);
    block.for_each_pair(0, block.bundles, [&](int bundle, int pair) {
      const int q = block.queries[bundle] - places.begin;
      const int64_t slot = next[q]++;
      if (slot < 0 || slot >= offsets[q + 1]) return;
      points[slot] = search.point(block.points[pair]);
      for (int c = 0; c < columns; ++c) array(problem.shifts)[slot * columns + c] = shift[c];
    });
  };
  // Two stretches may share out a query's pairs, whose order is sure to be the same only if it is
  // searched for alone.
  const int first = places.begin + (offsets[0] < 0);
  const int last = std::max(first, places.end - (offsets[count] == problem.length));
  for (const Places part : {Places{places.begin, first}, {first, last}, {last, places.end}})
    search.find({&part, 1}, Meeting::kBothWays, take);
}

// Gives the queries from place `first` on their offsets, and returns how many have a part.
template <class T>
int64_t share_out(const StretchProblem& problem, const Groups<T>& groups, int64_t first) {
  const int64_t most = std::min(problem.window, groups.batch_count() * problem.n - first);
  int64_t count = 0, begin = 0, end = -std::max(problem.cursor->given, 0);
  problem.offsets[0] = end;
  for (std::optional<NearSearch<T>> search; count < most && end < problem.length;
       problem.offsets[++count] = std::min(end, problem.length)) {
    const int64_t place = (first + count) % problem.n;
    if (count == 0 || place == 0) search.emplace(groups, (first + count) / problem.n);
    const int32_t* counts = search->batch.template start<int32_t>(problem.counts);
    begin = end, end += std::max(counts[search->query(place)], 0);
  }
  *problem.next = Cursor::after(first + count - 1, begin, end, problem.length);
  return count;
}

}  // namespace

Job plan(const StretchProblem& given) {
  const auto problem = std::make_shared<const StretchProblem>(given);
  const int64_t n = given.n;
  const int64_t first = std::clamp<int64_t>(given.cursor->query, 0, volume(given.batches) * n - 1);
  return visit_compute_type(given.compute, [&]<class T>(T) -> Job {
    const auto groups = std::make_shared<const Groups<T>>(given, given.space, Norm::kEuclidean);
    const int64_t count = share_out(given, *groups, first);
    const int64_t rows = round_up(ceil_div(count, kEnoughTasks / 2), 4 * kLanes<T>);
    const auto run = [=](int64_t task) {
      const int64_t end = first + std::min((task + 1) * rows, count);
      for (int64_t begin = first + task * rows, size; begin < end; begin += size) {
        size = std::min(end - begin, n - begin % n);
        const Places places{int(begin % n), int(begin % n + size)};
        const auto list = [&](const NearSearch<T>& search, std::span<const Places> run) {
          const int64_t place = begin - first + (run[0].begin - places.begin);
          list_pairs(*problem, search, run[0], problem->offsets + place);
        };
        NearSearch<T>(*groups, begin / n).for_segments({&places, 1}, list);
      }
    };
    return {{ceil_div(count, rows), 500.0 * count + 20.0 * given.next->found, run}};
  });
}

}  // namespace jaxops::cpu
