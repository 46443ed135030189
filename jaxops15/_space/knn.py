"""knn, which chooses between a tree and brute force."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops15._core import arguments, entry
from jaxops15._pairs import kernels, neighbours, shapes
from jaxops15._pairs.boxes.lattice import Box, Periodic
from jaxops15._pairs.choice import SegmentIds
from jaxops15._pairs.formulas import metrics as users
from jaxops15._pairs.neighbours import BruteForce, Neighbors
from jaxops15._pairs.spec import Metric, Spec
from jaxops15._space import request as requests
from jaxops15._space import search
from jaxops15._space import space as spaces
from jaxops15._space.index import Index
from jaxops15._space.points import Points
from jaxops15._space.request import Request
from jaxops15._space.tree import Tree


@entry.public
def knn(
    queries: ArrayLike,
    points: ArrayLike | Tree | Index,
    k: int,
    *,
    p: float = 2.0,
    where: ArrayLike | None = None,
    query_where: ArrayLike | None = None,
    exclude_self: bool = False,
    exclude: ArrayLike | None = None,
    segment_ids: SegmentIds | None = None,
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
        points: Shape (..., m, d), or what `build_tree` or `build_index` made of them.
        k: A static integer from 0 to m.
        where: Boolean, (..., m): the points that may be found. The others may hold NaN.
        query_where: Boolean, (..., n): the queries that have neighbours at all.
        exclude_self: Leaves out point i for query i. It needs n = m.
        exclude: Integers (..., n, e): the points that each query leaves out, padded with -1 or m.
        segment_ids: A pair of integer arrays (..., n) and (..., m), or one for both, in any order.
            A query finds only the points with its own id, and a negative id is padding. For a tree
            that has segments, one array is the queries'.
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
    queries, tree, ids = requests.read_points(
        "knn", queries, points, box, periodic, where, segment_ids
    )
    spec, parameter = read_metric("knn", queries, tree, p, metric, dtype, w, V, VI)
    request = requests.read(
        spec, queries, tree, ids, query_where, exclude_self=exclude_self, exclude=exclude
    )
    if not requests.takes_tree(spec, parameter, tree, required=method == "tree"):
        method = "brute"
    elif method == "auto" and ids is not None and not tree.nodes:
        method = "tree" if search.pays_for_segments(queries, tree.points, k) else "brute"
    if method == "tree" or tree.periodic or (tree.nodes and method == "auto"):
        requests.require_few_images(spec, request)
        return _in_tree(spec, k, method, request.but(mutual=False))
    return _knn(
        spec, k, method, parameter, queries, tree.points, request.whole_choice, tree.rounded
    )


def read_metric(
    function: str, queries: Any, tree: Points, p: Any, metric: Any, dtype: Any, *parameters: Any
) -> tuple[Spec, Any]:
    if not (tree.nodes or tree.metric):
        shapes.warn_of_pair_masks(function, queries, tree.points, where=tree.present)
    if tree.metric and any(a is not None for a in parameters):
        raise ValueError(f"{function}: an index takes no w, V or VI. Search index.points.")
    if metric is None and isinstance(p, float) and p == 2:
        metric = tree.metric
    return users.read(function, p, metric, dtype, *parameters, queries=queries, points=tree.points)


@jax.jit(static_argnums=(0, 1, 2))
def _in_tree(spec: Spec, k: int, method: str, request: Request) -> Neighbors:
    space = spaces.prepare(spec, request, sort=method != "brute")
    neighbours.check_sizes(m := space.tree.points.shape[-2], k)
    listed = neighbours.with_spare(k, space.choice, m)
    found = Neighbors(
        *(a[..., :listed] for a in search.neighbours(space, "nearest", max(listed, 1))[:2])
    )
    choice = space.choice
    if request.tree.present is not None or space.tree.segments is not None:
        choice = choice.but(where=space.tree.present)
    found = neighbours.finished(neighbours.less_excluded(found, k, choice, m), m, choice)
    found = neighbours.blanked(found, ~space.usable, jnp.nan, m) if space.tree.has_boxes else found
    return Neighbors(arguments.rounded(found.distances, space.dtype), found.indices)


@jax.jit(static_argnums=(0, 1, 2))
def _knn(spec: Spec, k: int, method: str, *given: Any) -> Neighbors:
    among = BruteForce(spec, *given)
    neighbours.check_sizes(among.m, k)
    found = among.nearest(k, search.either if method == "auto" else kernels.neighbours)
    return Neighbors(arguments.rounded(found.distances, among.dtype), found.indices)
