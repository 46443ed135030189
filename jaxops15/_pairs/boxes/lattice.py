"""Periodic boxes.

A lattice is (..., d, d), with a vector in each row, and with zeros in those that are not periodic.
Its `Flags` say which those are, or are None where only the zeros can tell.
What has no gradient here also takes NumPy's arrays, so that concrete boxes are checked alike.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments
from jaxops15._pairs.tree.images import combined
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
Periodic = ArrayLike | Sequence[Any]
Flags = tuple[bool | None, ...]


class Boxes(NamedTuple):
    """What a user's `box` and `periodic` say.

    Attributes:
        vectors: In any form that `of_box` takes. None if nothing is periodic.
        periodic: Empty then.
        per_segment: Whether the vectors are (S, d, d).
    """

    vectors: Any = None
    periodic: Flags = ()
    per_segment: bool = False


def read(function: str, box: Any, periodic: Periodic, d: int, has_segments: bool = False) -> Boxes:
    """Checks what can be checked before tracing."""
    if box is None and periodic is True:
        return Boxes()
    flags = arguments.from_nested(function, "periodic", periodic)
    is_known = arguments.is_at_hand(flags)
    flags = np.asarray(jax.device_get(flags)) if is_known else flags
    are_bools = np.isin(flags, (0, 1)).all() if is_known else flags.dtype.kind in "biu"
    if not are_bools or flags.shape[-1:] not in ((), (d,)) or flags.ndim > 1 + has_segments:
        raise ValueError(
            f"{function}: periodic must be a bool or {d} of them, or with segment_ids {d} for each "
            f"segment, not {periodic!r}."
        )
    if box is None or (is_known and not flags.any()):
        return Boxes()
    box = read_box(function, box, d, has_segments)
    counts = {*np.shape(box)[:-2], *flags.shape[:-1]}
    if len(counts) > 1 or 0 in counts:
        raise ValueError(
            f"{function}: box {np.shape(box)} and periodic {flags.shape} must be of the same "
            "segments, and of at least one."
        )
    boxes = _with_flags(box, flags, d)._replace(per_segment=bool(counts))
    if arguments.is_at_hand(boxes.vectors):
        _require_regular(function, box, boxes)
    return boxes


def read_box(function: str, box: Any, d: int, has_segments: bool) -> Any:
    box = arguments.from_nested(function, "box", box)
    fits = np.shape(box)[-2:] in ((), (d,), (d, d)) and np.ndim(box) <= 2 + has_segments
    if not fits or np.iscomplexobj(box):
        raise ValueError(
            f"{function}: box must be a length, {d} lengths or a ({d}, {d}) matrix of lattice "
            f"vectors, all real, but its shape is {np.shape(box)}. For several boxes, use "
            f"jax.vmap, or segment_ids with a box of shape (segments, {d}, {d})."
        )
    return box


def _with_flags(box: Any, flags: Any, d: int) -> Boxes:
    if isinstance(flags, np.ndarray) and flags.ndim < 2:
        return Boxes(box, (*np.broadcast_to(flags, d).astype(bool).tolist(),))
    is_known = isinstance(flags, np.ndarray) and arguments.is_at_hand(box)
    box = np.asarray(jax.device_get(box)) if is_known else jnp.asarray(box)
    xp = box.__array_namespace__()
    vectors = as_matrix(box if jnp.issubdtype(box.dtype, jnp.floating) else box.astype(float), d)
    rank = max(vectors.ndim, flags.ndim + 1)
    vectors, flags = (
        a.reshape(*(1,) * (rank - a.ndim), *a.shape) for a in (vectors, flags[..., None])
    )
    vectors = vectors + xp.where((vectors == 0).all(-1, keepdims=True), np.nan, 0).astype(
        vectors.dtype
    )
    return Boxes(xp.where(flags != 0, vectors, 0), (None,) * d)


def _require_regular(function: str, box: Any, boxes: Boxes) -> None:
    duals = dual(on_host(boxes.vectors, boxes.periodic), boxes.periodic)
    if (singular := np.flatnonzero(np.isnan(duals).any((-2, -1)))).size:
        own = np.asarray(jax.device_get(box))
        raise ValueError(
            f"{function}: box{f' {singular[0]}' * boxes.per_segment} is singular: along the "
            "periodic axes, its lengths must be positive and finite, and its vectors independent, "
            f"but it is {(own[singular[0]] if own.ndim > 2 else own).tolist()}. Mark an axis "
            "without a vector in periodic=."
        )


def on_host(box: Any, periodic: Flags) -> np.ndarray:
    return of_box(np.asarray(jax.device_get(box), np.float64), periodic)


def as_matrix(box: Any, d: int) -> Any:
    xp = box.__array_namespace__()
    if box.ndim >= 2:
        return box
    return xp.where(np.eye(d, dtype=bool), xp.where(box > 0, box, np.nan)[..., None], 0)


def of_box(box: Any, periodic: Flags) -> Any:
    vectors = as_matrix(box, len(periodic))
    repeats = may_repeat(periodic).reshape(*(1,) * (vectors.ndim - 2), -1, 1)
    return box.__array_namespace__().where(repeats, vectors, 0)


def may_repeat(periodic: Flags) -> np.ndarray:
    return np.array([flag is not False for flag in periodic])


def _repeats(lattice: Any, periodic: Flags) -> Any:
    """(..., d)."""
    if None in periodic:
        return (lattice != 0).any(-1)
    return np.array(periodic).reshape(*(1,) * (lattice.ndim - 2), -1)


@np.errstate(all="ignore")
def dual(lattice: Any, periodic: Flags) -> Any:
    """Row c times a vector is its coordinate along lattice vector c. All NaN if they are singular.

    This is the pseudoinverse, by Greville's recursion.
    """
    xp = lattice.__array_namespace__()
    result, regular = xp.zeros_like(lattice), True
    for c in np.flatnonzero(may_repeat(periodic)):
        scale = abs(lattice[..., c, None, :]).max(-1, keepdims=True)
        vector = lattice[..., c, None, :] / scale
        along = (result * vector).sum(-1, keepdims=True)
        across = vector - (along * lattice).sum(-2, keepdims=True)
        square = (across * across).sum(-1, keepdims=True)
        is_absent = (scale == 0) & (periodic[c] is None)
        regular &= (square > LEAST_SQUARED_SINE) | is_absent
        own = np.arange(len(periodic))[:, None] == c
        result += xp.where(is_absent, 0, xp.where(own, 1 / scale, -along) * (across / square))
    return xp.where(regular, result, np.nan)


def wrap(points: Array, lattice: Array, duals: Array) -> tuple[Array, Array]:
    """The points' images in the cell or its overhang, and the shifts that were taken off them.

    A point that cannot be placed becomes NaN. One that is there already keeps its bits. The
    lattice and its dual are (..., rows, d, d), for each point or one for all.
    """
    inside, lattice = jax.lax.stop_gradient((points, lattice))
    inverse, wraps = duals.mT, jnp.zeros_like(inside)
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


def dual_lengths(lattice: Any, periodic: Flags, metric: str) -> Any:
    """The most cells along each lattice vector that a displacement of length 1 can span."""
    return _lengths(dual(lattice, periodic), {"cityblock": np.inf, "chebyshev": 1}.get(metric, 2))


@np.errstate(all="ignore")
def reaches_within(lattice: Any, periodic: Flags, metric: str, radius: Any) -> Any:
    """The greatest shift along each vector that can bring two points of the cell within a radius.

    `radius` is (..., 1). All are -1 for a singular lattice, a negative radius or too many images.
    """
    length = radius**0.5 if metric == "sqeuclidean" else radius
    return _reaches(
        length * dual_lengths(lattice, periodic, metric), _repeats(lattice, periodic), radius >= 0
    )


@np.errstate(all="ignore")
def reaches_of_nearest(lattice: Any, periodic: Flags, metric: str) -> Any:
    """Likewise, for the nearest image of any point."""
    xp, gains = lattice.__array_namespace__(), dual_lengths(lattice, periodic, metric)
    lengths = _lengths(lattice, {"cityblock": 1, "chebyshev": np.inf}.get(metric, 2))
    repeats = _repeats(lattice, periodic)
    # Rounding each coordinate gives an image that is no farther than this.
    spans = lengths.sum(-1, keepdims=True) / 2 * gains
    if metric.endswith("euclidean"):  # The nearest is at most half way along any lattice vector.
        inverse, each = dual(lattice, periodic), lengths[..., None, :, None]
        products = (inverse[..., :, None, :] * each) * (inverse[..., None, :, :] * each)
        spans = xp.minimum(spans, abs(products.sum(-1)).sum(-1) / 2)
    else:  # Unless all axes repeat, going along the lattice may pay without limit.
        spans = xp.where(repeats.all(-1, keepdims=True), spans, np.inf)
    return _reaches(xp.where(is_upright(lattice)[..., None], 0.5 + 0 * gains, spans), repeats, True)


def is_upright(lattice: Any) -> Any:
    """Whether each vector lies along an axis."""
    return ((lattice != 0).sum(-1) <= 1).all(-1)


def _reaches(spans: Any, repeats: Any, usable: Any) -> Any:
    xp = spans.__array_namespace__()
    reaches = xp.where(repeats, xp.floor(spans * (1 + _MARGIN) + _WIDTH), 0)
    usable = usable & ((2 * reaches + 1).prod(-1, keepdims=True) <= MOST_IMAGES)
    return xp.where(usable, reaches, -1).astype(np.int32)
