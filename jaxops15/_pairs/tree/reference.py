"""The kernels of trees in plain JAX. They build the same kind of tree, but measure every pair."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import compat
from jaxops15._pairs.metrics import METRICS
from jaxops15._pairs.ordering import first_k
from jaxops15._pairs.scan import broadcasting, rows_per_step
from jaxops15._pairs.tree import images

# As in src/ops/space/tree.h.
LEAF_ROWS, NO_INDEX = 8, 2**31 - 1


def leaves_of(m: Any) -> Any:
    return (m + LEAF_ROWS - 1) // LEAF_ROWS


class Space(NamedTuple):
    """The first operands of a search, as in src/problems/space.h.

    Where all rows have the same segment or radius, an array of those may have one row.
    """

    queries: Array
    radii: Array
    lattice: Array
    reaches: Array
    rows: Array
    order: Array
    boxes: Array
    firsts: Array
    query_segments: Array
    point_segments: Array
    point_radii: Array
    node_radii: Array

    @staticmethod
    def ahead_of(operands: Sequence[Array]) -> tuple["Space", Sequence[Array]]:
        count = len(Space._fields)
        return Space(*operands[:count]), operands[count:]


class Cursor(NamedTuple):
    """Where a stretch of pairs begins, as in src/ops/space/cursor.h."""

    query: Array
    given: Array
    found: Array


def batched(function: Callable[..., Any], core_rank: int = 2) -> Callable[..., Any]:
    """For a function whose first operand has so many dimensions."""

    def reference(*operands: Array, sum_axes: tuple, **attributes: Any) -> Any:
        one = functools.partial(function, **attributes)
        with compat.off_the_mesh():
            return broadcasting(one, operands, operands[0].ndim - core_rank)

    return reference


@batched
def tree(points: Array, present: Array, segments: Array) -> tuple[Array, ...]:
    """A sort for each level. It is also how a GPU builds its trees."""
    (m, d), leaves = points.shape, leaves_of(points.shape[0])
    places, numbers = jnp.arange(m, dtype=jnp.int32), jnp.arange(leaves, dtype=jnp.int32)
    regular = present & ~jnp.isnan(points).any(-1)
    rows = jnp.where(regular[:, None], points, jnp.nan)
    order = jnp.where(present, places, ~places)
    boxes = jnp.broadcast_to(jnp.array([[jnp.inf], [-jnp.inf]], points.dtype), (2 * leaves, 2, d))
    firsts = jnp.full(2 * leaves, NO_INDEX, jnp.int32)
    count = jnp.asarray(leaves, jnp.int32)

    def split(state: tuple) -> tuple:
        size, rows, order, boxes, firsts = state  # A node of this level has `size` leaves.
        nodes = places // LEAF_ROWS // size
        least = functools.partial(
            jax.ops.segment_min, segment_ids=nodes, num_segments=leaves, indices_are_sorted=True
        )
        low, high = (s * least(jnp.where(jnp.isnan(rows), jnp.inf, s * rows)) for s in (1, -1))
        begin = jnp.minimum(numbers, (count - 1) // size) * size
        is_last = begin + size >= count
        is_second = jnp.where(is_last, begin > 0, begin & size > 0)
        entries = jnp.where(is_second, 2 * begin + 1, jnp.where(is_last, 0, 2 * (begin + size)))
        entries = jnp.where(numbers <= (count - 1) // size, entries, 2 * count)
        boxes = boxes.at[entries].set(jnp.stack([low, high], 1), mode="drop")
        firsts = firsts.at[entries].set(least(jnp.where(order < 0, NO_INDEX, order)), mode="drop")

        axes = jnp.nan_to_num(high - low).argmax(-1)[nodes]
        keys = jnp.take_along_axis(rows, axes[:, None], 1)[:, 0]
        columns = [nodes, keys, order.astype(jnp.uint32), places]
        if segments.shape[0] != 1:  # They come first among the rows of each kind.
            kinds = jnp.where(order < 0, 2, jnp.isnan(keys).astype(jnp.int32))
            columns[1:1] = kinds, segments.at[order].get(mode="clip", wrap_negative_indices=False)
        moves = jax.lax.sort(columns, num_keys=len(columns) - 1)[-1]
        return size // 2, rows[moves], order[moves], boxes, firsts

    if jax.export.is_symbolic_dim(m) or m:
        # Inside shard_map, all of the state must vary over the mesh as the points do.
        varying = (jnp.where(regular.any(), a, a) for a in (rows, order, boxes, firsts))
        state = jnp.int32(1) << 32 - jax.lax.clz(count - 1), *varying
        _, rows, order, boxes, firsts = jax.lax.while_loop(lambda s: s[0] > 0, split, state)
    return rows, order, boxes.reshape(leaves, 4, d), firsts.reshape(leaves, 2)


def node_radii(radii: Array, order: Array) -> Array:
    """(leaves, 2): the greatest radius in each entry's node. NaN counts as 0."""
    m, leaves = order.shape[0], leaves_of(order.shape[0])
    own = jnp.where(order < 0, 0, radii.at[order].get(mode="clip"))
    runs = jnp.pad(jnp.where(own > 0, own, 0), (0, leaves * LEAF_ROWS - m))
    runs = runs.reshape(leaves, LEAF_ROWS).max(-1)
    splits = jnp.arange(leaves, dtype=jnp.int32)

    def double(state: tuple) -> tuple:
        size, runs, found = state  # Each of the runs is of `size` leaves.
        before, after = (runs.at[splits + by].get(mode="clip") for by in (-size, size))
        found = jnp.where(splits & -splits == size, jnp.stack([before, runs]), found)
        return 2 * size, jnp.maximum(runs, after), found

    start = jnp.int32(1), runs, jnp.stack([runs, runs])
    _, runs, found = jax.lax.while_loop(lambda s: s[0] < jnp.int32(leaves), double, start)
    return jnp.where(splits == 0, runs, found).T


