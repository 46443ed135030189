// Adds a block's values to their rows' states, without atomics: the rows are sorted, and each run
// of equal ones has its own threads. A long run is first reduced in pieces.
#include "cuda/elements.h"
#include "cuda/run.h"
#include "cuda/teams.h"
#include "cuda/walk.h"
#include "problems/visit_state.h"

namespace jaxops::cuda {
namespace {

template <class State, class T>
struct AddBlock {
  using Shared = NoShared;
  static constexpr int kThreads = 256, kResident = 4;
  // More threads for each place would mostly find that it begins no run.
  static constexpr int kMostTeam = 64;
  enum { kValues = BlockProblem::kFields, kRows, kIndices, kImages, kOrder, kArrays };
  using Offsets = typename Walk<kArrays>::Offsets;

  void* fields[BlockProblem::kFields];
  const T* values;
  const int32_t *rows, *indices, *images, *order;
  int64_t n, m, columns, threads;
  Divisor team, places;  // Places are pairs, or else the starts of pieces.
  bool of_pieces;
  State* pieces;  // (batches, pieces, columns), or null.
  Walk<kArrays> batches;

  JAXOPS_DEVICE void operator()(Shared&) const {
    const int64_t thread = block_index() * kThreads + thread_index();
    if (thread >= threads) return;
    const auto [number, member] = team.divide(thread);
    const auto [batch, own] = places.divide(number);
    const Offsets at = batches.locate(batch);
    const int64_t first = of_pieces ? own * kPiecePairs : own, row = row_at(at, first);
    const bool goes_on = first > 0 && row_at(at, first - 1) == row;
    if (row < 0 || row >= n || goes_on != of_pieces) return;

    const int64_t limit = pieces ? min_of((first / kPiecePairs + 1) * kPiecePairs, m) : m;
    int64_t end = first + 1;
    while (end < limit && row_at(at, end) == row) ++end;
    for (int64_t c = member; c < columns; c += team.value()) {
      const auto piece = [&](int64_t place) {
        return pieces + (batch * ceil_div(m, kPiecePairs) + place / kPiecePairs) * columns + c;
      };
      const auto cell = [&]<class Field>(int f, Field) {
        return static_cast<Field*>(fields[f]) + at[f] + row * columns + c;
      };
      State state = of_run(at, first, end, c);
      if (of_pieces) {
        state.fields([&](int, auto& field) { store(within(piece(first), state, field), field); });
        continue;
      }
      for (int64_t next = limit; next < m && row_at(at, next) == row; next += kPiecePairs) {
        State more;
        more.fields([&](int, auto& field) { field = load(within(piece(next), more, field)); });
        state.merge(more);
      }
      State kept;
      kept.fields([&](int f, auto& field) { field = fields[f] ? load(cell(f, field)) : field; });
      kept.merge(state);
      kept.fields([&](int f, auto& field) {
        if (fields[f]) store(cell(f, field), field);
      });
    }
  }

 private:
  JAXOPS_DEVICE int64_t row_at(const Offsets& at, int64_t place) const {
    return load(rows + at[kRows] + place);
  }

  // Where a state in memory has the field that one in registers has here.
  template <class Field>
  static JAXOPS_DEVICE Field* within(State* stored, const State& own, const Field& field) {
    const auto offset = reinterpret_cast<const char*>(&field) - reinterpret_cast<const char*>(&own);
    return reinterpret_cast<Field*>(reinterpret_cast<char*>(stored) + offset);
  }

  JAXOPS_DEVICE State of_run(const Offsets& at, int64_t first, int64_t end, int64_t c) const {
    State state;
    for (int64_t place = first; place < end; ++place) {
      const int64_t pair = min_of(int64_t{uint32_t(load(order + at[kOrder] + place))}, m - 1);
      PairLabel label{};
      if (indices) label.index = load(indices + at[kIndices] + pair);
      if (indices && fields[2]) label.image = load(images + at[kImages] + pair);
      state.add(load(values + at[kValues] + pair * columns + c), label);
    }
    return state;
  }
};

}  // namespace

void run(const BlockProblem& problem, const Device& device, Scratch scratch) {
  check(bool(problem.order), "on a GPU, a block's rows must be sorted");
  visit_state(problem, [&]<class State, class T>(State, T) {
    using Kernel = AddBlock<State, T>;
    const auto wholes = [](const Operand& of) { return static_cast<int32_t*>(of.first.data); };
    const auto& [first, second, third] = problem.fields;
    const int slots[] = {first.slot,          second.slot,       third.slot,
                         problem.values.slot, problem.rows.slot, problem.indices.slot,
                         problem.images.slot, problem.order.slot};
    const int64_t batches = volume(problem.batches), count = ceil_div(problem.m, kPiecePairs);
    const int64_t team = std::min<int64_t>(problem.d, Kernel::kMostTeam);
    State* const pieces = count > 1 ? scratch.take<State>(batches * count * problem.d) : nullptr;
    for (const bool of_pieces : {true, false}) {
      if (of_pieces && !pieces) continue;
      const int64_t places = of_pieces ? count : problem.m, threads = batches * places * team;
      launch(device, ceil_div(threads, Kernel::kThreads),
             Kernel{{first.first.data, second.first.data, third.first.data},
                    static_cast<const T*>(problem.values.first.data),
                    wholes(problem.rows),
                    wholes(problem.indices),
                    wholes(problem.images),
                    wholes(problem.order),
                    problem.n,
                    problem.m,
                    problem.d,
                    threads,
                    team,
                    places,
                    of_pieces,
                    pieces,
                    Walk<Kernel::kArrays>(problem.batches, slots)});
    }
  });
}

}  // namespace jaxops::cuda
