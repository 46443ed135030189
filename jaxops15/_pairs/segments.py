"""Segments among all pairs. Both sides are sorted by segment, so that each is a run of rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import mesh_axes
from jaxops15._pairs import shapes
from jaxops15._pairs.choice import Choice
from jaxops15._rows.searching import search_rows
from jaxops15._rows.sorting import argsort

_LETTERS = "pqrstuvwxyz"


def take(array: Array, rows: Array, rank: int) -> Array:
    """Some rows of an array. Both have `rank` batch dimensions, which broadcast."""

    def local(array: Array, rows: Array) -> Array:
        places = jnp.expand_dims(
            rows.reshape(*rows.shape[:rank], math.prod(rows.shape[rank:])),
            range(rank + 1, array.ndim),
        )
        if array.shape[rank] == 0:
            array = jnp.pad(array, [(0, i == rank) for i in range(array.ndim)])
        found = jnp.take_along_axis(array, places, rank, mode="clip", wrap_negative_indices=False)
        return found.reshape(*found.shape[:rank], *rows.shape[rank:], *array.shape[rank + 1 :])

    of_row, more = _LETTERS[: array.ndim - rank - 1], "k" * (rows.ndim - rank - 1)
    text = f"m{of_row},n{more}->n{more}{of_row}"
    return mesh_axes.per_batch(local, text, array, rows, splittable="n")


class BySegment:
    """The order of the rows of a checked choice. Without segments, it is their own.

    The sort is stable, so ties still go to the lower index.

    Attributes:
        choice: For the sorted rows.
    """

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        if choice.query_segments is None:
            self._queries = self._points = None
            return
        self._given = jax.typeof(choice.query_segments)
        both = map(mesh_axes.gathered, (choice.query_segments, choice.point_segments))
        of_queries, of_points = _with_one_batch(*both)
        self._rank, self._queries = of_queries.ndim - 1, argsort(of_queries)
        self._points = self._queries if choice.has_one_segmentation else argsort(of_points)
        if choice.exclude_self and not choice.has_one_segmentation:
            own = shapes.own_points(True, of_queries.shape[-1], self._rank)[..., None]
            choice = choice.but(exclude=joined(own, choice.exclude), exclude_self=False)

        arrays = {
            name: (self.points if core == "m" else self.queries)(a)
            for name, (core, a) in choice.named().items()
        }
        self.choice = choice.taken_from(arrays)
        if (exclude := self.choice.exclude) is not None:
            places = take(argsort(self._points), exclude, self._rank)
            self.choice = self.choice.but(exclude=jnp.where(exclude < 0, -1, places))

    def queries(self, array: Array) -> Array:
        """Of an array that has a row for each, or one for all."""
        return self._sorted(array, self._queries)

    def points(self, array: Array) -> Array:
        return self._sorted(array, self._points)

    def unsorted(self, results: Array) -> Array:
        """Of an array that has a row for each query."""
        if self._queries is None:
            return results
        return self._sorted(results, mesh_axes.placed_like(argsort(self._queries), self._given))

    def point_indices(self, places: Array) -> Array:
        """The number of points stays as it is."""
        if self._points is None:
            return places
        flat = places.reshape(
            *places.shape[: self._rank + 1], math.prod(places.shape[self._rank + 1 :])
        )
        indices = take(self._points, flat, self._rank).astype(places.dtype)
        indices = indices.reshape(*indices.shape[: self._rank], *places.shape[self._rank :])
        return jnp.where(places < self._points.shape[-1], indices, places)

    def _sorted(self, array: Array, order: Array | None) -> Array:
        if order is None or array.shape[self._rank] != order.shape[-1] or order.shape[-1] == 0:
            return array
        return take(array, order, self._rank)


def _with_one_batch(*sides: Array) -> list[Array]:
    """Under vmap too. No kernel can then sum over batches whose segments differ."""
    return jnp.split(joined(*sides), [sides[0].shape[-1]], -1)


def joined(*columns: Array | None) -> Array:
    given = [a for a in columns if a is not None]
    # Adding this broadcasts them, and splits them alike.
    like = sum(jnp.zeros_like(a[..., :0].sum(-1, keepdims=True), a.dtype) for a in given)
    return jnp.concatenate([a + like for a in given], -1)


def spans(own: Array, other: Array) -> Array:
    """(..., n, 2): where each own row's segment begins and ends among the other rows."""
    ends = [search_rows(other, own, side) for side in ("left", "right")]
    return jnp.stack([ends[0], jnp.where(own < 0, ends[0], ends[1])], -1)


def as_operand(choice: Choice, n: Any, rank: int) -> tuple[Array, dict[str, Any]]:
    """What the kernels of all pairs take of a sorted choice, and the attributes that say so.

    It has a row for each query, or one for all: the indices of the points that it leaves out, and
    with segments its span.
    """
    own = span = None
    if choice.exclude_self or choice.exclude is None:
        own = shapes.own_points(choice.exclude_self, n, rank)[..., None]
    if choice.query_segments is not None:
        span = spans(choice.query_segments, choice.point_segments).astype(int)
    parts = [a for a in (own, choice.exclude, span) if a is not None]
    return joined(*parts) if parts[1:] else parts[0], {} if span is None else {"spans": True}
