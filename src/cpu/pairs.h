// The loop over pairs of rows: blocks of the n x m result, each swept through the features.
//
// A Kernel computes one block. It supplies
//   Reducer, kRows, kFeatures           how states merge, and the rows and features of one fill
//   Kernel(constants, block, panels)    where `panels` is room for packing, two sets of them
//   pack(k, depth)                      prepares the block's columns for some features
//   fill(i, rows, k, depth, strip)      gives the states of a few rows over those features
//   consume(i, rows, states)            takes the states of a few rows over all features
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "cpu/memory.h"
#include "cpu/pack.h"
#include "cpu/plan.h"
#include "ops/careful.h"

namespace jaxops::cpu {

// A register tile is kTileRows x kTileVectors accumulators, which leaves registers for a vector
// per column, a row's value and a difference. Its rows stay in the first-level cache.
inline constexpr int kTileRows = 6, kTileVectors = kVectorRegisters / 8;
template <class T>
inline constexpr int kPanelWidth = kTileVectors * kLanes<T>;

// A block's packed columns stay in the second-level cache. More rows spread the cost of packing
// them, but the totals of rows longer than kDepth must fit there too.
inline constexpr int kBlockRows = 192, kBlockRowsWithoutTotals = 768, kFewestBlockRows = 24;
template <class T>
inline constexpr int kBlockColumns = 1024 / sizeof(T);
// Short rows leave room for more columns, and so for longer runs of stores.
inline constexpr int kMostBlockColumns = 2048;

// Some rows of x against some rows of y, in one batch.
struct Block {
  const PairwiseProblem& problem;
  std::array<int64_t, PairwiseProblem::kRoles> offsets;
  int64_t row, column;
  int rows, columns;

  // Features of the block's rows from i on, of an array shaped like x.
  Window x_window(int role, int i, int count, int64_t k, int depth) const {
    return {at(role, (row + i) * problem.d + k), problem.d, count, depth};
  }
  // Features of the block's columns, of an array shaped like y.
  Window y_window(int role, int64_t k, int depth) const {
    return {at(role, column * problem.d + k), problem.d, columns, depth};
  }
  Buffer x_row(int i) const { return at(PairwiseProblem::kX, (row + i) * problem.d); }
  Buffer y_row(int j) const { return at(PairwiseProblem::kY, (column + j) * problem.d); }
  Buffer pairs(int role, int i) const { return at(role, (row + i) * problem.m + column); }

 private:
  Buffer at(int role, int64_t offset) const {
    return problem.arrays[role] + (offsets[role] + offset);
  }
};

// The states of consecutive pairs, row after row with no gaps, as one plane per member. A plane
// has room for a vector to run past its end.
template <class T, int kWidth>
struct States {
  T* first;
  int64_t plane;

  States operator+(int64_t pairs) const { return {first + pairs, plane}; }
  JAXOPS_INLINE Pack<Vec<T>, kWidth> get(int64_t pair) const {
    Pack<Vec<T>, kWidth> state;
    for (int w = 0; w < kWidth; ++w) state[w] = load(first + w * plane + pair);
    return state;
  }
  JAXOPS_INLINE void set(int64_t pair, Pack<Vec<T>, kWidth> state) const {
    for (int w = 0; w < kWidth; ++w) store(first + w * plane + pair, state[w]);
  }
};

template <class T>
struct Panels {
  alignas(64) T values[2][kBlockColumns<T> * kDepth];
};

// How a problem is cut into tasks. No pair's result depends on `rows` or `columns`.
struct Grid {
  int rows, columns;
  int64_t row_blocks, column_blocks, blocks;
  int64_t slices, slice_depth;  // Few pairs of long rows are also cut along the features.

