// Puts a group's hits into bins. A batch of them most often spans few bins, and comparing whole
// vectors with those few limits is then all that it takes.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/quads.h"
#include "cpu/rows/split.h"
#include "cpu/tree/group.h"
#include "ops/reducers/sum.h"

namespace jaxops::cpu {

// A value's slot is the number of limits below it. So bin b is slot b + 1.
template <class T>
class Slots {
  using Key = typename Format<T>::Signed;
  // With fewer cells, more values would share theirs with a limit.
  static constexpr int kCellsPerLimit = 32, kMostCells = 1 << 16;

 public:
  // The bits of values that are not negative ascend as they do. A table has the first slot of each
  // cell of those.
  explicit Slots(std::vector<T> limits) : limits_(std::move(limits)) {
    T least = infinity<T>(), most = 0;
    for (const T limit : limits_) {
      if (limit > 0 && is_finite(limit)) least = min(limit, least), most = max(limit, most);
    }
    first_ = bit_cast<Key>(min(least, most)), last_ = bit_cast<Key>(most) + 1;
    const int64_t cells = std::min<int64_t>(kCellsPerLimit * limits_.size(), kMostCells);
    while ((last_ - first_) >> shift_ >= cells) ++shift_;
    limits_.push_back(infinity<T>());
    table_.resize(cell(last_) + 1);
    int slot = 0;
    for (size_t c = 0; c < table_.size(); ++c) {
      while ((c ? bit_cast<T>(first_ + (Key(c) << shift_)) : 0) > limits_[slot]) ++slot;
      table_[c] = slot;
    }
  }

  template <class Keys>
  JAXOPS_INLINE Keys cell(Keys bits) const {
    return (min(max(bits, Keys{} + first_), Keys{} + last_) - first_) >> shift_;
  }
  JAXOPS_INLINE int of(T value, Key cell) const {
    int slot = table_[cell];
    slot += value > limits_[slot];
    while (value > limits_[slot]) [[unlikely]]
      ++slot;
    return slot;
  }
  JAXOPS_INLINE int of(T value) const { return of(value, cell(bit_cast<Key>(value))); }
  JAXOPS_INLINE T limit(int slot) const { return limits_[slot]; }

 private:
  std::vector<T> limits_;
  std::vector<int32_t> table_;
  Key first_, last_;
  int shift_ = 0;
};

// States need no root, but those that have left the range do not tell the bin.
template <class T>
struct Bins {
  Slots<T> of_distances, of_states;

  explicit Bins(std::vector<T> limits) : of_distances(limits), of_states(as_states(limits)) {}

 private:
  static std::vector<T> as_states(std::vector<T> limits) {
    for (T& limit : limits) limit = limit > 0 ? greatest_state(limit) : limit;
    return limits;
  }
};

using Total = Compensated<double>;

inline double value_at(const Matrix& matrix, int64_t row, int64_t column = 0) {
  return matrix.first.dtype == DType::kFloat64 ? matrix.as<double>()[row][column]
                                               : matrix.as<float>()[row][column];
}

// The pairs of one group of queries.
template <class T, class Group>
class Binner {
  using V = Vec<T>;
  using Key = typename Format<T>::Signed;
  using Keys = Vec<Key>;
  static constexpr int kMost = Hits<T>::kMost;
  // Looking up a pair's slot takes as long as comparing this many vectors with a limit.
  static constexpr int kComparisonsPerLookup = 3;

 public:
  // There is a sum for each slot, or onto the queries for each lane.
  Binner(const HistogramProblem& problem, Group& group, const Bins<T>& bins, Total* sums)
      : problem_(problem),
        group_(group),
        bins_(bins),
        omitted_(group.batch[problem.omitted].template as<int32_t>()),
        is_wider_(problem.result.first.dtype != kDTypeOf<T>),
        sums_(sums) {
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const bool is_weighted = problem.tally == Tally::kOntoBins;
      factors_[lane] =
          is_weighted ? value_at(group.batch[problem.query_weights], group.queries[lane]) : 1;
      has_finite_factors_ &= is_finite(factors_[lane]);
      for (int64_t e = 0; !omits_ && e < problem.omissions; ++e)
        omits_ = (problem.mirrored && omitted_.stride) || omitted_[group.queries[lane]][2 * e] >= 0;
    }
  }

