"""When lanes of 32 bits will do. A formula that needs more is translated again, with 64."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops15._jit.builder import Builder

# A narrow lane holds a uint32 as the int32 of the same bits, and these primitives cannot tell. The
# last five, and whatever takes a jaxpr, look after themselves.
_SIGNLESS = {
    *("add", "sub", "mul", "and", "or", "xor", "not", "shift_left", "shift_right_logical"),
    "population_count",
    *("eq", "ne", "select_n", "broadcast_in_dim", "reshape", "squeeze", "slice", "concatenate"),
    *("transpose", "stack", "unstack", "optimization_barrier", "bitcast_convert_type"),
    *("div", "convert_element_type", "dynamic_slice", "gather", "call_hi_primitive"),
}


class TooNarrow(Exception):
    pass


def require_room(b: Builder, dtype: Any, numbers: np.ndarray) -> None:
    """Under x64, many a constant is wide though all that is computed is not."""
    if b.bits == 64:
        return
    if dtype == np.uint32 and any(b.known.get(i, 0) < 0 for i in numbers.flat):
        raise TooNarrow
    if np.dtype(dtype).itemsize == 8 and (b.wrapped or any(i not in b.known for i in numbers.flat)):
        raise TooNarrow


def may_be_misread(b: Builder, dtype: Any, number: int) -> bool:
    """Whether this is a uint32 that may look negative."""
    return b.bits == 32 and dtype == np.uint32 and b.known.get(number, -1) < 0


def require_readable(b: Builder, equation: Any, operands: Sequence[np.ndarray]) -> None:
    if equation.primitive.name in _SIGNLESS or {"jaxpr", "call_jaxpr"} & equation.params.keys():
        return
    for v, numbers in zip(equation.invars, operands, strict=True):
        if v.aval.dtype == np.uint32 and any(may_be_misread(b, np.uint32, i) for i in numbers.flat):
            raise TooNarrow


def as_index(b: Builder, dtype: Any, number: int) -> int:
    """For a place that is then clamped or dropped."""
    if not may_be_misread(b, dtype, number):
        return number
    is_large = b.step("ilt", number, b.constant("i", 0))
    return b.step("select_i", is_large, b.constant("i", np.iinfo(np.int32).max), number)