  template <class T>
  static Grid of(const PairwiseProblem& problem) {
    const auto even = [](int64_t size, int64_t most, int64_t unit) {
      return round_up(ceil_div(size, ceil_div(size, most)), unit);
    };
    Grid grid;
    const int64_t fitting = kBlockColumns<T> * kDepth / std::clamp<int64_t>(problem.d, 1, kDepth);
    const int64_t most =
        std::min<int64_t>(fitting / kPanelWidth<T> * kPanelWidth<T>, kMostBlockColumns);
    grid.columns = even(problem.m, most, kPanelWidth<T>);
    grid.column_blocks = ceil_div(problem.m, grid.columns);
    const int64_t across = volume(problem.batches) * grid.column_blocks;
    const int64_t rows = problem.n * across / (kEnoughTasks / 4) / kTileRows * kTileRows;
    const int64_t most_rows = problem.d > kDepth ? kBlockRows : kBlockRowsWithoutTotals;
    grid.rows = even(problem.n, std::clamp<int64_t>(rows, kFewestBlockRows, most_rows), kTileRows);
    grid.row_blocks = ceil_div(problem.n, grid.rows);
    grid.blocks = across * grid.row_blocks;
    const int64_t slices =
        std::clamp<int64_t>(problem.d / (16 * kDepth), 1, ceil_div(kEnoughTasks / 2, grid.blocks));
    grid.slice_depth = round_up(ceil_div(std::max<int64_t>(problem.d, 1), slices), kDepth);
    grid.slices = std::max<int64_t>(ceil_div(problem.d, grid.slice_depth), 1);
    return grid;
  }

  Block block(const PairwiseProblem& problem, int64_t index) const {
    const int64_t i = index / column_blocks % row_blocks * rows;
    const int64_t j = index % column_blocks * columns;
    Block block{problem,
                {},
                i,
                j,
                int(std::min<int64_t>(rows, problem.n - i)),
                int(std::min<int64_t>(columns, problem.m - j))};
    advance(problem.batches, index / column_blocks / row_blocks, block.offsets);
    return block;
  }
};

template <class Kernel>
class PairLoop {
  using Reducer = typename Kernel::Reducer;
  using T = typename Reducer::Scalar;
  using Strip = States<T, Reducer::kWidth>;
  static constexpr int kRows = Kernel::kRows, kWidth = Reducer::kWidth;

 public:
  // `cost` is that of one vector of features of one pair, in instructions.
  static Job plan(const PairwiseProblem& problem, typename Kernel::Constants constants, int cost) {
    const auto loop = std::make_shared<PairLoop>(problem, constants);
    const Grid& grid = loop->grid_;
    const double rows = double(volume(problem.batches)) * (problem.n + problem.m);
    const double instructions =
        ((problem.d * cost + 32.0) * problem.result_size + 16 * rows * problem.d) / kLanes<T> +
        512 * grid.blocks;
    Job job{{grid.blocks * grid.slices, instructions, [=](int64_t task) { loop->sweep(task); }}};
    if (grid.slices > 1) {
      job.push_back({grid.blocks, double(loop->partials_.size()),
                     [=](int64_t task) { loop->join_slices(task); }});
    }
    return job;
  }

  PairLoop(const PairwiseProblem& problem, typename Kernel::Constants constants)
      : problem_(problem), constants_(constants), grid_(Grid::of<T>(problem)) {
    if (grid_.slices > 1) partials_.resize(grid_.blocks * grid_.slices * kWidth * slice_plane());
  }

 private:
  static constexpr int kStripPlane = kTileRows * kMostBlockColumns + kLanes<T>;
  // Each strip's totals begin on a vector, so that none runs into the next.
  static constexpr int kTotalsPlane = kBlockRows * kBlockColumns<T>;
  struct Space {
    Panels<T> panels;
    alignas(64) T strip[kWidth * kStripPlane];
    alignas(64) T totals[kWidth * kTotalsPlane], rests[kWidth * kTotalsPlane];
  };

  int64_t slice_plane() const { return grid_.rows * grid_.columns + kLanes<T>; }
  Strip slice(int64_t block, int64_t index) {
    return {&partials_[(block * grid_.slices + index) * kWidth * slice_plane()], slice_plane()};
  }

