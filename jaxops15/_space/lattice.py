"""Periodic boxes.

A lattice is (..., d, d), with a vector in each row, and with zeros in those that are not periodic.
What has no gradient here also takes NumPy's arrays, so that concrete boxes are checked alike.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, entry
from jaxops15._pairs.tree.reduction import LEAST_SQUARED_SINE

# As in src/ops/space/images.h.
MOST_IMAGES = 1 << 20
# By a real's bytes. Farther out, a point has no place within its cell, or shifts overflow.
_MOST_CELLS = {4: 2.0**20, 8: 2.0**29}
# How far outside the cell rounding may leave a point, as a fraction of it.
_MARGIN = 1 / 128
# A point that lies below the cell by no more than this fraction of it stays there. Moved to the far
# side, it would be rounded as the box's length is. The others grow by at most 3 times. More would
# mean more images to try, and a cell centred on the origin would round the points of the user's.
_OVERHANG = 1 / 4
_WIDTH = 1 + _OVERHANG + 2 * _MARGIN

Box = ArrayLike | Sequence[Any]
Periodic = bool | Sequence[bool] | np.ndarray


def read(function: str, box: Any, periodic: Periodic, d: int) -> tuple[Any, tuple[bool, ...]]:
    """Checks what can be checked before tracing. The box is None if nothing is periodic."""
    if any(isinstance(flag, jax.core.Tracer) for flag in jax.tree.leaves(periodic)):
        raise TypeError(f"{function}: periodic must be known while tracing. Close over it.")
    given = np.asarray(periodic)
    if given.shape not in ((), (d,)) or not np.isin(given, (0, 1)).all():
        raise ValueError(f"{function}: periodic must be a bool or {d} of them, not {periodic!r}.")
    if box is None or not given.any():
        return None, (False,) * d
    if isinstance(box, Sequence) and not isinstance(box, str):
        box = (
            np.asarray(box)
            if all(map(arguments.is_at_hand, jax.tree.leaves(box)))
            else jnp.array(box)
        )
    box = entry.from_host(function, "box", box)
    if np.shape(box) not in ((), (d,), (d, d)) or np.iscomplexobj(box):
        raise ValueError(
            f"{function}: box must be a length, {d} lengths or a ({d}, {d}) matrix of lattice "
            f"vectors, all real, but its shape is {np.shape(box)}. Use jax.vmap for several boxes."
        )
    flags = tuple(np.broadcast_to(given, d).astype(bool).tolist())
    if arguments.is_at_hand(box) and np.isnan(dual(on_host(box, flags), flags)).any():
        raise ValueError(
            f"{function}: box is singular: along the periodic axes, its lengths must be positive "
            f"and finite, and its vectors independent, but it is {np.asarray(box).tolist()}. Mark "
            "an axis without a vector in periodic=."
        )
    return box, flags


def on_host(box: Any, periodic: Sequence[bool]) -> np.ndarray:
    return of_box(np.asarray(jax.device_get(box), np.float64), periodic)


def of_box(box: Any, periodic: Sequence[bool]) -> Any:
    xp = box.__array_namespace__()
    if box.ndim < 2:
        box = xp.where(
            np.eye(len(periodic), dtype=bool), xp.where(box > 0, box, np.nan)[..., None], 0
        )
    return xp.where(np.array(periodic)[:, None], box, 0)


def combined(weights: Any, vectors: Any) -> Any:
    """weights (..., n, d) @ vectors (..., d, d), at full precision, and without a loop."""
    return sum(weights[..., c, None] * vectors[..., None, c, :] for c in range(vectors.shape[-2]))


@np.errstate(all="ignore")
def dual(lattice: Any, periodic: Sequence[bool]) -> Any:
    """Row c times a vector is its coordinate along lattice vector c. All NaN if they are singular.

    This is the pseudoinverse, by Greville's recursion.
    """
    xp = lattice.__array_namespace__()
    result, regular = xp.zeros_like(lattice), True
    for c in np.flatnonzero(periodic):
        scale = abs(lattice[..., c, None, :]).max(-1, keepdims=True)
        vector = lattice[..., c, None, :] / scale
        along = (result * vector).sum(-1, keepdims=True)
        across = vector - (along * lattice).sum(-2, keepdims=True)
        square = (across * across).sum(-1, keepdims=True)
        regular &= square > LEAST_SQUARED_SINE
        own = np.arange(len(periodic))[:, None] == c
        result = xp.where(own, 1 / scale, -along) * (across / square) + result
    return xp.where(regular, result, np.nan)


def wrap(points: Array, lattice: Array, periodic: Sequence[bool]) -> tuple[Array, Array]:
    """The points' images in the cell or its overhang, and the shifts that were taken off them.

    A point that cannot be placed becomes NaN. One that is there already keeps its bits.
    """
    inside, lattice = jax.lax.stop_gradient((points, lattice))
    inverse, wraps = dual(lattice, periodic).mT, jnp.zeros_like(inside)
    for _ in range(2):  # The second turn makes up for the rounding in the first.
        cells = combined(inside, inverse)
        whole = jnp.floor(jnp.where(cells >= -_OVERHANG, abs(cells), cells))
        # Without the barrier, XLA could round in one way for the images and in another for shifts.
        whole = jax.lax.optimization_barrier(whole)
        inside, wraps = inside - combined(whole, lattice), wraps + whole
    placed = abs(combined(inside, inverse) - (1 - _OVERHANG) / 2) <= _WIDTH / 2
    placed = (placed & (abs(wraps) < _MOST_CELLS[inside.itemsize])).all(-1, keepdims=True)
    found = jnp.where(placed, inside, jnp.nan), jnp.where(placed, wraps, 0).astype(jnp.int32)
    return jax.lax.optimization_barrier(found)


def _lengths(vectors: Any, order: float) -> Any:
    xp = vectors.__array_namespace__()
    scale = abs(vectors).max(-1, keepdims=True)
    unit = vectors / xp.where(scale == 0, 1, scale)
    return scale[..., 0] * xp.linalg.norm(unit, order, axis=-1)


def _dual_lengths(lattice: Any, periodic: Sequence[bool], metric: str) -> Any:
    """The most cells along each lattice vector that a displacement of length 1 can span."""
    return _lengths(dual(lattice, periodic), {"cityblock": np.inf, "chebyshev": 1}.get(metric, 2))


@np.errstate(all="ignore")
def reaches_within(lattice: Any, periodic: Sequence[bool], metric: str, radius: Any) -> Any:
    """The greatest shift along each vector that can bring two points of the cell within a radius.

    `radius` is (..., 1). All are -1 for a singular lattice, a negative radius or too many images.
    """
    length = radius**0.5 if metric == "sqeuclidean" else radius
    return _reaches(length * _dual_lengths(lattice, periodic, metric), periodic, radius >= 0)


@np.errstate(all="ignore")
def reaches_of_nearest(lattice: Any, periodic: Sequence[bool], metric: str) -> Any:
    """Likewise, for the nearest image of any point."""
    xp, gains = lattice.__array_namespace__(), _dual_lengths(lattice, periodic, metric)
    lengths = _lengths(lattice, {"cityblock": 1, "chebyshev": np.inf}.get(metric, 2))
    # Rounding each coordinate gives an image that is no farther than this.
    spans = lengths.sum(-1, keepdims=True) / 2 * gains
    if metric.endswith("euclidean"):  # The nearest is at most half way along any lattice vector.
        inverse, each = dual(lattice, periodic), lengths[..., None, :, None]
        products = (inverse[..., :, None, :] * each) * (inverse[..., None, :, :] * each)
        spans = xp.minimum(spans, abs(products.sum(-1)).sum(-1) / 2)
    elif not all(periodic):  # Going along the lattice may then pay without limit.
        spans = spans + np.inf
    upright = ((lattice != 0).sum(-1, keepdims=True) <= 1).all(-2)
    return _reaches(xp.where(upright, 0.5 + 0 * gains, spans), periodic, True)


def _reaches(spans: Any, periodic: Sequence[bool], usable: Any) -> Any:
    xp = spans.__array_namespace__()
    reaches = xp.where(np.array(periodic), xp.floor(spans * (1 + _MARGIN) + _WIDTH), 0)
    usable = usable & ((2 * reaches + 1).prod(-1, keepdims=True) <= MOST_IMAGES)
    return xp.where(usable, reaches, -1).astype(np.int32)
