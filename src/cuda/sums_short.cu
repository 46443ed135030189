// Kernel sums and their gradients for points in space, where a tile would spend most of its time on
// staging. A thread has one own row in registers, and the block reads each other row at once from
// shared memory. A pair of a logsumexp then takes about 20 instructions.
#include "cuda/reductions.h"
#include "cuda/sums.h"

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

  static JAXOPS_DEVICE Row at(const float* from, int64_t d) {
    Row row{};
    JAXOPS_UNROLL
    for (int k = 0; k < kFeatures; ++k) {
      if (k < d) row[k] = load(from + k);
    }
    row[kFeatures] = load(from + d);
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

// Beyond the edge, a point is absent.
template <int kChannels>
struct Point {
  Row row{{0, 0, 0, -INFINITY}};
  Run<float> values{};

  Point() = default;
  JAXOPS_DEVICE Point(const KernelSum<float>& sum, const Pairs::Offsets& at, int64_t j)
      : row(Row::at(sum.point_row(at, j), sum.pairs.d)) {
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
      : row(Row::at(sum.query_row(at, i), sum.pairs.d)), query(sum.query(at, i)) {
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

// Calls take(offsets, whether all staged rows are tame, how many there are) after staging each of a
// block's chunks.
template <class Other, class Take>
JAXOPS_DEVICE void for_chunks(const KernelSum<float>& sum, SweepBlocks::Block block,
                              Other (&staged)[kBlockRows], Take take) {
  JAXOPS_NO_UNROLL
  for (int64_t c = sum.begin(block.part); c < sum.begin(block.part + 1); ++c) {
    const Sweep::Place chunk = sum.place(block.batch, c);
    const Pairs::Offsets at = sum.pairs.batches.locate(chunk.batch);
    const Other other =
        thread_index() < chunk.rows ? Other(sum, at, chunk.first + thread_index()) : Other();
    sync_block();
    staged[thread_index()] = other;
    const bool tame = !any_in_block(!other.is_tame());
    if (block.row + thread_index() < sum.own_count) take(at, tame, chunk.rows);
  }
}

template <class Metric, int kChannels>
struct ShortSum {
  using Shared = Point<kChannels>[kBlockRows];
  static constexpr int kThreads = kBlockRows, kResident = kChannels ? 4 : 6;
  // Points that share a look at the shift and a compensated addition. More take more registers.
  static constexpr int kGroup = 16;

  KernelSum<float> sum;
  SweepBlocks blocks;
  Distance<Metric> distance;

  JAXOPS_DEVICE void operator()(Shared& points) const {
    const SweepBlocks::Block block = blocks.locate(sum, block_index());
    const int64_t i = block.row + thread_index();
    const Row query =
        i < sum.own_count
            ? Row::at(sum.query_row(sum.pairs.batches.locate(block.batch), i), sum.pairs.d)
            : Row{};
    const bool tame_query = query.is_tame() && is_finite(query.last());
    RunningSums<float> sums = sum.no_sums();
    for_chunks(sum, block, points, [&](const Pairs::Offsets&, bool tame, int count) {
      if (tame && tame_query) {
        JAXOPS_NO_UNROLL
        for (int j = 0; j < count; j += kGroup) take<kGroup, true>(query, points + j, sums);
      } else {
        JAXOPS_NO_UNROLL
        for (int j = 0; j < count; ++j) take<1, false>(query, points + j, sums);
      }
    });
    if (i >= sum.own_count) return;
    Run<float> values = sums.values.total;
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
  SweepBlocks blocks;
  Distance<Metric> distance;

  JAXOPS_DEVICE void operator()(Shared& others) const {
    const SweepBlocks::Block block = blocks.locate(sum, block_index());
    const int64_t index = block.row + thread_index();
    CompensatedRun<float> row, values;
    for_chunks(sum, block, others, [&](const Pairs::Offsets& at, bool tame, int count) {
      const Own own(sum, at, index);
      JAXOPS_NO_UNROLL
      for (int first = 0; first < count; first += kPlainPairs) {
        Terms terms;
        const bool fast = tame && own.is_tame();
        JAXOPS_NO_UNROLL
        for (int j = first; fast && j < first + kPlainPairs; j += kGroup) {
          JAXOPS_UNROLL
          for (int e = 0; e < kGroup; ++e) take<true>(own, others[j + e], terms);
        }
        if (!fast || !all_finite(terms.row) || !all_finite(terms.values)) {
          terms = {};
          JAXOPS_NO_UNROLL
          for (int j = first; j < first + kPlainPairs; ++j) take<false>(own, others[j], terms);
        }
        row.add(terms.row);
        if (kOwnsPoints) values.add(terms.values);
      }
    });
    if (index >= sum.own_count) return;
    float* to = sum.result_row(block.part, block.batch * sum.own_count + index);
    const int d = sum.pairs.d;
    write_elements(to, row.total, d);
    store(to + d, row.total[kFeatures]);
    if (kOwnsPoints && sum.has_values()) write_elements(to + d + 1, values.total, sum.channels);
  }

 private:
  // Shaped like a Point.
  struct Terms {
    Run<float> row{}, values{};
  };

  template <bool kFast>
  JAXOPS_DEVICE void take(const Own& own, const Other& other, Terms& terms) const {
    if constexpr (kOwnsPoints) {
      take<kFast>(other, own, own.row, other.row, terms);
    } else {
      take<kFast>(own, other, own.row, other.row, terms);
    }
  }

  template <bool kFast>
  JAXOPS_DEVICE void take(const AskedQuery<kChannels>& asked, const Point<kChannels>& point,
                          Row own, Row other, Terms& terms) const {
    float gain = 0;
    JAXOPS_UNROLL
    for (int c = 0; c < kChannels; ++c)
      gain = fma(asked.g[c], point.values[c] - asked.baselines[c], gain);
    const float length = measure<kFast>(distance, own, other);
    const Shares<float> shares = sum.shares(asked.query, point.row.last(), length, gain);

    const Metric& metric = distance.metric;
    const auto weights = metric.weigh(shares.distance, length);
    JAXOPS_UNROLL
    for (int k = 0; k < kFeatures; ++k) {
      terms.row[k] =
          kFast ? metric.pull(terms.row[k], weights, own[k], other[k])
                : terms.row[k] + careful_term(metric, shares.distance, own[k], other[k], length);
    }
    terms.row[kFeatures] += kOwnsPoints ? shares.log_weight : shares.scale;
    if (kOwnsPoints && (kFast || shares.values != 0)) {
      JAXOPS_UNROLL
      for (int c = 0; c < kChannels; ++c) {
        terms.values[c] = fma(shares.values, asked.g[c], terms.values[c]);
      }
    }
  }
};

template <class Kernel, class Metric>
void launch_short(KernelSum<float>& sum, const Distance<Metric>& distance, const Device& device,
                  Scratch scratch) {
  const SweepBlocks blocks(sum, kBlockRows, 1, 1);
  const int64_t count = sum.cut_for(kBlockRows, Kernel::kResident, blocks, device, scratch);
  launch(device, count, Kernel{sum, blocks, distance});
}

template <class Metric>
auto* launcher_for(const KernelSum<float>& sum) {
  if (sum.kind == PairwiseProblem::kKernelSum) {
    return sum.has_values() ? launch_short<ShortSum<Metric, kRun>, Metric>
                            : launch_short<ShortSum<Metric, 0>, Metric>;
  }
  if (sum.owns_points()) {
    return sum.channels > 1 ? launch_short<ShortSumGradient<Metric, kRun, true>, Metric>
                            : launch_short<ShortSumGradient<Metric, 1, true>, Metric>;
  }
  return sum.channels > 1 ? launch_short<ShortSumGradient<Metric, kRun, false>, Metric>
                          : launch_short<ShortSumGradient<Metric, 1, false>, Metric>;
}

}  // namespace

bool launch_short_sums(KernelSum<float>& sum, const PairwiseProblem& problem, const Device& device,
                       Scratch scratch) {
  if (problem.d > kFeatures || problem.channels > kRun) return false;
  bool launched = false;
  visit_metric<DistancesOf<float>>(
      problem.distance, problem, [&]<class Metric>(const Metric& metric) {
        if constexpr (kInKernelSums<Metric> && !TakesWeights<Metric>) {
          launcher_for<Metric>(sum)(sum, {metric, problem}, device, scratch);
          launched = true;
        }
      });
  return launched;
}

}  // namespace jaxops::cuda
