// Means and variances, from one read of memory.
//
// Each tile sums d and d^2 in float64, where d is the difference from a pivot, and tiles are merged
// as by Chan, Golub and LeVeque. For float32 the pivot is a tile's first element, so the squares
// cancel by at most the tile's length, 2^10, for which float64 has bits to spare. Float64 has none,
// so its pivot is the mean of the tile, which is then read again from the cache.
#include "cpu/rows/numbers.h"

namespace jaxops::cpu {
namespace {

template <class T>
class MeanVar {
  using V = Vec<double>;
  static constexpr int kWidth = kLanes<double>, kChains = 4;
  static constexpr bool kWide = std::is_same_v<T, double>;

 public:
  static constexpr double kCost = kWide ? 3 : 1;
  // Longer tiles merge less often. In float64, each lane's plain sum may have only 16 terms.
  static constexpr int64_t kAlong = kWide ? 16 * kChains * kWidth : kMostTileSide;
  static constexpr int64_t kAcross = kWide ? 16 : kTileLines;

  struct State {
    double count, pivot;
    Running<T> offset;   // The mean minus the pivot, which has digits that the mean lacks.
    Running<T> squares;  // Of the differences from the mean.
    Running<T> total;
  };

  explicit MeanVar(const RowProblem& problem) : problem_(problem) {}

  static JAXOPS_INLINE void merge(State& earlier, const State& later) {
    if (earlier.count == 0) return void(earlier = later);
    const double gap =
        (later.pivot - earlier.pivot) + (later.offset.value() - earlier.offset.value());
    const double shift = gap * (later.count / (earlier.count + later.count));
    earlier.offset.add(shift);
    earlier.squares.add(later.squares.value() + gap * shift * earlier.count);
    earlier.total.add(later.total);
    earlier.count += later.count;
  }

  void absorb(const Tile& tile, State* states) const {
    tile.across ? across(tile, states) : along(tile, states);
  }

  void finish(const Sweep& sweep, const Strip& strip, State* states) const {
    const double count = double(problem_.pieces) * problem_.n;
    const double freedom = count > 0 && count > problem_.ddof ? count - problem_.ddof : NAN;
    T results[2][kMostTileSide];
    for (int64_t r = 0; r < strip.width; ++r) {
      const bool suspect = kWide && !is_finite(states[r].squares.value() + states[r].total.value());
      const double scale = suspect && redo_scaled(sweep, strip, r, states[r]) ? kScale : 1;
      results[0][r] = states[r].total.value() / count * scale;
      results[1][r] = max(0.0, states[r].squares.value()) / freedom * scale * scale;
    }
    Staging<T> out;
    for (int i = 0; i < 2; ++i) {
      out.write(problem_.results[i] + strip.result, strip.result_pitch, strip.width,
                [&](T* to) { std::copy_n(results[i], strip.width, to); });
    }
  }

 private:
  // Dividing by this keeps any sum of squares finite, and flushes only what such a sum cannot feel.
  static constexpr double kScale = 0x1p550;

  // The careful path, for float64 sums that overflowed. It gives up on a row that is not finite.
  bool redo_scaled(const Sweep& sweep, const Strip& strip, int64_t r, State& result) const {
    State state{};
    for (int64_t t = 0; t < sweep.tiles; ++t) {
      const Tile tile = sweep.tile(strip, t);
      for (int64_t i = 0; i < tile.length; ++i) {
        const T x =
            read_one<T>(problem_.operands[0] + (tile.first + r * tile.pitch + i * tile.step));
        if (!is_finite(x)) return false;
        merge(state, state_of(1, 1, x / kScale, 0, 0));
      }
    }
    result = state;
    return true;
  }

  // An infinite pivot would turn an infinite mean into NaN.
  template <class X>
  static JAXOPS_INLINE X usable(X pivot) {
    return is_finite(pivot) ? pivot : X{};
  }

  static JAXOPS_INLINE State state_of(double count, double share, double pivot, double sum,
                                      double squares) {
    State state{count, pivot, {}, {}, {}};
    state.offset.total = sum * share;
    state.squares.total = squares - sum * state.offset.total;
    state.total.total = count * pivot + sum;
    return state;
  }

  static JAXOPS_INLINE double sum_lanes(const V (&chains)[kChains]) {
    const Pack<V, 1> sums{(chains[0] + chains[1]) + (chains[2] + chains[3])};
    return merge_lanes<double>(sums, [](auto& into, auto other) { into[0] += other[0]; })[0];
  }

  void along(const Tile& tile, State* states) const {
    Staging<T> in;
    const double share = 1.0 / tile.length;
    for (int64_t r = 0; r < tile.width; ++r) {
      const T* x =
          in.read(problem_.operands[0] + (tile.first + r * tile.pitch), tile.step, tile.length);
      double pivot = x[0];
      if constexpr (kWide) {
        V sums[kChains] = {};
        for_vectors<kWidth, kChains>(tile.length, [&](int64_t i, int64_t count, int chain) {
          sums[chain] += load(x + i, count);
        });
        pivot = sum_lanes(sums) * share;
      }
      pivot = usable(pivot);
      V sums[kChains] = {}, squares[kChains] = {};
      for_vectors<kWidth, kChains>(tile.length, [&](int64_t i, int64_t count, int chain) {
        V d = load_wide(x + i, count) - pivot;
        if (count < kWidth) d = lane_numbers<int64_t>() < count ? d : V{};
        sums[chain] += d, squares[chain] = fma(d, d, squares[chain]);
      });
      merge(states[r], state_of(tile.length, share, pivot, sum_lanes(sums), sum_lanes(squares)));
    }
  }

  void across(const Tile& tile, State* states) const {
    Staging<T> in;
    alignas(64) double pivots[kMostTileSide], sums[kMostTileSide], squares[kMostTileSide];
    const int64_t width = tile.width, padded = round_up(width, kWidth);
    const auto for_lines = [&](int64_t lines, auto step) {
      for (int64_t line = 0; line < lines; ++line) {
        const T* x =
            in.read(problem_.operands[0] + (tile.first + line * tile.step), tile.pitch, width);
        for_vectors<kWidth>(
            width, [&](int64_t r, int64_t count, int) { step(r, load_wide(x + r, count)); });
      }
    };
    for (double* zeroed : {pivots, sums, squares}) std::fill_n(zeroed, padded, 0);

    const double share = 1.0 / tile.length;
    for_lines(kWide ? tile.length : 1,
              [&](int64_t r, V x) { store(pivots + r, load(pivots + r) + x); });
    for (int64_t r = 0; r < padded; r += kWidth) {
      store(pivots + r, usable(load(pivots + r) * (kWide ? share : 1)));
    }
    for_lines(tile.length, [&](int64_t r, V x) {
      const V d = x - load(pivots + r);
      store(sums + r, load(sums + r) + d);
      store(squares + r, fma(d, d, load(squares + r)));
    });
    for (int64_t r = 0; r < width; ++r) {
      merge(states[r], state_of(tile.length, share, pivots[r], sums[r], squares[r]));
    }
  }

  RowProblem problem_;
};

template <class T>
Job plan_moments(const RowProblem& problem) {
  return plan_reduction(Sweep(problem, MeanVar<T>::kAlong, MeanVar<T>::kAcross),
                        MeanVar<T>(problem));
}

}  // namespace

Job plan_mean_var(const RowProblem& problem) {
  return problem.results[0].dtype == DType::kFloat64 ? plan_moments<double>(problem)
                                                     : plan_moments<float>(problem);
}

}  // namespace jaxops::cpu
