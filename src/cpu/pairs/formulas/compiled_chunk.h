// What the CPU's loops hand to a user's formula, which is compiled while the program runs.
#pragma once

#include "cpu/vector_types.h"
#include "ops/reducers/sum.h"

namespace jaxops::cpu {

// Of all pairs.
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
  Vec<T>* other_sums;  // [row][value], to which it adds.
  Sum<T>* deposits;
  T weight;  // Of the deposits.
};

// Within a radius: some vectors of pairs of one image, with a lane for each pair.
template <class T>
struct CompiledBlock {
  int vectors;
  const Vec<T>*own, *other;  // [vector][column], with the columns filled up to whole 16 bytes.
  const Vec<T>* present;     // [vector]: all bits are set in the lanes that have a pair.
  const T *parameters, *shift;
  Vec<T>* scratch;
  Vec<T>* out;     // [vector][value], but for the totals.
  Vec<T>* totals;  // Of all the vectors, lane by lane.
};

// Calls a formula's entry with the one of those that it takes.
JAXOPS_INLINE void call_compiled(const void* entry, const auto& work) {
  reinterpret_cast<void (*)(const void*)>(const_cast<void*>(entry))(&work);
}

}  // namespace jaxops::cpu
