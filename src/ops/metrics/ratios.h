// Metrics that depend on the rows' own sizes, and not only on their differences.
#pragma once

#include "ops/metrics/metric.h"

namespace jaxops {

// -sum a b
template <class T>
struct Dot : Additive<T> {
  using Additive<T>::Additive;
  static constexpr std::string_view kNames[] = {"dot"};
  static constexpr int kWeights = 1, kCost = 1;

  template <class V>
  JAXOPS_INLINE void step(Pack<V, 1>& state, V a, V b) const {
    state[0] = fma(a, b, state[0]);
  }
  template <class V>
  static JAXOPS_INLINE V finish(Pack<V, 1> state) {
    return 0 - state[0];
  }
  template <class V>
  JAXOPS_INLINE Pack<V, 1> weigh(V g, V) const {
    return {-g};
  }
  template <class V>
  JAXOPS_INLINE V pull(V sum, Pack<V, 1> weights, V, V b) const {
    return fma(weights[0], b, sum);
  }
  template <class V>
  JAXOPS_INLINE V slope(V, V b, V) const {
    return -b;
  }
};

// A derivative that costs too much for a fast form to matter, from Self::slope. A NaN or a zero
// cotangent sends it down the careful path like any other.
template <class Self>
struct PlainPull {
  static constexpr int kWeights = 2;

  template <class V>
  JAXOPS_INLINE Pack<V, 2> weigh(V g, V distance) const {
    return {g, distance};
  }
  template <class V>
  JAXOPS_INLINE V pull(V sum, Pack<V, 2> weights, V a, V b) const {
    return fma(weights[0], static_cast<const Self*>(this)->slope(a, b, weights[1]), sum);
  }
};

// sum |a - b| / (|a| + |b|), where 0 / 0 is 0.
template <class T>
struct Canberra : Additive<T>, PlainPull<Canberra<T>> {
  using Additive<T>::Additive;
  static constexpr std::string_view kNames[] = {"canberra"};
  static constexpr int kCost = 14;

  template <class V>
  static JAXOPS_INLINE V term(V a, V b) {
    const V half = abs(a) + abs(b) > 1 ? splat<V>(0.5) : splat<V>(1);  // Against overflow.
    a *= half, b *= half;
    return abs(a - b) / max(splat<V>(Format<T>::kLeast), abs(a) + abs(b));
  }
  template <class V>
  JAXOPS_INLINE void step(Pack<V, 1>& state, V a, V b) const {
    state[0] += term(a, b);
  }
  // Where the signs differ, the term is 1 and this is exactly 0.
  template <class V>
  JAXOPS_INLINE V slope(V a, V b, V) const {
    const V inverse = 1 / max(splat<V>(Format<T>::kLeast), abs(a) + abs(b));
    return sign(a - b) * (abs(b) * inverse + sign(a) * b * inverse) * inverse;
  }
};

// sum |a - b| / sum |a + b|, and 0 for equal rows. The slope leaves out a division by the second
// sum, which the caller applies to the cotangent.
template <class T>
struct BrayCurtis : Additive<T, 2>, PlainPull<BrayCurtis<T>> {
  using Additive<T, 2>::Additive;
  static constexpr std::string_view kNames[] = {"braycurtis"};
  static constexpr int kCost = 6;
  static constexpr bool kScaleFree = true;

  template <class V>
  JAXOPS_INLINE void step(Pack<V, 2>& state, V a, V b) const {
    state[0] += abs(a - b), state[1] += abs(a + b);
  }
  template <class V>
  static JAXOPS_INLINE V finish(Pack<V, 2> state) {
    return state[0] == 0 ? V{} : state[0] / state[1];
  }
  template <class V>
  JAXOPS_INLINE V slope(V a, V b, V distance) const {
    return sign(a - b) - distance * sign(a + b);
  }
};

// sqrt(sum (a log(a / c) + b log(b / c)) / 2) with c = (a + b) / 2, for rows that sum to 1.
template <class T>
struct JensenShannon : Additive<T>, PlainPull<JensenShannon<T>> {
  using Additive<T>::Additive;
  static constexpr std::string_view kNames[] = {"jensenshannon"};
  static constexpr int kCost = 64;

  // With t = (a - b) / (a + b), the two logarithms cancel as t goes to 0. Their sum is then
  // c t^2 (1 + t^2 / 6 + ...), whose k-th coefficient is 1 / (k (2 k - 1)).
  template <class V>
  JAXOPS_INLINE void step(Pack<V, 1>& state, V a, V b) const {
    constexpr int kTerms = sizeof(T) == 4 ? 6 : 15;
    const V inverse = inverse_mean(a, b), t = (a - b) * inverse / 2, z = t * t;
    V series{};
    JAXOPS_UNROLL
    for (int k = kTerms; k > 0; --k) series = fma(series, z, splat<V>(T(1.0 / (k * (2 * k - 1)))));
    const V apart = a * log(a * inverse) + b * log(b * inverse);
    state[0] += z < kClose * kClose ? (a - b) * t * series / 2 : apart;
  }
  template <class V>
  static JAXOPS_INLINE V finish(Pack<V, 1> state) {
    return sqrt(state[0] / 2);
  }
  // At a = 0 the slope is infinite, and is taken as 0, like that of a norm with p < 1.
  template <class V>
  JAXOPS_INLINE V slope(V a, V b, V distance) const {
    const V inverse = inverse_mean(a, b), t = (a - b) * inverse / 2;
    const V logarithm = abs(t) < kClose ? t * log1p_ratio(t) : log(a * inverse);
    return distance == 0 ? V{} : (a == 0 ? V{} : logarithm) / (4 * distance);
  }

 private:
  static constexpr T kClose = T(1) / 3;

  template <class V>
  static JAXOPS_INLINE V inverse_mean(V a, V b) {
    return 2 / max(splat<V>(Format<T>::kLeast), a + b);
  }
  // Finite at 0.
  template <class V>
  static JAXOPS_INLINE V log(V x) {
    const Log2<V> parts = log2_parts(abs(x));
    return (parts.whole + parts.fraction) * T(kLn2);
  }
};

}  // namespace jaxops
