"""The rules of JAX's primitives that compute: they apply scalar operations to whole arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops15._jit import lanes, rounding
from jaxops15._jit.builder import Builder, Unsupported
from jaxops15._jit.rules import Rule, declined
from jaxops15._jit.scalars import SCALAR, Scalar, combined, converted, kind_of, whole_power, wrapped


def _dtype(equation: Any, operand: int = 0) -> Any:
    return equation.invars[operand].aval.dtype


def _elementwise(scalar: Scalar) -> Callable[..., np.ndarray]:
    def rule(b: Builder, equation: Any, *arrays: np.ndarray, accuracy: Any = None) -> np.ndarray:
        if isinstance(accuracy, jax.lax.Tolerance):  # A mode asks only for the best there is.
            raise declined(equation, "accuracy")
        return b.map(functools.partial(scalar, b, _dtype(equation)), *arrays)

    return rule


def _product(b: Builder, equation: Any, *factors: np.ndarray) -> np.ndarray:
    """In the result's dtype, which may be another than the factors'."""
    dtype = equation.outvars[0].aval.dtype
    both = (_convert(b, equation, a, i) for i, a in enumerate(factors))
    return b.map(functools.partial(SCALAR["mul"], b, dtype), *both)


def _convert(b: Builder, equation: Any, a: np.ndarray, operand: int = 0) -> np.ndarray:
    """To the result's dtype."""
    source, target = _dtype(equation, operand), equation.outvars[0].aval.dtype
    if source == target:
        return a
    a = b.map(functools.partial(converted, b, source, target), a)
    widens = kind_of(source) == "r" and source.itemsize < 4 <= target.itemsize
    if kind_of(target) != "r" or source == np.bool_ or widens:
        return a
    return b.map(functools.partial(rounding.to_dtype, b, target), a)


def _reduce_precision(
    b: Builder, _: Any, a: np.ndarray, *, exponent_bits: int, mantissa_bits: int
) -> np.ndarray:
    return b.map(lambda i: rounding.to_precision(b, i, exponent_bits, mantissa_bits), a)


def _bitcast(b: Builder, equation: Any, a: np.ndarray, *, new_dtype: Any) -> np.ndarray:
    dtypes = _dtype(equation), np.dtype(new_dtype)
    if {*map(kind_of, dtypes)} == {"i"} and dtypes[0].itemsize == dtypes[1].itemsize:
        return _convert(b, equation, a)
    if {*map(kind_of, dtypes)} != {"r", "i"} or {t.itemsize for t in dtypes} not in ({4}, {8}):
        raise Unsupported(f"it reads the bits of {dtypes[0]} as {dtypes[1]}")
    if 8 * dtypes[0].itemsize > b.bits:
        raise lanes.TooNarrow
    if 8 * dtypes[0].itemsize == b.bits:
        return b.each("bits" if kind_of(dtypes[0]) == "r" else "from_bits", a)
    if kind_of(dtypes[0]) == "r":
        return b.map(lambda i: wrapped(b, new_dtype, rounding.float32_bits(b, i)), a)
    return b.map(functools.partial(rounding.from_float32_bits, b), a)


def select(b: Builder, dtype: Any, test: Any, chosen: Any, otherwise: Any) -> np.ndarray:
    return b.each(f"select_{kind_of(dtype)}", test, chosen, otherwise)


def switch(b: Builder, dtype: Any, index: Any, cases: Sequence[Any] | np.ndarray) -> np.ndarray:
    """The case at an integer index, which is clamped."""
    if np.ndim(index) == 0 and int(index) in b.known:
        return np.asarray(cases[min(max(b.known[int(index)], 0), len(cases) - 1)])
    result = np.asarray(cases[0])
    for i in range(1, len(cases)):
        result = select(b, dtype, b.each("ile", b.constant("i", i), index), cases[i], result)
    return result


