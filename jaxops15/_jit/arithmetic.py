"""JAX's primitives that compute, as steps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops15._jit import lanes, rounding
from jaxops15._jit.builder import Builder, Unsupported
from jaxops15._jit.rules import Rule, declined
from jaxops15._jit.steps import OPERATIONS

Scalar = Callable[..., int]  # From a builder, the operands' dtype and steps to a step.


def kind_of(dtype: Any) -> str:
    if jnp.issubdtype(dtype, jnp.floating):
        return "r"
    if dtype == np.uint64 or not (jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_):
        raise Unsupported(f"it has values of type {dtype}")
    return "t" if dtype == np.bool_ else "i"


def _wrapped(b: Builder, dtype: Any, number: int) -> int:
    """An integer that is narrower than a lane wraps around where its own type would."""
    info = jnp.iinfo(dtype)
    if number in b.known:
        return b.constant("i", (b.known[number] - info.min) % (1 << info.bits) + info.min)
    if info.bits >= b.bits:
        return number
    spare = b.constant("i", b.bits - info.bits)
    return b.step(
        "shift_sign" if info.min else "shift_right", b.step("shift_left", number, spare), spare
    )


def _by_kind(**names: str | Scalar) -> Scalar:
    def apply(b: Builder, dtype: Any, *operands: int) -> int:
        if (rule := names.get(kind := kind_of(dtype))) is None:
            raise Unsupported(f"it applies an operation to {dtype} that only other types have here")
        number = b.step(rule, *operands) if isinstance(rule, str) else rule(b, dtype, *operands)
        is_integer = OPERATIONS[b.steps[number][0]].result == "i"
        return _wrapped(b, dtype, number) if kind == "i" and is_integer else number

    return apply


def _negated(b: Builder, _: Any, a: int) -> int:
    return b.step("minus", b.constant("i", 0), a)


def _choose(test: Callable[[int, int], tuple[int, int]]) -> Scalar:
    return lambda b, _, x, y: b.step("select_i", b.step("ilt", *test(x, y)), x, y)


def _sign(b: Builder, dtype: Any, a: int) -> int:
    return SCALAR["max"](
        b, dtype, SCALAR["min"](b, dtype, a, b.constant("i", 1)), b.constant("i", -1)
    )


def _shift_logically(b: Builder, dtype: Any, a: int, count: int) -> int:
    return b.step("shift_right", _wrapped(b, f"uint{jnp.iinfo(dtype).bits}", a), count)


def _count_bits(b: Builder, dtype: Any, a: int) -> int:
    """Neighbouring fields of 1, 2, 4 and more bits are added, until one is left."""
    size = jnp.iinfo(dtype).bits
    for width in (2**k for k in range(size.bit_length() - 1)):
        mask = b.constant("i", (2**size - 1) // (2**width + 1))
        upper = b.step("shift_right", a, b.constant("i", width))
        a = b.step("plus", b.step("iand", a, mask), b.step("iand", upper, mask))
    return a


def _whole_power(b: Builder, dtype: Any, a: int, y: int) -> int:
    if y < 0:
        return b.step("div", b.constant("r", 1), _whole_power(b, dtype, a, -y))
    if y < 2:
        return a if y else b.constant(kind_of(dtype), 1)
    half = _whole_power(b, dtype, a, y // 2)
    square = SCALAR["mul"](b, dtype, half, half)
    return SCALAR["mul"](b, dtype, square, a) if y % 2 else square


def _power(b: Builder, dtype: Any, a: int, y: int) -> int:
    if OPERATIONS[b.steps[y][0]].result == "i":
        y = b.step("to_real", y)
    known = b.known.get(y)
    if known in (-2, -1, 0, 1, 2, 3, 4):
        return _whole_power(b, dtype, a, int(known))
    if known not in (0.5, 1.5, -0.5, -1.5):
        return b.step("pow", a, y)
    if not b.is_never_negative(a):  # Unlike a root, a power takes -inf and -0 for their sizes.
        is_negative = b.step(
            "and",
            b.step("lt", a, b.constant("r", 0)),
            b.step("ne", a, b.constant("r", -math.inf)),
        )
        a = b.step("select_r", is_negative, a, b.step("abs", a))
    if known > 0:
        return b.step("mul", b.step("sqrt", a), _whole_power(b, dtype, a, int(known)))
    root = b.step("rsqrt", a)
    return root if known == -0.5 else b.step("div", root, a)


def _quotient(b: Builder, dtype: Any, a: int, divisor: int) -> int:
    if (known := b.known.get(divisor, 0)) > 0 and known.bit_count() == 1 and dtype == np.uint32:
        if a not in b.known:
            return b.step("shift_right", a, b.constant("i", known.bit_length() - 1))
    elif lanes.may_be_misread(b, dtype, a) or lanes.may_be_misread(b, dtype, divisor):
        raise lanes.TooNarrow
    return b.step("quotient", a, divisor)


def _in_total_order(name: str) -> Scalar:
    """Reals are compared by their bits, so that -NaN < -inf < -0 < 0 < inf < NaN."""

    def key(b: Builder, a: int) -> int:
        bits = b.step("bits", a)
        signs = b.step("shift_sign", bits, b.constant("i", b.bits - 1))
        return b.step("ixor", bits, b.step("shift_right", signs, b.constant("i", 1)))

    def compare(b: Builder, dtype: Any, x: int, y: int) -> int:
        if kind_of(dtype) != "r":
            return SCALAR[name](b, dtype, x, y)
        return b.step(f"i{name}", key(b, x), key(b, y))

    return compare


def _horner(b: Builder, dtype: Any, x: int, *coefficients: int) -> int:
    """The constant term comes first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = _combined(b, dtype, "add", [coefficient, SCALAR["mul"](b, dtype, total, x)])
    return total


