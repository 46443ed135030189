"""The pairwise kernels in plain JAX, for other platforms and for second derivatives.

They scan over x2's rows, so neither they nor any derivative of them holds an n x m x d array.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._distance.metrics import METRICS

# The differences that one step of a scan may hold. More means fewer steps and more memory.
_STEP_ELEMENTS = 1 << 20


def distances(x1: Array, x2: Array, *, metric: str, p: float, sum_axes: tuple[int, ...]) -> Array:
    def step(a: Array, b: Array) -> Array:
        return METRICS[metric].distance(a, b, p)[..., None]

    return _scan(step, x1, x2)[..., 0]


def vjp(
    side: int, g: Array, x1: Array, x2: Array, distance: Array, *, sum_axes: tuple, **metric: Any
) -> Array:
    """The gradient for x1 (side 0) or x2 (side 1)."""
    other = -2 - side

    def step(a: Array, b: Array, g: Array, distance: Array) -> Array:
        return _terms(side, g, a, b, distance, **metric).sum((*sum_axes, other), keepdims=True)

    return _scan(step, x1, x2, g[..., None], distance[..., None], add=side == 0).squeeze(other)


def jvp(
    side: int,
    tangent: Array,
    x1: Array,
    x2: Array,
    distance: Array,
    *,
    sum_axes: tuple,
    **metric: Any,
) -> Array:
    """The distances' tangent, for a tangent of x1 (side 0) or x2 (side 1)."""

    def step(a: Array, b: Array, distance: Array, *of_b: Array) -> Array:
        t = of_b[0] if side else tangent[..., :, None, :]
        # Whether a pair that is not finite is masked shows only later, in a cotangent of zero. So
        # its value stands, but nothing is differentiated through it.
        finite = jnp.isfinite(distance)
        raw = jax.lax.stop_gradient(_terms(side, t, a, b, distance, **metric))
        safe = _terms(side, jnp.where(finite, t, 0), a, b, distance, **metric)
        return jnp.where(finite, safe, raw).sum(-1, keepdims=True)

    return _scan(step, x1, x2, distance[..., None], *[tangent[..., None, :, :]] * side)[..., 0]


def _terms(
    side: int, seed: Array, a: Array, b: Array, distance: Array, metric: str, p: float
) -> Array:
    """seed * slope, where a zero in either silences NaN and infinity in the other.

    The factor that is not finite is zeroed, never the product: the product's derivative for a seed
    of zero is the slope, which second derivatives need.
    """
    slope = METRICS[metric].slope
    assert slope is not None
    silent = (seed == 0) & ~jnp.isfinite(distance)
    a, b, distance = (jnp.where(silent, 0, v) for v in (a, b, distance))
    slopes = slope(b, a, distance, p) if side else slope(a, b, distance, p)
    return jnp.where((distance == 0) & (slopes == 0) & ~jnp.isfinite(seed), 0, seed) * slopes


def _scan(
    step: Callable[..., Array], x1: Array, x2: Array, *more: Array, add: bool = False
) -> Array:
    """Evaluates `step` on a few of x2's rows at a time.

    Every array that `step` sees is laid out as (..., x1's rows, x2's rows, features), as `more`
    already are. Its results are joined along x2's rows, or added up.
    """
    # Without the barrier, XLA could fuse a product into some differences and not into others.
    x1, x2 = jax.lax.optimization_barrier((x1, x2))
    a, scanned = x1[..., :, None, :], (x2[..., None, :, :], *more)
    m = x2.shape[-2]
    rows = _rows_per_step(jnp.broadcast_shapes(a.shape, *(s.shape for s in scanned)))
    body = jax.checkpoint(lambda slices: step(a, *slices), prevent_cse=False)
    steps = [
        jnp.moveaxis(s.reshape(*s.shape[:-2], m // rows, rows, s.shape[-1]), -3, 0) for s in scanned
    ]
    if add:
        # Only its type matters, mesh axes included. There may be no first step to take it from.
        zeros = jnp.zeros_like(step(a, *(s.sum(0) for s in steps)))
        return jax.lax.scan(lambda total, slices: (total + body(slices), None), zeros, steps)[0]
    joined = jnp.moveaxis(jax.lax.map(body, steps), 0, -3)
    return joined.reshape(*joined.shape[:-3], m, joined.shape[-1])


def _rows_per_step(shape: tuple[Any, ...]) -> int:
    """A divisor of x2's row count. One of at most half of it keeps XLA from removing the loop."""
    if any(map(jax.export.is_symbolic_dim, shape)) or 0 in shape:
        return 1
    m = shape[-2]
    most = min(m // 2, _STEP_ELEMENTS * m // math.prod(shape))
    return next((rows for rows in range(most, 0, -1) if m % rows == 0), 1)
