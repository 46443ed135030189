"""The cell in which a lattice is searched.

A lattice has many bases, and a sheared one makes a search try many images. So such a basis is
reduced, and only shifts and derivatives are in the user's.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops15._core import arguments, autodiff
from jaxops15._core.signature import Call
from jaxops15._pairs.tree import kernels, reduction
from jaxops15._space import lattice

# A result's shift is the sum of three: the query's, the point's and the image's.
_MOST_SHIFT = 2.0**31 / 3.001


class Cell(NamedTuple):
    """Arrays (..., d, d). Where the user's basis is known to be kept, the last two are None.

    Attributes:
        vectors: A lattice, which is `basis @ given`.
        basis: int32. Shifts times this are in the user's basis.
        inverse: int32, modulo 2^32. It takes them back.
    """

    vectors: Any
    basis: Any = None
    inverse: Any = None


def converted(shifts: Any, matrix: Any) -> Any:
    """Shifts (..., n, d), by a cell's basis or its inverse."""
    return shifts if matrix is None else lattice.combined(shifts, matrix)


def within_int32(shifts: Any, cell: Cell) -> Any:
    """(..., n, 1): whether these, and all smaller ones, can be added up in the user's basis."""
    sizes = (abs(a).astype(np.float32) for a in (shifts, cell.basis))
    return (lattice.combined(*sizes) < _MOST_SHIFT).all(-1, keepdims=True)


def wrap(points: jax.Array, cell: Cell, periodic: Sequence[bool]) -> tuple[jax.Array, jax.Array]:
    """As `lattice.wrap`, with the shifts in the user's basis."""
    inside, wraps = lattice.wrap(points, cell.vectors, periodic)
    if cell.basis is None:
        return inside, wraps
    placed = within_int32(wraps, cell)
    return jnp.where(placed, inside, jnp.nan), jnp.where(placed, converted(wraps, cell.basis), 0)


def may_be_sheared(box: Any, periodic: Sequence[bool]) -> bool:
    """If not, `reduced` would change nothing, and need not be compiled."""
    if np.ndim(box) < 2 or sum(periodic) < 2:
        return False
    if not arguments.is_at_hand(box):
        return True
    rows = lattice.on_host(box, periodic)[..., np.flatnonzero(periodic), :]
    with np.errstate(all="ignore"):
        units = rows / np.linalg.norm(rows, axis=-1, keepdims=True)
        return not (np.linalg.det(units @ units.mT) > (0.99 * reduction.MOST_DEFECT) ** -2).all()


def on_host(box: Any, periodic: tuple[bool, ...], sheared: bool) -> Cell:
    vectors = lattice.on_host(box, periodic)
    return _remembered(vectors.tobytes(), vectors.shape, periodic) if sheared else Cell(vectors)


@functools.lru_cache(maxsize=16)
def _remembered(vectors: bytes, shape: tuple[int, ...], periodic: tuple[bool, ...]) -> Cell:
    given = np.frombuffer(vectors).reshape(shape)
    return Cell(*reduction.reduce(given, periodic=_as_bits(periodic)))


def reduced(given: jax.Array, periodic: Sequence[bool]) -> Cell:
    """Derivatives pass from the cell's vectors to the given ones."""
    call = Call(given.dtype).with_attributes(periodic=_as_bits(periodic))
    cell = Cell(*kernels.reduced(jax.lax.stop_gradient(given), call=call))
    formula = lattice.combined(cell.basis.astype(given.dtype), given)
    return cell._replace(vectors=autodiff.with_derivatives(cell.vectors, formula))


def _as_bits(periodic: Sequence[bool]) -> int:
    return sum(1 << c for c, flag in enumerate(periodic) if flag)
