// Written by tools/fit_polynomials.py. Each bound is on the absolute error of the fit.
#pragma once

#include "common/lanes.h"

namespace jaxops {

// Horner's rule, from the constant term up.
template <class V, class... Higher>
JAXOPS_INLINE V horner(V x, ScalarOf<V> constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat<V>(constant);
  } else {
    return fma(horner(x, higher...), x, splat<V>(constant));
  }
}

// (atanh(s) / s - 1) / x with x = s^2, for x from 0 to 0.112.
template <class V>
JAXOPS_INLINE V atanh_tail(V x) {
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    // Within 3.8e-09.
    return horner(x, 0.33333334f, 0.19999848f, 0.14296454f, 0.10848671f, 0.11635899f);
  } else {
    // Within 1.3e-18.
    return horner(x, 0.3333333333333333, 0.1999999999999974, 0.1428571428580688, 0.1111111109826652,
                  0.09090910002592113, 0.07692270055222147, 0.06667631290287569,
                  0.05866576082681335, 0.054271429942966874, 0.03725762590772269,
                  0.07853671519973618);
  }
}

// (atanh(s) / s - 1) / x with x = s^2, for x from 0 to 0.0295.
template <class V>
JAXOPS_INLINE V short_atanh_tail(V x) {
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    // Within 9.5e-08.
    return horner(x, 0.33333343f, 0.19994366f, 0.14791079f);
  } else {
    // Within 1.6e-16.
    return horner(x, 0.3333333333333335, 0.19999999999949095, 0.14285714313285103,
                  0.11111105518908294, 0.09091448091741543, 0.07665743617932867,
                  0.07309671726756307);
  }
}

// (2^x - 1) / x, for x from 0 to 1.
template <class V>
JAXOPS_INLINE V exp2_tail(V x) {
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    // Within 1.1e-08.
    return horner(x, 0.6931472f, 0.24022721f, 0.055496022f, 0.0096521955f, 0.0012692166f,
                  0.00020817915f);
  } else {
    // Within 2.3e-19.
    return horner(x, 0.6931471805599453, 0.24022650695910078, 0.05550410866481856,
                  0.009618129107684748, 0.001333355814101557, 0.0001540353070023987,
                  1.5252722792813224e-05, 1.3215746344148444e-06, 1.017401785226927e-07,
                  7.09679519777704e-09, 4.175052805899359e-10, 3.5440421858907e-11);
  }
}

}  // namespace jaxops
