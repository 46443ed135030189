// Every metric. Both back ends' pairwise kernels are generated from these lists.
#pragma once

#include <type_traits>

#include "common/list.h"
#include "common/pairwise_problem.h"
#include "ops/careful.h"
#include "ops/metrics/counts.h"

namespace jaxops {

// A call gets the first metric that has its name, accepts its p and takes its kind of operands.
template <class T, class... Others>
using SmoothAnd = List<Euclidean<T>, SqEuclidean<T>, Cityblock<T>, Dot<T>, Chebyshev<T>,
                       IntegerMinkowski<3, T>, IntegerMinkowski<4, T>, IntegerMinkowski<5, T>,
                       Minkowski<T>, Canberra<T>, BrayCurtis<T>, JensenShannon<T>, Others...>;

template <class T>
using DistancesOf =
    SmoothAnd<T, ChebyshevTies<T>, Mismatches<T>, UnequalWords<T>, PackedBooleans<1, T>,
              PackedBooleans<2, T>, PackedBooleans<3, T>, Stretched<Euclidean<T>>,
              Stretched<SqEuclidean<T>, Euclidean<T>>, Stretched<Minkowski<T>>,
              Weighted<Cityblock<T>>, Weighted<Canberra<T>>, Weighted<BrayCurtis<T>>,
              Weighted<UnequalWords<T>>, WeightedBooleans<T>>;

template <class T>
using SlopesOf =
    SmoothAnd<T, WeightSlope<Euclidean<T>>, WeightSlope<SqEuclidean<T>>, WeightSlope<Cityblock<T>>,
              WeightSlope<Minkowski<T>>, WeightSlope<Canberra<T>>, WeightSlope<BrayCurtis<T>>>;

// Those of either list that kernel sums take.
template <class Metric, class T = typename Metric::Scalar>
inline constexpr bool kInKernelSums =
    std::is_base_of_v<Euclidean<T>, Metric> || std::is_base_of_v<SqEuclidean<T>, Metric> ||
    std::is_base_of_v<Cityblock<T>, Metric> || std::is_base_of_v<Dot<T>, Metric>;

template <class Metrics, class Visitor>
void visit_metric(size_t index, const PairwiseProblem& problem, Visitor visitor) {
  Metrics::visit(index, [&]<class Metric>(std::type_identity<Metric>) {
    visitor(Metric(MetricOptions{problem.p, problem.d, problem.variant}));
  });
}

// These call visitor(metric) with a problem's metric, in its compute type.
template <class Visitor>
void visit_distance(const PairwiseProblem& problem, Visitor visitor) {
  visit_compute_type(problem.compute, [&]<class T>(T) {
    visit_metric<DistancesOf<T>>(problem.distance, problem, visitor);
  });
}
template <class Visitor>
void visit_slope(const PairwiseProblem& problem, Visitor visitor) {
  visit_compute_type(problem.compute, [&]<class T>(T) {
    visit_metric<SlopesOf<T>>(problem.slope, problem, visitor);
  });
}

}  // namespace jaxops
