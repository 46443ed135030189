// Chooses the grid for some points, and says whether it serves.
#pragma once

#include "cpu/near/columns.h"

namespace jaxops::cpu {

// The box around some finite rows.
struct Extent {
  double low[kColumnAxes], high[kColumnAxes];
  int64_t rows = 0;

  void merge(const Extent& other) {
    for (int c = 0; other.rows && c < kColumnAxes; ++c) {
      low[c] = rows ? std::min(low[c], other.low[c]) : other.low[c];
      high[c] = rows ? std::max(high[c], other.high[c]) : other.high[c];
    }
    rows += other.rows;
  }
};

// Of m rows with d coordinates. It does not serve for a radius whose square is out of range.
template <class T>
ColumnGrid choose_grid(Strided<T> rows, int m, int d, const Extent& extent, T radius);

// Once its crowding is known: whether a search would meet too many candidates in vain.
bool is_too_crowded(const ColumnGrid& grid, double radius);
// And about how many rows lie within the radius of one.
double rows_within(const ColumnGrid& grid, double radius);

}  // namespace jaxops::cpu
