#include "cpu/pairs/formulas/measure.h"

namespace jaxops::cpu {
namespace {

// Only the extremes of many sums can be in doubt. Neither of them ever becomes NaN.
template <class T>
struct Extremes {
  Vec<T> least = splat<Vec<T>>(1), most = least;

  template <int kWidth>
  JAXOPS_INLINE void take(Pack<Vec<T>, kWidth> state, int lanes = kLanes<T>) {
    for (int w = 0; w < kWidth; ++w) {
      const Vec<T> sums =
          lanes < kLanes<T> ? (lane_numbers<T>() < T(lanes) ? state[w] : 1) : state[w];
      least = min(sums, least), most = max(sums, most);
    }
  }
  JAXOPS_INLINE bool are_doubted(const Trust<T>& trust) const {
    return any(trust.doubts(Pack<Vec<T>, 2>{least, most}));
  }
};

// Calls put(place, state) for each vector of a tile.
template <int kRows, int kVectors, class Metric, class Put, class T = typename Metric::Scalar>
JAXOPS_INLINE void reduce_tile(const Metric& metric, const typename Measure<T>::Tile& tile,
                               Put put) {
  constexpr int kWidth = kVectors * kLanes<T>;
  Pack<Pack<StateOf<Metric, Vec<T>>, kVectors>, kRows> states{};
  // A step of one instruction has no time for a load of its own, so a row's vectors share one.
  constexpr int kSources = Metric::kCost == 1 ? 1 : kVectors;
  auto sources = broadcast_sources<kSources>(tile.x.first);
  const int64_t x_stride = tile.x.stride, stride = tile.stride;
  const T* scales = tile.scales;
  const T* y = tile.y;
  const auto take = [&](auto& into, int depth) __attribute__((always_inline)) {
    JAXOPS_UNROLL_TWICE
    for (const T* end = y + depth * kWidth; y != end; y += kWidth) {
      const Vec<T> scale = TakesWeights<Metric> ? splat<Vec<T>>(*scales++) : Vec<T>{};
      JAXOPS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        JAXOPS_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          // Metrics are symmetric, and only the subtrahend can be broadcast from memory.
          take_feature(metric, into[r][v], load(y + v * kLanes<T>),
                       broadcast(sources[v % kSources] + r * x_stride), scale);
        }
      }
      JAXOPS_UNROLL
      for (int v = 0; v < kSources; ++v) ++sources[v];
    }
  };
  if constexpr (kPlainTerms<Metric> == kDepth) {
    take(states, tile.depth);
  } else {  // Joining the runs takes at most 8 of the roundings that a GPU's lanes and parts do.
    for (int k = 0; k < tile.depth; k += kPlainTerms<Metric>) {
      decltype(states) run{};
      take(run, std::min(kPlainTerms<Metric>, tile.depth - k));
      JAXOPS_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i)
        Metric::merge(states[i / kVectors][i % kVectors], run[i / kVectors][i % kVectors]);
    }
  }
  JAXOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) put(r * stride + v * kLanes<T>, states[r][v]);
  }
}

template <int kRows, int kVectors, class Metric, class T = typename Metric::Scalar>
__attribute__((noinline)) void tile_of(const Metric metric, const typename Measure<T>::Tile& tile) {
  reduce_tile<kRows, kVectors>(metric, tile,
                               [out = tile.out](int64_t at, auto state)
                                   __attribute__((always_inline)) { out.set(at, state); });
}

