"""The metrics: their names, and their mathematics in plain JAX, after src/ops/metrics.h."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True)
class Metric:
    """Functions of rows `a` and `b`, with features last, and of the order `p`.

    Attributes:
        distance: `distance(a, b, p)`.
        slope: `slope(a, b, distance, p)`, the derivative for `a`; None if that is zero. JAX
            differentiates this for second derivatives, so no branch of it may hold NaN.
    """

    distance: Callable[[Array, Array, float], Array]
    slope: Callable[[Array, Array, Array, float], Array] | None = None


def _difference(a: Array, b: Array) -> Array:
    """a - b, exactly 0 where a == b even if XLA fuses the subtraction with a product before it."""
    return a - b - jax.lax.stop_gradient(jnp.where(a == b, a - b, 0))


def _sizes(a: Array, b: Array) -> Array:
    return jnp.abs(_difference(a, b))


def _largest(sizes: Array) -> Array:
    # XLA's maximum may drop a NaN; its sum does not.
    return jnp.where(jnp.isnan(sizes).any(-1), jnp.nan, sizes.max(-1, initial=0))


def _minkowski(a: Array, b: Array, p: float) -> Array:
    sizes = _sizes(a, b)
    if p < 1:
        return (sizes**p).sum(-1) ** (1 / p)
    scale = _largest(sizes)
    # XLA may divide by way of a reciprocal, and a high power would magnify that last bit.
    ratios = jnp.where(sizes == scale[..., None], 1, sizes / scale[..., None])
    return scale * jnp.where(scale < jnp.inf, (ratios**p).sum(-1) ** (1 / p), 1)


def _direction(a: Array, b: Array, distance: Array) -> Array:
    """(a - b) / distance, in a form whose derivative never squares the distance."""
    usable = jnp.where(distance == 0, 1, jnp.where(distance == jnp.inf, jnp.nan, distance))
    scale = jax.lax.stop_gradient(usable)
    return jnp.where(distance == 0, 0, _difference(a, b) / scale * (usable / scale) ** -1)


def _minkowski_slope(a: Array, b: Array, distance: Array, p: float) -> Array:
    equal = a == b
    if p > 2:
        size = jnp.abs(jnp.where(equal, 1, _direction(a, b, distance))) ** (p - 1)
    else:  # The ratio could underflow where its power does not.
        usable = jnp.where(equal, 1, jnp.where(distance == jnp.inf, jnp.nan, distance))
        size = jnp.where(equal, 1, _sizes(a, b)) ** (p - 1) * usable ** (1 - p)
    return jnp.where(equal & jnp.isfinite(distance), 0, jnp.sign(a - b) * size)


def _chebyshev_slope(a: Array, b: Array, distance: Array, p: float) -> Array:
    slope = jnp.where(_sizes(a, b) < distance, 0, jnp.sign(_difference(a, b)))
    return jnp.where(jnp.isnan(distance), jnp.nan, slope)


def _chebyshev_ties(a: Array, b: Array, p: float) -> Array:
    sizes = _sizes(a, b)
    return jnp.maximum((sizes == _largest(sizes)[..., None]).sum(-1, dtype=a.dtype), 1)


def _mismatches(a: Array, b: Array, p: float) -> Array:
    return jnp.where(a == b, 0, jnp.minimum(jnp.abs(a - b) + 1, 1)).sum(-1)


METRICS = {
    "chebyshev": Metric(lambda a, b, p: _largest(_sizes(a, b)), _chebyshev_slope),
    "chebyshev_ties": Metric(_chebyshev_ties),
    "cityblock": Metric(
        lambda a, b, p: _sizes(a, b).sum(-1), lambda a, b, _, p: jnp.sign(_difference(a, b))
    ),
    "euclidean": Metric(_minkowski, lambda a, b, distance, p: _direction(a, b, distance)),
    "minkowski": Metric(_minkowski, _minkowski_slope),
    "mismatches": Metric(_mismatches),
    "sqeuclidean": Metric(
        lambda a, b, p: (_sizes(a, b) ** 2).sum(-1), lambda a, b, _, p: 2 * _difference(a, b)
    ),
}

_DEFAULT_P = 2.0
# The names that users give, and the order that each implies.
_ORDERS = {
    "chebyshev": math.inf,
    "cityblock": 1.0,
    "euclidean": 2.0,
    "minkowski": None,
    "sqeuclidean": 2.0,
}
_BY_ORDER = {0.0: "mismatches", 1.0: "cityblock", 2.0: "euclidean", math.inf: "chebyshev"}


def resolve(function: str, metric: Any, p: Any) -> tuple[str, float]:
    """The key in METRICS and the order, for a user's `metric` and `p`."""
    if type(p) is not float:
        p = _static_number(function, p)
    if not p >= 0:
        raise ValueError(f"{function}: p must be a number from 0 to infinity, not {p}.")
    metric = "minkowski" if metric is None else metric
    if not isinstance(metric, str) or metric not in _ORDERS:
        raise ValueError(f"{function}: unknown metric {metric!r}. Use one of {', '.join(_ORDERS)}.")
    order = _ORDERS[metric]
    if order is None:
        return _BY_ORDER.get(p, "minkowski"), p
    if p not in (order, _DEFAULT_P):
        raise ValueError(
            f'{function}: p={p} contradicts metric={metric!r}. Leave p out, or use "minkowski".'
        )
    return metric, order


def _static_number(function: str, p: Any) -> float:
    concrete = isinstance(p, np.ndarray | jax.Array) and not isinstance(p, jax.core.Tracer)
    if isinstance(p.item() if concrete and p.ndim == 0 else p, numbers.Real):
        return float(p)
    raise TypeError(
        f"{function}: p must be a real number that is known while tracing, not {p!r}. "
        "Under jit, close over it or list it in static_argnames. A metric's name goes in metric=."
    )
