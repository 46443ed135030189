"""farthest_points."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, mesh_axes
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Signature
from jaxops15._pairs import choice, operands, shapes
from jaxops15._pairs import kernels as distances
from jaxops15._pairs.boxes import cells, nearest
from jaxops15._pairs.boxes.lattice import Box, Periodic
from jaxops15._pairs.boxes.nearest import Finder
from jaxops15._pairs.scan import broadcasting
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import kernels, reference
from jaxops15._rows.scans import cumsum
from jaxops15._rows.searching import search_rows
from jaxops15._rows.selection import argmax
from jaxops15._rows.sorting import argsort
from jaxops15._space import capacity
from jaxops15._space import request as requests
from jaxops15._space import space as spaces
from jaxops15._space import tree as trees
from jaxops15._space.index import Index
from jaxops15._space.request import Request
from jaxops15._space.tree import Tree

_SPEC = Spec("farthest_points", "euclidean", 2.0, None)
_NAME = _SPEC.function


def farthest_points(
    points: ArrayLike | Tree | Index,
    k: int,
    *,
    start: ArrayLike = 0,
    segment_ids: ArrayLike | None = None,
    num_segments: int | None = None,
    box: Box | None = None,
    periodic: Periodic = True,
    where: ArrayLike | None = None,
) -> Array:
    """The indices of k points, each as far as can be from all those before it.

    This is exact farthest-point sampling, by Euclidean distance. Ties go to the lower index, no
    index is repeated, and points with NaN come last. Places for which no point is left hold m.

    The result has shape (..., k), or with segments (..., num_segments, k). A traced `start` or box
    that cannot be used makes it -1.

    Args:
        points: Shape (..., m, d), or what `build_tree` or `build_index` made of them.
        k: A static integer.
        start: The first sample's index, or an array with one for each row of the result. With
            segments it counts a segment's own rows, and wraps around. If that point is masked, the
            next one that is not comes first.
        segment_ids: Integers (..., m), as in `knn`. Each segment gets its own k samples.
        num_segments: As in `pair_histogram`.
        box: As in `build_tree`, and so are `periodic` and `where`. The nearest image counts.

    >>> jaxops15.farthest_points(jnp.array([[0.0], [1.0], [9.0], [4.0]]), 5)
    Array([0, 2, 3, 1, 4], dtype=int32)
    """
    k = capacity.read(_NAME, "k", k)
    request = requests.read_cloud(_SPEC, points, box, periodic, where, segment_ids)
    count = choice.count_segments(_NAME, num_segments, request.tree.segments)
    start = _read_start(start, request.tree.points.shape[-2])
    if takes_tree := requests.takes_tree(_SPEC, None, request.tree):
        requests.require_few_images(_SPEC, request)
    return _farthest(k, count, takes_tree, request, start)


def _read_start(start: Any, m: Any) -> Any:
    start = arguments.from_nested(_NAME, "start", start)
    if start is None or not jnp.issubdtype(jnp.result_type(start), jnp.integer):
        raise TypeError(f"{_NAME}: start must be an index, or an array of them, not {start!r}.")
    if arguments.is_at_hand(start) and not jax.export.is_symbolic_dim(m):
        values = np.asarray(jax.device_get(start))
        for index in values[(values < 0) | (values >= max(m, 1))]:
            raise ValueError(f"{_NAME}: start is {index}, which is no index of the {m} points.")
    return start


@jax.jit(static_argnums=(0, 1, 2))
def _farthest(k: int, count: int | None, takes_tree: bool, request: Request, start: Any) -> Array:
    request = jax.lax.stop_gradient(request)
    (points,) = shapes.as_rows(_SPEC, points=request.queries).values()
    m, segments = points.shape[-2], 1 if count is None else count
    start = jnp.asarray(start)[..., None] if count is None else jnp.atleast_1d(start)
    if start.shape[-1] not in (1, segments):
        raise ValueError(
            f"{_NAME}: start must be one index, or one for each of the {count} segments, but its "
            f"shape is {start.shape}."
        )
    chosen = request.whole_choice.checked(_SPEC, {"queries": points, "points": points})
    arrays = shapes.aligned(
        _SPEC, {"points": ("md", points), "start": ("s", start)} | chosen.named()
    )
    points, start, chosen = arrays["points"], arrays["start"].astype(int), chosen.taken_from(arrays)

    ids = kernels.one_segment(points) if chosen.point_segments is None else chosen.point_segments
    firsts = jnp.broadcast_to(start, (*start.shape[:-1], segments))
    if chosen.where is not None:

        def local(*arrays: Array) -> Array:
            return broadcasting(_firsts, arrays, start.ndim - 1)

        firsts = mesh_axes.per_batch(local, "s,m,m->s", firsts, ids, chosen.where)
        ids = jnp.where(chosen.where, ids, -1)

    spoilt = (start < 0) | (start >= jnp.maximum(jnp.asarray(m), 1))
    if takes_tree:
        space = spaces.prepare(_SPEC, request.but(queries=points))
        search = space._replace(tree=trees.refreshed(space.tree)).search
        call = space.call.but(attributes=()).with_attributes(k=k, has_box=bool(space.tree.periodic))
        found = (
            search.but(queries=search.points, query_segments=ids)
            .by_tree()
            .search(_IN_SPACE, firsts, call=call)
        )
        numbers = arguments.with_rank(jnp.arange(segments, dtype=jnp.int32), start.ndim)
        spoilt |= ~space.is_usable(numbers) & (firsts < jnp.asarray(m))
    else:
        call = operands.result_type(_SPEC, [points], 1)[0].unrounded().with_attributes(k=k)
        found = _AMONG_ALL(points.astype(call.dtype), ids, firsts, call=call)
    found = jnp.where(spoilt[..., None], -1, found)
    return found[..., 0, :] if count is None else found


def _firsts(start: Array, ids: Array, present: Array) -> Array:
    """Of each segment: the first point that is present from its row `start` on, around its end."""
    m, numbers = present.shape[0], jnp.arange(len(start) + 1, dtype=jnp.int32)
    order = argsort(ids) if ids.shape == present.shape else jnp.arange(m)
    ends = search_rows(jnp.broadcast_to(ids, m)[order], numbers, "left")
    starts = ends[:-1] + start.astype(jnp.int32) % jnp.maximum(jnp.diff(ends), 1)
    # How many points are present ahead of each place.
    ahead = cumsum(jnp.pad(present[order], (1, 0)).astype(jnp.int32))
    least, wanted, end = ahead[ends[:-1]], ahead[starts], ahead[ends[1:]]
    places = search_rows(ahead[1:], jnp.where(wanted < end, wanted, least), "right")
    return jnp.where(least < end, jnp.pad(order, (0, 1))[places], m)


def _by_steps(
    measure: Callable[[Array, Array], Array], points: Array, ids: Array, firsts: Array, k: int
) -> Array:
    """Each step measures all points, each against the latest sample of its segment.

    Masked points have a negative id.
    """
    (m, _), (segments,), index = points.shape, firsts.shape, firsts.dtype
    if 0 in (m, segments, k):
        return jnp.full((segments, k), m, index)
    # A point's gap is its distance to the nearest sample.
    gaps = jnp.where(jnp.isnan(points).any(-1), -1, jnp.full(m, jnp.inf, points.dtype))
    gaps = jnp.where((ids >= 0) & (ids < segments), gaps, -jnp.inf)
    own = (
        jnp.zeros(1, jnp.int32) if segments == 1 else jnp.broadcast_to(ids, m).clip(0, segments - 1)
    )

    def widest(gaps: Array) -> Array:
        if segments == 1:
            lowest = argmax(gaps)[None].astype(index)
            return jnp.where(gaps[lowest] > -jnp.inf, lowest, m)
        is_widest = (gaps == jax.ops.segment_max(gaps, own, segments)[own]) & (gaps > -jnp.inf)
        return (
            jnp.full(segments, m, index)
            .at[own]
            .min(jnp.where(is_widest, jnp.arange(m, dtype=index), m))
        )

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        gaps, latest = state
        found = measure(points, points.at[latest[own]].get(mode="clip"))
        gaps = jnp.where(found < gaps, found, gaps).at[latest].set(-jnp.inf, mode="drop")
        return (gaps, widest(gaps)), latest

    firsts = jnp.where((firsts >= 0) & (firsts < jnp.asarray(m)), firsts, m)
    return jax.lax.scan(step, (gaps, firsts), length=k)[1].T


@reference.batched
def _of_space(*operands: Array, k: int, has_box: bool) -> Array:
    space, (firsts,) = reference.Space.ahead_of(operands)
    points, ids = space.queries, space.query_segments
    if not has_box:
        return _by_steps(distances.apart, points, ids, firsts, k)
    boxes = Finder.of(space.lattice, (None,) * points.shape[1], "euclidean", space.reaches)
    finder = cells.of_rows(boxes, ids)

    def measure(a: Array, b: Array) -> Array:
        call = distances.euclidean(a.dtype)
        return nearest.to_nearest(call, False, finder.vectors, finder, a, b)[:, 0]

    return _by_steps(measure, points, ids, firsts, k)


# After a space, in which the queries are the points, come the segments' first samples.
_IN_SPACE = Kernel(
    "farthest_points",
    Signature(f"{kernels.SPACE},s->sk", indices=(0,), announces="limits"),
    _of_space,
    cpu=True,
)
# From the points, their segments and those.
_AMONG_ALL = Kernel(
    "farthest_among_all",
    Signature("md,m,s->sk", indices=(0,)),
    reference.batched(functools.partial(_by_steps, distances.apart)),
)