// More chains hide the latency of a cheap step.
template <int kChains, class Metric, class T = typename Metric::Scalar>
StateOf<Metric> reduce_pair(const Metric& metric, const RowPair& rows) {
  constexpr int kStep = kLanes<T>, kRun = std::min(kDepth / 2, kPlainTerms<Metric>) * kStep;
  T staging[2][kRun];
  StateOf<Metric, Vec<T>> total{};
  Pack<StateOf<Metric, Vec<T>>, kChains> chains{};
  for (int64_t start = 0; start < rows.d; start += kRun) {
    const int length = std::min<int64_t>(kRun, rows.d - start);
    const T *a = view(rows.x + start, length, staging[0]),
            *b = view(rows.y + start, length, staging[1]);
    const auto take = [&](int chain, int k, int count) __attribute__((always_inline)) {
      Vec<T> weights{};
      if (TakesWeights<Metric>)
        weights = load(static_cast<const T*>(rows.weights.data) + start + k, count);
      take_feature(metric, chains[chain], load(a + k, count), load(b + k, count),
                   scale_of(metric, weights));
    };
    int k = 0;
    for (; kChains > 1 && k + kChains * kStep <= length; k += kChains * kStep) {
      JAXOPS_UNROLL
      for (int c = 0; c < kChains; ++c) take(c, k + c * kStep, kStep);
    }
    for (; k < length; k += kStep) take(0, k, length - k);
    JAXOPS_UNROLL
    for (int c = kChains - 1; c > 0; --c)
      Metric::merge(chains[c / 2], std::exchange(chains[c], {}));
    if (rows.d <= kRun) total = chains[0];
    if (rows.d > kRun) Metric::absorb(total, chains[0]);
  }
  return merge_lanes<T>(total, [](auto& state, auto other) { Metric::merge(state, other); });
}

template <class Metric>
const Metric& unweighted(const Metric& metric) {
  return metric;
}
template <class Metric, class Norm>
const Metric& unweighted(const Stretched<Metric, Norm>& metric) {
  return metric;
}

// `careful_distance` for a vector of pairs. Squares need only a power of two to stay in range.
template <class Metric, class T = typename Metric::Scalar>
JAXOPS_INLINE Vec<T> careful_lanes(const Metric& metric, int d, auto difference) {
  using V = Vec<T>;
  constexpr bool kSquares = !std::is_base_of_v<Minkowski<T>, Metric>;
  V widest{};
  for (int k = 0; k < d; ++k) widest = max_magnitude(widest, abs(difference(k)));
  const BitsOf<V> exponent =
      to_bits(min(widest, splat<V>(1 / Format<T>::kLeast))) & to_bits(infinity<T>());
  const V scale = kSquares ? bit_cast<V>(exponent) : widest;
  const V inverse = bit_cast<V>(2 * to_bits(T(1)) - exponent);
  StateOf<Metric, V> state{};
  for (int k = 0; k < d; ++k)
    metric.step(state, kSquares ? difference(k) * inverse : difference(k) / scale, V{});
  return (widest > 0) & is_finite(widest) ? metric.from_scaled(state[0], scale) : widest;
}

template <class Metric, class T = typename Metric::Scalar>
class MeasureOf final : public Measure<T> {
  static constexpr bool kCostly = Metric::kCost > kCostlyStep;
  static constexpr int kRows = kCostly ? 1 : kTileRows / Metric::kWidth;
  // Only the cheapest steps notice a second pass over their states.
  static constexpr bool kFinishesTiles = Metric::kCost <= 2;

 public:
  MeasureOf(const Metric& metric, int64_t d)
      : Measure<T>(metric, d, kRows, kFinishesTiles), metric_(metric) {}

  void scales(const T* weights, int count, T* to) const override {
    for (int k = 0; k < count; k += kLanes<T>)
      store(to + k, scale_of(metric_, load(weights + k, count - k)));
  }

  void tile(int height, int vectors, const typename Measure<T>::Tile& tile) const override {
    const auto run = vectors > 1
                         ? (height == kRows ? tile_of<kRows, kTileVectors, Metric>
                                            : tile_of<1, kTileVectors, Metric>)
                         : (height == kRows ? tile_of<kRows, 1, Metric> : tile_of<1, 1, Metric>);
    run(metric_, tile);
  }

  bool finish_tiles(typename Measure<T>::Tile tile, int count) const override {
    if constexpr (kFinishesTiles) {
      const Metric metric = metric_;
      Extremes<T> extremes;
      const auto finish = [&](int64_t at, auto state) __attribute__((always_inline)) {
        store(tile.out.first + at, metric.finish(state));
        if (MayDoubt<Metric>) extremes.take(state);
      };
      for (; count; --count, tile.y += kPanelWidth<T> * tile.depth) {
        reduce_tile<kRows, kTileVectors>(metric, tile, finish);
        tile.out.first += kPanelWidth<T>;
      }
      return MayDoubt<Metric> && extremes.are_doubted(this->trust);
    } else {
      return true;
    }
  }

