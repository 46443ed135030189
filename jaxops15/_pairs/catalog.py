"""The metrics that users name, each as a kernel's metric on transformed rows."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core import mesh_axes
from jaxops15._elementwise import reciprocal
from jaxops15._pairs import rows, scaling, whitening
from jaxops15._pairs.metrics import BOOLEAN, METRICS


@dataclasses.dataclass(frozen=True)
class Pairs:
    """What is to be measured. All arrays have one rank.

    Attributes:
        function: The public one, for errors.
        compute: The compute dtype. The rows may still have any other.
        x2: May be the very object `x1`.
        parameter: `w` or `V` as (..., 1, d), or `VI`.
        mask: Which rows of `x2` count, as (..., m), if not all do.
    """

    function: str
    metric: str
    compute: np.dtype
    x1: Array
    x2: Array
    parameter: Array | None
    mask: Array | None

    @property
    def word(self) -> np.dtype:
        return np.dtype(f"uint{8 * self.compute.itemsize}")

    def observations(self) -> list[Array]:
        return [
            x.astype(self.compute)
            for x in ([self.x1] if self.x2 is self.x1 else [self.x1, self.x2])
        ]

    def with_relative_weights(self) -> "Pairs":
        """For a metric that a common factor of the weights does not change."""
        w = None if self.parameter is None else scaling.relative(self.parameter)
        return dataclasses.replace(self, parameter=w)

    def with_unit_columns(self) -> "Pairs":
        """For a metric that estimates its parameter, and so ignores each feature's scale."""
        peaks = mesh_axes.per_batch(whitening.peaks, "nd,md->d", *self.observations())
        factors = scaling.unit_factor(peaks)[..., None, :]
        return self.rewritten(self.metric, lambda x: x * factors, None)

    def rewritten(
        self, metric: str, transform: Callable[[Array], Array], w: Array | None, cast: bool = True
    ) -> "Pairs":
        def apply(x: Array) -> Array:
            return transform(mesh_axes.gathered(x.astype(self.compute) if cast else x))

        x1 = apply(self.x1)
        x2 = x1 if self.x2 is self.x1 else apply(self.x2)
        return dataclasses.replace(self, metric=metric, x1=x1, x2=x2, parameter=w)


class Entry(NamedTuple):
    """A metric's one parameter, if it has any; its rewriting; and the order that it implies."""

    parameter: str | None
    rewrite: Callable[[Pairs], Pairs] = lambda pairs: pairs
    order: float = 2.0


def _chebyshev(pairs: Pairs) -> Pairs:
    if pairs.parameter is None:
        return pairs
    w = jax.lax.stop_gradient(pairs.parameter)
    return pairs.rewritten("chebyshev", lambda x: jnp.where(w > 0, x, w), None)


def _cosine(transform: Callable[[Array, Array | None], Array]) -> Entry:
    def rewrite(pairs: Pairs) -> Pairs:
        w = pairs.with_relative_weights().parameter
        return pairs.rewritten("cosine", lambda x: transform(x, w), w)

    return Entry("w", rewrite)


def _seuclidean(pairs: Pairs) -> Pairs:
    variances = pairs.parameter
    if variances is None:
        pairs = pairs.with_unit_columns()
        variances = mesh_axes.per_batch(whitening.variances, "nd,md->d", *pairs.observations())[
            ..., None, :
        ]
    return dataclasses.replace(pairs, parameter=reciprocal(jnp.sqrt(variances)))


def _mahalanobis(pairs: Pairs) -> Pairs:
    if pairs.parameter is None:
        pairs = pairs.with_unit_columns()
        observations = pairs.observations()
        count, d = sum(x.shape[-2] for x in observations), pairs.x1.shape[-1]
        if not jax.export.is_symbolic_dim(count - d) and count <= d:
            raise ValueError(
                f"{pairs.function}: the covariance of {count} rows with {d} features is singular. "
                f"Pass VI, or at least {d + 1} rows."
            )
        axes = mesh_axes.per_batch(whitening.axes_of_data, "nd,md->dd", *observations)
    else:
        axes = mesh_axes.per_batch(whitening.axes_of_matrix, "dd->dd", pairs.parameter)
    points = pairs.x2.astype(pairs.compute)
    mask = jnp.ones((1,) * (points.ndim - 1), bool) if pairs.mask is None else pairs.mask
    centre = whitening.centre(points, mask)[..., None, :]
    return pairs.rewritten("euclidean", lambda x: rows.projected(x, centre, axes), None)


