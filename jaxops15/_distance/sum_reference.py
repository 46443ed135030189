"""Kernel sums in plain JAX: for other platforms, for forward mode and for second derivatives.

A query's row ends in its scale, and a point's in its log-weight and its values. These scan over the
queries, so no derivative of them holds an n x m array either.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._distance.metrics import difference
from jaxops15._distance.scan import scan

# A kernel is (1 + linear r + square r^2) exp(-r), where r = stretch * scale * distance.
PROFILES = {"exp": (0, 0), "matern32": (1, 0), "matern52": (1, 1 / 3)}
STRETCHES = {"exp": 1, "matern32": math.sqrt(3), "matern52": math.sqrt(5)}

# Below this r the derivatives of a Matérn kernel cancel, and it is summed from a few powers.
_SMALL, _POWERS = 0.1, 12


def sums(
    queries: Array, points: Array, w: Array | None = None, *, sum_axes: tuple, **options: Any
) -> tuple[Array, Array]:
    result, totals = _sums(*_per_query(queries, points, w), **options)
    return jnp.where(_is_broken(queries, points), jnp.nan, result), totals


def vjp(
    side: int,
    g: Array,
    queries: Array,
    points: Array,
    _: Array,
    __: Array,
    w: Array | None = None,
    *,
    sum_axes: tuple,
    **options: Any,
) -> Array:
    """The gradient for the queries (side 0), the points (1), or each query's copy of w (2).

    The residuals are left unread: at a large scale they fit only the logits that they came from.
    """
    g = jnp.where(_is_broken(queries, points) & (g != 0), jnp.nan, g)
    function, own = _of_one(side, _per_query(queries, points, w, g), options)
    result, pullback = jax.vjp(function, own)
    return pullback(jnp.broadcast_to(g, result.shape))[0].sum(sum_axes, keepdims=True)


def jvp(
    side: int,
    tangent: Array,
    queries: Array,
    points: Array,
    _: Array,
    __: Array,
    w: Array | None = None,
    *,
    sum_axes: tuple,
    **options: Any,
) -> Array:
    function, own = _of_one(side, _per_query(queries, points, w, tangent), options)
    _, pushed = jax.jvp(function, [own], [jnp.broadcast_to(tangent, own.shape)])
    return jnp.where(_is_broken(queries, points), jnp.nan, pushed)


def _is_broken(queries: Array, points: Array) -> Array:
    present = points[..., queries.shape[-1] - 1 : queries.shape[-1]] != -jnp.inf
    return jnp.isnan(queries).any(-1, keepdims=True) & present.any(-2, keepdims=True)


def _per_query(queries: Array, points: Array, w: Array | None, *others: Array) -> list[Array]:
    """Queries without NaN, points, and weights for each query, all with the whole batch shape."""
    w = jnp.ones_like(queries[..., :-1]) if w is None else w * jnp.ones_like(queries[..., :-1])
    arrays = jnp.where(jnp.isnan(queries), 0, queries), points, w
    batch = jnp.broadcast_shapes(*(a.shape[:-2] for a in (*arrays, *others)))
    return [jnp.broadcast_to(a, batch + a.shape[-2:]) for a in arrays]


def _of_one(side: int, arrays: list[Array], options: dict[str, Any]) -> tuple[Any, Array]:
    def function(own: Array) -> Array:
        return _sums(*(own if i == side else a for i, a in enumerate(arrays)), **options)[0]

    return function, arrays[side]


def _sums(queries: Array, points: Array, w: Array, **options: Any) -> tuple[Array, Array]:
    found = scan(functools.partial(_step, **options), points, queries, w[..., None, :, :])
    return jax.tree.map(lambda a: a[..., 0, :, :], found)


def _step(
    points: Array, queries: Array, w: Array, metric: str, p: float, kernel: str, reduction: str
) -> tuple[Array, Array]:
    """Arrays are (..., points, queries, columns)."""
    d = w.shape[-1]
    x, scale = queries[..., :d], queries[..., d:]
    y, log_weights, values = points[..., :d], points[..., d : d + 1], points[..., d + 1 :]

    # A pair without weight is computed from zeros, so that its derivatives are zero and not NaN.
    trial = jax.lax.stop_gradient(log_weights - scale * _distance(x, y, w, metric)[0])
    absent = (log_weights == -jnp.inf) | (trial == -jnp.inf)
    distance, square = _distance(jnp.where(absent, 0, x), jnp.where(absent, 0, y), w, metric)
    exponent, height = _profile(scale * distance, scale * (scale * square), kernel)
    logits = jnp.where(absent, -jnp.inf, jnp.where(absent, 0, log_weights) - exponent)
    # Without the barrier, XLA could round a logit in one way for the shift and in another below.
    logits = jax.lax.optimization_barrier(logits)

    shift = jax.lax.stop_gradient(logits).max(-3, keepdims=True, initial=jnp.finfo(x.dtype).min)
    if reduction == "sum":
        shift = jnp.zeros_like(shift)
    weights = height * jnp.exp(logits - shift)
    total = jnp.ones_like(shift) if reduction == "sum" else weights.sum(-3, keepdims=True)
    divisor = jnp.where(total == 0, 1, total)
    if reduction == "logsumexp":
        result = jnp.where(
            total == 0, -jnp.inf, shift + jnp.where(shift == jnp.inf, 0, jnp.log(divisor))
        )
    else:
        result = (weights / divisor * values).sum(-3, keepdims=True)
    return result, jnp.concatenate([shift, total], -1)


def _distance(x: Array, y: Array, w: Array, metric: str) -> tuple[Array, Array]:
    """The distance, whose derivatives are 0 at a kink, and its square, which may be smoother."""
    delta = difference(x, y)
    square = (w * delta * delta).sum(-1, keepdims=True)
    if metric == "euclidean":
        unit = jax.lax.stop_gradient(jnp.abs(delta).max(-1, keepdims=True, initial=0))
        unit = jnp.where((unit > 0) & (unit < jnp.inf), unit, 1)
        scaled = (w * (delta / unit) ** 2).sum(-1, keepdims=True)
        return jnp.where(scaled == 0, 0, unit * jnp.sqrt(jnp.where(scaled == 0, 1, scaled))), square
    distance = {
        "cityblock": (w * delta * jnp.sign(delta)).sum(-1, keepdims=True),
        "cosine": square / 2,
        "dot": -(x * y).sum(-1, keepdims=True),
        "sqeuclidean": square,
    }[metric]
    return distance, distance * distance


def _profile(r: Array, r_squared: Array, kernel: str) -> tuple[Array, Any]:
    """The kernel as height * exp(-exponent)."""
    if kernel == "exp":
        return r, 1
    linear, square = PROFILES[kernel]
    small = jnp.abs(r) < _SMALL
    near, near_squared = jnp.where(small, r, 0), jnp.where(small, r_squared, 0)
    series = jnp.zeros_like(near)
    for k in range(_POWERS, 0, -2):
        even, odd = (
            (1 - linear * i + square * i * (i - 1)) / math.factorial(i) for i in (k, k + 1)
        )
        series = (series + even - odd * near) * near_squared
    far = jnp.minimum(r, 2**10 / jnp.finfo(r.dtype).eps)
    return jnp.where(small, 0, r), 1 + jnp.where(small, series, far * (linear + square * far))
