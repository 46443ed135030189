"""Takes a wide reduction apart, for a strip of the kept rows at a time.

1. Measure: sums over the features of both rows are distances, and `cdist`'s kernels give them.
2. Steps: what is left is a small formula of those distances.
3. Multiply: where its value is then multiplied by many columns, that is a matrix product.

Each stage has derivatives of its own, and JAX chains them. So they are as fast as the stages are.
"""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import mesh_axes
from jaxops15._core.signature import Call
from jaxops15._pairs import kernels, scaling
from jaxops15._pairs.blocks.evaluation import mapped
from jaxops15._pairs.formulas.formula import Formula, Outcome, Role
from jaxops15._pairs.formulas.pairs import Pairs
from jaxops15._pairs.formulas.reduction import Arguments, Reduce, Reduction, State
from jaxops15._pairs.reducers.sums import SUM
from jaxops15._pairs.wide import products, strips
from jaxops15._pairs.wide.parts import LEAST_FEATURES, Factor, Measure, Parts, Product

# Fewer columns are faster in the steps' registers. Fewer batches are faster one after another.
_LEAST_COLUMNS, _LEAST_BATCHES = 16, 4

_PARTS: weakref.WeakKeyDictionary[Formula, Parts] = weakref.WeakKeyDictionary()


def reduce(plain: Reduce, reduction: Reduction, operands: Sequence[Array]) -> list[State] | None:
    """The results, if stages pay. `plain` is for the reductions that they are made of."""
    if (plan := _plan(reduction, operands)) is None:
        return None

    def local(*shards: Array, call: Call) -> Any:
        found = _Stages(plain, reduction, plan, shards).results()
        return reduction.signature.pack(jax.tree.leaves(found))

    call = reduction.as_call()
    found = mesh_axes.per_shard(local, reduction.signature, operands, call, differentiated=True)
    return reduction.by_value(jax.tree.leaves(found))


class _Plan(NamedTuple):
    """How a formula is taken apart.

    Attributes:
        own: The side whose rows are kept. The stages call that x, and the other y.
        products: By the number of the value.
        is_silenced: Whether it is the products that leave out silent pairs.
        inputs: The variables that the middle stage takes.
    """

    parts: Parts
    own: Role
    products: dict[int, Product]
    is_silenced: bool
    inputs: list[Any]


def _plan(reduction: Reduction, operands: Sequence[Array]) -> _Plan | None:
    formula, pairs, batch = reduction.formula, reduction.pairs(operands), reduction.batch(operands)
    if any(jax.export.is_symbolic_dim(n) or n == 0 for a in operands for n in a.shape):
        return None
    widest = max(a.size for a in (*formula.arguments, *formula.values))
    if pairs.near or pairs.segments:  # A strip would measure all pairs.
        return None
    if pairs.sizes["m"] == 1 or any(reduction.summed) or Role.PAIR in formula.roles:
        return None
    if widest * math.prod(batch) < _LEAST_COLUMNS and math.prod(batch) < _LEAST_BATCHES:
        return None
    if {*formula.destinations} not in ({Role.X}, {Role.Y}, {Role.PAIR}):
        return None
    parts = _PARTS[formula] = _PARTS.get(formula) or Parts(formula)
    own = Role.Y if Role.Y in formula.destinations else Role.X

    def pays(value: int, product: Product) -> bool:
        reads = parts.reads(parts.counts, *(factor.atom for factor in product.scalars))
        own_batch = jnp.broadcast_shapes(
            *(operands[i].shape[: pairs.rank] for i in reads), (1,) * pairs.rank
        )
        shared = math.prod(batch) // math.prod(own_batch)
        return shared >= _LEAST_BATCHES or shared * formula.values[value].size >= _LEAST_COLUMNS

    is_sum = reduction.reducer == SUM and Role.PAIR not in formula.destinations
    found = {i: parts.product(i, own.mirrored) for i in range(len(formula.values) * is_sum)}
    chosen = {i: product for i, product in found.items() if product and pays(i, product)}
    columns = parts.reads(*(f.atom for product in chosen.values() for f in product.columns))
    is_silenced = not columns.isdisjoint(parts.reads(parts.silent))
    if is_silenced and (
        len(formula.values) > 1 or not formula.seeds or not parts.reads(parts.silent) <= columns
    ):
        return None

    wanted = [parts.counts, *[parts.silent] * (not is_silenced)]
    for i, value in enumerate(parts.values):
        wanted += [factor.atom for factor in chosen[i].scalars] if i in chosen else [value]
    inputs, largest = parts.inputs(wanted)
    measures = largest < LEAST_FEATURES and not parts.measures.keys().isdisjoint(inputs)
    return _Plan(parts, own, chosen, is_silenced, inputs) if chosen or measures else None


