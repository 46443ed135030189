"""The nearest image of a point, and distances to it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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
# It makes up for rounding, in a bound on how many cells away the nearest image can be.
_SLACK = 1.001


class Finder(NamedTuple):
    """What finds the nearest images in some cells. Its arrays have the same leading dimensions.

    Attributes:
        gains: (d): the most cells along each vector that a length of 1 can span.
        reaches: (d): how many cells from the rounded displacement it is worth looking.
    """

    vectors: Array
    duals: Array
    gains: Array
    reaches: Array

    @staticmethod
    def of(vectors: Array, periodic: Flags, metric: str, reaches: Array) -> "Finder":
        """Images beyond the given reaches are of no interest."""
        vectors = jax.lax.stop_gradient(vectors)
        enough = lattice.reaches_of_nearest(vectors, periodic, metric)
        reaches = jnp.where(enough < 0, reaches, jnp.minimum(reaches, enough))
        reaches = jnp.where(lattice.is_upright(vectors)[..., None], 0, reaches)
        gains = lattice.dual_lengths(vectors, periodic, metric)
        return Finder(vectors, lattice.dual(vectors, periodic), gains, reaches)

    def rounded(self, ends: Array) -> Array:
        """The shifts that round displacements (..., d), which will do if the cells are upright."""
        return -jnp.round(images.combined(ends, self.duals.mT))

    def shifts(self, ends: Array, metric: str, signs: Any = 1) -> Array:
        """Those that make displacements (..., d) between points of the cell shortest, as reals.

        Opposite displacements get opposite shifts, even in a tie, if their `signs` (...) are
        opposite. Each axis has an array of its own here, since XLA is slow along a short one.
        """
        axes, unit = range(ends.shape[-1]), self.gains.max(-1)

        def moved(origin: Sequence[Array], shifts: Sequence[Array]) -> list[Array]:
            return [
                origin[c] + sum(shifts[a] * self.vectors[..., a, c] for a in axes) for c in axes
            ]

        def length(vector: Sequence[Array]) -> Array:
            sizes = [abs(a * unit) for a in vector]
            if metric.endswith("euclidean"):
                return jnp.sqrt(sum(a * a for a in sizes))
            return functools.reduce(jnp.add if metric == "cityblock" else jnp.maximum, sizes)

        given = [ends[..., c] for c in axes]
        fractions = [sum(given[c] * self.duals[..., a, c] for c in axes) for a in axes]
        guess = [-jnp.round(a) for a in fractions]
        rounded = moved(given, guess)
        rounded_length = length(rounded)

        def doubt(a: int) -> Array:
            span = rounded_length * (self.gains[..., a] / unit) + abs(fractions[a] + guess[a])
            cells = jnp.minimum(span * _SLACK, self.reaches[..., a].astype(span.dtype))
            return jnp.where(cells > 0, cells, 0).max(initial=0).astype(jnp.int32)

        # Most often these are 0, and no other image is tried.
        reaches = jnp.stack([*map(doubt, axes)])

        def offsets(number: Array) -> list[Array]:
            """All cells try the same ones, but for their vectors that have no others."""
            own = images.shift_of(number[..., None], arguments.with_rank(reaches, number.ndim + 1))
            return [
                jnp.where(self.reaches[..., a] > 0, signs * own[..., a].astype(ends.dtype), 0)
                for a in axes
            ]

        def step(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            found = length(moved(rounded, offsets(number)))
            return jnp.where(found < best[1], number, best[0]), jnp.minimum(found, best[1])

        def improved() -> Array:
            start = jnp.full_like(rounded_length, count // 2, jnp.int32), rounded_length
            numbers = jax.lax.fori_loop(jnp.int32(0), count, step, start)[0]
            return jnp.stack([a + b for a, b in zip(guess, offsets(numbers), strict=True)], -1)

        count = images.count(reaches)
        return jax.lax.cond(count > 1, improved, lambda: jnp.stack(guess, -1))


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


class _Static(NamedTuple):
    """What is known of a call before tracing."""

    spec: Spec
    periodic: Flags
    sheared: bool
    upright: bool
    paired: bool


def distances(spec: Spec, boxes: Boxes, x1: Any, x2: Any, paired: bool = False) -> Array:
    """From each row of x1 to each of x2, or to the matching one."""
    box, periodic, _ = boxes
    upright = np.ndim(box) < 2 or (
        arguments.is_at_hand(box) and bool(lattice.is_upright(lattice.on_host(box, periodic)))
    )
    return _distances(
        _Static(spec, periodic, cells.may_be_sheared(boxes), upright, paired), box, x1, x2
    )


@jax.jit(static_argnums=0)
def _distances(static: _Static, box: Any, x1: Any, x2: Any) -> Array:
    spec, periodic, sheared, upright, paired = static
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
        vectors, *parts = (jnp.expand_dims(a, x1.ndim - 1) for a in (vectors, *own))
        measure = functools.partial(to_nearest, call, upright, vectors, Finder(*parts))
        if paired:
            return measure(x1[..., None, :], x2[..., None, :])[..., 0]
        return scan(measure, x1, x2)[..., 0]

    sides = (in_cell(a.astype(call.dtype)) for a in (x1, x2))
    found = mesh_axes.per_batch(
        local, "nd,md,udd,udd,udd,ud,ud->nm", *sides, cell.vectors, *finder, splittable="nm"
    )
    return arguments.rounded(found[..., 0, 0] if paired else found, dtype)


def to_nearest(
    call: Call, upright: bool, vectors: Array, finder: Finder, a: Array, b: Array
) -> Array:
    """(..., 1). It is rounded as a search rounds it."""
    ends, metric = jax.lax.stop_gradient(b - a), dict(call.attributes)["metric"]
    shifts = finder.rounded(ends) if upright else finder.shifts(ends, metric)
    ends = images.displacement(a, b, jnp.where(shifts == shifts, shifts, 0), vectors)[..., None, :]
    origin = jnp.zeros((*(1,) * (ends.ndim - 1), ends.shape[-1]), ends.dtype)
    return kernels.paired(ends, origin, call=call)[..., 0]
