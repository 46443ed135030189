// The forward-mode derivative of distances: each pair's slopes against the tangent of one row.
#include "cpu/pairs.h"
#include "ops/metric_list.h"

namespace jaxops::cpu {
namespace {

using enum PairwiseProblem::Role;

template <class Metric, bool kOfX>
class Tangents {
  using T = typename Metric::Scalar;
  using V = Vec<T>;

 public:
  using Reducer = Additive<T>;
  using Constants = Metric;
  static constexpr int kRows = 1, kFeatures = kDepth;

  Tangents(const Metric& metric, const Block& block, Panels<T>& panels)
      : metric_(metric), block_(block), panels_(panels) {}

  void pack(int64_t k, int depth) {
    pack_transposed(block_.y_window(kY, k, depth), kPanelWidth<T>, panels_.values[0]);
    if (!kOfX) pack_transposed(block_.y_window(kSeed, k, depth), kPanelWidth<T>, panels_.values[1]);
  }

  void fill(int i, int, int64_t k, int depth, States<T, 1> strip) {
    T staging[2][kDepth];
    const T* x = view(block_.x_window(kX, i, 1, k, depth), staging[0])[0];
    const T* seed = kOfX ? view(block_.x_window(kSeed, i, 1, k, depth), staging[1])[0] : nullptr;
    const T* distances = static_cast<const T*>(block_.pairs(kResidual, i).data);
    cover_strip<T, 1>(1, block_.columns, [&]<int, int kVectors>(int, int j) {
      const Features features{x, panels_.values[0] + j * depth,
                              kOfX ? seed : panels_.values[1] + j * depth, depth,
                              kVectors * kLanes<T>};
      tile<kVectors>(features, distances + j, block_.columns - j, strip.first + j);
    });
  }

  void consume(int i, int, States<T, 1> states) {
    write(states.first, block_.columns, block_.pairs(kResult, i));
  }

 private:
  // One row of x against the vectors of a panel.
  struct Features {
    const T *x, *y, *seed;
    int depth, width;

    V of_x(int k) const { return splat<V>(x[k]); }
    V of_panel(const T* panel, int k, int v) const {
      return load(panel + k * width + v * kLanes<T>);
    }
    V own(int k, int v) const { return kOfX ? of_x(k) : of_panel(y, k, v); }
    V other(int k, int v) const { return kOfX ? of_panel(y, k, v) : of_x(k); }
    V tangent(int k, int v) const { return kOfX ? splat<V>(seed[k]) : of_panel(seed, k, v); }
  };

  template <int kVectors>
  void tile(const Features f, const T* distances, int count, T* out) const {
    const Metric metric = metric_;
    const auto distance = [&](int v) {
      return load(distances + v * kLanes<T>, count - v * kLanes<T>);
    };
    Pack<Pack<V, Metric::kWeights>, kVectors> weights;
    Pack<V, kVectors> sums{};
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = metric.weigh(splat<V>(1), distance(v));
    for (int k = 0; k < f.depth; ++k) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const V slope = metric.pull(V{}, weights[v], f.own(k, v), f.other(k, v));
        sums[v] = fma(slope, f.tangent(k, v), sums[v]);
      }
    }
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto failed = ~is_finite(sums[v]);
      store(out + v * kLanes<T>,
            any(failed) ? (failed ? careful(f, v, distance(v)) : sums[v]) : sums[v]);
    }
  }

  __attribute__((noinline)) V careful(const Features& f, int v, V distance) const {
    V sum{};
    for (int k = 0; k < f.depth; ++k) {
      sum += careful_term(metric_, f.tangent(k, v), f.own(k, v), f.other(k, v), distance);
    }
    return sum;
  }

  const Metric metric_;
  const Block& block_;
  Panels<T>& panels_;
};

}  // namespace

Job plan_jvp(const PairwiseProblem& problem) {
  Job job;
  visit_metric(problem, [&]<class Metric>(const Metric& metric) {
    if constexpr (Differentiable<Metric>) {
      job = problem.kind == PairwiseProblem::kJvpX
                ? PairLoop<Tangents<Metric, true>>::plan(problem, metric, Metric::kCost + 2)
                : PairLoop<Tangents<Metric, false>>::plan(problem, metric, Metric::kCost + 2);
    }
  });
  return job;
}

}  // namespace jaxops::cpu
