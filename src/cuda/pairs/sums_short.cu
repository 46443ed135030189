// Kernel sums and their gradients for points in space, where a tile would spend most of its time on
// staging. A thread has one own row in registers, and the block reads each other row at once from
// shared memory. A pair of a logsumexp then takes about 20 instructions.
#include "cuda/pairs/formulas.h"
#include "cuda/pairs/sums.h"

namespace jaxops::cuda {
namespace {

// With its scale or its log-weight, a row of this many features is one run.
constexpr int kFeatures = kRun - 1;
constexpr int kBlockRows = 128;

// A query's features and scale, or a point's features and log-weight.
struct Row : Run<float> {
  JAXOPS_DEVICE float last() const { return values[kFeatures]; }

  // Between tame rows, no distance is doubted, and none is infinite or NaN.
  JAXOPS_DEVICE bool is_tame() const {
    constexpr float kLeast = 0x1p-26f, kMost = 0x1p40f;
    bool tame = true;
    JAXOPS_UNROLL
    for (int k = 0; k < kFeatures; ++k) {
      tame &= abs(values[k]) < kMost && (values[k] == 0 || abs(values[k]) >= kLeast);
    }
    return tame;
  }

  static JAXOPS_DEVICE Row at(const float* from, int64_t d, float last) {
    Row row{};
    JAXOPS_UNROLL
    for (int k = 0; k < kFeatures; ++k) {
      if (k < d) row[k] = load(from + k);
    }
    row[kFeatures] = last;
    return row;
  }
};

// Any metric's state for two rows.
struct ReduceRows {
  Row a, b;

  template <class Metric>
  JAXOPS_DEVICE Pack<float, 1> operator()(const Metric& metric) const {
    Pack<float, 1> state{};
    JAXOPS_UNROLL
    for (int k = 0; k < kFeatures; ++k) metric.step(state, a[k], b[k]);
    return state;
  }
};

// Tame rows get the same bits either way.
template <bool kTame, class Metric>
JAXOPS_DEVICE float measure(const Distance<Metric>& distance, Row a, Row b) {
  Pack<float, 1> state = ReduceRows{a, b}(distance.metric);
  if constexpr (!kTame && MayDoubt<Metric>) {
    if (a[0] != b[0] || a[1] != b[1] || a[2] != b[2]) distance.flag(state);
    if (distance.doubts(state)) return careful_distance(distance.metric, ReduceRows{a, b});
  }
  return distance.finish(state);
}

// Beyond the edge, a point is absent. One that is absent holds zeros, and so is tame.
template <int kChannels>
struct Point {
  Row row{{0, 0, 0, -INFINITY}};
  Run<float> values{};

  Point() = default;
  JAXOPS_DEVICE Point(const KernelSum<float>& sum, const Pairs::Offsets& at, int64_t j) {
    const float log_weight = sum.log_weight(at, j);
    if (log_weight == -INFINITY) return;
    row = Row::at(sum.point_row(at, j), sum.pairs.d, log_weight);
    JAXOPS_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      if (c < sum.channels) values[c] = sum.value(at, j, c);
    }
  }
  JAXOPS_DEVICE bool is_tame() const { return row.is_tame() && all_finite(values); }
};

// Beyond the edge, a query is silent.
template <int kChannels>
struct AskedQuery {
  Row row{};
  Query<float> query{};
  Vector<float, kChannels> g{}, baselines{};

  AskedQuery() = default;
  JAXOPS_DEVICE AskedQuery(const KernelSum<float>& sum, const Pairs::Offsets& at, int64_t i)
      : row(Row::at(sum.query_row(at, i), sum.pairs.d, sum.scale(at, i))), query(sum.query(at, i)) {
    bool asked = false;
    JAXOPS_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      if (c >= sum.channels) break;
      g[c] = sum.cotangent(at, i, c), baselines[c] = sum.baseline(at, i, c);
      asked |= g[c] != 0;
    }
    if (!asked) query.silence();
  }
  JAXOPS_DEVICE bool is_tame() const { return row.is_tame(); }
};

// Calls take(offsets, whether all staged rows are tame, the chunk) after staging each of a
// block's chunks.
template <class Other, class Take>
JAXOPS_DEVICE void for_chunks(const KernelSum<float>& sum, ResultBlocks::Block block,
                              Other (&staged)[kBlockRows], Take take) {
  JAXOPS_NO_UNROLL
  for (int64_t c = sum.begin(block.part); c < sum.begin(block.part + 1); ++c) {
    const Chunking::Place chunk = sum.place(block.batch, c);
    const Pairs::Offsets at = sum.pairs.batches.locate(chunk.batch);
    const Other other =
        thread_index() < chunk.rows ? Other(sum, at, chunk.first + thread_index()) : Other();
    sync_block();
    staged[thread_index()] = other;
    const bool tame = !any_in_block(!other.is_tame());
    if (block.row + thread_index() < sum.own_count) take(at, tame, chunk);
  }
}

