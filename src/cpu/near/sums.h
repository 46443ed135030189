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
  static constexpr int kMostVectors = kPlainRows;  // Their totals are added plainly.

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

// The sums of one row's quad of values. A row gets its terms one at a time, however many they are.
// So reals are added at twice their precision: float32 as float64, and float64 with what each
// addition rounds away.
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
template <std::unsigned_integral Word>
struct QuadSum<Word> {
  Vec<Word, 16 / sizeof(Word)> total;

  JAXOPS_INLINE void add(const void* terms) {
    QuadSum other;
    std::memcpy(&other, terms, sizeof other), merge(other);
  }
  JAXOPS_INLINE void merge(const QuadSum& other) { total += other.total; }
  Word value(int c) const { return total[c]; }
};

// Of the values of one kind, which come in the lanes of T. The spare columns of a row's last quad
// take in whatever follows them.
template <class T, class Value>
class QuadSums {
  using V = Vec<T>;
  using Quad = QuadSum<Value>;
  static constexpr int kSize = Bundles<T>::kSize, kPerVector = Bundles<T>::kPerVector;

 public:
  QuadSums(int64_t rows, int64_t columns)
      : columns_(columns), quads_(ceil_div(columns, kSize)), sums_(allocate<Quad>(rows * quads_)) {}

  static int64_t bytes_per_row(int64_t columns) { return ceil_div(columns, kSize) * sizeof(Quad); }

  explicit operator bool() const { return columns_; }

  void clear(int64_t begin, int64_t end) { std::fill(row(begin), row(end), Quad{}); }

  void add_to_queries(const PackedValues<T>& values, const V* first, int64_t top) {
    const int32_t* const queries = values.block.queries + values.first_bundle;
    const int last = values.vectors - 1, bundles = values.vectors * kPerVector;
    // Then each addition would wait for the one before it.
    const bool has_one_query = queries[0] == queries[bundles - 1] &&
                               std::count(queries, queries + bundles, queries[0]) == bundles;
    V held{};
    for_squares(values, first, top, [&](int v, const auto& pairs, auto sum_of) JAXOPS_LAMBDA {
      V totals = plus(pairs[0], pairs[1]);
      if constexpr (kSize == 4) totals = plus(totals, plus(pairs[2], pairs[3]));
      if (has_one_query) {
        totals = held = v ? plus(held, totals) : totals;
        if (v < last) return;
      }
      const T* const terms = in_memory<T>(totals);
      JAXOPS_UNROLL
      for (int b = 0; b < kPerVector; ++b)
        sum_of(queries[v * kPerVector + b]).add(terms + b * kSize);
    });
  }

  void add_to_points(const PackedValues<T>& values, const V* first, int64_t top) {
    const int32_t* const points = values.block.points + values.first_bundle * kSize;
    for_squares(values, first, top, [&](int v, const auto& pairs, auto sum_of) JAXOPS_LAMBDA {
      const T* const terms = in_memory<T>(pairs);
      JAXOPS_UNROLL
      for (int i = 0; i < kLanes<T>; ++i)
        sum_of(points[v * kLanes<T> + i]).add(terms + i % kSize * kLanes<T> + i / kSize * kSize);
    });
  }

  void merge(int64_t into, int64_t other) {
    for (int64_t q = 0; q < quads_; ++q) row(into)[q].merge(row(other)[q]);
  }

  JAXOPS_INLINE void finish(int64_t from, const Operand& result, int64_t at) const {
    Value* const to = static_cast<Value*>(result.first.data) + at * result.stride;
    for (size_t c = 0; c < size_t(columns_); ++c) to[c] = row(from)[c / kSize].value(c % kSize);
  }

 private:
  Quad* row(int64_t number) const { return sums_.get() + number * quads_; }

  // Calls visit(vector, its quads by pair, a function from a place to its sum).
  JAXOPS_INLINE void for_squares(const PackedValues<T>& values, const V* first, int64_t top,
                                 auto visit) {
    const auto run = [&](auto quads) JAXOPS_LAMBDA {
      for (size_t q = 0; q < quads; ++q) {
        Quad* const sums = row(top) + q;
        const V* from = first + q * kSize;
        for (int v = 0, vectors = values.vectors; v < vectors; ++v, from += values.stride) {
          typename Bundles<T>::Square columns;
          JAXOPS_UNROLL
          for (int c = 0; c < kSize; ++c) columns[c] = from[c];
          visit(v, Bundles<T>::transposed(columns),
                [&](uint32_t place) -> Quad& { return sums[place * quads]; });
        }
      }
    };
    quads_ == 1 ? run(std::integral_constant<size_t, 1>{}) : run(size_t(quads_));
  }
  static JAXOPS_INLINE V plus(V a, V b) { return V(Vec<Value>(a) + Vec<Value>(b)); }

  const int64_t columns_, quads_;
  const std::shared_ptr<Quad[]> sums_;
};

template <class T>
class RowSums {
  using Reals = QuadSums<T, T>;
  using Integers = QuadSums<T, typename Format<T>::Bits>;

 public:
  RowSums(int64_t rows, ValueCounts counts)
      : reals_(rows, counts.reals), integers_(rows, counts.integers) {}

  static int64_t bytes_per_row(ValueCounts counts) {
    return Reals::bytes_per_row(counts.reals) + Integers::bytes_per_row(counts.integers);
  }

  void clear(int64_t begin, int64_t end) { reals_.clear(begin, end), integers_.clear(begin, end); }

  void add_to_queries(const PackedValues<T>& values, int64_t top) {
    reals_.add_to_queries(values, values.reals, top);
    if (integers_) integers_.add_to_queries(values, values.integers, top);
  }
  void add_to_points(const PackedValues<T>& values, int64_t top) {
    reals_.add_to_points(values, values.reals, top);
    if (integers_) integers_.add_to_points(values, values.integers, top);
  }

  void merge(int64_t row, int64_t other) { reals_.merge(row, other), integers_.merge(row, other); }

  JAXOPS_INLINE void finish(int64_t row, const SideResults& results, int64_t at,
                            const NearSearch<T>&) const {
    reals_.finish(row, results.values, at), integers_.finish(row, results.second, at);
  }

 private:
  Reals reals_;
  Integers integers_;
};

}  // namespace jaxops::cpu