@dataclasses.dataclass(frozen=True)
class _Stages:
    plain: Reduce
    reduction: Reduction
    plan: _Plan
    operands: Sequence[Array]

    @property
    def pairs(self) -> Pairs:
        return self.reduction.pairs(self.operands)

    def results(self) -> list[State]:
        parts, own, other = self.plan.parts, self.plan.own, self.plan.own.mirrored
        measures = {v: parts.measures[v] for v in self.plan.inputs if v in parts.measures}
        rest = [v for v in self.plan.inputs if v not in measures]

        def of_side(side: Role) -> list[Array]:
            return [
                self._per_row(side, [Factor(v)], v.aval) for v in rest if parts.sides(v) == {side}
            ]

        variables = Arguments(
            x=[v for v in rest if parts.sides(v) == {own}],
            y=[v for v in rest if parts.sides(v) == {other}],
            pairs=[*measures],
            shared=[v for v in rest if not parts.sides(v)],
        )
        shared = [self.operands[parts.arguments.index(v)] for v in variables.shared]
        rulers = [*map(self._ruler, measures.values())]
        indices = self.pairs.x_indices if own is Role.X else self.pairs.y_indices
        rows, of_y = (indices, of_side(own), [ruler.own for ruler in rulers]), of_side(other)
        read = jax.tree.leaves((rows, of_y, shared, [ruler.other for ruler in rulers]))
        rank, m = self.pairs.rank, self.pairs.sizes[other.rows]
        batch = jnp.broadcast_shapes(*(a.shape[:rank] for a in read))
        columns = {
            i: _Columns.of(self._per_row(other, p.columns, parts.values[i].aval), batch)
            for i, p in self.plan.products.items()
        }

        def of_strip(rows: tuple[Array, list[Array], list[Array]]) -> list[State]:
            indices, of_x, features = rows
            distances = [ruler.measure(a).mT for ruler, a in zip(rulers, features, strict=True)]
            pairs = Pairs.of(indices.shape[-1], m, rank, by_columns=True)
            found = self._middle(pairs, variables, Arguments(of_x, of_y, distances, shared))
            for i, (matrix, *_) in columns.items():
                found[i] = (products.multiply(found[i][0].mT, matrix, self.plan.is_silenced),)
            return found

        found = strips.map(of_strip, rows, rank, m * math.prod(batch))
        for i, own_columns in columns.items():
            found[i] = (own_columns.restored(found[i][0]),)
        whole = self.reduction.batch(self.operands)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, whole + a.shape[rank:]), found)

    def _middle(self, pairs: Pairs, variables: Arguments, arrays: Arguments) -> list[State]:
        parts, formula = self.plan.parts, self.reduction.formula

        def function(_: Pairs, given: Arguments) -> Outcome:
            flat = zip(itertools.chain(*variables), itertools.chain(*given), strict=True)
            known = {v: a.reshape(v.aval.shape) for v, a in flat}
            flags = [parts.counts, *[parts.silent] * (not self.plan.is_silenced)]
            counts, silent = [*parts.evaluate(flags, known), False][:2]
            values = [
                parts.multiplied(self.plan.products[i].scalars, known)
                if i in self.plan.products
                else parts.evaluate([value], known)[0]
                for i, value in enumerate(parts.values)
            ]
            return Outcome(counts, silent, values)

        stored = [
            i in self.plan.products or r is Role.PAIR for i, r in enumerate(formula.destinations)
        ]
        destinations = [Role.PAIR if is_stored else Role.X for is_stored in stored]
        reducer = self.reduction.reducer
        return self.plain(
            *Reduction.trace(pairs, arrays, function, reducer, formula.origin, destinations)
        )

    def _per_row(self, side: Role, factors: Sequence[Factor], like: Any) -> Array:
        """A product of what depends on one side's row. It is a reduction with one pair for each
        row, so that a row which is masked or not asked for adds nothing to any derivative."""
        parts, pairs, first = self.plan.parts, self.pairs, factors[0].atom
        if (
            [*factors] == [Factor(first)]
            and first in parts.arguments
            and first.aval.shape == like.shape
        ):
            return self.operands[parts.arguments.index(first)]
        reads = sorted(parts.reads(*(factor.atom for factor in factors)))
        rows = {i: self.operands[i] for i in reads if parts.roles[i] is side}
        shared = {i: self.operands[i] for i in reads if i not in rows}

        def function(_: Pairs, given: Arguments) -> list[Array]:
            known = {parts.arguments[i]: a for i, a in (given.x | given.shared).items()}
            found = parts.multiplied(factors, known)
            return [
                jnp.broadcast_to(found.reshape(like.shape) if like.size == 1 else found, like.shape)
            ]

        mask = pairs.x_mask if side is Role.X else pairs.y_mask
        alone = Pairs.of(pairs.sizes[side.rows], 1, pairs.rank, x_mask=mask)
        origin = self.reduction.formula.origin
        reduction, operands = Reduction.trace(
            alone, Arguments(x=rows, shared=shared), function, SUM, origin
        )
        return self.plain(dataclasses.replace(reduction, compiles=False), operands)[0][0]

    def _ruler(self, measure: Measure) -> "_Ruler":
        parts, rank, like = self.plan.parts, self.pairs.rank, measure.x.aval

        def rows(side: Role) -> Array:
            found = self._per_row(side, [Factor(measure.x if side is Role.X else measure.y)], like)
            return found.reshape(*found.shape[: rank + 1], like.size)

        def per_feature(factors: Sequence[Factor]) -> Array:
            """(..., 1, d)."""

            def product(_: Array, *given: Any) -> Array:
                found = parts.multiplied(factors, dict(zip(parts.arguments, given, strict=True)))
                return jnp.broadcast_to(found, like.shape).reshape(1, like.size)

            reads = parts.reads(*(factor.atom for factor in factors))
            given = [a if i in reads else None for i, a in enumerate(self.operands)]
            return mapped(product, [jnp.zeros((1,) * rank), *given], rank)

        own, other = rows(self.plan.own), rows(self.plan.own.mirrored)
        weights = per_feature(measure.weights) if measure.weights else None
        if (
            measure.scales
        ):  # Their squares could leave the range, but a power of two scales exactly.
            scales = per_feature(measure.scales)
            unit = scaling.unit_factor(abs(scales))
            own, other, squares = own / unit, other / unit, (scales * unit) ** 2
            weights = squares if weights is None else weights * squares
        return _Ruler(measure.metric, own, other, weights, may_be_negative=bool(measure.weights))


