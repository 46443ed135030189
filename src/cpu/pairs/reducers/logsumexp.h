// For each own row, the sum of height exp(logit) over its pairs, and of those weights times values.
#pragma once

#include "cpu/pairs/reducers/products.h"
#include "ops/math/exponential.h"
#include "ops/reducers/logsumexp.h"

namespace jaxops::cpu {

// A chunk's terms have `count` other rows with their `values`, and at(lane) gives for a vector of
// own rows:
//   logit(j), height(j)   of each pair
//   is_plain              whether all heights are 1 and plain_logit(j) is the logit, or else NaN
template <class T>
class ExponentialSums {
  using V = Vec<T>;
  // After this many chunks that moved no shift, a chunk's peak is no longer found ahead of its
  // weights. That saves a pass, but one that does move a shift must then be weighed twice.
  static constexpr int kCalmChunks = 4;

 public:
  // Without `shifts`, each weight must be in range by itself.
  ExponentialSums(const Share& share, int most_rows, int64_t channels, bool shifts)
      : width_(share.width),
        channels_(channels),
        shifts_(shifts),
        rows_(share.width / kLanes<T>, {splat<V>(shifts ? kLeastShift<T> : 0), 0}),
        sums_(share, 1 + channels),
        weights_(channels ? most_rows * share.width : 0) {}

  template <class Terms>
  void add(const Chunk&, const Terms& terms) {
    if (terms.count == 0) return;
    for (int lane = 0; lane < width_; lane += kLanes<T>) weigh(terms.at(lane), terms.count, lane);
    add_products(weights_.data(), terms.count, width_, terms.values, channels_, sums_, 1);
  }

  void merge(ExponentialSums& other) {
    for (int lane = 0; lane < width_; lane += kLanes<T>) {
      const V shift = merged_shift(row(lane).shift, other.row(lane).shift);
      move_shift(lane, shift), other.move_shift(lane, shift);
    }
    sums_.merge(other.sums_);
  }

  T shift(int r) { return row(r).shift[r % kLanes<T>]; }
  T total(int r) { return sums_.total(0, r); }
  T sum(int r, int64_t channel) { return sums_.total(1 + channel, r); }

 private:
  struct Row {
    V shift;
    int calm;  // Chunks since it last moved.
  };
  struct Raised {
    V total, peak;
  };

  Row& row(int lane) { return rows_[lane / kLanes<T>]; }

  void move_shift(int lane, V to) {
    const V factor = rescaling(row(lane).shift, to, [](V x) { return exp_logit(x); });
    const Compensated<V> weights = scaled_weights(sums_.at(0, lane), factor);
    sums_.scale(lane, factor);
    sums_.at(0, lane) = weights;
    row(lane) = {to, 0};
  }

  template <class Lanes>
  void weigh(const Lanes& lanes, int count, int lane) {
    Row& state = row(lane);
    const auto moves_shift = [&](V peak) {
      const bool moves = shifts_ && any(passes_shift(peak, state.shift));
      if (moves) move_shift(lane, shift_for(peak, state.shift));
      return moves;
    };
    const auto raised = [&](bool plain) {
      const auto run = plain ? (channels_ ? raise<true, true, Lanes> : raise<true, false, Lanes>)
                             : (channels_ ? raise<false, true, Lanes> : raise<false, false, Lanes>);
      return run(lanes, count, state.shift, channels_ ? weights_.data() + lane : nullptr, width_);
    };
    if (shifts_ && state.calm < kCalmChunks) ++state.calm, moves_shift(peak_of(lanes, count));
    Raised chunk = raised(lanes.is_plain);
    if (moves_shift(chunk.peak) || any(chunk.total != chunk.total)) chunk = raised(false);
    sums_.at(0, lane).add(chunk.total);
  }

  // A maximum passes over NaN.
  template <class Lanes>
  static V peak_of(const Lanes lanes, int count) {
    V peak = -infinity<V>();
    for (int j = 0; j < count; ++j)
      peak = max(lanes.is_plain ? lanes.plain_logit(j) : lanes.logit(j), peak);
    return peak;
  }

  template <bool kPlain, bool kKeepsWeights, class Lanes>
  static Raised raise(const Lanes& given, int count, V shift, T* weights, int width) {
    const Lanes lanes = given;
    V peak = -infinity<V>();
    const auto weight = [&](int j) __attribute__((always_inline)) {
      const V value = kPlain ? lanes.plain_logit(j) : lanes.logit(j);
      peak = max(value, peak);
      return kPlain ? exp_logit(value - shift) : exp_logit(value - shift) * lanes.height(j);
    };
    const V total = sum_rows<V>(count, weight, [&](int j, V value) {
      if (kKeepsWeights) store(weights + j * width, value);
      return value;
    });
    return {total, peak};
  }

  int width_;
  int64_t channels_;
  bool shifts_;
  std::vector<Row> rows_;
  Sums<T> sums_;  // Of the weights, and then of each channel.
  Aligned<T> weights_;
};

}  // namespace jaxops::cpu
