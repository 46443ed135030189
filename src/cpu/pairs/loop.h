// The loop over pairs of rows: blocks of the n x m result, each swept through the features.
//
// A Kernel computes one block at a time. It is made as Kernel(constants, panels), and supplies
//   constants.states, constants.cost     the states' type, and the instructions per feature
//   strip_rows(), strip_features()       the most that one fill takes
//   begin(block)                         comes before the other three
//   pack(k, depth)                       prepares the block's columns for some features
//   fill(i, rows, k, depth, strip)       gives the states of a few rows over those features
//   consume(i, rows, states)             takes the states of a few rows over all features
#pragma once

#include <algorithm>
#include <memory>

#include "common/list.h"
#include "cpu/memory.h"
#include "cpu/pairs/block.h"
#include "cpu/pairs/plan.h"

namespace jaxops::cpu {

// Room for packing, two sets of panels.
template <class T>
struct Panels {
  alignas(64) T values[2][kBlockColumns<T> * kDepth];
};

// A Kernel at work in this thread's scratch.
template <class Kernel>
class Sweeper {
  using T = typename Kernel::Scalar;

 public:
  explicit Sweeper(const typename Kernel::Constants& constants)
      : type_(constants.states),
        panels_(*new (thread_scratch(sizeof(Panels<T>) +
                                     type_.width * (kStripPlane + 2 * kTotalsPlane) * sizeof(T)))
                    Panels<T>),
        kernel_(constants, panels_),
        strip_{reinterpret_cast<T*>(&panels_ + 1), kStripPlane},
        totals_{strip_.first + type_.width * kStripPlane, kTotalsPlane},
        rests_(totals_ + type_.width * kTotalsPlane) {}

  // Computes a block. With `again`, its columns and weights are those of the one before.
  void compute(const Block& block, bool again = false) {
    sweep(block, 0, block.d, again, [&](int i, int rows) { kernel_.consume(i, rows, strip_); });
  }

  // Leaves the block's states over some features.
  void compute_slice(const Block& block, int64_t begin, int64_t end, States<T> to) {
    sweep(block, begin, end, false, [&](int i, int rows) {
      for (int w = 0; w < type_.width; ++w) {
        std::copy_n(strip_.first + w * strip_.plane, rows * block.columns,
                    to.first + w * to.plane + i * block.columns);
      }
    });
  }

  // Completes a block from the states of its slices, which are `step` apart.
  void join(const Block& block, States<T> slices, int64_t count, int64_t step) {
    for (int64_t s = 0; s < count; ++s) {
      type_.absorb(totals_, rests_, slices + s * step, block.rows * block.columns, s == 0,
                   s + 1 == count);
    }
    kernel_.begin(block);
    for (int i = 0, most = kernel_.strip_rows(); i < block.rows; i += most) {
      kernel_.consume(i, std::min(most, block.rows - i),
                      slices + ((count - 1) * step + i * block.columns));
    }
  }

 private:
  static constexpr int kStripPlane = kTileRows * kMostBlockColumns + kLanes<T>;
  // Each strip's totals begin on a vector, so that none runs into the next.
  static constexpr int kTotalsPlane = kBlockRows * kBlockColumns<T>;

  template <class Emit>
  void sweep(const Block& block, int64_t begin, int64_t end, bool again, Emit emit) {
    const int64_t run = kernel_.strip_features();
    const int most_rows = kernel_.strip_rows();
    kernel_.begin(block);
    for (int64_t k = begin; k == begin || k < end; k += run) {
      const int depth = std::min(run, end - k);
      const bool first = k == begin, last = k + run >= end;
      if (!(again && first && last)) kernel_.pack(k, depth);
      for (int i = 0, at = 0; i < block.rows; i += most_rows) {
        const int rows = std::min(most_rows, block.rows - i), pairs = rows * block.columns;
        kernel_.fill(i, rows, k, depth, strip_);
        if (!(first && last)) {
          type_.absorb(totals_ + at, rests_ + at, strip_, pairs, first, last);
          at += round_up(pairs, kLanes<T>);
        }
        if (last) emit(i, rows);
      }
    }
  }

  const StateType<T> type_;
  Panels<T>& panels_;
  Kernel kernel_;
  const States<T> strip_, totals_, rests_;
};

// How a problem is cut into tasks. No pair's result depends on `rows` or `columns`.
struct Grid {
  int rows, columns;
  int64_t row_blocks, column_blocks, blocks;
  int64_t slices, slice_depth;  // Few pairs of long rows are also cut along the features.

