"""radius_neighbors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops15._core import arguments, entry
from jaxops15._pairs.boxes.lattice import Box, Periodic
from jaxops15._pairs.choice import SegmentIds
from jaxops15._pairs.neighbours import BruteForce
from jaxops15._pairs.spec import Metric, Spec
from jaxops15._pairs.within import Within
from jaxops15._space import capacity, knn, search
from jaxops15._space import request as requests
from jaxops15._space import space as spaces
from jaxops15._space.index import Index
from jaxops15._space.request import Request
from jaxops15._space.tree import Tree


class RadiusNeighbors(NamedTuple):
    """What `radius_neighbors` returns, the nearest first.

    Attributes:
        distances: Shape (..., n, max_neighbors). Padding is inf.
        indices: Likewise. Padding is m.
        shifts: Shape (..., n, max_neighbors, d), int32: how many of each lattice vector to add.
        counts: Shape (..., n): how many neighbours there are, listed or not.
    """

    distances: Array
    indices: Array
    shifts: Array
    counts: Array


jax.export.register_namedtuple_serialization(
    RadiusNeighbors, serialized_name="jaxops15.RadiusNeighbors"
)


def radius_neighbors(
    queries: ArrayLike,
    points: ArrayLike | Tree | Index,
    radius: ArrayLike,
    max_neighbors: int,
    *,
    point_radius: ArrayLike | None = None,
    query_where: ArrayLike | None = None,
    exclude_self: bool = False,
    exclude: ArrayLike | None = None,
    segment_ids: SegmentIds | None = None,
    box: Box | None = None,
    periodic: Periodic = True,
    where: ArrayLike | None = None,
    p: float = 2.0,
    metric: Metric | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> RadiusNeighbors:
    """The points at a distance of at most `radius` from each query, and how many they are.

    Like `scipy.spatial.KDTree.query_ball_point`, with static shapes. In a periodic box, every image
    of a point counts, at the displacement `points[j] - queries[i] + shifts @ box`. It takes any of
    `knn`'s metrics, but a box or a tree only with those that a tree serves.

    The distances are differentiable. A traced radius or box that cannot be used gives counts of -1.

    Args:
        queries: Shape (..., n, d).
        points: Shape (..., m, d), or what `build_tree` or `build_index` made of them.
        radius: One number, or (..., n) with one for each query. It may be traced.
        max_neighbors: A static integer. Where there are more, the nearest are kept. 0 only counts.
        point_radius: One number, or (..., m). A pair then counts up to the sum of both radii.
        query_where: Boolean, (..., n): the queries that have neighbours at all.
        exclude_self: Leaves out point i's unshifted image for query i. It needs n = m.
        exclude: As in `knn`, and so is `segment_ids`. In a box, it leaves out the nearest image.
        box: As in `build_tree`, and so are `periodic` and `where`.

    >>> x = jnp.array([[0.0], [1.0], [5.0]])
    >>> found = jaxops15.radius_neighbors(x, x, 1.5, 2, exclude_self=True, box=6.5)
    >>> found.indices.tolist(), found.distances[0].tolist(), found.counts.tolist()
    ([[1, 2], [0, 3], [0, 3]], [1.0, 1.5], [2, 1, 1])
    """
    name = "radius_neighbors"
    k = capacity.read(name, "max_neighbors", max_neighbors)
    w, V, VI = (entry.from_host(name, *a, True) for a in {"w": w, "V": V, "VI": VI}.items())
    queries, tree, ids = requests.read_points(
        name, queries, points, box, periodic, where, segment_ids
    )
    spec, parameter = knn.read_metric(name, queries, tree, p, metric, dtype, w, V, VI)
    options = {"exclude_self": exclude_self, "exclude": exclude}
    request = requests.read(
        spec, queries, tree, ids, query_where, radius=radius, point_radius=point_radius, **options
    )
    if not requests.takes_tree(spec, parameter, tree):
        given = queries, tree.points, request.whole_choice, tree.rounded
        return _by_brute_force(spec, k, parameter, *given)
    requests.require_few_images(spec, request)
    return _by_tree(spec, k, request)


@jax.jit(static_argnums=(0, 1))
def _by_tree(spec: Spec, k: int, request: Request) -> RadiusNeighbors:
    space = spaces.prepare(spec, request)
    distances, indices, shifts, counts = search.neighbours(space, "within", k)
    if (spoilt := space.choice.spoilt) is not None:
        indices = jnp.where(spoilt[..., None], space.tree.points.shape[-2], indices)
    return RadiusNeighbors(
        arguments.rounded(distances, space.dtype),
        indices,
        shifts if space.tree.periodic else no_shifts(indices, space.queries.shape[-1]),
        jnp.where(space.usable, counts, -1),
    )


def no_shifts(indices: Array, d: Any) -> Array:
    zeros = jnp.zeros_like(indices, jnp.int32)[..., None]
    return zeros + arguments.with_rank(jnp.zeros(d, jnp.int32), zeros.ndim)


@jax.jit(static_argnums=(0, 1))
def _by_brute_force(
    spec: Spec, k: int, parameter: Any, queries: Any, *given: Any
) -> RadiusNeighbors:
    among = BruteForce(spec, parameter, queries, *given)
    listed = k if jax.export.is_symbolic_dim(among.m) else min(k, among.m)
    found, counts = Within(among).neighbours(listed)
    padding = [(0, 0)] * counts.ndim + [(0, k - listed)]
    distances, indices = (
        jnp.pad(a, padding, constant_values=missing)
        for a, missing in zip(found, (jnp.inf, among.m), strict=True)
    )
    distances = arguments.rounded(jnp.where(counts[..., None] < 0, jnp.nan, distances), among.dtype)
    return RadiusNeighbors(distances, indices, no_shifts(indices, queries.shape[-1]), counts)
