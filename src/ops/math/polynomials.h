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

// (2^x - 1) / x, for x from -0.5 to 0.5.
template <class V>
JAXOPS_INLINE V centred_exp2_tail(V x) {
  static_assert(sizeof(ScalarOf<V>) == 8);
  // Within 1.7e-10.
  return horner(x, 0.6931471805599453, 0.24022650922288757, 0.055504108839096185,
                0.009618056678524637, 0.001333350238616277, 0.0001546144469856913,
                1.5297323760701075e-05);
}

// (atanh(s) / s - 1 - x / 3) / x^2 with x = s^2, for x from 0 to 0.0295.
template <class V>
JAXOPS_INLINE V long_atanh_tail(V x) {
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    // Within 7.8e-08.
    return horner(x, 0.20000008f, 0.14281099f, 0.11524982f);
  } else {
    // Within 9.6e-19.
    return horner(x, 0.2, 0.1428571428571469, 0.1111111111082441, 0.09090909168496285,
                  0.07692297395881176, 0.06667406985646002, 0.058529940782504536,
                  0.05862885610905572);
  }
}

// (exp(x) - 1 - x) / x^2, for x from -0.347 to 0.347.
template <class V>
JAXOPS_INLINE V exp_tail(V x) {
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    // Within 1.4e-09.
    return horner(x, 0.5f, 0.16666667f, 0.041666463f, 0.0083333105f, 0.0013933751f, 0.00019891103f);
  } else {
    // Within 1.4e-18.
    return horner(x, 0.5, 0.1666666666666667, 0.04166666666666667, 0.00833333333332607,
                  0.0013888888888883703, 0.00019841269875048905, 2.480158732571076e-05,
                  2.755725511097889e-06, 2.755727343657049e-07, 2.510533724466521e-08,
                  2.091477283224809e-09);
  }
}

// (cos(s) - 1) / x with x = s^2, for x from 0 to 0.63.
template <class V>
JAXOPS_INLINE V cos_tail(V x) {
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    // Within 3.4e-10.
    return horner(x, -0.5f, 0.04166665f, -0.0013887533f, 2.4456634e-05f);
  } else {
    // Within 2.3e-19.
    return horner(x, -0.5, 0.04166666666666663, -0.0013888888888879873, 2.480158729299975e-05,
                  -2.75573153279315e-07, 2.0875849349298763e-09, -1.136581791379512e-11);
  }
}

// (sin(s) / s - 1) / x with x = s^2, for x from 0 to 0.63.
template <class V>
JAXOPS_INLINE V sin_tail(V x) {
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    // Within 2.1e-08.
    return horner(x, -0.16666664f, 0.008332723f, -0.00019582524f);
  } else {
    // Within 2.3e-17.
    return horner(x, -0.16666666666666663, 0.008333333333330684, -0.00019841269836362113,
                  2.755731589908745e-06, -2.5051089888500053e-08, 1.591513837397633e-10);
  }
}

// (asin(s) / s - 1) / x with x = s^2, for x from 0 to 0.25.
template <class V>
JAXOPS_INLINE V asin_tail(V x) {
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    // Within 7.2e-08.
    return horner(x, 0.16666673f, 0.07498855f, 0.04500138f, 0.026554542f, 0.038085025f);
  } else {
    // Within 2.3e-16.
    return horner(x, 0.1666666666666665, 0.07500000000020764, 0.044642857103423646,
                  0.03038194736709848, 0.02237204763174451, 0.017355259955786323,
                  0.013929652902326633, 0.011875494382636922, 0.0078029494773533175,
                  0.01603551434914882, -0.010749050339697808, 0.028169218060881414);
  }
}

// (atan(s) / s - 1) / x with x = s^2, for x from 0 to 1.
template <class V>
JAXOPS_INLINE V atan_tail(V x) {
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    // Within 1.6e-08.
    return horner(x, -0.3333333f, 0.1999974f, -0.14278568f, 0.110337645f, -0.0865688f, 0.06250169f,
                  -0.03587154f, 0.013507771f, -0.0023869972f);
  } else {
    // Within 5.0e-18.
    return horner(x, -0.3333333333333333, 0.19999999999999554, -0.14285714285648404,
                  0.11111111107234799, -0.09090908969557403, 0.07692305354678655,
                  -0.06666636435777692, 0.05882074956371294, -0.05261265735709454,
                  0.04752086773576656, -0.04308119655330471, 0.03872640214042632,
                  -0.033750132001619734, 0.027567942297344678, -0.020238706986393514,
                  0.012756172907694298, -0.006575683344151699, 0.002622977891906089,
                  -0.0007518472526973822, 0.0001368724853148122, -1.1832505417555692e-05);
  }
}