template <class Metric, int kChannels>
struct ShortSum {
  using Shared = Point<kChannels>[kBlockRows];
  static constexpr int kThreads = kBlockRows, kResident = kChannels ? 4 : 6;
  // Points that share a look at the shift and a compensated addition. More take more registers, and
  // each is a rounding among those that sums_product.h counts.
  static constexpr int kGroup = 16;

  KernelSum<float> sum;
  ResultBlocks blocks;
  Distance<Metric> distance;

  JAXOPS_DEVICE void operator()(Shared& points) const {
    const ResultBlocks::Block block = blocks.locate(sum, block_index());
    const int64_t i = block.row + thread_index();
    Row query{};
    int64_t left_out = -1;
    if (i < sum.own_count) {
      const Pairs::Offsets at = sum.pairs.batches.locate(block.batch);
      query = Row::at(sum.query_row(at, i), sum.pairs.d, sum.scale(at, i));
      left_out = sum.left_out_by(at, i);
    }
    const bool tame_query = query.is_tame() && is_finite(query.last());
    RunningSums<float> sums = sum.no_sums();
    for_chunks(sum, block, points, [&](const Pairs::Offsets&, bool tame, Chunking::Place chunk) {
      const int count = chunk.rows;
      if (tame && tame_query && (left_out < chunk.first || left_out >= chunk.first + count)) {
        JAXOPS_NO_UNROLL
        for (int j = 0; j < count; j += kGroup) take<kGroup, true>(query, points + j, sums);
      } else {
        JAXOPS_NO_UNROLL
        for (int j = 0; j < count; ++j) {
          if (chunk.first + j != left_out) take<1, false>(query, points + j, sums);
        }
      }
    });
    if (i >= sum.own_count) return;
    Run<float> values = sums.values.total();
    JAXOPS_NO_UNROLL
    for (int c = 0; c < sum.channels; ++c, values = {values[1], values[2], values[3]}) {
      sum.store_sum(block.part, block.batch * sum.own_count + i, c, sums.shift, sums.weights.total,
                    values[0]);
    }
  }

 private:
  template <int kCount, bool kTame>
  JAXOPS_DEVICE void take(Row query, const Point<kChannels>* points,
                          RunningSums<float>& sums) const {
    const float scale = query.last();
    float distances[kCount], weights[kCount], top = -INFINITY;
    JAXOPS_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const Row point = points[j].row;
      distances[j] = measure<kTame>(distance, query, point);
      // With finite factors, an absent point's -inf needs no test.
      weights[j] = kTame ? fma(-scale, distances[j], point.last())
                         : logit(point.last(), scale, distances[j]);
      top = fmaxf(top, weights[j]);
    }
    if (sum.is_shifted()) sums.admit(top);
    JAXOPS_UNROLL
    for (int j = 0; j < kCount; ++j) weights[j] = exponential(weights[j] - sums.shift);
    if (!sum.profile.is_flat()) {
      JAXOPS_UNROLL
      for (int j = 0; j < kCount; ++j)
        weights[j] = sum.with_height(weights[j], scale * distances[j]);
    }

    float total = 0;
    Run<float> products{};
    JAXOPS_UNROLL
    for (int j = 0; j < kCount; ++j) {
      total += weights[j];
      if (!kTame && weights[j] == 0) continue;
      JAXOPS_UNROLL
      for (int c = 0; c < kChannels; ++c)
        products[c] = fma(weights[j], points[j].values[c], products[c]);
    }
    sums.weights.add(total);
    if (kChannels > 0) sums.values.add(products);
  }
};

template <class Metric, int kChannels, bool kOwnsPoints>
struct ShortSumGradient {
  using Own = std::conditional_t<kOwnsPoints, Point<kChannels>, AskedQuery<kChannels>>;
  using Other = std::conditional_t<kOwnsPoints, AskedQuery<kChannels>, Point<kChannels>>;
  using Shared = Other[kBlockRows];
  static constexpr int kThreads = kBlockRows, kResident = 5;
  // Pairs whose instructions interleave, and pairs that are summed plainly.
  static constexpr int kGroup = 4, kPlainPairs = 32;

  KernelSum<float> sum;
  ResultBlocks blocks;
  Distance<Metric> distance;

