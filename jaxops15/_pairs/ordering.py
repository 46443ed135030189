"""The order of neighbours in plain JAX, as in src/ops/reducers/smallest.h."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# The grades of a pair's value, from the best.
_NUMBER, _NAN, _MISSING = range(3)


def first_k(
    k: int, axis: int, none: Any, missing: Array, values: Array, *labels: Array
) -> list[Array]:
    """The first k along an axis: by value with NaN last, and then by the labels in turn.

    They move to a new last axis, and the old one remains with size one. A place that is left has
    the greatest value, `none` for its first label, and 0 for the others.
    """
    missing, values, *columns = jnp.broadcast_arrays(missing, values, *labels)
    last, axis = greatest(values.dtype), axis % values.ndim
    grades = jnp.where(missing, _MISSING, jnp.where(values == values, _NUMBER, _NAN))
    columns = [grades.astype(jnp.int8), jnp.where(grades == _NUMBER, values, last), *columns]
    worst = [jnp.asarray(greatest(a.dtype), a.dtype) for a in columns]
    if k == 1:  # A sort would take many times as long.
        kept = [a[..., None] for a in jax.lax.reduce(columns, worst, _lesser, [axis])]
    else:  # There may be fewer than k, as far as a symbolic size shows.
        padding = [(0, k * (i == axis), 0) for i in range(values.ndim)]
        padded = [jax.lax.pad(a, end, padding) for a, end in zip(columns, worst, strict=True)]
        ordered = jax.lax.sort(padded, axis, num_keys=len(padded))
        kept = [jnp.moveaxis(a, axis, -1)[..., :k] for a in ordered]
    grades, values, index, *rest = (jnp.expand_dims(a, axis) for a in kept)
    values = (
        jnp.where(grades == _NAN, jnp.nan, values)
        if jnp.issubdtype(values.dtype, jnp.floating)
        else values
    )
    found = grades < _MISSING
    return [values, jnp.where(found, index, none), *(jnp.where(found, a, 0) for a in rest)]


def merged(first: Sequence[Array], second: Sequence[Array], none: Any) -> list[Array]:
    """The first k of two lists of k, each as `first_k` gives them."""
    values, *labels = (jnp.concatenate(both, -1) for both in zip(first, second, strict=True))
    none = jnp.asarray(none, labels[0].dtype)
    kept = first_k(first[0].shape[-1], -1, none, labels[0] == none, values, *labels)
    return [a.squeeze(-2) for a in kept]


def greatest(dtype: Any) -> Any:
    return jnp.inf if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).max


def _lesser(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
    """By all columns at once. In a second pass, XLA could round the values otherwise."""
    wins = a[-1] < b[-1]
    for own, other in zip(a[-2::-1], b[-2::-1], strict=True):
        wins = (own < other) | (own == other) & wins
    return [jnp.where(wins, *both) for both in zip(a, b, strict=True)]