class _Ruler(NamedTuple):
    """The rows and the weights of one of the built-in distances."""

    metric: str
    own: Array
    other: Array
    weights: Array | None
    may_be_negative: bool

    def measure(self, strip: Array) -> Array:
        """(..., m, the strip's rows)."""
        call = Call(strip.dtype).with_attributes(metric=self.metric, p=2.0, by_differences=True)
        rows = self.other, -strip if self.metric == "dot" else strip
        distances = functools.partial(kernels.distances, *rows, call=call)
        if (weights := self.weights) is None:
            return distances()
        positive = distances(jnp.where(weights < 0, 0, weights))
        if not self.may_be_negative:
            return positive
        with_rest = lambda: positive - distances(jnp.where(weights < 0, -weights, 0))  # noqa: E731
        return jax.lax.cond((weights < 0).any(), with_rest, lambda: positive)


class _Columns(NamedTuple):
    """The last factor of a product, with the batches that share its first as further columns.

    Attributes:
        matrix: (..., m, columns).
        axes: Those of the batches.
        shape: Of the columns: the value's, and then those batches'.
    """

    matrix: Array
    axes: list[int]
    shape: tuple[int, ...]

    @staticmethod
    def of(given: Array, batch: Sequence[int]) -> "_Columns":
        """`batch` is the first factor's."""
        axes = [i for i, size in enumerate(batch) if size == 1 != given.shape[i]]
        moved = jnp.expand_dims(jnp.moveaxis(given, axes, range(-len(axes), 0)), axes)
        rows, shape = moved.shape[: len(batch) + 1], moved.shape[len(batch) + 1 :]
        return _Columns(moved.reshape(*rows, -1), axes, shape)

    def restored(self, product: Array) -> Array:
        apart = product.reshape(*product.shape[:-1], *self.shape).squeeze(self.axes)
        return jnp.moveaxis(apart, range(-len(self.axes), 0), self.axes)
