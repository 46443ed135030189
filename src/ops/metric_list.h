// Every metric. Both back ends' pairwise kernels are generated from this list.
#pragma once

#include <type_traits>

#include "common/list.h"
#include "common/pairwise_problem.h"
#include "ops/careful.h"
#include "ops/metrics.h"

namespace jaxops {

// A call gets the first metric that has its name and accepts its p.
template <class T>
using MetricsOf =
    List<Euclidean<T>, SqEuclidean<T>, Cityblock<T>, Chebyshev<T>, ChebyshevTies<T>, Mismatches<T>,
         IntegerMinkowski<3, T>, IntegerMinkowski<4, T>, IntegerMinkowski<5, T>, Minkowski<T>>;
using Metrics = MetricsOf<float>;

// Calls visitor(metric) with a problem's metric, in its compute type.
template <class Visitor>
void visit_metric(const PairwiseProblem& problem, Visitor visitor) {
  visit_compute_type(problem.compute, [&]<class T>(T) {
    MetricsOf<T>::visit(problem.metric, [&]<class Metric>(std::type_identity<Metric>) {
      visitor(Metric(problem.p));
    });
  });
}

}  // namespace jaxops
