// Kernel sums and their gradients for rows of any length, from the register tile.
//
// A thread turns its 4 x 4 distances into a factor for each pair. The block then multiplies those
// with up to kColumns columns of the other rows: values, features or cotangents. A result with more
// columns takes more blocks, each of which computes the distances again.
#include "cuda/pairs/sums.h"
#include "cuda/pairs/sums_product.h"

namespace jaxops::cuda {
namespace {

using Shape = SumShape;

template <class Metric>
struct SumTiles {
  using T = typename Metric::Scalar;
  using Block = ResultBlocks::Block;
  using Shared = typename Tile<Distance<Metric>, Shape>::Shared;
  static constexpr int kThreads = kTileThreads, kResident = sizeof(T) == 4 ? 2 : 1;

  KernelSum<T> sum;
  ResultBlocks blocks;
  Distance<Metric> distance;

  // Calls take(chunk, offsets, distances) for each chunk, in the warps that have own rows. Returns
  // whether this is one of them.
  template <class Take>
  JAXOPS_DEVICE bool for_chunks(Block block, Shared& shared, Take take) const {
    const bool active = block.row + Shape::warp_row() < sum.own_count;
    const int64_t last_row = min_of(block.row + Shape::kSide, sum.own_count) - 1;
    const Span chunks = sum.chunks_of(block.part, block.batch, block.row, last_row);
    JAXOPS_NO_UNROLL
    for (int64_t c = chunks.begin; c < chunks.end; ++c) {
      const Chunking::Place chunk = sum.place(block.batch, c);
      Tile<Distance<Metric>, Shape>(distance, sum.pairs, {chunk.batch, {block.row, chunk.first}}, 0,
                                    sum.pairs.d, shared)
          .finish(shared);
      if (!active) continue;
      Square<T> distances;
      JAXOPS_UNROLL
      for (int r = 0; r < kRun; ++r) distances[r] = Shape::run_at(shared.values, r, 0);
      take(chunk, sum.pairs.batches.locate(chunk.batch), distances);
    }
    return active;
  }

  // Rows beyond the edges repeat the last one.
  JAXOPS_DEVICE int64_t own_row(Block block, int r) const {
    return min_of(block.row + Shape::first_row() + r, sum.own_count - 1);
  }
  static JAXOPS_DEVICE int64_t other_row(Chunking::Place chunk, int c) {
    return chunk.first + min_of(Shape::first_column() + c, chunk.rows - 1);
  }
  JAXOPS_DEVICE bool has_own(Block block, int r) const {
    return block.row + Shape::first_row() + r < sum.own_count;
  }
  static JAXOPS_DEVICE bool has_other(Chunking::Place chunk, int c) {
    return Shape::first_column() + c < chunk.rows;
  }
};

template <class Metric>
struct SumTile {
  using Tiles = SumTiles<Metric>;
  using T = typename Metric::Scalar;
  using Shared = typename Tiles::Shared;
  static constexpr int kThreads = Tiles::kThreads, kResident = Tiles::kResident;

  Tiles tiles;

  JAXOPS_DEVICE void operator()(Shared& shared) const {
    const KernelSum<T>& sum = tiles.sum;
    const ResultBlocks::Block block = tiles.blocks.locate(sum, block_index());
    const Columns columns(block.feature, sum.channels);
    RunningSums<T> sums[kRun] = {sum.no_sums(), sum.no_sums(), sum.no_sums(), sum.no_sums()};

    const auto take = [&](Chunking::Place chunk, const Pairs::Offsets& at,
                          const Square<T>& distances) {
      Run<T> log_weights;
      JAXOPS_UNROLL
      for (int c = 0; c < kRun; ++c) {
        log_weights[c] = tiles.has_other(chunk, c) ? sum.log_weight(at, tiles.other_row(chunk, c))
                                                   : -infinity<T>();
      }
      Square<T> weights;
      JAXOPS_UNROLL
      for (int r = 0; r < kRun; ++r) {
        const int64_t i = tiles.own_row(block, r);
        const uint32_t admitted = sum.admitted(at, i).run_from(tiles.other_row(chunk, 0));
        Run<T> counted;
        JAXOPS_UNROLL
        for (int c = 0; c < kRun; ++c)
          counted[c] = admitted >> c & 1 ? log_weights[c] : -infinity<T>();
        weights[r] = weigh(sum.scale(at, i), counted, distances[r], sums[r]);
      }
      if (!sum.has(sum.kValues)) return;
      const Square<T> products = Product<T>{sum.row(sum.kValues, at, chunk.first),
                                            sum.operand(sum.kValues).stride, chunk.rows, columns}
                                     .times(weights);
      JAXOPS_UNROLL
      for (int r = 0; r < kRun; ++r) sums[r].values.add(products[r]);
    };
    if (!tiles.for_chunks(block, shared, take)) return;

    JAXOPS_UNROLL
    for (int r = 0; r < kRun; ++r) {
      const T total = sum_lanes(sums[r].weights.total, kRowLanes);
      const int64_t query = block.batch * sum.own_count + tiles.own_row(block, r);
      columns.gather(sums[r].values.total(), [&](int64_t channel, T value) {
        if (tiles.has_own(block, r))
          sum.store_sum(block.part, query, channel, sums[r].shift, total, value);
      });
    }
  }

