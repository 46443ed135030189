// Copies of matrices, in the compute type and in the order that a register tile reads them.
#pragma once

#include <algorithm>
#include <vector>

#include "common/array.h"
#include "cpu/batch.h"
#include "cpu/convert.h"
#include "cpu/vector.h"

namespace jaxops::cpu {

// The number of terms that a tile sums before the total takes them over with compensation. The
// error bound is this many roundings; a smaller number costs more passes over the totals.
inline constexpr int kDepth = 128;

// A metric's step of more instructions than this needs the registers itself, and a tile of one row.
inline constexpr int kCostlyStep = 8;

// Zeros, on a vector's boundary.
template <class T>
class Aligned {
 public:
  explicit Aligned(int64_t size) : vectors_(ceil_div(size, kLanes<T>)) {}

  T* data() { return reinterpret_cast<T*>(vectors_.data()); }
  const T* data() const { return reinterpret_cast<const T*>(vectors_.data()); }
  T& operator[](int64_t i) { return data()[i]; }

 private:
  struct alignas(kVectorBytes) Vector {
    T values[kLanes<T>];
  };
  std::vector<Vector> vectors_;
};

// Asks for a window's cache lines. Its rows are too short for the processor to foresee them.
JAXOPS_INLINE void prefetch(const Window& window) {
  constexpr int kLine = 64, kToSecondLevel = 2;
  const int bytes = window.columns * size_of(window.first.dtype);
  for (int r = 0; r < window.rows; ++r) {
    const char* row = static_cast<const char*>(window.row(r).data);
    for (int i = 0; i < bytes; i += kLine) __builtin_prefetch(row + i, 0, kToSecondLevel);
  }
}

// Calls visit(offset in the matrix, offset in a compact copy, length) for each contiguous run.
template <class Visit>
JAXOPS_INLINE void for_each_run(int rows, int columns, int64_t stride, Visit visit) {
  if (columns == stride) columns *= rows, rows = 1;
  for (int r = 0; r < rows; ++r) visit(r * stride, r * columns, columns);
}

// The window as T: in place where it is of that type, and otherwise converted into `staging`.
template <class T>
JAXOPS_INLINE Strided<T> view(const Window& window, T* staging) {
  if (window.first.dtype == kDTypeOf<T>) {
    return {static_cast<const T*>(window.first.data), window.stride};
  }
  for_each_run(window.rows, window.columns, window.stride, [&](int64_t from, int to, int length) {
    read(window.first + from, length, staging + to);
  });
  return {staging, window.columns};
}

// Both packings make panels of `width` lanes, a multiple of a vector's, and pad the last vector
// with zeros, so that a tile has no edges.

// Lanes run down the window: element (r, c) goes to [r / width][c][r % width]. Vectors that fill no
// panel are each a panel of their own, which keeps them dense in the cache. Unless it is of type
// T, the window may have only kDepth columns.
template <class T>
void pack_transposed(const Window& window, int width, T* panels);

// Lanes run along the window: element (r, c) goes to [c / width][r][c % width]. It may have
// kMostFeatures columns.
inline constexpr int kMostFeatures = 256;
template <class T>
void pack(const Window& window, int width, T* panels);

}  // namespace jaxops::cpu
