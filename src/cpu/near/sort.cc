// Sorts points into columns, by counting. Each piece of the rows first sorts its own by band, which
// is a run of cells. Each band then takes its rows from all the pieces. Both steps are stable.
#include <bit>
#include <memory>
#include <numeric>
#include <vector>

#include "cpu/memory.h"
#include "cpu/near/grid.h"
#include "cpu/plan.h"

namespace jaxops::cpu {
namespace {

template <class T>
class ColumnSorter {
  using V = Vec<T>;
  // A piece or a band with fewer rows would not be worth a task.
  static constexpr int kLeastRows = 2048;
  static constexpr int kStrip = 256;  // Rows that are taken apart into their axes at a time.

  struct Entry {
    int32_t cell, index;
  };

 public:
  explicit ColumnSorter(const ColumnsProblem& problem)
      : problem_(problem),
        layout_(problem.m, sizeof(T)),
        sets_(volume(problem.batches)),
        parts_(std::clamp<int64_t>(problem.m / kLeastRows, 1, ceil_div(2 * kEnoughTasks, sets_))),
        extents_(sets_ * parts_),
        meetings_(sets_ * parts_),
        bands_(sets_ * parts_ * (parts_ + 1)),
        entries_(allocate<Entry>(sets_ * problem.m)) {}

  static Job stages(std::shared_ptr<ColumnSorter> self) {
    const double rows = double(self->sets_) * self->problem_.m;
    const auto stage = [&](int64_t parts, double instructions, auto step) {
      return Stage{self->sets_ * parts, instructions,
                   [=](int64_t task) { (*self.*step)(task / parts, task % parts); }};
    };
    const int64_t parts = self->parts_;
    return {stage(parts, 8 * rows, &ColumnSorter::measure),
            stage(1, 1e4 * self->sets_, &ColumnSorter::choose),
            stage(parts, 25 * rows, &ColumnSorter::sort_piece),
            stage(parts, 35 * rows, &ColumnSorter::sort_band),
            stage(1, 1e2 * self->sets_, &ColumnSorter::judge)};
  }

 private:
  struct Set {
    Strided<T> rows;
    T radius;
    int32_t* words;

    ColumnGrid grid() const {
      ColumnGrid grid;
      return std::memcpy(&grid, words, sizeof grid), grid;
    }
    void put(const ColumnGrid& grid) const { std::memcpy(words, &grid, sizeof grid); }
  };
  // The rows that are not finite have a cell of their own, after the others.
  struct Bands {
    int cells, shift = 0;

    Bands(const ColumnGrid& grid, int most)
        : cells(grid.sizes[0] * grid.sizes[1] * grid.sizes[2] + 1) {
      while ((cells - 1) >> shift >= most) ++shift;
    }
  };

  Set set_of(int64_t number) const {
    const Batch batch = Batch{}.moved(problem_.batches, number);
    return {batch[problem_.y].template as<T>(), *batch.start<T>(problem_.radius),
            static_cast<int32_t*>(batch[problem_.result].first.data)};
  }
  int first_row(int64_t piece) const { return problem_.m * piece / parts_; }
  int32_t* bands_of(int64_t set, int64_t piece) {
    return &bands_[(set * parts_ + piece) * (parts_ + 1)];
  }

  // Calls visit(first row, coordinates, which are finite) for each vector of a piece's rows.
  JAXOPS_INLINE void for_vectors(const Set& set, int64_t piece, auto visit) const {
    T planes[kColumnAxes][kStrip + kLanes<T>] = {};
    for (int top = first_row(piece), end = first_row(piece + 1); top < end; top += kStrip) {
      const int count = std::min(kStrip, end - top);
      const T* from = set.rows[top];
      for (int i = 0; problem_.d == 3 && i < count; ++i)
        planes[0][i] = from[3 * i], planes[1][i] = from[3 * i + 1], planes[2][i] = from[3 * i + 2];
      for (int c = 0; problem_.d < 3 && c < problem_.d; ++c) {
        for (int i = 0; i < count; ++i) planes[c][i] = set.rows[top + i][c];
      }
      store(planes[0] + count, quiet_nan<V>());
      for (int i = 0; i < count; i += kLanes<T>) {
        const V x[] = {load(planes[0] + i), load(planes[1] + i), load(planes[2] + i)};
        visit(top + i, x, is_finite(x[0]) & is_finite(x[1]) & is_finite(x[2]));
      }
    }
  }

  // It also clears its share of the result.
  void measure(int64_t number, int64_t piece) {
    Pack<V, 2> ranges[kColumnAxes];
    for (auto& range : ranges) range = {infinity<V>(), -infinity<V>()};
    const Set set = set_of(number);
    std::fill(set.words + layout_.size * piece / parts_,
              set.words + layout_.size * (piece + 1) / parts_, 0);
    Extent extent;
    for_vectors(set, piece, [&](int, const V* x, auto finite) {
      for (int c = 0; c < kColumnAxes; ++c) {
        const V known = finite ? x[c] : quiet_nan<V>();
        ranges[c] = {min(known, ranges[c][0]), max(known, ranges[c][1])};
      }
      extent.rows += std::popcount(bits_of(finite));
    });
    for (int c = 0; c < kColumnAxes; ++c) {
      const Pack<T, 2> range = range_of_lanes<T>(ranges[c]);
      extent.low[c] = range[0], extent.high[c] = range[1];
    }
    extents_[number * parts_ + piece] = extent;
  }

