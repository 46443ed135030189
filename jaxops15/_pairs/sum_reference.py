"""Kernel sums and their derivatives, from blocks of `cdist` and plain JAX.

They serve other platforms, the tangents on a GPU, and derivatives beyond the second. They scan over
the queries, so no derivative of them holds an n x m array either.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core.signature import Call
from jaxops15._pairs import kernels, reference, scaling
from jaxops15._pairs.reducers import logsumexp
from jaxops15._pairs.scan import scan

# A kernel is (1 + linear r + square r^2) exp(-r), where r = stretch * scale * distance.
PROFILES = {"exp": (0, 0), "matern32": (1, 0), "matern52": (1, 1 / 3)}
STRETCHES = {"exp": 1, "matern32": math.sqrt(3), "matern52": math.sqrt(5)}

# Below this r the derivatives of a Matérn kernel cancel, and it is summed from a few powers.
_SMALL, _POWERS = 0.1, 12

# The differentiable arguments, in the order in which kernels take their tangents.
LETTERS = "xysbvw"


class Sum(NamedTuple):
    """A sum's arguments and results, in the order in which its derivatives take them.

    A dimension of size one in `s`, `b`, `excluded` or `totals` stands for every row.
    """

    x: Any  # (n, d): the queries.
    y: Any  # (m, d): the points.
    s: Any  # (n,): the scales.
    b: Any  # (m,): the log-weights.
    excluded: Any  # (n, columns): as `segments.as_operand` makes it.
    v: Any  # (m, c): the values.
    sums: Any  # (n, c)
    totals: Any  # (n, 2): each query's shift, and the sum of its shifted weights.
    w: Any = None  # (1, d): the features' weights, if there are any.

    @staticmethod
    def of_arguments(arguments: Sequence[Any], sums: Any = None, totals: Any = None) -> "Sum":
        x, y, s, b, excluded, v, *w = arguments
        return Sum(x, y, s, b, excluded, v, sums, totals, *w)

    def arguments(self) -> list[Any]:
        return [self.x, self.y, self.s, self.b, self.excluded, self.v, *self._weights()]

    def operands(self) -> list[Any]:
        return [*self[:-1], *self._weights()]

    def _weights(self) -> list[Any]:
        return [] if self.w is None else [self.w]

    def by_letter(self) -> dict[str, Any]:
        return {k: getattr(self, k) for k in LETTERS if getattr(self, k) is not None}


class Tangent(NamedTuple):
    """The operands of a sum's tangent."""

    along: dict[str, Any]  # For each of LETTERS, its tangent or a placeholder.
    of: Sum

    @staticmethod
    def of_operands(operands: Iterable[Any]) -> "Tangent":
        rest = iter(operands)
        return Tangent(_take_tangents(rest), Sum(*rest))

    def operands(self) -> list[Any]:
        return [*self.along.values(), *self.of.operands()]


class SecondTangent(NamedTuple):
    """The operands of a tangent's tangent."""

    along: dict[str, Any]
    inner: Tangent

    @staticmethod
    def of_operands(operands: Iterable[Any]) -> "SecondTangent":
        rest = iter(operands)
        return SecondTangent(_take_tangents(rest), Tangent.of_operands(rest))


class Curvature(NamedTuple):
    """The operands of the tangent of a gradient, which pulls `g` back."""

    dg: Any
    along: dict[str, Any]
    dsums: Any
    dlog_totals: Any
    g: Any
    of: Sum

    @staticmethod
    def of_operands(operands: Iterable[Any]) -> "Curvature":
        rest = iter(operands)
        dg, along = next(rest), _take_tangents(rest)
        dsums, dlog_totals, g, *of = rest
        return Curvature(dg, along, dsums, dlog_totals, g, Sum(*of))


def _take_tangents(operands: Iterator[Any]) -> dict[str, Any]:
    return {k: next(operands) for k in LETTERS}


def widths(wrt: str, features: Any, channels: Any) -> list[Any]:
    """The columns of each part of a gradient."""
    return [1 if k in "sb" else channels if k == "v" else features for k in wrt]


