#include "cpu/pairs/pack.h"

#include <algorithm>

namespace jaxops::cpu {

namespace {

// Of a vector's worth of rows that lie end to end. Each shuffle takes what two vectors have of it.
template <class T, int kColumns, int kColumn, int kNext = 1>
JAXOPS_INLINE Vec<T> column_of(const T* rows, Vec<T> found) {
  if constexpr (kNext == kColumns) {
    return found;
  } else {
    constexpr auto kSource = [](int lane) -> unsigned {
      const int at = lane * kColumns + kColumn;
      return at / kLanes<T> == kNext ? kLanes<T> + at % kLanes<T>
             : kNext == 1            ? at % kLanes<T>
                                     : lane;
    };
    const Vec<T> more = shuffle<kSource>(found, load(rows + kNext * kLanes<T>));
    return column_of<T, kColumns, kColumn, kNext + 1>(rows, more);
  }
}

// Points in a plane or in space would leave most of a square empty.
template <class T, int... kColumn>
JAXOPS_INLINE void unzip(const T* rows, int lanes, T* to) {
  const Vec<T> columns[] = {column_of<T, sizeof...(kColumn), kColumn>(rows, load(rows))...};
  (store(to + kColumn * lanes, columns[kColumn]), ...);
}

}  // namespace

template <class T>
void pack_transposed(const Window& window, int width, T* panels) {
  constexpr int kSide = kLanes<T>;
  T staging[kSide * kDepth];
  const int in_full_panels = round_up(window.rows, kSide) / width * width;
  int r = 0;
  // For such short rows, the general loop's own upkeep would take longer than they do.
  if (width == kSide && window.first.dtype == kDTypeOf<T> && window.stride == window.columns) {
    const T* rows = static_cast<const T*>(window.first.data);
    const int whole = window.rows / kSide * kSide, columns = window.columns;
    for (; columns == 2 && r < whole; r += kSide)
      unzip<T, 0, 1>(rows + 2 * r, kSide, panels + 2 * r);
    for (; columns == 3 && r < whole; r += kSide)
      unzip<T, 0, 1, 2>(rows + 3 * r, kSide, panels + 3 * r);
  }
  for (; r < window.rows; r += kSide) {
    const int height = std::min(kSide, window.rows - r);
    const int later = std::min(kSide, window.rows - r - kSide);
    if (window.stride > kSide)
      prefetch({window.row(r + kSide), window.stride, later, window.columns});
    const Strided<T> rows = view({window.row(r), window.stride, height, window.columns}, staging);
    const int lanes = r < in_full_panels ? width : kSide;
    T* to = panels + (r - r % lanes) * window.columns + r % lanes;
    const int64_t dense = height == kSide && rows.stride == window.columns ? rows.stride : 0;
    if (dense == 2 || dense == 3) {
      dense == 2 ? unzip<T, 0, 1>(rows[0], lanes, to) : unzip<T, 0, 1, 2>(rows[0], lanes, to);
      continue;
    }
    for (int c = 0; c < window.columns; c += kSide) {
      const int length = window.columns - c;
      Pack<Vec<T>, kSide> square;
      JAXOPS_UNROLL
      for (int i = 0; i < kSide; ++i) square[i] = i < height ? load(rows[i] + c, length) : Vec<T>{};
      transpose<T>(square);
      JAXOPS_UNROLL
      for (int i = 0; i < kSide; ++i) {
        if (i < length) store(to + (c + i) * lanes, square[i]);
      }
    }
  }
}

template <class T>
void pack(const Window& window, int width, T* panels) {
  T staging[kMostFeatures];
  for (int r = 0; r < window.rows; ++r) {
    const T* row = view(window.row(r), window.columns, staging);
    for (int first = 0; first < window.columns; first += width) {
      T* to = panels + first * window.rows + r * width;
      const int length = std::min(width, window.columns - first);
      for (int c = 0; c < length; c += kLanes<T>) store(to + c, load(row + first + c, length - c));
    }
  }
}

template void pack_transposed(const Window&, int, float*);
template void pack_transposed(const Window&, int, double*);
template void pack(const Window&, int, float*);
template void pack(const Window&, int, double*);

}  // namespace jaxops::cpu
