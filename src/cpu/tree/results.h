// Where a search stores what it has found, in one batch.
#pragma once

#include "cpu/pairs/reducers/smallest.h"
#include "cpu/tree/group.h"
#include "cpu/tree/image_numbers.h"

namespace jaxops::cpu {

// A label is a point's index above the number of its image.
class SearchResults {
 public:
  SearchResults(const SearchProblem& problem, const Batch& batch, const Images& images)
      : numbers(images, batch.start<int32_t>(problem.space.basis), problem.d),
        query_wraps(batch.start<uint32_t>(problem.query_wraps)),
        point_wraps(batch.start<uint32_t>(problem.point_wraps)),
        indices(batch[problem.indices].first),
        shifts(static_cast<int32_t*>(batch[problem.shifts].first.data)),
        shift_columns(problem.point_wraps ? problem.d : 0),
        problem_(problem),
        batch_(batch) {}

  // The point that a query leaves out, or -1.
  int excluded(int query) const {
    const int64_t own = batch_[problem_.excluded].index(query);
    return own < 0 || own >= problem_.m ? -1 : own;
  }

  // In all, and in the basis of the results.
  JAXOPS_INLINE int shift(int64_t query, int64_t point, int image, int c) const {
    return numbers.shift(image, c) + query_wraps[query * shift_columns + c] -
           point_wraps[point * shift_columns + c];
  }

  void put_count(int query, int64_t count) const {
    put_index(batch_[problem_.counts].first, query, count);
  }

  // A query's k neighbours, from a row of `best`. Without `are_labels`, that has indices alone.
  template <class T>
  void put_neighbours(int query, Smallest<T>& best, int row, bool are_labels) const {
    T* distances = static_cast<T*>(batch_[problem_.distances].first.data);
    best.for_each(row, [&](int64_t slot, Candidate<T> entry) {
      const int64_t at = query * problem_.k + slot, point = entry.index >> (are_labels ? 32 : 0);
      distances[at] = entry.stored_value();
      put_index(indices, at, entry.is_missing() ? problem_.m : point);
      for (int c = 0; c < shift_columns; ++c)
        shifts[at * shift_columns + c] =
            entry.is_missing() ? 0 : shift(query, point, entry.index, c);
    });
  }

  ImageNumbers numbers;
  const uint32_t *const query_wraps, *const point_wraps;  // So that sums may wrap around.
  const Buffer indices;
  int32_t* const shifts;
  const int shift_columns;

 private:
  const SearchProblem& problem_;
  const Batch batch_;
};

// The stages that follow the groups', for a search within a radius.
template <class T>
Job list_near_pairs(const SearchProblem& problem, std::shared_ptr<const Groups<T>> groups);

}  // namespace jaxops::cpu
