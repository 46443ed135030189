// A k-d tree whose shape depends on the number of points alone. Programs store it, so it is fixed.
//
// The rows are in the tree's order, and each kLeafRows of them are a leaf. A node is a run of
// leaves, and its first child takes the greatest power of two that leaves the second some. So
// exactly one node splits just ahead of leaf s, and entries 2 s and 2 s + 1 describe its children.
// Entry 0 describes the root.
#pragma once

#include "common/portable.h"

namespace jaxops {

inline constexpr int kLeafRows = 8, kMostAxes = 8;
inline constexpr int32_t kNoIndex = 0x7fffffff;

// A run of places. A place is a row's number in the order in which a search has its side.
struct Places {
  int32_t begin, end;
};

template <class T>
struct Tree {
  // (m, d). Those with NaN come last, and after them the masked ones. With segments, the rows of
  // the first two kinds are each sorted by segment.
  const T* rows;
  const int32_t* order;  // (m): each row's index, or its complement if the row is masked.
  // (entries, 2, d): the least and the greatest coordinates of the rows without NaN. With no such
  // row, they are inf and -inf.
  const T* boxes;
  const int32_t* firsts;  // (entries): the least index of a row that is not masked, or kNoIndex.
  int m, d;

  // Users carry trees around, so no index that is read from one is trusted.
  JAXOPS_INLINE bool has(int32_t index) const { return uint32_t(index) < uint32_t(m); }
  JAXOPS_INLINE int unmasked(int32_t index) const {
    return has(index) ? index : has(~index) ? ~index : 0;
  }
};

// The leaf ahead of which a node of several leaves splits.
JAXOPS_INLINE int split_of(int begin, int end) {
#ifdef __CUDA_ARCH__
  return begin + (1 << (31 - __clz(end - begin - 1)));
#else
  return begin + (1 << (31 - __builtin_clz(end - begin - 1)));
#endif
}

}  // namespace jaxops
