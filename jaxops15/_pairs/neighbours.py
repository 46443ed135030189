"""Nearest neighbours by brute force, which measures every pair."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, mesh_axes
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call
from jaxops15._pairs import kernels, operands, radii, shapes
from jaxops15._pairs.formulas import metrics as users
from jaxops15._pairs.scan import scan
from jaxops15._pairs.spec import Spec


class Neighbors(NamedTuple):
    """What `knn` returns: two arrays of shape (..., n, k), the nearest first."""

    distances: Array
    indices: Array


jax.export.register_namedtuple_serialization(Neighbors, serialized_name="jaxops15.Neighbors")


def brute_force(
    spec: Spec,
    k: int,
    exclude_self: bool,
    parameter: Any,
    queries: Any,
    points: Any,
    where: Any,
    query_where: Any,
    *,
    kernel: Kernel = kernels.neighbours,
    radius: Any = None,
) -> tuple[Neighbors, Any, Any]:
    """The unrounded neighbours, their dtype, and with a radius how many points are within it."""
    rows, counts = shapes.as_rows(spec, queries=queries, points=points), None
    n, m = (a.shape[-2] for a in rows.values())
    check_sizes(m, k)
    masks = {
        name: shapes.per_row(spec.function, name, mask, of, rows[of])
        for name, mask, of in (("where", where, "points"), ("query_where", query_where, "queries"))
        if mask is not None
    }
    arguments.require_boolean(spec.function, masks)
    others = {name: ("m" if name == "where" else "n", mask) for name, mask in masks.items()}
    excluded = shapes.excluded(spec.function, exclude_self, n, m)
    if isinstance(parameter, users.Traced):
        sides = {"queries": ("nd", rows["queries"]), "points": ("md", rows["points"])}
        results, masks, dtype = users.nearest(spec, parameter, k, exclude_self, sides | others)
        if radius is not None:
            radius = radii.widened(radius, dtype, results[0].dtype)
            counts = users.count(spec, parameter, radius, exclude_self, sides | others)
    else:
        x1, x2, w, call, dtype, masks = operands.prepare(spec, rows, parameter, others)
        present = masks.get("where", jnp.ones(m, bool))
        given = x1, x2, *(arguments.with_rank(a, x1.ndim - 1) for a in (present, excluded)), *w
        results = kernel(*given, call=call.unrounded().with_attributes(k=k))
        if radius is not None:
            radius = radii.widened(radius, dtype, results[0].dtype)
            counts = _count(call.unrounded(), radius, *jax.lax.stop_gradient(given))
    asked = masks.get("query_where")
    if counts is not None and asked is not None:
        counts = jnp.where(asked, counts, 0)
    return finished(Neighbors(*results), m, exclude_self or "where" in masks, asked), dtype, counts


def _count(
    call: Call, radius: Array, x1: Array, x2: Array, present: Array, excluded: Array, *w: Array
) -> Array:
    # The last bits of distances from products are not those of the lists.
    call = call.with_attributes(by_differences=True)

    def step(queries: Array, points: Array, present: Array, indices: Array) -> Array:
        distances = kernels.distances(queries[..., 0, :], points[..., 0, :, :], *w, call=call)
        near = (distances <= radius) & present[..., 0]
        return (near & (indices[..., 0] != excluded[..., None])).sum(-1)

    x2, present = mesh_axes.gathered(x2, [-2]), mesh_axes.gathered(present)
    indices = arguments.with_rank(jnp.arange(x2.shape[-2]), present.ndim)
    return scan(
        step, x1, x2, *(a[..., None, :, None] for a in (present, indices)), add=True, width=1
    )


def finished(found: Neighbors, m: Any, may_miss: bool, asked: Array | None) -> Neighbors:
    found = _with_nan_last(found, m) if may_miss else found
    if asked is None:
        return found
    pairs = zip(found, (jnp.inf, m), strict=True)
    return Neighbors(*(jnp.where(asked[..., None], a, missing) for a, missing in pairs))


def check_sizes(m: Any, k: int) -> None:
    if k < 0 or (not jax.export.is_symbolic_dim(m) and k > m):
        raise ValueError(
            f"knn: k={k} is out of range: it must be from 0 to the number of points, {m}. To get "
            "more columns, pad the points and mask the padding with where=."
        )
    # The index m stands for a missing neighbour.
    if not jax.export.is_symbolic_dim(m) and m > jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
        raise ValueError(f"knn: int32 cannot hold the indices of {m} points. Set jax_enable_x64.")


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
