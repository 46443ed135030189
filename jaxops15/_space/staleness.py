"""Whether a tree still describes its points.

`jit` and `vmap` put a pytree together from its leaves just as `jax.tree.map` does, so only the
values can tell whether somebody has changed them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core import arguments, mesh_axes
from jaxops15._core.branching import in_any_batch
from jaxops15._pairs.boxes import cells
from jaxops15._pairs.tree import reference
from jaxops15._space.points import Points

# How many points are compared. To compare all would cost a few queries far more than their search.
_LEAST_COMPARED, _COMPARED_PER_QUERY = 2048, 2


def has_a_trees_types(given: Points) -> bool:
    *batch, m, d = np.shape(given.points)
    real, leaves = given.nodes[0].dtype, reference.leaves_of(m)
    arrays = [given.present, *given.nodes]
    types = [(bool, m), (real, m, d), (np.int32, m), (real, leaves, 4, d), (np.int32, leaves, 2)]
    if given.periodic:
        arrays += [given.lattice, given.inside, given.wraps]
        boxes = np.shape(given.lattice)[-3:-2] * given.has_boxes
        types += [(real, *boxes, d, d), (real, m, d), (np.int32, m, d)]
    if given.segments is not None:
        arrays, types = [*arrays, given.segments], [*types, (np.int32, m)]
    pairs = zip(arrays, types, strict=True)
    return all(a.dtype == dtype and a.shape == (*batch, *core) for a, (dtype, *core) in pairs)


def is_stale(given: Points, queries: Any) -> Array:
    """Of any tree in the batch. With a number of queries, it may look at a sample of the points."""
    m, stride = given.points.shape[-2], 1
    if not jax.export.is_symbolic_dim(m) and not m:
        return jnp.array(False)
    if queries is not None and not any(map(jax.export.is_symbolic_dim, (m, queries))):
        stride = -(-m // (_LEAST_COMPARED + _COMPARED_PER_QUERY * queries))

    cores: list[Any] = []
    given.map(lambda core, a: cores.append((core, a)))

    def local(*shards: Array) -> Array:
        rest = iter(shards)
        return _differs(given.map(lambda *_: next(rest)), stride)

    text = ",".join(core for core, _ in cores) + "->"
    return in_any_batch(mesh_axes.per_batch(local, text, *(a for _, a in cores)))


def _differs(given: Points, stride: int) -> Array:
    """For each tree: whether a sampled row is not its point's, or lies outside its leaf's box."""
    rows, order, boxes, _ = given.nodes
    *batch, m, d = rows.shape
    rows, order = rows[..., ::stride, :], order[..., ::stride]
    index = jnp.where(order < 0, ~order, order)
    take = functools.partial(jnp.take_along_axis, axis=-2, mode="clip")

    def unequal(a: Array, b: Array) -> Array:
        return ((a != b) & ((a == a) | (b == b))).any(-1)

    wrong = (index >= m) | (
        take(given.findable[..., None], index[..., None])[..., 0] != (order >= 0)
    )
    points = take(given.points, index[..., None]).astype(rows.dtype)
    ids = (
        None
        if given.segments is None
        else take(given.segments[..., None], index[..., None])[..., 0]
    )
    if given.cell:
        points, wraps = cells.wrap(
            points, given.cell, given.periodic, ids if given.has_boxes else None
        )
        wrong |= unequal(points, take(given.inside, index[..., None]))
        wrong |= unequal(wraps, take(given.wraps, index[..., None]))
    regular = (order >= 0) & ~jnp.isnan(points).any(-1)
    wrong |= unequal(rows, jnp.where(regular[..., None], points, jnp.nan))
    if ids is not None:  # Any will do that ascend among the rows of each kind.
        is_alike = (order[..., 1:] >= 0) & (regular[..., 1:] == regular[..., :-1])
        wrong |= (is_alike & (ids[..., 1:] < ids[..., :-1])).any(-1, keepdims=True)

    # As in src/ops/space/tree.h.
    leaves, leaf = reference.leaves_of(m), jnp.arange(m)[::stride] // reference.LEAF_ROWS
    is_second = (leaf % 2 == 1) | (leaf == leaves - 1)
    entry = jnp.where(is_second, 2 * leaf + (leaf > 0).astype(leaf.dtype), 2 * leaf + 2)
    box = take(
        boxes.reshape(*batch, 2 * leaves, 2 * d), arguments.with_rank(entry[:, None], rows.ndim)
    )
    return (wrong | ((rows < box[..., :d]) | (rows > box[..., d:])).any(-1)).any(-1)