 private:
  // The lanes of a row keep one shift, since they multiply each other's weights.
  JAXOPS_DEVICE Run<T> weigh(T scale, Run<T> log_weights, Run<T> distances,
                             RunningSums<T>& sums) const {
    const KernelSum<T>& sum = tiles.sum;
    Run<T> logits, weights;
    T top = -infinity<T>();
    JAXOPS_UNROLL
    for (int c = 0; c < kRun; ++c)
      top = max(logits[c] = logit(log_weights[c], scale, distances[c]), top);
    if (sum.is_shifted() && ballot(passes_shift(top, sums.shift))) {
      sums.admit(across_lanes(top, kRowLanes, [](T a, T b) { return max(a, b); }));
    }
    JAXOPS_UNROLL
    for (int c = 0; c < kRun; ++c) {
      weights[c] = exponential(logits[c] - sums.shift);
      if (!sum.profile.is_flat()) weights[c] = sum.with_height(weights[c], scale * distances[c]);
    }
    sums.weights.add((weights[0] + weights[1]) + (weights[2] + weights[3]));
    return weights;
  }
};

// The blocks for the features come before those for the values. The first also has the scalar.
template <class T>
JAXOPS_INLINE int64_t first_value_column(const KernelSum<T>& sum) {
  return round_up(sum.feature_columns, kColumns);
}

template <class Metric, class Plain>
struct SumGradientTile {
  using Tiles = SumTiles<Metric>;
  using T = typename Metric::Scalar;
  using Block = ResultBlocks::Block;
  using Shared = typename Tiles::Shared;
  static constexpr int kThreads = Tiles::kThreads, kResident = Tiles::kResident;

  Tiles tiles;
  Plain slope;
  WeightSlope<Plain> weight_slope;

  JAXOPS_DEVICE void operator()(Shared& shared) const {
    const KernelSum<T>& sum = tiles.sum;
    const Block block = tiles.blocks.locate(sum, block_index());
    const int64_t d = sum.feature_columns, first_value = first_value_column(sum);
    const bool for_values = block.feature >= first_value;
    const Columns columns(block.feature - (for_values ? first_value : 0),
                          for_values ? sum.value_columns : d);
    CompensatedRun<T> totals[kRun], lasts;  // The latter for each row's scale or log-weight.

    const auto take = [&](Chunking::Place chunk, const Pairs::Offsets& at, Square<T>& distances) {
      const auto [g, last] = factors(block, chunk, at, distances, for_values);
      lasts.add(last);
      if (columns.count == 0) return;
      const Square<T> sums =
          for_values
              ? Product<T>{sum.pairs.template start<T>(kSeed, at) + chunk.first * sum.channels,
                           sum.channels, chunk.rows, columns}
                    .times(g)
              : pull_features(block, chunk, at, columns, g, distances);
      JAXOPS_UNROLL
      for (int r = 0; r < kRun; ++r) totals[r].add(sums[r]);
    };
    if (!tiles.for_chunks(block, shared, take)) return;

    JAXOPS_UNROLL
    for (int r = 0; r < kRun; ++r) {
      T* row = sum.result_row(block.part, block.batch * sum.own_count + tiles.own_row(block, r));
      const bool exists = tiles.has_own(block, r);
      columns.gather(totals[r].total(), [&](int64_t column, T value) {
        if (exists) store(row + (for_values ? d + sum.has_scalar : 0) + column, value);
      });
      if (block.feature > 0 || !sum.has_scalar) continue;
      const T last = sum_lanes(lasts.sums[r].total, kRowLanes);
      if (exists && thread_index() % kRowLanes == 0) store(row + d, last);
    }
  }

 private:
  struct Factors {
    Square<T> g;
    Run<T> last;
  };

