"""Sums of exponentials, kept divided by exp(shift), as in src/ops/reducers/logsumexp.h."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._pairs.formulas.formula import Outcome, Role
from jaxops15._pairs.formulas.pairs import Pairs
from jaxops15._pairs.formulas.reduction import Labels, Reduce, Reducer, Reduction, State
from jaxops15._pairs.reducers.sums import SUM


def shifted(logits: Array, axes: int | Sequence[int]) -> tuple[Array, Array]:
    """The shift along some axes, which is finite without any term, and exp(logits - shift)."""
    # Without the barrier, XLA could round a logit in one way for the shift and in another below.
    logits = jax.lax.optimization_barrier(logits)
    numbers = jax.lax.stop_gradient(jnp.where(jnp.isnan(logits), -jnp.inf, logits))
    shift = numbers.max(axes, keepdims=True, initial=jnp.finfo(logits.dtype).min)
    return shift, jnp.exp(logits - shift)


def rescaling(old: Array, new: Array) -> Array:
    """What sums must be scaled by when their shift rises."""
    return jnp.where(old == new, 1, jnp.exp(old - new))


def log_total(shift: Array, total: Array) -> Array:
    empty = total == 0
    total = jnp.where(empty | (shift == jnp.inf), 1, total)
    return jnp.where(empty, -jnp.inf, shift + jnp.log(total))


@dataclasses.dataclass(frozen=True)
class LogSumExp(Reducer):
    """Its state is the shift, and then a sum's. Its results are the shift and the total."""

    name = "logsumexp"

    def results(self, value: Any, pairs: Pairs) -> list[jax.ShapeDtypeStruct]:
        return SUM.results(value, pairs) * 2

    def start(self, shape: Sequence[Any], dtype: Any, pairs: Pairs) -> State:
        return jnp.full(shape, jnp.finfo(dtype).min, dtype), *SUM.start(shape, dtype, pairs)

    def along(self, values: Array, counts: Array, labels: Labels, axes: Sequence[int]) -> State:
        shift, weights = shifted(jnp.where(counts, values, -jnp.inf), axes)
        return shift, *SUM.of_total(weights.sum(axes, keepdims=True))

    def merge(self, first: State, second: State) -> State:
        shift = jnp.maximum(first[0], second[0])

        def moved(own: Array, *sums: Array) -> State:
            return tuple(a * rescaling(own, shift) for a in sums)

        return shift, *SUM.merge(moved(*first), moved(*second))

    def finish(self, state: State, pairs: Pairs) -> State:
        return state[:2]

    def tangents(
        self,
        reduce: Reduce,
        reduction: Reduction,
        operands: Sequence[Array],
        results: Sequence[State],
        moving: dict[int, Array],
    ) -> list[dict[int, Array]]:
        """A shift is a constant, and then its total is a sum."""
        formula, count = reduction.formula, len(operands)

        def exponentials(*arguments: Array) -> Outcome:
            counts, silent, values = formula(*arguments[:count])
            vanishes = jnp.stack([(value == -jnp.inf).any() for value in values]).any()
            both = zip(values, arguments[count:], strict=True)
            return Outcome(counts, silent | vanishes, [jnp.exp(a - shift) for a, shift in both])

        more = [(Role.X, value) for value in formula.values]
        sums = reduction.of(formula.extended(exponentials, more, formula.destinations), SUM)
        shifts = [jax.lax.stop_gradient(shift) for shift, _ in results]
        return [{1: own[0]} for own in SUM.tangents(reduce, sums, [*operands, *shifts], [], moving)]


LOGSUMEXP = LogSumExp()
