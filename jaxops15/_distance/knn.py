"""Exact nearest neighbours."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops15._core import arguments, mesh_axes
from jaxops15._distance import kernels, operands
from jaxops15._distance.operands import Spec


class Neighbors(NamedTuple):
    """What `knn` returns: two arrays of shape (..., n, k), the nearest first."""

    distances: Array
    indices: Array


def knn(
    queries: ArrayLike,
    points: ArrayLike,
    k: int,
    *,
    p: float = 2.0,
    where: ArrayLike | None = None,
    query_where: ArrayLike | None = None,
    exclude_self: bool = False,
    metric: str | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Neighbors:
    """Each query's k nearest points, exactly, and without the matrix of all distances.

    Like `scipy.spatial.KDTree.query`, for any of `cdist`'s metrics and options; `V` and `VI` are
    never estimated. Points are ranked before their distances are rounded to a half type. Ties go to
    the lower index, and NaN comes last.

    Where masks leave fewer than k points, a missing neighbour has distance inf and index m, and
    passes no gradient. The other distances are differentiable.

    Args:
        queries: Shape (..., n, d).
        points: Shape (..., m, d).
        k: A static integer from 0 to m.
        where: Boolean, (..., m): the points that may be found. The others may hold NaN.
        query_where: Boolean, (..., n): the queries that have neighbours at all.
        exclude_self: Leaves out point i for query i. It needs n = m.

    >>> x = jnp.array([[0.0], [1.0], [5.0]])
    >>> distances, indices = jaxops15.knn(x, x, 1, exclude_self=True)
    >>> distances.ravel(), indices.ravel()
    (Array([1., 1., 4.], dtype=float32), Array([1, 0, 1], dtype=int32))
    """
    k = arguments.static_integer("knn", "k", k)
    spec, parameter = operands.split("knn", metric, p, dtype, w, V, VI)
    return _knn(spec, k, bool(exclude_self), parameter, queries, points, where, query_where)


@jax.jit(static_argnums=(0, 1, 2))
def _knn(
    spec: Spec,
    k: int,
    exclude_self: bool,
    parameter: Any,
    queries: Any,
    points: Any,
    where: Any,
    query_where: Any,
) -> Neighbors:
    rows = operands.as_rows(spec, queries=queries, points=points)
    n, m = (a.shape[-2] for a in rows.values())
    _check_sizes(n, m, k, exclude_self)
    masks = {
        name: operands.per_row("knn", name, mask, of, rows[of])
        for name, mask, of in (("where", where, "points"), ("query_where", query_where, "queries"))
        if mask is not None
    }
    arguments.require_boolean("knn", masks)
    batches = {name: mask.shape[:-1] for name, mask in masks.items()}
    x1, x2, w, call, dtype = operands.prepare(
        spec, rows, parameter, batches=batches, mask=masks.get("where")
    )

    present = masks.get("where", jnp.ones(m, bool))
    excluded = jnp.arange(n) if exclude_self else jnp.full(n, -1)
    per_row = (arguments.with_rank(a, x1.ndim - 1) for a in (present, excluded))
    found = Neighbors(
        *kernels.neighbours(x1, x2, *per_row, *w, call=call.unrounded().with_attributes(k=k))
    )
    if exclude_self or "where" in masks:
        found = _with_nan_last(found, m)
    if "query_where" in masks:
        asked = arguments.with_rank(masks["query_where"][..., None], x1.ndim)
        found = Neighbors(
            jnp.where(asked, found.distances, jnp.inf), jnp.where(asked, found.indices, m)
        )
    return Neighbors(arguments.rounded(found.distances, dtype), found.indices)


def _check_sizes(n: Any, m: Any, k: int, exclude_self: bool) -> None:
    if k < 0 or (not jax.export.is_symbolic_dim(m) and k > m):
        raise ValueError(
            f"knn: k={k} is out of range: it must be from 0 to the number of points, {m}. To get "
            "more columns, pad the points and mask the padding with where=."
        )
    # The index m stands for a missing neighbour.
    if not jax.export.is_symbolic_dim(m) and m > jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
        raise ValueError(f"knn: int32 cannot hold the indices of {m} points. Set jax_enable_x64.")
    if exclude_self and n != m:
        raise ValueError(
            "knn: exclude_self leaves out the pairs (i, i), so it needs as many queries as points, "
            f"not {n} and {m}. Mask single points with where=."
        )


def _with_nan_last(found: Neighbors, m: Any) -> Neighbors:
    """The kernel takes a NaN rather than nothing. But a missing neighbour's inf sorts before it."""

    def reorder(values: Array, distances: Array, indices: Array) -> Array:
        k = indices.shape[-1]
        slots = arguments.with_rank(jnp.arange(k), indices.ndim)
        missing, nan = (a.sum(-1, keepdims=True) for a in (indices == m, jnp.isnan(distances)))
        sources = jnp.where(
            slots < k - nan - missing, slots, jnp.where(slots < k - nan, k - 1, slots - missing)
        )
        return jnp.take_along_axis(values, sources, -1, mode="clip")

    return Neighbors(
        *(mesh_axes.per_batch(reorder, "nk,nk,nk->nk", a, *found, splittable="n") for a in found)
    )
