"""Nearest neighbours by brute force, which measures every pair."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, mesh_axes
from jaxops15._core.kernel import Kernel
from jaxops15._pairs import kernels, operands, rounded, segments, shapes
from jaxops15._pairs.choice import Choice
from jaxops15._pairs.formulas import metrics as users
from jaxops15._pairs.rounded import Rounded
from jaxops15._pairs.spec import Spec
from jaxops15._rows.searching import search_rows
from jaxops15._rows.sorting import argsort, sort

# With more exclusions for each query, searching them is faster than comparing with all.
_MOST_COMPARED = 32


class Neighbors(NamedTuple):
    """What `knn` returns: two arrays of shape (..., n, k), the nearest first."""

    distances: Array
    indices: Array


jax.export.register_namedtuple_serialization(Neighbors, serialized_name="jaxops15.Neighbors")


class BruteForce:
    """The operands of a search, sorted by segment.

    Attributes:
        choice: It is checked, and for the rows as they were given.
        metric: The user's function, or None.
        call: Of the kernels. Their distances are then rounded to `dtype`.
    """

    def __init__(
        self,
        spec: Spec,
        parameter: Any,
        queries: Any,
        points: Any,
        choice: Choice,
        index: Rounded | None = None,
    ) -> None:
        self._given = spec, parameter, queries, points, choice
        rows = shapes.as_rows(spec, queries=queries, points=points)
        choice = choice.checked(spec, rows)
        self.spec, self.metric = spec, parameter if spec.metric == "function" else None
        if self.metric:
            prepared = users.prepare(spec, self.metric, rows, choice.named())
        else:
            prepared = operands.prepare(spec, rows, parameter, choice.named())
        self.call, self.dtype, self.weights = (
            prepared.call.unrounded(),
            prepared.dtype,
            prepared.weights,
        )
        self.choice = choice.taken_from(prepared.others)
        self.order = segments.BySegment(self.choice)
        self.queries, self.points = self.order.queries(prepared.x1), self.order.points(prepared.x2)
        self.rank, self.n, self.m = (
            self.queries.ndim - 2,
            self.queries.shape[-2],
            self.points.shape[-2],
        )
        self._raw = self._raw_points(rows["points"], index) if parameter is None else []

    def _raw_points(self, given: Array, index: Rounded | None) -> list[Array]:
        """The points and their index for `rounded.neighbours_of_raw`, where that saves a pass."""
        if self.call.dtype != jnp.float32 or self.choice.point_segments is not None:
            index = None
        if not (index or (self.spec.metric == "cosine" and rounded.serves(given.shape[-1]))):
            return []
        arrays = *arguments.as_operands(self.call.dtype, given), *(index or ())
        points, *rest = (arguments.with_rank(a, self.rank + 2) for a in arrays)
        return [self.order.points(points), *jax.lax.stop_gradient(rest)]

    def in_branch(self) -> "BruteForce":
        """For a branch of `cond`. If nothing else needs `points`, only it pays for making them."""
        return BruteForce(*self._given) if self._raw else self

    @property
    def present(self) -> Array:
        where = self.order.choice.where
        return jnp.ones((*(1,) * self.rank, self.m), bool) if where is None else where

    def nearest(self, k: int, kernel: Kernel = kernels.neighbours) -> Neighbors:
        """Unrounded, and in the rows' own order."""
        choice = self.order.choice
        if self.metric:
            found = users.nearest(self.spec, self.metric, k, choice, self.queries, self.points)
        else:
            excluded, attributes = segments.as_operand(choice.but(exclude=None), self.n, self.rank)
            call = self.call.with_attributes(k=with_spare(k, choice, self.m), **attributes)
            points, *rest = self._raw or (self.points, *self.weights)
            kernel = rounded.neighbours_of_raw if self._raw else kernel
            found = kernel(self.queries, points, self.present, excluded, *rest, call=call)
            found = [*less_excluded(Neighbors(*found), k, choice, self.m)]
        return finished(self.unsorted(Neighbors(*found)), self.m, self.choice)

    def unsorted(self, found: Neighbors) -> Neighbors:
        indices = self.order.point_indices(found.indices)
        return Neighbors(*map(self.order.unsorted, (found.distances, indices)))


def with_spare(k: int, choice: Choice, m: Any) -> int:
    """How many neighbours to find, so that k are left after the exclusions."""
    if choice.exclude is None or not k:
        return k
    wanted = k + choice.exclude.shape[-1]
    return wanted if jax.export.is_symbolic_dim(m) else min(wanted, m)


def less_excluded(found: Neighbors, k: int, choice: Choice, m: Any) -> Neighbors:
    """The first k of those."""
    if choice.exclude is None or not k:
        return found

    def local(values: Array, indices: Array, exclude: Array, missing: Any) -> Array:
        exclude = exclude.astype(indices.dtype)
        if exclude.shape[-1] <= _MOST_COMPARED:
            is_out = (indices[..., None] == exclude[..., None, :]).any(-1)
        else:
            ends = (search_rows(sort(exclude), indices, side) for side in ("left", "right"))
            is_out = jnp.not_equal(*ends)
        kept = argsort(is_out)[..., :k]
        return jnp.take_along_axis(jnp.where(is_out, missing, values), kept, -1, mode="clip")

    def of(values: Array, missing: Any) -> Array:
        own = functools.partial(local, missing=missing)
        return mesh_axes.per_batch(
            own, "nk,nk,nx->nk", values, found.indices, choice.exclude, splittable="n"
        )

    return Neighbors(of(found.distances, jnp.inf), of(found.indices, m))


def finished(found: Neighbors, m: Any, choice: Choice) -> Neighbors:
    if choice.exclude_self or choice.where is not None or choice.exclude is not None:
        found = _with_nan_last(found, m)
    if choice.query_where is not None:
        found = blanked(found, ~choice.query_where, jnp.inf, m)
    return found if choice.spoilt is None else blanked(found, choice.spoilt, jnp.nan, m)


def blanked(found: Neighbors, rows: Array, distance: float, m: Any) -> Neighbors:
    """With no neighbours in some rows."""
    pairs = zip(found, (distance, m), strict=True)
    return Neighbors(*(jnp.where(rows[..., None], missing, a) for a, missing in pairs))


def check_sizes(m: Any, k: int) -> None:
    if k < 0 or (not jax.export.is_symbolic_dim(m) and k > m):
        raise ValueError(
            f"knn: k={k} is out of range: it must be from 0 to the number of points, {m}. To get "
            "more columns, pad the points and mask the padding with where=."
        )
    # The index m stands for a missing neighbour.
    if not jax.export.is_symbolic_dim(m) and m > jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
        raise ValueError(f"knn: int32 cannot hold the indices of {m} points. Set jax_enable_x64.")


def _with_nan_last(found: Neighbors, m: Any) -> Neighbors:
    """The kernel takes a NaN rather than nothing. But a missing neighbour's inf sorts before it."""

    def reorder(values: Array, distances: Array, indices: Array) -> Array:
        k = indices.shape[-1]
        slots = arguments.with_rank(jnp.arange(k), indices.ndim)
        missing, nan = (a.sum(-1, keepdims=True) for a in (indices == m, jnp.isnan(distances)))
        sources = jnp.where(
            slots < k - nan - missing, slots, jnp.where(slots < k - nan, k - 1, slots - missing)
        )
        return jnp.take_along_axis(values, sources, -1, mode="clip")

    return Neighbors(
        *(mesh_axes.per_batch(reorder, "nk,nk,nk->nk", a, *found, splittable="n") for a in found)
    )