  void choose(int64_t number, int64_t) {
    const Set set = set_of(number);
    Extent extent{};
    for (int64_t piece = 0; piece < parts_; ++piece)
      extent.merge(extents_[number * parts_ + piece]);
    set.put(choose_grid(set.rows, problem_.m, problem_.d, extent, set.radius));
  }

  void sort_piece(int64_t number, int64_t piece) {
    const Set set = set_of(number);
    const ColumnGrid grid = set.grid();
    if (!grid.serves) return;
    const Bands bands(grid, parts_);
    const ColumnAxis<T> axes[] = {{grid, 0}, {grid, 1}, {grid, 2}};
    const int first = first_row(piece), count = first_row(piece + 1) - first;
    const Scratch room((count + kLanes<T>)*sizeof(int32_t));
    int32_t* const cells = room.as<int32_t>();
    for_vectors(set, piece, [&](int row, const V* x, auto finite) {
      using Cells = typename ColumnAxis<T>::Cells;
      Cells cell{};
      for (int g = 0; g < kColumnAxes; ++g)
        cell = cell * axes[g].size + axes[g].cell(axes[g].position(x[grid.axes[g]]));
      cell = __builtin_convertvector(finite, Cells) ? cell : bands.cells - 1;
      std::memcpy(cells + (row - first), &cell, sizeof cell);
    });

    int32_t next[2 * kEnoughTasks + 1] = {first};
    for (int i = 0; i < count; ++i) ++next[1 + (cells[i] >> bands.shift)];
    std::partial_sum(next, next + parts_ + 1, next);
    std::copy_n(next, parts_ + 1, bands_of(number, piece));
    Entry* const entries = entries_.get() + number * problem_.m;
    for (int i = 0; i < count; ++i)
      entries[next[cells[i] >> bands.shift]++] = {cells[i], first + i};
  }

  void sort_band(int64_t number, int64_t band) {
    const Set set = set_of(number);
    const ColumnGrid grid = set.grid();
    const Bands bands(grid, parts_);
    const int64_t first = band << bands.shift;
    const int64_t end = std::min<int64_t>((band + 1) << bands.shift, bands.cells);
    if (!grid.serves || first >= end) return;
    int32_t *const starts = set.words + layout_.starts, *const order = set.words + layout_.order;
    const Entry* const entries = entries_.get() + number * problem_.m;

    int top = 0;
    for (int64_t piece = 0; piece < parts_; ++piece) {
      const int32_t* own = bands_of(number, piece) + band;
      top += own[0] - first_row(piece);
      for (int i = own[0], last = own[1]; i < last; ++i) ++starts[entries[i].cell];
    }
    int64_t meetings = 0;
    int bottom = top;
    for (int64_t cell = first; cell < end; ++cell) {
      meetings += cell < bands.cells - 1 ? int64_t{starts[cell]} * starts[cell] : 0;
      starts[cell] = bottom += starts[cell];
    }
    meetings_[number * parts_ + band] = meetings;
    // Each cell fills from its end, which leaves its start.
    for (int64_t piece = parts_; piece-- > 0;) {
      const int32_t* own = bands_of(number, piece) + band;
      for (int i = own[1], last = own[0]; i-- > last;)
        order[--starts[entries[i].cell]] = entries[i].index;
    }

    for (int c = 0; c < problem_.d; ++c) {
      T* const plane = reinterpret_cast<T*>(set.words + layout_.coordinates + c * layout_.plane);
      for (int i = top; i < bottom; ++i) plane[i] = set.rows[order[i]][c];
    }
  }

  void judge(int64_t number, int64_t) {
    const Set set = set_of(number);
    ColumnGrid grid = set.grid();
    if (!grid.serves) return;
    const auto meetings = meetings_.begin() + number * parts_;
    grid.crowding = std::accumulate(meetings, meetings + parts_, 0.0) / grid.finite;
    grid.serves = !is_too_crowded(grid, set.radius);
    set.put(grid);
  }

  const ColumnsProblem problem_;
  const ColumnsLayout layout_;
  const int64_t sets_, parts_;  // A set has that many pieces, and at most that many bands.
  std::vector<Extent> extents_;
  std::vector<int64_t> meetings_;  // Of each band: the ordered pairs of rows that share a cell.
  std::vector<int32_t> bands_;     // Of each piece: where its entries of each band begin.
  const std::shared_ptr<Entry[]> entries_;
};

}  // namespace

Job plan(const ColumnsProblem& problem) {
  return visit_compute_type(problem.compute, [&]<class T>(T) {
    return ColumnSorter<T>::stages(std::make_shared<ColumnSorter<T>>(problem));
  });
}

}  // namespace jaxops::cpu
