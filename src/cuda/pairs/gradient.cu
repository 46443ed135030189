// The direct gradient, for any metric.
#include "cuda/pairs/gradient.h"
#include "cuda/pairs/tensor.h"

namespace jaxops::cuda {
namespace {

// One run of one own row's gradient by the careful path, over every `step`th row of a chunk.
template <class Metric, class T = typename Metric::Scalar>
JAXOPS_COLD Run<T> careful_sum(const Metric& metric, const Gradient& gradient,
                               Gradient::Chunk chunk, int64_t row, int64_t k, int first, int step) {
  const Pairs& pairs = gradient.pairs;
  const int count = run_length(pairs.d - k);
  const Run<T> own = read<T>(gradient.own, chunk.own + row * pairs.d + k, count);
  Run<T> sums{};
  JAXOPS_NO_UNROLL
  for (int j = first; j < chunk.rows; j += step) {
    const int64_t pair = row * gradient.own_step + j * gradient.other_step;
    const Raw<T> raw = fetch<T>(gradient.other, chunk.other + j * pairs.d + k, count);
    const T distance =
        load(static_cast<const T*>(pairs.arrays[kDistances].data) + chunk.residual + pair);
    const T g = read<T>(pairs.arrays[kSeed], chunk.seed + pair, 1)[0];
    if (g == 0) continue;
    const Run<T> other = decode<T>(raw, gradient.other.dtype);
    JAXOPS_UNROLL
    for (int e = 0; e < kRun; ++e) sums[e] += careful_term(metric, g, own[e], other[e], distance);
  }
  return sums;
}

// A thread per run of the result, for batches with too few pairs to share through a tile.
template <class Metric>
struct GradientRuns {
  using T = typename Metric::Scalar;
  using Shared = NoShared;
  static constexpr int kThreads = 128, kResident = sizeof(T) == 4 ? 6 : 4, kDepth = 8;

  Metric metric;
  Gradient gradient;
  ResultBlocks runs;

  JAXOPS_DEVICE void operator()(Shared&) const {
    const auto [part, batch, row, k] =
        runs.locate(gradient, block_index() * kThreads + thread_index());
    if (batch >= gradient.kept) return;
    CompensatedRun<T> sum;
    for (int64_t c = gradient.begin(part); c < gradient.begin(part + 1); ++c) {
      sum.add(careful_sum(metric, gradient, gradient.chunk(batch, c), row, k, 0, 1));
    }
    write(gradient.result, gradient.result_index(part, batch, row, k), sum.total(),
          run_length(gradient.pairs.d - k));
  }
};

// How a tile's threads are laid out. Each has a run of own rows by a run of features; where those
// are too few for a block, several slices of threads share out each chunk's rows.
//
// A thread sums 2 min(feature_lanes, row_lanes) rows of a chunk plainly. With the tree over the
// slices that is at most 32 roundings. Compensation adds 3, the parts 1, and a Euclidean term 3 and
// kRootError, which makes 121 of the contract's 167.
struct Layout {
  static constexpr int kThreads = 256, kMostLanes = 16;
  // Runs that a thread stages per chunk, of the weights and of the other rows. More spread the cost
  // of the barriers and of the compensation, and take more registers.
  static constexpr int kStaged = 2;

  int feature_lanes, row_lanes, slices, depth;

  explicit Layout(const Gradient& gradient)
      : feature_lanes(team_for(ceil_div(gradient.pairs.d, kRun), kMostLanes)),
        row_lanes(team_for(ceil_div(gradient.own_count, kRun), kMostLanes)),
        slices(kThreads / (feature_lanes * row_lanes)),
        depth(kStaged * kThreads / std::max(feature_lanes, row_lanes)) {}
};

template <class Metric>
struct GradientTile {
  using T = typename Metric::Scalar;
  using Block = ResultBlocks::Block;
  static constexpr int kThreads = Layout::kThreads, kResident = sizeof(T) == 4 ? 2 : 1;
  static constexpr int kStaged = Layout::kStaged, kStagedRuns = kStaged * kThreads;
  // Rows of weights that are at least this many runs long get one more, against bank conflicts.
  static constexpr int kPaddedFrom = 8;

