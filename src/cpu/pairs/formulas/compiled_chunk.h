// What the CPU's loop hands to a user's formula, which is compiled while the program runs.
#pragma once

#include "ops/reducers/sum.h"

namespace jaxops::cpu {

template <class T>
struct CompiledChunk {
  int count, width, rows;  // Own rows, those rounded up to whole vectors, and other rows.
  const T* own;            // [column][width]
  const T* other;          // [row][column]
  const T* parameters;
  const T* pairs;  // A column's value for an own row and other row j is j * pair_stride further.
  int64_t pair_stride, pair_plane;
  T* scratch;
  // The sums over the rows as [value][width], or else all the values as [value][row][width].
  T* out;
  Sum<T>* deposits;

  // Within a radius, there is one vector of own rows, and the other rows are of one image.
  struct {
    const int32_t* indices;  // Of those rows.
    const uint32_t* lanes;   // For each, a bit for each own row that it is near.
    const T* shift;
  } within;
};

template <class T>
using CompiledEntry = void (*)(const CompiledChunk<T>& chunk);

}  // namespace jaxops::cpu
