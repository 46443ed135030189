"""radius_reduce."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, autodiff, undefined
from jaxops15._core.branching import in_any_batch
from jaxops15._pairs import operands, scaling, shapes
from jaxops15._pairs.boxes import cells
from jaxops15._pairs.boxes.lattice import Box, Periodic
from jaxops15._pairs.choice import Choice, SegmentIds
from jaxops15._pairs.formulas import functions, results
from jaxops15._pairs.formulas.formula import Outcome
from jaxops15._pairs.formulas.functions import Function
from jaxops15._pairs.formulas.pairs import Exclusions, Near, Pairs, Segments
from jaxops15._pairs.formulas.reduce import over_all_pairs
from jaxops15._pairs.formulas.reduction import Arguments
from jaxops15._pairs.formulas.sides import read_side, require_rows, twins_in, with_twins
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import images
from jaxops15._space import request as requests
from jaxops15._space import space as spaces
from jaxops15._space import tree as trees
from jaxops15._space.index import Index
from jaxops15._space.points import Points
from jaxops15._space.request import Request
from jaxops15._space.tree import Tree

_SPEC = Spec("radius_reduce", "euclidean", 2.0, None)
_NAME = _SPEC.function


def radius_reduce(
    f: Callable[[Array, Any, Any], Any],
    queries: ArrayLike,
    points: ArrayLike | Tree | Index,
    radius: ArrayLike,
    x: Any = None,
    y: Any = None,
    reduce: results.Reduce = "sum",
    *,
    point_radius: ArrayLike | None = None,
    query_where: ArrayLike | None = None,
    exclude_self: bool = False,
    exclude: ArrayLike | None = None,
    segment_ids: SegmentIds | None = None,
    box: Box | None = None,
    periodic: Periodic = True,
    where: ArrayLike | None = None,
) -> Any:
    """For each query i, the reduction of `f(displacement, x[i], y[j])` over the points j near it.

    It is `pair_reduce` over the pairs at a Euclidean distance of at most `radius`, and it makes no
    list of them. The displacement is `points[j] - queries[i] + shifts @ box`, and every periodic
    image counts. The result is differentiable to any order in the positions, `box`, `x`, `y` and
    what `f` closes over. Use `segment_ids` or `jax.vmap` for batches.

    A query that is not finite gets NaN, or -1 for integers, and so do all if a traced radius or box
    cannot be used. A position that is not finite has a gradient of NaN. Mask padding.

    Args:
        f: Any function that `pair_reduce` takes. It gets None for an `x` or `y` that is not given.
        queries: Shape (n, d). With d above 8 there can be no box, and all pairs are tested.
        points: Shape (m, d), or what `build_tree` or `build_index` made of them.
        radius: One number, or (n,). It may be traced, and nothing is differentiated through it.
        x: An array, or a pytree of arrays, with n rows.
        y: Likewise, with m rows.
        reduce: As in `pair_reduce`.
        point_radius: As in `radius_neighbors`, and so are `exclude` and `segment_ids`.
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
    queries, tree, ids = requests.read_points(
        _NAME, queries, points, box, periodic, where, segment_ids
    )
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
    asked = tree.present if query_where is where is not None else query_where
    options = {"point_radius": point_radius, "exclude_self": exclude_self, "exclude": exclude}
    request = requests.read(_SPEC, queries, tree, ids, asked, radius=radius, **options)
    require_rows(_NAME, request.whole_choice, **{name: a.shape[0] for name, a in rows.items()})
    is_own_tree = queries is tree.points and ids is tree.segments and tree.doubted
    static = _Static(
        function, reduce, twins_in(x, y), is_own_tree and asked is None and not request.mutual
    )
    given = Arguments(jax.tree.leaves(sides[0]), jax.tree.leaves(sides[1]), shared=closure)
    if requests.takes_tree(_SPEC, None, tree):
        requests.require_few_images(_SPEC, request)
        found = _reduce(static, request, given)
    else:
        found = _among_all(static, queries, tree.points, request.whole_choice, given)
    return jax.tree.unflatten(function.results, found)


class _Static(NamedTuple):
    """What is known before tracing.

    Attributes:
        may_be_mutual: Whether the queries are the points unless the tree's mask, which is traced,
            leaves out some.
    """

    function: Function
    reduce: str
    twins: tuple[int | None, ...]
    may_be_mutual: bool

    def unrounded(self, given: Arguments) -> Arguments:
        x, y = functions.unrounded((given.x, given.y))
        return given._replace(x=x, y=with_twins(self.twins, x, y))


@jax.jit(static_argnums=0)
def _reduce(static: _Static, request: Request, given: Arguments) -> list[Array]:
    def search(mutual: bool) -> list[Array]:
        def among(tree: Points) -> list[Array]:
            return _in_space(static, space._replace(tree=tree), given)

        space = spaces.prepare(_SPEC, request.but(mutual=mutual))
        return trees.searching(space.tree, among, space.queries.shape[0])

    if not static.may_be_mutual:
        return search(request.mutual)
    is_masked = in_any_batch(~request.tree.present)
    return jax.lax.cond(is_masked, lambda: search(False), lambda: search(True))


def _lost(positions: Array, usable: Array, present: Array | None) -> Array:
    unplaced = ~(usable & jnp.isfinite(positions).all(-1))
    return unplaced if present is None else unplaced & present


