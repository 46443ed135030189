"""A reduction is three records: which pairs count, what each is worth, and what is kept."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core.signature import Call, Merging, Result, Signature
from jaxops15._pairs.formulas import formula as formulas
from jaxops15._pairs.formulas.formula import Formula, Outcome, Role
from jaxops15._pairs.formulas.pairs import Pairs, roles_of

# The arrays that a reducer has for one of the formula's values.
State = tuple[Array, ...]
# What tells a row's pairs apart: the indices of the rows of y, and in a box their images' numbers.
Labels = Sequence[Array]
Reduce = Callable[["Reduction", Sequence[Array]], list[State]]


@dataclasses.dataclass(frozen=True)
class Reducer(abc.ABC):
    """What is kept of a value. It must not depend on the order in which the pairs come."""

    name: ClassVar[str]  # As compiled steps know it.
    indices: ClassVar[tuple[int, ...]] = ()  # Which of its results are indices of rows of y.

    @abc.abstractmethod
    def results(self, value: Any, pairs: Pairs) -> list[jax.ShapeDtypeStruct]:
        """For one row, and a value of this type."""

    @abc.abstractmethod
    def start(self, shape: Sequence[Any], dtype: Any, pairs: Pairs) -> State:
        """The state of no pairs, for values of this shape."""

    @abc.abstractmethod
    def along(self, values: Array, counts: Array, labels: Labels, axes: Sequence[int]) -> State:
        """The state of the values that count along some axes, which remain with size one."""

    @abc.abstractmethod
    def merge(self, first: State, second: State) -> State: ...

    @abc.abstractmethod
    def finish(self, state: State, pairs: Pairs) -> State:
        """The results."""

    def merge_results(self, first: State, second: State, m: Any) -> State:
        """Of two devices, which each have some of the m rows of y."""
        return self.merge(first, second)

    @abc.abstractmethod
    def tangents(
        self,
        reduce: Reduce,
        reduction: "Reduction",
        operands: Sequence[Array],
        results: Sequence[State],
        moving: dict[int, Array],
    ) -> list[dict[int, Array]]:
        """For each real value, the tangents of those of its results that have one, by position."""


class Arguments(NamedTuple):
    """A formula's, as pytrees, by what they have rows for. All have the Pairs' batch dimensions."""

    x: Any = ()
    y: Any = ()
    pairs: Any = ()
    shared: Any = ()


@dataclasses.dataclass(frozen=True)
class Reduction:
    """The static part. Its operands are the formula's arguments, of which the first are the leaves
    of the Pairs. Each has batch dimensions, then those of its role, and then the formula's own.

    Attributes:
        layout: The Pairs without their arrays.
        summed: For each value, the batch dimensions that it is summed over. They remain, with size
            one. They count from the end, since vmap adds others in front.
        compiles: Whether compiled steps may evaluate it.
    """

    layout: Any
    formula: Formula
    reducer: Reducer
    summed: tuple[frozenset[int], ...]
    compiles: bool = True

    @staticmethod
    def trace(
        pairs: Pairs,
        arguments: Arguments,
        function: Callable[[Pairs, Arguments], Outcome | list[Array]],
        reducer: Reducer,
        origin: str,
        destinations: Role | Sequence[Role] = Role.X,
    ) -> tuple["Reduction", list[Array]]:
        """With its operands. The function gets both records with one row of each side."""
        operands, tree = jax.tree.flatten((pairs, arguments))
        roles = roles_of(pairs)
        for role, arrays in zip((Role.X, Role.Y, Role.PAIR), arguments, strict=False):
            roles += [role] * len(jax.tree.leaves(arrays))
        shared = jax.tree.leaves(arguments.shared)
        roles += [Role.of_shared(math.prod(a.shape[pairs.rank :])) for a in shared]

        def of_pair(*leaves: Array) -> Outcome:
            pair, given = jax.tree.unflatten(tree, leaves)
            found = function(pair, given)
            found = found if isinstance(found, Outcome) else Outcome(True, False, found)
            return found._replace(counts=pair.counts() & found.counts)

        types = [
            jax.ShapeDtypeStruct(a.shape[pairs.rank + len(role.rows) :], a.dtype)
            for a, role in zip(operands, roles, strict=True)
        ]
        jaxpr = formulas.trace(of_pair, types)
        count = len(jaxpr.out_avals) - 2
        destinations = [destinations] * count if isinstance(destinations, Role) else destinations
        formula = Formula(jaxpr, (*roles,), (*destinations,), origin, twins=_twins(operands, roles))
        summed = (frozenset[int](),) * count
        return Reduction(jax.tree.structure(pairs), formula, reducer, summed), operands

    def of(
        self, formula: Formula, reducer: Reducer, summed: Sequence[frozenset[int]] | None = None
    ) -> "Reduction":
        """Another over the same pairs."""
        summed = [frozenset()] * len(formula.values) if summed is None else summed
        return dataclasses.replace(self, formula=formula, reducer=reducer, summed=(*summed,))

    def pairs(self, operands: Sequence[Any]) -> Pairs:
        return jax.tree.unflatten(self.layout, operands[: self.layout.num_leaves])

    @property
    def is_mutual(self) -> bool:
        """Whether (i, j) and (j, i) are both pairs, and have rows in common."""
        if near := self.pairs(self.formula.arguments).near:
            return near.mutual
        return any(x >= self.layout.num_leaves for x, _ in self.formula.twins)

    def batch(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        rank = self.pairs(operands).rank
        return jnp.broadcast_shapes(*(a.shape[:rank] for a in operands))

    def leading_shape(self, value: int, operands: Sequence[Any]) -> tuple[Any, ...]:
        """The batch dimensions and the rows of a value's results."""
        batch, sizes = self.batch(operands), self.pairs(operands).sizes
        kept = (1 if i in self.summed[value] else n for i, n in enumerate(batch, -len(batch)))
        return *kept, *(sizes[k] for k in self.formula.destinations[value].rows)

    def by_value(self, results: Sequence[Any]) -> list[tuple[Any, ...]]:
        count = len(results) // len(self.formula.values)
        return [(*results[i : i + count],) for i in range(0, len(results), count)]

    def as_call(self) -> Call:
        # Results have their own dtypes. The call's says whether tracing for it needs x64.
        types = *self.formula.arguments, *self.formula.values
        wide = any(a.dtype == np.float64 for a in types)
        return Call(np.dtype(np.float64 if wide else np.float32), attributes=(("reduction", self),))

    @functools.cached_property
    def signature(self) -> Signature:
        formula, letters = self.formula, map(chr, itertools.count(0x100))
        pair = self.pairs(formula.arguments)

        def core(role: Role, type_: Any) -> str:
            return role.rows + "".join(itertools.islice(letters, type_.ndim))

        operands = map(core, formula.roles, formula.arguments)
        results = [
            core(role, result)
            for role, value in zip(formula.destinations, formula.values, strict=True)
            for result in self.reducer.results(value, pair)
        ]
        text, adds = f"{','.join(operands)}->{','.join(results)}", self.reducer.name == "sum"
        if pair.near:  # A tree is of all the points.
            return _signature(text, "n")
        positions = self.by_value(range(len(results)))
        indices = tuple(own[i] for own in positions for i in self.reducer.indices)
        return _signature(text, "n", indices, merging=Merging(merge=None if adds else _merged))