def unsorted(rows: Array, order: Array) -> tuple[Array, Array]:
    """A tree's rows in their first order, and which of them are not masked."""
    places = jnp.argsort(jnp.where(order < 0, ~order, order))
    return rows[places], order[places] >= 0


class _Query(NamedTuple):
    row: Array
    radius: Array
    segment: Array
    wraps: Array
    own: Array
    omitted: Array


class _Search:
    """Of one query at a time, among all points."""

    def __init__(self, space: Space, for_shifts: Sequence[Array], metric: str, half: bool) -> None:
        self.space, self.metric, self.half, self.m = space, metric, half, space.rows.shape[0]
        self.points, self.present = unsorted(space.rows, space.order)
        self.indices = jnp.arange(self.m)
        shapes = (1, 1), (self.m, 1), (1, space.rows.shape[1], 1)
        zeros = [jnp.zeros(shape, jnp.int32) for shape in shapes]
        self._query_wraps, self._point_wraps, self._bases = for_shifts or zeros

    def queries(self, own: Array, omitted: Array) -> _Query:
        """Each field has a row for each."""
        space, n = self.space, self.space.queries.shape[0]
        arrays = space.queries, space.radii, space.query_segments, self._query_wraps, own, omitted
        return _Query(*(jnp.broadcast_to(a, (n, *a.shape[1:])) for a in arrays))

    def reaches(self, query: _Query) -> Array:
        return _of_box(self.space.reaches, query)

    def basis(self, query: _Query) -> Array:
        return _of_box(self._bases, query)

    def image(self, query: _Query, nearest: bool, shift: Array, exists: Array) -> tuple:
        """For each point: whether it is missing, its distance, and its shift in all."""
        space, own = self.space, query.own
        ends = images.displacement(query.row, self.points, shift, _of_box(space.lattice, query))
        distances = METRICS[self.metric].distance(ends, jnp.zeros_like(ends), 1, 2.0)
        distances = jax.lax.optimization_barrier(distances)
        shifts = (images.converted(shift, self.basis(query)) + query.wraps)[
            None
        ] - self._point_wraps
        lead = jnp.zeros(self.m, jnp.int32)
        for column in shifts.T:
            lead = jnp.where(lead == 0, column, lead)
        left_out = (self.indices == own) & (nearest | (lead == 0) | (self.half & (lead < 0)))
        left_out |= self.half & (self.indices < own)
        counts = exists & self.present & ~left_out & (space.point_segments == query.segment)
        if not nearest:
            indices, numbers = query.omitted.T
            number = (shift * images.strides(self.reaches(query))).sum()
            counts &= ((self.indices[:, None] != indices[None]) | (numbers != number)[None]).all(1)
            counts &= distances <= query.radius + space.point_radii
        return ~counts, distances, shifts


def _of_box(array: Array, query: _Query) -> Array:
    return array[0] if array.shape[0] == 1 else array[query.segment.clip(0, array.shape[0] - 1)]


@batched
def neighbours(*operands: Array, k: int, s: int, metric: str, half: bool, search: str) -> Any:
    space, (own, omitted, *for_shifts) = Space.ahead_of(operands)
    among = _Search(space, for_shifts, metric, half)
    nearest, m = search == "nearest", among.m
    wanted, k = k, max(k, 1)  # lax.map takes no empty arrays.

    def first(missing: Array, distances: Array, indices: Array, shifts: Array) -> list[Array]:
        kept = first_k(k, 0, jnp.asarray(m), missing, distances, indices, *shifts.T)
        distances, indices, *columns = (a[0] for a in kept)
        return [indices == m, distances, indices, jnp.stack(columns, 1)]

    def of_query(query: _Query) -> tuple:
        def listed(shift: Array, exists: Array) -> tuple:
            missing, distances, shifts = among.image(query, nearest, shift, exists)
            return first(missing, distances, among.indices, shifts), (~missing).sum()

        def joined(a: tuple, b: tuple) -> tuple:
            return first(*map(jnp.concatenate, zip(a[0], b[0], strict=True))), a[1] + b[1]

        def nearer(a: tuple, b: tuple) -> tuple:
            wins = ~b[0] & (b[1] < a[1])
            return a[0], jnp.where(wins, b[1], a[1]), jnp.where(wins[:, None], b[2], a[2])

        if nearest:
            best = images.fold(
                functools.partial(among.image, query, True), nearer, among.reaches(query)
            )
            missing, distances, shifts = best
            found, count = first(missing, distances, among.indices, shifts), jnp.asarray(k)
        else:
            found, count = images.fold(listed, joined, among.reaches(query))
        return *found[1:], count

    n, d = space.queries.shape
    rows = rows_per_step((m, n, d))
    *lists, counts = jax.lax.map(
        of_query, among.queries(own, omitted), batch_size=rows if rows > 1 else None
    )
    distances, indices, shifts = (a[:, :wanted] for a in lists)
    return distances, indices, shifts[..., :s], counts