def _with_undefined_gradient(points: Array, lost: Array) -> Array:
    """No pair tells of a point that cannot be found, and its force must not be a plausible 0."""
    return autodiff.with_derivatives(
        points, points * jnp.where(lost, jnp.nan, 1).astype(points.dtype)[:, None]
    )


def _in_space(static: _Static, space: spaces.Space, given: Arguments) -> list[Array]:
    tree, choice, compute = space.tree, space.choice, space.call.dtype
    n, m = space.queries.shape[0], tree.points.shape[0]

    def movable(inside: Array, moved: Array, wraps: Array | None, ids: Array | None) -> Array:
        if wraps is not None:
            vectors, _, inverse = cells.of_rows(space.cell, ids)
            moved -= images.combined(cells.converted(wraps, inverse).astype(compute), vectors)
        return autodiff.with_derivatives(inside, moved)

    inside = tree.positions(compute)
    lost = _lost(inside, space.is_usable(tree.segments), tree.findable)
    points = movable(
        inside,
        _with_undefined_gradient(tree.points.astype(compute), lost),
        tree.wraps,
        tree.segments,
    )
    queries = points = jnp.where(tree.findable[:, None], points, jnp.nan)
    if not space.mutual:
        queries = movable(
            space.inside, space.queries.astype(compute), space.query_wraps, choice.query_segments
        )
    near, exclusions = _near(space, queries, points), None
    if choice.exclude is not None:
        indices, numbers = space.exclusions()
        exclusions = Exclusions.of(indices, m, None if numbers is None else numbers.astype(compute))

    def call(pair: Pairs, of: Arguments) -> Outcome:
        assert pair.near
        return Outcome(
            True, False, static.function(of.shared, pair.near.displacement(), *of.x, *of.y)
        )

    pairs = Pairs.of(n, m, near=near, exclusions=exclusions, exclude_self=choice.exclude_self)
    found = results.of(static.function, static.reduce, pairs, static.unrounded(given), call)
    rows, shared = [space.queries, *given.x], [*given.shared]
    (rows if tree.has_boxes else shared).append(near.lattice)
    return undefined.marked(
        _lost(space.inside, space.usable, choice.query_where), found, rows, shared
    )


def _near(space: spaces.Space, queries: Array, points: Array) -> Near:
    tree, choice = space.tree, space.choice
    assert space.radii
    radii, point_radii = space.radii
    reaches, cell = space.of_queries((space.reaches, space.cell))
    own_images = space.own_images if choice.exclude_self else None

    def of_box(a: Array) -> Array:
        return jnp.broadcast_to(a, (queries.shape[0], *a.shape[1:])) if tree.has_boxes else a[0]

    are_alike = point_radii.shape[0] == 1
    radii = radii + point_radii if are_alike else radii
    is_uniform = radii.shape[0] == 1
    return Near(
        queries=queries,
        points=points,
        shift=jnp.zeros(queries.shape[-1], queries.dtype),
        strides=of_box(images.strides(reaches).astype(queries.dtype)),
        own_images=None if own_images is None else own_images.astype(queries.dtype),
        radius=radii if is_uniform else jnp.zeros(1, radii.dtype),
        radii=None if is_uniform else radii,
        point_radii=None if are_alike else point_radii,
        segments=None if tree.segments is None else Segments(choice.query_segments, tree.segments),
        lattice=of_box(cell.vectors),
        boxes=jax.lax.stop_gradient(space.cell.vectors),
        reaches=space.reaches,
        nodes=(*jax.lax.stop_gradient(tree.nodes),),
        has_free_nodes=tree.are_free,
        has_boxes=tree.has_boxes,
        periodic=bool(tree.periodic),
        has_one_side=space.mutual,
        mutual=space.mutual and choice.is_symmetric,
    )


@jax.jit(static_argnums=0)
def _among_all(
    static: _Static, queries: Any, points: Any, choice: Choice, given: Arguments
) -> list[Array]:
    """Where there are too many dimensions for a tree."""
    rows = shapes.as_rows(_SPEC, queries=queries, points=points)
    call, dtype = operands.result_type(_SPEC, [*rows.values()], 2)
    compute, choice = call.unrounded().dtype, choice.checked(_SPEC, rows)
    queries, points = (a.astype(compute) for a in rows.values())
    radii, point_radii = choice.radii(_SPEC, dtype, compute)
    usable = ~choice.has_bad_radius(radii, point_radii)
    points = _with_undefined_gradient(points, _lost(points, usable, choice.where))
    usable &= True if choice.spoilt is None else ~choice.spoilt

    def call_within(_: Pairs, of: Arguments) -> Outcome:
        (query, radius, unit, *x), (point, point_radius, *y) = of.x, of.y
        ends = jax.lax.stop_gradient(point - query) * unit
        is_near = jnp.sqrt((ends * ends).sum()) <= (radius + point_radius) * unit
        return Outcome(is_near, False, static.function(of.shared, point - query, *x, *y))

    # In these units, the squares that matter are in range.
    units = scaling.unit_factor(radii + point_radii.max(initial=0))
    of = static.unrounded(given)
    x = [queries, *(jnp.broadcast_to(a, queries.shape[:1]) for a in (radii, units)), *of.x]
    y = [points, jnp.broadcast_to(point_radii, points.shape[:1]), *of.y]
    found = over_all_pairs(
        static.function, static.reduce, choice, of._replace(x=x, y=y), call_within
    )
    return undefined.marked(
        _lost(queries, usable, choice.query_where), found, [queries, *given.x], given.shared
    )
