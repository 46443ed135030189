"""The pairs within a radius, a block at a time, for plain JAX code that makes something of them.

That code is the same whether they come from a tree's walk, or from measuring all pairs. It runs off
the mesh, in a kernel's reference.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._pairs import kernels, shapes, within
from jaxops15._pairs.blocks import near
from jaxops15._pairs.blocks.evaluation import Block
from jaxops15._pairs.blocks.tiles import Tile
from jaxops15._pairs.formulas.formula import Role
from jaxops15._pairs.scan import broadcasting
from jaxops15._pairs.tree import images, reference
from jaxops15._pairs.tree.search import Sorted

_T = TypeVar("_T")

# In pairs. It fills a GPU.
_BLOCK = 1 << 21


class Found(NamedTuple):
    """Some pairs. The arrays have one rank, and broadcast.

    Attributes:
        batch: Each one's number among all batches. `x` and `y` are its rows in that.
        counts: Whether it is within the radius.
        images: Their numbers.
    """

    batch: Array
    x: Array
    y: Array
    counts: Array
    distances: Array
    images: Array

    def take(self, array: Array, *rows: Array) -> Array:
        """From an array that is `flat`. Its dimensions of size one broadcast."""
        return _take(array, self.batch, *rows)


def _take(array: Array, *indices: Array) -> Array:
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


Visit = Callable[[Found, _T], _T]


@dataclasses.dataclass(frozen=True)
class Source:
    """Of the pairs of n queries and m points, in each batch."""

    batch: tuple[Any, ...]
    n: Any
    m: Any

    def flat(self, array: Array) -> Array:
        """With one batch dimension."""
        return near.flattened(array, self.batch)

    def fold(self, visit: Visit, state: _T) -> _T:
        """Calls `visit(some pairs, state)` until it has met each once."""
        return state if 0 in (*self.batch, self.n, self.m) else self._fold(visit, state)

    def _fold(self, visit: Visit, state: _T) -> _T:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class InSpace(Source):
    """By a tree's walk. It is the way of a GPU, and works wherever else there is no handler."""

    space: reference.Space

    @staticmethod
    def of(space: reference.Space, *others: Array) -> "InSpace":
        """The other arrays may have a larger batch."""
        batch = shapes.batch_of(space.queries.ndim - 2, space, others)
        return InSpace(batch, space.queries.shape[-2], space.rows.shape[-2], space)

    def _fold(self, visit: Visit, state: _T) -> _T:
        given = self.space
        points = broadcasting(reference.unsorted, (given.rows, given.order), len(self.batch))[0]
        space, points = jax.tree.map(self.flat, (given, points))

        def of_block(block: Block, exists: Array, state: _T) -> _T:
            assert block.shifts is not None
            (batch, x), y = jnp.divmod(block.x, jnp.asarray(self.n, jnp.int32)), block.y
            box = _take(space.query_segments, batch, x)
            rows = _take(space.queries, batch, x), _take(points, batch, y)
            ends = images.displacement(*rows, block.shifts, _take(space.lattice, batch, box))
            distances = kernels.apart(ends, jnp.zeros_like(ends[:1]))
            strides = images.strides(_take(space.reaches, batch, box))
            numbers = (block.shifts * strides).sum(-1, jnp.int32)
            return visit(Found(batch, x, y, exists, distances, numbers), state)

        # Each batch needs its own counts, whichever array brings it.
        queries = jnp.broadcast_to(given.queries, (*self.batch, *given.queries.shape[-2:]))
        whole, order = Sorted(given._replace(queries=queries)), jnp.arange(self.n, dtype=jnp.int32)
        return near.fold_sorted(whole, order, True, self.batch, _BLOCK, "cuda", of_block, state)


@dataclasses.dataclass(frozen=True)
class AmongAll(Source):
    """For any dimension. `options` are those of the operands' `fold`."""

    operands: within.Operands
    options: dict[str, Any]

    @staticmethod
    def of(operands: within.Operands, *others: Array, **options: Any) -> "AmongAll":
        queries, points = operands.queries, operands.points
        batch = shapes.batch_of(queries.ndim - 2, operands, others)
        whole = operands._replace(
            radii=jnp.broadcast_to(operands.radii, (*batch, operands.radii.shape[-1]))
        )
        return AmongAll(batch, queries.shape[-2], points.shape[-2], whole, options)

    def _fold(self, visit: Visit, state: _T) -> _T:
        batches = jnp.arange(math.prod(self.batch), dtype=jnp.int32).reshape(*self.batch, 1, 1)
        rows = jnp.arange(self.n, dtype=jnp.int32).reshape(*(1,) * len(self.batch), self.n, 1)

        def of_tile(tile: Tile, distances: Array, counts: Array, y: Array, state: _T) -> _T:
            batch, x = tile.cut(batches, Role.X), tile.cut(rows, Role.X)
            return visit(Found(batch, x, y.astype(jnp.int32), counts, distances, 0 * batch), state)

        return self.operands.fold(of_tile, state, **self.options)