def unpacked(packed: Array, wrt: str, features: Any) -> dict[str, Array]:
    """The parts of a gradient, by letter. The values' comes last."""
    starts = [0, *itertools.accumulate(widths(wrt[:-1], features, None)), None]
    parts = (jax.lax.slice_in_dim(packed, *ends, axis=-1) for ends in itertools.pairwise(starts))
    return {k: a.squeeze(-1) if k in "sb" else a for k, a in zip(wrt, parts, strict=True)}


def sums(*arguments: Array, sum_axes: tuple, **options: Any) -> tuple[Array, Array]:
    of = Sum.of_arguments(arguments)
    result, totals = _sums(_in_full(of), **options)
    return jnp.where(_is_broken(of), jnp.nan, result), totals


def gradient(g: Array, *operands: Array, wrt: str, sum_axes: tuple, **options: Any) -> Array:
    """The totals are left unread: at a large scale they fit only the logits they came from."""
    of = Sum(*operands)
    g = jnp.where(_is_broken(of) & (g != 0), jnp.nan, g)
    if wrt == "v":
        of = of._replace(v=jnp.zeros_like(g, shape=(*g.shape[:-2], of.y.shape[-2], g.shape[-1])))
    of = _in_full(of, g)
    result, pullback = jax.vjp(
        lambda own: _sums(of._replace(**own), **options)[0], {k: getattr(of, k) for k in wrt}
    )
    (parts,) = pullback(jnp.broadcast_to(g, result.shape))
    if "w" in parts:  # Each query gets an equal share.
        rows = jnp.asarray(of.x.shape[-2]).astype(g.dtype)
        parts["w"] = jnp.broadcast_to(parts["w"] / rows, of.x.shape)
    columns = [parts[k][..., None] if k in "sb" else parts[k] for k in wrt]
    return jnp.concatenate(columns, -1).sum(sum_axes, keepdims=True)


def tangent(*operands: Array, moving: str, **options: Any) -> Array:
    along, of = Tangent.of_operands(operands)
    pushed = _along(lambda of: sums(*of.arguments(), **options)[0], of, along, moving)
    return jnp.where(_is_broken(of), jnp.nan, pushed)


def second_tangent(*operands: Array, outer: str, **options: Any) -> Array:
    along, inner = SecondTangent.of_operands(operands)

    def function(of: Sum) -> Array:
        return tangent(*inner._replace(of=of).operands(), **options)

    return _along(function, inner.of, along, outer)


def curvature(*operands: Array, moving: str, **options: Any) -> Array:
    dg, along, _, _, g, of = Curvature.of_operands(operands)
    result = _along(lambda of: gradient(g, *of.operands(), **options), of, along, moving)
    return result + gradient(dg, *of.operands(), **options) if "g" in moving else result


def _along(function: Any, of: Sum, tangents: Mapping[str, Array], moving: str) -> Array:
    """The tangent of a function of a sum. Arguments and their tangents broadcast together."""
    both = {k: jnp.broadcast_arrays(getattr(of, k), t) for k, t in tangents.items() if k in moving}
    primals, directions = ({k: pair[i] for k, pair in both.items()} for i in range(2))
    return jax.jvp(lambda own: function(of._replace(**own)), [primals], [directions])[1]


def _is_broken(of: Sum) -> Array:
    """Whether a query holds NaN and has points, as (..., n, 1)."""
    present = jnp.broadcast_to(of.b != -jnp.inf, (*of.b.shape[:-1], of.y.shape[-2]))
    broken = jnp.isnan(of.x).any(-1) | jnp.isnan(of.s)
    return (broken & present.any(-1, keepdims=True))[..., None]


