"""Sums whose error does not grow with their length, as in src/ops/reducers/sum.h."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._pairs.formulas import derived
from jaxops15._pairs.formulas.formula import is_real
from jaxops15._pairs.formulas.pairs import Pairs
from jaxops15._pairs.formulas.reduction import Labels, Reduce, Reducer, Reduction, State


@dataclasses.dataclass(frozen=True)
class Sum(Reducer):
    """Its state is the total and, if it is compensated, what rounding has taken from that."""

    name = "sum"
    compensated: bool = True

    def results(self, value: Any, pairs: Pairs) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(value.shape, value.dtype)]

    def start(self, shape: Sequence[Any], dtype: Any, pairs: Pairs) -> State:
        return self.of_total(jnp.zeros(shape, dtype))

    def along(self, values: Array, counts: Array, labels: Labels, axes: Sequence[int]) -> State:
        terms = jnp.where(counts, values, jnp.zeros((), values.dtype))
        return self.of_total(terms.sum(axes, values.dtype, keepdims=True))

    def of_total(self, total: Array) -> State:
        return (total, jnp.zeros_like(total)) if self.compensated and is_real(total) else (total,)

    def merge(self, first: State, second: State) -> State:
        if len(first) == 1:
            return (first[0] + second[0],)
        (total, rest), (other, other_rest) = first, second
        terms = other + (rest + other_rest)
        merged = total + terms
        return merged, jnp.where(jnp.isfinite(merged), terms - (merged - total), 0)

    def finish(self, state: State, pairs: Pairs) -> State:
        return state[:1]

    def tangents(
        self,
        reduce: Reduce,
        reduction: Reduction,
        operands: Sequence[Array],
        results: Sequence[State],
        moving: dict[int, Array],
    ) -> list[dict[int, Array]]:
        formula = derived.tangent_of(reduction.formula, [*moving])
        summed = [reduction.summed[i] for i in reduction.formula.real_values]
        pushed = reduce(reduction.of(formula, self, summed), [*operands, *moving.values()])
        return [{0: tangent} for (tangent,) in pushed]


SUM = Sum()
