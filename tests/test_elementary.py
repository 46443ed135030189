"""The functions of users' formulas and kernels (src/custom/elementary.h), against long double."""

import ctypes
import functools
import importlib.util
import itertools
import sys
from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from conftest import using

from jaxops15 import elementwise
from jaxops15._core import native
from jaxops15._jit import cpu_compiler
from jaxops15._jit.nvrtc import Nvrtc

pytestmark = pytest.mark.arithmetic

# The bound on each function's error, in ulp.
ULPS = {
    **dict.fromkeys(["floor", "ceil", "trunc", "round_away", "round_even", "fmod"], 0),
    **dict.fromkeys(["log2", "log10"], 1),
    **dict.fromkeys(["log", "log1p", "cbrt", "rsqrt", "acos", "atan", "hypot", "gaussian"], 2),
    **dict.fromkeys(["exp", "exp2", "expm1", "pow", "sin", "cos", "asin", "atan2", "erf"], 3),
    **dict.fromkeys(["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"], 3),
    **dict.fromkeys(["logistic", "tan", "erfc"], 4),
}
CPU_ONLY = ["log2", "log10", "hypot"]
ARGUMENTS = {name: "x, y" if name in ("pow", "atan2", "fmod", "hypot") else "x" for name in ULPS}
EXACT = {name: f"__builtin_{name}l({arguments})" for name, arguments in ARGUMENTS.items()} | {
    "rsqrt": "1 / __builtin_sqrtl(x)",
    # With its rounded square, exp(-x * x) would be half an ulp off.
    "gaussian": "__builtin_expl(-x * x) * (x * x < 1e3 ? 1 - __builtin_fmal(x, x, -x * x) : 1)",
    "logistic": "1 / (1 + __builtin_expl(-x))",
    "round_away": "__builtin_roundl(x)",
    "round_even": "__builtin_rintl(x)",
}

# Each entry point is f(x, y, results, count, flush).
DRIVER = """
#include "cpu/vector.h"
#include "custom/elementary.h"
using namespace jaxops;

template <class V, class T, class R, class Function>
void each(const T* xs, const T* ys, R* results, int count, bool flush, Function function) {
#ifdef __x86_64__
  const unsigned mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(flush ? mode | 0x8040 : mode);
#endif
  for (int i = 0; i < count; i += sizeof(V) / sizeof(T)) {
    V x, y;
    __builtin_memcpy(&x, xs + i, sizeof x), __builtin_memcpy(&y, ys + i, sizeof y);
    const auto result = function(x, y);
    __builtin_memcpy(results + i, &result, sizeof result);
  }
#ifdef __x86_64__
  __builtin_ia32_ldmxcsr(mode);
#endif
}

#define ENTRY(name, T, V, W, R, ...)                                          \\
  extern "C" [[gnu::visibility("default")]] void name(                        \\
      const T* xs, const T* ys, R* results, int count, bool flush) {          \\
    each<V>(xs, ys, results, count, flush, [](W x, W y) { return __VA_ARGS__; }); \\
  }
"""
TYPES = {"float32": "float", "float64": "double"}
WIDEST = 16  # Lanes.


@functools.cache
def compiled(form):
    """The entry points for an instruction set's vectors, for "scalar", or for "exact"."""
    if form not in ("exact", "scalar", *native.INSTRUCTION_SETS):
        pytest.skip(f"this processor has no {form}")
    text = DRIVER
    keys = list(itertools.product(ULPS, TYPES))
    for name, dtype in keys:
        t = TYPES[dtype]
        v = t if form in ("exact", "scalar") else f"Vec<{t}>"
        rest = f"{v}, {t}, math::{name}({ARGUMENTS[name]})"
        if form == "exact":
            rest = f"long double, long double, {EXACT[name]}"
        text += f"ENTRY({name}_{dtype}, {t}, {v}, {rest})\n"
    compiler = cpu_compiler.for_cpu(form if form in native.INSTRUCTION_SETS else "baseline")
    addresses = compiler.load(compiler.compile(text), ["_".join(key) for key in keys])
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int, ctypes.c_bool)
    return dict(zip(keys, map(signature, addresses), strict=True))


def evaluate(form, name, x, y, flush=False):
    count = len(x)
    x, y = (np.resize(a, count + -count % WIDEST) for a in (x, y))
    results = np.empty_like(x, np.longdouble if form == "exact" else None)
    function = compiled(form)[name, x.dtype.name]
    function(x.ctypes.data, y.ctypes.data, results.ctypes.data, len(x), flush)
    return results[:count]