  template <class T>
  static Grid of(const PairwiseProblem& problem) {
    Grid grid;
    const int64_t fitting = kBlockColumns<T> * kDepth / std::clamp<int64_t>(problem.d, 1, kDepth);
    const int64_t most =
        std::min<int64_t>(fitting / kPanelWidth<T> * kPanelWidth<T>, kMostBlockColumns);
    grid.columns = even_piece(problem.m, most, kPanelWidth<T>);
    grid.column_blocks = ceil_div(problem.m, grid.columns);
    const int64_t across = volume(problem.batches) * grid.column_blocks;
    const int64_t rows = problem.n * across / (kEnoughTasks / 4) / kTileRows * kTileRows;
    const int64_t most_rows = problem.d > kDepth ? kBlockRows : kBlockRowsWithoutTotals;
    grid.rows =
        even_piece(problem.n, std::clamp<int64_t>(rows, kFewestBlockRows, most_rows), kTileRows);
    grid.row_blocks = ceil_div(problem.n, grid.rows);
    grid.blocks = across * grid.row_blocks;
    const int64_t slices =
        std::clamp<int64_t>(problem.d / (16 * kDepth), 1, ceil_div(kEnoughTasks / 2, grid.blocks));
    grid.slice_depth = round_up(ceil_div(std::max<int64_t>(problem.d, 1), slices), kDepth);
    grid.slices = std::max<int64_t>(ceil_div(problem.d, grid.slice_depth), 1);
    return grid;
  }

  // One that is wholly below the diagonal of a condensed result has no rows.
  Block block(const PairwiseProblem& problem, int64_t index) const {
    using enum PairwiseProblem::Kind;
    const int64_t i = index / column_blocks % row_blocks * rows,
                  j = index % column_blocks * columns;
    const int64_t n = problem.n, m = problem.m, d = problem.d;
    const Batch batch = Batch{&problem}.moved(problem.batches, index / column_blocks / row_blocks);
    Block block{batch.x().from(i),
                batch.y().from(j),
                {},
                batch[kWeights],
                d,
                int(std::min<int64_t>(rows, n - i)),
                int(std::min<int64_t>(columns, m - j))};
    if (problem.kind == kCondensed) {
      block.condensed = true, block.diagonal = i + 1 - j;
      block.rows = std::clamp<int64_t>(block.columns - block.diagonal, 0, block.rows);
      block.result = {batch[kResult] + (condensed_start(i, n) - block.diagonal), n - i - 2};
      return block;
    }
    block.result = Matrix{batch[kResult], m}.from(i, j);
    if (problem.kind == kDistances) return block;
    block.seed = Matrix{batch[kSeed], d}.from(problem.kind == kJvpX ? i : j);
    block.residual = Matrix{batch[kResidual], m}.from(i, j);
    return block;
  }
};

template <class Kernel>
class PairLoop {
  using T = typename Kernel::Scalar;
  using Constants = typename Kernel::Constants;

 public:
  static Job plan(const PairwiseProblem& problem, Constants constants) {
    const double rows = double(volume(problem.batches)) * (problem.n + problem.m);
    const double steps =
        (problem.d * constants.cost + 32.0) * problem.result_size + 16 * rows * problem.d;
    const auto loop = std::make_shared<PairLoop>(problem, std::move(constants));
    const Grid& grid = loop->grid_;
    Job job{{grid.blocks * grid.slices, steps / kLanes<T> + 512 * grid.blocks,
             [=](int64_t task) { loop->sweep(task); }}};
    if (grid.slices > 1) {
      job.push_back({grid.blocks, double(loop->partials_.size()),
                     [=](int64_t task) { loop->join_slices(task); }});
    }
    return job;
  }

  PairLoop(const PairwiseProblem& problem, Constants constants)
      : problem_(problem), constants_(std::move(constants)), grid_(Grid::of<T>(problem)) {
    if (grid_.slices > 1) partials_.resize(grid_.blocks * grid_.slices * slice_size());
  }

 private:
  int64_t slice_plane() const { return grid_.rows * grid_.columns + kLanes<T>; }
  int64_t slice_size() const { return constants_.states.width * slice_plane(); }
  States<T> slice(int64_t block, int64_t index) {
    return {&partials_[(block * grid_.slices + index) * slice_size()], slice_plane()};
  }

  void sweep(int64_t task) {
    const int64_t index = task % grid_.blocks, part = task / grid_.blocks;
    const Block block = grid_.block(problem_, index);
    if (block.rows == 0) return;
    Sweeper<Kernel> sweeper(constants_);
    if (grid_.slices == 1) return sweeper.compute(block);
    const int64_t begin = part * grid_.slice_depth;
    sweeper.compute_slice(block, begin, std::min(begin + grid_.slice_depth, problem_.d),
                          slice(index, part));
  }

  void join_slices(int64_t index) {
    Sweeper<Kernel>(constants_)
        .join(grid_.block(problem_, index), slice(index, 0), grid_.slices, slice_size());
  }

  const PairwiseProblem problem_;
  const Constants constants_;
  const Grid grid_;
  std::vector<T> partials_;  // [block][slice]
};

}  // namespace jaxops::cpu
