// Running sums with a lane per own row, and the register tile that adds a chunk's terms to them.
#pragma once

#include "cpu/pairs/block.h"
#include "ops/careful.h"

namespace jaxops::cpu {

// Columns of the own rows, each laid along `width` lanes. Lanes without a row hold zeros.
template <class T>
class LaneColumns {
 public:
  LaneColumns(int64_t columns, int width)
      : columns_(columns), width_(width), values_(columns * width) {}

  T* operator[](int64_t column) { return values_.data() + column * width_; }
  const T* operator[](int64_t column) const { return values_.data() + column * width_; }

  void fill(Matrix from, int rows) {
    for (int64_t c = 0; c < columns_; c += kDepth) {
      pack_transposed(from.window(0, rows, c, std::min<int64_t>(kDepth, columns_ - c)), width_,
                      (*this)[c]);
    }
  }

 private:
  int64_t columns_;
  int width_;
  Aligned<T> values_;
};

template <class T>
struct LaneSums {
  LaneColumns<T> totals, rests;

  LaneSums(int64_t columns, int width) : totals(columns, width), rests(columns, width) {}

  JAXOPS_INLINE void add(int64_t column, int lane, Vec<T> terms) {
    Vec<T> total = load(totals[column] + lane), rest = load(rests[column] + lane) + terms;
    carry(total, rest);
    store(totals[column] + lane, total), store(rests[column] + lane, rest);
  }
  void scale(int64_t column, int lane, Vec<T> factor) {
    for (T* values : {totals[column] + lane, rests[column] + lane})
      store(values, load(values) * factor);
  }
};

// The sum over the rows j of keep(j, compute(j)). An exponential is too long for the processor to
// overlap with the next by itself, so four are computed before anything is stored.
template <class V, class Compute, class Keep>
JAXOPS_INLINE V sum_rows(int count, Compute compute, Keep keep) {
  V total{};
  int j = 0;
  for (; j + 4 <= count; j += 4) {
    const Pack<V, 4> values{compute(j), compute(j + 1), compute(j + 2), compute(j + 3)};
    total += (keep(j, values[0]) + keep(j + 1, values[1])) +
             (keep(j + 2, values[2]) + keep(j + 3, values[3]));
  }
  for (; j < count; ++j) total += keep(j, compute(j));
  return total;
}

// Stands in for a metric, to make a pull the plain product of the pairs' g and the other rows.
struct Linear {
  static constexpr int kWeights = 1;

  template <class V>
  JAXOPS_INLINE V pull(V sum, Pack<V, 1> weights, V, V b) const {
    return fma(weights[0], b, sum);
  }
  template <class V>
  JAXOPS_INLINE V slope(V, V b, V) const {
    return b;
  }
};

// sums[first + k] += factors[k] * (the sum over the chunk's rows j of g[j] slope(own[k],
// other[j][k]))
template <class T>
struct Pull {
  const T *g, *weights, *distances;  // Each is [j][width]; `weights` is what the metric makes of g.
  int rows, width;
  const T* own;  // [k][width]
  Rows<T> other;
  int64_t columns;
  const T* factors;  // Or null.
  LaneSums<T>& sums;
  int64_t first;

  template <class Metric>
  void run(const Metric& metric) const {
    static_assert(Metric::kWeights == 1);
    for (int lane = 0, step; lane < width; lane += step) {
      const bool wide = lane + kPanelWidth<T> <= width;
      step = wide ? kPanelWidth<T> : kLanes<T>;
      int64_t k = 0;
      for (; k + kColumns <= columns; k += kColumns)
        wide ? tile<kColumns, kTileVectors>(metric, k, lane) : tile<kColumns, 1>(metric, k, lane);
      for (; k < columns; ++k)
        wide ? tile<1, kTileVectors>(metric, k, lane) : tile<1, 1>(metric, k, lane);
    }
  }

 private:
  // A tile holds its own values as well as their sums.
  static constexpr int kColumns = 3;

  template <int kHeight, int kVectors, class Metric>
  __attribute__((noinline)) void tile(const Metric metric, int64_t k, int lane) const {
    Pack<Pack<Vec<T>, kVectors>, kHeight> terms{};
    const T *a = own + k * width + lane, *b = other.first + k;
    for (int j = 0; j < rows; ++j, b += other.stride) {
      JAXOPS_UNROLL
      for (int c = 0; c < kHeight; ++c) {
        JAXOPS_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          terms[c][v] =
              metric.pull(terms[c][v], {load(weights + j * width + lane + v * kLanes<T>)},
                          own_values(metric, a + c * width + v * kLanes<T>), splat<Vec<T>>(b[c]));
        }
      }
    }
    JAXOPS_UNROLL
    for (int c = 0; c < kHeight; ++c) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) add(metric, k + c, lane + v * kLanes<T>, terms[c][v]);
    }
  }

  template <class Metric>
  static JAXOPS_INLINE Vec<T> own_values(const Metric&, const T* from) {
    return std::is_same_v<Metric, Linear> ? Vec<T>{} : load(from);
  }

  template <class Metric>
  __attribute__((noinline)) void add(const Metric& metric, int64_t k, int lane,
                                     Vec<T> terms) const {
    if (any(~is_finite(terms))) [[unlikely]] {
      Vec<T> careful{};
      for (int j = 0, at = lane; j < rows; ++j, at += width) {
        careful += careful_term(metric, load(g + at), own_values(metric, own + k * width + lane),
                                splat<Vec<T>>(other[j][k]), load(distances + at));
      }
      terms = is_finite(terms) ? terms : careful;
    }
    sums.add(first + k, lane, factors ? terms * factors[k] : terms);
  }
};

// sums[first + k] += the sum over j of g[j] other[j][k]
template <class T>
void add_products(const T* g, int rows, int width, Rows<T> other, int64_t columns,
                  LaneSums<T>& sums, int64_t first) {
  Pull<T>{g, g, g, rows, width, sums.totals[first], other, columns, nullptr, sums, first}.run(
      Linear{});
}

}  // namespace jaxops::cpu
