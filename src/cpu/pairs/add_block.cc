// Adds a block's values to their rows' states. A block is small, so one thread takes it in order.
#include "cpu/batch.h"
#include "cpu/plan.h"
#include "problems/visit_state.h"

namespace jaxops::cpu {
namespace {

template <class State, class T, int kFields>
void add_block(const BlockProblem& problem, const Batch& batch) {
  void* fields[BlockProblem::kFields];
  for (int f = 0; f < kFields; ++f) fields[f] = batch[problem.fields[f]].first.data;
  const int32_t *rows = batch.start<int32_t>(problem.rows),
                *order = batch.start<int32_t>(problem.order);
  const int32_t* indices = batch.start<int32_t>(problem.indices);
  const int32_t* images = batch.start<int32_t>(problem.images);
  const T* const values = batch.start<T>(problem.values);
  const int64_t columns = problem.d;

  for (int64_t place = 0; place < problem.m; ++place) {
    const int64_t row = rows[place], pair = order ? order[place] : place;
    if (row < 0 || row >= problem.n || pair < 0 || pair >= problem.m) continue;
    const PairLabel label =
        indices ? PairLabel{indices[pair], kFields > 2 ? images[pair] : 0} : PairLabel{};
    const T* const own = values + pair * columns;
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
    for (int64_t c = 0; c < columns; ++c) {
      const auto cell = [&]<class Field>(int f, Field) -> Field& {
        return static_cast<Field*>(fields[f])[row * columns + c];
      };
      State state;
      state.fields([&](int f, auto& field) { field = f < kFields ? cell(f, field) : field; });
      state.add(own[c], label);
      state.fields([&](int f, auto& field) {
        if (f < kFields) cell(f, field) = field;
      });
    }
  }
}

}  // namespace

Job plan(const BlockProblem& problem) {
  return visit_state(problem, [&]<class State, class T>(State, T) -> Job {
    const auto add = problem.fields[2] ? add_block<State, T, 3> : add_block<State, T, 2>;
    const int64_t batches = volume(problem.batches);
    return {{batches, double(batches) * problem.m * (10 + problem.d),
             [=](int64_t batch) { add(problem, Batch{}.moved(problem.batches, batch)); }}};
  });
}

}  // namespace jaxops::cpu