@batched
def pairs(*operands: Array, k: int, s: int, metric: str, half: bool) -> Any:
    space, (own, omitted, offsets, *for_shifts) = Space.ahead_of(operands)
    among = _Search(space, for_shifts, metric, half)

    def add_query(lists: tuple, given: tuple) -> tuple[tuple, None]:
        query, source, offset = given
        reaches = among.reaches(query)

        def found(shift: Array, exists: Array) -> Array:
            return (~among.image(query, False, shift, exists)[0]).astype(offset.dtype)

        def add_image(number: Array, state: tuple) -> tuple:
            shift, slots, lists = state
            shift = images.following(number, shift, reaches, among.basis(query))
            missing, _, shifts = among.image(query, False, shift, jnp.array(True))
            places = jnp.where(missing | (slots < 0), k, slots)
            pairs = zip(lists, (source, among.indices, shifts[:, :s]), strict=True)
            return (
                shift,
                slots + ~missing,
                tuple(a.at[places].set(b, mode="drop") for a, b in pairs),
            )

        counts = images.fold(found, jnp.add, reaches)
        state = jnp.zeros_like(reaches), offset + jnp.cumsum(counts) - counts, lists
        *_, lists = jax.lax.fori_loop(jnp.int32(0), images.count(reaches), add_image, state)
        return lists, None

    blank = jnp.full(k, among.m, int), jnp.full(k, among.m, int), jnp.zeros((k, s), jnp.int32)
    # Inside shard_map, they must vary over the mesh as the offsets do.
    empty = tuple(jnp.where(offsets[0] == 0, a, a) for a in blank)
    given = among.queries(own, omitted), jnp.arange(space.queries.shape[0]), offsets[:-1]
    return jax.lax.scan(add_query, empty, given)[0] if k else empty


@functools.partial(batched, core_rank=3)
def stretch(*operands: Array, k: int, s: int, window: int) -> Any:
    spaces, (orders, counts, (start,)) = Space.ahead_of(operands)
    batches, n = orders.shape

    def add_query(state: tuple[Cursor, tuple]) -> tuple[Cursor, tuple]:
        cursor, lists = state
        batch, place = jnp.divmod(cursor.query, jnp.int32(n))
        query = jnp.maximum(orders[batch, place], ~orders[batch, place])
        among = _Search(
            Space(*(a.at[batch].get(mode="clip") for a in spaces)), (), "euclidean", False
        )
        nobody = jnp.full(1, -1, jnp.int32), jnp.full((1, 1, 2), -1, jnp.int32)
        each = _Query(*(a[query] for a in among.queries(*nobody)))

        def add_image(number: Array, state: tuple) -> tuple:
            slot, lists = state
            shift = images.shift_of(number, among.reaches(each))
            near = ~among.image(each, False, shift, jnp.array(True))[0]
            slots = slot + jnp.cumsum(near, dtype=jnp.int32) - 1
            places = jnp.where(near & (slots >= 0), slots, k)
            columns = batch * n + query, among.indices.astype(jnp.int32), shift[None, :s]
            both = zip(lists, columns, strict=True)
            return slots[-1] + 1, tuple(a.at[places].set(b, mode="drop") for a, b in both)

        first, count = cursor.found - cursor.given, counts.at[batch, query].get(mode="clip")
        visited = jnp.where(count > 0, images.count(among.reaches(each)), 0)
        _, lists = jax.lax.fori_loop(jnp.int32(0), visited, add_image, (first, lists))
        fits = count <= k - first
        return Cursor(
            cursor.query + fits, jnp.where(fits, 0, k - first), jnp.where(fits, first + count, k)
        ), lists

    def goes_on(state: tuple[Cursor, tuple]) -> Array:
        return (state[0].query < jnp.int32(batches * n)) & (state[0].found < k)

    blank = tuple(jnp.zeros(shape, jnp.int32) for shape in ((k,), (k,), (k, s)))
    cursor, lists = jax.lax.while_loop(
        goes_on, add_query, (Cursor(*start)._replace(found=jnp.int32(0)), blank)
    )
    return [a[None] for a in (*lists, jnp.stack(cursor), jnp.zeros(window + 1, jnp.int32))]
