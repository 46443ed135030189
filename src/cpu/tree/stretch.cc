// Lists a stretch of the pairs within a radius.
#include <algorithm>

#include "cpu/plan.h"
#include "cpu/tree/group.h"

namespace jaxops::cpu {
namespace {

// A query meets its pairs in the same order in any group, so two stretches can share them out.
// `offsets` are those of the group's queries.
template <class T>
void list_pairs(const StretchProblem& problem, const int32_t* offsets, Group<T>& group) {
  const auto array = [](const Operand& of) { return static_cast<int32_t*>(of.first.data); };
  int32_t *const queries = array(problem.result), *const points = array(problem.points);
  const int columns = problem.shifts.stride;
  int64_t slots[kLanes<T>], ends[kLanes<T>];
  uint32_t wanted = 0;
  for (int lane = 0; lane < group.count; ++lane) {
    slots[lane] = offsets[lane], ends[lane] = std::min<int64_t>(offsets[lane + 1], problem.length);
    const int64_t begin = std::max<int64_t>(slots[lane], 0);
    if (begin >= ends[lane]) continue;
    wanted |= 1u << lane;
    std::fill(queries + begin, queries + ends[lane],
              group.batch_number * problem.n + group.queries[lane]);
  }
  const auto take = [&](const Hits<T>& hits) {
    int32_t shift[kMostAxes];
    for (int c = 0; c < columns; ++c) shift[c] = group.images.shift(hits.code, c);
    for (int h = 0; h < hits.count; ++h) {
      for (uint32_t lanes = hits.lanes[h]; lanes; lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        const int64_t slot = slots[lane]++;
        if (slot < 0 || slot >= ends[lane]) continue;
        points[slot] = hits.indices[h];
        for (int c = 0; c < columns; ++c) array(problem.shifts)[slot * columns + c] = shift[c];
      }
    }
  };
  if (wanted) group.find_within(take, wanted);
}

// Gives the queries from place `first` on their offsets, and returns how many have a part.
int64_t share_out(const StretchProblem& problem, int64_t first) {
  const int64_t most = std::min(problem.window, volume(problem.batches) * problem.n - first);
  int64_t count = 0, begin = 0, end = -std::max(problem.cursor->given, 0);
  problem.offsets[0] = end;
  for (Batch batch; count < most && end < problem.length;
       problem.offsets[++count] = std::min(end, problem.length)) {
    const int64_t place = (first + count) % problem.n;
    if (count == 0 || place == 0)
      batch = Batch{}.moved(problem.batches, (first + count) / problem.n);
    const int query = query_of(batch.start<int32_t>(problem.space.order)[place], problem.n);
    begin = end, end += std::max(batch.start<int32_t>(problem.counts)[query], 0);
  }
  *problem.next = Cursor::after(first + count - 1, begin, end, problem.length);
  return count;
}

}  // namespace

Job plan(const StretchProblem& given) {
  const auto problem = std::make_shared<const StretchProblem>(given);
  const int64_t first =
      std::clamp<int64_t>(given.cursor->query, 0, volume(given.batches) * given.n - 1);
  const int64_t count = share_out(given, first);
  return visit_compute_type(given.compute, [&]<class T>(T) -> Job {
    const auto groups = std::make_shared<const Groups<T>>(given, given.space, Norm::kEuclidean);
    const int64_t rows = round_up(ceil_div(count, kEnoughTasks / 2), 4 * kLanes<T>);
    const auto run = [=](int64_t task) {
      const int64_t begin = first + task * rows;
      groups->for_each(begin, std::min(begin + rows, first + count), [&](Group<T>& group) {
        list_pairs(*problem, problem->offsets + (group.place() - first), group);
      });
    };
    return {{ceil_div(count, rows), 500.0 * count + 20.0 * given.next->found, run}};
  });
}

}  // namespace jaxops::cpu
