"""Goes through the pairs within a radius, in packed blocks.

A search first counts each query's pairs. That numbers all the pairs, query after query, and a
second search writes out a stretch of them at a time. A stretch may begin and end among one query's
pairs. It is cut into blocks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core.signature import Call
from jaxops15._pairs.blocks.evaluation import Block
from jaxops15._pairs.formulas.pairs import Near
from jaxops15._pairs.tree import kernels
from jaxops15._pairs.tree.search import Search, Sorted

_T = TypeVar("_T")

# In pairs. A shorter stretch would not keep the threads busy, and a longer would leave the cache.
_STRETCHES, _MOST_SEARCHES = {"cpu": 1 << 17, "cuda": 1 << 21}, 8
# A stretch looks at as many queries as would fill it if each had the fewest pairs. Few queries get
# small blocks, as if each had the most.
_FEWEST_PAIRS, _MOST_PAIRS, _LEAST_BLOCK = 4, 64, 1024


def fold(
    near: Near,
    batch: Sequence[Any],
    size: int,
    platform: str | None,
    visit: Callable[[Block, Array, _T], _T],
    state: _T,
) -> _T:
    """Calls `visit(block, which of its pairs exist, state)` for blocks of at most `size` pairs."""
    search, n = near.search(), near.queries.shape[-2]
    # A device may have only some queries.
    search = search.but(mutual=search.mutual and n == near.points.shape[-2])
    space = search.sorted_for(platform)
    order = space.space.order if search.mutual else _in_order(search, platform)
    return fold_sorted(space, order, near.periodic, batch, size, platform, visit, state)


def fold_sorted(
    space: Sorted,
    order: Array,
    periodic: bool,
    batch: Sequence[Any],
    size: int,
    platform: str | None,
    visit: Callable[[Block, Array, _T], _T],
    state: _T,
) -> _T:
    """The same once the points are sorted. The queries are taken in the given order."""
    (n, d), dtype = space.space.queries.shape[-2:], space.space.queries.dtype
    queries = math.prod(batch) * n
    if not jax.export.is_symbolic_dim(queries) and queries >= 2**30:
        raise ValueError(
            f"A search within a radius has {queries} queries in all its batches. Work on fewer "
            "than 2^30."
        )
    m = space.space.rows.shape[-2]
    stretch_pairs = _STRETCHES["cuda" if platform == "cuda" else "cpu"]
    if not any(map(jax.export.is_symbolic_dim, (queries, m))):
        size = min(size, max(_MOST_PAIRS * queries, min(queries * m, _LEAST_BLOCK)))
        # A query is searched for again in each stretch that it has a part in.
        stretch_pairs = max(stretch_pairs, m // _MOST_SEARCHES)
    length = size * max(stretch_pairs // size, 1)

    counting = Call(dtype).with_attributes(
        metric="euclidean", half=False, s=0, k=0, search="within"
    )
    counts = space.search(kernels.neighbours, *kernels.leaving_out(len(batch)), call=counting)[-1]
    numbered = jnp.broadcast_to(order, (*batch, n)), counts.astype(jnp.int32)
    space, numbered = jax.tree.map(lambda a: flattened(a, batch), (space, numbered))
    window = length // _FEWEST_PAIRS + 1
    if not jax.export.is_symbolic_dim(queries):
        window = min(window, queries)
    call = Call(dtype).with_attributes(k=length, s=d * periodic, window=window)

    def stretch(both: tuple[Array, _T]) -> tuple[Array, _T]:
        *lists, cursor, _ = space.search(kernels.stretch, *numbered, both[0], call=call)
        found = kernels.Cursor(*cursor[0]).found

        def step(number: Array, state: _T) -> _T:
            slots = number * size + jnp.arange(size, dtype=jnp.int32)
            # Beyond the last pair, that stands in.
            x, y, shifts = (
                a[0]
                .at[jnp.minimum(slots, found - 1)]
                .get(mode="promise_in_bounds", wrap_negative_indices=False)
                for a in lists
            )
            block = Block((*batch, n), x, y, shifts if periodic else None)
            return visit(block, slots < found, state)

        return cursor, jax.lax.fori_loop(jnp.int32(0), (found + size - 1) // size, step, both[1])

    def goes_on(both: tuple[Array, _T]) -> Array:
        return kernels.Cursor(*both[0][0]).query < jnp.int32(queries)

    start = jnp.zeros((1, len(kernels.Cursor._fields)), jnp.int32)
    return jax.lax.while_loop(goes_on, stretch, (start, state))[1]


def _in_order(search: Search, platform: str | None) -> Array:
    """Their indices or the complements of those, so that each is near the one before it."""
    if platform == "cpu":
        return search.queries_in_order()
    return jnp.arange(
        search.queries.shape[-2], dtype=jnp.int32
    )  # Sorting would cost more than it saves.


def flattened(a: Array, batch: Sequence[Any]) -> Array:
    """With one batch dimension."""
    own, core = a.shape[: len(batch)], a.shape[len(batch) :]
    whole = a if math.prod(own) == 1 else jnp.broadcast_to(a, (*batch, *core))
    return whole.reshape(math.prod(whole.shape[: len(batch)]), *core)