  void run() {
    group_.meets_once = problem_.space.mutual;
    group_.find_around([&](const Hits<T>& hits) { take(hits); });
  }

 private:
  void take(const Hits<T>& hits) {
    count_ = hits.count;
    const Keys own = lane_numbers<Key>() + group_.first;
    if (!group_.meets_once)
      return add(hits, omits_ ? less_omitted(hits, hits.states) : hits.states, 1);
    if (group_.images.number(hits.code) != 0 || hits.places[0] >= group_.first + group_.count)
      return add(hits, hits.states, 2);
    add(hits, kept(hits.states, [&](int h) { return own < hits.places[h]; }), 2);
    add(hits, less_omitted(hits, kept(hits.states, [&](int h) { return own == hits.places[h]; })),
        1);
  }

  // The other lanes become NaN.
  JAXOPS_INLINE const V* kept(const V* values, auto lanes_of) {
    for (int h = 0; h < count_; ++h) changed_[h] = lanes_of(h) ? values[h] : quiet_nan<V>();
    return changed_;
  }

  const V* less_omitted(const Hits<T>& hits, const V* values) {
    const int number = group_.images.number(hits.code);
    for (int64_t e = 0; e < problem_.omissions; ++e) {
      const auto named = [&](int row) {
        return omitted_[row][2 * e + 1] == number ? omitted_[row][2 * e] : -1;
      };
      Keys own{};
      for (int lane = 0; lane < kLanes<T>; ++lane)
        own[lane] = problem_.mirrored ? group_.queries[lane] : named(group_.queries[lane]);
      values = kept(values, [&](int h) {
        const int index = group_.index(hits.places[h]);
        return own != (problem_.mirrored ? named(index) : index);
      });
    }
    return values;
  }

  // Of the values that are not NaN. Two chains hide the latency.
  JAXOPS_INLINE Pack<T, 2> range() const {
    V low = infinity<V>(), high{}, other_low = low, other_high{};
    for (int h = 0; h < count_; h += 2) {
      const V first = values_[h], second = values_[std::min(h + 1, count_ - 1)];
      low = min(first, low), high = max(first, high);
      other_low = min(second, other_low), other_high = max(second, other_high);
    }
    return range_of_lanes<T>({min(low, other_low), max(high, other_high)});
  }
  JAXOPS_INLINE int count_up_to(T limit) const {
    Keys counts{};
#pragma GCC unroll 4
    for (int h = 0; h < count_; ++h) counts -= values_[h] <= limit;
    return sum_of_lanes<Key>(counts);
  }

  void add(const Hits<T>& hits, const V* values, int times) {
    values_ = values, times_ = times;
    Pack<T, 2> ends = range();
    bool by_states = false;
    if constexpr (Group::kHasStates) {
      by_states = ends[0] >= group_.least_state() &&
                  is_finite(min(ends[1], bins_.of_states.limit(problem_.bins)));
      if (!by_states) {
        for (int h = 0; h < count_; ++h) changed_[h] = group_.distances(values[h], hits.places[h]);
        values_ = changed_, ends = range();
      }
    }
    const Slots<T>& slots = by_states ? bins_.of_states : bins_.of_distances;
    const int first = slots.of(ends[0]), last = std::min<int>(slots.of(ends[1]), problem_.bins);
    if (first > last) return;
    const int pairs = count_up_to(slots.limit(last));
    const bool spans_few = int64_t{last - first} * count_ < kComparisonsPerLookup * pairs;

    if (problem_.tally == Tally::kCounts)
      return spans_few ? count_by_limits(slots, first, last, pairs) : count_by_pairs(slots);
    const Matrix weights = group_.batch[problem_.point_weights];
    for (int h = 0; h < count_; ++h) weights_[h] = value_at(weights, group_.index(hits.places[h]));
    // A lane's sum in a slot must not overflow, and must stay 0 if it has no pair there.
    bool by_limits = spans_few && !is_wider_ && has_finite_factors_;
    for (int h = 0; h < count_; ++h)
      by_limits &= abs(weights_[h]) < 1 / (kMost * Format<T>::kLeast);
    for (int slot = first; by_limits && slot <= last; ++slot) by_limits = is_finite(entry(slot));
    by_limits ? weigh_by_limits(slots, first, last) : weigh_by_pairs(slots);
  }

