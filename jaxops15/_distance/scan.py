"""Plain JAX over all pairs of rows, a few rows of one side at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# The differences that one step of a scan may hold. More means fewer steps and more memory.
_STEP_ELEMENTS = 1 << 20
# A step can be shared among this many devices, if the rows can. More may make it larger than that.
_DEVICES = 8


def scan(step: Callable[..., Any], x1: Array, x2: Array, *more: Array, add: bool = False) -> Any:
    """Evaluates `step` on a few of x2's rows at a time.

    Every array that `step` sees is laid out as (..., x1's rows, x2's rows, features), as `more`
    already are. Its results are joined along x2's rows, or added up.
    """
    # Without the barrier, XLA could fuse a product into some differences and not into others.
    x1, x2 = jax.lax.optimization_barrier((x1, x2))
    a, scanned = x1[..., :, None, :], (x2[..., None, :, :], *more)
    m = x2.shape[-2]
    pairs = jnp.broadcast_shapes(a.shape[:-1], *(s.shape[:-1] for s in scanned))
    rows = _rows_per_step((*pairs, x1.shape[-1]))
    body = jax.checkpoint(lambda slices: step(a, *slices), prevent_cse=False)
    # A step takes rows that are far apart, so that each device has some if the rows are split.
    steps = [
        jnp.moveaxis(s.reshape(*s.shape[:-2], rows, m // rows, s.shape[-1]), -2, 0) for s in scanned
    ]
    if add:
        # Only its type matters, mesh axes included. There may be no first step to take it from.
        zeros = jnp.zeros_like(step(a, *(s.sum(0) for s in steps)))
        return jax.lax.scan(lambda total, slices: (total + body(slices), None), zeros, steps)[0]

    def join(stacked: Array) -> Array:
        return jnp.moveaxis(stacked, 0, -2).reshape(*stacked.shape[1:-2], m, stacked.shape[-1])

    return jax.tree.map(join, jax.lax.map(body, steps))


def _rows_per_step(shape: tuple[Any, ...]) -> int:
    """A divisor of x2's row count. One of at most half of it keeps XLA from removing the loop."""
    if any(map(jax.export.is_symbolic_dim, shape)) or 0 in shape:
        return 1
    m = shape[-2]
    unit = 1 if m % 2 else math.gcd(m // 2, _DEVICES)
    most = min(m // 2, _STEP_ELEMENTS * m // math.prod(shape)) // unit * unit
    return next((rows for rows in range(most, 0, -unit) if m % rows == 0), unit)
