"""The pairs within a radius by brute force, for any metric and dimension.

Native kernels measure a tile of pairs at a time, and XLA picks those that are near.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import autodiff, compat
from jaxops15._core.branching import in_any_batch
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature
from jaxops15._pairs import gradients, kernels, reference, segments, shapes
from jaxops15._pairs.blocks import tiles
from jaxops15._pairs.blocks.tiles import Tile
from jaxops15._pairs.formulas import metrics as users
from jaxops15._pairs.formulas.formula import Role
from jaxops15._pairs.neighbours import BruteForce, Neighbors, blanked
from jaxops15._rows.scans import cumsum
from jaxops15._rows.searching import search_rows
from jaxops15._rows.selection import top_k

_T = TypeVar("_T")

# A tile's pairs. On a CPU it stays in the cache, and on a GPU it fills that. With segments, a
# smaller one has fewer pairs of different ones.
_TILE_PAIRS, _SEGMENTS_SAVING = {"cpu": 1 << 21, "gpu": 1 << 24}, 128
# So many of a tile's near pairs are listed at a time.
_LISTED = 2048
CORES = "nd,md,m,n,m,nx,ud"


class Operands(NamedTuple):
    """Of sorted rows. `excluded` is as `segments.as_operand` makes it."""

    queries: Array
    points: Array
    present: Array
    radii: Array
    point_radii: Array
    excluded: Array
    weights: Array | None = None

    @property
    def batch(self) -> tuple[Any, ...]:
        return shapes.batch_of(self.queries.ndim - 2, self)

    def fold(
        self,
        visit: Callable[[Tile, Array, Array, Array, _T], _T],
        state: _T,
        one_batch: bool = False,
        half: bool = False,
        spans: bool = False,
        **metric: Any,
    ) -> _T:
        """Calls `visit(tile, distances, which are near, the points' indices, state)`.

        A query meets its points in ascending order. With `half`, its first exclusion is of its own
        point, and it meets only those after that.
        """
        rank, m = self.queries.ndim - 2, self.points.shape[-2]
        extents = [*self.batch, self.queries.shape[-2], m]
        dtype = jnp.result_type(self.radii)
        # The last bits of distances from products are not those of knn.
        call = Call(dtype).with_attributes(**metric, by_differences=True)

        def step(tile: Tile, state: _T) -> _T:
            queries, radii, excluded = (
                tile.cut(a, Role.X) for a in (self.queries, self.radii, self.excluded)
            )
            numbers = jnp.expand_dims(jnp.arange(m, dtype=excluded.dtype), range(rank))
            of_points = self.points, self.present, self.point_radii, numbers
            points, *rest = (tile.cut(a, Role.Y) for a in of_points)
            present, point_radii, indices = (a[..., None, :] for a in rest)
            weights = [tile.cut(w, Role.SHARED) for w in jax.tree.leaves(self.weights)]
            distances = kernels.distances(queries, points, *weights, call=call)
            near = (distances <= radii[..., None] + point_radii) & present & tile.is_new
            near &= reference.admits(excluded[..., None, :], indices, spans)
            near &= indices > excluded[..., :1] if half else True
            return visit(tile, distances, jnp.broadcast_to(near, tile.sizes), indices, state)

        if 0 in extents:
            return state
        pairs = _TILE_PAIRS["cpu" if jax.default_backend() == "cpu" else "gpu"]
        fixed = dict.fromkeys(range(rank * one_batch), 1)
        sizes = tiles.sizes_for(
            extents, pairs // (_SEGMENTS_SAVING if spans else 1), fixed, spans or half
        )
        ends = self.excluded[..., -2:] if spans else None
        if half:
            own = self.excluded[..., :1]
            ends = jnp.concatenate([own, own * 0 + m if ends is None else ends[..., 1:]], -1)
        return tiles.fold(extents, sizes, self.excluded.dtype, step, state, ends)

    def for_queries(self, fill: Any, dtype: Any, *columns: Any) -> Array:
        """Inside shard_map, it varies over the mesh as the operands do."""
        shape = (*self.batch, self.queries.shape[-2], *columns)
        return jnp.full_like(self.queries, fill, dtype, shape)


def _neighbours(*operands: Array, k: int, sum_axes: tuple, **options: Any) -> Any:
    given = Operands(*operands)
    dtype, index, m = given.radii.dtype, given.excluded.dtype, given.points.shape[-2]
    longest = jnp.finfo(dtype).max

    def visit(tile: Tile, distances: Array, near: Array, indices: Array, state: tuple) -> tuple:
        keys, labels, counts = (tile.cut(a, Role.X) for a in state)
        if k:
            more = jnp.where(near, 0 - jnp.minimum(distances, longest), -jnp.inf)
            keys, places = top_k(jnp.concatenate([keys, more], -1), k)
            earlier = jnp.take_along_axis(labels, places, -1, mode="clip")
            labels = jnp.where(places < k, earlier, places - k + indices[..., :1]).astype(index)
        parts = keys, labels, counts + near.sum(-1, index)
        return tuple(tile.pasted(a, Role.X, part) for a, part in zip(state, parts, strict=True))

    start = (
        given.for_queries(-jnp.inf, dtype, k),
        given.for_queries(m, index, k),
        given.for_queries(0, index),
    )
    with compat.off_the_mesh():
        keys, indices, counts = given.fold(visit, start, **options)
    return jnp.where(keys <= -longest, jnp.inf, 0 - keys), indices, counts


def _pairs(offsets: Array, *operands: Array, k: int, sum_axes: tuple, **options: Any) -> Any:
    """Each query's pairs begin at its offset. Its first exclusion is of its own point."""
    given = Operands(*operands)
    index, m = given.excluded.dtype, given.points.shape[-2]

    def visit(tile: Tile, _: Array, near: Array, indices: Array, state: tuple) -> tuple:
        slots, *lists = state
        (height, width), counts = tile.sizes[-2:], near.sum(-1, index)
        ranks, first = cumsum(near.ravel().astype(index)), tile.cut(slots, Role.X)
        bases = (first - cumsum(counts, -1) + counts).ravel()
        own = jnp.broadcast_to(tile.cut(given.excluded, Role.X)[..., 0].ravel(), height)
        batch = [0 if start is None else start for start in tile.starts[:-2]]

        def add(number: Array, lists: list[Array]) -> list[Array]:
            wanted = number * _LISTED + jnp.arange(_LISTED, dtype=index)
            rows, columns = jnp.divmod(search_rows(ranks, wanted, "right"), jnp.int32(width))
            places = bases[rows] + wanted
            places = jnp.where((wanted < ranks[-1]) & (places >= 0), places, k)
            ends = zip(lists, (own[rows], indices.ravel()[columns]), strict=True)
            return [a.at[(*batch, places)].set(b, mode="drop") for a, b in ends]

        lists = jax.lax.fori_loop(
            jnp.zeros((), index), (ranks[-1] + _LISTED - 1) // _LISTED, add, lists
        )
        return tile.pasted(slots, Role.X, first + jnp.minimum(counts, k - first)), *lists

    slots = given.for_queries(0, index) + jnp.minimum(offsets, k).astype(index)
    blank = jnp.full_like(slots, m, shape=(*slots.shape[:-1], k))
    with compat.off_the_mesh():
        return (
            given.fold(visit, (slots, blank, blank), True, **options)[1:] if k else (blank, blank)
        )


