// Distances, by differences. Lanes run across pairs, or along the features when pairs are few.
#include <algorithm>

#include "cpu/store_distances.h"
#include "ops/metric_list.h"

namespace jaxops::cpu {
namespace {

using enum PairwiseProblem::Role;

template <int kRows, int kVectors, class Metric, class T>
__attribute__((noinline)) void tile(const Metric metric, Rows<T> x, const T* y, int depth,
                                    States<T, Metric::kWidth> out, int stride) {
  Pack<Pack<StateOf<Metric, Vec<T>>, kVectors>, kRows> states{};
  auto sources = broadcast_sources<kVectors>(x.first);
  for (int k = 0; k < depth; ++k, y += kVectors * kLanes<T>) {
    JAXOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        // Metrics are symmetric, and only the subtrahend can be broadcast from memory.
        metric.step(states[r][v], load(y + v * kLanes<T>), splat<Vec<T>>(sources[v][r * x.stride]));
      }
    }
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) ++sources[v];
  }
  JAXOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) out.set(r * stride + v * kLanes<T>, states[r][v]);
  }
}

template <class Metric, class T = typename Metric::Scalar>
struct Tiled : StoreDistances<Metric> {
  using StoreDistances<Metric>::StoreDistances;
  static constexpr int kRows = Metric::kCost > kCostlyStep ? 1 : kTileRows / Metric::kWidth;
  static constexpr int kFeatures = kDepth;
  // From this depth on, a tile takes long enough to hide fetching other lines.
  static constexpr int kPrefetchDepth = 32;

  // A tile pays for packing, and for the lanes that y's rows leave empty.
  static double cost(double n, double m, int64_t d) {
    return std::ceil(m / kLanes<T>) * (n * d * Metric::kCost + 30 * round_up(d, kLanes<T>));
  }

  void pack(int64_t k, int depth) {
    pack_transposed(this->block_.y_window(kY, k, depth), kPanelWidth<T>, this->panels_.values[0]);
  }

  void fill(int i, int rows, int64_t k, int depth, States<T, Metric::kWidth> strip) {
    const Block& block = this->block_;
    const int columns = block.columns;
    const bool last = k + depth == block.problem.d && depth >= kPrefetchDepth;
    // Rows that are read side by side look like no stream to the processor.
    const int ahead = i + 2 * kRows;
    if (depth >= kPrefetchDepth)
      prefetch(block.x_window(kX, ahead, std::min(kRows, block.rows - ahead), k, depth));
    const Rows<T> x = view(block.x_window(kX, i, rows, k, depth), this->panels_.values[1]);
    cover_strip<T, kRows>(rows, columns, [&]<int kHeight, int kVectors>(int r, int j) {
      if (last) {
        prefetch({block.pairs(kResult, i + r) + j, block.problem.m, kHeight, kVectors * kLanes<T>});
      }
      tile<kHeight, kVectors>(this->metric_, Rows<T>{x[r], x.stride},
                              this->panels_.values[0] + j * depth, depth, strip + (r * columns + j),
                              columns);
    });
  }
};

template <class Metric, class T = typename Metric::Scalar>
struct PairByPair : StoreDistances<Metric> {
  using StoreDistances<Metric>::StoreDistances;
  static constexpr int kRows = kTileRows, kFeatures = 32 * kDepth;

  // A lone pair pays for a second load per step, and for joining its lanes.
  static double cost(double n, double m, int64_t d) {
    return n * m * (ceil_div(d, kLanes<T>) * (Metric::kCost + 3) + 60);
  }

  void pack(int64_t, int) {}

  void fill(int i, int rows, int64_t k, int depth, States<T, Metric::kWidth> strip) {
    const Block& block = this->block_;
    for (int j = 0; j < block.columns; ++j) {
      for (int r = 0; r < rows; ++r) {
        const auto state =
            reduce_pair(this->metric_, block.x_row(i + r) + k, block.y_row(j) + k, depth);
        for (int w = 0; w < Metric::kWidth; ++w) {
          strip.first[w * strip.plane + r * block.columns + j] = state[w];
        }
      }
    }
  }
};

}  // namespace

Job plan_distances(const PairwiseProblem& problem) {
  Job job;
  visit_metric(problem, [&]<class Metric>(const Metric& metric) {
    // The costs are in instructions, for a block's worth of rows.
    const double n = std::min<int64_t>(problem.n, kBlockRows), m = problem.m;
    const bool tiled =
        Tiled<Metric>::cost(n, m, problem.d) < PairByPair<Metric>::cost(n, m, problem.d);
    const auto plan = tiled ? PairLoop<Tiled<Metric>>::plan : PairLoop<PairByPair<Metric>>::plan;
    job = plan(problem, {metric, {metric, problem.d}}, Metric::kCost);
  });
  return job;
}

}  // namespace jaxops::cpu