def _in_bits(logarithm: str) -> Scalar:
    return lambda b, _, a: b.step("div", b.step(logarithm, a), b.constant("r", math.log(2)))


def _truths_as_integers(name: str) -> Scalar:
    return lambda b, _, *truths: b.step(name, *(converted(b, bool, np.int32, t) for t in truths))


def _swapped(name: str) -> Scalar:
    return lambda b, dtype, x, y: SCALAR[name](b, dtype, y, x)


SCALAR: dict[str, Scalar] = {
    **{k: _by_kind(r=k) for k, op in OPERATIONS.items() if op.text.startswith("math::")},
    **{
        k: _by_kind(r=k, i=f"i{k}", t=_truths_as_integers(f"i{k}"))
        for k in ("lt", "le", "eq", "ne")
    },
    **{k: _by_kind(t=k, i=f"i{k}") for k in ("and", "or", "xor")},
    **{f"{k}_to": _in_total_order(k) for k in ("lt", "le", "eq")},
    "gt": _swapped("lt"),
    "ge": _swapped("le"),
    "not": _by_kind(t="not", i=lambda b, _, a: b.step("ixor", a, b.constant("i", -1))),
    "add": _by_kind(r="add", i="plus", t="or"),
    "add_any": _by_kind(r="add", i="plus"),
    "sub": _by_kind(r="sub", i="minus"),
    "mul": _by_kind(r="mul", i="times", t="and"),
    "div": _by_kind(r="div", i=_quotient),
    "rem": _by_kind(
        r="fmod",
        i=lambda b, _, x, y: b.step("minus", x, b.step("times", b.step("quotient", x, y), y)),
    ),
    "neg": _by_kind(r="neg", i=_negated),
    "abs": _by_kind(
        r="abs", i=lambda b, dtype, a: SCALAR["max"](b, dtype, a, _negated(b, dtype, a))
    ),
    "sign": _by_kind(r="sign", i=_sign),
    "max": _by_kind(r="max", i=_choose(lambda x, y: (y, x)), t="or"),
    "min": _by_kind(r="min", i=_choose(lambda x, y: (x, y)), t="and"),
    "clamp": lambda b, dtype, low, a, high: SCALAR["min"](
        b, dtype, SCALAR["max"](b, dtype, low, a), high
    ),
    "sqrt": _by_kind(r="sqrt"),
    "square": lambda b, dtype, a: SCALAR["mul"](b, dtype, a, a),
    "one_minus_square": lambda b, _, a: b.step(
        "mul", *(b.step(k, b.constant("r", 1), a) for k in ("sub", "add"))
    ),
    "pow": _by_kind(r=_power),
    "polynomial": _horner,
    **dict.fromkeys(["fma", "fmuladd"], _by_kind(r="fma")),
    "log2": _by_kind(r=_in_bits("log")),
    "log2p1": _by_kind(r=_in_bits("log1p")),
    "is_finite": lambda b, _, a: b.step("lt", b.step("abs", a), b.constant("r", math.inf)),
    "population_count": _by_kind(i=_count_bits),
    "shift_left": _by_kind(i="shift_left"),
    "shift_right_arithmetic": _by_kind(
        i=lambda b, dtype, a, n: b.step(
            "shift_sign", _wrapped(b, f"int{jnp.iinfo(dtype).bits}", a), n
        )
    ),
    "shift_right_logical": _by_kind(i=_shift_logically),
}


