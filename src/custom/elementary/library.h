// The functions that come from CUDA on a GPU, and the one that a CPU takes from the C library.
#pragma once

#include "custom/elementary/basics.h"

#ifdef __CUDACC__
#define JAXOPS_LIBM(name) ::name
#else
#define JAXOPS_LIBM(name) __builtin_##name
#endif

#define JAXOPS_FROM_LIBRARY(name, library_name)     \
  template <class V, class... Same>                 \
  JAXOPS_INLINE V name(V x, Same... y) {            \
    if constexpr (sizeof(V) == 4) {                 \
      return JAXOPS_LIBM(library_name##f)(x, y...); \
    } else {                                        \
      return JAXOPS_LIBM(library_name)(x, y...);    \
    }                                               \
  }
#define JAXOPS_SAME_NAME(name) JAXOPS_FROM_LIBRARY(name, name)

namespace jaxops::math {

// clang-format off
JAXOPS_SAME_NAME(fmod)

#ifdef __CUDACC__
JAXOPS_SAME_NAME(exp) JAXOPS_SAME_NAME(exp2) JAXOPS_SAME_NAME(expm1)
JAXOPS_SAME_NAME(sinh) JAXOPS_SAME_NAME(cosh) JAXOPS_SAME_NAME(tanh)
JAXOPS_SAME_NAME(pow) JAXOPS_SAME_NAME(cbrt) JAXOPS_SAME_NAME(erf)
JAXOPS_SAME_NAME(sin) JAXOPS_SAME_NAME(cos) JAXOPS_SAME_NAME(tan)
JAXOPS_SAME_NAME(floor) JAXOPS_SAME_NAME(ceil) JAXOPS_SAME_NAME(trunc)
JAXOPS_FROM_LIBRARY(round_away, round) JAXOPS_FROM_LIBRARY(round_even, rint)
JAXOPS_SAME_NAME(log) JAXOPS_SAME_NAME(log1p) JAXOPS_SAME_NAME(rsqrt)
JAXOPS_SAME_NAME(asinh) JAXOPS_SAME_NAME(acosh) JAXOPS_SAME_NAME(atanh)
JAXOPS_SAME_NAME(asin) JAXOPS_SAME_NAME(acos) JAXOPS_SAME_NAME(atan) JAXOPS_SAME_NAME(atan2)
#endif
// clang-format on

}  // namespace jaxops::math

#undef JAXOPS_LIBM
#undef JAXOPS_FROM_LIBRARY
#undef JAXOPS_SAME_NAME