# As kernels, they are traced only once vmap has made its batches, and size their tiles for those.
_NEIGHBOURS = Kernel("within", Signature(f"{CORES}->nk,nk,n", "n", (1, 2)), _neighbours)
_PAIRS = Kernel("pairs_within", Signature(f"n,{CORES}->k,k", indices=(0, 1)), _pairs)


class Within:
    """Of a search whose choice has radii."""

    def __init__(self, search: BruteForce) -> None:
        self._search, choice = search, search.order.choice
        self._radii = choice.radii(search.spec, search.dtype, search.call.dtype)
        self._sides = choice, search.queries, search.points, self._radii  # For a user's metric.
        of_queries, of_points = search.choice.radii(search.spec, search.dtype, search.call.dtype)
        self._own_radii = of_queries
        is_bad = choice.has_bad_radius(of_queries, of_points)
        if choice.query_segments is not None:
            is_bad &= search.choice.query_segments >= 0
        # (..., n), or one for all.
        self.is_bad = is_bad if choice.spoilt is None else is_bad | search.choice.spoilt

    def operands(self) -> tuple[list[Array], Call]:
        """Those that make an `Operands`, and the call whose attributes its `fold` takes."""
        search, (radii, point_radii) = self._search, self._radii
        if (asked := search.order.choice.query_where) is not None:
            radii = jnp.where(asked, radii, jnp.nan)
        excluded, attributes = segments.as_operand(search.order.choice, search.n, search.rank)
        given = search.queries, search.points, search.present, radii, point_radii, excluded
        fixed = jax.lax.stop_gradient([*given, *search.weights])
        return fixed, search.call.with_attributes(**attributes)

    def _run(self, kernel: Kernel, *first: Array, k: int, half: bool = False) -> Any:
        operands, call = self.operands()
        return kernel(*first, *operands, call=call.with_attributes(k=k, half=half))

    def counts(self, half: bool = False) -> Array:
        search = self._search
        if search.metric:
            return search.order.unsorted(users.count(search.spec, search.metric, *self._sides))
        return search.order.unsorted(self._run(_NEIGHBOURS, k=0, half=half)[2])

    def neighbours(self, k: int) -> tuple[Neighbors, Array]:
        """The nearest k, which must not be more than the points, and the counts."""
        search = self._search
        if search.choice.point_radius is None:
            found = search.nearest(k)
            near = (found.distances <= self._own_radii[..., None]) & (found.indices < search.m)
            is_full, listed = near.all(-1), near.sum(-1, found.indices.dtype)

            def counted() -> Array:
                counts = Within(search.in_branch()).counts()
                # The list has the last word, should another kernel round a distance differently.
                return jnp.where(is_full, jnp.maximum(counts, k), listed).astype(listed.dtype)

            # Only a full list needs a second look at all the pairs.
            counts = jax.lax.cond(in_any_batch(is_full), counted, lambda: listed)
            found = Neighbors(
                jnp.where(near, found.distances, jnp.inf), jnp.where(near, found.indices, search.m)
            )
        elif search.metric:
            found = search.unsorted(
                Neighbors(*users.nearest(search.spec, search.metric, k, *self._sides))
            )
            counts = self.counts()
        else:
            distances, indices, counts = self._run(_NEIGHBOURS, k=k)
            again = gradients.to_neighbours(
                search.call, indices, search.queries, search.points, *search.weights
            )
            found = search.unsorted(Neighbors(autodiff.with_derivatives(distances, again), indices))
            counts = search.order.unsorted(counts)
        return blanked(found, self.is_bad, jnp.nan, search.m), jnp.where(self.is_bad, -1, counts)

    def pairs(self, offsets: Array, k: int, half: bool) -> list[Array]:
        """Of points that are the queries too, and leave out themselves. `offsets` are (..., n)."""
        order = self._search.order
        return [
            *map(order.point_indices, self._run(_PAIRS, order.queries(offsets), k=k, half=half))
        ]