@functools.cache
def nearest_to_right_angles(dtype):
    """In each binade, numbers that come closest to multiples of pi / 2: continued fractions'."""
    bits, found = np.finfo(dtype).nmant + 1, []
    with mp.workdps(80):
        half_pi = Fraction(str(mp.pi / 2))
    for exponent, fewer in itertools.product(range(1, 48), range(4)):
        unit = Fraction(2) ** (exponent - bits)
        ratio = (half_pi / unit).limit_denominator(max(1, 2**exponent * 5 // 8 >> fewer))
        found += [float(ratio.numerator * unit)]
    return found


@np.errstate(all="ignore")
def arguments(name, dtype, count, rng):
    """Random numbers at every scale, and those around the places where a method changes."""
    info = np.finfo(dtype)
    least, most, log_most = float(info.tiny), float(info.max), np.log(float(info.max))

    def spread(low, high):
        return rng.choice([-1, 1], count) * 2 ** rng.uniform(low, high, count)

    edges = [0.25, 0.5, 0.5**0.5, 1, 1.5, 2**0.5, 2**0.5 - 1, 2, 2.5, 3, 20, 40, 1 / info.eps]
    edges += [log_most, log_most + np.log(2), np.log(least), info.maxexp, info.minexp]
    edges += [2**12, 2**17, 2**24, 2**40, 0.5 / info.eps, least, 2 * least, most, 9.19, 26.54]
    edges = np.abs(np.array([*edges, *nearest_to_right_angles(dtype)], dtype))
    edges = (edges.view(f"i{info.bits // 8}")[:, None] + np.arange(-4, 5, dtype="i1")).view(dtype)
    edges = edges[np.isfinite(edges)]
    x = np.concatenate(
        [
            *(rng.uniform(-end, end, count) for end in (1, 2, 10, 28, 1.02 * log_most, 5000)),
            *(spread(info.minexp, info.maxexp), spread(-30, 45), spread(-4, 2)),
            rng.choice([-1, 1], count) + spread(-info.nmant, 0),
            np.round(spread(0, 42)) * np.pi / 2,
            np.round(spread(0, 12)) / 2,
            *(edges, -edges),
        ]
    ).astype(dtype)
    y = rng.permutation(x)
    if (
        name == "pow"
    ):  # Exponents that take the result to anywhere in the range, some of them whole.
        wide = rng.uniform(-1.02, 1.02, len(x)) * log_most / np.log(np.abs(x))
        y = np.choose(rng.integers(3, size=len(x)), [y, wide, np.round(wide)]).astype(dtype)
    if name in ("atan2", "hypot"):
        y = np.where(rng.random(len(x)) < 0.5, y, x * rng.uniform(-4, 4, len(x))).astype(dtype)
    special = np.array([0, least, 0.5, 1, 2, 3, 1 / info.eps + 1, most, np.inf, np.nan], dtype)
    pairs = np.array(list(itertools.product([*special, *-special], repeat=2)))
    x, y = np.append(x, pairs[:, 0]), np.append(y, pairs[:, 1])
    subnormal = ((x != 0) & (np.abs(x) < least)) | ((y != 0) & (np.abs(y) < least))
    return x[~subnormal], y[~subnormal]


@np.errstate(all="ignore")
def ulps(actual, exact):
    """The errors, which are infinite for a wrong special value or sign. Subnormals may flush."""
    info, rounded = np.finfo(actual.dtype), exact.astype(actual.dtype)
    spacing = np.ldexp(np.longdouble(info.eps), np.maximum(np.frexp(exact)[1] - 1, info.minexp))
    beyond = np.longdouble(info.max) * (
        1 + np.longdouble(info.epsneg)
    )  # What an overflow is worth.
    distance = abs(np.clip(actual.astype(np.longdouble), -beyond, beyond) - exact)
    errors = np.where((exact == 0) | np.isinf(exact), np.inf, distance / spacing)
    errors[np.isinf(rounded) & (actual == rounded) | (exact == actual)] = 0
    errors[(abs(exact) < info.tiny) & (actual == 0)] = 0
    errors[np.isnan(errors) | (np.signbit(actual) != np.signbit(exact))] = np.inf
    errors[np.isnan(actual) & np.isnan(exact)] = 0
    return errors


@pytest.fixture(params=["baseline", "avx2", "avx512", "scalar"])
def form(request):
    return request.param


def require_exact_values(dtype):
    if np.finfo(np.longdouble).nmant < np.finfo(dtype).nmant + 10:
        pytest.skip("long double is no wider than double here")


@pytest.mark.parametrize("dtype", TYPES)
def test_errors_and_special_values(form, dtype, rng):
    require_exact_values(dtype)
    failures = []
    for name, bound in ULPS.items():
        x, y = arguments(name, dtype, 1000, rng)
        exact = evaluate("exact", name, x, y)
        for flush in (False, True):
            errors = ulps(evaluate(form, name, x, y, flush), exact)
            if errors[worst := errors.argmax()] > bound:
                failures += [f"{name}({x[worst]!r}, {y[worst]!r}), {flush=}: {errors[worst]} ulp"]
    assert not failures, "\n".join(failures)


IN_KERNELS = [
    n for n, bound in ULPS.items() if bound and n not in ("logistic", "rsqrt", "gaussian")
]
CASES = "".join(f"case {i}: return {n}({ARGUMENTS[n]});" for i, n in enumerate(IN_KERNELS))
# The loop makes it run on vectors.
any_function = elementwise(["x", "y", "which"], f"for (;;) switch (int(which)) {{{CASES}}}")


@pytest.mark.parametrize("instruction_set", ["baseline", "avx2", "avx512"])
def test_the_functions_of_a_users_kernel(instruction_set, wide_dtype, rng):
    require_exact_values(wide_dtype)

    def run(name, x, y):
        with using(instruction_set):
            operands = (np.asarray(a, wide_dtype) for a in (x, y, IN_KERNELS.index(name)))
            return np.asarray(any_function(*operands))

    for name in IN_KERNELS:
        x, y = arguments(name, wide_dtype, 2000, rng)
        x, y = (np.resize(a, 2**15) for a in (x, y))  # One shape, so that XLA compiles once.
        errors = ulps(run(name, x, y), evaluate("exact", name, x, y))
        bound = 0.52 if x.dtype == "float32" and name != "erf" else ULPS[name]
        assert errors[worst := errors.argmax()] < bound, (name, x[worst], y[worst])

    base, power = np.array([(b, p) for b in range(2, 200) for p in range(24) if b**p < 2**24]).T
    np.testing.assert_array_equal(run("pow", base, power), base**power)
    np.testing.assert_array_equal(run("cbrt", base**3, power), base)
    np.testing.assert_array_equal(run("hypot", 3 * base, 4 * base), 5 * base)
    np.testing.assert_array_equal(run("log2", 2**power, power), power)
    np.testing.assert_array_equal(run("log10", 10 ** (power % 11), power), power % 11)


@pytest.mark.parametrize("dtype", TYPES)
def test_no_lane_affects_another(form, dtype, rng):
    for name in ULPS:
        x, y = arguments(name, dtype, 100, rng)
        order = rng.permutation(len(x))
        expected = evaluate(form, name, x, y)[order]
        np.testing.assert_array_equal(evaluate(form, name, x[order], y[order]), expected, name)


@pytest.mark.parametrize("dtype", TYPES)
def test_round_results_are_exact(form, dtype):
    info, zero = np.finfo(dtype), np.zeros(1, dtype)
    k = np.arange(info.minexp, info.maxexp)
    powers, exponents = np.ldexp(np.ones(len(k), dtype), k), k.astype(dtype)
    np.testing.assert_array_equal(evaluate(form, "exp2", exponents, zero), powers)
    np.testing.assert_array_equal(evaluate(form, "pow", np.full_like(powers, 2), exponents), powers)
    for name, expected in {"exp": 1, "cos": 1, "cosh": 1, "erfc": 1, "logistic": 0.5}.items():
        assert evaluate(form, name, zero, zero) == expected, name
    for name in ("tanh", "erf", "logistic"):
        assert evaluate(form, name, zero + 100, zero) == 1, name


@pytest.mark.skipif(
    sys.platform != "linux" and not importlib.util.find_spec("cuda"), reason="NVRTC needs Linux"
)
def test_nvrtc_compiles_every_function():
    names = [name for name in ULPS if name not in CPU_ONLY]
    calls = " + ".join(f"jaxops::math::{name}({ARGUMENTS[name]})" for name in names)
    text = '#define JAXOPS_KERNELS_ONLY\n#include "custom/elementary.h"\n' + "".join(
        f'extern "C" __global__ void all_{t}({t} x, {t} y, {t}* to) {{ *to = {calls}; }}\n'
        for t in TYPES.values()
    )
    cubin = Nvrtc(90).compile(text)
    assert all(f"all_{t}\0".encode() in cubin for t in TYPES.values())
