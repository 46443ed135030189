"""radius_neighbors and radius_pairs."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops15._core import arguments, entry, mesh_axes
from jaxops15._core.signature import Call
from jaxops15._pairs import radii
from jaxops15._pairs.neighbours import brute_force
from jaxops15._pairs.spec import Metric, Spec
from jaxops15._pairs.tree import columns, kernels
from jaxops15._rows.scans import cumsum
from jaxops15._space import capacity, knn, search
from jaxops15._space import space as spaces
from jaxops15._space import tree as trees
from jaxops15._space.lattice import Box, Periodic
from jaxops15._space.points import Points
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


class RadiusPairs(NamedTuple):
    """What `radius_pairs` returns, ordered by i, then by j, and then by shift.

    Attributes:
        i: Shape (..., max_pairs). Padding is m.
        j: Likewise.
        shifts: Shape (..., max_pairs, d), int32: how many of each lattice vector to add to point j.
        count: Shape (...): how many pairs there are, listed or not.
    """

    i: Array
    j: Array
    shifts: Array
    count: Array  # type: ignore[assignment]


for _result in (RadiusNeighbors, RadiusPairs):
    jax.export.register_namedtuple_serialization(
        _result, serialized_name=f"jaxops15.{_result.__name__}"
    )


def _capacity(function: str, name: str, value: Any) -> int:
    if (value := arguments.static_integer(function, name, value)) < 0:
        raise ValueError(f"{function}: {name} must not be negative, but it is {value}.")
    return value


def radius_neighbors(
    queries: ArrayLike,
    points: ArrayLike | Tree,
    radius: ArrayLike,
    max_neighbors: int,
    *,
    query_where: ArrayLike | None = None,
    exclude_self: bool = False,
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
        points: Shape (..., m, d), or what `build_tree` made of them.
        radius: One number, which may be traced.
        max_neighbors: A static integer. Where there are more, the nearest are kept. 0 only counts.
        query_where: Boolean, (..., n): the queries that have neighbours at all.
        exclude_self: Leaves out point i's unshifted image for query i. It needs n = m.
        box: As in `build_tree`, and so are `periodic` and `where`.

    >>> x = jnp.array([[0.0], [1.0], [5.0]])
    >>> found = jaxops15.radius_neighbors(x, x, 1.5, 2, exclude_self=True, box=6.5)
    >>> found.indices.tolist(), found.distances[0].tolist(), found.counts.tolist()
    ([[1, 2], [0, 3], [0, 3]], [1.0, 1.5], [2, 1, 1])
    """
    name = "radius_neighbors"
    k = _capacity(name, "max_neighbors", max_neighbors)
    given = {"queries": queries, "query_where": query_where, "w": w, "V": V, "VI": VI}
    queries, query_where, w, V, VI = (entry.from_host(name, *a, True) for a in given.items())
    tree = trees.read(name, points, box, periodic, where)
    spec, parameter = knn.read_metric(name, queries, tree, p, metric, dtype, w, V, VI)
    radius = spaces.read_radius(spec, radius)
    if knn.by_tree(spec, parameter, tree, required=False):
        spaces.check_images(spec, tree, radius)
        static = spec, k, bool(exclude_self), spaces.is_mutual(queries, query_where, tree)
        return _by_tree(*static, queries, tree, radius, query_where)
    masks = tree.present, query_where
    return _by_brute_force(
        spec, k, bool(exclude_self), parameter, queries, tree.points, radius, *masks
    )


@jax.jit(static_argnums=(0, 1, 2, 3))
def _by_tree(
    spec: Spec,
    k: int,
    exclude_self: bool,
    mutual: bool,
    queries: Any,
    tree: Points,
    radius: Any,
    query_where: Any,
) -> RadiusNeighbors:
    space = spaces.prepare(spec, queries, tree, radius, query_where, mutual=mutual)
    excluded = space.excluded(spec.function, exclude_self)
    distances, indices, shifts, counts = search.neighbours(space, "within", k, excluded)
    return RadiusNeighbors(
        arguments.rounded(distances, space.dtype),
        indices,
        shifts if tree.periodic else _no_shifts(indices, space.queries.shape[-1]),
        jnp.where(space.usable, counts, -1),
    )


def _no_shifts(indices: Array, d: Any) -> Array:
    zeros = jnp.zeros_like(indices, jnp.int32)[..., None]
    return zeros + arguments.with_rank(jnp.zeros(d, jnp.int32), zeros.ndim)


@jax.jit(static_argnums=(0, 1, 2))
def _by_brute_force(
    spec: Spec,
    k: int,
    exclude_self: bool,
    parameter: Any,
    queries: Any,
    points: Any,
    radius: Any,
    *masks: Any,
) -> RadiusNeighbors:
    m, d = jnp.shape(points)[-2:]
    listed = k if jax.export.is_symbolic_dim(m) else min(k, m)
    found, dtype, counts = brute_force(
        spec, listed, exclude_self, parameter, queries, points, *masks, radius=radius
    )
    usable = spaces.allows(jnp.asarray(radius), spec.metric)
    radius = radii.widened(radius, dtype, found.distances.dtype)
    # The list has the last word, should another kernel have rounded a distance differently.
    near = (found.distances <= radius) & (found.indices < m)
    counts = jnp.where(near.all(-1), jnp.maximum(counts, listed), near.sum(-1, counts.dtype))
    padding = [(0, 0)] * counts.ndim + [(0, k - listed)]
    distances, indices = (
        jnp.pad(jnp.where(near, a, missing), padding, constant_values=missing)
        for a, missing in zip(found, (jnp.inf, m), strict=True)
    )
    distances = arguments.rounded(jnp.where(usable, distances, jnp.nan), dtype)
    return RadiusNeighbors(
        distances, indices, _no_shifts(indices, d), jnp.where(usable, counts, -1)
    )


