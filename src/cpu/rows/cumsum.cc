// Cumulative sums. A row that is cut into parts is read twice: for their totals, and for the scan.
#include "cpu/rows/numbers.h"

namespace jaxops::cpu {
namespace {

template <class T>
class Cumsum {
 public:
  static constexpr double kCost = 1;
  using State = Running<T>;

  explicit Cumsum(const RowProblem& problem)
      : operand_(problem.operands[0]), result_(problem.results[0]) {}

  void absorb(const Tile& tile, State* states) const {
    tile.across ? across(tile, states, false) : total_along(tile, states);
  }
  void scan(const Tile& tile, State* states) const {
    if (tile.has_short_rows()) return scan_short_rows(tile, states);
    tile.across ? across(tile, states, true) : scan_along(tile, states);
  }

 private:
  using V = Vec<Wide<T>>;
  using Sums = Running<T, V>;
  static constexpr int kWidth = kLanes<Wide<T>>, kChains = 4;
  static constexpr bool kCompensated = std::is_same_v<T, double>;

  static JAXOPS_INLINE State lane(const Sums& sums, int i) {
    State state;
    state.total = sums.total[i];
    if constexpr (kCompensated) state.rest = sums.rest[i];
    return state;
  }
  static JAXOPS_INLINE void set_lane(Sums& sums, int i, const State& state) {
    sums.total[i] = state.total;
    if constexpr (kCompensated) sums.rest[i] = state.rest;
  }

  // Each lane becomes the sum of those up to it.
  template <int kShift = 1>
  static JAXOPS_INLINE V prefix(V v) {
    if constexpr (kShift < kWidth) {
      constexpr auto kEarlier = [](int i) -> unsigned { return kWidth + i - kShift; };
      v = prefix<2 * kShift>(v + permute<kEarlier>(V{}, v));
    }
    return v;
  }

  void total_along(const Tile& tile, State* states) const {
    Staging<T> in;
    for (int64_t r = 0; r < tile.width; ++r) {
      // A total needs no order, so a backward tile is read forward.
      const int64_t lowest = std::min<int64_t>(0, (tile.length - 1) * tile.step);
      const T* x = in.read(operand_ + (tile.first + r * tile.pitch + lowest), std::abs(tile.step),
                           tile.length);
      Sums sums[kChains] = {};
      for_vectors<kWidth, kChains>(tile.length, [&](int64_t i, int64_t count, int chain) {
        sums[chain].add(load_wide(x + i, count));
      });
      for (int chain = 1; chain < kChains; ++chain) sums[0].add(sums[chain]);
      for (int i = 0; i < kWidth; ++i) states[r].add(lane(sums[0], i));
    }
  }

  void scan_along(const Tile& tile, State* states) const {
    constexpr auto kLast = [](int) -> unsigned { return kWidth - 1; };
    Staging<T> in, out;
    for (int64_t r = 0; r < tile.width; ++r) {
      const int64_t first = tile.first + r * tile.pitch;
      const T* x = in.read(operand_ + first, tile.step, tile.length);
      out.write(result_ + first, tile.step, tile.length, [=](T* y) {
        Sums before{};
        before.total += states[r].total;
        if constexpr (kCompensated) before.rest += states[r].rest;
        for_vectors<kWidth>(tile.length, [&](int64_t i, int64_t count, int) {
          const V sums = prefix(load_wide(x + i, count));
          store_wide(y + i, before.value() + sums, count);
          before.add(permute<kLast>(sums, sums));
        });
        states[r] = lane(before, 0);
      });
    }
  }

  void scan_short_rows(const Tile& tile, State* states) const {
    Staging<T> in, out;
    const int64_t n = tile.length, step = tile.step, back = step < 0 ? n - 1 : 0;
    for (int64_t top = 0, rows; top < tile.width; top += rows) {
      rows = std::min(kMostTileSide / n, tile.width - top);
      const int64_t lowest = tile.first + top * n - back;
      const T* x = in.read(operand_ + lowest, 1, rows * n);
      out.write(result_ + lowest, 1, rows * n, [=](T* y) {
        for (int64_t r = 0; r < rows; ++r) {
          State sum = states[top + r];
          for (int64_t i = r * n + back, end = i + n * step; i != end; i += step)
            sum.add(x[i]), y[i] = sum.value();
          states[top + r] = sum;
        }
      });
    }
  }

  void across(const Tile& tile, State* states, bool writes) const {
    Staging<T> in, out;
    const int64_t width = tile.width;
    Sums storage[kMostTileSide / kWidth], *const sums = storage;
    sums[(width - 1) / kWidth] = Sums();  // Its last lanes may have no row.
    for (size_t r = 0; r < size_t(width); ++r) set_lane(sums[r / kWidth], r % kWidth, states[r]);
    for (int64_t line = 0; line < tile.length; ++line) {
      const int64_t first = tile.first + line * tile.step;
      const T* x = in.read(operand_ + first, tile.pitch, width);
      const auto add = [=](T* y) {
        for_vectors<kWidth>(width, [=](size_t r, int64_t count, int) {
          Sums sum = sums[r / kWidth];
          sum.add(load_wide(x + r, count));
          sums[r / kWidth] = sum;
          if (y) store_wide(y + r, sum.value(), count);
        });
      };
      writes ? out.write(result_ + first, tile.pitch, width, add) : add(nullptr);
    }
    for (size_t r = 0; r < size_t(width); ++r) states[r] = lane(sums[r / kWidth], r % kWidth);
  }

  Buffer operand_, result_;
};

template <class T>
Job plan_scan(const RowProblem& problem) {
  using State = Running<T>;
  const Sweep sweep(problem, kMostTileSide, kTileLines);
  const Cumsum<T> op(problem);
  const auto scan = [=](const Strip& strip, int64_t part, State* states) {
    sweep.for_tiles(strip, part, [&](const Tile& tile) { op.scan(tile, states); });
  };
  constexpr double kScanCost = 3;
  if (sweep.parts == 1) {
    return {sweep.for_parts(kScanCost, [=](const Strip& strip, int64_t, int64_t) {
      scan(strip, 0, fresh_states<State>(strip));
    })};
  }
  const Partials<Cumsum<T>> totals(sweep);
  return {totals.fill(sweep, op),
          sweep.for_parts(kScanCost, [=](const Strip& strip, int64_t part, int64_t index) {
            State* states = fresh_states<State>(strip);
            for (int64_t earlier = index - part; earlier < index; ++earlier) {
              for (int64_t r = 0; r < strip.width; ++r) states[r].add(totals[earlier][r]);
            }
            scan(strip, part, states);
          })};
}

}  // namespace

Job plan_cumsum(const RowProblem& problem) {
  const DType dtype = problem.results[0].dtype;
  const bool wide = size_of(dtype) == 8;
  if (is_floating(dtype)) return wide ? plan_scan<double>(problem) : plan_scan<float>(problem);
  return wide ? plan_scan<uint64_t>(problem) : plan_scan<uint32_t>(problem);
}

}  // namespace jaxops::cpu
