// argmax and argmin: the first position of the least key, in an order that puts NaN first.
#include <limits>

#include "cpu/rows/keys.h"
#include "cpu/rows/sweep.h"
#include "cpu/rows/vectors.h"

namespace jaxops::cpu {
namespace {

template <class K>
class Extreme {
 public:
  static constexpr double kCost = 1;

  struct State {
    K key = std::numeric_limits<K>::max();
    int64_t position = 0;
  };

  explicit Extreme(const RowProblem& problem)
      : operand_(problem.operands[0]),
        result_(problem.results[0]),
        keys_(operand_.dtype, problem.kind == RowProblem::kArgmax
                                  ? Order{Order::kGreatest, true, true}
                                  : Order{Order::kLeast, false, true}) {}

  static void merge(State& earlier, const State& later) {
    if (later.key < earlier.key) earlier = later;
  }

  void absorb(const Tile& tile, State* states) const {
    if (tile.has_short_rows()) return short_rows(tile, states);
    tile.across ? across(tile, states) : along(tile, states);
  }

  void finish(const Sweep&, const Strip& strip, State* states) const {
    int64_t positions[kMostTileSide], staging[kMostTileSide];
    for (int64_t r = 0; r < strip.width; ++r) positions[r] = states[r].position;
    scattered(result_ + strip.result, strip.result_pitch, strip.width, staging,
              [&](Buffer to) { write_integers(positions, strip.width, to); });
  }

 private:
  K encode(int64_t first, int64_t step, int64_t count, K* to) const {
    alignas(64) K staging[kMostTileSide];
    return keys_.encode(gathered(operand_ + first, step, count, staging), count, to);
  }

  void along(const Tile& tile, State* states) const {
    alignas(64) K keys[kMostTileSide];
    for (int64_t r = 0; r < tile.width; ++r) {
      const K least = encode(tile.first + r * tile.pitch, tile.step, tile.length, keys);
      if (least >= states[r].key) continue;
      int64_t i = 0;
      while (i + kLanes<K> < tile.length && !any(load(keys + i) == least)) i += kLanes<K>;
      while (keys[i] != least) ++i;
      states[r] = {least, tile.position + i};
    }
  }

  void short_rows(const Tile& tile, State* states) const {
    alignas(64) K keys[kMostTileSide];
    const int n = tile.length;
    for (int64_t top = 0, rows; top < tile.width; top += rows) {
      rows = std::min(kMostTileSide / n, tile.width - top);
      keys_.encode(operand_ + (tile.first + top * n), rows * n, keys);
      for (int r = 0; r < rows; ++r) {
        K least = keys[r * n];
        int position = 0;
        for (int i = 1; i < n; ++i) {
          const K key = keys[r * n + i];
          position = key < least ? i : position, least = lesser(key, least);
        }
        merge(states[top + r], {least, tile.position + position});
      }
    }
  }

  void across(const Tile& tile, State* states) const {
    alignas(64) K keys[kMostTileSide], least[kMostTileSide], lines[kMostTileSide];
    const int64_t width = tile.width;
    encode(tile.first, tile.pitch, width, least);
    std::fill_n(lines, width, 0);
    for (K line = 1; line < tile.length; ++line) {
      encode(tile.first + line * tile.step, tile.pitch, width, keys);
      for (int64_t r = 0; r < width; r += kLanes<K>) {
        const Vec<K> key = load(keys + r, width - r), best = load(least + r, width - r);
        store(lines + r, key < best ? Vec<K>{} + line : load(lines + r, width - r));
        store(least + r, lesser(key, best));
      }
    }
    for (int64_t r = 0; r < width; ++r) merge(states[r], {least[r], tile.position + lines[r]});
  }

  Buffer operand_, result_;
  Keys<K> keys_;
};

}  // namespace

Job plan_extreme(const RowProblem& problem) {
  const Sweep sweep(problem, kMostTileSide, kTileLines);
  return size_of(problem.operands[0].dtype) == 8 ? plan_reduction(sweep, Extreme<int64_t>(problem))
                                                 : plan_reduction(sweep, Extreme<int32_t>(problem));
}

}  // namespace jaxops::cpu
