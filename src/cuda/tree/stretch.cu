// Lists a stretch of the pairs within a radius. A thread has one query.
#include "cuda/run.h"
#include "cuda/teams.h"
#include "cuda/tree/walker.h"

namespace jaxops::cuda {
namespace {

template <class T>
struct ListStretch {
  using Shared = NoShared;
  // Few queries have a part in a stretch, and small blocks spread them over the multiprocessors.
  static constexpr int kThreads = 32, kResident = 8;
  enum { kOrder = SpaceArrays<T>::kCount, kArrays };

  SpaceArrays<T> space;
  const int32_t *order, *first, *offsets;
  int32_t *queries, *points, *shifts;
  int columns;  // Of the shifts.
  int64_t window, length, all;
  Divisor per_batch;
  Walk<kArrays> batches;

  JAXOPS_DEVICE void operator()(Shared&) const {
    const int64_t own = block_index() * kThreads + thread_index();
    if (own >= window) return;
    const int64_t place = own + uint32_t(load(first));
    int64_t slot = load(offsets + own);
    const int64_t end = min_of(int64_t{load(offsets + own + 1)}, length);
    if (place >= all || slot >= end) return;

    const auto [batch, turn] = per_batch.divide(place);
    const auto at = batches.locate(batch);
    const int query =
        min_of(int64_t{uint32_t(load(order + at[kOrder] + turn))}, int64_t{space.n} - 1);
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
  visit_compute_type(problem.compute, [&]<class T>(T) {
    using Kernel = ListStretch<T>;
    const auto wholes = [](const Operand& of) { return static_cast<int32_t*>(of.first.data); };
    const std::vector<int> slots = SpaceArrays<T>::slots(problem.space, {problem.space.order});
    launch(device, ceil_div(problem.window, Kernel::kThreads),
           Kernel{SpaceArrays<T>::of(problem, problem.space, Norm::kEuclidean),
                  wholes(problem.space.order), wholes(problem.first), wholes(problem.offsets),
                  wholes(problem.result), wholes(problem.points), wholes(problem.shifts),
                  int(problem.shifts.stride), problem.window, problem.length,
                  volume(problem.batches) * problem.n, problem.n,
                  Walk<Kernel::kArrays>(problem.batches, slots)});
  });
}

}  // namespace jaxops::cuda
