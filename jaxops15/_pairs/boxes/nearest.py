"""The nearest image of a point, and distances to it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, autodiff, mesh_axes
from jaxops15._core.signature import Call
from jaxops15._jit.steps import MOST_AXES
from jaxops15._pairs import kernels, operands, shapes
from jaxops15._pairs.boxes import cells, lattice
from jaxops15._pairs.boxes.lattice import Box, Boxes, Flags, Periodic
from jaxops15._pairs.scan import scan
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import images

METRICS = "euclidean", "sqeuclidean", "cityblock", "chebyshev"
# An image within half the cell's least height is the nearest. This leaves some room for rounding.
_SURELY_NEAREST = 0.49


class Finder(NamedTuple):
    """What finds the nearest images in some cells. Its arrays have the same leading dimensions.

    Attributes:
        gain: (1): one over the cell's least height.
        reaches: The images that are tried if rounding leaves a doubt.
    """

    vectors: Array
    duals: Array
    gain: Array
    reaches: Array

    @staticmethod
    def of(vectors: Array, periodic: Flags, metric: str, reaches: Array) -> "Finder":
        vectors = jax.lax.stop_gradient(vectors)
        gain = lattice.dual_lengths(vectors, periodic, metric).max(-1, keepdims=True)
        return Finder(vectors, lattice.dual(vectors, periodic), gain, reaches)

    def shifts(self, ends: Array, metric: str, signs: Any = 1) -> Array:
        """Those that make displacements (..., d) between points of the cell shortest, as reals.

        Opposite displacements get opposite shifts, even in a tie, if their `signs` are opposite.
        """
        order = {"cityblock": 1, "chebyshev": jnp.inf}.get(metric, 2)

        def length(shifts: Array) -> Array:
            moved = (ends + images.combined(shifts, self.vectors)) * self.gain
            return jnp.linalg.norm(moved, order, axis=-1, keepdims=True)

        guess = -jnp.round(images.combined(ends, self.duals.mT))
        doubted = (length(guess) >= _SURELY_NEAREST) & ~lattice.is_upright(self.vectors)[..., None]

        def step(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            shifts = (signs * images.shift_of(number, self.reaches)).astype(ends.dtype)
            wins = doubted & ((found := length(shifts)) < best[1])
            return jnp.where(wins, shifts, best[0]), jnp.where(wins, found, best[1])

        count = jnp.where(doubted[..., 0], images.count(self.reaches), 0).max(initial=0)
        return jax.lax.fori_loop(jnp.int32(0), count, step, (guess, length(guess)))[0]


def require_metric(spec: Spec, parameter: Any) -> None:
    if spec.metric not in METRICS or parameter is not None:
        raise ValueError(
            f"{spec.function}: a tree or a box needs one of the metrics {', '.join(METRICS)}"
            ", without w. To weight the axes, scale the points and the box."
        )


def serves(d: Any) -> bool:
    return not jax.export.is_symbolic_dim(d) and 1 <= d <= MOST_AXES


def require_dimensions(function: str, d: Any) -> None:
    if not serves(d):
        raise ValueError(
            f"{function}: trees and boxes are for 1 to {MOST_AXES} dimensions, not {d}. Without "
            "them, all functions take more."
        )


def read(
    spec: Spec, parameter: Any, rows: Any, box: Box | None, periodic: Periodic
) -> Boxes | None:
    """For the distance functions. None if nothing is periodic."""
    if box is None and periodic is True:
        return None
    (rows,) = shapes.as_rows(spec, 1, rows=rows).values()
    boxes = lattice.read(spec.function, box, periodic, rows.shape[-1])
    if not boxes.periodic:
        return None
    require_metric(spec, parameter)
    require_dimensions(spec.function, rows.shape[-1])
    cells.require_few_images(spec, boxes, None)
    return boxes


def distances(spec: Spec, boxes: Boxes, x1: Any, x2: Any, paired: bool = False) -> Array:
    """From each row of x1 to each of x2, or to the matching one."""
    return _distances(
        spec, boxes.periodic, cells.may_be_sheared(boxes), paired, boxes.vectors, x1, x2
    )


@jax.jit(static_argnums=(0, 1, 2, 3))
def _distances(
    spec: Spec, periodic: Flags, sheared: bool, paired: bool, box: Any, x1: Any, x2: Any
) -> Array:
    rows = shapes.as_rows(spec, 1 if paired else 2, x1=x1, x2=x2)
    if paired:
        leading = {name: a.shape[:-1] for name, a in rows.items()}
        arguments.require_broadcastable(spec.function, "leading shape", leading)
        rows = {name: a[..., None, :] for name, a in rows.items()}
    x1, x2, _, call, dtype, _ = operands.prepare(spec, rows, None)
    call = call.unrounded()
    cell = cells.of_boxes(Boxes(box, periodic), sheared, call.dtype, x1.ndim - 2)[1]
    reaches = cells.reaches(jax.lax.stop_gradient(cell), periodic, spec.metric, None)
    finder = Finder.of(cell.vectors, periodic, spec.metric, reaches)

    def in_cell(given: Array) -> Array:
        inside, wraps = lattice.wrap(given, finder.vectors, finder.duals)
        moved = given - images.combined(wraps.astype(call.dtype), cell.vectors)
        return autodiff.with_derivatives(jnp.where(reaches >= 0, inside, jnp.nan), moved)

    def local(x1: Array, x2: Array, vectors: Array, *own: Array) -> Array:
        vectors, *own = (
            a[..., None, :, :] if a.ndim > x1.ndim else a[..., None, :] for a in (vectors, *own)
        )
        measure = functools.partial(_to_nearest, call, vectors, Finder(*own))
        if paired:
            return measure(x1[..., None, :], x2[..., None, :])[..., 0]
        return scan(measure, x1, x2)[..., 0]

    sides = (in_cell(a.astype(call.dtype)) for a in (x1, x2))
    found = mesh_axes.per_batch(
        local, "nd,md,udd,udd,udd,uu,ud->nm", *sides, cell.vectors, *finder, splittable="nm"
    )
    return arguments.rounded(found[..., 0, 0] if paired else found, dtype)


def _to_nearest(call: Call, vectors: Array, finder: Finder, a: Array, b: Array) -> Array:
    """(..., 1). It is rounded as a search rounds it."""
    shifts = finder.shifts(jax.lax.stop_gradient(b - a), dict(call.attributes)["metric"])
    ends = images.displacement(a, b, jnp.where(shifts == shifts, shifts, 0), vectors)[..., None, :]
    origin = jnp.zeros((*(1,) * (ends.ndim - 1), ends.shape[-1]), ends.dtype)
    return kernels.paired(ends, origin, call=call)[..., 0]
