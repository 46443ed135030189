"""A loop over strips of rows, of which a gradient saves nothing."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# A strip's pairs, and its least rows. On a CPU it stays in the cache, and on a GPU it fills that.
_STRIPS = {"cpu": (1 << 20, 128), "gpu": (1 << 26, 1024)}
# A loop adds its strips' gradients plainly, so more than this go in loops within loops.
_MOST_ROUNDS = 32


def map(function: Callable[[Any], Any], rows: Any, axis: int, pairs_per_row: int) -> Any:
    """`function(rows)`, of pytrees that have the rows along an axis."""
    n = jax.tree.leaves(rows)[0].shape[axis]
    pairs, least = _STRIPS["cpu" if jax.default_backend() == "cpu" else "gpu"]
    count = -(-n // max(pairs // pairs_per_row, least))
    if count == 1:
        return function(rows)
    depth = math.ceil(math.log(count, _MOST_ROUNDS) - 1e-9)
    rounds = [math.ceil(count ** (1 / depth) - 1e-9)] * depth
    height = -(-n // math.prod(rounds))

    def cut(a: Array) -> Array:  # The padding's results are dropped, and so it is silent.
        padding = [(0, (height * math.prod(rounds) - n) * (i == axis)) for i in range(a.ndim)]
        strips = jnp.pad(a, padding, mode="edge").reshape(
            *a.shape[:axis], -1, height, *a.shape[axis + 1 :]
        )
        strips = jnp.moveaxis(strips, axis, 0)
        return strips.reshape(*rounds, *strips.shape[1:])

    def joined(a: Array) -> Array:
        strips = jnp.moveaxis(a.reshape(-1, *a.shape[depth:]), 0, axis)
        whole = strips.reshape(*strips.shape[:axis], -1, *strips.shape[axis + 2 :])
        return jax.lax.slice_in_dim(whole, 0, n, axis=axis)

    loop: Callable[[Any], Any] = jax.checkpoint(function, prevent_cse=False)
    for _ in rounds:
        loop = functools.partial(jax.lax.map, loop)
    return jax.tree.map(joined, loop(jax.tree.map(cut, rows)))