  // Also turns the distances into what their slopes divide by.
  JAXOPS_DEVICE Factors factors(Block block, Chunking::Place chunk, const Pairs::Offsets& at,
                                Square<T>& distances, bool for_values) const {
    // Up to the end, squares are [query][point].
    const KernelSum<T>& sum = tiles.sum;
    const bool turned = sum.owns_points;
    const auto query = [&](int q) {
      return turned ? tiles.other_row(chunk, q) : tiles.own_row(block, q);
    };
    const auto point = [&](int p) {
      return turned ? tiles.own_row(block, p) : tiles.other_row(chunk, p);
    };

    Square<T> gains{};
    bool asked[kRun] = {};
    JAXOPS_NO_UNROLL
    for (int64_t channel = 0; channel < sum.channels; ++channel) {
      Run<T> g, baselines, values;
      JAXOPS_UNROLL
      for (int e = 0; e < kRun; ++e) {
        g[e] = sum.cotangent(at, query(e), channel), asked[e] |= g[e] != 0;
        baselines[e] = sum.baseline(at, query(e), channel),
        values[e] = sum.value(at, point(e), channel);
      }
      Shape::each(
          [&](int q, int p) { gains[q][p] = fma(g[q], values[p] - baselines[q], gains[q][p]); });
    }

    Query<T> queries[kRun];
    Run<T> log_weights;
    uint32_t admitted = 0;  // A run of bits for each query.
    JAXOPS_UNROLL
    for (int e = 0; e < kRun; ++e) {
      admitted |= sum.admitted(at, query(e)).run_from(point(0)) << e * kRun;
      queries[e] = sum.query(at, query(e));
      log_weights[e] = sum.log_weight(at, point(e));
      if (!asked[e] || (turned && !tiles.has_other(chunk, e))) queries[e].silence();
      if (!turned && !tiles.has_other(chunk, e)) log_weights[e] = -infinity<T>();
    }
    Square<T> g = transposed_if(turned, distances);
    Run<T> of_queries{}, of_points{};
    Shape::each([&](int q, int p) {
      const T log_weight = admitted >> (q * kRun + p) & 1 ? log_weights[p] : -infinity<T>();
      const Slopes<T> slopes = sum.slopes(queries[q], point(p), log_weight, g[q][p], gains[q][p]);
      g[q][p] = for_values ? slopes.values : slopes.distance;
      of_queries[q] += slopes.scale, of_points[p] += slopes.log_weight;
    });
    if (sum.profile.smooth) {
      Shape::each([&](int r, int c) {
        const T scale = turned ? queries[c].scale : queries[r].scale;
        distances[r][c] = sum.profile.divisor(scale, distances[r][c]);
      });
    }
    return {transposed_if(turned, g), turned ? of_points : of_queries};
  }

  JAXOPS_DEVICE Square<T> pull_features(Block block, Chunking::Place chunk,
                                        const Pairs::Offsets& at, Columns columns,
                                        const Square<T>& g, const Square<T>& distances) const {
    const Pairs& pairs = tiles.sum.pairs;
    Square<T> own;
    Shape::each([&](int r, int e) {
      own[r][e] =
          load(pairs.start<T>(kX, at) + tiles.own_row(block, r) * pairs.x_width + columns[e]);
    });
    const Product<T> product{pairs.start<T>(kY, at) + chunk.first * pairs.y_width, pairs.y_width,
                             chunk.rows, columns};
    if constexpr (TakesWeights<Metric>) {
      if (tiles.sum.of_weights) return product.pull(weight_slope, g, distances, own);
    }
    Square<T> sums = product.pull(slope, g, distances, own);
    if constexpr (TakesWeights<Metric>) {
      Shape::each(
          [&](int r, int e) { sums[r][e] *= load(pairs.start<T>(kWeights, at) + columns[e]); });
    }
    return sums;
  }
};

// A metric without its weights.
template <class Metric>
Metric plain_of(const Metric&);
template <class Metric>
Metric plain_of(const Weighted<Metric>&);
template <class Metric, class Norm>
Metric plain_of(const Stretched<Metric, Norm>&);

}  // namespace

template <class T>
void launch_tiled_sums(KernelSum<T>& sum, const KernelProblem& problem, const Device& device,
                       Scratch scratch) {
  visit_distance<T>(problem.metric, [&]<class Metric>(const Metric& metric) {
    if constexpr (kInKernelSums<Metric>) {
      using Tiles = SumTiles<Metric>;
      const int64_t columns =
          sum.is_gradient ? first_value_column(sum) + sum.value_columns : sum.channels;
      const ResultBlocks blocks(sum, Shape::kSide, kColumns, std::max<int64_t>(columns, 1));
      const int64_t count = sum.cut_for(Shape::kSide, Tiles::kResident, blocks, device, scratch);
      const Tiles tiles{sum, blocks, {metric, problem}};
      if (!sum.is_gradient) return launch(device, count, SumTile<Metric>{tiles});

      using Plain = decltype(plain_of(metric));
      const MetricOptions options = problem.metric.options;
      launch(device, count,
             SumGradientTile<Metric, Plain>{tiles, Plain(options), WeightSlope<Plain>(options)});
    }
  });
}

template void launch_tiled_sums(KernelSum<float>&, const KernelProblem&, const Device&, Scratch);
template void launch_tiled_sums(KernelSum<double>&, const KernelProblem&, const Device&, Scratch);

}  // namespace jaxops::cuda
