"""Prints src/ops/math/polynomials.h: near-minimax fits, by interpolation at Chebyshev nodes.

python tools/fit_polynomials.py | clang-format --assume-filename=x.h > src/ops/math/polynomials.h
"""

import re
from collections.abc import Callable

import mpmath as mp
import numpy as np

mp.mp.dps = 90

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


def exp2_tail(x: mp.mpf) -> mp.mpf:
    return (2**x - 1) / x


def of_square(function: Callable[[mp.mpf], mp.mpf]) -> Callable[[mp.mpf], mp.mpf]:
    """What follows the first term of an odd function whose slope at 0 is 1."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def erfc_tail(x: mp.mpf) -> mp.mpf:
    u = (x + 1) / 2
    a = 3 * u / (1 - u)
    return ((1 + 2 * a) * mp.exp(a * a) * mp.erfc(a) - 1) / u


def emit_erf_root_tail(name: str, terms: int) -> None:
    """For float32 alone. Only the error that reaches erf counts, so this is a weighted minimax fit,
    by Lawson's iteration. Each coefficient is rounded before the higher ones are fitted again."""
    nodes = [2 - 2 * mp.cospi((i + 0.5) / 400) for i in range(400)]
    x, root, erf = np.array([(a, mp.root(mp.erfc(a), 4), mp.erf(a)) for a in nodes], float).T
    weights = x * root**3 / erf * np.where(x > 3.9, 4, 1)  # At the end it must round to 1.
    rest, columns = weights * (4 * (1 - root) / x - 1), weights * x ** np.arange(terms)[:, None]
    fit: list[np.float32] = []
    for i in range(terms):
        emphasis = np.ones_like(x)
        for _ in range(200):
            scale = np.sqrt(emphasis / emphasis.sum())
            higher = np.linalg.lstsq((columns[i:] * scale).T, rest * scale)[0]
            emphasis = scale**2 * abs(rest - higher @ columns[i:])
        fit.append(np.float32(higher[0]))
        rest = rest - float(fit[i]) * columns[i]
    print("// 4 (1 - erfc(x)^(1/4)) / x - 1, for x from 0 to 4, in float32.")
    print(f"template <class V>\nJAXOPS_INLINE V {name}(V x) {{")
    print(f"// The erf that follows from it is within a relative {abs(rest).max():.1e}.")
    print(f"return horner(x, {', '.join(f'{c!s}f' for c in fit)});\n}}\n")


def emit_parts(name: str, about: str, value: mp.mpf, count: int, short: bool = False) -> None:
    """A constant as a sum. Short parts, but for the last, take half a mantissa each."""

    def literals(dtype: type, half: int) -> list[str]:
        parts: list[float] = []
        for i in range(count):
            rest, unit = value - mp.fsum(parts), mp.mpf(2) ** (1 - half * (i + 1))
            parts += [
                float(dtype(mp.nint(rest / unit) * unit if short and i < count - 1 else rest))
            ]
        return [re.sub(r"\.?0*p", "p", part.hex()) for part in parts]

    print(f"// {about}\ntemplate <class T>\nstruct {name} {{")
    for i, pair in enumerate(zip(literals(np.float32, 12), literals(np.float64, 27), strict=True)):
        print(f"static constexpr T k{i} = sizeof(T) == 4 ? {pair[0]} : {pair[1]};")
    print("};\n")


def emit(
    name: str,
    formula: str,
    function: Callable[[mp.mpf], mp.mpf],
    ends: tuple[str, str],
    *terms: int,
) -> None:
    """`terms` counts those for float32 and for float64, or those for float64 alone."""

    def nudged(x: mp.mpf) -> mp.mpf:
        return function(x + mp.mpf("1e-25"))  # The fit samples 0, where a quotient is 0 / 0.

    def body(count: int, dtype: type, suffix: str) -> str:
        fit, error = mp.chebyfit(nudged, [*map(mp.mpf, ends)], count, error=True)
        literals = ", ".join(f"{dtype(c)!s}{suffix}" for c in reversed(fit))
        return f"// Within {float(error):.1e}.\nreturn horner(x, {literals});"

    print(f"// {formula}, for x from {ends[0]} to {ends[1]}.")
    double = body(terms[-1], np.float64, "")
    print(f"template <class V>\nJAXOPS_INLINE V {name}(V x) {{")
    if len(terms) == 1:
        print(f"static_assert(sizeof(ScalarOf<V>) == 8);\n{double}\n}}\n")
    else:
        single = body(terms[0], np.float32, "f")
        print(
            f"if constexpr (sizeof(ScalarOf<V>) == 4) {{\n{single}\n}} else {{\n{double}\n}}\n}}\n"
        )


def main() -> None:
    print(HEADER)
    atanh_tail = of_square(mp.atanh)
    tail = "(atanh(s) / s - 1) / x with x = s^2"
    emit("atanh_tail", tail, atanh_tail, ("0", "0.112"), 5, 11)
    emit("short_atanh_tail", tail, atanh_tail, ("0", "0.0295"), 3, 7)
    emit("exp2_tail", "(2^x - 1) / x", exp2_tail, ("0", "1"), 6, 12)
    emit("centred_exp2_tail", "(2^x - 1) / x", exp2_tail, ("-0.5", "0.5"), 7)

    tail = "(atanh(s) / s - 1 - x / 3) / x^2 with x = s^2"
    emit(
        "long_atanh_tail", tail, lambda z: (3 * atanh_tail(z) - 1) / (3 * z), ("0", "0.0295"), 3, 8
    )
    tail = "(exp(x) - 1 - x) / x^2"
    emit("exp_tail", tail, lambda x: (mp.expm1(x) - x) / x**2, ("-0.347", "0.347"), 6, 11)
    tail = "(cos(s) - 1) / x with x = s^2"
    emit("cos_tail", tail, lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, ("0", "0.63"), 4, 7)
    for name, end, *terms in [("sin", "0.63", 3, 6), ("asin", "0.25", 5, 12), ("atan", "1", 9, 21)]:
        tail = f"({name}(s) / s - 1) / x with x = s^2"
        emit(f"{name}_tail", tail, of_square(getattr(mp, name)), ("0", end), *terms)
    tail = "erf(s) / s - 1 with x = s^2"
    emit("erf_tail", tail, lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, ("0", "1"), 12)
    emit_erf_root_tail("erf_root_tail", 10)
    tail = "((1 + 2 a) exp(a^2) erfc(a) - 1) / u with u = a / (a + 3) = (x + 1) / 2"
    emit("erfc_tail", tail, erfc_tail, ("-1", "0.8"), 11, 24)

    emit_parts("Log2EParts", "log2(e), as a sum.", 1 / mp.ln2, 2)
    emit_parts("Ln2Parts", "log(2), as a sum.", +mp.ln2, 2)
    emit_parts("Log10Of2Parts", "log10(2), as a sum.", mp.log10(2), 2)
    emit_parts("ThirdParts", "1 / 3, as a sum.", mp.mpf(1) / 3, 2)
    emit_parts("HalfPiParts", "pi / 2, as a sum.", mp.pi / 2, 3)
    about = "The same, where all parts but the last have exact multiples up to 2^12 or 2^26."
    emit_parts("ShortHalfPiParts", about, mp.pi / 2, 4, short=True)
    print("}  // namespace jaxops")


if __name__ == "__main__":
    main()
