"""Queries, a tree and their radii, as the kernels take them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core import arguments, mesh_axes
from jaxops15._core.signature import Call
from jaxops15._pairs import operands, segments, shapes
from jaxops15._pairs.boxes import cells
from jaxops15._pairs.boxes.cells import Cell
from jaxops15._pairs.boxes.nearest import Finder
from jaxops15._pairs.choice import Choice
from jaxops15._pairs.scan import broadcasting
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import images, kernels
from jaxops15._pairs.tree.search import Search
from jaxops15._space import tree as trees
from jaxops15._space.points import Points
from jaxops15._space.request import Request

# No image within reach has this number.
_NO_IMAGE = 1 << 24


class Space(NamedTuple):
    """All arrays have the same batch rank.

    Attributes:
        call: For kernels. Their distances are then rounded to `dtype`.
        choice: It is checked.
        inside: The queries' images in the cell, without a gradient. Those not asked for are NaN.
        query_wraps: With a box, the shifts that were taken off them, in the user's basis.
        radii: Those of the queries and of the points, as `Choice.radii` gives them.
        cell: Without a box, its vectors are 0.
        reaches: As in lattice.py. They are negative where a box or a radius cannot be used.
    """

    call: Call
    dtype: np.dtype
    queries: Array
    choice: Choice
    tree: Points
    inside: Array
    query_wraps: Array | None
    radii: tuple[Array, Array] | None
    cell: Cell
    reaches: Array
    mutual: bool

    @property
    def search(self) -> Search:
        tree = jax.lax.stop_gradient(self.tree)
        radii, point_radii = self.radii or (None, None)
        return Search.of(
            self.inside,
            jnp.where(tree.findable[..., None], tree.positions(self.call.dtype), jnp.nan),
            radii=radii,
            point_radii=point_radii,
            query_segments=self.choice.query_segments,
            point_segments=tree.segments,
            lattice=jax.lax.stop_gradient(self.cell.vectors),
            reaches=self.reaches,
            nodes=tree.nodes,
            has_free_nodes=tree.are_free,
            mutual=self.mutual,
        )

    @property
    def left_out(self) -> list[Array]:
        """The operands after a search's own."""
        rank, omitted = self.inside.ndim - 2, self.omitted(with_own=False) if self.radii else None
        own = shapes.own_points(self.choice.exclude_self, self.inside.shape[-2], rank)
        return kernels.leaving_out(rank, own, omitted)

    @property
    def for_shifts(self) -> tuple[Array, ...]:
        """The last ones, with a box."""
        if self.query_wraps is None:
            return ()
        identity = jnp.eye(self.inside.shape[-1], dtype=jnp.int32)
        basis = identity if self.cell.basis is None else self.cell.basis
        return self.query_wraps, self.tree.wraps, arguments.with_rank(basis, self.inside.ndim + 1)

    def of_queries(self, table: Any) -> Any:
        """From arrays with a row for each box: one for each query, or one for all."""
        return cells.of_rows(table, self.choice.query_segments)

    def is_usable(self, ids: Array | None) -> Array:
        """For rows of these segments, or for all: whether their box and its radius are."""
        usable = cells.of_rows(self.reaches[..., 0] >= 0, ids)
        if ids is None:
            return usable
        if self.tree.has_boxes:
            usable &= ids < self.reaches.shape[-2]
        return usable | (ids < 0)

    @property
    def usable(self) -> Array:
        """For each query, or for all."""
        usable = self.is_usable(self.choice.query_segments)
        return usable if self.choice.spoilt is None else usable & ~self.choice.spoilt

    @property
    def own_images(self) -> Array | None:
        """(..., n): the number of point i's unshifted image for query i, unless all are 0."""
        if not self.tree.periodic or self.mutual:
            return None
        reaches, cell = self.of_queries((self.reaches, self.cell))
        own = cells.converted(self.tree.wraps - self.query_wraps, cell.inverse)
        numbers = (own * images.strides(reaches)).sum(-1, jnp.int32)
        return jnp.where((abs(own) <= reaches).all(-1), numbers, _NO_IMAGE)

    def omitted(self, with_own: bool) -> Array | None:
        """(..., n, k, 2): the exclusions as kernels take them, perhaps with `exclude_self`'s."""
        parts = [] if self.choice.exclude is None else [self.exclusions()]
        if with_own and self.choice.exclude_self:
            own = shapes.own_points(True, self.inside.shape[-2], self.inside.ndim - 2)
            parts += [
                jax.tree.map(lambda a: a[..., None], (own.astype(jnp.int32), self.own_images))
            ]
        if not parts:
            return None
        full = [(own, 0 * own if numbers is None else numbers) for own, numbers in parts]
        return segments.joined(
            *(segments.joined(*own)[..., None] for own in zip(*full, strict=True))
        )

    def exclusions(self) -> tuple[Array, Array | None]:
        """(..., n, k): the points that each query leaves out, and their nearest images' numbers."""
        indices, tree = self.choice.exclude.astype(jnp.int32), self.tree
        if not tree.periodic:
            return indices, None
        rank, metric = indices.ndim - 2, dict(self.call.attributes)["metric"]
        points = segments.take(tree.positions(self.call.dtype), indices, rank)
        ends = points - self.inside[..., None, :]
        is_earlier = indices < shapes.own_points(True, indices.shape[-2], rank)[..., None]

        def local(ends: Array, indices: Array, is_earlier: Array, *own: Array) -> Array:
            *parts, reaches = (jnp.expand_dims(a, rank + 1) for a in own)
            ends = jnp.where(indices[..., None] < 0, 0, ends)
            shifts = Finder(*parts).shifts(ends, metric, 1 - 2 * is_earlier.astype(ends.dtype))
            numbers = (shifts.astype(jnp.int32) * images.strides(reaches)).sum(-1, jnp.int32)
            is_within = (abs(shifts) <= reaches.astype(shifts.dtype)).all(-1)
            return jnp.where(is_within, numbers, _NO_IMAGE)

        finder = Finder.of(self.cell.vectors, tree.periodic, metric, self.reaches)
        given = ends, indices, is_earlier, *self.of_queries((*finder, self.reaches))
        text = "nkd,nk,nk,ndd,ndd,nd,nd,nd->nk"
        return indices, mesh_axes.per_batch(local, text, *given, splittable="n")


