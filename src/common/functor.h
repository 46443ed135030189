// What the map loops know of a functor.
//
// A built-in one has kArity and apply(operands...). A user's, from custom/functor.h, also has
// kResults and kIndexed, and apply(operands, position, selection), which returns all its results.
#pragma once

#include "common/portable.h"

namespace jaxops {

// Sixteen arguments, the seeds of a second derivative and the two halves of an origin.
inline constexpr int kMostOperands = 20, kMostResults = 8;

// Which of a user's partial derivatives is wanted. Choosing at run time lets one compilation serve
// all those of an order.
struct Selection {
  int arguments[2], output;
};

template <class Op>
inline constexpr bool kIsMean = requires { Op::kMean; };
template <class Op>
inline constexpr bool kIsCustom = requires { Op::kResults; };

template <class Op>
inline constexpr int kResultsOf = 1;
template <class Op>
  requires kIsCustom<Op>
inline constexpr int kResultsOf<Op> = Op::kResults;

template <class Op, class V, class... Taken>
JAXOPS_INLINE V apply(const Pack<V, Op::kArity>& operands, Taken... taken) {
  if constexpr (sizeof...(Taken) == Op::kArity) {
    return Op::apply(taken...);
  } else {
    return apply<Op>(operands, taken..., operands[sizeof...(Taken)]);
  }
}

}  // namespace jaxops
