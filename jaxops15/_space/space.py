"""Queries, a tree and a radius, as the kernels take them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core import arguments, entry, mesh_axes
from jaxops15._core.signature import Call
from jaxops15._pairs import operands, radii, shapes
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree.columns import Searched
from jaxops15._space import cells, lattice
from jaxops15._space import tree as trees
from jaxops15._space.cells import Cell
from jaxops15._space.points import Points

METRICS = "euclidean", "sqeuclidean", "cityblock", "chebyshev"


class Space(NamedTuple):
    """All arrays have the same batch rank.

    Attributes:
        call: For kernels. Their distances are then rounded to `dtype`.
        inside: The queries' images in the cell, without a gradient. Those not asked for are NaN.
        query_wraps: With a box, the shifts that were taken off them, in the user's basis.
        cell: Without a box, its vectors are 0.
        reaches: As in lattice.py. They are negative where the box or the radius cannot be used.
    """

    call: Call
    dtype: np.dtype
    queries: Array
    asked: Array | None
    tree: Points
    inside: Array
    query_wraps: Array | None
    radius: Array
    cell: Cell
    reaches: Array
    mutual: bool

    @property
    def geometry(self) -> list[Array]:
        """The first operands of a kernel."""
        return [self.inside, *jax.lax.stop_gradient([self.radius, self.cell.vectors, self.reaches])]

    @property
    def searched(self) -> Searched:
        tree = jax.lax.stop_gradient(self.tree)
        points = jnp.where(tree.present[..., None], tree.positions(self.call.dtype), jnp.nan)
        return Searched(points, tree.nodes, tree.are_free, self.mutual)

    @property
    def for_shifts(self) -> tuple[Array, ...]:
        """The last ones, with a box."""
        if self.query_wraps is None:
            return ()
        identity = jnp.eye(self.inside.shape[-1], dtype=jnp.int32)
        basis = identity if self.cell.basis is None else self.cell.basis
        return self.query_wraps, self.tree.wraps, arguments.with_rank(basis, self.inside.ndim)

    @property
    def wraps(self) -> tuple[Array, ...]:
        """With a box: those of the queries and of the points, in the cell's basis."""
        return tuple(cells.converted(a, self.cell.inverse) for a in self.for_shifts[:2])

    @property
    def usable(self) -> Array:
        """(..., 1)."""
        return self.reaches[..., :1] >= 0

    def excluded(self, function: str, exclude_self: bool) -> Array:
        n, m = self.queries.shape[-2], self.tree.points.shape[-2]
        own = shapes.excluded(function, exclude_self, n, m)
        return arguments.with_rank(own, self.queries.ndim - 1)


def is_mutual(queries: Any, query_where: Any, tree: Points) -> bool:
    """Whether they are known to be the points, with the same mask."""
    has_same_mask = query_where is tree.present or (query_where is None and tree.unmasked)
    return queries is tree.points and has_same_mask


def allows(radius: Any, metric: str) -> Any:
    """Whether a distance could be at most this. Some metrics give negative ones."""
    return radius >= (-np.inf if metric in ("dot", "function") else 0)


def read_radius(spec: Spec, radius: Any) -> Any:
    function = spec.function
    radius = entry.from_host(function, "radius", radius)
    if radius is None or np.ndim(radius) or np.iscomplexobj(radius):
        raise ValueError(
            f"{function}: radius must be one real number, not {radius!r}. Use jax.vmap for several."
        )
    if arguments.is_at_hand(radius) and not allows(jax.device_get(radius), spec.metric):
        raise ValueError(f"{function}: radius must not be negative or NaN, but it is {radius}.")
    return radius


def check_images(spec: Spec, tree: Points, radius: Any) -> None:
    """If the box is concrete, and the radius too. That is None for the nearest images."""
    given = jax.tree.leaves((tree.lattice, radius))
    if not tree.periodic or not all(map(arguments.is_at_hand, given)):
        return
    cell = cells.on_host(tree.lattice, tree.periodic, tree.sheared)
    radius = None if radius is None else np.full(1, jax.device_get(radius), np.float64)
    if (_reaches(cell, tree.periodic, spec.metric, radius) < 0).any():
        cause = f"radius={radius[0]} spans" if radius is not None else "finding the nearest takes"
        raise ValueError(
            f"{spec.function}: in this box, {cause} more than {lattice.MOST_IMAGES} periodic "
            "images. Check the units. With a skewed cell that is periodic along some axes only, "
            "knn needs a Euclidean metric."
        )


def _reaches(cell: Cell, periodic: tuple[bool, ...], metric: str, radius: Any) -> Any:
    if radius is None:
        reaches = lattice.reaches_of_nearest(cell.vectors, periodic, metric)
    else:
        reaches = lattice.reaches_within(cell.vectors, periodic, metric, radius)
    if cell.basis is None:
        return reaches
    fits = cells.within_int32(reaches[..., None, :], cell)[..., 0]
    return reaches.__array_namespace__().where(fits, reaches, -1)


def prepare(
    spec: Spec,
    queries: Any,
    tree: Points,
    radius: Any,
    query_where: Any = None,
    sort: bool = True,
    mutual: bool = False,
) -> Space:
    """The radius is None in a search for the nearest.

    The caller must search the tree by way of `trees.searching`. `mutual` says that the queries are
    the points, with the same mask.
    """
    rows = shapes.as_rows(spec, queries=queries, points=tree.points)
    call, dtype = operands.result_type(spec, [*rows.values()], 2)
    call, named = call.unrounded(), {"queries": ("nd", rows["queries"])}
    if radius is not None and spec.metric == "euclidean":
        tree = trees.for_radius(spec, tree, call, rows["queries"].shape[-2])
    else:
        tree = trees.built(spec, tree, call, sort)
    if query_where is not None:
        mask = shapes.per_row(spec.function, "query_where", query_where, "queries", rows["queries"])
        arguments.require_boolean(spec.function, {"query_where": mask})
        named["query_where"] = "n", mask
    tree, arrays = tree.aligned(spec, named)
    queries, asked = mesh_axes.gathered(arrays["queries"]), arrays.get("query_where")
    mutual = mutual and not mesh_axes.splits(queries, [-2])  # A device has only some of them.

    rank, d = queries.ndim - 2, queries.shape[-1]
    inside = jax.lax.stop_gradient(queries).astype(call.dtype)
    length = (
        jnp.zeros((), call.dtype) if radius is None else radii.widened(radius, dtype, call.dtype)
    )
    length = arguments.with_rank(length, rank + 1)
    if cell := tree.cell:
        inside, wraps = (
            (tree.positions(call.dtype), tree.wraps)
            if mutual
            else cells.wrap(inside, cell, tree.periodic)
        )
        fixed = jax.lax.stop_gradient(cell)
        reaches = _reaches(fixed, tree.periodic, spec.metric, None if radius is None else length)
    else:
        cell, wraps = Cell(jnp.zeros((*(1,) * rank, d, d), call.dtype)), None
        reaches = jnp.where(length >= 0, 0, jnp.full((*(1,) * rank, d), -1, jnp.int32))
    if asked is not None:
        inside = jnp.where(asked[..., None], inside, jnp.nan)
    call = call.with_attributes(metric=spec.metric, half=False, s=d * bool(tree.periodic))
    return Space(call, dtype, queries, asked, tree, inside, wraps, length, cell, reaches, mutual)
