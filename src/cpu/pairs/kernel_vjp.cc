// The gradient of a kernel sum for one side, whose rows are in the lanes.
//
// With share = exp(logit - shift) / total, a pair moves the loss by share height(r) gain, where the
// gain is g for a logsumexp, g . value for a sum, and g . (value - mean) for a mean. That last
// difference is exactly 0 where one point has all the weight, which a large scale would magnify.
#include <functional>

#include "cpu/pairs/lane_sums.h"
#include "cpu/pairs/partials.h"
#include "cpu/pairs/stream.h"
#include "ops/metric_list.h"

namespace jaxops::cpu {
namespace {

// One side's array, as a vector for each pair of other row j and the own rows from `lane` on.
template <class T, bool kOwn>
class Field {
 public:
  Field(int64_t columns, int width) : packed_(kOwn ? columns : 0, width) {}

  void point_at(Matrix from, int rows) {
    if (kOwn) packed_.fill(from, rows);
    rows_ = from.as<T>();
  }
  // A function of j, which keeps what it needs in registers.
  JAXOPS_INLINE auto column(int lane, int64_t column = 0) const {
    if constexpr (kOwn) {
      return [own = load(packed_[column] + lane)](int) { return own; };
    } else {
      return [rows = Rows<T>{rows_.first + column, rows_.stride}](int j) {
        return splat<Vec<T>>(*rows[j]);
      };
    }
  }
  T* lanes(int64_t column) { return packed_[column]; }
  Rows<T> rows() const { return rows_; }

 private:
  LaneColumns<T> packed_;
  Rows<T> rows_{};
};

// Makes the metric's weights of a chunk's g, and pulls them.
template <class T>
using PullRows = std::function<void(const Pull<T>& pull, T* weights)>;

template <class T, bool kOfX>
class Task {
  using V = Vec<T>;
  using Share = typename Stream<T>::Share;
  using Chunk = typename Stream<T>::Chunk;
  static constexpr int kGainRows = 4;  // Chains of additions that hide each other's latency.

 public:
  Task(const Stream<T>& stream, const Share& share)
      : problem_(stream.problem),
        share_(share),
        d_(problem_.d),
        channels_(problem_.channels),
        width_(share.width),
        queries_(problem_.x_width, width_),
        g_(channels_, width_),
        means_(channels_, width_),
        totals_(2, width_),
        inverses_(1, width_),
        points_(problem_.y_width, width_),
        pairs_(round_up(std::min<int64_t>(stream.chunk_rows, stream.other), kGainRows) * width_),
        slopes_(pairs_),
        weights_(pairs_),
        sums_(kOfX ? problem_.x_width : problem_.y_width, width_) {}

  void add(const Chunk& chunk, const T* distances, const PullRows<T>& pull_rows) {
    if (chunk.fresh || !kOfX)
      point_at_queries(chunk.batch, kOfX ? share_.first : chunk.first,
                       kOfX ? share_.count : chunk.count);
    if (chunk.fresh || kOfX)
      point_at_points(chunk.batch, kOfX ? chunk.first : share_.first,
                      kOfX ? chunk.count : share_.count);
    const bool has_values = problem_.reduction != Reduction::kLogSumExp;
    for (int lane = 0; lane < width_; lane += kLanes<T>) {
      if (has_values)
        problem_.reduction == Reduction::kMean ? find_gains<true>(chunk.count, lane)
                                               : find_gains<false>(chunk.count, lane);
      problem_.profile.is_flat() ? weigh<true>(chunk.count, lane, distances, has_values)
                                 : weigh<false>(chunk.count, lane, distances, has_values);
    }
    if (!kOfX && has_values)
      add_products(weights_.data(), chunk.count, width_, g_.rows(), channels_, sums_, d_ + 1);
    const bool weighted = problem_.kind != PairwiseProblem::kKernelVjpW;
    pull_rows(
        {slopes_.data(), weights_.data(), distances, chunk.count, width_,
         kOfX ? queries_.lanes(0) : points_.lanes(0), kOfX ? points_.rows() : queries_.rows(), d_,
         weighted ? static_cast<const T*>(chunk.batch[kWeights].data) : nullptr, sums_, 0},
        weights_.data());
  }

  void store_rows(T* to, int64_t columns) const {
    for (int r = 0; r < share_.count; ++r) {
      for (int64_t c = 0; c < columns; ++c) to[r * columns + c] = sums_.totals[c][r];
    }
  }

 private:
  void point_at_queries(const Batch& batch, int64_t first, int count) {
    queries_.point_at(batch.x().from(first), count);
    g_.point_at(Matrix{batch[kSeed], channels_}.from(first), count);
    means_.point_at(Matrix{batch[kResidual], channels_}.from(first), count);
    totals_.point_at(Matrix{batch[kTotals], 2}.from(first), count);
    for (int i = 0; i < count; ++i) {  // A query that is masked, or has no points, gets 0.
      const T *g = g_.rows()[i], total = totals_.rows()[i][1];
      inverse_values_[i] =
          total != 0 && std::any_of(g, g + channels_, [](T v) { return v != 0; }) ? 1 / total : 0;
    }
    inverses_.point_at({{inverse_values_, kDTypeOf<T>}, 1}, count);
  }

