"""The k smallest values."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._pairs.formulas.pairs import Pairs
from jaxops15._pairs.formulas.reduction import Labels, Reduce, Reducer, Reduction, State
from jaxops15._pairs.ordering import first_k, greatest, merged
from jaxops15._pairs.reducers import chosen


@dataclasses.dataclass(frozen=True)
class Smallest(Reducer):
    """Its state is k values in a last dimension, their indices, and in a box their images' numbers.

    A missing one has the greatest index that there is, and in the results m.
    """

    name = "smallest"
    indices = (1,)
    k: int = 1

    def results(self, value: Any, pairs: Pairs) -> list[jax.ShapeDtypeStruct]:
        dtypes = [value.dtype, pairs.y_indices.dtype]
        dtypes += [np.int32] if pairs.near and pairs.near.periodic else []
        return [jax.ShapeDtypeStruct((*value.shape, self.k), dtype) for dtype in dtypes]

    def start(self, shape: Sequence[Any], dtype: Any, pairs: Pairs) -> State:
        types = self.results(jax.ShapeDtypeStruct(shape, dtype), pairs)
        fills = zip(types, (greatest(dtype), greatest(types[1].dtype), 0), strict=False)
        return tuple(jnp.full(a.shape, fill, a.dtype) for a, fill in fills)

    def along(self, values: Array, counts: Array, labels: Labels, axes: Sequence[int]) -> State:
        (axis,) = axes
        return (*first_k(self.k, axis, greatest(labels[0].dtype), ~counts, values, *labels),)

    def merge(self, first: State, second: State) -> State:
        return (*merged(first, second, greatest(first[1].dtype)),)

    def merge_results(self, first: State, second: State, m: Any) -> State:
        # The values are taken by their places, since JAX cannot differentiate `merged`.
        values = jnp.concatenate([first[0], second[0]], -1)
        places = jnp.split(
            jax.lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1), 2, -1
        )
        first, second = jax.lax.stop_gradient((first, second))
        kept, indices, taken = merged([*first, places[0]], [*second, places[1]], m)
        return jnp.where(indices < m, jnp.take_along_axis(values, taken, -1), kept), indices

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
