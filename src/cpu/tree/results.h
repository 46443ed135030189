// Where a search stores what it has found, in one batch.
#pragma once

#include "cpu/pairs/reducers/smallest.h"
#include "cpu/tree/group.h"
#include "cpu/tree/image_numbers.h"

namespace jaxops::cpu {

// A label is a point's index above the number of its image.
class SearchResults {
 public:
  SearchResults(const SearchProblem& problem, const Batch& batch, const Images& images, int box)
      : numbers(images, batch[problem.space.basis].as<int32_t>()[box], problem.d),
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

  // Those of some pairs of one query, from the results' place `first` on.
  void put_shifts(int64_t first, int64_t query, int64_t count, auto point_of, auto image_of) const {
    const auto put = [&](auto d) {
      uint32_t of_query[kMostAxes];
      std::copy_n(query_wraps + query * d, int{d}, of_query);
      numbers.with_shifts([&, to = shifts + first * d, all = point_wraps](auto shift_of) mutable {
        for (int64_t s = 0; s < count; ++s, to += d) {
          const uint32_t* const wraps = all + int64_t{point_of(s)} * d;
          const int image = image_of(s);
          for (int c = 0; c < d; ++c) to[c] = shift_of(image, c) + of_query[c] - wraps[c];
        }
      });
    };
    if (shift_columns == 3) return put(std::integral_constant<int, 3>{});
    if (shift_columns) put(shift_columns);
  }

  // Calls put(the elements of some indices) with their own type.
  static JAXOPS_INLINE void with_indices(Buffer buffer, auto put) {
    buffer.dtype == DType::kInt64 ? put(static_cast<int64_t*>(buffer.data))
                                  : put(static_cast<int32_t*>(buffer.data));
  }

  // A query's k neighbours, from a row of `best`. Without `are_labels`, that has indices alone.
  template <class T>
  void put_neighbours(int query, Smallest<T>& best, int row, bool are_labels) const {
    const int64_t k = problem_.k, first = query * k;
    T* const distances = static_cast<T*>(batch_[problem_.distances].first.data) + first;
    if (!are_labels) {
      return best.for_each(row, [&](int64_t s, Candidate<T> entry) {
        distances[s] = entry.stored_value();
        put_index(indices, first + s, entry.stored_index(problem_.m));
      });
    }
    const std::span<const Candidate<T>> found = best.sorted_pool(row);
    const int64_t count = std::min<int64_t>(found.size(), k);
    const auto point_of = [=](int64_t s) { return found[s].index >> 32; };
    with_indices(indices + first, [&](auto* points) {
      for (int64_t s = 0; s < count; ++s)
        distances[s] = found[s].stored_value(), points[s] = point_of(s);
      std::fill(points + count, points + k, problem_.m);
    });
    std::fill(distances + count, distances + k, infinity<T>());
    put_shifts(first, query, count, point_of, [=](int64_t s) { return int(found[s].index); });
    std::fill_n(shifts + (first + count) * shift_columns, (k - count) * shift_columns, 0);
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
