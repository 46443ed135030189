"""knn, which chooses between a tree and brute force."""

from typing import Any, Literal

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxops15._core import arguments, entry
from jaxops15._pairs import kernels, shapes
from jaxops15._pairs.formulas import metrics as users
from jaxops15._pairs.neighbours import Neighbors, brute_force, check_sizes, finished
from jaxops15._pairs.spec import Metric, Spec, read_spec
from jaxops15._space import search
from jaxops15._space import space as spaces
from jaxops15._space import tree as trees
from jaxops15._space.lattice import Box, Periodic
from jaxops15._space.points import Points
from jaxops15._space.tree import Tree


@entry.public
def knn(
    queries: ArrayLike,
    points: ArrayLike | Tree,
    k: int,
    *,
    p: float = 2.0,
    where: ArrayLike | None = None,
    query_where: ArrayLike | None = None,
    exclude_self: bool = False,
    metric: Metric | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    method: Literal["auto", "tree", "brute"] = "auto",
    box: Box | None = None,
    periodic: Periodic = True,
) -> Neighbors:
    """Each query's k nearest points, exactly, and without the matrix of all distances.

    Like `scipy.spatial.KDTree.query`, for any of `cdist`'s metrics and options; `V` and `VI` are
    never estimated. Points are ranked before their distances are rounded to a half type. Ties go to
    the lower index, and NaN comes last.

    Where masks leave fewer than k points, a missing neighbour has distance inf and index m, and
    passes no gradient. The other distances are differentiable.

    Args:
        queries: Shape (..., n, d).
        points: Shape (..., m, d), or what `build_tree` made of them.
        k: A static integer from 0 to m.
        where: Boolean, (..., m): the points that may be found. The others may hold NaN.
        query_where: Boolean, (..., n): the queries that have neighbours at all.
        exclude_self: Leaves out point i for query i. It needs n = m.
        method: All give the same result. A tree serves the Euclidean, squared, cityblock and
            Chebyshev distances without weights, in 1 to 8 dimensions.
        box: As in `build_tree`, and so is `periodic`. Each point counts by its nearest image. It
            needs what a tree does. A traced box that cannot be used gives distances of NaN.

    >>> x = jnp.array([[0.0], [1.0], [5.0]])
    >>> distances, indices = jaxops15.knn(x, x, 1, exclude_self=True)
    >>> distances.ravel(), indices.ravel()
    (Array([1., 1., 4.], dtype=float32), Array([1, 0, 1], dtype=int32))
    """
    k = arguments.static_integer("knn", "k", k)
    arguments.require_choice("knn", "method", method, ("auto", "tree", "brute"))
    tree = trees.read("knn", points, box, periodic, where)
    spec, parameter = read_metric("knn", queries, tree, p, metric, dtype, w, V, VI)
    static = spec, k, bool(exclude_self), method
    if not by_tree(spec, parameter, tree, required=method == "tree"):
        static = *static[:3], "brute"
    elif method == "tree" or tree.periodic or (tree.nodes and method == "auto"):
        spaces.check_images(spec, tree, None)
        return _in_tree(*static, queries, tree, query_where)
    return _knn(*static, parameter, queries, tree.points, tree.present, query_where)


def read_metric(
    function: str, queries: Any, tree: Points, p: Any, metric: Any, dtype: Any, *parameters: Any
) -> tuple[Spec, Any]:
    if not tree.nodes:
        shapes.warn_of_pair_masks(function, queries, tree.points, where=tree.present)
    if callable(metric):
        rows = {"queries": queries, "points": tree.points}
        return users.metric(function, p, metric, dtype, *parameters, **rows)
    return read_spec(function, metric, p, dtype, *parameters)


def by_tree(spec: Spec, parameter: Any, tree: Points, required: bool) -> bool:
    """Whether a tree can serve. A box requires that too."""
    fits = spec.metric in spaces.METRICS and parameter is None
    if not fits and (required or tree.periodic):
        raise ValueError(
            f"{spec.function}: a tree or a box needs one of the metrics {', '.join(spaces.METRICS)}"
            ", without w. To weight the axes, scale the points and the box."
        )
    return fits and (required or bool(tree.periodic) or trees.serves(tree.points.shape[-1]))


@jax.jit(static_argnums=(0, 1, 2, 3))
def _in_tree(
    spec: Spec,
    k: int,
    exclude_self: bool,
    method: str,
    queries: Any,
    tree: Points,
    query_where: Any,
) -> Neighbors:
    space = spaces.prepare(spec, queries, tree, None, query_where, sort=method != "brute")
    check_sizes(m := tree.points.shape[-2], k)
    excluded = space.excluded(spec.function, exclude_self)
    found = Neighbors(
        *(a[..., :k] for a in search.neighbours(space, "nearest", max(k, 1), excluded)[:2])
    )
    found = finished(found, m, exclude_self or tree.present is not None, space.asked)
    return Neighbors(arguments.rounded(found.distances, space.dtype), found.indices)


@jax.jit(static_argnums=(0, 1, 2, 3))
def _knn(spec: Spec, k: int, exclude_self: bool, method: str, *given: Any) -> Neighbors:
    kernel = search.either if method == "auto" else kernels.neighbours
    found, dtype, _ = brute_force(spec, k, exclude_self, *given, kernel=kernel)
    return Neighbors(arguments.rounded(found.distances, dtype), found.indices)