def converted(b: Builder, source: Any, target: Any, a: int) -> int:
    """A real comes out with the lane's precision, whatever the target."""
    had, wanted = kind_of(np.dtype(source)), kind_of(np.dtype(target))
    if had == wanted != "i":
        return a
    if wanted == "r" and lanes.may_be_misread(b, source, a):
        raise lanes.TooNarrow
    if had == "r" and b.bits == 32 and target == np.uint32:
        raise lanes.TooNarrow
    if a in b.known and (had != "r" or wanted == "t"):
        a, had = b.constant(wanted, b.known[a]), wanted
    if had != wanted == "t":
        return b.step("ne" if had == "r" else "ine", a, b.constant(had, 0))
    if wanted != had == "t":
        return b.step(f"select_{wanted}", a, b.constant(wanted, 1), b.constant(wanted, 0))
    if wanted != "i":
        return b.step("to_real", a) if had == "i" else a
    if had == "i":
        return a if np.can_cast(source, target) else _wrapped(b, target, a)
    a, info = b.step("to_integer", a), jnp.iinfo(target)
    if info.bits >= b.bits:
        return a
    return SCALAR["clamp"](b, np.int64, b.constant("i", info.min), a, b.constant("i", info.max))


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
        return b.map(lambda i: _wrapped(b, new_dtype, rounding.float32_bits(b, i)), a)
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


def _combined(b: Builder, dtype: Any, name: str, terms: Sequence[int]) -> int:
    """By a tree, which keeps chains short."""
    if name == "add" and kind_of(dtype) == "r":
        return b.total(terms)
    if len(terms) > 1:
        halves = terms[: len(terms) // 2], terms[len(terms) // 2 :]
        return SCALAR[name](b, dtype, *(_combined(b, dtype, name, half) for half in halves))
    if not terms and name in ("max", "min"):
        raise Unsupported("it takes the extreme of nothing")
    return terms[0] if terms else b.constant(kind_of(dtype), {"mul": 1, "and": -1}.get(name, 0))


def _reduction(name: str) -> Callable[..., np.ndarray]:
    return lambda b, equation, a, *, axes: _over(
        axes, functools.partial(_combined, b, _dtype(equation), name), a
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
    return _over([3], functools.partial(_combined, b, result.dtype, "add"), terms).reshape(
        result.shape
    )


def _integer_pow(b: Builder, equation: Any, a: np.ndarray, *, y: int) -> np.ndarray:
    return b.map(lambda i: _whole_power(b, _dtype(equation), i, y), a)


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