  void sweep(int64_t task) {
    const int64_t index = task % grid_.blocks, part = task / grid_.blocks;
    const int64_t begin = part * grid_.slice_depth;
    const int64_t end = std::min(begin + grid_.slice_depth, problem_.d);
    const Block block = grid_.block(problem_, index);
    Space& space = workspace<Space>();
    Kernel kernel(constants_, block, space.panels);
    const Strip strip{space.strip, kStripPlane};
    const int64_t run = Kernel::kFeatures;

    for (int64_t k = begin; k == begin || k < end; k += run) {
      const int depth = std::min(run, end - k);
      const bool first = k == begin, last = k + run >= end;
      kernel.pack(k, depth);
      for (int i = 0, at = 0; i < block.rows; i += kRows) {
        const int rows = std::min(kRows, block.rows - i), pairs = rows * block.columns;
        kernel.fill(i, rows, k, depth, strip);
        if (!(first && last)) {
          absorb({space.totals + at, kTotalsPlane}, {space.rests + at, kTotalsPlane}, strip, pairs,
                 first, last);
          at += round_up(pairs, kLanes<T>);
        }
        if (last && grid_.slices == 1) kernel.consume(i, rows, strip);
        if (last && grid_.slices > 1) {
          const Strip to = slice(index, part) + i * block.columns;
          for (int p = 0; p < pairs; p += kLanes<T>) to.set(p, strip.get(p));
        }
      }
    }
  }

  // Takes a strip into the totals. After the last, the strip holds them.
  static void absorb(Strip totals, Strip rests, Strip strip, int pairs, bool first, bool last) {
    for (int p = 0; p < pairs; p += kLanes<T>) {
      StateOf<Reducer, Vec<T>> total = strip.get(p), rest{};
      if (!first) {
        Reducer::merge(rest = total, rests.get(p));
        Reducer::absorb(total = totals.get(p), rest);
      }
      if (last) {
        strip.set(p, total);
      } else {
        totals.set(p, total), rests.set(p, rest);
      }
    }
  }

  void join_slices(int64_t index) {
    const Block block = grid_.block(problem_, index);
    const Strip totals = slice(index, 0);
    for (int p = 0; p < block.rows * block.columns; p += kLanes<T>) {
      StateOf<Reducer, Vec<T>> total{}, rest{};
      for (int64_t part = 0; part < grid_.slices; ++part) {
        Reducer::merge(rest, slice(index, part).get(p));
        Reducer::absorb(total, rest);
      }
      totals.set(p, total);
    }
    Kernel kernel(constants_, block, workspace<Space>().panels);
    for (int i = 0; i < block.rows; i += kRows) {
      kernel.consume(i, std::min(kRows, block.rows - i), totals + i * block.columns);
    }
  }

  const PairwiseProblem problem_;
  const typename Kernel::Constants constants_;
  const Grid grid_;
  std::vector<T> partials_;  // [block][slice]
};

// Calls tile<rows, vectors>(i, j) to cover a strip, with full tiles where they fit.
//
// A strip has no gaps, so a row's last vector may spill into the start of the next row. Going from
// right to left, and down each tile, lets the right values arrive later.
template <class T, int kRows, class Tile>
JAXOPS_INLINE void cover_strip(int rows, int columns, Tile tile) {
  const auto down = [&]<int kVectors>(int j) __attribute__((always_inline)) {
    if (rows == kRows) return tile.template operator()<kRows, kVectors>(0, j);
    for (int i = 0; i < rows; ++i) tile.template operator()<1, kVectors>(i, j);
  };
  int j = round_up(columns, kLanes<T>);
  while (j % kPanelWidth<T>) down.template operator()<1>(j -= kLanes<T>);
  while (j > 0) down.template operator()<kTileVectors>(j -= kPanelWidth<T>);
}

}  // namespace jaxops::cpu
