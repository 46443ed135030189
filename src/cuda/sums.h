// What the kernels of kernel sums share: the problem as they see it, a query's running sums, and a
// pair's share of the gradient.
//
// The gradient needs the very logits that the sum had. So the kernels are chosen by d, the
// channels, the weights and the dtype, which a sum and its gradients have in common, and by no
// other size.
#pragma once

#include "cuda/sweep.h"

namespace jaxops::cuda {

// exp(x), as accurate as exp_logit. It is exactly 1 at 0.
JAXOPS_DEVICE float exponential(float x) { return approximate_exp2(x * float{kLog2E}); }
JAXOPS_DEVICE double exponential(double x) { return exp_logit(x); }

// A query's weights, and up to a run of its weighted values, all divided by exp(shift).
template <class T>
struct RunningSums {
  T shift;
  Compensated<T> weights;
  CompensatedRun<T> values;

  // Makes room for a logit.
  JAXOPS_DEVICE void admit(T top) {
    if (!(top - shift > kShiftMargin)) return;
    const T factor = exponential(shift - top);
    shift = top, weights.total *= factor, weights.rest *= factor;
    JAXOPS_UNROLL
    for (int e = 0; e < kRun; ++e) values.total[e] *= factor, values.rest[e] *= factor;
    if (factor == 0) values = {};
  }
};

// What the gradient knows of a query. A silent one has no cotangent or no points.
template <class T>
struct Query {
  T scale, shift, inverse_total;

  JAXOPS_DEVICE void silence() { inverse_total = 0; }
};

// A pair's share of the gradients for its values (times the cotangent), its log-weight, its scale
// and its distance.
template <class T>
struct Shares {
  T values, log_weight, scale, distance;
};

// The own rows are always those of `pairs`' x: for the points' gradient, x and y are exchanged.
// Distances are symmetric bit for bit, so that changes no logit.
template <class T>
struct KernelSum : Sweep {
  using enum PairwiseProblem::Kind;

  PairwiseProblem::Kind kind;
  Reduction reduction;
  Profile<T> profile;
  int64_t channels;
  int64_t width;  // Of an own row in `result`. A part of a sum has its shift and total at the end.

  explicit KernelSum(const PairwiseProblem& problem)
      : Sweep(with_own_rows_first(problem)),
        kind(problem.kind),
        reduction(problem.reduction),
        profile{T(problem.profile.linear), T(problem.profile.square)},
        channels(problem.channels),
        width(kind == kKernelSum    ? channels + 2
              : kind == kKernelVjpW ? problem.d
                                    : pairs.x_width) {
    part_size = kept * own_count * width;
  }

  // Cuts the other rows into chunks of `rows`, and into parts that fill the GPU. Returns how many
  // blocks to launch.
  int64_t cut_for(int rows, int resident, const SweepBlocks& blocks, const Device& device,
                  Scratch scratch) {
    cut<T>(rows, blocks.count, device.multiprocessors * resident * kWaves, scratch);
    return blocks.count * parts.value();
  }

  JAXOPS_INLINE bool owns_points() const { return kind == kKernelVjpY; }
  JAXOPS_INLINE bool has_values() const { return reduction != Reduction::kLogSumExp; }
  JAXOPS_DEVICE bool is_shifted() const { return reduction != Reduction::kSum; }

  // The rows of a batch's query i and point j.
  JAXOPS_DEVICE const T* query_row(const Pairs::Offsets& at, int64_t i) const {
    return row(at, !owns_points(), i);
  }
  JAXOPS_DEVICE const T* point_row(const Pairs::Offsets& at, int64_t j) const {
    return row(at, owns_points(), j);
  }
  // Own rows are counted through the kept batches.
  JAXOPS_DEVICE T* result_row(int64_t part, int64_t own) const {
    return static_cast<T*>(result.data) + part * part_size + own * width;
  }

  JAXOPS_DEVICE RunningSums<T> no_sums() const {
    return {is_shifted() ? kLeastShift<T> : 0, {}, {}};
  }

