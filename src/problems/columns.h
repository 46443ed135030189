// Points in up to three dimensions, sorted for a search within one radius.
//
// Space is cut into columns, and each column into thin slices, its cells. The rows are sorted by
// cell, so a query's candidates in one column are one short run of memory. The grid knows nothing
// of a box: as in a tree, an image is found by moving the query.
#pragma once

#include "problems/pairs.h"

namespace jaxops {

inline constexpr int kColumnAxes = 3;

// Its axes are those of the rows in another order, and columns run along the last.
struct ColumnGrid {
  int32_t serves;  // If not, a search needs a tree.
  int32_t finite;  // So many rows are in cells. The others come last.
  int32_t axes[kColumnAxes], sizes[kColumnAxes];
  // A coordinate's position is (x - origin) scale. What lies beyond the grid is in its outer cells.
  double origin[kColumnAxes], scale[kColumnAxes];
  double low[kColumnAxes], high[kColumnAxes];  // Of all the finite rows.
  double crowding;                             // The rows in the cell of an average row.
};

// Where the parts lie in one array of int32, which begins with the grid. A saved program makes that
// array anew, and so depends on its size alone. jaxops15/_pairs/tree/search.py has that too.
struct ColumnsLayout {
  static constexpr int64_t kLine = 16, kCellsPerRow = 4;

  int64_t most_cells;
  int64_t starts;       // (cells + 1): the place of each cell's first row.
  int64_t order;        // (m): the index of the row at each place.
  int64_t coordinates;  // For each of three axes, those of all places, and a vector of room.
  int64_t plane, size;  // The words of one axis, and of all the parts.

  ColumnsLayout(int64_t m, int real_bytes) {
    const int64_t rows = round_up(m, kLine) + kLine;
    most_cells = kCellsPerRow * rows - 1, plane = rows * (real_bytes / 4);
    starts = 4 * kLine, order = starts + most_cells + 1, coordinates = order + rows;
    size = coordinates + kColumnAxes * plane;
  }
};
static_assert(sizeof(ColumnGrid) <= 4 * ColumnsLayout::kLine * sizeof(int32_t));

// The result is the columns of the rows of y.
struct ColumnsProblem : PairProblem {
  Operand radius;  // (1)
};

}  // namespace jaxops
