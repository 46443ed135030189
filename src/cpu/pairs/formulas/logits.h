// The formula of a kernel sum: each pair's distance, and from that its logit and its height.
#pragma once

#include "cpu/pairs/formulas/distance_chunks.h"
#include "cpu/pairs/formulas/field.h"
#include "problems/kernel_sums.h"

namespace jaxops::cpu {

// What the tasks of a kernel sum, or of a derivative of one, have in common.
template <class T, class Problem>
struct KernelWork {
  static constexpr int kLeastPartRows = 1024;

  Problem problem;
  Shares shares;
  typename Distances<T>::Constants constants;
  std::optional<Expansion> expansion;  // If distances are to come from products.

  KernelWork(const Problem& problem, bool owns_x)
      : problem(problem),
        shares(Shares::of<T>(problem, owns_x, kLeastPartRows)),
        constants(problem.metric) {}
};

// Chunks must be runs of rows, against all of a share's lanes.
template <class T, bool kOwnsX>
class Logits {
  using V = Vec<T>;

 public:
  // `packs` says whether the own rows' features and values are wanted in the lanes too.
  template <class Problem>
  Logits(const KernelWork<T, Problem>& work, const Share& share, bool packs = false)
      : problem_(work.problem),
        share_(share),
        width_(share.width),
        profile_(problem_.profile.template as<T>()),
        x_(problem_.x, packs * problem_.d, width_),
        scales_(problem_.scales, 1, width_),
        y_(problem_.y, packs * problem_.d, width_),
        log_weights_(problem_.log_weights, 1, width_),
        values_(problem_.values, packs * problem_.channels, width_),
        chunks_(problem_, work.constants, share, work.shares.most_chunk_rows(), work.expansion),
        holes_(width_) {}

  // The pairs of a chunk and a vector of own rows.
  template <class OfQuery, class OfPoint>
  struct Lanes {
    const T* distances;
    int stride;
    const T* holes;
    int hole_stride;
    OfQuery scale;
    OfPoint log_weight;
    Profile<T> profile;
    bool is_plain;

    JAXOPS_INLINE V distance(int j) const { return load(distances + j * stride); }
    // It may be NaN for a point that is absent.
    JAXOPS_INLINE V plain_logit(int j) const { return fma(-scale(j), distance(j), log_weight(j)); }
    JAXOPS_INLINE V logit(int j) const {
      const V counted = load(holes + j * hole_stride) != 0 ? -infinity<V>() : log_weight(j);
      return jaxops::logit(counted, scale(j), distance(j));
    }
    JAXOPS_INLINE V height(int j) const { return profile.height(scale(j) * distance(j)); }
  };

  JAXOPS_INLINE auto at(int lane) const {
    return Lanes<decltype(scales_.column(0)), decltype(log_weights_.column(0))>{
        distances_ + lane,
        width_,
        holes_.data() + lane,
        leaves_out_ ? width_ : 0,
        scales_.column(lane),
        log_weights_.column(lane),
        profile_,
        profile_.is_flat() && !leaves_out_};
  }

  const Logits& fill(const Chunk& chunk) {
    const Run queries = run_of<kOwnsX>(chunk), points = run_of<!kOwnsX>(chunk);
    if (queries.is_new) point_at(queries, x_, scales_);
    if (points.is_new) take_points(points);
    again_ &= chunk.again;
    count = any_present_ ? chunk.count : 0, values = values_.rows();
    find_left_out(queries, points);
    if (count == 0) return *this;

    const Matrix x = x_.matrix(), y = y_.matrix();
    distances_ = chunks_.fill(chunk, kOwnsX ? x : y, kOwnsX ? y : x, std::exchange(again_, true));
    return *this;
  }

  int count = 0;  // Of other rows: none, if all the chunk's points are absent.
  Strided<T> values{};

 protected:
  static constexpr int kMostRows = std::max(kBlockRows, kBlockColumns<T>);

  // A chunk's rows of one side.
  struct Run {
    const Batch& batch;
    int64_t first;
    int count;
    bool is_new;
  };
  template <bool kOwn>
  Run run_of(const Chunk& chunk) const {
    return kOwn ? Run{chunk.batch, share_.first, share_.count, !chunk.again}
                : Run{chunk.batch, chunk.first, chunk.count, true};
  }
  static void point_at(const Run& run, auto&... fields) {
    (fields.point_at(run.batch, run.first, run.count), ...);
  }

  const KernelProblem& problem_;
  const Share& share_;
  const int width_;
  const Profile<T> profile_;
  Field<T, kOwnsX> x_, scales_;
  Field<T, !kOwnsX> y_, log_weights_, values_;
  const T* distances_ = nullptr;

 private:
  // Absent points often hold NaN, which would send their neighbours down every careful path.
  void take_points(const Run& points) {
    point_at(points, y_, log_weights_, values_);
    if (!kOwnsX)
      std::fill(log_weights_.lanes() + points.count, log_weights_.lanes(1), -infinity<T>());
    const Strided<T> log_weights = log_weights_.rows();
    int absent = 0;
    for (int j = 0; j < points.count; ++j) absent += *log_weights[j] == -infinity<T>();
    any_present_ = absent < points.count;
    if (!absent || !any_present_) return;

    const int64_t d = problem_.d, columns = d + (problem_.values ? problem_.channels : 0);
    cleaned_.assign(points.count * columns, 0);
    for (int j = 0; j < points.count; ++j) {
      if (*log_weights[j] == -infinity<T>()) continue;
      std::copy_n(y_.rows()[j], d, cleaned_.data() + j * columns);
      std::copy_n(values_.rows()[j], columns - d, cleaned_.data() + j * columns + d);
    }
    const Matrix cleaned{{cleaned_.data(), kDTypeOf<T>}, columns};
    y_.point_at(cleaned, points.count);
    if (problem_.values) values_.point_at(cleaned.from(0, d), points.count);
  }

  // Marks the chunk's pairs that are left out.
  void find_left_out(const Run& queries, const Run& points) {
    const Matrix excluded = queries.batch[problem_.excluded];
    const int64_t columns = problem_.excluded ? problem_.excluded.columns : 0;
    const auto for_each = [&](int rows, auto visit) {
      for (int i = 0; i < rows; ++i) {
        for (int64_t c = 0; c < columns; ++c) visit(i, excluded.index(queries.first + i, c));
      }
    };
    if (queries.is_new) {
      least_ = INT64_MAX, most_ = -1;
      for_each(excluded.stride ? queries.count : 1, [&](int, int64_t index) {
        if (index >= 0) least_ = std::min(least_, index), most_ = std::max(most_, index);
      });
    }
    for (int hole : marked_) holes_[hole] = 0;
    marked_.clear();
    if (least_ < points.first + points.count && most_ >= points.first) {
      holes_.resize(std::max<size_t>(holes_.size(), (kOwnsX ? points : queries).count * width_));
      for_each(queries.count, [&](int i, int64_t index) {
        if (const uint64_t j = uint64_t(index) - points.first; j < uint64_t(points.count))
          holes_[marked_.emplace_back(kOwnsX ? j * width_ + i : i * width_ + j)] = 1;
      });
    }
    leaves_out_ = !marked_.empty();
  }

  DistanceChunks<T> chunks_;
  std::vector<T> cleaned_;
  std::vector<T> holes_;  // [other row][lane]: 1 for a pair that is left out.
  std::vector<int> marked_;
  int64_t least_ = 0, most_ = 0;  // Of the indices that the queries leave out.
  bool again_ = false, any_present_ = false, leaves_out_ = false;
};

}  // namespace jaxops::cpu
