// Distances from the expansion. Both of its kernels are launched, and the probe's count makes one
// of them return at once. Each recomputes the few pairs that cancel from their differences.
#include "cuda/expansion.h"

namespace jaxops::cuda {
namespace {

// A warp has 64 x 32 pairs, as 4 x 4 fragments. Rows of y enter a fragment in such an order that a
// thread ends up with 8 rows, 8 apart, by two runs of columns, 16 apart.
constexpr int kWarpRows = 64, kWarpColumns = 32, kWarpsAcross = kTensorSide / kWarpColumns;
constexpr int kRowGap = 8, kRunGap = 16;

template <class T>
struct Dots {
  Pack<T, 4> fragments[4][4] = {};

  JAXOPS_DEVICE T operator()(int r, int c) const {
    return fragments[r / 2][c / 2][r % 2 * 2 + c % 2];
  }
};

JAXOPS_DEVICE int warp_row() { return thread_index() / kWarp / kWarpsAcross * kWarpRows; }
JAXOPS_DEVICE int warp_column() { return thread_index() / kWarp % kWarpsAcross * kWarpColumns; }

struct Estimate {
  float squared;
  bool trusted;
};

template <class Metric>
struct Tiles {
  // Repairing more of a warp's pairs takes longer than the direct kernel does for the whole tile.
  static constexpr int kMostRepairs = 192;

  Expansion expansion;
  Distance<Metric> exact;
  Tiling tiling;
  bool* unfinished;

  // Stores estimate(r, c, x's entry of `table`, y's) for this thread's pairs, and repairs those
  // that are not trusted. Returns false, to the whole block, if they are too many.
  template <class Entry, class Estimator>
  JAXOPS_DEVICE bool finish(Tiling::Tile tile, const Entry* table, Estimator estimate) const {
    const Pairs& pairs = expansion.pairs;
    const Pairs::Offsets at = pairs.batches.locate(tile.batch);
    const Pair first{tile.corner.i + warp_row() + fragment_group(),
                     tile.corner.j + warp_column() + kRun * fragment_quad()};
    const Pair rows = expansion.numbers(at, first);
    const int64_t corner = pairs.result_index(at, first);
    const int counts[2] = {run_length(pairs.m - first.j), run_length(pairs.m - first.j - kRunGap)};
    Entry columns[2 * kRun];
    JAXOPS_UNROLL
    for (int c = 0; c < 2 * kRun; ++c)
      columns[c] = load(table + rows.j + c / kRun * kRunGap + c % kRun);

    uint64_t marks = 0;
    specialize(pairs.plain[kResult], [&](auto plain) {
      JAXOPS_UNROLL
      for (int r = 0; r < kWarpRows / kRowGap; ++r) {
        if (first.i + r * kRowGap >= pairs.n) break;
        const Entry row = load(table + rows.i + r * kRowGap);
        JAXOPS_UNROLL
        for (int h = 0; h < 2; ++h) {
          Run<float> values;
          JAXOPS_UNROLL
          for (int e = 0; e < kRun; ++e) {
            const int c = h * kRun + e;
            const auto [squared, trusted] = estimate(r, c, row, columns[c]);
            values[e] = kIsSquared<Metric> ? squared : approximate_sqrt(squared);
            if (!trusted) marks |= mark(r, c);
          }
          write<plain.value>(pairs.arrays[kResult], corner + r * kRowGap * pairs.m + h * kRunGap,
                             values, counts[h]);
        }
      }
    });
    constexpr uint64_t kEveryRow = 0x0101010101010101;
    marks &= kEveryRow * (((1 << counts[0]) - 1) | ((1 << counts[1]) - 1) << kRun);

    const int repairs = ballot(marks != 0) ? sum_lanes(count_bits(marks), kWarp) : 0;
    if (any_in_block(repairs > kMostRepairs)) return false;
    if (repairs > 0) {
      repair(pairs, tile.batch, first, {kRowGap, kRunGap}, marks,
             [this](const Rows& pair, int team) {
               const auto state = reduce_pair<kRepairRuns>(exact, pair, team);
               return exact.doubts(state) ? exact.careful(pair, team) : exact.finish(state);
             });
    }
    return true;
  }

