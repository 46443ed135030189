// What the kernels of kernel sums share: the problem as they see it, a query's running sums, and a
// pair's share of the gradient.
//
// The gradient needs the very logits that the sum had. All these kernels take a pair's features in
// the same order, and none cuts them into parts.
#pragma once

#include "cuda/pairs/chunking.h"
#include "cuda/pairs/spans.h"
#include "ops/reducers/logsumexp.h"

namespace jaxops::cuda {

// As accurate as exp_logit.
struct Exponential {
  JAXOPS_DEVICE float operator()(float x) const { return approximate_exp2(x * float{kLog2E}); }
  JAXOPS_DEVICE double operator()(double x) const { return exp_logit(x); }
};
template <class T>
JAXOPS_DEVICE T exponential(T x) {
  return Exponential{}(x);
}

// A query's weights, and up to a run of its weighted values, all divided by exp(shift).
template <class T>
struct RunningSums : LogSum<T, Exponential> {
  CompensatedRun<T> values;

  JAXOPS_DEVICE void admit(T peak) {
    if (!passes_shift(peak, this->shift)) return;
    const T factor = this->move_to(peak);
    JAXOPS_UNROLL
    for (int e = 0; e < kRun; ++e) values.sums[e].scale(factor);
  }
};

// The points that a query may meet, for the kernels that take spans and several exclusions.
struct Admitted {
  int64_t begin, end;
  Buffer left_out;
  int64_t columns;

  // A bit for each of the points from `first` on, for a run of them.
  JAXOPS_DEVICE uint32_t run_from(int64_t first) const {
    uint32_t bits = 0;
    JAXOPS_UNROLL
    for (int e = 0; e < kRun; ++e) bits |= (first + e >= begin && first + e < end) << e;
    JAXOPS_NO_UNROLL
    for (int64_t c = 0; c < columns; ++c) {
      const uint64_t place = uint64_t(load_index(left_out, c)) - first;
      bits &= place < kRun ? ~(1u << place) : ~0u;
    }
    return bits;
  }
};

// What the gradient knows of a query. A silent one has no cotangent or no points.
template <class T>
struct Query {
  T scale, shift, inverse_total;
  int64_t left_out;

  JAXOPS_DEVICE void silence() { inverse_total = 0; }
};

// The own rows are always those of `pairs`' x: for the points' gradient, x and y are exchanged.
// Distances are symmetric bit for bit, so that changes no logit.
template <class T>
struct KernelSum : Chunking {
  enum Own { kScales = kOwnRoles, kLogWeights, kExcluded, kValues, kTotals, kMeans };

  Operand own[kRoles - kOwnRoles];
  Spans spans;
  int64_t exclusions;
  Reduction reduction;
  Profile<T> profile;
  int64_t channels;
  int64_t width;  // Of an own row in `result`. A part of a sum has its shift and total at the end.

  // The rest is a gradient's: its side, and where a row of the result has what.
  bool is_gradient = false, owns_points = false, of_weights = false, has_scalar = false;
  int64_t feature_columns = 0, value_columns = 0;

  explicit KernelSum(const KernelSumProblem& problem)
      : KernelSum(problem, problem.channels + 2, {}, {}) {}

  explicit KernelSum(const KernelGradientProblem& problem)
      : KernelSum(with_own_rows_first(problem), problem.columns(), problem.cotangent,
                  problem.sums) {
    is_gradient = true, owns_points = !problem.of_x;
    of_weights = problem.of_weights, has_scalar = problem.scalar;
    feature_columns = problem.feature_columns(), value_columns = problem.value_columns();
  }

  // Cuts the other rows into chunks of `rows`, and into parts that fill the GPU. Returns how many
  // blocks to launch.
  int64_t cut_for(int rows, int resident, const ResultBlocks& blocks, const Device& device,
                  Scratch scratch) {
    cut<T>(rows, blocks.count, device.multiprocessors * resident * kWaves, scratch);
    return blocks.count * parts.value();
  }

  JAXOPS_INLINE const Operand& operand(Own role) const { return own[role - kScales]; }
  JAXOPS_INLINE bool has(Own role) const { return operand(role).slot > 0; }
  JAXOPS_DEVICE bool is_shifted() const { return reduction != Reduction::kSum; }

  // A batch's rows: of an operand, of query i's features, and of point j's.
  JAXOPS_DEVICE const T* row(Own role, const Pairs::Offsets& at, int64_t index) const {
    return static_cast<const T*>(operand(role).first.data) + at[role] +
           index * operand(role).stride;
  }
  JAXOPS_DEVICE const T* query_row(const Pairs::Offsets& at, int64_t i) const {
    return features(at, !owns_points, i);
  }
  JAXOPS_DEVICE const T* point_row(const Pairs::Offsets& at, int64_t j) const {
    return features(at, owns_points, j);
  }
  // Own rows are counted through the kept batches.
  JAXOPS_DEVICE T* result_row(int64_t part, int64_t row) const {
    return static_cast<T*>(result.data) + part * part_size + row * width;
  }

