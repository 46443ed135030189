"""Rounds a real to a narrower format. The result stays in its lane."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops15._jit.builder import Builder, Unsupported

# What a number that is too large becomes. The other formats also differ in their zeros or signs.
_OVERFLOW = {
    **dict.fromkeys(["float32", "float16", "bfloat16", "float8_e5m2"], math.inf),
    "float8_e4m3fn": math.nan,
}
# How float64 differs from float32.
_REBIAS, _EXTRA_DIGITS = 2.0 ** (1023 - 127), 52 - 23


def to_dtype(b: Builder, dtype: Any, a: int) -> int:
    info, name = jnp.finfo(dtype), np.dtype(dtype).name
    if info.bits >= b.bits:
        return a
    if name not in _OVERFLOW:
        raise Unsupported(f"it rounds to {name}")
    if a in b.known:
        with np.errstate(over="ignore"):
            return b.constant("r", float(np.array(b.known[a]).astype(dtype)))
    size, tiny = b.step("abs", a), float(info.tiny)
    rounded = _to_digits(b, size, info.nmant)
    if tiny > b.real.tiny:  # Subnormals are spaced as the lane's numbers next to this one are.
        far = b.constant("r", tiny * 2.0 ** (b.real.nmant - info.nmant))
        subnormal = b.step("sub", b.step("add", size, far), far)
        rounded = b.step("select_r", b.step("lt", size, b.constant("r", tiny)), subnormal, rounded)
    return _finished(b, a, rounded, float(info.max), _OVERFLOW[name])


def to_precision(b: Builder, a: int, exponent_bits: int, mantissa_bits: int) -> int:
    """As `lax.reduce_precision`, which has no subnormals."""
    if exponent_bits >= b.real.nexp and mantissa_bits >= b.real.nmant:
        return a
    rounded, largest = _to_digits(b, b.step("abs", a), mantissa_bits), math.inf
    if exponent_bits < b.real.nexp:
        bias = 2 ** (exponent_bits - 1) - 1
        vanishes = b.step("lt", rounded, b.constant("r", 2.0 ** (1 - bias)))
        rounded = b.step("select_r", vanishes, b.constant("r", 0), rounded)
        largest = (2 - 2.0 ** -min(mantissa_bits, b.real.nmant)) * 2.0**bias
    return _finished(b, a, rounded, largest, math.inf)


def float32_bits(b: Builder, a: int) -> int:
    """In a lane of 64 bits. Scaling moves the exponent to where a float32 has its own."""
    bits = b.step("bits", b.step("mul", to_dtype(b, np.float32, a), b.constant("r", 1 / _REBIAS)))
    size = b.step("shift_right", bits, b.constant("i", _EXTRA_DIGITS))
    sign = b.step(
        "shift_left", b.step("shift_right", bits, b.constant("i", 63)), b.constant("i", 31)
    )
    return b.step("ior", b.step("iand", size, b.constant("i", 2**31 - 1)), sign)


def from_float32_bits(b: Builder, bits: int) -> int:
    """The inverse."""
    size = b.step("iand", bits, b.constant("i", 2**31 - 1))
    is_finite = b.step("ilt", size, b.constant("i", 0xFF << 23))
    exponent = b.step("select_i", is_finite, b.constant("i", 0), b.constant("i", 0x7FF << 52))
    sign = b.step(
        "shift_left", b.step("shift_right", bits, b.constant("i", 31)), b.constant("i", 63)
    )
    size = b.step("ior", b.step("shift_left", size, b.constant("i", _EXTRA_DIGITS)), exponent)
    return b.step("mul", b.step("from_bits", b.step("ior", size, sign)), b.constant("r", _REBIAS))


def _to_digits(b: Builder, size: int, digits: int) -> int:
    """To the nearest number with so many binary digits after the first. A tie goes to the even."""
    if (spare := b.real.nmant - digits) <= 0:
        return size
    bits = b.step("bits", size)
    odd = b.step("iand", b.step("shift_right", bits, b.constant("i", spare)), b.constant("i", 1))
    raised = b.step("plus", b.step("plus", bits, b.constant("i", (1 << spare - 1) - 1)), odd)
    return b.step("from_bits", b.step("iand", raised, b.constant("i", -1 << spare)))


def _finished(b: Builder, a: int, size: int, largest: float, overflow: float) -> int:
    """The rounded size of `a`, with its sign. NaN stays NaN."""
    too_large = b.step("lt", b.constant("r", largest), size)
    size = b.step("select_r", too_large, b.constant("r", overflow), size)
    sign = b.step("iand", b.step("bits", a), b.constant("i", -1 << b.bits - 1))
    signed = b.step("from_bits", b.step("ior", b.step("bits", size), sign))
    return b.step("select_r", b.step("eq", a, a), signed, a)
