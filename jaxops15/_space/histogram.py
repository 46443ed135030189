"""pair_histogram."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, entry, mesh_axes, undefined
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call
from jaxops15._pairs import choice, radii, segments, shapes
from jaxops15._pairs.boxes.lattice import Box, Periodic
from jaxops15._pairs.choice import Choice, SegmentIds
from jaxops15._pairs.neighbours import BruteForce
from jaxops15._pairs.scan import broadcasting
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import kernels
from jaxops15._space import request as requests
from jaxops15._space import space as spaces
from jaxops15._space import tally
from jaxops15._space import tree as trees
from jaxops15._space.index import Index
from jaxops15._space.points import Points
from jaxops15._space.request import Request
from jaxops15._space.tree import Tree

_SPEC = Spec("pair_histogram", "euclidean", 2.0, None)
_NAME = _SPEC.function


def pair_histogram(
    queries: ArrayLike,
    points: ArrayLike | Tree | Index,
    edges: ArrayLike | Sequence[float],
    *,
    weights: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    exclude_self: bool = False,
    exclude: ArrayLike | None = None,
    query_where: ArrayLike | None = None,
    segment_ids: SegmentIds | None = None,
    num_segments: int | None = None,
    box: Box | None = None,
    periodic: Periodic = True,
    where: ArrayLike | None = None,
) -> Array:
    """How many ordered pairs of a query and a point lie in each bin of Euclidean distance.

    It is `numpy.histogram(cdist(queries, points), edges)[0]`, but it makes no matrix and skips the
    pairs beyond the last edge. In a periodic box, every image of a point counts. The counts are
    exact until they are rounded to the result's dtype, which is that of the distances and weights.

    The result has shape (..., bins), or with segments (..., num_segments, bins). Traced edges or a
    traced box that cannot be used make it NaN.

    Args:
        queries: Shape (..., n, d).
        points: Shape (..., m, d), or what `build_tree` or `build_index` made of them.
        edges: A vector that increases. A bin has its lower edge, and the last has both of its.
        weights: `(for_queries, for_points)`, of shapes (..., n) and (..., m), or None for ones. A
            pair then counts as the product of its two. Only these are differentiable.
        exclude_self: As in `radius_neighbors`, and so are `exclude` and the options after it.
        num_segments: As in `jax.ops.segment_sum`: it is needed if the ids are traced, and pairs
            whose id is not below it are dropped.

    >>> x = jnp.array([[0.0], [1.0], [5.0]])
    >>> jaxops15.pair_histogram(x, x, [0, 2, 3], exclude_self=True, box=6.5)
    Array([4., 2.], dtype=float32)
    """
    edges, sides = _read_edges(edges), _read_weights(weights)
    queries, tree, ids = requests.read_points(
        _NAME, queries, points, box, periodic, where, segment_ids
    )
    count = choice.count_segments(_NAME, num_segments, ids, tree.segments)
    asked = tree.present if query_where is where is not None else query_where
    request = requests.read(
        _SPEC, queries, tree, ids, asked, exclude_self=exclude_self, exclude=exclude
    )
    if takes_tree := requests.takes_tree(_SPEC, None, tree):
        radius = jax.device_get(edges)[-1].clip(0) if arguments.is_at_hand(edges) else 0
        requests.require_few_images(_SPEC, request.but(choice=request.choice.but(radius=radius)))
    symmetric = request.mutual and exclude is None and (weights is None or weights[0] is weights[1])
    return _histogram(_Static(takes_tree, count, symmetric), request, edges, sides)


def _read_edges(edges: Any) -> Any:
    edges = arguments.from_nested(_NAME, "edges", edges)
    count = np.shape(edges)[0] if np.ndim(edges) == 1 else 0
    if jax.export.is_symbolic_dim(count) or count < 2 or np.iscomplexobj(edges):
        raise ValueError(
            f"{_NAME}: edges must be a real vector with a fixed length of at least 2, but its "
            f"shape is {np.shape(edges)}. For equal bins, pass jnp.linspace(0, radius, bins + 1)."
        )
    if arguments.is_at_hand(edges):
        values = np.asarray(jax.device_get(edges))
        values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
        if jnp.issubdtype(values.dtype, jnp.floating):  # XLA takes subnormal numbers for 0.
            is_tiny = (
                abs(values.astype(float)) < jnp.finfo(arguments.compute_dtype(values.dtype)).tiny
            )
            values[is_tiny] = 0
        for i in np.flatnonzero(~(values[:-1] < values[1:])):
            raise ValueError(
                f"{_NAME}: edges must increase, but as {values.dtype}, edges[{i}] is {values[i]} "
                f"and edges[{i + 1}] is {values[i + 1]}."
            )
    return edges


def _read_weights(weights: Any) -> dict[str, Any]:
    if weights is None:
        return {}
    if not isinstance(weights, tuple | list) or len(weights) != 2:
        raise TypeError(
            f"{_NAME}: weights must be a pair (for_queries, for_points), not "
            f"{type(weights).__name__}. For one set of points, pass (w, w)."
        )
    sides = arguments.given(queries=weights[0], points=weights[1])
    return {side: entry.from_host(_NAME, f"the {side}' weights", a) for side, a in sides.items()}


class _Static(NamedTuple):
    """What is known before tracing.

    Attributes:
        symmetric: Whether the pair (j, i) counts just as (i, j) does.
    """

    takes_tree: bool
    segments: int | None
    symmetric: bool


@jax.jit(static_argnums=0)
def _histogram(static: _Static, request: Request, edges: Any, given: dict[str, Any]) -> Array:
    rows = shapes.as_rows(_SPEC, queries=request.queries, points=request.tree.points)
    weights = {
        side: shapes.per_row(_NAME, f"the {side}' weights", a, side, rows[side])[..., None]
        for side, a in given.items()
    }
    arguments.require_real(_NAME, {f"the {side}' weights": a for side, a in weights.items()})
    edges = mesh_axes.whole(jax.lax.stop_gradient(jnp.asarray(edges)))
    increase = (edges[:-1] < edges[1:]).all()
    if not jnp.issubdtype(edges.dtype, jnp.floating):
        edges = edges.astype(float)
    radius = jnp.where(increase, jnp.maximum(edges[-1], 0), jnp.nan)
    rank = max(a.ndim for a in (rows["queries"], *weights.values()))
    request = request.but(
        queries=arguments.with_rank(rows["queries"], rank), choice=request.choice.but(radius=radius)
    )
    bins = _Bins(static, edges, weights)
    totals, chosen = (_in_space if static.takes_tree else _among_all)(bins, request)
    totals = _marked(totals, increase, chosen, weights)
    return totals[..., 0, :] if static.segments is None else totals


def _marked(totals: Array, increase: Array, chosen: Choice, weights: dict[str, Array]) -> Array:
    """With NaN for the segments that have a spoilt query, and for their weights' derivatives."""
    rank, first = totals.ndim - 2, kernels.one_segment(totals)
    sides = {
        "queries": (chosen.query_where, chosen.query_segments),
        "points": (chosen.where, chosen.point_segments),
    }
    ids = {side: first if own is None else own for side, (_, own) in sides.items()}
    spoilt = first != 0 if chosen.spoilt is None else chosen.spoilt
    arrays, cores = [arguments.with_rank(increase, rank + 1), spoilt, ids["queries"]], "sb,u,n,n"
    for side, a in weights.items():
        mask, own = sides[side][0], arguments.with_rank(a[..., 0], rank + 1)
        arrays += [own, ids[side] if mask is None else jnp.where(mask, ids[side], -1)]
        cores += ",n,n" if side == "queries" else ",m,m"

    def by_segment(values: Array, own: Array) -> Array:
        values, own = jnp.broadcast_arrays(values.astype(jnp.float32), own)
        return jax.ops.segment_sum(values, own, totals.shape[-2])

    def of_batch(totals: Array, increase: Array, *by_row: Array) -> Array:
        spoilt, *sums = map(by_segment, by_row[::2], by_row[1::2])
        return undefined.marked((spoilt > 0) | ~increase, [totals], sums, [])[0]

    def local(*own: Array) -> Array:
        return broadcasting(of_batch, own, rank)

    return mesh_axes.per_batch(local, f"{cores}->sb", totals, *arrays)


