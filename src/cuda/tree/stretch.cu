// Lists a stretch of the pairs within a radius.
#include "cuda/run.h"
#include "cuda/teams.h"
#include "cuda/tree/walker.h"

namespace jaxops::cuda {
namespace {

// The queries that a stretch may have: a window of them, from the cursor's on.
struct Window {
  enum { kOrder, kCounts, kArrays };

  const Cursor* cursor;
  const int32_t *order, *counts;
  int64_t size, all;
  Divisor per_batch;
  Walk<kArrays> batches;

  struct Query {
    int64_t batch;
    int index, count;
  };

  JAXOPS_DEVICE int64_t first() const {
    return min_of(int64_t{uint32_t(load(&cursor->query))}, all - 1);
  }
  JAXOPS_DEVICE int64_t count() const { return min_of(size, all - first()); }
  JAXOPS_DEVICE Query operator[](int64_t place) const {
    const auto [batch, turn] = per_batch.divide(first() + place);
    const auto at = batches.locate(batch);
    const int index = query_of(load(order + at[kOrder] + turn), per_batch.value());
    const int pairs = load(counts + at[kCounts] + index);
    return {batch, index, pairs > 0 ? pairs : 0};
  }
};

// One block gives the queries their offsets, some at a time, until the stretch is full.
struct ShareOut {
  static constexpr int kThreads = 256, kResident = 1, kEach = 8;
  using Shared = int64_t[kThreads];

  Window window;
  int64_t length;
  int32_t* offsets;
  Cursor* next;

  JAXOPS_DEVICE void operator()(Shared& sums) const {
    const int64_t count = window.count(), given = load(&window.cursor->given);
    const int t = thread_index();
    int64_t reached = given > 0 ? -given : 0;
    if (t == 0) store(offsets, int32_t(reached));
    for (int64_t top = 0; top < count && reached < length; top += kThreads * kEach) {
      const int64_t first = top + t * kEach;
      int pairs[kEach];
      int64_t own = 0;
      JAXOPS_UNROLL
      for (int e = 0; e < kEach; ++e)
        own += pairs[e] = first + e < count ? window[first + e].count : 0;

      int64_t through = own;  // Of this thread and of those before it.
      for (int reach = 1; reach < kThreads; reach *= 2) {
        sync_block(), sums[t] = through, sync_block();
        through += t >= reach ? sums[t - reach] : 0;
      }
      sync_block(), sums[t] = through, sync_block();

      int64_t end = reached + through - own;
      JAXOPS_UNROLL
      for (int e = 0; e < kEach; ++e) {
        const int64_t place = first + e, begin = end;
        end += pairs[e];
        if (place >= count || begin >= length) continue;
        store(offsets + place + 1, int32_t(min_of(end, length)));
        if (end < length && place < count - 1) continue;
        const Cursor after = Cursor::after(window.first() + place, begin, end, length);
        store(&next->query, after.query), store(&next->given, after.given);
        store(&next->found, after.found);
      }
      reached += sums[kThreads - 1];
    }
  }
};

// A thread has one query.
template <class T>
struct ListPairs {
  using Shared = NoShared;
  // Few queries have a part in a stretch, and small blocks spread them over the multiprocessors.
  static constexpr int kThreads = 64, kResident = 4;

  SpaceArrays<T> space;
  const Cursor *cursor, *next;
  const int32_t *order, *offsets;
  int32_t *queries, *points, *shifts;
  int columns;  // Of the shifts.
  int64_t all;
  Divisor per_batch;
  Walk<SpaceArrays<T>::kCount + 1> batches;  // The order's offset comes last.

  JAXOPS_DEVICE void operator()(Shared&) const {
    const int64_t own = block_index() * kThreads + thread_index();
    const int64_t place = min_of(int64_t{uint32_t(load(&cursor->query))}, all - 1) + own;
    if (place >= load(&next->query) + (load(&next->given) > 0)) return;
    int64_t slot = load(offsets + own);
    const int64_t end = load(offsets + own + 1);
    if (slot >= end) return;

    const auto [batch, turn] = per_batch.divide(place);
    const auto at = batches.locate(batch);
    const int query = query_of(load(order + at[SpaceArrays<T>::kCount] + turn), space.n);
    Walker<T> walker(space, at, query);
    if (!walker.aim_at_radius()) return;
    walker.images.for_each(false, [&](int code) {
      if (slot >= end) return;
      walker.find(code, false, [&](Candidate<T> found) {
        if (slot >= 0 && slot < end) {
          store(queries + slot, int32_t(batch * space.n + query));
          store(points + slot, int32_t(found.index));
          JAXOPS_UNROLL
          for (int c = 0; c < kMostAxes; ++c) {
            if (c < columns) store(shifts + slot * columns + c, walker.images.shift(code, c));
          }
        }
        ++slot;
      });
    });
  }
};

}  // namespace

void run(const StretchProblem& problem, const Device& device, Scratch) {
  const auto wholes = [](const Operand& of) { return static_cast<int32_t*>(of.first.data); };
  const Operand& order = problem.space.order;
  const int64_t all = volume(problem.batches) * problem.n;
  const int own_slots[] = {order.slot, problem.counts.slot};
  const Window window{problem.cursor,
                      wholes(order),
                      wholes(problem.counts),
                      problem.window,
                      all,
                      problem.n,
                      Walk<Window::kArrays>(problem.batches, own_slots)};
  launch(device, 1, ShareOut{window, problem.length, problem.offsets, problem.next});

  visit_compute_type(problem.compute, [&]<class T>(T) {
    using Kernel = ListPairs<T>;
    const std::vector<int> slots = SpaceArrays<T>::slots(problem.space, {order});
    launch(device, ceil_div(problem.window, Kernel::kThreads),
           Kernel{SpaceArrays<T>::of(problem, problem.space, Norm::kEuclidean), problem.cursor,
                  problem.next, wholes(order), problem.offsets, wholes(problem.result),
                  wholes(problem.points), wholes(problem.shifts), int(problem.shifts.stride), all,
                  problem.n, decltype(Kernel::batches)(problem.batches, slots)});
  });
}

}  // namespace jaxops::cuda
