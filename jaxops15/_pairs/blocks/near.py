"""Goes through the pairs within a radius, in packed blocks.

A search first counts each query's pairs. That numbers all the pairs, query after query, and a
second search writes out a stretch of them at a time. A stretch may begin and end among one query's
pairs. It is cut into blocks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core.signature import Call
from jaxops15._pairs.blocks.evaluation import Block
from jaxops15._pairs.formulas.pairs import Near
from jaxops15._pairs.tree import kernels

_T = TypeVar("_T")

# In pairs. A shorter stretch would not keep the threads busy, and a longer would leave the cache.
_STRETCHES, _MOST_SEARCHES = {"cpu": 1 << 17, "cuda": 1 << 21}, 8
# A stretch looks at as many queries as would fill it if each had the fewest pairs. Few queries get
# small blocks, as if each had the most.
_FEWEST_PAIRS, _MOST_PAIRS, _LEAST_BLOCK = 4, 64, 1024


class _Cursor(NamedTuple):
    query: Array  # The next one's place among those of all batches.
    given: Array  # How many of its pairs have been visited.


def fold(
    near: Near,
    batch: Sequence[Any],
    size: int,
    platform: str | None,
    visit: Callable[[Block, Array, _T], _T],
    state: _T,
) -> _T:
    """Calls `visit(block, which of its pairs exist, state)` for blocks of at most `size` pairs."""
    (n, d), dtype = near.queries.shape[-2:], near.queries.dtype
    queries = math.prod(batch) * n
    if not jax.export.is_symbolic_dim(queries) and queries >= 2**30:
        raise ValueError(f"radius_reduce: a batch has {queries} queries. Work on fewer than 2^30.")
    m, stretch_pairs = near.points.shape[-2], _STRETCHES["cuda" if platform == "cuda" else "cpu"]
    if not any(map(jax.export.is_symbolic_dim, (queries, m))):
        size = min(size, max(_MOST_PAIRS * queries, min(queries * m, _LEAST_BLOCK)))
        # A query is searched for again in each stretch that it has a part in.
        stretch_pairs = max(stretch_pairs, m // _MOST_SEARCHES)
    length = size * max(stretch_pairs // size, 1)
    window = jax.core.min_dim(queries, max(length // _FEWEST_PAIRS, 1))

    space = [_flattened(a, batch) for a in near.space]
    order = _in_order(near, platform)
    search = Call(dtype).with_attributes(metric="euclidean", half=False, s=0, k=0, search="within")
    nobody = jnp.full((*(1,) * len(batch), 1), -1, jnp.int32)
    counts = kernels.neighbours(*near.space, nobody, call=search)[-1]
    counts = jnp.take_along_axis(*jnp.broadcast_arrays(counts, order), -1, mode="clip")
    counts = jnp.pad(jnp.broadcast_to(counts, (*batch, n)).ravel().astype(jnp.int32), (0, window))
    order = jnp.broadcast_to(order, (*batch, n)).reshape(-1, n)
    writing = Call(dtype).with_attributes(k=length, s=d * near.periodic)

    def stretch(both: tuple[_Cursor, _T]) -> tuple[_Cursor, _T]:
        cursor, state = both
        left = jax.lax.dynamic_slice_in_dim(counts, cursor.query, window).at[0].add(-cursor.given)
        # Reals cannot overflow, and they are exact as far as the stretch goes.
        ends = jnp.minimum(left.astype(jnp.float32).cumsum(), length + 1).astype(jnp.int32)
        offsets = jnp.concatenate([-cursor.given[None], ends])
        given = *space, order, cursor.query.reshape(1, 1), offsets[None]
        lists = [a[0] for a in kernels.stretch(*given, call=writing)]
        found = jnp.minimum(ends[-1], length)

        def step(number: Array, state: _T) -> _T:
            x, y, shifts = (jax.lax.dynamic_slice_in_dim(a, number * size, size) for a in lists)
            exists = number * size + jnp.arange(size, dtype=jnp.int32) < found
            x, y, shifts = Block((), x, y, shifts).standing_in(exists)[1:]
            *places, x = _unravelled(x, [*batch, n])
            return visit(Block((*places,), x, y, shifts if near.periodic else None), exists, state)

        state = jax.lax.fori_loop(jnp.int32(0), (found + size - 1) // size, step, state)
        done = (ends <= length).sum(dtype=jnp.int32)
        rest = jnp.where(done < jnp.int32(window), length - offsets[done], 0)
        return _Cursor(cursor.query + done, rest), state

    start = _Cursor(jnp.int32(0), jnp.int32(0)), state
    return jax.lax.while_loop(lambda both: both[0].query < jnp.int32(queries), stretch, start)[1]


def _in_order(near: Near, platform: str | None) -> Array:
    """The queries' indices, so that those that follow each other are near each other."""
    n, rank = near.queries.shape[-2], near.queries.ndim - 2
    if near.mutual and n == near.points.shape[-2]:  # A device may have only some of the queries.
        order = near.nodes[1]
    elif platform == "cpu":
        order = kernels.tree_of_all(near.queries)[1]
    else:  # There, sorting them would cost more than it saves.
        order = jnp.arange(n, dtype=jnp.int32).reshape(*(1,) * rank, n)
    return jnp.where(order < 0, ~order, order)


def _flattened(a: Array, batch: Sequence[Any]) -> Array:
    """With one batch dimension."""
    own, core = a.shape[: len(batch)], a.shape[len(batch) :]
    whole = a if math.prod(own) == 1 else jnp.broadcast_to(a, (*batch, *core))
    return whole.reshape(math.prod(whole.shape[: len(batch)]), *core)


def _unravelled(flat: Array, shape: Sequence[Any]) -> list[Array]:
    places = []
    for axis in range(len(shape) - 1, -1, -1):
        if math.prod(shape[:axis]) == 1:
            place, flat = flat, jnp.zeros_like(flat)
        else:
            size = jnp.asarray(shape[axis], flat.dtype)
            place, flat = jax.lax.rem(flat, size), jax.lax.div(flat, size)
        places.append(place)
    return places[::-1]
