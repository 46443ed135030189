// Reads the columns of problems/columns.h.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/batch.h"
#include "cpu/vector.h"
#include "problems/columns.h"

namespace jaxops::cpu {

// Along one axis of the grid. Sorting and searching both use this, so that they round alike.
template <class T>
struct ColumnAxis {
  using V = Vec<T>;
  using Cells = Vec<int32_t, kLanes<T>>;

  T origin, scale;
  int size;

  ColumnAxis(const ColumnGrid& grid, int g)
      : origin(grid.origin[g]), scale(grid.scale[g]), size(grid.sizes[g]) {}

  // In cells. Moving both ends of a pair into the grid never makes it longer.
  JAXOPS_INLINE V position(V x) const { return clamped((x - origin) * scale, size); }
  JAXOPS_INLINE Cells cell(V position) const {
    return __builtin_convertvector(clamped(position, size - 1), Cells);
  }
  T width() const { return scale > 0 ? 1 / scale : 0; }

 private:
  static JAXOPS_INLINE V clamped(V x, int most) { return min(max(x, V{}), splat<V>(most)); }
};

// Any array may be passed for columns, so no place or index that is read from them is trusted.
template <class T>
struct Columns {
  ColumnGrid grid{};
  int m = 0;
  const int32_t *starts = nullptr, *order = nullptr;
  const T* coordinates[kColumnAxes] = {};  // In the rows' own order of axes. Missing ones are 0.

  // `words` may be null.
  Columns(const int32_t* words, int rows) : m(rows) {
    if (!words) return;
    const ColumnsLayout layout(m, sizeof(T));
    std::memcpy(&grid, words, sizeof grid);
    starts = words + layout.starts, order = words + layout.order;
    double cells = 1;
    for (int g = 0; g < kColumnAxes; ++g) {
      coordinates[g] = reinterpret_cast<const T*>(words + layout.coordinates + g * layout.plane);
      grid.sizes[g] = std::clamp(grid.sizes[g], 1, kMostSize), cells *= grid.sizes[g];
      grid.axes[g] = std::clamp(grid.axes[g], 0, kColumnAxes - 1);
    }
    grid.serves = grid.serves && m > 0;
    if (cells > std::min<int64_t>(layout.most_cells, INT32_MAX))
      std::fill_n(grid.sizes, kColumnAxes, 1);
  }

  // Cells along one axis. A position must tell them apart in float32.
  static constexpr int kMostSize = 1 << 20;

  explicit operator bool() const { return grid.serves; }
  JAXOPS_INLINE int start(int64_t cell) const { return std::min<uint32_t>(starts[cell], m); }
  JAXOPS_INLINE int index(int place) const { return std::min<uint32_t>(order[place], m - 1); }

  // A radius that makes up for all that rounding does to positions, in an image at this offset.
  double widened(double radius, const T* offset) const {
    double sizes = radius;
    for (int g = 0; g < kColumnAxes; ++g) {
      if (grid.scale[g] > 0) sizes += grid.sizes[g] / grid.scale[g];
      if (const double moved = std::abs(offset[grid.axes[g]]))
        sizes += moved + std::max(std::abs(grid.low[g]), std::abs(grid.high[g]));
    }
    return radius + 8 * Format<T>::kEpsilon * sizes;
  }
};

}  // namespace jaxops::cpu
