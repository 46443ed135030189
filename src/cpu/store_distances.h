// From the states of pairs to stored distances, by way of the careful path where need be.
#pragma once

#include <optional>

#include "cpu/pairs.h"

namespace jaxops::cpu {

// One pair's state, with lanes along the features.
template <class Metric, class T = typename Metric::Scalar>
StateOf<Metric> reduce_pair(const Metric& metric, Buffer x, Buffer y, int64_t d) {
  constexpr int kChains = Metric::kCost > kCostlyStep ? 1 : 4, kStep = kLanes<T>,
                kRun = kDepth * kStep / 2;
  T staging[2][kRun];
  StateOf<Metric, Vec<T>> total{};
  Pack<StateOf<Metric, Vec<T>>, kChains> chains{};
  for (int64_t start = 0; start < d; start += kRun) {
    const int length = std::min<int64_t>(kRun, d - start);
    const T *a = view(x + start, length, staging[0]), *b = view(y + start, length, staging[1]);
    int k = 0;
    for (; kChains > 1 && k + kChains * kStep <= length; k += kChains * kStep) {
      JAXOPS_UNROLL
      for (int c = 0; c < kChains; ++c) {
        metric.step(chains[c], load(a + k + c * kStep), load(b + k + c * kStep));
      }
    }
    for (; k < length; k += kStep) {
      metric.step(chains[0], load(a + k, length - k), load(b + k, length - k));
    }
    JAXOPS_UNROLL
    for (int c = kChains - 1; c > 0; --c)
      Metric::merge(chains[c / 2], std::exchange(chains[c], {}));
    if (d <= kRun) total = chains[0];
    if (d > kRun) Metric::absorb(total, chains[0]);
  }
  return merge_lanes<T>(total, [](auto& state, auto other) { Metric::merge(state, other); });
}

template <class T>
bool has_tiny(const Trust<T>& trust, Buffer values, int64_t count) {
  T staging[kDepth];
  decltype(trust.is_tiny(Vec<T>{})) found{};
  for (int64_t start = 0; start < count; start += kDepth) {
    const int length = std::min<int64_t>(kDepth, count - start);
    const T* run = view(values + start, length, staging);
    for (int k = 0; k < length; k += kLanes<T>) found |= trust.is_tiny(load(run + k, length - k));
  }
  return any(found);
}

// Finishes states and stores the distances, through the careful path where a sum is in doubt.
template <class Metric>
class StoreDistances {
 public:
  using Reducer = Metric;
  using T = typename Metric::Scalar;
  using Strip = States<T, Metric::kWidth>;
  struct Constants {
    Metric metric;
    Trust<T> trust;
  };

  StoreDistances(const Constants& constants, const Block& block, Panels<T>& panels)
      : metric_(constants.metric), block_(block), panels_(panels), trust_(constants.trust) {}

  __attribute__((noinline)) void consume(int i, int rows, Strip states) {
    const auto finish_run = [&](int64_t offset, int first, int length) {
      write_with(block_.pairs(PairwiseProblem::kResult, i) + offset, length, panels_.values[1],
                 [&](T* out) {
                   const Metric metric = metric_;
                   const Trust<T> trust = trust_;
                   for (int p = 0; p < length; p += kLanes<T>) {
                     const auto state = states.get(first + p);
                     store(out + p, metric.finish(state), length - p);
                     if constexpr (SumOfPowers<Metric>) {
                       if (any(trust.doubts(state[0]))) [[unlikely]] {
                         repair(state[0], i * block_.columns + first + p, length - p, out + p);
                       }
                     }
                   }
                 });
    };
    for_each_run(rows, block_.columns, block_.problem.m, finish_run);
  }

 protected:
  const Metric metric_;
  const Block& block_;
  Panels<T>& panels_;

 private:
  __attribute__((noinline)) void repair(Vec<T> sums, int first, int count, T* out) {
    for (int lane = count; lane < kLanes<T>; ++lane) sums[lane] = 1;  // These are no pairs.
    auto doubted = trust_.doubts(sums);
    if (any(sums == 0) && zero_is_exact()) doubted &= sums != 0;
    if (!any(doubted)) return;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (!doubted[lane]) continue;
      const Buffer x = block_.x_row((first + lane) / block_.columns);
      const Buffer y = block_.y_row((first + lane) % block_.columns);
      out[lane] = careful_distance(
          metric_, [&](const auto& metric) { return reduce_pair(metric, x, y, block_.problem.d); });
    }
  }

  // Looking costs as much as a careful pair per row, so it waits until zeros prove common.
  bool zero_is_exact() {
    if (!has_tiny_ && ++zeros_ * 16 > block_.rows + block_.columns) {
      has_tiny_ = has_tiny(trust_, block_.x_row(0), block_.rows * block_.problem.d) ||
                  has_tiny(trust_, block_.y_row(0), block_.columns * block_.problem.d);
    }
    return has_tiny_ == false;
  }

  const Trust<T> trust_;
  std::optional<bool> has_tiny_;
  int zeros_ = 0;
};

}  // namespace jaxops::cpu