def prepare(spec: Spec, request: Request, sort: bool = True) -> Space:
    """The caller must search the tree by way of `trees.searching`."""
    tree, has_radius = request.tree, request.choice.radius is not None
    rows = shapes.as_rows(spec, queries=request.queries, points=tree.points)
    call, dtype = operands.result_type(spec, [*rows.values()], 2)
    call = call.unrounded()
    if has_radius and spec.metric == "euclidean":
        tree = trees.for_radius(spec, tree, call, rows["queries"].shape[-2])
    else:
        tree = trees.built(spec, tree, call, sort)
    choice = request.choice.checked(spec, rows)
    tree, arrays = tree.aligned(spec, {"queries": ("nd", rows["queries"])} | choice.named())
    queries, choice = mesh_axes.gathered(arrays["queries"]), choice.taken_from(arrays)
    mutual = request.mutual and not mesh_axes.splits(queries, [-2])  # A device has only some.

    rank, d = queries.ndim - 2, queries.shape[-1]
    inside, radii, longest = jax.lax.stop_gradient(queries).astype(call.dtype), None, None
    if has_radius:
        if choice.point_radius is not None:
            choice = choice.but(point_radius=mesh_axes.gathered(choice.point_radius))
        radii = choice.but(where=tree.findable).radii(spec, dtype, call.dtype)
        longest = _longest(radii, choice, tree)
    if cell := tree.cell:
        inside, wraps = (
            (tree.positions(call.dtype), tree.wraps)
            if mutual
            else cells.wrap(
                inside, cell, tree.periodic, choice.query_segments if tree.has_boxes else None
            )
        )
        reaches = cells.reaches(jax.lax.stop_gradient(cell), tree.periodic, spec.metric, longest)
    else:
        cell, wraps = Cell(jnp.zeros((*(1,) * rank, 1, d, d), call.dtype)), None
        reaches = jnp.zeros((*(1,) * rank, 1, d), jnp.int32)
        reaches = reaches if longest is None else jnp.where(longest >= 0, reaches, -1)
    if (asked := choice.query_where) is not None:
        inside = jnp.where(asked[..., None], inside, jnp.nan)
    call = call.with_attributes(metric=spec.metric, half=False, s=d * bool(tree.periodic))
    return Space(call, dtype, queries, choice, tree, inside, wraps, radii, cell, reaches, mutual)


def _longest(radii: tuple[Array, Array], choice: Choice, tree: Points) -> Array:
    """(..., boxes, 1): the longest pair in each box, or NaN if a bad radius spoils all of it."""
    boxes = tree.lattice.shape[-3] if tree.has_boxes else 1

    def greatest(values: Array, ids: Array | None) -> Array:
        if ids is None or not tree.has_boxes or values.shape[-1] == 1:
            return values.max(-1, keepdims=True, initial=0)

        def of_batch(values: Array, ids: Array) -> Array:
            return jnp.maximum(jax.ops.segment_max(values, ids, boxes), 0)

        def local(*arrays: Array) -> Array:
            return broadcasting(of_batch, arrays[:2], values.ndim - 1)

        return mesh_axes.per_batch(local, "m,m,gcd->g", values, ids, tree.lattice)

    of_queries, of_points = radii
    if of_queries.shape[-1] != 1:  # A bad one spoils only its own query.
        of_queries = jnp.where(of_queries >= 0, of_queries, 0)
    is_bad = greatest(jnp.isnan(of_points).astype(of_points.dtype), tree.segments) > 0
    if of_queries.shape[-1] == 1:
        is_bad |= jnp.isnan(of_queries)
    longest = greatest(of_queries, choice.query_segments) + greatest(of_points, tree.segments)
    return jnp.where(is_bad, jnp.nan, longest)[..., None]
