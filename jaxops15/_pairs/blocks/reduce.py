"""A reduction by XLA: a traversal hands out blocks, and the reducer takes in their values."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, compat
from jaxops15._core.lowering import in_combiner
from jaxops15._pairs import segments
from jaxops15._pairs.blocks import adding, evaluation, near, tiles
from jaxops15._pairs.blocks.evaluation import Block, Evaluator
from jaxops15._pairs.blocks.tiles import Tile
from jaxops15._pairs.formulas import cost
from jaxops15._pairs.formulas.formula import Outcome, Role, counted, is_real
from jaxops15._pairs.formulas.reduction import Reducer, Reduction, State
from jaxops15._pairs.reducers.sums import SUM, Sum


def reduce(
    reduction: Reduction, operands: Sequence[Array], platform: str | None, whole_axes: int = 0
) -> list[State]:
    """`platform` is that of the kernels. Every tile covers the first few batch dimensions."""
    with compat.off_the_mesh():
        return _Blocks(reduction, platform).reduce(operands, whole_axes)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    reduction: Reduction
    platform: str | None

    def reduce(self, operands: Sequence[Array], whole_axes: int) -> list[State]:
        formula, pairs = self.reduction.formula, self.reduction.pairs(operands)
        extents = [*self.reduction.batch(operands), *pairs.sizes.values()]
        # Results count among the rows that this device has, as those of compiled steps do.
        places = jnp.arange(pairs.sizes["m"], dtype=pairs.y_indices.dtype)
        places = arguments.with_rank(places, pairs.rank + 1)

        def visit(tile: Tile, states: list[State]) -> list[State]:
            own = [*map(tile.cut, operands, formula.roles)]
            if pairs.near:
                parts = self._of_near_pairs(own)
            else:
                parts = self._of_all_pairs(own, tile, tile.cut(places, Role.Y))
            if tile.is_whole:
                return parts
            return [
                *map(functools.partial(self._merged, tile), formula.destinations, states, parts)
            ]

        states = self._start(operands)
        if 0 not in extents:
            sizes = self._tile_sizes(operands, extents, whole_axes)
            spans = segments.spans(ids.x, ids.y) if (ids := pairs.segments) else None
            states = tiles.fold(extents, sizes, pairs.y_indices.dtype, visit, states, spans)
        finished = (self.reduction.reducer.finish(state, pairs) for state in states)
        both = zip(finished, formula.values, strict=True)
        return [(first.astype(value.dtype), *rest) for (first, *rest), value in both]

    def _tile_sizes(
        self, operands: Sequence[Array], extents: Sequence[Any], whole_axes: int
    ) -> Sequence[Any]:
        if in_combiner.get():  # There can be no loop.
            return extents
        formula, pairs = self.reduction.formula, self.reduction.pairs(operands)
        fixed = dict(enumerate(extents if pairs.near else extents[:whole_axes]))
        if pairs.near or evaluation.has_totals(formula):  # A block's pairs have the same weights.
            shapes = [
                a.shape
                for a, role in zip(operands, formula.roles, strict=True)
                if role is Role.WEIGHTS
            ]
            shapes += [
                self.reduction.leading_shape(i, operands)
                for i, role in enumerate(formula.destinations)
                if role is Role.WEIGHTS
            ]
            fixed |= {i: 1 for i in range(pairs.rank) if any(shape[i] != 1 for shape in shapes)}
        return tiles.sizes_for(
            extents, cost.block_size(formula, self.platform), fixed, bool(pairs.segments)
        )

    def _reducer(self, destination: Role) -> Reducer:
        """A matrix of pairs takes in so few terms that it is not worth a second one."""
        return Sum(compensated=False) if destination is Role.PAIR else self.reduction.reducer

    def _start(self, operands: Sequence[Array]) -> list[State]:
        formula, pairs = self.reduction.formula, self.reduction.pairs(operands)
        return [
            self._reducer(role).start(
                (*self.reduction.leading_shape(i, operands), *value.shape), _unrounded(value), pairs
            )
            for i, (value, role) in enumerate(
                zip(formula.values, formula.destinations, strict=True)
            )
        ]

    def _merged(self, tile: Tile, role: Role, state: State, part: State) -> State:
        merged = self._reducer(role).merge(tuple(tile.cut(a, role) for a in state), part)
        return tuple(tile.pasted(a, role, new) for a, new in zip(state, merged, strict=True))

    def _of_all_pairs(self, operands: Sequence[Array], tile: Tile, places: Array) -> list[State]:
        formula, pairs = self.reduction.formula, self.reduction.pairs(operands)
        rank, found = pairs.rank, self._on_tile(operands, tile)

        def reduced(i: int, values: Array, role: Role) -> State:
            leading = self.reduction.leading_shape(i, operands)
            values = values.astype(_unrounded(values))
            if role is Role.WEIGHTS:
                return SUM.of_total(values.reshape(*leading, *values.shape))
            axes = [rank + axis for axis in sorted(self.reduction.summed[i])]
            axes += sorted({rank, rank + 1} - {*tiles.axes_of(role, rank)})
            indices = jnp.expand_dims(places, (rank, *range(rank + 2, values.ndim)))
            state = self._reducer(role).along(values, counted(found, values), [indices], axes)
            return tuple(a.reshape((*leading, *a.shape[rank + 2 :])) for a in state)

        return [*map(reduced, range(len(found.values)), found.values, formula.destinations)]

    def _on_tile(self, operands: Sequence[Array], tile: Tile) -> Outcome:
        """Each array has the tile's dimensions first, except the values for WEIGHTS."""
        formula, rank = self.reduction.formula, len(tile.sizes) - 2
        if not evaluation.has_totals(formula):
            spread = [
                jnp.expand_dims(a, sorted({rank, rank + 1} - {*tiles.axes_of(role, rank)}))
                for a, role in zip(operands, formula.roles, strict=True)
            ]
            found = evaluation.mapped(formula, spread, rank + 2)
            return found._replace(counts=found.counts & tile.is_new)
        x, y = jnp.divmod(
            jnp.arange(math.prod(tile.sizes), dtype=jnp.int32), jnp.int32(tile.sizes[-1])
        )
        is_new = jnp.broadcast_to(tile.is_new, tile.sizes).ravel()
        counts, silent, values = Evaluator(formula, operands, self.platform)(
            Block((*tile.sizes[:-1],), x, y), is_new
        )

        def unflattened(a: Array, role: Role = Role.PAIR) -> Array:
            return a if role is Role.WEIGHTS else a.reshape(*tile.sizes, *a.shape[1:])

        shaped = [*map(unflattened, values, formula.destinations)]
        return Outcome(unflattened(counts), unflattened(silent), shaped)

    def _of_near_pairs(self, operands: Sequence[Array]) -> list[State]:
        formula, pairs = self.reduction.formula, self.reduction.pairs(operands)
        evaluate = Evaluator(formula, operands, self.platform)
        geometry = pairs.near
        assert geometry

        def visit(block: Block, exists: Array, states: list[State]) -> list[State]:
            found, labels = evaluate(block, exists), [block.y]
            if block.shifts is not None:
                strides = block.take(geometry.strides, geometry.box_role)
                assert strides is not None
                labels.append((block.shifts * strides.astype(jnp.int32)).sum(-1, jnp.int32))

            def added(i: int, values: Array, role: Role) -> State:
                state, values = states[i], values.astype(_unrounded(values))
                if role is Role.WEIGHTS:
                    return SUM.merge(state, SUM.of_total(values.reshape(state[0].shape)))
                if formula.may_be_silent:
                    values = jnp.where(counted(found, values), values, 0)
                rows = block.rows_in(self.reduction.leading_shape(i, operands), role)
                rows = jnp.where(found.counts, rows, adding.NO_ROW)
                return adding.add(
                    self.reduction.reducer, state, values, rows, labels, self.platform
                )

            return [*map(added, range(len(states)), found.values, formula.destinations)]

        size, batch = cost.block_size(formula, self.platform), self.reduction.batch(operands)
        starts = self._start(operands)
        shapes = [
            (math.prod(self.reduction.leading_shape(i, operands)), value.size)
            for i, value in enumerate(formula.values)
        ]
        flat = [
            tuple(a.reshape(shape) for a in own) for own, shape in zip(starts, shapes, strict=True)
        ]
        found = near.fold(geometry, batch, size, self.platform, visit, flat)
        return jax.tree.map(lambda a, start: a.reshape(start.shape), found, starts)


def _unrounded(value: Any) -> Any:
    return arguments.compute_dtype(value.dtype) if is_real(value) else value.dtype
