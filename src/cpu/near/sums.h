// The sum of the values of packed pairs. Like the reducers of extremes.h, it keeps a state for
// every row of a side.
//
//   clear(begin, end)                 starts the states of some rows
//   add_to_queries(values, top)       adds each value to its pair's query, whose row is `top` on
//   add_to_points(values, top)        likewise
//   merge(row, other)                 takes another row's state into one
//   finish(row, results, at)          stores a state in row `at` of the results
#pragma once

#include "cpu/convert.h"
#include "cpu/memory.h"
#include "cpu/near/bundles.h"
#include "cpu/near/search.h"
#include "ops/reducers/sum.h"

namespace jaxops::cpu {

// One side's values, for some whole vectors of a block's pairs.
template <class T>
struct PackedValues {
  const NearSearch<T>& search;
  const NearBlock<T>& block;
  int first_bundle, vectors;
  const Vec<T>*reals, *integers;
  int64_t stride;  // From one vector's values to the next one's.

  // Of a vector's lanes: the places of one side's rows.
  template <bool kOfQueries>
  JAXOPS_INLINE auto places(int vector) const {
    const int bundle = first_bundle + vector * block.kBundlesPerVector;
    const int32_t* first =
        kOfQueries ? block.queries + bundle : block.points + bundle * block.kBundle;
    return [first](unsigned lane) JAXOPS_LAMBDA -> uint32_t {
      return first[kOfQueries ? lane / NearBlock<T>::kBundle : lane];
    };
  }

  // Calls visit(query, point, a function from a column of `values` to the pair's element).
  JAXOPS_INLINE void for_each_pair(const Vec<T>* values, auto visit) const {
    block.for_each_pair(first_bundle, vectors * block.kBundlesPerVector, [&](int bundle, int pair) {
      const unsigned at = pair - first_bundle * block.kBundle;
      const T* first =
          reinterpret_cast<const T*>(values + at / kLanes<T> * stride) + at % kLanes<T>;
      visit(block.queries[bundle], block.points[pair],
            [first](int64_t c) { return first[c * kLanes<T>]; });
    });
  }
};

// A row gets its terms one at a time, however many they are. So they are added at twice their
// precision: a quad of float32 as float64, and one of float64 with what each addition rounds away.
template <class T>
struct QuadSum;

template <>
struct alignas(32) QuadSum<float> {
  double total[4];

  JAXOPS_INLINE void add(const float* terms) { add_four(total, terms); }
  void merge(const QuadSum& other) {
    for (int c = 0; c < 4; ++c) total[c] += other.total[c];
  }
  float value(int c) const { return total[c]; }
};

template <>
struct alignas(32) QuadSum<double> {
  Vec<double, 2> total, rest;

  JAXOPS_INLINE void add(const double* terms) {
    const Vec<double, 2> term{terms[0], terms[1]}, sum = total + term, of_term = sum - total;
    rest += (total - (sum - of_term)) + (term - of_term), total = sum;
  }
  void merge(const QuadSum& other) {
    const double terms[] = {other.total[0], other.total[1]};
    add(terms), rest += other.rest;
  }
  double value(int c) const { return is_finite(rest[c]) ? total[c] + rest[c] : total[c]; }
};

// Integers wrap around.
template <class T>
class RowSums {
  using V = Vec<T>;
  using Word = typename Format<T>::Bits;
  static constexpr int kSize = Bundles<T>::kSize, kPerVector = Bundles<T>::kPerVector;

 public:
  RowSums(int64_t rows, ValueCounts counts)
      : counts_(counts),
        quads_(ceil_div(counts.reals, kSize)),
        reals_(allocate<QuadSum<T>>(rows * quads_)),
        integers_(allocate<Word>(rows * counts.integers)) {}

  static int64_t bytes_per_row(ValueCounts counts) {
    return ceil_div(counts.reals, kSize) * sizeof(QuadSum<T>) + counts.integers * sizeof(Word);
  }