  JAXOPS_DEVICE T scale(const Pairs::Offsets& at, int64_t i) const {
    return load(row(kScales, at, i));
  }
  JAXOPS_DEVICE int64_t left_out_by(const Pairs::Offsets& at, int64_t i) const {
    const Operand& excluded = operand(kExcluded);
    return has(kExcluded) ? load_index(excluded.first, at[kExcluded] + i * excluded.stride) : -1;
  }
  JAXOPS_DEVICE Admitted admitted(const Pairs::Offsets& at, int64_t i) const {
    const Operand& excluded = operand(kExcluded);
    const int64_t origin = at[kExcluded];
    const Span span = spans.of(origin, i, i, owns_points ? own_count : other_count);
    return {span.begin, span.end, excluded.first + (origin + i * excluded.stride),
            has(kExcluded) ? exclusions : 0};
  }
  // The chunks in a part that some own rows can meet.
  JAXOPS_DEVICE Span chunks_of(int64_t part, int64_t batch, int64_t first, int64_t last) const {
    if (!spans || summed != 1) return {begin(part), begin(part + 1)};
    const int64_t origin = pairs.batches.locate(batch)[kExcluded];
    const Span rows = owns_points ? spans.meeting(origin, first, last, other_count)
                                  : spans.of(origin, first, last, other_count);
    const int64_t low = rows.begin / depth, count = ceil_div(rows.end, depth) - low;
    return {low + count * part / parts.value(), low + count * (part + 1) / parts.value()};
  }
  JAXOPS_DEVICE T log_weight(const Pairs::Offsets& at, int64_t j) const {
    return load(row(kLogWeights, at, j));
  }

  JAXOPS_DEVICE RunningSums<T> no_sums() const {
    return {{is_shifted() ? kLeastShift<T> : 0, {}}, {}};
  }

  // exp(logit - shift) times the profile's height.
  JAXOPS_DEVICE T with_height(T decay, T r) const { return gated(decay, profile.height(r)); }

  // Stores one channel of what a part has summed, which is the result if there is no other part.
  JAXOPS_DEVICE void store_sum(int64_t part, int64_t query, int64_t channel, T shift, T total,
                               T sum) const {
    if (parts.value() == 1) return store_result(query, channel, shift, total, sum);
    T* to = result_row(part, query);
    store(to + channel, sum);
    if (channel == 0) store(to + channels, shift), store(to + channels + 1, total);
  }
  JAXOPS_DEVICE void store_result(int64_t query, int64_t channel, T shift, T total, T sum) const {
    if (!is_shifted()) total = 1;
    store(static_cast<T*>(pairs.arrays[kResult].data) + query * channels + channel,
          has(kValues) ? mean_of(sum, total) : log_total(shift, total));
    if (channel > 0) return;
    T* totals = static_cast<T*>(operand(kTotals).first.data) + 2 * query;
    store(totals, shift), store(totals + 1, total);
  }

  JAXOPS_DEVICE Query<T> query(const Pairs::Offsets& at, int64_t i) const {
    const T *totals = row(kTotals, at, i), total = load(totals + 1);
    return {scale(at, i), load(totals), total == 0 ? 0 : 1 / total, left_out_by(at, i)};
  }

  // A pair's weight moves the loss by its `gain`: the sum over the channels of
  // cotangent (value - baseline).
  JAXOPS_DEVICE T cotangent(const Pairs::Offsets& at, int64_t i, int64_t channel) const {
    return load(pairs.start<T>(kSeed, at) + i * channels + channel);
  }
  JAXOPS_DEVICE T value(const Pairs::Offsets& at, int64_t j, int64_t channel) const {
    return has(kValues) ? load(row(kValues, at, j) + channel) : 1;
  }
  JAXOPS_DEVICE T baseline(const Pairs::Offsets& at, int64_t i, int64_t channel) const {
    return has(kMeans) ? load(row(kMeans, at, i) + channel) : 0;
  }

  // Of the pair of a query and point j.
  JAXOPS_DEVICE Slopes<T> slopes(Query<T> query, int64_t j, T log_weight, T distance,
                                 T gain) const {
    if (j == query.left_out) log_weight = -infinity<T>();
    const T share = gated(query.inverse_total,
                          exponential(logit(log_weight, query.scale, distance) - query.shift));
    return profile.is_flat() ? profile.template slopes<true>(share, query.scale, distance, gain)
                             : profile.template slopes<false>(share, query.scale, distance, gain);
  }

 private:
  KernelSum(const KernelProblem& p, int64_t width, Operand cotangent, Operand means)
      : KernelSum(
            p, width,
            Pairs::operands_of(p, cotangent, {},
                               {p.scales, p.log_weights, p.excluded, p.values, p.totals, means})) {}

  KernelSum(const KernelProblem& problem, int64_t width, const Pairs::Operands& operands)
      : Chunking(problem, Pairs(problem, operands)),
        spans{problem.spans},
        exclusions(problem.excluded.columns),
        reduction(problem.reduction),
        profile(problem.profile.as<T>()),
        channels(problem.channels),
        width(width) {
    std::copy(operands.begin() + kOwnRoles, operands.end(), own);
    part_size = kept * own_count * width;
  }

  JAXOPS_DEVICE const T* features(const Pairs::Offsets& at, bool of_own, int64_t index) const {
    return of_own ? pairs.start<T>(kX, at) + index * pairs.x_width
                  : pairs.start<T>(kY, at) + index * pairs.y_width;
  }

  static KernelProblem with_own_rows_first(KernelGradientProblem problem) {
    if (!problem.of_x) std::swap(problem.x, problem.y), std::swap(problem.n, problem.m);
    return problem;
  }
};

// Each leaves its parts in `sum` for the caller to join. The first returns false, and launches
// nothing, unless the rows are short enough for it.
bool launch_short_sums(KernelSum<float>& sum, const KernelProblem& problem, const Device& device,
                       Scratch scratch);
template <class T>
void launch_tiled_sums(KernelSum<T>& sum, const KernelProblem& problem, const Device& device,
                       Scratch scratch);

}  // namespace jaxops::cuda
