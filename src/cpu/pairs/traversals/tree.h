// The traversal that visits the points within a radius, by way of their tree.
#pragma once

#include "cpu/pairs/shares.h"
#include "cpu/tree/group.h"

namespace jaxops::cpu {

// A vector of neighbouring queries.
template <class T>
struct GroupShare : Share {
  Group<T>& group;
};

// What Shares is to the other traversals. A task has many shares, and the points are never cut.
template <class T>
struct GroupShares {
  static constexpr int64_t parts = 1;

  std::shared_ptr<const Groups<T>> groups;

  int64_t tasks() const { return groups->tasks(); }
  int most_chunk_rows() const { return Hits<T>::kMost; }
  double vectors_of_pairs() const { return groups->vectors_of_pairs(); }

  void for_each(int64_t task, auto visit) const {
    groups->for_task(task, [&](Group<T>& group) {
      const int64_t row = group.place() - group.first;
      const Share share{group.batch, 0, group.count, kLanes<T>,     row,
                        0,           0, task,        group.queries, &group.images};
      visit(GroupShare<T>{share, group});
    });
  }
};

struct NearLeaves {
  bool has_labels;  // Whether chunks say which pair each is, by index and then by image.

  template <class T, class Reducer, class Take>
  void visit(const GroupShares<T>&, const GroupShare<T>& share, const Reducer&, Take take) const {
    Chunk chunk{share.batch, 0, 0, 0, share.width, false};
    share.group.find_within([&](const Hits<T>& hits) {
      int64_t labels[Hits<T>::kMost];
      for (int h = 0; has_labels && h < hits.count; ++h) labels[h] = hits.label(h);
      chunk.count = hits.count, chunk.rows = labels;
      chunk.near = {hits.indices, hits.lanes, hits.code};
      take(chunk);
      chunk.again = true;
    });
  }
};

}  // namespace jaxops::cpu
