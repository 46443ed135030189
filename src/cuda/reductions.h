// What the direct kernels reduce over a pair's features: its distance, or its distance's tangent.
//
//   weigh(distance)                     what a pair's steps need to know of it
//   step(state, weights, x, y, seed)    takes in one feature; Reducer merges and absorbs states
//   hides(value), flag(state)           a value that may vanish from a sum, and what to do then
//   doubts(state), finish(state)        whether the fast result is unusable, and that result
//   careful(rows, team)                 the result by the careful path
#pragma once

#include "cuda/pairs.h"

namespace jaxops::cuda {

// A square root by one Newton step. It has none of the library's branches, since the sums that need
// them, the tiny and the infinite, take the careful path.
JAXOPS_DEVICE float trusted_sqrt(float sum) {
  const float inverse = approximate_rsqrt(fmaxf(sum, Format<float>::kLeast)), root = sum * inverse;
  return fma(fma(-root, root, sum), inverse / 2, root);
}

template <class Metric>
struct Distance {
  using T = typename Metric::Scalar;
  using Reducer = Metric;
  using State = StateOf<Metric>;
  struct Weights {};
  static constexpr bool kSeeded = false, kMayDoubt = SumOfPowers<Metric>;
  static constexpr int kCost = Metric::kCost;

  Metric metric;
  Trust<T> trust;

  Distance(const Metric& metric, const PairwiseProblem& problem)
      : metric(metric), trust(metric, problem.d) {}

  JAXOPS_DEVICE Weights weigh(const T*) const { return {}; }
  JAXOPS_DEVICE void step(State& state, Weights, T x, T y, T) const { metric.step(state, x, y); }

  // A sum of 0 is taken as exact, which keeps duplicates fast. One that may have underflowed is
  // flagged by making it the least positive number, which is too small to be trusted or to matter.
  JAXOPS_DEVICE bool hides(T value) const { return kMayDoubt && trust.is_tiny(value); }
  JAXOPS_DEVICE void flag(State& state) const {
    if (kMayDoubt && state[0] == 0) state[0] = Format<T>::kLeast;
  }
  JAXOPS_DEVICE bool doubts(State state) const {
    return kMayDoubt && trust.doubts(state[0]) && state[0] != 0;
  }
  JAXOPS_DEVICE T finish(State state) const {
    if constexpr (std::is_same_v<Metric, Euclidean<float>>) {
      return trusted_sqrt(state[0]);
    } else {
      return metric.finish(state);
    }
  }

  JAXOPS_COLD T careful(Rows rows, int team) const {
    if constexpr (kMayDoubt) {
      return careful_distance(metric, Reduce{rows, team});
    } else {
      return 0;
    }
  }

 private:
  struct Reduce {
    const Rows& rows;
    int team;

    template <class Any>
    JAXOPS_DEVICE State operator()(const Any& any) const {
      return reduce_features<Any, false>(rows, team,
                                         [&](State& state, T x, T y, T) { any.step(state, x, y); });
    }
  };
};

// A slope with respect to y is minus that with respect to x, so only the sign tells the two apart.
template <class Metric>
struct Tangent {
  using T = typename Metric::Scalar;
  using Reducer = Additive<T>;
  using State = Pack<T, 1>;
  using Weights = Pack<T, Metric::kWeights>;
  static constexpr bool kSeeded = true, kMayDoubt = true;
  static constexpr int kCost = Metric::kCost + 2;

  Metric metric;
  T sign;

  Tangent(const Metric& metric, const PairwiseProblem& problem)
      : metric(metric), sign(problem.kind == PairwiseProblem::kJvpX ? 1 : -1) {}

  JAXOPS_DEVICE Weights weigh(const T* distance) const {
    return metric.weigh(sign, load(distance));
  }
  JAXOPS_DEVICE void step(State& state, Weights weights, T x, T y, T seed) const {
    state[0] = fma(metric.pull(T{}, weights, x, y), seed, state[0]);
  }

  JAXOPS_DEVICE bool hides(T) const { return false; }
  JAXOPS_DEVICE void flag(State&) const {}
  JAXOPS_DEVICE bool doubts(State state) const { return !is_finite(state[0]); }
  JAXOPS_DEVICE T finish(State state) const { return state[0]; }

  JAXOPS_COLD T careful(Rows rows, int team) const {
    const T distance = load(static_cast<const T*>(rows.distance.data));
    return reduce_features<Reducer, true>(rows, team, [&](State& state, T x, T y, T seed) {
      state[0] += careful_term(metric, sign * seed, x, y, distance);
    })[0];
  }
};

// One pair's state, by a team of adjacent lanes.
template <int kInFlight = 1, class Reduction, class T = typename Reduction::T>
JAXOPS_DEVICE auto reduce_pair(const Reduction& reduction, const Rows& rows, int team) {
  const auto weights = reduction.weigh(static_cast<const T*>(rows.distance.data));
  return reduce_features<typename Reduction::Reducer, Reduction::kSeeded, kInFlight>(
      rows, team, [&](typename Reduction::State& state, T x, T y, T seed) {
        reduction.step(state, weights, x, y, seed);
        if (x != y) reduction.flag(state);
      });
}

}  // namespace jaxops::cuda