  void count_by_limits(const Slots<T>& slots, int first, int last, int pairs) {
    int below = 0;
    for (int slot = first; slot < last; ++slot) {
      const int within = count_up_to(slots.limit(slot));
      sums_[slot].total += times_ * (within - std::exchange(below, within));
    }
    sums_[last].total += times_ * (pairs - below);
  }

  void weigh_by_limits(const Slots<T>& slots, int first, int last) {
    T weights[kMost];
    std::copy_n(weights_, count_, weights);
    V of_queries{};
    for (int slot = first; slot <= last; ++slot) {
      const T factor = entry(slot);
      if (factor == 0) continue;
      const T low = slot == first ? -1 : slots.limit(slot - 1), high = slots.limit(slot);
      V sum{};
      for (int top = 0; top < count_; top += kPlainRows) {
        V run{};
        for (int h = top; h < std::min(top + kPlainRows, count_); ++h)
          run = ((values_[h] > low) & (values_[h] <= high)) ? run + weights[h] : run;
        sum += run;
      }
      if (problem_.tally == Tally::kOntoQueries) {
        of_queries += factor * sum;
      } else {
        sums_[slot].add(times_ *
                        std::inner_product(factors_, factors_ + kLanes<T>, in_memory<T>(sum), 0.0));
      }
    }
    for (int lane = 0; problem_.tally == Tally::kOntoQueries && lane < group_.count; ++lane)
      sums_[lane].add(of_queries[lane]);
  }

  // Calls visit(slot, hit, lane).
  JAXOPS_INLINE void for_pairs(const Slots<T>& slots, auto visit) const {
    Key bits[(kMost + 1) * kLanes<T>], cells[(kMost + 1) * kLanes<T>],
        places[(kMost + 1) * kLanes<T>];
    int pairs = 0;
    for (int h = 0; h < count_; ++h) {
      const uint32_t lanes = bits_at_most(values_[h], splat<V>(slots.limit(problem_.bins)), ~0u);
      store(bits + pairs, only_lanes<Key>(Keys(values_[h]), lanes));
      store(places + pairs, only_lanes<Key>(lane_numbers<Key>() + h * kLanes<T>, lanes));
      pairs += std::popcount(lanes);
    }
    for (int p = 0; p < pairs; p += kLanes<T>) store(cells + p, slots.cell(load(bits + p)));
    for (int p = 0; p < pairs; ++p)
      visit(slots.of(bit_cast<T>(bits[p]), cells[p]), size_t(places[p]) / kLanes<T>,
            size_t(places[p]) % kLanes<T>);
  }
  void count_by_pairs(const Slots<T>& slots) {
    for_pairs(slots, [sums = sums_, times = double(times_)](int slot, int, int) {
      sums[slot].total += times;
    });
  }
  void weigh_by_pairs(const Slots<T>& slots) {
    const bool compensates = problem_.result.first.dtype == DType::kFloat64;
    const auto add = [=](Total& sum, double term) {
      compensates ? sum.add(term) : void(sum.total += term);
    };
    if (problem_.tally == Tally::kOntoBins) {
      return for_pairs(slots, [&](int slot, int h, int lane) {
        add(sums_[slot], times_ * factors_[lane] * weights_[h]);
      });
    }
    for_pairs(slots, [&](int slot, int h, int lane) {
      if (const double factor = entry(slot); factor != 0) add(sums_[lane], factor * weights_[h]);
    });
  }

  // What multiplies the pairs of a slot.
  JAXOPS_INLINE double entry(int slot) const {
    if (slot == 0 || slot > problem_.bins) return 0;
    return problem_.tally == Tally::kOntoBins ? 1 : value_at(table_, 0, slot - 1);
  }

  const HistogramProblem& problem_;
  Group& group_;
  const Bins<T>& bins_;
  const Strided<int32_t> omitted_;
  const Matrix table_ = group_.batch[problem_.table].from(group_.part.segment);
  const bool is_wider_;
  Total* const sums_;
  double factors_[kLanes<T>];  // The queries' weights.
  bool has_finite_factors_ = true, omits_ = false;

  // Of the hits at hand.
  int count_, times_;
  const V* values_;
  V changed_[kMost];  // The values, unless those are the hits' own.
  double weights_[kMost];
};

}  // namespace jaxops::cpu