  void matched(const T* x, const T* y, const T* weights, int depth, States<T> out) const override {
    StateOf<Metric, Vec<T>> state{};
    for (int k = 0; k < depth * kLanes<T>; k += kLanes<T>) {
      take_feature(metric_, state, load(x + k), load(y + k),
                   scale_of(metric_, TakesWeights<Metric> ? load(weights + k) : Vec<T>{}));
    }
    out.set(0, state);
  }

  void pair(const RowPair& rows, States<T> out) const override {
    const auto state = reduce_pair < kCostly || TakesWeights<Metric> ? 1 : 4 > (metric_, rows);
    for (int w = 0; w < Metric::kWidth; ++w) out.first[w * out.plane] = state[w];
  }

  bool finish(States<T> states, int count, T* distances) const override {
    const Metric metric = metric_;
    Extremes<T> extremes;
    const auto finish = [&](int p, int lanes) __attribute__((always_inline)) {
      auto state = states.template get<Metric::kWidth>(p);
      store(distances + p, metric.finish(state), lanes);
      if (MayDoubt<Metric>) extremes.take(state, lanes);
    };
    int p = 0;
    for (; p + kLanes<T> <= count; p += kLanes<T>) finish(p, kLanes<T>);
    if (p < count) finish(p, count - p);
    return MayDoubt<Metric> && extremes.are_doubted(this->trust);
  }

  T careful(const RowPair& rows) const override {
    if constexpr (MayDoubt<Metric>) {
      return careful_distance(metric_, [&](const auto& any) { return reduce_pair<1>(any, rows); });
    } else {
      return 0;
    }
  }

  void repair(const typename Measure<T>::Tile& tile, int count, bool zeros,
              T* distances) const override {
    if constexpr (SumOfPowers<Metric>) {
      const Metric metric = metric_;
      const Trust<T> trust = this->trust;
      const auto [x, y, scales, depth, states, _] = tile;
      const int in_full_panels = round_up(count, kLanes<T>) / kPanelWidth<T> * kPanelWidth<T>;
      for (int j = 0; j < count; j += kLanes<T>) {
        const Vec<T> sums = load(states.first + j);
        const auto doubted = trust.doubts(Pack<Vec<T>, 1>{sums}) & (sums != T(zeros ? -1 : 0));
        if (!any(doubted)) continue;
        const int width = j < in_full_panels ? kPanelWidth<T> : kLanes<T>;
        const T *a = x.first, *b = y + (j & -width) * depth + (j & (width - 1)), *s = scales;
        const Vec<T> found = careful_lanes(unweighted(metric), depth, [&](int k) {
          const Vec<T> difference = load(b + k * width) - a[k];
          return TakesWeights<Metric> ? difference * s[k] : difference;
        });
        store(distances + j, doubted ? found : load(distances + j, count - j), count - j);
      }
    }
  }

  T distance(const RowPair& rows) const override {
    T sums[Metric::kWidth];
    pair(rows, {sums, 1});
    StateOf<Metric> state;
    for (int w = 0; w < Metric::kWidth; ++w) state[w] = sums[w];
    return MayDoubt<Metric> && this->trust.doubts(state) ? careful(rows) : metric_.finish(state);
  }

 private:
  const Metric metric_;
};

}  // namespace

template <class T>
std::shared_ptr<const Measure<T>> Measure<T>::of(const MetricChoice& choice) {
  const Measure* measure = nullptr;
  visit_distance<T>(choice, [&]<class Metric>(const Metric& metric) {
    measure = new MeasureOf<Metric>(metric, choice.options.d);
  });
  return std::shared_ptr<const Measure>(measure);
}

template class Measure<float>;
template class Measure<double>;

}  // namespace jaxops::cpu