  JAXOPS_DEVICE void report(bool finished) const {
    if (thread_index() == 0) store(unfinished + block_index(), !finished);
  }

 private:
  static constexpr int kRepairRuns = 4;  // In flight per lane: a whole row of 128 features.
};

// Three float16 products, low x high, high x low and high x high, make one of float32's precision.
template <class Metric>
struct HalvesTile {
  static constexpr int kThreads = 256, kResident = 2;
  static constexpr int kStages = 3;
  static constexpr int kStageBytes = 2 * kTensorSide * kRowBytes;  // x's rows, and then y's.

  struct Shared {
    char stages[kStages * kStageBytes];
  };

  Tiles<Metric> tiles;
  float threshold;  // The least squared distance to trust, relative to |x|^2 + |y|^2.

  JAXOPS_DEVICE void operator()(Shared& shared) const {
    const Expansion& e = tiles.expansion;
    if (!e.halves_suffice()) return tiles.report(false);
    Dots<float> dots;
    multiply(dots, shared_address(shared.stages));
    tiles.report(tiles.finish(
        tiles.tiling[block_index()], e.scales, [&](int r, int c, RowScale x, RowScale y) {
          const float norms = x.norm + y.norm;
          const float squared = fma(dots(r, c) * y.factor, -2 * x.factor, norms);
          return Estimate{squared, squared > threshold * norms};
        }));
  }

 private:
  JAXOPS_DEVICE void multiply(Dots<float>& dots, SharedAddress stages) const {
    const Expansion& e = tiles.expansion;
    const Tiling::Tile tile = tiles.tiling[block_index()];
    const Pair first = e.numbers(e.pairs.batches.locate(tile.batch), tile.corner);
    // Registers are short, so a thread counts segments in 32 bits.
    const int row = thread_index() / kSegments, segment = thread_index() % kSegments;
    const uint32_t chunks = e.chunks, stride = chunks * kSegments;
    uint32_t x = (first.i + row) * stride + segment,
             y = (first.j + shuffled(row)) * stride + segment;
    const auto* segments = reinterpret_cast<const Vector<uint16_t, kSegmentHalves>*>(e.halves);
    const auto prefetch = [&](uint32_t chunk) {
      const SharedAddress to = stages + chunk % kStages * kStageBytes + swizzled(row, segment);
      if (chunk < chunks) {
        JAXOPS_UNROLL
        for (int r = 0; r < kTensorSide; r += kThreads / kSegments) {
          copy_async(to + r * kRowBytes, segments + (x + r * stride));
          copy_async(to + (kTensorSide + r) * kRowBytes, segments + (y + r * stride));
        }
      }
      x += kSegments, y += kSegments;
      commit_copies();
    };

    for (uint32_t chunk = 0; chunk < kStages - 1; ++chunk) prefetch(chunk);
    JAXOPS_NO_UNROLL
    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
      await_copies<kStages - 2>();
      sync_block();
      prefetch(chunk + kStages - 1);
      add_chunk(dots, stages + chunk % kStages * kStageBytes);
    }
  }

