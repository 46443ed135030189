// A problem's operands as matrices, in each of its batches.
#pragma once

#include <algorithm>
#include <array>

#include "common/array.h"
#include "problems/pairs.h"

namespace jaxops::cpu {

// A few columns of a few rows of a row-major matrix.
struct Window {
  Buffer first;
  int64_t stride;
  int rows, columns;

  Buffer row(int64_t r) const { return first + r * stride; }

  // Splits off up to `count` rows from the top.
  Window take_rows(int count) {
    const Window top{first, stride, std::min(count, rows), columns};
    first = row(top.rows), rows -= top.rows;
    return top;
  }
};

template <class T>
struct Strided {
  const T* first;
  int64_t stride;

  const T* operator[](int64_t r) const { return first + r * stride; }
};

struct Matrix {
  Buffer first;
  int64_t stride = 0;

  Buffer row(int64_t r) const { return first + r * stride; }
  Matrix from(int64_t r, int64_t c = 0) const { return {row(r) + c, stride}; }
  Window window(int64_t r, int rows, int64_t c, int columns) const {
    return {row(r) + c, stride, rows, columns};
  }
  int64_t index(int64_t r, int64_t c = 0) const {
    return first.dtype == DType::kInt64 ? as<int64_t>()[r][c] : as<int32_t>()[r][c];
  }
  template <class T>
  Strided<T> as() const {
    return {static_cast<const T*>(first.data), stride};
  }
};

// One of a problem's batches.
struct Batch {
  std::array<int64_t, kMostSlots> offsets{};

  Batch moved(const Axes& axes, int64_t index) const {
    Batch batch = *this;
    if (!axes.empty()) advance(axes, index, std::span(batch.offsets).first(axes[0].strides.size()));
    return batch;
  }
  Matrix operator[](const Operand& operand) const {
    return {operand.first + offsets[operand.slot], operand.stride};
  }
  template <class T>
  const T* start(const Operand& operand) const {
    return (*this)[operand].template as<T>().first;
  }
};

// Calls visit(i, batch) for `count` positions along the axes from `first` on. It divides only where
// the innermost axis starts over.
template <class Visit>
JAXOPS_INLINE void for_each_batch(const Batch& origin, const Axes& axes, int64_t first,
                                  int64_t count, Visit visit) {
  if (axes.empty() && count) return visit(0, origin);
  for (int64_t i = 0; i < count;) {
    const Axis& inner = axes.back();
    Batch batch = origin.moved(axes, first + i);
    for (const int64_t end = std::min(count, i + inner.size - (first + i) % inner.size); i < end;
         ++i) {
      visit(i, batch);
      for (size_t a = 0; a < inner.strides.size(); ++a) batch.offsets[a] += inner.strides[a];
    }
  }
}

}  // namespace jaxops::cpu