class _Bins(NamedTuple):
    """What a call asks for, whichever way its pairs are found."""

    static: _Static
    edges: Array
    weights: dict[str, Array]

    def tally(
        self,
        kernel: Kernel,
        measured: np.dtype,
        rounded: np.dtype,
        omitted: Array | None,
        *rows: Array,
    ) -> Array:
        """Distances are measured in the first dtype, and `cdist` would round them to the second."""
        rank = rows[0].ndim - 2
        geometry = kernels.leaving_out(rank, omitted=omitted)[1], *rows
        batches = {f"the {side}' weights": a.shape[:-2] for side, a in self.weights.items()}
        batches["the rows"] = shapes.batch_of(rank, geometry)
        arguments.require_broadcastable(_NAME, "batch shape", batches)
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(rounded, *self.weights.values())
        summed = arguments.compute_dtype(np.promote_types(measured, arguments.compute_dtype(dtype)))
        rows_of_bins = 1 if self.static.segments is None else self.static.segments
        sides = (self.weights.get(side, jnp.ones((1, 1), summed)) for side in ("queries", "points"))
        table = jnp.zeros((rows_of_bins, len(self.edges) - 1), summed)
        factors = [arguments.with_rank(a.astype(summed), rank + 2) for a in (*sides, table)]
        limits = arguments.with_rank(radii.limits_of_bins(self.edges, rounded, measured), rank + 1)
        call = Call(summed).with_attributes(
            once=self.static.symmetric,
            onto="bins" if self.weights else "counts",
            measured=measured.name,
            to_odd=dtype != summed,
        )
        return kernel(*factors, limits, *geometry, call=call).astype(dtype)