  static JAXOPS_DEVICE void add_chunk(Dots<float>& dots, SharedAddress stage) {
    const int lane = thread_index() % kWarp;
    const SharedAddress x_first = stage + swizzled(warp_row() + lane % 16, lane / 16);
    const SharedAddress y_first =
        stage + swizzled(kTensorSide + warp_column() + lane % 8, lane / 8);
    Pack<uint32_t, 4> y_high[4], y_low[4];
    JAXOPS_UNROLL
    for (int c = 0; c < 4; ++c) {
      y_high[c] = load_matrices(moved(y_first, 8 * c, kHigh));
      y_low[c] = load_matrices(moved(y_first, 8 * c, kLow));
    }
    JAXOPS_UNROLL
    for (int r = 0; r < 4; ++r) {
      // Each is 16 of the chunk's features.
      const auto x = [&](int segment) { return load_matrices(moved(x_first, 16 * r, segment)); };
      const Pack<uint32_t, 4> x_low[] = {x(kLow), x(kLow + 2)}, x_high[] = {x(kHigh), x(kHigh + 2)};
      JAXOPS_UNROLL
      for (int c = 0; c < 4; ++c) {
        const Pack<float, 4> sum = chunk_product(x_high, x_low, y_high[c], y_low[c]);
        JAXOPS_UNROLL
        for (int e = 0; e < 4; ++e) dots.fragments[r][c][e] += sum[e];
      }
    }
  }
};

// In float64 next to nothing cancels. Rows are centred and widened on their way to shared memory.
template <class Metric>
struct DoublesTile {
  static constexpr int kThreads = kWarpsAcross * kWarp, kResident = 2;
  static constexpr int kDepth = 4 * kRun, kStagedRows = kWarpRows + kTensorSide;
  static constexpr int kRowsAtOnce = kThreads / 4, kFetches = kStagedRows / kRowsAtOnce;

  // Lane q of a group reads the two halves of run q. Any order of features gives the same product.
  using Stage = Vector<double, 2>[2][kStagedRows][4];
  struct Shared {
    Stage stages[2];
  };

  Tiles<Metric> tiles;

  JAXOPS_DEVICE void operator()(Shared& shared) const {
    const Expansion& e = tiles.expansion;
    if (e.halves_suffice()) return;
    // Each feature may round the norms and the product by 2^-53. That must stay below 2^-20.
    const double threshold = e.pairs.d * 0x1p-32;
    Tiling::Tile band = tiles.tiling[block_index()];
    const int64_t end = min_of(band.corner.i + kTensorSide, e.pairs.n);
    bool finished = true;
    JAXOPS_NO_UNROLL
    for (; finished && band.corner.i < end; band.corner.i += kWarpRows) {
      Dots<double> dots;
      multiply(dots, band, shared);
      finished = tiles.finish(band, e.norms, [&](int r, int c, double x, double y) {
        const double squared = fma(dots(r, c), -2.0, x + y);
        const float rounded = squared;
        return Estimate{rounded, squared > threshold * (x + y) &&
                                     rounded >= Format<float>::kLeast && is_finite(rounded)};
      });
    }
    tiles.report(finished);
  }

 private:
  JAXOPS_DEVICE void multiply(Dots<double>& dots, Tiling::Tile band, Shared& shared) const {
    const Expansion& e = tiles.expansion;
    const Pairs& pairs = e.pairs;
    const Pairs::Offsets at = pairs.batches.locate(band.batch);
    const int quad = fragment_quad(), row = thread_index() / 4;
    const int64_t origin = (e.origin_count > 1 ? band.batch : 0) * pairs.d;
    const auto role = [](int f) { return f * kRowsAtOnce < kWarpRows ? kX : kY; };

    // Rows beyond the edges repeat the last one.
    const int64_t starts[] = {at[kX] + band.corner.i * pairs.d, at[kY] + band.corner.j * pairs.d};
    const int lasts[] = {int(min_of(pairs.n - band.corner.i, kWarpRows)) - 1,
                         int(min_of(pairs.m - band.corner.j, kTensorSide)) - 1};

    Raw<float> next[kFetches], next_centre;
    const auto prefetch = [&](int64_t k) {
      const int count = run_length(pairs.d - k);
      specialize(pairs.plain_rows(), [&](auto plain) {
        next_centre = fetch<float, plain.value>({e.origins, DType::kFloat32}, origin + k, count);
        JAXOPS_UNROLL
        for (int f = 0; f < kFetches; ++f) {
          const int wanted = f * kRowsAtOnce + row - (role(f) == kX ? 0 : kWarpRows);
          const uint32_t point = wanted < lasts[role(f)] ? wanted : lasts[role(f)];
          next[f] = fetch<float, plain.value>(pairs.arrays[role(f)],
                                              starts[role(f)] + point * pairs.d + k, count);
        }
      });
    };

    prefetch(quad * kRun);
    JAXOPS_NO_UNROLL
    for (int64_t k = 0; k < pairs.d; k += kDepth) {
      Stage& stage = shared.stages[k / kDepth % 2];
      const Run<double> centre = convert<double>(bit_cast<Run<float>>(next_centre));
      JAXOPS_UNROLL
      for (int f = 0; f < kFetches; ++f) {
        const Run<float> run = decode<float>(next[f], pairs.arrays[role(f)].dtype);
        stage[0][f * kRowsAtOnce + row][quad] = {run[0] - centre[0], run[1] - centre[1]};
        stage[1][f * kRowsAtOnce + row][quad] = {run[2] - centre[2], run[3] - centre[3]};
      }
      sync_block();
      prefetch(k + kDepth + quad * kRun);
      add_stage(dots, stage);
    }
  }

