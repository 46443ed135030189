// The register tile that adds a chunk's terms to Sums, where each is a pair's factor times a
// column.
#pragma once

#include <cstring>

#include "cpu/pairs/reducers/sums.h"
#include "ops/metrics/careful.h"
#include "ops/metrics/ratios.h"

namespace jaxops::cpu {

// Stands in for a metric, whose slope is the other row's value, or that minus the own row's.
template <bool kCentred>
struct Linear {
  static constexpr int kWeights = 1;

  template <class V>
  JAXOPS_INLINE V pull(V sum, Pack<V, 1> weights, V a, V b) const {
    return fma(weights[0], slope(a, b, V{}), sum);
  }
  template <class V>
  JAXOPS_INLINE V slope(V a, V b, V) const {
    return kCentred ? b - a : b;
  }
};

// sums[first + k] += factors[k] * (the sum over the rows j of g[j] slope(own[k], other[j][k]))
template <class T>
struct Pull {
  const T *g, *weights, *distances;  // Each is [j][width]; `weights` is what the metric makes of g.
  int rows, width;
  const T* own;  // [k][width]
  Strided<T> other;
  int64_t columns;
  const T* factors;  // Or null.
  Sums<T>& sums;
  int64_t first;

  template <class Metric>
  void run(const Metric& metric) const {
    static_assert(Metric::kWeights == 1);
    int64_t done = 0;
    if constexpr (kIsProduct<Metric>) done = multiply(metric);
    for (int lane = 0; lane < width; lane = after(lane)) {
      int64_t k = done;
      for (; k + kColumns <= columns; k += kColumns)
        cover<kColumns>(metric, {other.first + k, other.stride}, k, lane);
      for (; k < columns; ++k) cover<1>(metric, {other.first + k, other.stride}, k, lane);
    }
  }

 private:
  using V = Vec<T>;
  // A tile holds its own values as well as their sums.
  static constexpr int kColumns = 3;
  // A slope without the own row makes this a matrix product, whose tile has room for more sums.
  template <class Metric>
  static constexpr bool kIsProduct =
      std::is_same_v<Metric, Linear<false>> || std::is_same_v<Metric, Dot<T>>;

  // Takes the columns that fill a product's tiles, and returns their number. Those read a copy,
  // since rows that are a power of two apart evict each other from the first-level cache.
  template <class Metric>
  int64_t multiply(const Metric& metric) const {
    T copy[kBlockRows][kTileRows];
    int64_t k = 0;
    for (; k + kTileRows <= columns; k += kTileRows) {
      for (int j = 0; j < rows; ++j) std::memcpy(copy[j], other[j] + k, sizeof copy[j]);
      for (int lane = 0; lane < width; lane = after(lane))
        cover<kTileRows>(metric, {copy[0], kTileRows}, k, lane);
    }
    return k;
  }

  bool is_wide(int lane) const { return lane + kPanelWidth<T> <= width; }
  int after(int lane) const { return lane + (is_wide(lane) ? kPanelWidth<T> : kLanes<T>); }

  // `values` has the other rows from column k on.
  template <int kHeight, class Metric>
  JAXOPS_INLINE void cover(const Metric& metric, Strided<T> values, int64_t k, int lane) const {
    is_wide(lane) ? tile<kHeight, kTileVectors>(metric, values, k, lane)
                  : tile<kHeight, 1>(metric, values, k, lane);
  }

  template <int kHeight, int kVectors, class Metric>
  __attribute__((noinline)) void tile(const Metric metric, Strided<T> values, int64_t k,
                                      int lane) const {
    V totals[kHeight][kVectors];
    const T *b = values.first, *pairs = weights + lane;
    const int stride = width;
    // Zeros that the compiler can see would become a call of memset, which is slow to start.
    JAXOPS_UNROLL
    for (int i = 0; i < kHeight * kVectors; ++i)
      totals[i / kVectors][i % kVectors] = in_register(V{});
    for (int top = 0; top < rows; top += kPlainRows) {
      Pack<Pack<V, kVectors>, kHeight> terms{};
      JAXOPS_UNROLL_TWICE
      for (const T* end = pairs + std::min(kPlainRows, rows - top) * stride; pairs != end;
           b += values.stride, pairs += stride) {
        Pack<V, kVectors> of_pairs;
        JAXOPS_UNROLL
        for (int v = 0; v < kVectors; ++v) of_pairs[v] = load(pairs + v * kLanes<T>);
        JAXOPS_UNROLL
        for (int c = 0; c < kHeight; ++c) {
          JAXOPS_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            terms[c][v] =
                metric.pull(terms[c][v], {of_pairs[v]},
                            own_values<Metric>(k + c, lane + v * kLanes<T>), broadcast(b + c));
          }
        }
      }
      JAXOPS_UNROLL
      for (int i = 0; i < kHeight * kVectors; ++i)
        totals[i / kVectors][i % kVectors] += terms[i / kVectors][i % kVectors];
    }
    for (int c = 0; c < kHeight; ++c) {
      for (int v = 0; v < kVectors; ++v) add(metric, k + c, lane + v * kLanes<T>, totals[c][v]);
    }
  }

  template <class Metric>
  JAXOPS_INLINE V own_values(int64_t k, int lane) const {
    return kIsProduct<Metric> ? V{} : load(own + k * width + lane);
  }

  template <class Metric>
  JAXOPS_INLINE void add(const Metric& metric, int64_t k, int lane, V terms) const {
    if (any(~is_finite(terms))) [[unlikely]]
      terms = is_finite(terms) ? terms : careful_sum(metric, k, lane);
    sums.at(first + k, lane).add(factors ? terms * factors[k] : terms);
  }

  template <class Metric>
  __attribute__((noinline)) V careful_sum(const Metric& metric, int64_t k, int lane) const {
    Compensated<V> sum;
    for (int j = 0, at = lane; j < rows; ++j, at += width) {
      sum.add(careful_term(metric, load(g + at), own_values<Metric>(k, lane), splat<V>(other[j][k]),
                           load(distances + at)));
    }
    return sum.total;
  }
};

// sums[first + k] += the sum over j of g[j] (other[j][k] - own[k]), where `own` may be null.
template <class T>
void add_products(const T* g, int rows, int width, Strided<T> other, int64_t columns, Sums<T>& sums,
                  int64_t first, const T* own = nullptr) {
  const Pull<T> pull{g, g, g, rows, width, own, other, columns, nullptr, sums, first};
  own ? pull.run(Linear<true>{}) : pull.run(Linear<false>{});
}

}  // namespace jaxops::cpu
