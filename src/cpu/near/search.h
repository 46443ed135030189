// The search within a radius in one segment of one batch: by columns where they serve, or else by a
// tree.
#pragma once

#include <optional>
#include <span>

#include "cpu/near/block.h"
#include "cpu/near/columns.h"
#include "cpu/tree/group.h"

namespace jaxops::cpu {

// Which pairs are wanted. The last two need the queries to be the points.
enum class Meeting {
  kBothWays,
  kOnce,          // One of (i, j, shift) and (j, i, -shift), and no (i, i, 0).
  kOnceAndItself  // Those too, in blocks of their own.
};

template <class T>
class NearSearch {
 public:
  using Take = typename BlockPacker<T>::Take;

  // The groups' stages must have run before queries are looked at. By default, the segment is that
  // of the columns.
  NearSearch(const Groups<T>& groups, int64_t batch_number, std::optional<int32_t> segment = {});

  // Calls visit(a search, some of the queries) for each segment among them. What has to do with
  // images, or finds pairs, needs such a search.
  void for_segments(std::span<const Places> queries, auto visit) const {
    const auto& segments = limits.query_segments;
    if (segments.varies ? columns && groups.space().mutual : segments[0] == part.segment)
      return visit(*this, queries);
    for (const Places places : queries) {
      groups.for_segments(batch, places, [&](const Places run, int32_t segment) {
        visit(NearSearch(groups, batch_number, segment), std::span(&run, 1));
      });
    }
  }

  // The indices of the rows at some places.
  JAXOPS_INLINE int query(int place) const {
    return groups.space().mutual ? point(place) : queries_[place];
  }
  JAXOPS_INLINE int point(int place) const {
    return columns ? columns.index(place) : tree.unmasked(tree.order[place]);
  }
  JAXOPS_INLINE const T* position(int place) const {
    return batch.start<T>(groups.space().queries) + int64_t{query(place)} * tree.d;
  }

  JAXOPS_INLINE T radius_at(int place) const {
    return limits.query_radii.varies ? limits.radius_of(query(place)) : radius;
  }

  // Calls visit(pair, the index of its point) for all the lanes of a block's bundles.
  JAXOPS_INLINE void for_points(const NearBlock<T>& block, auto visit) const {
    const int count = block.bundles * block.kBundle;
    const int32_t* const order = columns ? columns.order : tree.order;
    const uint32_t last = tree.m - 1;  // A search finds no masked point.
    for (int pair = 0; pair < count; ++pair)
      visit(pair, std::min<uint32_t>(order[block.points[pair]], last));
  }
  // Likewise their distances, with the bits that measuring all pairs would give.
  void measure(const NearBlock<T>& block, T* distances) const;

  // Calls visit(code, offset) for each image that is searched.
  void for_images(Meeting meeting, auto visit) const {
    images.for_each(true, [&](int code) {
      if (meeting != Meeting::kBothWays && code < images.centre()) return;
      visit(code, offset_of(code).values);
    });
  }

  void find(std::span<const Places> queries, Meeting meeting, const Take& take) const;

  const Groups<T>& groups;
  const int64_t batch_number;
  const Batch batch;
  const Columns<T> columns;
  const Tree<T> tree;
  const Limits<VectorBackend<T>, T> limits;
  const TreePart part;
  const Images images;
  const T radius;  // The first query's.

 private:
  JAXOPS_INLINE Pack<T, kMostAxes> offset_of(int code) const {
    return groups.offset_of(images, code, batch, part.box);
  }
  TreePart part_of(std::optional<int32_t> segment) const;
  void by_columns(std::span<const Places> queries, Meeting meeting, BlockPacker<T>& packer) const;
  void by_tree(std::span<const Places> queries, Meeting meeting, BlockPacker<T>& packer) const;
  void diagonal(std::span<const Places> queries, BlockPacker<T>& packer) const;

  const typename Groups<T>::Order queries_;
};

}  // namespace jaxops::cpu
