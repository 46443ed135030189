"""kernel_matmul, with a user's function for the kernel."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._pairs import scaling
from jaxops15._pairs.formulas import kernels
from jaxops15._pairs.formulas.metrics import Traced
from jaxops15._pairs.formulas.reduce import masked


def _distance(metric: str, x: Array, y: Array, w: Any = 1) -> Array:
    if metric == "dot":
        return -(x * y).sum()
    delta = x - y
    if metric == "cityblock":
        return (w * delta * jnp.sign(delta)).sum()
    square = (w * delta * delta).sum()
    if metric == "euclidean":  # As in cdist, a coincident pair has no slope.
        return scaling.sqrt(square)
    return jnp.minimum(square / 2, 2) if metric == "cosine" else square


def _peak(log_weights: Array) -> Array:
    least = jnp.finfo(log_weights.dtype).min
    return jax.lax.stop_gradient(log_weights).max(-1, keepdims=True, initial=least)


def _weights(log_weights: Array, normalize: bool, exclude_self: bool) -> tuple[Array, list[Array]]:
    """One or two columns of weights. With two, also which queries take the second.

    A common factor cancels under `normalize`, so the heaviest point gets a weight of 1, and none
    overflows. The query that leaves that point out needs the next heaviest's factor instead.
    """
    if not normalize:
        return jnp.exp(log_weights)[..., None], []
    first = jnp.exp(log_weights - (peak := _peak(log_weights)))
    if not exclude_self:
        return first[..., None], []
    at_peak = log_weights == peak
    alone = at_peak & (at_peak.sum(-1, keepdims=True) == 1)
    others = jnp.where(alone, -jnp.inf, log_weights)
    return jnp.stack([first, jnp.exp(others - _peak(others))], -1), [alone]


def kernel_product(
    kernel: Traced,
    metric: str,
    normalize: bool,
    exclude_self: bool,
    x: Array,
    y: Array,
    scales: Array,
    log_weights: Array,
    v: Array,
    *w: Array,
) -> Array:
    """Of operands as the built-in kernel sums take them."""
    scales, log_weights = (
        jnp.broadcast_to(a, (*a.shape[:-1], rows.shape[-2]))
        for a, rows in ((scales, x), (log_weights, y))
    )
    rank, present = x.ndim - 2, log_weights != -jnp.inf
    weights, choices = _weights(log_weights, normalize, exclude_self)
    argument = kernel.function.last_argument.dtype

    def values(closure: Sequence[Array], a: Array, scale: Array, *rest: Array) -> list[Array]:
        b, both, row, *w = rest[len(choices) :]
        weight = jnp.where(rest[0], both[1], both[0]) if choices else both[0]
        r = (scale * _distance(metric, a, b, *w)).astype(argument)
        return [kernel.function(closure, r)[0].astype(row.dtype) * weight * row]

    def total(columns: Array) -> Array:
        queries, points = [x, scales, *choices], [y, weights, columns]
        rest = kernel.closure, present, exclude_self, [a[..., 0, :] for a in w]
        formula, arrays = masked(values, kernel.function.origin, rank, queries, points, *rest)
        return kernels.reduce(formula, arrays, "sum")[0]

    if not normalize:
        return total(v)
    # In a call of its own, so that the product stays linear in v as JAX sees it.
    totals = total(jnp.ones((1,) * rank + (y.shape[-2], 1), v.dtype))
    return total(v) * jnp.where(totals == 0, 0, 1 / jnp.where(totals == 0, 1, totals))