  void point_at_points(const Batch& batch, int64_t first, int count) {
    points_.point_at(batch.y().from(first), count);
    if (!kOfX) std::fill(points_.lanes(d_) + count, points_.lanes(d_) + width_, -infinity<T>());
  }

  // Leaves them in slopes_.
  template <bool kCentred>
  void find_gains(int rows, int lane) {
    for (int top = 0; top < rows; top += kGainRows) {
      Pack<V, kGainRows> gains{};
      for (int64_t c = 0; c < channels_; ++c) {
        JAXOPS_UNROLL
        for (int r = 0; r < kGainRows; ++r) {
          const int j = std::min(top + r, rows - 1);
          const V value = points_.column(lane, d_ + 1 + c)(j);
          const V centred = kCentred ? value - means_.column(lane, c)(j) : value;
          gains[r] = fma(g_.column(lane, c)(j), centred, gains[r]);
        }
      }
      JAXOPS_UNROLL
      for (int r = 0; r < kGainRows; ++r) store(&slopes_[(top + r) * width_ + lane], gains[r]);
    }
  }

  // Leaves each pair's weight in weights_ and its distance's cotangent in slopes_, and adds up the
  // derivative for the own rows' scale or log-weight.
  template <bool kFlat>
  __attribute__((noinline)) void weigh(int rows, int lane, const T* distances, bool has_values) {
    const Profile<T> profile{T(problem_.profile.linear), T(problem_.profile.square)};
    const auto scale = queries_.column(lane, d_), shift = totals_.column(lane);
    const auto inverse = inverses_.column(lane), g = g_.column(lane);
    const auto log_weight = points_.column(lane, d_);
    T *const slopes = slopes_.data(), *const weights = weights_.data();
    const int width = width_;
    const auto share_of = [&](int j) __attribute__((always_inline)) {
      const V raised =
          exp_logit(logit(log_weight(j), scale(j), load(distances + j * width + lane)) - shift(j));
      return inverse(j) == 0 ? V{} : raised * inverse(j);
    };
    const auto keep = [&](int j, V share) __attribute__((always_inline)) {
      const int at = j * width + lane;
      const V distance = load(distances + at);
      const V moved = share == 0 ? V{} : share * (has_values ? load(slopes + at) : g(j));
      const V height = kFlat ? splat<V>(1) : profile.height(scale(j) * distance);
      const V falling = kFlat ? moved : moved * profile.fall(scale(j) * distance);
      store(slopes + at, falling == 0 ? V{} : -falling * scale(j));
      if (!kOfX && has_values) store(weights + at, share * height);
      return kOfX ? (falling == 0 ? V{} : -falling * distance) : moved * height;
    };
    sums_.add(d_, lane, sum_rows<V>(rows, share_of, keep));
  }

  const PairwiseProblem& problem_;
  const Share& share_;
  const int64_t d_, channels_;
  const int width_;
  Field<T, kOfX> queries_, g_, means_, totals_, inverses_;
  Field<T, !kOfX> points_;
  T inverse_values_[std::max(kBlockRows, kBlockColumns<T>)];
  const int pairs_;
  Aligned<T> slopes_, weights_;
  LaneSums<T> sums_;
};

template <class T>
class KernelGradient {
  static constexpr int kLeastPartRows = 1024;

 public:
  static Job plan(const PairwiseProblem& problem) {
    const auto self = std::make_shared<KernelGradient>(problem);
    Job job{self->stream_.stage(48 + 2 * problem.d + 3 * problem.channels, [=](int64_t task) {
      self->stream_.problem.kind == PairwiseProblem::kKernelVjpY ? self->template sum<false>(task)
                                                                 : self->template sum<true>(task);
    })};
    self->partials_.join_in(job);
    return job;
  }

  explicit KernelGradient(const PairwiseProblem& problem)
      : stream_(problem, problem.kind != PairwiseProblem::kKernelVjpY, kLeastPartRows),
        partials_(problem, stream_.parts) {
    visit_metric<SlopesOf<T>>(problem.slope, problem, [&]<class Metric>(const Metric& metric) {
      if constexpr (kInKernelSums<Metric>) {
        pull_rows_ = [metric](const Pull<T>& pull, T* weights) {
          const T *g = pull.g, *distances = pull.distances;
          for (int p = 0, end = pull.rows * pull.width; p < end; p += kLanes<T>) {
            store(weights + p, Metric(metric).weigh(load(g + p), load(distances + p))[0]);
          }
          pull.run(metric);
        };
      }
    });
  }

 private:
  template <bool kOfX>
  void sum(int64_t index) {
    const auto share = stream_.share(index);
    Task<T, kOfX> task(stream_, share);
    stream_.run(share, kOfX, [&](const auto& chunk, const T* distances) {
      task.add(chunk, distances, pull_rows_);
    });
    const int64_t columns =
        stream_.problem.result_size / volume(stream_.batches.kept) / stream_.own;
    task.store_rows(static_cast<T*>(partials_[share.part].data) + share.batch.offsets[kResult] +
                        share.first * columns,
                    columns);
  }

  const Stream<T> stream_;
  Partials<T> partials_;
  PullRows<T> pull_rows_;
};

}  // namespace

Job plan_kernel_vjp(const PairwiseProblem& problem) {
  return problem.compute == DType::kFloat64 ? KernelGradient<double>::plan(problem)
                                            : KernelGradient<float>::plan(problem);
}

}  // namespace jaxops::cpu
