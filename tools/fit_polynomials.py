"""Prints src/ops/polynomials.h: near-minimax fits, by interpolation at Chebyshev nodes.

python tools/fit_polynomials.py | clang-format --assume-filename=x.h > src/ops/polynomials.h
"""

from collections.abc import Callable

import mpmath as mp
import numpy as np

mp.mp.dps = 60

HEADER = """\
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
"""


def atanh_tail(z: mp.mpf) -> mp.mpf:
    return (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def emit(
    name: str, formula: str, function: Callable[[mp.mpf], mp.mpf], end: str, terms: tuple[int, int]
) -> None:
    lines = []
    for count, dtype, suffix in zip(terms, (np.float32, np.float64), ("f", ""), strict=True):
        fit, error = mp.chebyfit(function, [0, mp.mpf(end)], count, error=True)
        literals = ", ".join(f"{dtype(c)!s}{suffix}" for c in reversed(fit))
        lines.append(f"// Within {float(error):.1e}.\nreturn horner(x, {literals});")
    print(f"// {formula}, for x from 0 to {end}.")
    print(f"template <class V>\nJAXOPS_INLINE V {name}(V x) {{")
    print(
        f"if constexpr (sizeof(ScalarOf<V>) == 4) {{\n{lines[0]}\n}} else {{\n{lines[1]}\n}}\n}}\n"
    )


def main() -> None:
    print(HEADER)
    tail = "(atanh(s) / s - 1) / x with x = s^2"
    # The fit's error estimate samples the end points, where these quotients are 0 / 0.
    nudge = mp.mpf("1e-25")
    emit("atanh_tail", tail, lambda x: atanh_tail(x + nudge), "0.112", (5, 11))
    emit("short_atanh_tail", tail, lambda x: atanh_tail(x + nudge), "0.0295", (3, 7))
    emit("exp2_tail", "(2^x - 1) / x", lambda x: (2 ** (x + nudge) - 1) / (x + nudge), "1", (6, 12))
    print("}  // namespace jaxops")


if __name__ == "__main__":
    main()