def radius_pairs(
    points: ArrayLike | Tree,
    radius: ArrayLike,
    max_pairs: int | None = None,
    *,
    overflow: Literal["error", "truncate"] = "error",
    half: bool = False,
    box: Box | None = None,
    periodic: Periodic = True,
    where: ArrayLike | None = None,
) -> RadiusPairs:
    """All pairs of points at a Euclidean distance of at most `radius`, as a list of edges.

    Like ASE's `neighbor_list("ijS", ...)`, with static shapes. Every periodic image counts, except
    a point's own unshifted one. A pair's displacement is `points[j] - points[i] + shifts @ box`.

    The count stops at the greatest index. A traced radius or box that cannot be used makes it -1.

    Args:
        points: Shape (..., m, d) with d from 1 to 8, or what `build_tree` made of them.
        radius: One number, which may be traced.
        max_pairs: The length of the list, a static integer. 0 only counts. Outside `jit` and `vmap`
            it may be left out, and is then the greatest count.
        overflow: What happens if there are more pairs. "error" names the capacity that is needed:
            in a ValueError, or if the count is traced, when the program runs, for which a GPU waits
            for the count. "truncate" lists the first pairs.
        half: Lists each pair once: with i < j, or with i = j and a first nonzero shift above 0.
        box: As in `build_tree`, and so are `periodic` and `where`.

    >>> x = jnp.array([[0.0], [1.0], [5.0]])
    >>> i, j, shifts, count = jaxops15.radius_pairs(x, 1.5, 3, half=True, box=6.5)
    >>> i.tolist(), j.tolist(), shifts.ravel().tolist(), int(count)
    ([0, 0, 3], [1, 2, 3], [0, -1, 0], 2)
    """
    spec = Spec("radius_pairs", "euclidean", 2.0, None)
    k = None if max_pairs is None else _capacity(spec.function, "max_pairs", max_pairs)
    arguments.require_choice(spec.function, "overflow", overflow, ("error", "truncate"))
    radius = spaces.read_radius(spec, radius)
    tree = trees.read(spec.function, points, box, periodic, where)
    spaces.check_images(spec, tree, radius)
    counted = _count_pairs(spec, bool(half), tree, radius)
    if k is None:
        return _list_pairs(_room_for(counted.counts), False, counted)
    checks = overflow == "error" and k > 0
    if checks and arguments.is_at_hand(counted.counts):
        capacity.require(np.asarray(counted.counts).max(initial=0), k)
        checks = False
    return _list_pairs(k, checks, counted)


def _room_for(counts: Array) -> int:
    if not arguments.is_at_hand(counts):
        raise TypeError(
            "radius_pairs: max_pairs is needed under jit, vmap and scan, where the number of pairs "
            "is not known while tracing. Call it outside them for the count, and add some room."
        )
    if (needed := int(np.asarray(counts).max(initial=0))) == np.iinfo(counts.dtype).max:
        raise ValueError(
            f"radius_pairs: there are at least {needed} pairs, which is the most that "
            f"{counts.dtype} can count. Check the radius, or set jax_enable_x64."
        )
    return needed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Counted:
    """A search whose pairs have been counted, with the operands that `kernels.pairs` takes."""

    call: Call = dataclasses.field(metadata={"static": True})
    geometry: list[Array]
    searched: columns.Searched
    excluded: Array
    offsets: Array
    for_shifts: tuple[Array, ...]
    counts: Array


@jax.jit(static_argnums=(0, 1))
def _count_pairs(spec: Spec, half: bool, tree: Points, radius: Any) -> _Counted:
    space = spaces.prepare(spec, tree.points, tree, radius, tree.present, mutual=True)
    given = space.geometry, space.searched, space.excluded(spec.function, True)
    call = space.call.with_attributes(half=half)
    counts = columns.search(
        kernels.neighbours,
        *given,
        *space.for_shifts,
        call=call.with_attributes(k=0, search="within"),
    )[3]
    offsets = cumsum(
        jnp.pad(mesh_axes.gathered(counts), [(0, 0)] * (counts.ndim - 1) + [(1, 0)]), -1
    )
    overflows = cumsum(offsets < 0, -1) > 0
    offsets = jnp.where(overflows, jnp.iinfo(offsets.dtype).max, offsets)
    totals = jnp.where(space.usable[..., 0], offsets[..., -1], -1)
    return _Counted(call, *given, offsets, space.for_shifts, totals)


@jax.jit(static_argnums=(0, 1))
def _list_pairs(k: int, checks: bool, counted: _Counted) -> RadiusPairs:
    offsets, counts = counted.offsets, counted.counts
    if checks:
        # The list and the count each depend on the check, so that using either keeps it. Where it
        # cannot raise, every pair goes beyond the end of the list.
        fits = capacity.fits(counts, k)
        offsets = jnp.where(fits, offsets, jnp.iinfo(offsets.dtype).max)
        counts = jnp.where(fits, counts, -1)
    i, j, shifts = columns.search(
        kernels.pairs,
        counted.geometry,
        counted.searched,
        counted.excluded,
        offsets,
        *counted.for_shifts,
        call=counted.call.with_attributes(k=k),
    )
    shifts = shifts if counted.for_shifts else _no_shifts(i, counted.geometry[0].shape[-1])
    return RadiusPairs(i, j, shifts, counts)