  static JAXOPS_DEVICE void add_stage(Dots<double>& dots, const Stage& stage) {
    const int group = fragment_group(), quad = fragment_quad();
    JAXOPS_UNROLL
    for (int h = 0; h < 2; ++h) {
      Vector<double, 2> y[4];
      JAXOPS_UNROLL
      for (int c = 0; c < 4; ++c) {
        y[c] = stage[h][kWarpRows + warp_column() + shuffled(8 * c + group)][quad];
      }
      JAXOPS_UNROLL
      for (int r = 0; r < 4; ++r) {
        const Vector<double, 2> upper = stage[h][16 * r + group][quad];
        const Vector<double, 2> lower = stage[h][16 * r + 8 + group][quad];
        JAXOPS_UNROLL
        for (int c = 0; c < 4; ++c) {
          mma_float64(dots.fragments[r][c], {upper[0], lower[0], upper[1], lower[1]}, y[c][0],
                      y[c][1]);
        }
      }
    }
  }
};

// Tensor cores still win with tiles and multiprocessors that are this many times too large.
constexpr int kMostWaste = 4;
// The contract's 1e-5, less what rounding the rows to halves and the result can take of it.
constexpr float kTolerance = 8.5e-6f;

template <class Metric>
const bool* launch_tiles(const PairwiseProblem& problem, const Device& device, Scratch scratch) {
  const Tiling tiling(problem, kTensorSide);
  const int64_t paid =
      std::max<int64_t>(tiling.count, device.multiprocessors) * kTensorSide * kTensorSide;
  if (!is_large(problem, device) || paid > problem.result_size * kMostWaste) return nullptr;
  Tiles<Metric> tiles{
      Expansion(problem), {Metric(), problem}, tiling, scratch.take<bool>(tiling.count)};
  if (tiles.expansion.rows() * tiles.expansion.chunks * kSegments > UINT32_MAX) return nullptr;
  if (!tiles.unfinished || !tiles.expansion.take(scratch)) return nullptr;

  // Relative to |x|^2 + |y|^2: the products, the norms' roundings, and one more per chunk.
  const float error = chunk_error(device) + 0x1p-23f + tiles.expansion.chunks * 0x1p-25f;
  const float threshold = error / (kIsSquared<Metric> ? kTolerance : 2 * kTolerance);
  tiles.expansion.pack(device);
  tiles.expansion.probe(device, threshold);
  launch(device, tiling.count, HalvesTile<Metric>{tiles, threshold});
  if (device.has_fast_float64()) launch(device, tiling.count, DoublesTile<Metric>{tiles});
  return tiles.unfinished;
}

}  // namespace

const bool* launch_tensor_distances(const PairwiseProblem& problem, bool squared,
                                    const Device& device, Scratch scratch) {
  return squared ? launch_tiles<SqEuclidean<float>>(problem, device, scratch)
                 : launch_tiles<Euclidean<float>>(problem, device, scratch);
}

}  // namespace jaxops::cuda
