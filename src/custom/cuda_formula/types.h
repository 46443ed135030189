// The types of a user's formula on a GPU, where a lane is one pair.
#pragma once

#include "cuda/teams.h"

#define JAXOPS_STEP JAXOPS_DEVICE
#define JAXOPS_LAMBDA
#define JAXOPS_UNROLL_VALUES

namespace jaxops::formula {

using T = JAXOPS_SCALAR;
using Real = T;
using Integer = Format<T>::Signed;
using Unsigned = Format<T>::Bits;
using Truth = bool;

template <class To, class From>
JAXOPS_STEP To convert(From from) {
  return To(from);
}
JAXOPS_STEP bool any_lane(Truth truth) { return truth; }

}  // namespace jaxops::formula

#include "custom/steps.h"
