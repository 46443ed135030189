// Kernel sums: for each query, a running shift, total weight and weighted sum of the values.
#include "cpu/pairs/lane_sums.h"
#include "cpu/pairs/stream.h"

namespace jaxops::cpu {
namespace {

template <class T>
class KernelSum {
  using V = Vec<T>;
  using Share = typename Stream<T>::Share;
  // A query's result over some of the points is these two, and then the sums of its values.
  enum Column { kShift, kTotal, kValues };
  static constexpr int kLeastPartPoints = 1024;
  // After this many chunks that moved no shift, a chunk's peak is no longer found ahead of its
  // weights. That saves a pass, but one that does move a shift must then be weighed twice.
  static constexpr int kCalmChunks = 4;

 public:
  static Job plan(const PairwiseProblem& problem) {
    const auto self = std::make_shared<KernelSum>(problem);
    Job job{self->stream_.stage(32 + self->values_,
                                [=](int64_t task) { self->sum(self->stream_.share(task)); })};
    if (self->stream_.parts > 1) {
      job.push_back({self->queries_, 8.0 * self->partials_.size(), [=](int64_t query) {
                       self->finish(query,
                                    &self->partials_[query * self->stream_.parts * self->columns()],
                                    self->stream_.parts);
                     }});
    }
    return job;
  }

  explicit KernelSum(const PairwiseProblem& problem)
      : stream_(problem, true, kLeastPartPoints),
        profile_{T(problem.profile.linear), T(problem.profile.square)},
        shifts_(problem.reduction != Reduction::kSum),
        values_(problem.y_width - problem.x_width),
        queries_(problem.result_size / problem.channels),
        partials_(stream_.parts > 1 ? queries_ * stream_.parts * columns() : 0) {}

 private:
  int64_t columns() const { return kValues + values_; }

  void sum(const Share& share) {
    const int64_t d = stream_.problem.d;
    LaneColumns<T> scales(1, share.width);
    scales.fill(share.batch.x().from(share.first, d), share.count);
    LaneSums<T> sums(columns(), share.width);
    std::fill_n(sums.totals[kShift], share.width, shifts_ ? kLeastShift<T> : 0);
    Aligned<T> weights(values_ ? std::min<int64_t>(stream_.chunk_rows, stream_.other) * share.width
                               : 0);

    int calm[kBlockColumns<T> / kLanes<T>] = {};
    stream_.run(share, true, [&](const auto& chunk, const T* distances) {
      const Rows<T> points = chunk.batch.y().from(chunk.first, d).template as<T>();
      for (int lane = 0; lane < share.width; lane += kLanes<T>) {
        const Lanes lanes{distances + lane, values_ ? weights.data() + lane : nullptr, share.width,
                          chunk.count, load(scales[0] + lane)};
        weigh(lanes, points, sums, lane, calm[lane / kLanes<T>]);
      }
      add_products(weights.data(), chunk.count, share.width, {points.first + 1, points.stride},
                   values_, sums, kValues);
    });

    const int64_t first = share.batch.offsets[kResult] / stream_.problem.channels + share.first;
    std::vector<T> lone(columns());
    for (int q = 0; q < share.count; ++q) {
      T* row = stream_.parts == 1
                   ? lone.data()
                   : &partials_[((first + q) * stream_.parts + share.part) * columns()];
      for (int64_t c = 0; c < columns(); ++c) row[c] = sums.totals[c][q];
      if (stream_.parts == 1) finish(first + q, row, 1);
    }
  }

  // One vector of queries against a chunk.
  struct Lanes {
    const T* distances;
    T* weights;  // Null if no values need them.
    int stride, count;
    V scale;

    JAXOPS_INLINE V distance(int j) const { return load(distances + j * stride); }
    JAXOPS_INLINE V plain_logit(int j, T log_weight) const {
      return fma(-scale, distance(j), splat<V>(log_weight));
    }
  };
  struct Raised {
    V total, peak;
  };

