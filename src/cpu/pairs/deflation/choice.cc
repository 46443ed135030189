#include "cpu/pairs/deflation/choice.h"

#include <algorithm>
#include <cmath>

namespace jaxops::cpu {

std::atomic<int64_t> jaxops15_forced_products, jaxops15_multiplied, jaxops15_repaired;

bool has_spare_adders() {
  if (jaxops15_forced_products > 0) return jaxops15_forced_products == 2;
#if defined(__FMA__) && defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

std::optional<Square> Square::of(const PairProblem& problem, bool slopes) {
  // With fewer rows or features, splitting them takes longer than products can save.
  constexpr int kLeastRows = 128, kLeastFeatures = 24;
  std::optional<Square> square;
  if (problem.by_differences) return square;
  if (problem.compute != DType::kFloat32 || problem.d > Frame::kMostFeatures) return square;
  if (problem.d < kLeastFeatures || !problem.n || !problem.m) return square;
  if (std::min(problem.n, problem.m) < kLeastRows && !jaxops15_forced_products) return square;
  const auto visitor = [&]<class Metric>(const Metric& metric) {
    if constexpr (std::is_same_v<Metric, Euclidean<float>>) square = Square{true, 1, INFINITY};
    if constexpr (std::is_same_v<Metric, SqEuclidean<float>>)
      square = Square{false, metric.factor, metric.limit};
  };
  slopes ? visit_slope<float>(problem.metric, visitor)
         : visit_distance<float>(problem.metric, visitor);
  return square;
}

}  // namespace jaxops::cpu
