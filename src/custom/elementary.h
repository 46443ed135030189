// The maths functions of users' formulas and kernels, in namespace jaxops::math, for a scalar or a
// vector (with cpu/vector.h) of float32 or float64:
//
//   exp exp2 expm1 logistic sinh cosh tanh        log log1p asinh acosh atanh
//   pow cbrt rsqrt                                sin cos tan asin acos atan atan2
//   floor ceil trunc round_away round_even fmod   erf erfc gaussian
//   log2 log10 hypot, on a CPU only
//
// On a CPU, each is within 4 ulp over its whole range, with or without fused multiply-adds, and has
// C99's special values. A subnormal argument or result may count as zero, and a result within that
// error of overflowing may overflow. No lane affects another. On a GPU most are CUDA's.
#pragma once

#include "custom/elementary/error_functions.h"
#include "custom/elementary/exponentials.h"
#include "custom/elementary/library.h"

#ifndef __CUDACC__
#include "custom/elementary/inverse_trigonometry.h"
#include "custom/elementary/logarithms.h"
#include "custom/elementary/powers.h"
#include "custom/elementary/rounding.h"
#include "custom/elementary/trigonometry.h"
#endif