def _in_full(of: Sum, *others: Array) -> Sum:
    """With every row and the whole batch shape, but without NaN in the queries."""
    n, m = of.x.shape[-2], of.y.shape[-2]
    cores = {"x": of.x.shape[-2:], "s": (n,), "b": (m,), "excluded": (n, of.excluded.shape[-1])}
    arrays = of.by_letter() | {"excluded": of.excluded}
    arrays |= {k: jnp.where(jnp.isnan(arrays[k]), 0, arrays[k]) for k in "xs"}
    rank = of.x.ndim - 2
    batch = jnp.broadcast_shapes(*(a.shape[:rank] for a in (*arrays.values(), *others)))
    return of._replace(
        **{k: jnp.broadcast_to(a, batch + cores.get(k, a.shape[rank:])) for k, a in arrays.items()}
    )


def _sums(
    of: Sum, metric: str, p: float, kernel: str, reduction: str, spans: bool = False
) -> tuple[Array, Array]:
    present = (of.b != -jnp.inf)[..., None]
    x, y, scales = of.x, jnp.where(present, of.y, 0), of.s
    values = None if reduction == "logsumexp" else jnp.where(present, of.v, 0)
    unfinite = None
    if spans and values is not None:  # A product would spread those to all segments.
        values, unfinite = jnp.where(jnp.isfinite(values), values, 0), ~jnp.isfinite(values)
    smooth = metric == "euclidean" and kernel != "exp"
    if smooth:  # It is a function of squared distances, which these units keep in range.
        unit = scaling.unit_factor(jnp.abs(scales).max(-1, keepdims=True, initial=0))
        x, y, scales = x / unit[..., None], y / unit[..., None], scales * unit
    call = Call(x.dtype, attributes=(("metric", "sqeuclidean" if smooth else metric), ("p", p)))
    weights = [] if of.w is None else [of.w]

    def step(_: Array, *of_queries: Array) -> tuple[Array, Array]:
        queries, scale, excluded = (a.squeeze(-3) for a in of_queries)
        distances = kernels.distances(queries, y, *weights, call=call)
        index = jax.lax.broadcasted_iota(excluded.dtype, distances.shape, distances.ndim - 1)
        admitted = reference.admits(excluded[..., None, :], index, spans)
        log_weights = jnp.where(admitted, of.b[..., None, :], -jnp.inf)
        found = _reduce(distances, scale, log_weights, values, smooth, kernel, reduction)
        if unfinite is not None:
            found = jnp.where(admitted @ unfinite, jnp.nan, found[0]), found[1]
        return jax.tree.map(functools.partial(jnp.expand_dims, axis=-3), found)

    # The scan sizes its steps as if the rows had one feature, since it never sees differences.
    per_query = (a[..., None, :, :] for a in (scales[..., None], of.excluded))
    found = scan(step, of.b[..., None], x, *per_query)
    return jax.tree.map(lambda a: a.squeeze(-3), found)


def _reduce(
    distances: Array,
    scale: Array,
    log_weights: Array,
    values: Array | None,
    squared: bool,
    kernel: str,
    reduction: str,
) -> tuple[Array, Array]:
    """Of arrays (..., queries, points)."""
    # A pair without weight is computed from zeros, so that its derivatives are zero and not NaN.
    trial = jax.lax.stop_gradient(log_weights - scale * distances)
    absent = (log_weights == -jnp.inf) | (trial == -jnp.inf)
    distances = jnp.where(absent, 0, distances)
    if squared:
        root = scaling.sqrt(distances)
        exponent, height = profile(scale * root, scale * (scale * distances), kernel)
    else:
        exponent, height = profile(scale * distances, (scale * distances) ** 2, kernel)
    logits = jnp.where(absent, -jnp.inf, jnp.where(absent, 0, log_weights) - exponent)
    if reduction == "sum":
        shift, weights = jnp.zeros_like(logits, shape=(*logits.shape[:-1], 1)), jnp.exp(logits)
    else:
        shift, weights = logsumexp.shifted(logits, -1)
    weights *= height
    total = jnp.ones_like(shift) if reduction == "sum" else weights.sum(-1, keepdims=True)
    if values is None:
        result = logsumexp.log_total(shift, total)
    else:
        result = jnp.matmul(weights / jnp.where(total == 0, 1, total), values, precision="highest")
    return result, jnp.concatenate([shift, total], -1)


def profile(r: Array, r_squared: Array, kernel: str) -> tuple[Array, Any]:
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
