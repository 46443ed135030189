"""radius_reduce."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, autodiff, entry, undefined
from jaxops15._pairs import operands, shapes
from jaxops15._pairs.formulas import functions, results
from jaxops15._pairs.formulas.functions import Function
from jaxops15._pairs.formulas.pairs import Near, Pairs
from jaxops15._pairs.formulas.reduction import Arguments
from jaxops15._pairs.formulas.sides import read_mask, read_side, twins_in, with_twins
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import images
from jaxops15._space import lattice, staleness
from jaxops15._space import space as spaces
from jaxops15._space import tree as trees
from jaxops15._space.lattice import Box, Periodic
from jaxops15._space.points import Points
from jaxops15._space.tree import Tree

_SPEC = Spec("radius_reduce", "euclidean", 2.0, None)
_NAME = _SPEC.function


def radius_reduce(
    f: Callable[[Array, Any, Any], Any],
    queries: ArrayLike,
    points: ArrayLike | Tree,
    radius: ArrayLike,
    x: Any = None,
    y: Any = None,
    reduce: results.Reduce = "sum",
    *,
    query_where: ArrayLike | None = None,
    exclude_self: bool = False,
    box: Box | None = None,
    periodic: Periodic = True,
    where: ArrayLike | None = None,
) -> Any:
    """For each query i, the reduction of `f(displacement, x[i], y[j])` over the points j near it.

    It is `pair_reduce` over the pairs at a Euclidean distance of at most `radius`, and it makes no
    list of them. The displacement is `points[j] - queries[i] + shifts @ box`, and every periodic
    image counts. The result is differentiable to any order in the positions, `box`, `x`, `y` and
    what `f` closes over. Use `jax.vmap` for batches.

    A query that is not finite gets NaN, or -1 for integers, and so do all if a traced radius or box
    cannot be used. A position that is not finite has a gradient of NaN. Mask padding.

    Args:
        f: Any function that `pair_reduce` takes. It gets None for an `x` or `y` that is not given.
        queries: Shape (n, d), with d from 1 to 8.
        points: Shape (m, d), or what `build_tree` made of them.
        radius: One number, which may be traced. Nothing is differentiated through it.
        x: An array, or a pytree of arrays, with n rows.
        y: Likewise, with m rows.
        reduce: As in `pair_reduce`.
        query_where: Boolean, (n,). The other queries get the result of no pairs, and add to no
            derivative.
        exclude_self: Leaves out point i's unshifted image for query i. It needs n = m.
        box: As in `build_tree`, and so are `periodic` and `where`.

    >>> def energy(x):
    ...     spring = lambda r, *_: (r @ r) / 4
    ...     return jaxops15.radius_reduce(spring, x, x, 2.0, exclude_self=True, box=6.5).sum()
    >>> -jax.grad(energy)(jnp.array([[0.0], [1.0], [5.0]])).ravel()
    Array([-0.5, -1. ,  1.5], dtype=float32)
    """
    arguments.require_choice(_NAME, "reduce", reduce, results.REDUCTIONS)
    tree = trees.read(_NAME, points, box, periodic, where)
    queries = (
        tree.points
        if queries is points and not isinstance(points, Tree)
        else entry.from_host(_NAME, "queries", queries)
    )
    radius = spaces.read_radius(_SPEC, radius)
    spaces.check_images(_SPEC, tree, radius)
    rows = shapes.as_rows(_SPEC, queries=queries, points=tree.points)
    sides = []
    for name, side, (of, positions) in zip("xy", (x, y), rows.items(), strict=True):
        if positions.ndim != 2:
            raise ValueError(
                f"{_NAME}: {of} must be a matrix, not {positions.shape}. Use jax.vmap for batches."
            )
        sides.append(read_side(_NAME, name, side) if jax.tree.leaves(side) else side)
        if any(a.shape[0] != positions.shape[0] for a in jax.tree.leaves(sides[-1])):
            raise ValueError(
                f"{_NAME}: {name} must have a row for each of the {positions.shape[0]} {of}, but "
                f"its shapes are {jax.tree.map(jnp.shape, sides[-1])}."
            )
    call, _ = operands.result_type(_SPEC, [*rows.values()], 2)
    displacement = jax.ShapeDtypeStruct(rows["queries"].shape[1:], call.dtype)
    types = jax.tree.map(functions.row_of, sides)
    function, closure = functions.trace(_NAME, "f", f, displacement, *types)
    asked = read_mask(_NAME, "query_where", query_where, "queries", rows["queries"])
    asked = tree.present if query_where is where is not None else asked
    mutual: bool | None = spaces.is_mutual(queries, asked, tree)
    if queries is tree.points and asked is None and tree.doubted and not mutual:
        mutual = None
    static = _Static(function, reduce, bool(exclude_self), twins_in(x, y), mutual)
    found = _reduce(static, queries, asked, tree, radius, *map(jax.tree.leaves, sides), closure)
    return jax.tree.unflatten(function.results, found)


class _Static(NamedTuple):
    """What is known before tracing.

    Attributes:
        mutual: Whether the queries are the points. If None, they are unless the tree's mask, which
            is traced, leaves out some.
    """

    function: Function
    reduce: str
    exclude_self: bool
    twins: tuple[int | None, ...]
    mutual: bool | None


@jax.jit(static_argnums=0)
def _reduce(
    static: _Static,
    queries: Any,
    asked: Any,
    tree: Points,
    radius: Any,
    x: list,
    y: list,
    closure: list,
) -> list[Array]:
    def search(mutual: bool) -> list[Array]:
        def among(tree: Points) -> list[Array]:
            return _in_space(static, space._replace(tree=tree), x, y, closure)

        space = spaces.prepare(_SPEC, queries, tree, radius, asked, mutual=mutual)
        return trees.searching(space.tree, among, space.queries.shape[0])

    if static.mutual is not None:
        return search(static.mutual)
    is_masked = staleness.in_any_batch(~tree.present)
    return jax.lax.cond(is_masked, lambda: search(False), lambda: search(True))


def _in_space(static: _Static, space: spaces.Space, x: list, y: list, closure: list) -> list[Array]:
    tree, n = space.tree, space.queries.shape[0]
    m, compute, (usable,) = tree.points.shape[0], space.call.dtype, space.usable
    shapes.excluded(_NAME, static.exclude_self, n, m)
    wraps, points = space.wraps, tree.positions(compute)

    def lost(inside: Array, present: Array | None) -> Array:
        unplaced = ~(usable & jnp.isfinite(inside).all(-1))
        return unplaced if present is None else unplaced & present

    def movable(inside: Array, given: Array, *own: Array) -> Array:
        moved = given.astype(compute)
        moved -= sum(lattice.combined(a.astype(compute), space.cell.vectors) for a in own)
        return autodiff.with_derivatives(inside, moved)

    # No pair tells of a point that cannot be found, and the force on it must not be a plausible 0.
    spoilt = jnp.where(lost(points, tree.present), jnp.nan, 1).astype(compute)[:, None]
    points = movable(points, tree.points.astype(compute) * spoilt, *wraps[1:])
    points = jnp.where(tree.present[:, None], points, jnp.nan)
    queries = points if space.mutual else movable(space.inside, space.queries, *wraps[:1])
    near = _near(space, queries, points, static.exclude_self)

    def call(pair: Pairs, of: Arguments) -> list[Array]:
        assert pair.near
        return static.function(of.shared, pair.near.displacement(), *of.x, *of.y)

    pairs = Pairs.of(n, m, near=near, exclude_self=static.exclude_self)
    of_x, of_y = functions.unrounded((x, y))
    given = Arguments(of_x, with_twins(static.twins, of_x, of_y), shared=closure)
    found = results.of(static.function, static.reduce, pairs, given, call)
    rows, shared = [space.queries, *x], [space.cell.vectors, *closure]
    return undefined.marked(lost(space.inside, space.asked), found, rows, shared)


def _near(space: spaces.Space, queries: Array, points: Array, exclude_self: bool) -> Near:
    radius, reaches, nodes = jax.lax.stop_gradient((space.radius, space.reaches, space.tree.nodes))
    strides, own_images = images.strides(reaches), None
    if exclude_self and space.wraps and not space.mutual:
        own = space.wraps[1] - space.wraps[0]
        numbers = (own * strides[None]).sum(-1).astype(queries.dtype)
        own_images = jnp.where((abs(own) <= reaches[None]).all(-1), numbers, jnp.nan)
    return Near(
        queries=queries,
        points=points,
        shift=jnp.zeros(queries.shape[-1], queries.dtype),
        strides=strides.astype(queries.dtype),
        own_images=own_images,
        radius=radius,
        lattice=space.cell.vectors,
        reaches=reaches,
        nodes=(*nodes,),
        has_free_nodes=space.tree.are_free,
        periodic=bool(space.wraps),
        mutual=space.mutual,
    )
