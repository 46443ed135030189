"""pair_displacements."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, entry
from jaxops15._pairs import operands, segments, shapes
from jaxops15._pairs.boxes import cells, lattice
from jaxops15._pairs.boxes.lattice import Box
from jaxops15._pairs.choice import as_segments
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import images
from jaxops15._space import request as requests
from jaxops15._space.index import Index
from jaxops15._space.pairs import RadiusPairs
from jaxops15._space.points import Points
from jaxops15._space.tree import Tree

_SPEC = Spec("pair_displacements", "euclidean", 2.0, None)
_NAME = _SPEC.function


def pair_displacements(
    points: ArrayLike | Tree | Index,
    pairs: RadiusPairs,
    *,
    box: Box | None = None,
    segment_ids: ArrayLike | None = None,
    fill_value: ArrayLike = 1.0,
) -> Array:
    """`points[j] - points[i] + shifts @ box` for each of `radius_pairs`' pairs.

    It is differentiable in the points and the box, which may have moved since the list was made.
    The list's padding gets `fill_value` in every coordinate, and passes no gradient. That is not 0,
    so a length, its reciprocal and their derivatives are finite there. `jax.ops.segment_sum` over
    `pairs.i` then drops the padding, since its index is m.

    A pair that is shifted but has no box gets NaN.

    Args:
        points: Shape (..., m, d), or a `Tree`, which brings its own box and segments.
        pairs: What `radius_pairs` returned.
        box: As it was given there, and so is `segment_ids`. The shifts say which vectors repeat.

    Returns:
        An array of shape (..., max_pairs, d).

    >>> x = jnp.array([[0.0], [1.0], [5.0]])
    >>> pairs = jaxops15.radius_pairs(x, 1.5, 3, half=True, box=6.5)
    >>> jaxops15.pair_displacements(x, pairs, box=6.5, fill_value=9.0).ravel()
    Array([ 1. , -1.5,  9. ], dtype=float32)
    """
    if not isinstance(pairs, tuple) or len(pairs) != len(RadiusPairs._fields):
        raise TypeError(
            f"{_NAME}: pairs must be what radius_pairs returned, not {type(pairs).__name__}."
        )
    _, given, _ = requests.read_points(_NAME, None, points, None, True, None, segment_ids)
    if isinstance(points, Tree) and box is not None:
        raise ValueError(f"{_NAME}: a tree brings its own box. Pass it to build_tree.")
    if box is not None:
        box = lattice.read_box(_NAME, box, given.points.shape[-1], given.segments is not None)
        given = given.but(lattice=box, has_boxes=np.ndim(box) == 3)
    lists = (entry.from_host(_NAME, "pairs", a) for a in pairs[:3])
    fill_value = entry.from_host(_NAME, "fill_value", fill_value)
    return _displacements(
        given.but(nodes=None, cell=None, inside=None, wraps=None), *lists, fill_value
    )


@jax.jit
def _displacements(given: Points, i: Array, j: Array, shifts: Array, fill_value: Any) -> Array:
    (points,) = shapes.as_rows(_SPEC, points=given.points).values()
    call, dtype = operands.result_type(_SPEC, [points], 1)
    (m, d), compute = points.shape[-2:], call.unrounded().dtype
    if not i.ndim or i.shape != j.shape or shifts.shape != (*i.shape, d):
        raise ValueError(
            f"{_NAME}: pairs of shapes {i.shape}, {j.shape} and {shifts.shape} are no list for "
            f"points of shape {points.shape}."
        )
    named = {
        "points": ("md", points.astype(compute)),
        "i": ("n", i),
        "j": ("n", j),
        "shifts": ("nd", shifts),
    }
    if given.lattice is not None:
        vectors = lattice.as_matrix(jnp.asarray(given.lattice).astype(compute), d)
        named["box"] = "gcd", vectors if given.has_boxes else vectors[..., None, :, :]
    if given.has_boxes:
        ids = shapes.per_row(_NAME, "segment_ids", given.segments, "points", points)
        named["segment_ids"] = "m", as_segments(ids)
    arrays = shapes.aligned(_SPEC, named)
    points, i, j, shifts = (arrays[name] for name in ("points", "i", "j", "shifts"))
    rank = points.ndim - 2

    vectors = arrays.get("box", jnp.full((*(1,) * (rank + 1), d, d), jnp.nan, compute))
    if given.has_boxes:
        ids = segments.take(arrays["segment_ids"], i, rank)
        has_box = (ids >= 0) & (ids < vectors.shape[-3])
        vectors = jnp.where(has_box[..., None, None], cells.of_rows(vectors, ids), jnp.nan)
    vectors = jnp.where(shifts[..., None] == 0, 0, vectors)
    first, second = (segments.take(points, a, rank) for a in (i, j))
    ends = images.displacement(first, second, shifts, vectors)
    ends = jnp.where(jnp.isnan(vectors).any((-2, -1))[..., None], jnp.nan, ends)
    is_pair = (i < m) & (j < m)
    return arguments.rounded(
        jnp.where(is_pair[..., None], ends, jnp.asarray(fill_value).astype(compute)), dtype
    )