def _select_n(b: Builder, equation: Any, which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    if _dtype(equation) == np.bool_ and len(cases) == 2:
        return select(b, _dtype(equation, 1), which, cases[1], cases[0])
    return switch(b, _dtype(equation, 1), which, cases)


def _over(axes: Sequence[int], function: Callable[[list[int]], int], a: np.ndarray) -> np.ndarray:
    """Applies a function to the list of the elements along some axes."""
    moved = np.moveaxis(a, axes, range(-len(axes), 0))
    kept = moved.shape[: a.ndim - len(axes)]
    rows = moved.reshape(math.prod(kept), math.prod(moved.shape[len(kept) :]))
    return np.array([function(row) for row in rows.tolist()], np.int64).reshape(kept)


def _reduction(name: str) -> Callable[..., np.ndarray]:
    return lambda b, equation, a, *, axes: _over(
        axes, functools.partial(combined, b, _dtype(equation), name), a
    )


def _extreme_index(beats: str) -> Callable[..., np.ndarray]:
    def rule(b: Builder, equation: Any, a: np.ndarray, *, axes: Sequence[int]) -> np.ndarray:
        dtype = _dtype(equation)

        def find(row: list[int]) -> int:
            best, index = row[0], b.constant("i", 0)
            for i, value in enumerate(row[1:], 1):  # The first NaN wins.
                is_nan, was_number = (
                    SCALAR[k](b, dtype, v, v) for k, v in (("ne", value), ("eq", best))
                )
                wins = b.step(
                    "or", SCALAR[beats](b, dtype, value, best), b.step("and", is_nan, was_number)
                )
                best = b.step(f"select_{kind_of(dtype)}", wins, value, best)
                index = b.step("select_i", wins, b.constant("i", i), index)
            return index

        return _over(axes, find, a)

    return rule


def _cumulative(name: str) -> Callable[..., np.ndarray]:
    def rule(b: Builder, equation: Any, a: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
        result = np.moveaxis(a, axis, 0).copy()
        rows = result[::-1] if reverse else result
        for i in range(1, len(rows)):
            rows[i] = b.map(
                functools.partial(SCALAR[name], b, _dtype(equation)), rows[i - 1], rows[i]
            )
        return np.moveaxis(result, 0, axis)

    return rule


def _dot(
    b: Builder, equation: Any, *sides: np.ndarray, dimension_numbers: Any, precision: Any
) -> np.ndarray:
    # A Precision only allows a product to be less exact. An algorithm says how it must round.
    if not all(isinstance(p, jax.lax.Precision) for p in jax.tree.leaves(precision)):
        raise declined(equation, "precision")
    result, arranged = equation.outvars[0].aval, []
    for i, (a, summed, batch) in enumerate(zip(sides, *dimension_numbers, strict=True)):
        groups = batch, [k for k in range(a.ndim) if k not in (*summed, *batch)], summed
        a = _convert(b, equation, a, i)
        sizes = [math.prod(a.shape[k] for k in group) for group in groups]
        arranged.append(a.transpose([k for group in groups for k in group]).reshape(sizes))
    left, right = arranged
    terms = b.map(
        functools.partial(SCALAR["mul"], b, result.dtype), left[:, :, None], right[:, None]
    )
    return _over([3], functools.partial(combined, b, result.dtype, "add"), terms).reshape(
        result.shape
    )


def _integer_pow(b: Builder, equation: Any, a: np.ndarray, *, y: int) -> np.ndarray:
    return b.map(lambda i: whole_power(b, _dtype(equation), i, y), a)


def _round(b: Builder, _: Any, a: np.ndarray, *, rounding_method: Any) -> np.ndarray:
    to_even = rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    return b.each("round_even" if to_even else "round_away", a)


_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}

# Their results have the lane's precision. That of a half type is then rounded.
INEXACT: dict[str, Rule] = {
    **{name: Rule(_elementwise(scalar)) for name, scalar in SCALAR.items()},
    "mul": Rule(_product, idle="out_dtype"),
    "integer_pow": Rule(_integer_pow),
    "reduce_precision": Rule(_reduce_precision),
    **{f"reduce_{k}": Rule(_reduction(v), idle="out_sharding") for k, v in _REDUCTIONS.items()},
    **{f"cum{k}": Rule(_cumulative(v)) for k, v in _REDUCTIONS.items()},
    "dot_general": Rule(_dot, idle="preferred_element_type out_sharding"),
}

RULES: dict[str, Rule] = {
    **INEXACT,
    "round": Rule(_round),
    "convert_element_type": Rule(_convert, idle="new_dtype weak_type sharding"),
    "bitcast_convert_type": Rule(_bitcast),
    "select_n": Rule(_select_n),
    **{f"reduce_{k}": Rule(_reduction(k), idle="out_sharding") for k in ("and", "or", "xor")},
    "argmax": Rule(_extreme_index("gt"), idle="index_dtype"),
    "argmin": Rule(_extreme_index("lt"), idle="index_dtype"),
}
