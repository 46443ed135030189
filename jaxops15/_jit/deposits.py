"""A table's gradient: for one pair, a large array that is zero but for a few terms.

Only those terms are computed, and the loop adds each to its place.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxops15._jit import indexing, steps, tables
from jaxops15._jit.builder import Builder, TooLarge


@dataclasses.dataclass(frozen=True)
class Deposits:
    """Each term is a step for its flat place, and one for its value. Terms at one place add up."""

    shape: tuple[int, ...]
    terms: tuple[tuple[int, int], ...] = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def elements(self, b: Builder) -> np.ndarray:
        if (size := math.prod(self.shape)) > steps.MOST_STEPS:
            raise TooLarge(f"it computes with a whole array of shape {self.shape}")
        flat = np.full(size, zero := b.constant("r", 0))
        for place, value in self.terms:
            for i in [b.known[place]] if place in b.known else range(size):
                here = b.step("ieq", place, b.constant("i", i))
                flat[i] = b.step("add", int(flat[i]), b.step("select_r", here, value, zero))
        return flat.reshape(self.shape)

    def only_if(self, b: Builder, holds: int) -> "Deposits":
        zero = b.constant("r", 0)
        terms = ((place, b.step("select_r", holds, value, zero)) for place, value in self.terms)
        return Deposits(self.shape, (*terms,))

    def plus(self, other: "Deposits") -> "Deposits":
        return Deposits(self.shape, self.terms + other.terms)


def of_primitive(
    b: Builder, equation: Any, operands: Sequence[Any], dense: Callable[[Any], np.ndarray]
) -> Deposits | None:
    """Its result, if that is such an array. `dense` gives any operand's steps."""
    result, name, first = equation.outvars[0].aval, equation.primitive.name, operands[0]
    if result.dtype not in (np.float32, np.float64) or result.size < tables.LEAST_SIZE:
        return None

    def is_zero(a: Any) -> bool:
        if isinstance(a, Deposits):
            return not a.terms
        return isinstance(a, np.ndarray) and a.size == 1 and b.known.get(a.item()) == 0

    def placed(starts: Sequence[int], update: Any, drops: bool = False) -> Deposits:
        return _placed(b, result.shape, starts, update, drops, dense)

    if name == "broadcast_in_dim" and is_zero(first):
        return Deposits(result.shape)
    if name == "pad" and is_zero(operands[1]) and 2 * math.prod(first.shape) < result.size:
        config = equation.params["padding_config"]
        if all(low >= 0 and high >= 0 and not interior for low, high, interior in config):
            return placed([b.constant("i", low) for low, _, _ in config], first)
    if not isinstance(first, Deposits):
        return None
    keeps_order = name in ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type")
    if keeps_order and not equation.params.get("dimensions" if name == "reshape" else ""):
        same = equation.invars[0].aval
        is_same = (same.size, same.dtype) == (result.size, result.dtype)
        return Deposits(result.shape, first.terms) if is_same else None
    if name in ("add", "add_any") and isinstance(operands[1], Deposits):
        return first.plus(operands[1]) if first.shape == operands[1].shape else None
    if name == "dynamic_update_slice" and is_zero(first):
        return placed([int(dense(start)) for start in operands[2:]], operands[1])
    if name == "scatter-add":
        numbers, (_, indices, updates) = equation.params["dimension_numbers"], operands
        drops = indexing.drops(equation, equation.params["mode"])
        if isinstance(updates, Deposits) and math.prod(indices.shape[:-1]) == 1:
            like = np.broadcast_to(0, updates.shape)
            ((starts, window),) = indexing.windows(b, result.ndim, dense(indices), like, numbers)
            return first.plus(placed(starts, Deposits(window.shape, updates.terms), drops))
        windows = indexing.windows(b, result.ndim, dense(indices), dense(updates), numbers)
        return functools.reduce(Deposits.plus, (placed(*both, drops) for both in windows), first)
    return None


def _placed(
    b: Builder,
    shape: Sequence[int],
    starts: Sequence[int],
    update: Any,
    drops: bool,
    dense: Callable[[Any], np.ndarray],
) -> Deposits:
    """Zeros with a window. One that overhangs is dropped, or else moved in."""
    strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    corner, inside = b.constant("i", 0), b.constant("t", True)
    for start, stride, extent, size in zip(starts, strides, shape, update.shape, strict=True):
        moved = tables.clamped(b, int(start), extent - size)
        corner = b.step("plus", corner, b.step("times", moved, b.constant("i", stride)))
        inside = b.step("and", inside, b.step("ieq", moved, int(start))) if drops else inside

    last = sum((size - 1) * stride for size, stride in zip(update.shape, strides, strict=True))
    if isinstance(update, Deposits) and last + 1 == math.prod(update.shape):  # It is contiguous.
        terms: Any = update.terms
    else:
        places = np.tensordot(strides, np.indices(update.shape), 1)
        terms = zip(
            b.map(functools.partial(b.constant, "i"), places).flat, dense(update).flat, strict=True
        )
    moved_terms = ((b.step("plus", corner, int(place)), int(value)) for place, value in terms)
    return Deposits((*shape,), (*moved_terms,)).only_if(b, inside)