  struct Shared {
    Run<T> weights[Metric::kWeights][kStagedRuns + kStagedRuns / kPaddedFrom];  // [other][own]
    Run<T> others[kStagedRuns];                                                 // [other][feature]
  };

  Metric metric;
  Gradient gradient;
  ResultBlocks blocks;
  Layout layout;
  const bool* wanted;  // Which blocks to compute, or null for all.

  JAXOPS_DEVICE void operator()(Shared& shared) const {
    if (wanted && !load(wanted + block_index())) return;
    const Block block = blocks.locate(gradient, block_index());
    int slice = thread_index();
    const int feature_lane = pop(slice, layout.feature_lanes),
              row_lane = pop(slice, layout.row_lanes);
    const int64_t d = gradient.pairs.d;
    const int64_t row = block.row + row_lane * kRun, k = block.feature + feature_lane * kRun;
    const int count = run_length(d - k), rows = count ? run_length(gradient.own_count - row) : 0;

    Run<T> own[kRun];
    CompensatedRun<T> totals[kRun];
    int64_t loaded = -1;
    JAXOPS_NO_UNROLL
    for (int64_t c = gradient.begin(block.part); c < gradient.begin(block.part + 1); ++c) {
      const Gradient::Chunk chunk = gradient.chunk(block.batch, c);
      // The own side stays put along a summed batch, unless more is summed than was broadcast.
      if (loaded != chunk.own) {
        loaded = chunk.own;
        JAXOPS_UNROLL
        for (int r = 0; r < kRun; ++r) {
          own[r] = read<T>(gradient.own, chunk.own + (row + r) * d + k, r < rows ? count : 0);
        }
      }
      stage(block, chunk, shared);
      if (rows == 0) continue;

      Run<T> sums[kRun] = {};
      JAXOPS_NO_UNROLL
      for (int j = slice; j < chunk.rows; j += layout.slices) {
        pull(sums, own, shared, j * weights_pitch() + row_lane,
             j * layout.feature_lanes + feature_lane);
      }
      JAXOPS_UNROLL
      for (int r = 0; r < kRun; ++r) {
        if (!all_finite(sums[r]) && r < rows) {
          sums[r] = careful_sum(metric, gradient, chunk, row + r, k, slice, layout.slices);
        }
        totals[r].add(sums[r]);
      }
    }

    JAXOPS_UNROLL
    for (int r = 0; r < kRun; ++r) {
      sync_block();
      const Run<T> total = sum_members(totals[r].total(), slice, layout.slices,
                                       layout.feature_lanes * layout.row_lanes, shared.others);
      if (slice > 0 || r >= rows) continue;
      write(gradient.result, gradient.result_index(block.part, block.batch, row + r, k), total,
            count);
    }
  }

 private:
  // Removes the last digit of `index`, in a base that is a power of two, and returns it.
  static JAXOPS_DEVICE int pop(int& index, int base) {
    const int digit = index & (base - 1);
    index >>= lowest_bit(base);
    return digit;
  }

  JAXOPS_DEVICE int weights_pitch() const {
    return layout.row_lanes + (layout.row_lanes >= kPaddedFrom);
  }