// erf(s) / s - 1 with x = s^2, for x from 0 to 1.
template <class V>
JAXOPS_INLINE V erf_tail(V x) {
  static_assert(sizeof(ScalarOf<V>) == 8);
  // Within 7.4e-18.
  return horner(x, 0.12837916709551256, -0.37612638903183543, 0.11283791670945006,
                -0.02686617064323777, 0.0052239776071164225, -0.0008548325975389692,
                0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
                -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10);
}

// 4 (1 - erfc(x)^(1/4)) / x - 1, for x from 0 to 4, in float32.
template <class V>
JAXOPS_INLINE V erf_root_tail(V x) {
  // The erf that follows from it is within a relative 2.1e-08.
  return horner(x, 0.12837915f, 0.47746643f, -0.061869487f, -0.07441239f, 0.0046926118f,
                0.007986194f, -0.0009543423f, -0.0004948312f, 0.00013918502f, -1.0614482e-05f);
}

// ((1 + 2 a) exp(a^2) erfc(a) - 1) / u with u = a / (a + 3) = (x + 1) / 2, for x from -1 to 0.8.
template <class V>
JAXOPS_INLINE V erfc_tail(V x) {
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    // Within 1.9e-08.
    return horner(x, 0.50601614f, -0.7772583f, 0.68213254f, -0.4228449f, 0.18431057f, -0.047669053f,
                  7.480703e-05f, 0.004882015f, -0.0010178575f, -0.00035472f, 0.00010137779f);
  } else {
    // Within 6.9e-18.
    return horner(x, 0.5060161165394593, -0.7772583287886216, 0.6821337400817171,
                  -0.42284342267620445, 0.1842960958457735, -0.0476800411574009,
                  0.00013901131556859776, 0.004919772307678608, -0.0011423915337720407,
                  -0.0004172729083216193, 0.00020695292389234286, 4.324508026092144e-05,
                  -3.334450334384337e-05, -6.8535978179129126e-06, 5.38645908450316e-06,
                  1.5498588815019136e-06, -8.299665013947346e-07, -3.879110902106931e-07,
                  1.0016679292402472e-07, 8.614812669185211e-08, -2.8449119461230173e-09,
                  -1.2643370112290723e-08, -1.5893469800476583e-09, 4.688289497821352e-10);
  }
}

// log2(e), as a sum.
template <class T>
struct Log2EParts {
  static constexpr T k0 = sizeof(T) == 4 ? 0x1.715476p+0 : 0x1.71547652b82fep+0;
  static constexpr T k1 = sizeof(T) == 4 ? 0x1.4ae0cp-26 : 0x1.777d0ffda0d24p-56;
};

// log(2), as a sum.
template <class T>
struct Ln2Parts {
  static constexpr T k0 = sizeof(T) == 4 ? 0x1.62e43p-1 : 0x1.62e42fefa39efp-1;
  static constexpr T k1 = sizeof(T) == 4 ? -0x1.05c61p-29 : 0x1.abc9e3b39803fp-56;
};

// log10(2), as a sum.
template <class T>
struct Log10Of2Parts {
  static constexpr T k0 = sizeof(T) == 4 ? 0x1.344136p-2 : 0x1.34413509f79ffp-2;
  static constexpr T k1 = sizeof(T) == 4 ? -0x1.ec10cp-27 : -0x1.9dc1da994fd21p-59;
};

// 1 / 3, as a sum.
template <class T>
struct ThirdParts {
  static constexpr T k0 = sizeof(T) == 4 ? 0x1.555556p-2 : 0x1.5555555555555p-2;
  static constexpr T k1 = sizeof(T) == 4 ? -0x1.555556p-27 : 0x1.5555555555555p-56;
};

// pi / 2, as a sum.
template <class T>
struct HalfPiParts {
  static constexpr T k0 = sizeof(T) == 4 ? 0x1.921fb6p+0 : 0x1.921fb54442d18p+0;
  static constexpr T k1 = sizeof(T) == 4 ? -0x1.777a5cp-25 : 0x1.1a62633145c07p-54;
  static constexpr T k2 = sizeof(T) == 4 ? -0x1.ee59dap-50 : -0x1.f1976b7ed8fbcp-110;
};

// The same, where all parts but the last have exact multiples up to 2^12 or 2^26.
template <class T>
struct ShortHalfPiParts {
  static constexpr T k0 = sizeof(T) == 4 ? 0x1.922p+0 : 0x1.921fb54p+0;
  static constexpr T k1 = sizeof(T) == 4 ? -0x1.28p-18 : 0x1.10b462p-30;
  static constexpr T k2 = sizeof(T) == 4 ? -0x1.778p-25 : -0x1.cb3b398p-55;
  static constexpr T k3 = sizeof(T) == 4 ? 0x1.68c234p-39 : -0x1.d747f23e32ed7p-83;
};

}  // namespace jaxops
