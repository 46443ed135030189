// Every functor. The handlers and both back ends' kernels are generated from this list.
#pragma once

#include <type_traits>

#include "common/functor.h"
#include "common/list.h"
#include "common/map_problem.h"
#include "ops/bce.h"
#include "ops/elementwise.h"

namespace jaxops {

using MapOps = List<Atanh, AtanhGrad, Reciprocal, ReciprocalGrad, Addcmul, AddcmulGrad, Identity,
                    Bce, BceMean, BceGradInput, BceGradTarget, BceGradWeight, BceGradPosWeight>;

// Calls visitor(Op{}, T{}) with a problem's functor and compute type.
template <class Visitor>
void visit_op(const MapProblem& problem, Visitor visitor) {
  visit_compute_type(problem.compute, [&](auto zero) {
    MapOps::visit(problem.op, [&]<class Op>(std::type_identity<Op>) { visitor(Op{}, zero); });
  });
}

}  // namespace jaxops
