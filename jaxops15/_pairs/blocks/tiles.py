"""Goes through all the pairs of all batches, in tiles: boxes of the array (*batch, n, m)."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._pairs.formulas.formula import Role

_T = TypeVar("_T")

# A tile is about this many times as wide as it is high. XLA's vectors run along its rows, but what
# depends on one side alone is computed once per tile.
_ASPECT = 16


@dataclasses.dataclass(frozen=True)
class Tile:
    """Each field has an entry for each axis.

    Attributes:
        starts: None where it covers the whole axis.
        overlaps: How many of its first places the tile before it had too, as happens to the last.
    """

    sizes: Sequence[Any]
    starts: Sequence[Array | None] = ()
    overlaps: Sequence[Array | None] = ()

    @property
    def is_whole(self) -> bool:
        return all(start is None for start in self.starts)

    @property
    def is_new(self) -> Array:
        """It broadcasts to the tile."""
        ones, new = (1,) * len(self.sizes), []
        for axis, overlap in enumerate(self.overlaps):
            if overlap is not None:
                shape = *ones[:axis], self.sizes[axis], *ones[axis + 1 :]
                new.append(jax.lax.broadcasted_iota(overlap.dtype, shape, axis) >= overlap)
        return functools.reduce(jnp.logical_and, new, jnp.ones(ones, bool))

    def cut(self, array: Array, role: Role) -> Array:
        window = self._window(array, role)
        return array if window is None else jax.lax.dynamic_slice(array, *window)

    def pasted(self, array: Array, role: Role, part: Array) -> Array:
        window = self._window(array, role)
        return part if window is None else jax.lax.dynamic_update_slice(array, part, window[0])

    def _window(self, array: Array, role: Role) -> tuple[list[Array], list[Any]] | None:
        moving = {
            dimension: axis
            for dimension, axis in enumerate(axes_of(role, len(self.sizes) - 2))
            if self.starts[axis] is not None and array.shape[dimension] != 1
        }
        if not moving:
            return None
        starts = {dimension: jnp.asarray(self.starts[axis]) for dimension, axis in moving.items()}
        zero = jnp.zeros_like(next(iter(starts.values())))
        sizes = [self.sizes[moving[i]] if i in moving else n for i, n in enumerate(array.shape)]
        return [starts.get(i, zero) for i in range(array.ndim)], sizes


def axes_of(role: Role, rank: int) -> list[int]:
    """Those that an array with `rank` batch dimensions has."""
    return [*range(rank), *(rank + "nm".index(k) for k in role.rows)]


def sizes_for(
    extents: Sequence[Any], pairs: int, fixed: dict[int, Any], square: bool = False
) -> list[Any]:
    """Of tiles of about so many pairs. Some axes have a `fixed` size.

    A square one has the fewest pairs of different segments.
    """
    sizes, (*batch, x, y) = dict(fixed), range(len(extents))

    def within(axis: int, most: int) -> tuple[Any, int]:
        """A size, and the most that it can be."""
        most, extent = max(most, 1), extents[axis]
        if jax.export.is_symbolic_dim(extent):
            return jax.core.min_dim(extent, most), most
        return (-(-extent // -(-extent // most)),) * 2

    if y not in sizes:
        width = within(y, math.isqrt(pairs * (1 if square else _ASPECT)))[1]
        sizes[x], height = within(x, pairs // width)
        sizes[y], width = within(y, pairs // height)
        pairs //= width * height
    for axis in reversed(batch):
        if axis not in sizes:
            sizes[axis], most = within(axis, pairs)
            pairs //= most
    return [sizes[axis] for axis in range(len(extents))]


def fold(
    extents: Sequence[Any],
    sizes: Sequence[Any],
    index_dtype: Any,
    visit: Callable[[Tile, _T], _T],
    state: _T,
    spans: Array | None = None,
) -> _T:
    """With `spans` (*batch, n, 2), it skips the tiles that have none of their rows of y."""

    def inside(outer: Tile, state: _T) -> _T:
        if (axis := len(outer.starts)) == len(extents):
            return visit(outer, state)

        def at(start: Array | None, overlap: Array | None, state: _T) -> _T:
            return inside(Tile(sizes, [*outer.starts, start], [*outer.overlaps, overlap]), state)

        if sizes[axis] == extents[axis]:
            return at(None, None, state)
        extent, size = (jnp.asarray(n, index_dtype) for n in (extents[axis], sizes[axis]))

        def step(number: Array, state: _T) -> _T:
            start = jnp.minimum(number * size, extent - size)
            return at(start, number * size - start, state)

        begin, end = jnp.zeros_like(size), extent
        if spans is not None and axis == len(extents) - 1:
            own = outer.cut(spans, Role.X).astype(index_dtype)
            meets = own[..., 0] < own[..., 1]
            begin = jnp.where(meets, own[..., 0], extent).min()
            end = jnp.where(meets, own[..., 1], 0).max()
        return jax.lax.fori_loop(begin // size, (end - 1) // size + 1, step, state)

    return inside(Tile(sizes), state)