  // Reads the cotangents and distances as they lie: along other rows for x, and own rows for y.
  JAXOPS_DEVICE void stage(Block block, Gradient::Chunk chunk, Shared& shared) const {
    const Pairs& pairs = gradient.pairs;
    const int own_rows = min_of(blocks.rows, gradient.own_count - block.row);
    const int height = pairs.of_x ? own_rows : chunk.rows,
              width = pairs.of_x ? chunk.rows : own_rows;
    const int runs_across = pairs.of_x ? layout.depth / kRun : layout.row_lanes;

    Raw<T> g[kStaged], distances[kStaged], others[kStaged];
    specialize(sizeof(T) == 4 && pairs.plain_gradient(), [&](auto plain) {
      JAXOPS_UNROLL
      for (int s = 0; s < kStaged; ++s) {
        int line = thread_index() + s * kThreads, j = line;
        const int column = pop(line, runs_across) * kRun;
        const int count = line < height ? run_length(width - column) : 0;
        const int64_t pair = block.row * gradient.own_step + line * pairs.m + column;
        g[s] = fetch<T, plain.value>(pairs.arrays[kSeed], chunk.seed + pair, count);
        distances[s] = fetch<T, plain.value>({pairs.arrays[kDistances].data, kDTypeOf<T>},
                                             chunk.residual + pair, count);
        const int64_t k = block.feature + pop(j, layout.feature_lanes) * kRun;
        others[s] = fetch<T, plain.value>(gradient.other, chunk.other + j * pairs.d + k,
                                          j < chunk.rows ? run_length(pairs.d - k) : 0);
      }
    });
    sync_block();
    JAXOPS_UNROLL
    for (int s = 0; s < kStaged; ++s) {
      int line = thread_index() + s * kThreads;
      shared.others[line] = decode<T>(others[s], gradient.other.dtype);
      const int column = pop(line, runs_across) * kRun;
      if (line >= height || column >= width) continue;
      const Run<T> cotangents = decode<T>(g[s], pairs.arrays[kSeed].dtype);
      JAXOPS_UNROLL
      for (int e = 0; e < kRun; ++e) {
        const auto weights = metric.weigh(cotangents[e], bit_cast<T>(distances[s][e]));
        const int i = pairs.of_x ? line : column + e, j = pairs.of_x ? column + e : line;
        JAXOPS_UNROLL
        for (int w = 0; w < Metric::kWeights; ++w) {
          shared.weights[w][j * weights_pitch() + i / kRun][i % kRun] = weights[w];
        }
      }
    }
    sync_block();
  }

  JAXOPS_DEVICE void pull(Run<T> (&sums)[kRun], const Run<T> (&own)[kRun], const Shared& shared,
                          int weights_index, int other_index) const {
    const Run<T> other = shared.others[other_index];
    Pack<T, Metric::kWeights> weights[kRun];
    JAXOPS_UNROLL
    for (int w = 0; w < Metric::kWeights; ++w) {
      const Run<T> plane = shared.weights[w][weights_index];
      JAXOPS_UNROLL
      for (int r = 0; r < kRun; ++r) weights[r][w] = plane[r];
    }
    JAXOPS_UNROLL
    for (int r = 0; r < kRun; ++r) {
      JAXOPS_UNROLL
      for (int e = 0; e < kRun; ++e)
        sums[r][e] = metric.pull(sums[r][e], weights[r], own[r][e], other[e]);
    }
  }
};

// Below either of these a chunk is mostly padding, and costs more than its pairs do one by one.
constexpr int kFewestTileOthers = 9, kFewestTilePairs = 256;

template <class Metric>
void run_gradient(const Metric& metric, const GradientProblem& problem, const Device& device,
                  Scratch scratch) {
  using T = typename Metric::Scalar;
  using Runs = GradientRuns<Metric>;
  using Tile = GradientTile<Metric>;
  Gradient gradient(problem);
  const int64_t wanted = device.multiprocessors * Gradient::kWaves;
  if (gradient.other_count < kFewestTileOthers || problem.n * problem.m < kFewestTilePairs) {
    const ResultBlocks runs(gradient, 1, kRun);
    gradient.cut<T>(Runs::kDepth, runs.count, wanted * Runs::kResident * Runs::kThreads, scratch);
    launch(device, ceil_div(runs.count * gradient.parts.value(), Runs::kThreads),
           Runs{metric, gradient, runs});
  } else {
    const Layout layout(gradient);
    const ResultBlocks blocks(gradient, layout.row_lanes * kRun, layout.feature_lanes * kRun);
    const bool* left = nullptr;
    if constexpr (kExpands<Metric>) {
      if (!problem.by_differences)
        left = launch_tensor_gradient(metric, problem, gradient, blocks, device, scratch);
    }
    if (!left) gradient.cut<T>(layout.depth, blocks.count, wanted * Tile::kResident, scratch);
    launch(device, blocks.count * gradient.parts.value(),
           Tile{metric, gradient, blocks, layout, left});
  }
  gradient.join(device);
}

}  // namespace

void run(const GradientProblem& problem, const Device& device, Scratch scratch) {
  visit_compute_type(problem.compute, [&]<class T>(T) {
    visit_slope<T>(problem.metric,
                   [&](const auto& metric) { run_gradient(metric, problem, device, scratch); });
  });
}

}  // namespace jaxops::cuda