  JAXOPS_DEVICE void operator()(Shared& others) const {
    const ResultBlocks::Block block = blocks.locate(sum, block_index());
    const int64_t index = block.row + thread_index();
    CompensatedRun<float> row, values;
    for_chunks(sum, block, others, [&](const Pairs::Offsets& at, bool tame, Chunking::Place chunk) {
      const Own own(sum, at, index);
      const auto point = [&](int j) { return kOwnsPoints ? index : chunk.first + j; };
      JAXOPS_NO_UNROLL
      for (int first = 0; first < chunk.rows; first += kPlainPairs) {
        Terms terms;
        const bool fast = tame && own.is_tame();
        JAXOPS_NO_UNROLL
        for (int j = first; fast && j < first + kPlainPairs; j += kGroup) {
          JAXOPS_UNROLL
          for (int e = 0; e < kGroup; ++e) take<true>(own, others[j + e], point(j + e), terms);
        }
        if (!fast || !all_finite(terms.row) || !all_finite(terms.values)) {
          terms = {};
          JAXOPS_NO_UNROLL
          for (int j = first; j < first + kPlainPairs; ++j)
            take<false>(own, others[j], point(j), terms);
        }
        row.add(terms.row);
        if (kOwnsPoints) values.add(terms.values);
      }
    });
    if (index >= sum.own_count) return;
    float* to = sum.result_row(block.part, block.batch * sum.own_count + index);
    write_elements(to, row.total(), sum.feature_columns);
    to += sum.feature_columns;
    if (sum.has_scalar) store(to++, row.sums[kFeatures].total);
    if (kOwnsPoints) write_elements(to, values.total(), sum.value_columns);
  }

 private:
  // Shaped like a Point.
  struct Terms {
    Run<float> row{}, values{};
  };

  template <bool kFast>
  JAXOPS_DEVICE void take(const Own& own, const Other& other, int64_t j, Terms& terms) const {
    if constexpr (kOwnsPoints) {
      take<kFast>(other, own, own.row, other.row, j, terms);
    } else {
      take<kFast>(own, other, own.row, other.row, j, terms);
    }
  }

  template <bool kFast>
  JAXOPS_DEVICE void take(const AskedQuery<kChannels>& asked, const Point<kChannels>& point,
                          Row own, Row other, int64_t j, Terms& terms) const {
    float gain = 0;
    JAXOPS_UNROLL
    for (int c = 0; c < kChannels; ++c)
      gain = fma(asked.g[c], point.values[c] - asked.baselines[c], gain);
    const float measured = measure<kFast>(distance, own, other);
    const Slopes<float> slopes = sum.slopes(asked.query, j, point.row.last(), measured, gain);
    const float length = sum.profile.divisor(asked.query.scale, measured);

    const Metric& metric = distance.metric;
    const auto weights = metric.weigh(slopes.distance, length);
    JAXOPS_UNROLL
    for (int k = 0; k < kFeatures; ++k) {
      terms.row[k] =
          kFast ? metric.pull(terms.row[k], weights, own[k], other[k])
                : terms.row[k] + careful_term(metric, slopes.distance, own[k], other[k], length);
    }
    terms.row[kFeatures] += kOwnsPoints ? slopes.log_weight : slopes.scale;
    if (kOwnsPoints && (kFast || slopes.values != 0)) {
      JAXOPS_UNROLL
      for (int c = 0; c < kChannels; ++c) {
        terms.values[c] = fma(slopes.values, asked.g[c], terms.values[c]);
      }
    }
  }
};

template <class Kernel, class Metric>
void launch_short(KernelSum<float>& sum, const Distance<Metric>& distance, const Device& device,
                  Scratch scratch) {
  const ResultBlocks blocks(sum, kBlockRows, 1, 1);
  const int64_t count = sum.cut_for(kBlockRows, Kernel::kResident, blocks, device, scratch);
  launch(device, count, Kernel{sum, blocks, distance});
}

template <class Metric>
auto* launcher_for(const KernelSum<float>& sum) {
  if (!sum.is_gradient) {
    return sum.has(sum.kValues) ? launch_short<ShortSum<Metric, kRun>, Metric>
                                : launch_short<ShortSum<Metric, 0>, Metric>;
  }
  if (sum.owns_points) {
    return sum.channels > 1 ? launch_short<ShortSumGradient<Metric, kRun, true>, Metric>
                            : launch_short<ShortSumGradient<Metric, 1, true>, Metric>;
  }
  return sum.channels > 1 ? launch_short<ShortSumGradient<Metric, kRun, false>, Metric>
                          : launch_short<ShortSumGradient<Metric, 1, false>, Metric>;
}

}  // namespace

bool launch_short_sums(KernelSum<float>& sum, const KernelProblem& problem, const Device& device,
                       Scratch scratch) {
  if (problem.d > kFeatures || problem.channels > kRun) return false;
  if (problem.spans || problem.excluded.columns > 1) return false;
  bool launched = false;
  visit_distance<float>(problem.metric, [&]<class Metric>(const Metric& metric) {
    if constexpr (kInKernelSums<Metric> && !TakesWeights<Metric>) {
      launcher_for<Metric>(sum)(sum, {metric, problem}, device, scratch);
      launched = true;
    }
  });
  return launched;
}

}  // namespace jaxops::cuda