  // `calm` counts the chunks since a shift last moved.
  void weigh(const Lanes& lanes, const Rows<T> points, LaneSums<T>& sums, int lane,
             int& calm) const {
    V shift = load(sums.totals[kShift] + lane);
    const auto moves_shift = [&](V peak) {
      const auto passed = peak - shift > kShiftMargin;
      if (!shifts_ || !any(passed)) return false;
      const V factor = passed ? exp_logit(shift - peak) : splat<V>(1);
      for (int64_t c = kTotal; c < columns(); ++c) sums.scale(c, lane, factor);
      store(sums.totals[kShift] + lane, shift = passed ? peak : shift);
      calm = 0;
      return true;
    };
    const auto raised = [&](bool plain) {
      if (plain)
        return values_ ? raise<true, true>(lanes, points, shift)
                       : raise<true, false>(lanes, points, shift);
      return values_ ? raise<false, true>(lanes, points, shift)
                     : raise<false, false>(lanes, points, shift);
    };
    if (shifts_ && calm < kCalmChunks) ++calm, moves_shift(peak_of(lanes, points));
    Raised chunk = raised(profile_.is_flat());
    if (moves_shift(chunk.peak) || any(chunk.total != chunk.total)) chunk = raised(false);
    sums.add(kTotal, lane, chunk.total);
  }

  // A maximum passes over NaN, which an absent point's plain logit may be.
  static V peak_of(const Lanes lanes, const Rows<T> points) {
    V peak = -infinity<V>();
    for (int j = 0; j < lanes.count; ++j) peak = max(lanes.plain_logit(j, *points[j]), peak);
    return peak;
  }

  // The plain form has no height, and may give NaN for an absent point.
  template <bool kPlain, bool kKeepsWeights>
  __attribute__((noinline)) Raised raise(const Lanes lanes, const Rows<T> points, V shift) const {
    const Profile<T> profile = profile_;
    V peak = -infinity<V>();
    const auto weight = [&](int j) __attribute__((always_inline)) {
      const V value = kPlain ? lanes.plain_logit(j, *points[j])
                             : logit(splat<V>(*points[j]), lanes.scale, lanes.distance(j));
      peak = max(value, peak);
      return kPlain ? exp_logit(value - shift)
                    : exp_logit(value - shift) * profile.height(lanes.scale * lanes.distance(j));
    };
    const V total = sum_rows<V>(lanes.count, weight, [&](int j, V value) {
      if (kKeepsWeights) store(lanes.weights + j * lanes.stride, value);
      return value;
    });
    return {total, peak};
  }

  // Joins a query's parts, which it may overwrite, and stores its results.
  void finish(int64_t query, T* parts, int64_t count) const {
    const PairwiseProblem& problem = stream_.problem;
    const int64_t step = columns();
    T shift = parts[kShift];
    for (int64_t p = 1; p < count; ++p) shift = std::max(shift, parts[p * step + kShift]);
    for (int64_t p = 0; p < count; ++p) {
      T& factor = parts[p * step + kShift];
      factor = factor == shift ? 1 : exp_logit(factor - shift);
    }
    const auto joined = [&](int64_t column) {
      Sum<T> sum;
      for (int64_t p = 0; p < count; ++p)
        sum.add(parts[p * step + column] * parts[p * step + kShift]);
      return T(sum.value());
    };
    const T total = shifts_ ? joined(kTotal) : 1;
    T* totals = static_cast<T*>(problem.arrays[kTotals].data) + 2 * query;
    T* result = static_cast<T*>(problem.arrays[kResult].data) + query * problem.channels;
    totals[0] = shift, totals[1] = total;
    if (problem.reduction == Reduction::kLogSumExp) *result = log_total(shift, total);
    for (int64_t c = 0; c < values_; ++c) result[c] = mean_of(joined(kValues + c), total);
  }

  const Stream<T> stream_;
  const Profile<T> profile_;
  const bool shifts_;
  const int64_t values_, queries_;
  std::vector<T> partials_;  // [query][part][column], if there are several parts.
};

}  // namespace

Job plan_kernel_sum(const PairwiseProblem& problem) {
  return problem.compute == DType::kFloat64 ? KernelSum<double>::plan(problem)
                                            : KernelSum<float>::plan(problem);
}

}  // namespace jaxops::cpu