  // exp(logit - shift) times the profile's height.
  JAXOPS_DEVICE T with_height(T decay, T r) const {
    return decay == 0 ? 0 : decay * profile.height(r);
  }

  // Stores one channel of what a part has summed, which is the result if there is no other part.
  JAXOPS_DEVICE void store_sum(int64_t part, int64_t query, int64_t channel, T shift, T total,
                               T sum) const {
    if (parts.value() == 1) return store_result(query, channel, shift, total, sum);
    T* to = result_row(part, query);
    store(to + channel, sum);
    if (channel == 0) store(to + channels, shift), store(to + channels + 1, total);
  }
  JAXOPS_DEVICE void store_result(int64_t query, int64_t channel, T shift, T total, T sum) const {
    store(static_cast<T*>(pairs.arrays[kResult].data) + query * channels + channel,
          !has_values()  ? log_total(shift, total)
          : is_shifted() ? mean_of(sum, total)
                         : sum);
    if (channel > 0) return;
    T* totals = static_cast<T*>(pairs.arrays[kTotals].data) + 2 * query;
    store(totals, shift), store(totals + 1, is_shifted() ? total : 1);
  }

  JAXOPS_DEVICE Query<T> query(const Pairs::Offsets& at, int64_t i) const {
    const T* totals = pairs.start<T>(kTotals, at) + 2 * i;
    const T total = load(totals + 1);
    return {load(query_row(at, i) + pairs.d), load(totals), total == 0 ? 0 : 1 / total};
  }

  // A pair's weight moves the loss by its `gain`: the sum over the channels of
  // cotangent (value - baseline).
  JAXOPS_DEVICE T cotangent(const Pairs::Offsets& at, int64_t i, int64_t channel) const {
    return load(pairs.start<T>(kSeed, at) + i * channels + channel);
  }
  JAXOPS_DEVICE T value(const Pairs::Offsets& at, int64_t j, int64_t channel) const {
    return has_values() ? load(point_row(at, j) + pairs.d + 1 + channel) : 1;
  }
  JAXOPS_DEVICE T baseline(const Pairs::Offsets& at, int64_t i, int64_t channel) const {
    return reduction == Reduction::kMean
               ? load(pairs.start<T>(kResidual, at) + i * channels + channel)
               : 0;
  }

  JAXOPS_DEVICE Shares<T> shares(Query<T> query, T log_weight, T distance, T gain) const {
    const T decay = exponential(logit(log_weight, query.scale, distance) - query.shift);
    T height = decay * query.inverse_total, fall = height;
    if (!profile.is_flat()) {
      height *= profile.height(query.scale * distance),
          fall *= profile.fall(query.scale * distance);
    }
    if (decay == 0 || query.inverse_total == 0) return {};
    const T slope = -fall * gain;
    return {height, height * gain, slope * distance, slope * query.scale};
  }

 private:
  JAXOPS_DEVICE const T* row(const Pairs::Offsets& at, bool own, int64_t index) const {
    return own ? pairs.start<T>(kX, at) + index * pairs.x_width
               : pairs.start<T>(kY, at) + index * pairs.y_width;
  }

  static PairwiseProblem with_own_rows_first(PairwiseProblem problem) {
    if (problem.kind != kKernelVjpY) return problem;
    std::swap(problem.arrays[kX], problem.arrays[kY]);
    std::swap(problem.n, problem.m), std::swap(problem.x_width, problem.y_width);
    for (Axis& axis : problem.batches) std::swap(axis.strides[kX], axis.strides[kY]);
    return problem;
  }
};

// Each leaves its parts in `sum` for the caller to join. The first returns false, and launches
// nothing, unless the rows are short enough for it.
bool launch_short_sums(KernelSum<float>& sum, const PairwiseProblem& problem, const Device& device,
                       Scratch scratch);
template <class T>
void launch_tiled_sums(KernelSum<T>& sum, const PairwiseProblem& problem, const Device& device,
                       Scratch scratch);

}  // namespace jaxops::cuda
