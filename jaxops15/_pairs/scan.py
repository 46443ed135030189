"""Plain JAX over all pairs of rows, a few rows of one side at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core.lowering import in_combiner

# The differences that one step of a scan may hold. More means fewer steps and more memory.
_STEP_ELEMENTS = 1 << 20
# A step can be shared among this many devices, if the rows can. More may make it larger than that.
_DEVICES = 8


def scan(
    step: Callable[..., Any],
    x1: Array,
    x2: Array,
    *more: Array,
    add: bool = False,
    width: Any = None,
) -> Any:
    """Evaluates `step` on a few of x2's rows at a time.

    Every array that `step` sees is laid out as (..., x1's rows, x2's rows, features), as `more`
    already are. Its results are joined along x2's rows, or added up. A pair takes `width`
    values of memory, or else as many as a row has features.
    """
    # Without the barrier, XLA could fuse a product into some differences and not into others.
    x1, x2 = jax.lax.optimization_barrier((x1, x2))
    a, scanned = x1[..., :, None, :], (x2[..., None, :, :], *more)
    if in_combiner.get():
        return step(a, *scanned)
    m = x2.shape[-2]
    pairs = jnp.broadcast_shapes(a.shape[:-1], *(s.shape[:-1] for s in scanned))
    rows = rows_per_step((*pairs, width or x1.shape[-1]))
    body = jax.checkpoint(lambda slices: step(a, *slices), prevent_cse=False)
    # A step takes rows that are far apart, so that each device has some if the rows are split.
    steps = [
        jnp.moveaxis(s.reshape(*s.shape[:-2], rows, m // rows, s.shape[-1]), -2, 0) for s in scanned
    ]
    if add:
        # Only its type matters, mesh axes included. There may be no first step to take it from.
        zeros = jax.tree.map(jnp.zeros_like, step(a, *(s.sum(0) for s in steps)))

        def added(total: Any, slices: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, body(slices)), None

        return jax.lax.scan(added, zeros, steps)[0]

    def join(stacked: Array) -> Array:
        return jnp.moveaxis(stacked, 0, -2).reshape(*stacked.shape[1:-2], m, stacked.shape[-1])

    return jax.tree.map(join, jax.lax.map(body, steps))


def rows_per_step(shape: tuple[Any, ...]) -> int:
    """A divisor of x2's row count. One of at most half of it keeps XLA from removing the loop."""
    if any(map(jax.export.is_symbolic_dim, shape)) or 0 in shape:
        return 1
    m = shape[-2]
    unit = 1 if m % 2 else math.gcd(m // 2, _DEVICES)
    most = min(m // 2, _STEP_ELEMENTS * m // math.prod(shape)) // unit * unit
    return next((rows for rows in range(most, 0, -unit) if m % rows == 0), unit)


def broadcasting(function: Callable[..., Any], arrays: Sequence[Array], rank: int) -> Any:
    """Maps over the first `rank` dimensions, in which those of size one broadcast."""
    if rank == 0:
        return function(*arrays)
    (size,) = jnp.broadcast_shapes(*(a.shape[:1] for a in arrays))
    axes = [None if a.shape[0] == 1 else 0 for a in arrays]
    given = [a if axis == 0 else a[0] for a, axis in zip(arrays, axes, strict=True)]
    inner = functools.partial(broadcasting, function, rank=rank - 1)
    return jax.vmap(inner, [axes], axis_size=size)(given)