def _twins(operands: Sequence[Array], roles: Sequence[Role]) -> tuple[tuple[int, int], ...]:
    """No argument is in two of them."""
    of_x, of_y = (
        {id(a): i for i, a in enumerate(operands) if roles[i] is side} for side in (Role.X, Role.Y)
    )
    return tuple((x, of_y[key]) for key, x in of_x.items() if key in of_y)


def reduction_of(call: Call) -> Reduction:
    return dict(call.attributes)["reduction"]


def _merged(first: list[Array], second: list[Array], call: Call, m: Any) -> list[Array]:
    reduction = reduction_of(call)
    both = zip(reduction.by_value(first), reduction.by_value(second), strict=True)
    return [a for own in both for a in reduction.reducer.merge_results(*own, m)]


class _Signature(Signature):
    def result_types(self, operands: Sequence[Any], call: Call) -> list[Result]:
        reduction, cores = reduction_of(call), iter(self.results)
        pairs = reduction.pairs(operands)
        return [
            Result(
                (*range(pairs.rank), *next(cores)),
                (*reduction.leading_shape(i, operands), *result.shape),
                result.dtype,
            )
            for i, value in enumerate(reduction.formula.values)
            for result in reduction.reducer.results(value, pairs)
        ]


_signature = functools.cache(_Signature)
