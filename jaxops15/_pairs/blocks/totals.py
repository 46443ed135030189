"""The sums over a block that make the gradients of weights, in an order that nothing else decides.

XLA's own would depend on the number of a CPU's threads, or on the timing of a GPU's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import compat
from jaxops15._pairs.blocks.adding import NO_ROW, add
from jaxops15._pairs.reducers.sums import SUM
from jaxops15._pairs.wide import products


def macros(platform: str | None, pairs: int) -> dict[str, Callable[..., list[Array]]]:
    """For a block of so many pairs, by the name of the primitive whose place each takes."""
    found: dict[str, Callable[..., list[Array]]] = {}
    if platform:
        found["scatter-add"] = functools.partial(_scatter_add, platform)
    if platform == "cpu":
        found["dot_general"] = functools.partial(_product, pairs)
    return found


def _product(pairs: int, equation: Any, *sides: Array) -> list[Array]:
    (summed, batch), result = equation.params["dimension_numbers"], equation.outvars[0].aval
    is_plain = (
        not batch[0]
        and {a.dtype for a in sides} == {result.dtype}
        and result.dtype in ("float32", "float64")
    )
    if not is_plain or pairs not in (sides[0].shape[i] for i in summed[0]) or not result.size:
        return [compat.apply(equation, *sides)]

    def as_matrix(a: Array, axes: tuple[int, ...]) -> Array:
        return jnp.moveaxis(a, axes, range(len(axes))).reshape(
            math.prod(a.shape[i] for i in axes), -1
        )

    a, b = map(as_matrix, sides, summed)
    return [products.multiply(a, b, False).reshape(result.shape)]


def _scatter_add(
    platform: str | None, equation: Any, table: Array, indices: Array, updates: Array
) -> list[Array]:
    numbers, options = equation.params["dimension_numbers"], equation.params
    if numbers.operand_batching_dims or options["unique_indices"] or table.dtype.itemsize < 4:
        return [compat.apply(equation, table, indices, updates)]
    window = iter(updates.shape[i] for i in numbers.update_window_dims)
    sizes = [1 if i in numbers.inserted_window_dims else next(window) for i in range(table.ndim)]
    backwards = jax.lax.GatherDimensionNumbers(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
    )
    places = jnp.arange(table.size, dtype=jnp.int32).reshape(table.shape)
    mode = "clip" if options["mode"] == jax.lax.GatherScatterMode.CLIP else "fill"
    rows = jax.lax.gather(places, indices, backwards, sizes, mode=mode, fill_value=NO_ROW)
    total, *_ = add(SUM, SUM.of_total(table.reshape(-1, 1)), updates, rows.ravel(), [], platform)
    return [total.reshape(table.shape)]
