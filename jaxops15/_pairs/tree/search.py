"""A search within a radius, whose points are sorted once it is known what will run it.

On a CPU, up to three dimensions get the columns of src/problems/columns.h. Their kernel says
whether they serve, and only if not does the tree's kernel do any work. XLA merges the equal calls
that a value and its gradient make.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, compat, lowering, mesh_axes
from jaxops15._core.kernel import Kernel, LoweredKernel
from jaxops15._core.signature import Call, Signature
from jaxops15._jit import backends
from jaxops15._pairs.scan import broadcasting
from jaxops15._pairs.tree import kernels, reference

MOST_AXES = 3
# With more points than this for each query, a tree that is there already beats sorting them anew.
_POINTS_PER_QUERY = 8
# The square of a longer radius is not safe in float32. The sort checks the shortest itself.
_LONGEST_RADIUS = 2.0**30
# Points are of one size if their reaches are within this ratio. A smaller one has more to walk.
_SIZES, _SIZE_RATIO = 16, 2.5
_SPACE = len(reference.Space._fields)
_STATIC = {"static": True}


def _size(sizes: dict) -> dict:
    """As in ColumnsLayout."""
    rows = (sizes["m"] + 15) // 16 * 16 + 16
    return {"w": 64 + rows * (5 + 3 * sizes["real_words"])}


def _unserving(points: Array, radius: Array, *, sum_axes: Any, real_words: int) -> Array:
    batch = jnp.broadcast_shapes(points.shape[:-2], radius.shape[:-1])
    size = _size({"m": points.shape[-2], "real_words": real_words})["w"]
    return jnp.zeros((*batch, size), jnp.int32)


# From the points and the radius. Only the searches can read the result.
sort = Kernel("columns", Signature("md,u->w", int32=(0,), derived=_size), _unserving, cpu=True)
_tree_unless_served = LoweredKernel("tree", kernels.tree.signature.taking("md", "m", "m", "w"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sorted:
    """The first operands of a search."""

    space: reference.Space
    columns: Array | None = None
    mutual: bool = field(default=False, metadata=_STATIC)

    @property
    def operands(self) -> list[Array]:
        return [*self.space, *([] if self.columns is None else [self.columns])]

    def search(self, kernel: Kernel, *rest: Array, call: Call) -> Any:
        """Calls one of the kernels that take a space."""
        if self.columns is not None:
            kernel, call = (
                _by_columns(kernel),
                call.with_attributes(by_columns=True, mutual=self.mutual),
            )
        return kernel(*self.operands, *rest, call=call)


@functools.cache
def _by_columns(kernel: Kernel) -> Kernel:
    cores = kernel.signature.operands
    columns = cores[0].removesuffix("nd") + "w"  # With any batch that the queries have.
    return LoweredKernel(
        kernel.name, kernel.signature.taking(*cores[:_SPACE], columns, *cores[_SPACE:])
    )


def are_few(queries: Any, points: Any) -> bool:
    """Of numbers of them."""
    is_known = not any(map(jax.export.is_symbolic_dim, (queries, points)))
    return is_known and queries * _POINTS_PER_QUERY < points


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Search:
    """Most of its arrays are as in a reference.Space.

    Attributes:
        points: Those that are masked are NaN, and so are such queries.
        nodes: Of the points' tree, if the caller brought one.
        has_free_nodes: If not, a program that does without them is spared their building or check.
        mutual: Whether the points are the queries too.
    """

    queries: Array
    radii: Array
    query_segments: Array
    lattice: Array
    reaches: Array
    points: Array
    point_radii: Array
    point_segments: Array
    nodes: tuple[Array, ...] = ()
    has_free_nodes: bool = field(default=False, metadata=_STATIC)
    mutual: bool = field(default=False, metadata=_STATIC)

    @staticmethod
    def of(queries: Array, points: Array, **given: Any) -> "Search":
        """What is None or not given sets no limit: there is one segment, and no box."""
        batch, d = (1,) * (queries.ndim - 2), queries.shape[-1]
        radius, segment = jnp.zeros((*batch, 1), queries.dtype), kernels.one_segment(queries)
        plain = Search(
            queries=queries,
            radii=radius,
            query_segments=segment,
            lattice=jnp.zeros((*batch, 1, d, d), queries.dtype),
            reaches=jnp.zeros((*batch, 1, d), jnp.int32),
            points=points,
            point_radii=radius,
            point_segments=segment,
        )
        return plain.but(**arguments.given(**given))

    @staticmethod
    def of_leaves(leaves: Sequence[Any]) -> "Search":
        """It knows nothing but its arrays."""
        count = [own.name for own in dataclasses.fields(Search)].index("nodes")
        return Search(*leaves[:count]).but(nodes=(*leaves[count:],))

    def but(self, **changes: Any) -> "Search":
        return dataclasses.replace(self, **changes)

    def mirrored(self) -> "Search":
        """The same, as the points see it."""
        return self.but(
            queries=self.points,
            radii=self.point_radii,
            query_segments=self.point_segments,
            lattice=-self.lattice,
            points=self.queries,
            point_radii=self.radii,
            point_segments=self.query_segments,
            nodes=(),
        )

    def queries_in_order(self) -> Array:
        """Their indices or the complements of those, so that each is near the one before it."""
        return self.mirrored().by_tree().space.order

    def by_tree(self) -> Sorted:
        return Sorted(self._space(self.nodes or self._nodes(kernels.tree)))

    def sorted_for(self, platform: str | None) -> Sorted:
        points, nodes = self.points, self.nodes
        asked = math.prod(jnp.broadcast_shapes(self.queries.shape[:-1], (*points.shape[:-2], 1)))
        suits_tree = bool(nodes) and are_few(asked, math.prod(points.shape[:-1]))
        if self.point_radii.shape[-1] != 1 and not suits_tree:
            return self.but(nodes=()).by_tree()
        if platform != "cpu" or points.shape[-1] > MOST_AXES or suits_tree:
            return self.by_tree()
        call = Call(points.dtype).with_attributes(real_words=points.itemsize // 4)
        columns = sort(points, self._radius_for_columns(), call=call)
        if not (nodes and self.has_free_nodes):
            nodes = self._nodes(_tree_unless_served, columns)
        return Sorted(self._space(nodes), columns, self.mutual)

    def _radius_for_columns(self) -> Array:
        """It is NaN where they cannot serve, as for points of several segments."""
        radii, ids = self.radii + self.point_radii, self.point_segments
        if radii.shape[-1] != 1:
            is_used = (radii >= 0) & ~jnp.isnan(self.queries[..., 0])
            shortest = jnp.where(is_used, radii, jnp.inf).min(-1, keepdims=True, initial=jnp.inf)
            radii = jnp.where((radii > _LONGEST_RADIUS).any(-1, keepdims=True), jnp.nan, shortest)
        if ids.shape[-1] != 1:
            last = ids.max(-1, keepdims=True, initial=-1)
            radii = jnp.where(((ids == last) | (ids < 0)).all(-1, keepdims=True), radii, jnp.nan)
        return radii

    def _nodes(self, kernel: Kernel, *more: Array) -> tuple[Array, ...]:
        present, groups = kernels.all_present(self.points), self.point_segments
        if groups.shape[-1] != 1:
            present = groups >= 0
        if self.point_radii.shape[-1] != 1:
            fits = (groups < 2**31 // _SIZES).all(-1, keepdims=True)
            groups = jnp.where(fits, groups * _SIZES + self._sizes(), groups)
        return kernel(self.points, present, groups, *more, call=Call(self.points.dtype))

    def _sizes(self) -> Array:
        """Of the points, from the largest. A tree keeps each size apart, within each segment.

        Otherwise a few large radii would widen most of its nodes.
        """
        radii, own = (
            jnp.where((a > 0) & (a < jnp.inf), a, 0) for a in (self.radii, self.point_radii)
        )
        reaches = own + radii.mean(-1, keepdims=True)
        sizes = jnp.log(reaches.max(-1, keepdims=True, initial=0) / reaches) / math.log(_SIZE_RATIO)
        return jnp.nan_to_num(sizes).clip(0, _SIZES - 1).astype(jnp.int32)

    def _space(self, nodes: tuple[Array, ...]) -> reference.Space:
        radii, rank = self.point_radii, self.points.ndim - 2
        of_nodes = jnp.zeros((*(1,) * rank, 1, 2), radii.dtype)
        if radii.shape[-1] != 1:

            def local(*arrays: Array) -> Array:
                return broadcasting(reference.node_radii, arrays[:2], rank)

            of_nodes = mesh_axes.per_batch(local, "m,m,lt->lt", radii, nodes[1], nodes[3])
        geometry = self.queries, self.radii, self.lattice, self.reaches
        limits = self.query_segments, self.point_segments, radii, of_nodes
        return reference.Space._make([*geometry, *nodes, *limits])

    def __call__(self, kernel: Kernel, *rest: Array, call: Call) -> Any:
        """Calls one of the kernels that take a space, for a Euclidean radius."""
        leaves, layout = jax.tree.flatten(self)
        return _deferred(kernel, layout)(*leaves, *rest, call=call)


# The core dimensions of its leaves.
CORES = f"nd,n,n,gdd,gd,md,m,m,{kernels.NODES}".split(",")


class _Deferred(Kernel):
    """Takes the leaves of a Search in the place of a space."""

    def __init__(self, kernel: Kernel, layout: Any) -> None:
        self._kernel, self._layout = kernel, layout
        cores = *CORES[: layout.num_leaves], *kernel.signature.operands[_SPACE:]
        super().__init__(f"sort_and_{kernel.name}", kernel.signature.taking(*cores), self.reference)
        compat.set_lowering(self.primitive, functools.partial(self._lower, "cpu"), "cpu")

    def reference(self, *operands: Array, call: Call, platform: str | None = None) -> Any:
        count = self._layout.num_leaves
        space = jax.tree.unflatten(self._layout, operands[:count]).sorted_for(platform)
        return space.search(self._kernel, *operands[count:], call=call)

    def _lower(self, platform: str, ctx: Any, *operands: Any, call: Call) -> Any:
        if compat.combiner_of(ctx, self.primitive):
            return lowering.lower_reference(self, ctx, *operands, call=call)
        own = functools.partial(self.reference, call=call, platform=backends.kind_of(ctx, platform))
        return compat.inline(ctx, own, operands, call.needs_x64)


_deferred = functools.cache(_Deferred)
