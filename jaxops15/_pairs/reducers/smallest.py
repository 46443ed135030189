"""The k smallest values, in the order of src/ops/reducers/smallest.h."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._pairs.formulas.formula import is_real
from jaxops15._pairs.formulas.pairs import Pairs
from jaxops15._pairs.formulas.reduction import Labels, Reduce, Reducer, Reduction, State
from jaxops15._pairs.reducers import chosen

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
    last, axis = _greatest(values.dtype), axis % values.ndim
    grades = jnp.where(missing, _MISSING, jnp.where(values == values, _NUMBER, _NAN))
    columns = [grades.astype(jnp.int8), jnp.where(grades == _NUMBER, values, last), *columns]
    worst = [jnp.asarray(_greatest(a.dtype), a.dtype) for a in columns]
    if k == 1:  # A sort would take many times as long.
        kept = [a[..., None] for a in jax.lax.reduce(columns, worst, _lesser, [axis])]
    else:  # There may be fewer than k, as far as a symbolic size shows.
        padding = [(0, k * (i == axis), 0) for i in range(values.ndim)]
        padded = [jax.lax.pad(a, end, padding) for a, end in zip(columns, worst, strict=True)]
        ordered = jax.lax.sort(padded, axis, num_keys=len(padded))
        kept = [jnp.moveaxis(a, axis, -1)[..., :k] for a in ordered]
    grades, values, index, *rest = (jnp.expand_dims(a, axis) for a in kept)
    values = jnp.where(grades == _NAN, jnp.nan, values) if is_real(values) else values
    found = grades < _MISSING
    return [values, jnp.where(found, index, none), *(jnp.where(found, a, 0) for a in rest)]


def _greatest(dtype: Any) -> Any:
    return jnp.inf if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).max


def _lesser(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
    """By all columns at once. In a second pass, XLA could round the values otherwise."""
    wins = a[-1] < b[-1]
    for own, other in zip(a[-2::-1], b[-2::-1], strict=True):
        wins = (own < other) | (own == other) & wins
    return [jnp.where(wins, *both) for both in zip(a, b, strict=True)]


@dataclasses.dataclass(frozen=True)
class Smallest(Reducer):
    """Its state is k values in a last dimension, their indices, and in a box their images' numbers.

    A missing one has the greatest index that there is, and in the results m.
    """

    name = "smallest"
    k: int = 1

    def results(self, value: Any, pairs: Pairs) -> list[jax.ShapeDtypeStruct]:
        dtypes = [value.dtype, pairs.y_indices.dtype]
        dtypes += [np.int32] if pairs.near and pairs.near.periodic else []
        return [jax.ShapeDtypeStruct((*value.shape, self.k), dtype) for dtype in dtypes]

    def start(self, shape: Sequence[Any], dtype: Any, pairs: Pairs) -> State:
        types = self.results(jax.ShapeDtypeStruct(shape, dtype), pairs)
        fills = zip(types, (_greatest(dtype), _greatest(types[1].dtype), 0), strict=False)
        return tuple(jnp.full(a.shape, fill, a.dtype) for a, fill in fills)

    def along(self, values: Array, counts: Array, labels: Labels, axes: Sequence[int]) -> State:
        (axis,) = axes
        return (*first_k(self.k, axis, _greatest(labels[0].dtype), ~counts, values, *labels),)

    def merge(self, first: State, second: State) -> State:
        join = functools.partial(jnp.concatenate, axis=-1)
        values, *labels = map(join, zip(first, second, strict=True))
        kept = self.along(values, labels[0] != _greatest(labels[0].dtype), labels, [-1])
        return tuple(a.squeeze(-2) for a in kept)

    def finish(self, state: State, pairs: Pairs) -> State:
        values, indices, *images = state
        return values, jnp.minimum(indices, jnp.asarray(pairs.sizes["m"], indices.dtype)), *images

    def tangents(
        self,
        reduce: Reduce,
        reduction: Reduction,
        operands: Sequence[Array],
        results: Sequence[State],
        moving: dict[int, Array],
    ) -> list[dict[int, Array]]:
        """Those of the pairs that were chosen."""

        def tangent(value: int) -> Array:
            def again(some: dict[int, Array]) -> Array:
                given = [some.get(i, a) for i, a in enumerate(operands)]
                return chosen.values(reduce, reduction, given, value, *results[value][1:])

            return jax.jvp(again, [{i: operands[i] for i in moving}], [moving])[1]

        return [{0: tangent(value)} for value in reduction.formula.real_values]