  void clear(int64_t begin, int64_t end) {
    std::fill(reals_.get() + begin * quads_, reals_.get() + end * quads_, QuadSum<T>{});
    std::fill(integers(begin), integers(end), 0);
  }

  void add_to_queries(const PackedValues<T>& values, int64_t top) {
    const int32_t* queries = values.block.queries + values.first_bundle;
    for_squares(values, top, [&](int v, const auto& pairs, auto sum_of) JAXOPS_LAMBDA {
      V totals = pairs[0] + pairs[1];
      if constexpr (kSize == 4) totals += pairs[2] + pairs[3];
      const T* terms = in_memory<T>(totals);
      JAXOPS_UNROLL
      for (int b = 0; b < kPerVector; ++b)
        sum_of(queries[v * kPerVector + b]).add(terms + b * kSize);
    });
    add_integers(values, [&](int query, int) { return top + query; });
  }

  void add_to_points(const PackedValues<T>& values, int64_t top) {
    const int32_t* points = values.block.points + values.first_bundle * kSize;
    for_squares(values, top, [&](int v, const auto& pairs, auto sum_of) JAXOPS_LAMBDA {
      const T* terms = in_memory<T>(pairs);
      JAXOPS_UNROLL
      for (int i = 0; i < kLanes<T>; ++i)
        sum_of(points[v * kLanes<T> + i]).add(terms + i % kSize * kLanes<T> + i / kSize * kSize);
    });
    add_integers(values, [&](int, int point) { return top + point; });
  }

  void merge(int64_t row, int64_t other) {
    for (int64_t q = 0; q < quads_; ++q) reals_[row * quads_ + q].merge(reals_[other * quads_ + q]);
    for (int64_t c = 0; c < counts_.integers; ++c) integers(row)[c] += integers(other)[c];
  }

  JAXOPS_INLINE void finish(int64_t row, const SideResults& results, int64_t at,
                            const NearSearch<T>&) const {
    T* const to = static_cast<T*>(results.values.first.data) + at * results.values.stride;
    Word* const words = static_cast<Word*>(results.second.first.data) + at * results.second.stride;
    for (size_t c = 0; c < size_t(counts_.reals); ++c)
      to[c] = reals_[row * quads_ + c / kSize].value(c % kSize);
    std::copy_n(integers(row), counts_.integers, words);
  }

 private:
  Word* integers(int64_t row) const { return integers_.get() + row * counts_.integers; }

  // Calls visit(vector, its quads by pair, a function from a place to its sum). The last quad's
  // spare columns take in whatever follows the values.
  JAXOPS_INLINE void for_squares(const PackedValues<T>& values, int64_t top, auto visit) {
    const auto run = [&](auto quads) JAXOPS_LAMBDA {
      for (size_t q = 0; q < quads; ++q) {
        QuadSum<T>* const sums = reals_.get() + top * quads + q;
        const V* from = values.reals + q * kSize;
        for (int v = 0, vectors = values.vectors; v < vectors; ++v, from += values.stride) {
          typename Bundles<T>::Square columns;
          JAXOPS_UNROLL
          for (int c = 0; c < kSize; ++c) columns[c] = from[c];
          visit(v, Bundles<T>::transposed(columns),
                [&](uint32_t place) -> QuadSum<T>& { return sums[place * quads]; });
        }
      }
    };
    quads_ == 1 ? run(std::integral_constant<size_t, 1>{}) : run(size_t(quads_));
  }

  void add_integers(const PackedValues<T>& values, auto row_of) {
    if (counts_.integers == 0) return;
    values.for_each_pair(values.integers, [&](int query, int point, auto value) {
      Word* const sums = integers(row_of(query, point));
      for (int64_t c = 0; c < counts_.integers; ++c) sums[c] += to_bits(value(c));
    });
  }

  const ValueCounts counts_;
  const int64_t quads_;
  const std::shared_ptr<QuadSum<T>[]> reals_;
  const std::shared_ptr<Word[]> integers_;
};

}  // namespace jaxops::cpu
