// The logsumexp and the least of the values of packed pairs, as reducers like that of sums.h.
//
// Few values change a row's extreme. A whole vector finds those, and only they get a closer look.
#pragma once

#include "cpu/near/sums.h"
#include "ops/reducers/blocks.h"

namespace jaxops::cpu {

// A rule has a State, and takes in a vector of values by
//   add<kByBundle>(values, state(lane), label(lane))
// With kByBundle, the lanes of a bundle have one state.
template <class T>
struct LogSumRule {
  using V = Vec<T>;

  struct State {
    T shift = kLeastShift<T>;
    Sum<T> weights;

    JAXOPS_INLINE void move_to(T to) {
      const T factor = rescaling(shift, to, exp_logit<T>);
      if constexpr (std::is_same_v<T, double>) weights.rest *= factor;
      weights.total *= factor, shift = to;
    }
    void merge(State other) {
      move_to(merged_shift(shift, other.shift)), other.move_to(shift);
      weights.add(other.weights.value());
    }
    void put(const SideResults& results, int64_t at, const NearSearch<T>&) const {
      static_cast<T*>(results.values.first.data)[at] = shift;
      static_cast<T*>(results.second.first.data)[at] = weights.value();
    }
  };

  template <bool kByBundle>
  static JAXOPS_INLINE void add(V logits, auto state, auto) {
    const auto shift = [&](int lane) JAXOPS_LAMBDA { return state(lane).shift; };
    V shifts = by_lanes<T>(shift);
    if (any(passes_shift(logits, shifts))) {
      const auto greater = [](V a, V b) { return max(a, b); };
      const V peaks = kByBundle ? Bundles<T>::merged(max(logits, -infinity<V>()), greater) : logits;
      for_each_lane(passes_shift(logits, shifts) & (logits == peaks),
                    [&](int lane) { state(lane).move_to(shift_for(logits[lane], shift(lane))); });
      shifts = by_lanes<T>(shift);
    }
    V weights = exp_logit(logits - shifts);
    if (kByBundle) weights = Bundles<T>::merged(weights, std::plus());
    const T* const terms = in_memory<T>(weights);
    JAXOPS_UNROLL
    for (int lane = 0; lane < kLanes<T>; lane += kByBundle ? Bundles<T>::kSize : 1)
      state(lane).weights.add(terms[lane]);
  }
};

template <class T>
struct LeastRule {
  using V = Vec<T>;

  struct State : LeastState<T> {
    void put(const SideResults& results, int64_t at, const NearSearch<T>& search) const {
      const auto [index, image] = this->label;
      const bool exists = index != this->kNone;
      static_cast<T*>(results.values.first.data)[at] =
          Candidate<T>::at(this->value, 0).stored_value();
      put_index(results.second.first, at, exists ? index : search.tree.m);
      for (int c = 0, d = search.tree.d; c < d; ++c)
        static_cast<int32_t*>(results.shifts.data)[at * d + c] =
            exists ? search.images.shift(image, c) : 0;
    }
  };

  template <bool kByBundle>
  static JAXOPS_INLINE void add(V values, auto state, auto label) {
    V bars = by_lanes<T>([&](int lane) JAXOPS_LAMBDA { return state(lane).value; });
    if (kByBundle) {
      const auto lesser = [](V a, V b) { return min(a, b); };
      bars = min(bars, Bundles<T>::merged(min(values, infinity<V>()), lesser));
    }
    for_each_lane(~(values > bars) & (to_bits(values) != Candidate<T>::kAbsentBits),
                  [&](int lane) { state(lane).add(values[lane], label(lane)); });
  }
};

template <class T, class Rule>
class RowExtremes {
  using State = typename Rule::State;

 public:
  RowExtremes(int64_t rows, ValueCounts counts)
      : columns_(counts.reals), states_(allocate<State>(rows * columns_)) {}

  static int64_t bytes_per_row(ValueCounts counts) { return counts.reals * sizeof(State); }

  void clear(int64_t begin, int64_t end) { std::fill(states(begin), states(end), State{}); }

  void add_to_queries(const PackedValues<T>& values, int64_t top) { add<true>(values, top); }
  // Only where the queries are the points, which see them in the opposite image.
  void add_to_points(const PackedValues<T>& values, int64_t top) { add<false>(values, top); }

  void merge(int64_t row, int64_t other) {
    for (int64_t c = 0; c < columns_; ++c) states(row)[c].merge(states(other)[c]);
  }

  void finish(int64_t row, const SideResults& results, int64_t at,
              const NearSearch<T>& search) const {
    for (int64_t c = 0; c < columns_; ++c)
      states(row)[c].put(results, at * results.values.stride + c, search);
  }

 private:
  State* states(int64_t row) const { return states_.get() + row * columns_; }

  template <bool kToQueries>
  void add(const PackedValues<T>& values, int64_t top) {
    const NearSearch<T>& search = values.search;
    const int image =
        kToQueries ? values.block.image : 2 * search.images.centre() - values.block.image;
    for (size_t c = 0, columns = columns_; c < columns; ++c) {
      State* const column = states(top) + c;
      for (int v = 0; v < values.vectors; ++v) {
        const auto own = values.template places<kToQueries>(v);
        const auto other = values.template places<!kToQueries>(v);
        Rule::template add<kToQueries>(
            values.reals[v * values.stride + c],
            [=](int lane) JAXOPS_LAMBDA -> State& { return column[own(lane) * columns]; },
            [&](int lane) { return PairLabel{search.point(other(lane)), image}; });
      }
    }
  }

  const int64_t columns_;
  const std::shared_ptr<State[]> states_;
};

}  // namespace jaxops::cpu
