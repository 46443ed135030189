"""The cell in which a lattice is searched.

A lattice has many bases, and a sheared one makes a search try many images. So such a basis is
reduced, and only shifts and derivatives are in the user's.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops15._core import arguments, autodiff, mesh_axes
from jaxops15._core.signature import Call
from jaxops15._pairs import segments
from jaxops15._pairs.boxes import lattice
from jaxops15._pairs.boxes.lattice import Boxes, Flags
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import kernels, reduction
from jaxops15._pairs.tree.images import combined

# A result's shift is the sum of three: the query's, the point's and the image's.
_MOST_SHIFT = 2.0**31 / 3.001


class Cell(NamedTuple):
    """Arrays (..., boxes, d, d), with one box or one for each segment.

    Where the user's basis is known to be kept, the last two are None.

    Attributes:
        vectors: A lattice, which is `basis @ given`.
        basis: int32. Shifts times this are in the user's basis.
        inverse: int32, modulo 2^32. It takes them back.
    """

    vectors: Any
    basis: Any = None
    inverse: Any = None


def of_rows(table: Any, ids: jax.Array | None) -> Any:
    """From arrays with a row for each box: one for each of the ids (..., n), or one for all."""

    def own(array: jax.Array) -> jax.Array:
        if ids is None or array.shape[ids.ndim - 1] == 1:
            return array
        return segments.take(array, ids, ids.ndim - 1)

    return jax.tree.map(own, table)


def converted(shifts: Any, matrix: Any) -> Any:
    """Shifts (..., d), by a cell's basis or its inverse."""
    return shifts if matrix is None else combined(shifts, matrix)


def _within_int32(shifts: Any, basis: Any) -> Any:
    """(..., 1): whether these, and all smaller ones, can be added up in the user's basis."""
    sizes = (abs(a).astype(np.float32) for a in (shifts, basis))
    return (combined(*sizes) < _MOST_SHIFT).all(-1, keepdims=True)


def wrap(
    points: jax.Array, cell: Cell, periodic: Flags, ids: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """As `lattice.wrap`, with the shifts in the user's basis.

    With `ids`, each point has that box, and cannot be placed if there is none.
    """
    if ids is not None:
        points = jnp.where((ids < cell.vectors.shape[-3])[..., None], points, jnp.nan)
    vectors = jax.lax.stop_gradient(cell.vectors)
    vectors, duals, basis = of_rows((vectors, lattice.dual(vectors, periodic), cell.basis), ids)
    inside, wraps = lattice.wrap(points, vectors, duals)
    if basis is None:
        return inside, wraps
    placed = _within_int32(wraps, basis)
    return jnp.where(placed, inside, jnp.nan), jnp.where(placed, converted(wraps, basis), 0)


def reaches(cell: Cell, periodic: Flags, metric: str, radius: Any) -> Any:
    """As in lattice.py. Without a radius, they are those of the nearest images."""
    if radius is None:
        found = lattice.reaches_of_nearest(cell.vectors, periodic, metric)
    else:
        found = lattice.reaches_within(cell.vectors, periodic, metric, radius)
    if cell.basis is None:
        return found
    return found.__array_namespace__().where(_within_int32(found, cell.basis), found, -1)


def may_be_sheared(boxes: Boxes) -> bool:
    """If not, `reduced` would change nothing, and need not be compiled."""
    if np.ndim(boxes.vectors) < 2 or lattice.may_repeat(boxes.periodic).sum() < 2:
        return False
    if boxes.per_segment or not arguments.is_at_hand(boxes.vectors):
        return True
    rows = lattice.on_host(boxes.vectors, boxes.periodic)
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(rows, axis=-1, keepdims=True)
        units = rows / np.where(lengths == 0, 1, lengths)
        products = units @ units.mT + np.eye(rows.shape[-1]) * (lengths == 0)
        return not (np.linalg.det(products) > (0.99 * reduction.MOST_DEFECT) ** -2).all()


def of_boxes(boxes: Boxes, sheared: bool, dtype: np.dtype, rank: int) -> tuple[jax.Array, Cell]:
    """The user's lattice, with this many batch dimensions, and its cell."""
    given = mesh_axes.whole(jnp.asarray(boxes.vectors)).astype(dtype)
    given = arguments.with_rank(lattice.of_box(given, boxes.periodic), rank + 2 + boxes.per_segment)
    return given, of_lattice(boxes._replace(vectors=given), sheared)


def of_lattice(boxes: Boxes, sheared: bool) -> Cell:
    vectors = boxes.vectors if boxes.per_segment else boxes.vectors[..., None, :, :]
    return reduced(vectors, boxes.periodic) if sheared else Cell(vectors)


def require_few_images(spec: Spec, boxes: Boxes, radius: float | None) -> None:
    """If the boxes are concrete. The radius is None for the nearest images."""
    if not boxes.periodic or not arguments.is_at_hand(boxes.vectors):
        return
    d, length = len(boxes.periodic), None if radius is None else np.full(1, radius, np.float64)
    vectors = lattice.on_host(boxes.vectors, boxes.periodic).reshape(-1, d, d)
    # Reducing takes the host long, and most cells can do without.
    for box in np.flatnonzero(
        reaches(Cell(vectors), boxes.periodic, spec.metric, length)[:, 0] < 0
    ):
        cell = _remembered(vectors[box].tobytes(), boxes.periodic)
        if (reaches(cell, boxes.periodic, spec.metric, length) < 0).any():
            cause = "finding the nearest takes" if radius is None else f"radius={radius} spans"
            raise ValueError(
                f"{spec.function}: in {f'box {box}' if boxes.per_segment else 'this box'}, {cause} "
                f"more than {lattice.MOST_IMAGES} periodic images. Check the units. With a skewed "
                "cell that is periodic along some axes only, the nearest image needs a Euclidean "
                "metric."
            )


@functools.lru_cache(maxsize=16)
def _remembered(vectors: bytes, periodic: Flags) -> Cell:
    given = np.frombuffer(vectors).reshape(len(periodic), -1)
    return Cell(*reduction.reduce(given, periodic=_as_bits(periodic)))


def reduced(given: jax.Array, periodic: Flags) -> Cell:
    """Derivatives pass from the cell's vectors to the given ones."""
    call = Call(given.dtype).with_attributes(periodic=_as_bits(periodic))
    cell = Cell(*kernels.reduced(jax.lax.stop_gradient(given), call=call))
    formula = combined(cell.basis.astype(given.dtype), given[..., None, :, :])
    return cell._replace(vectors=autodiff.with_derivatives(cell.vectors, formula))


def _as_bits(periodic: Flags) -> int:
    return sum(1 << c for c, flag in enumerate(periodic) if flag is not False)
