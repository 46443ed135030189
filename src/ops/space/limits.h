// What decides whether a query meets a point, beside their distance: their segments and radii.
#pragma once

#include "common/bisect.h"
#include "ops/space/tree.h"

namespace jaxops {

// A value for each row, or one for all of them. Without an array, it is 0.
template <class Backend, class E>
struct PerRow {
  const E* values;
  bool varies;

  JAXOPS_INLINE E operator[](int row) const {
    return values ? Backend::read(values + (varies ? row : 0)) : 0;
  }
};

// The part of a tree that has one segment.
struct TreePart {
  int32_t segment;
  int box;         // The number of its lattice.
  Places regular;  // If the points' segments do not vary, all rows count as these.
  Places with_nan;
};

// Of one batch.
template <class Backend, class T>
struct Limits {
  PerRow<Backend, int32_t> query_segments, point_segments;
  PerRow<Backend, T> query_radii, point_radii;
  const T* node_radii;  // (entries): the greatest of their points' radii, if those vary.
  int boxes;

  // The radius, less any that depends on the point.
  JAXOPS_INLINE T radius_of(int query) const {
    return query_radii[query] + (point_radii.varies ? 0 : point_radii[0]);
  }

  JAXOPS_INLINE int box_of(int32_t segment) const {
    return segment > 0 && segment < boxes ? segment : 0;
  }

  // Only a search for the nearest needs the rows with NaN.
  JAXOPS_INLINE TreePart part_of(const Tree<T>& tree, int32_t segment, bool needs_nan) const {
    const int box = box_of(segment);
    if (!point_segments.varies)
      return {segment, box, {0, tree.m && point_segments[0] == segment ? tree.m : 0}, {}};
    const auto run = [&](int64_t kind) {
      const int64_t key = kind << 32 | uint32_t(segment);
      const int32_t begin = bisect(0, tree.m, [&](int64_t p) { return key_at(tree, p) < key; });
      return Places{
          begin, int32_t(bisect(begin, tree.m, [&](int64_t p) { return key_at(tree, p) <= key; }))};
    };
    return {segment, box, run(0), needs_nan ? run(1) : Places{}};
  }

 private:
  // These ascend.
  JAXOPS_INLINE int64_t key_at(const Tree<T>& tree, int64_t place) const {
    const int32_t index = Backend::read(tree.order + place);
    if (!tree.has(index)) return int64_t{2} << 32;
    const T first = Backend::read(tree.rows + place * tree.d);
    return int64_t{first != first} << 32 | uint32_t(point_segments[index]);
  }
};

}  // namespace jaxops
