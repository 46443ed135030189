// Every functor and metric. The handlers and both back ends' kernels are generated from these
// lists.
#pragma once

#include <type_traits>
#include <utility>

#include "common/list.h"
#include "common/problem.h"
#include "ops/bce.h"
#include "ops/careful.h"
#include "ops/elementwise.h"
#include "ops/metrics.h"

namespace jaxops {

using MapOps = List<Atanh, AtanhGrad, Reciprocal, ReciprocalGrad, Addcmul, AddcmulGrad, Identity,
                    Bce, BceMean, BceGradInput, BceGradTarget, BceGradWeight, BceGradPosWeight>;

// A call gets the first metric that has its name and accepts its p.
template <class T>
using MetricsOf =
    List<Euclidean<T>, SqEuclidean<T>, Cityblock<T>, Chebyshev<T>, ChebyshevTies<T>, Mismatches<T>,
         IntegerMinkowski<3, T>, IntegerMinkowski<4, T>, IntegerMinkowski<5, T>, Minkowski<T>>;
using Metrics = MetricsOf<float>;

template <class Op>
inline constexpr bool kIsMean = requires { Op::kMean; };

namespace internal {
template <class Op, class V, size_t... kIndexes>
JAXOPS_INLINE V apply(const Pack<V, Op::kArity>& operands, std::index_sequence<kIndexes...>) {
  return Op::apply(operands[kIndexes]...);
}
}  // namespace internal

template <class Op, class V>
JAXOPS_INLINE V apply(const Pack<V, Op::kArity>& operands) {
  return internal::apply<Op>(operands, std::make_index_sequence<Op::kArity>{});
}

// Calls visitor(Op{}, T{}) with a problem's functor and compute type.
template <class Visitor>
void visit_op(const MapProblem& problem, Visitor visitor) {
  visit_compute_type(problem.compute, [&](auto zero) {
    MapOps::visit(problem.op, [&]<class Op>(std::type_identity<Op>) { visitor(Op{}, zero); });
  });
}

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