def _in_space(bins: _Bins, request: Request) -> tuple[Array, Choice]:
    """The histograms, and the checked choice."""
    space = spaces.prepare(_SPEC, request)

    def among(tree: Points) -> Array:
        own = space._replace(tree=tree)
        omitted, rows = own.omitted(with_own=True), jax.tree.leaves(own.search)
        return bins.tally(tally.in_space, space.call.dtype, space.dtype, omitted, *rows)

    totals = trees.searching(space.tree, among, space.inside.shape[-2])
    of_points = {"where": space.tree.findable, "point_segments": space.tree.segments}
    return totals, space.choice.but(spoilt=~space.usable, **of_points)


def _among_all(bins: _Bins, request: Request) -> tuple[Array, Choice]:
    search = BruteForce(_SPEC, None, request.queries, request.tree.points, request.whole_choice)
    order, chosen, measured = search.order, search.order.choice, search.call.dtype
    rows = [
        jnp.where(True if mask is None else mask[..., None], a.astype(measured), jnp.nan)
        for a, mask in ((search.queries, chosen.query_where), (search.points, chosen.where))
    ]
    ids = (
        kernels.one_segment(search.queries) if a is None else a
        for a in (chosen.query_segments, chosen.point_segments)
    )
    excluded = segments.as_operand(chosen.but(query_segments=None), search.n, search.rank)[0]
    omitted = jnp.stack([excluded, 0 * excluded], -1).astype(jnp.int32)
    sides = {"queries": order.queries, "points": order.points}
    weights = {
        k: sides[k](arguments.with_rank(a, search.rank + 2)) for k, a in bins.weights.items()
    }
    totals = bins._replace(weights=weights).tally(
        tally.among_all, measured, search.dtype, omitted, *jax.lax.stop_gradient(rows), *ids
    )
    return totals, search.choice
