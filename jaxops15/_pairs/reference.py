"""The pairwise kernels in plain JAX, for other platforms and for second derivatives.

They scan over one side's rows, so neither they nor any derivative of them holds an n x m x d array.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._pairs.metrics import METRICS
from jaxops15._pairs.ordering import first_k
from jaxops15._pairs.scan import scan


def distances(
    x1: Array, x2: Array, w: Array | None = None, *, sum_axes: tuple, **metric: Any
) -> Array:
    return scan(lambda a, b: _distance(a, b, w, **metric)[..., None], x1, x2)[..., 0]


def paired(
    x1: Array, x2: Array, w: Array | None = None, *, sum_axes: tuple, **metric: Any
) -> Array:
    x1, x2 = jax.lax.optimization_barrier((x1, x2))
    return _distance(x1[..., None, :], x2[..., None, :], w, **metric)


def neighbours(
    x1: Array,
    x2: Array,
    mask: Array,
    excluded: Array,
    w: Array | None = None,
    *,
    k: int,
    spans: bool = False,
    sum_axes: tuple,
    **metric: Any,
) -> tuple[Array, Array]:
    m = x2.shape[-2]

    def step(points: Array, queries: Array, excluded: Array) -> list[Array]:
        index = jnp.arange(m)[:, None]
        missing = ~mask[..., None] | ~admits(excluded, index, spans)
        return first_k(
            k, -2, jnp.asarray(m), missing, _distance(points, queries, w, **metric), index
        )

    excluded = jnp.broadcast_to(excluded, (*excluded.shape[:-2], x1.shape[-2], excluded.shape[-1]))
    found = scan(step, x2, x1, excluded[..., None, :, :])
    return jax.tree.map(lambda a: a[..., 0, :, :], found)


def admits(operand: Array, indices: Array, has_spans: bool) -> Array:
    """Whether queries meet points (...), by their rows (..., columns) of `segments.as_operand`."""
    left_out = operand[..., :-2] if has_spans else operand
    admitted = (left_out != indices[..., None]).all(-1)
    if has_spans:
        admitted &= (indices >= operand[..., -2]) & (indices < operand[..., -1])
    return admitted


def _distance(a: Array, b: Array, w: Array | None, metric: str, p: float, **_: Any) -> Array:
    return METRICS[metric].distance(a, b, 1 if w is None else w[..., None, :], p)


def vjp(
    side: int, g: Array, x1: Array, x2: Array, distance: Array, *, sum_axes: tuple, **metric: Any
) -> Array:
    """The gradient for x1 (side 0) or x2 (side 1)."""
    other = -2 - side

    def step(a: Array, b: Array, g: Array, distance: Array) -> Array:
        return _terms(side, g, a, b, distance, **metric).sum((*sum_axes, other), keepdims=True)

    return scan(step, x1, x2, g[..., None], distance[..., None], add=side == 0).squeeze(other)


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

    return scan(step, x1, x2, distance[..., None], *[tangent[..., None, :, :]] * side)[..., 0]


def _terms(
    side: int, seed: Array, a: Array, b: Array, distance: Array, metric: str, p: float, **_: Any
) -> Array:
    """seed * slope, where a zero in either silences NaN and infinity in the other.

    The factor that is not finite is zeroed, never the product: the product's derivative for a seed
    of zero is the slope, which second derivatives need.
    """
    name = metric.removesuffix("_weights")
    slope = METRICS[name].slope if name == metric else METRICS[name].weight_slope
    assert slope is not None
    silent = (seed == 0) & ~jnp.isfinite(distance)
    a, b, distance = (jnp.where(silent, 0, v) for v in (a, b, distance))
    slopes = slope(b, a, distance, p) if side else slope(a, b, distance, p)
    return jnp.where((distance == 0) & (slopes == 0) & ~jnp.isfinite(seed), 0, seed) * slopes
