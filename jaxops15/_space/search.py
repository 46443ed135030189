"""Lists of neighbours by way of a tree."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import autodiff
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call
from jaxops15._pairs import gradients, shapes
from jaxops15._pairs import kernels as brute
from jaxops15._pairs.boxes import cells
from jaxops15._pairs.tree import images, kernels
from jaxops15._pairs.tree.search import Search
from jaxops15._space import tree as trees
from jaxops15._space.points import Points
from jaxops15._space.space import Space


def neighbours(space: Space, search: str, k: int) -> list[Array]:
    """The distances, which are differentiable, and the indices, the shifts and the counts.

    The space's tree may be doubted.
    """
    call = space.call.with_attributes(k=k, search=search)
    fixed = space._replace(cell=jax.lax.stop_gradient(space.cell))

    def among(tree: Points) -> list[Array]:
        own = fixed._replace(tree=tree)
        rest = *own.left_out, *own.for_shifts
        if search == "within" and dict(call.attributes)["metric"] == "euclidean":
            return own.search(kernels.neighbours, *rest, call=call)
        return own.search.by_tree().search(kernels.neighbours, *rest, call=call)

    distances, indices, shifts, counts = trees.searching(
        jax.lax.stop_gradient(space.tree), among, space.inside.shape[-2]
    )
    moves = None
    if space.tree.periodic:  # In the user's basis, long vectors could cancel.
        vectors, _, inverse = jax.tree.map(
            lambda a: a[..., None, :, :], space.of_queries(space.cell)
        )
        moves = images.combined(cells.converted(shifts, inverse).astype(call.dtype), vectors)
    plain = call.but(attributes=(("metric", dict(call.attributes)["metric"]), ("p", 2.0)))
    rows = (a.astype(call.dtype) for a in (space.queries, space.tree.points))
    again = gradients.to_neighbours(plain, indices, *rows, moves=moves)
    distances = autodiff.with_derivatives(distances, again)
    return [jnp.where(space.usable[..., None], distances, jnp.nan), indices, shifts, counts]


def _pays(platform: str, n: int, m: int, d: int, k: int) -> bool:
    """Whether a tree is the faster way, for n queries in all against each set of m points.

    The CPU's costs are nanoseconds on two cores, fitted to Gaussian points. A GPU builds with a
    sort for each level, and measures pairs so fast that only large sets can pay.
    """
    if platform == "cuda":
        return min(n, m) >= 1 << 17 and d <= 4
    sorting = (m * math.log2(m) + n * math.log2(n)) * (1.2 + 1.4 * d)
    walk = 30 + min(0.8 * m, 60 * 1.65**d * k**0.4)
    return 20_000 + sorting + n * walk < n * (0.33 * m + 8 * k * math.log(m / k))


def pays_for_segments(queries: Any, points: Any, k: int) -> bool:
    """Their sizes are not known, but a small segment costs a tree little."""
    (m, d), n = points.shape[-2:], shapes.count_of(queries)
    if any(map(jax.export.is_symbolic_dim, (n, m))) or not 0 < k <= m or n in (0, math.inf):
        return False
    return _pays("cpu", n, m, d, k)


def _either(x1: Array, x2: Array, present: Array, excluded: Array, **attributes: Any) -> Any:
    """It is traced only when a call is lowered, and so it sees the batches that vmap has made."""
    del attributes["sum_axes"]
    call = Call(x1.dtype, x64=excluded.dtype == jnp.int64, attributes=tuple(attributes.items()))
    (m, d), k = x2.shape[-2:], attributes["k"]

    def by_brute_force() -> Any:
        return brute.neighbours(x1, x2, present, excluded, call=call)

    def by_tree() -> Any:
        nodes = kernels.tree(x2, present, kernels.one_segment(x2), call=Call(call.dtype))
        left_out = kernels.leaving_out(x1.ndim - 2, excluded[..., 0])
        search = call.with_attributes(half=False, s=0, search="nearest")
        space = Search.of(x1, x2, nodes=(*nodes,)).by_tree()
        return space.search(kernels.neighbours, *left_out, call=search)[:2]

    sets = math.prod(jnp.broadcast_shapes(x2.shape[:-2], present.shape[:-1]))
    queries = math.prod(jnp.broadcast_shapes(x1.shape[:-1], (*x2.shape[:-2], 1)))
    if any(map(jax.export.is_symbolic_dim, (queries, sets, m))) or not k * queries * sets:
        return by_brute_force()
    n = max(queries // sets, x1.shape[-2])
    trees = {name: by_tree for name in ("cpu", "cuda") if _pays(name, n, m, d, k) and m < 2**31 - 1}
    return (
        jax.lax.platform_dependent(default=by_brute_force, **trees) if trees else by_brute_force()
    )


# The kernel of brute force, but by way of a tree where that is faster.
either = Kernel("knn_either", brute.neighbours.signature, _either)
gradients.define_for_neighbours(either)