def _boolean(pairs: Pairs) -> Pairs:
    if pairs.parameter is not None:
        return pairs.rewritten(
            pairs.metric,
            lambda x: x.astype(bool).astype(pairs.compute),
            scaling.relative(pairs.parameter),
            cast=False,
        )
    everything = jnp.ones((1,) * (pairs.x1.ndim - 1) + pairs.x1.shape[-1:], bool)
    features = jax.lax.population_count(rows.packed(everything, pairs.word)).astype(pairs.compute)
    return pairs.rewritten(
        f"packed_{pairs.metric}", lambda x: rows.packed(x, pairs.word), features, cast=False
    )


def _hamming(pairs: Pairs) -> Pairs:
    if pairs.parameter is None:
        return _boolean(pairs) if pairs.x1.dtype == pairs.x2.dtype == bool else _as_words(pairs)
    w = scaling.relative(pairs.parameter)
    shares = scaling.quotient(w, w.sum(-1, keepdims=True))
    return _as_words(dataclasses.replace(pairs, metric="mismatches", parameter=shares))


def _mismatches(pairs: Pairs) -> Pairs:
    return _as_words(pairs) if _are_integers(pairs) else pairs


def _are_integers(pairs: Pairs) -> bool:
    return not any(jnp.issubdtype(x.dtype, jnp.floating) for x in (pairs.x1, pairs.x2))


def _as_words(pairs: Pairs) -> Pairs:
    both = jax.lax.stop_gradient([pairs.x1, pairs.x2])
    if not _are_integers(pairs):
        both = [x.astype(pairs.compute) for x in both]
    elif pairs.word in (x.dtype for x in both) and any(x.dtype.kind == "i" for x in both):
        raise TypeError(
            f"{pairs.function}: no integer type holds both {both[0].dtype} and {both[1].dtype}, so "
            "they cannot be compared exactly. Convert one array to the other's dtype."
        )
    x1, x2 = (rows.words(x, pairs.word, side) for side, x in enumerate(both))
    return dataclasses.replace(pairs, x1=x1, x2=x2)


CATALOG = {
    **{name: Entry("w" if m.weight_slope else None) for name, m in METRICS.items() if m.public},
    **{name: Entry("w", _boolean) for name in BOOLEAN},
    "braycurtis": Entry("w", Pairs.with_relative_weights),
    "chebyshev": Entry("w", _chebyshev, math.inf),
    "cityblock": Entry("w", order=1.0),
    "correlation": _cosine(rows.standardized),
    "cosine": _cosine(rows.unit),
    "hamming": Entry("w", _hamming),
    "jensenshannon": Entry(None, lambda p: p.rewritten(p.metric, rows.distributions, None)),
    "mahalanobis": Entry("VI", _mahalanobis),
    "seuclidean": Entry("V", _seuclidean),
}
NAMES = sorted(CATALOG)
CATALOG["mismatches"] = Entry(None, _mismatches)

_DEFAULT_P = 2.0
_BY_ORDER = {0.0: "mismatches", 1.0: "cityblock", 2.0: "euclidean", math.inf: "chebyshev"}


def counts(metric: str) -> bool:
    """Whether the metric only compares values, and never computes with them."""
    return metric in BOOLEAN or metric == "mismatches"


def resolve(function: str, metric: Any, p: Any) -> tuple[str, float]:
    """The key in CATALOG and the order, for a user's `metric` and `p`."""
    if type(p) is not float:
        p = _static_number(function, p)
    if not p >= 0:
        raise ValueError(f"{function}: p must be a number from 0 to infinity, not {p}.")
    if metric is None or metric == "minkowski":
        return _BY_ORDER.get(p, "minkowski"), p
    if not isinstance(metric, str) or metric not in NAMES:
        raise ValueError(f"{function}: unknown metric {metric!r}. Use one of {', '.join(NAMES)}.")
    order = CATALOG[metric].order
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
        "Under jit, close over it or list it in static_argnames."
    )
