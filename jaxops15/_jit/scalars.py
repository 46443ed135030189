"""JAX's operations on single elements, as steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops15._jit import lanes
from jaxops15._jit.builder import Builder, Unsupported
from jaxops15._jit.steps import OPERATIONS

Scalar = Callable[..., int]  # From a builder, the operands' dtype and steps to a step.


def kind_of(dtype: Any) -> str:
    if jnp.issubdtype(dtype, jnp.floating):
        return "r"
    if dtype == np.uint64 or not (jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_):
        raise Unsupported(f"it has values of type {dtype}")
    return "t" if dtype == np.bool_ else "i"


def wrapped(b: Builder, dtype: Any, number: int) -> int:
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
        return wrapped(b, dtype, number) if kind == "i" and is_integer else number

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
    return b.step("shift_right", wrapped(b, f"uint{jnp.iinfo(dtype).bits}", a), count)


def _count_bits(b: Builder, dtype: Any, a: int) -> int:
    """Neighbouring fields of 1, 2, 4 and more bits are added, until one is left."""
    size = jnp.iinfo(dtype).bits
    for width in (2**k for k in range(size.bit_length() - 1)):
        mask = b.constant("i", (2**size - 1) // (2**width + 1))
        upper = b.step("shift_right", a, b.constant("i", width))
        a = b.step("plus", b.step("iand", a, mask), b.step("iand", upper, mask))
    return a


def whole_power(b: Builder, dtype: Any, a: int, y: int) -> int:
    if y < 0:
        return b.step("div", b.constant("r", 1), whole_power(b, dtype, a, -y))
    if y < 2:
        return a if y else b.constant(kind_of(dtype), 1)
    half = whole_power(b, dtype, a, y // 2)
    square = SCALAR["mul"](b, dtype, half, half)
    return SCALAR["mul"](b, dtype, square, a) if y % 2 else square


def _power(b: Builder, dtype: Any, a: int, y: int) -> int:
    if OPERATIONS[b.steps[y][0]].result == "i":
        y = b.step("to_real", y)
    known = b.known.get(y)
    if known in (-2, -1, 0, 1, 2, 3, 4):
        return whole_power(b, dtype, a, int(known))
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
        return b.step("mul", b.step("sqrt", a), whole_power(b, dtype, a, int(known)))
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
        total = combined(b, dtype, "add", [coefficient, SCALAR["mul"](b, dtype, total, x)])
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
            "shift_sign", wrapped(b, f"int{jnp.iinfo(dtype).bits}", a), n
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
        return a if np.can_cast(source, target) else wrapped(b, target, a)
    a, info = b.step("to_integer", a), jnp.iinfo(target)
    if info.bits >= b.bits:
        return a
    return SCALAR["clamp"](b, np.int64, b.constant("i", info.min), a, b.constant("i", info.max))


def combined(b: Builder, dtype: Any, name: str, terms: Sequence[int]) -> int:
    """By a tree, which keeps chains short."""
    if name == "add" and kind_of(dtype) == "r":
        return b.total(terms)
    if len(terms) > 1:
        halves = terms[: len(terms) // 2], terms[len(terms) // 2 :]
        return SCALAR[name](b, dtype, *(combined(b, dtype, name, half) for half in halves))
    if not terms and name in ("max", "min"):
        raise Unsupported("it takes the extreme of nothing")
    return terms[0] if terms else b.constant(kind_of(dtype), {"mul": 1, "and": -1}.get(name, 0))
