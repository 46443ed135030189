"""Inside shard_map: a call whose points, the dimension m, are split among devices."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import ring
from jaxops15._core.ring import Axes, Results
from jaxops15._core.signature import POINTS, Call, Signature


class Layout(NamedTuple):
    """The mesh axes that split the points.

    Attributes:
        ring: Those of them that split the queries or a batch too, in the mesh's order, as
            `ppermute` needs them.
        tiled: The others, likewise. Along them all devices have the same queries, and so each has a
            tile of the pairs.
        in_operands: For each operand, whether it has a share of the points. Likewise `in_results`.
    """

    axes: Axes
    ring: Axes
    tiled: Axes
    in_operands: Sequence[bool]
    in_results: Sequence[bool]


def reduce(
    evaluate: Callable[[Sequence[Array], Call], Results],
    signature: Signature,
    layout: Layout,
    shards: Sequence[Array],
    call: Call,
    differentiated: bool,
) -> Results:
    """The results for all the points. Those that add up are still to be added over the tiles."""
    merging, size = signature.merging, signature.sizes(shards)[POINTS]
    assert merging
    count = size * jax.lax.axis_size(layout.axes)

    def visit(visiting: tuple[Array, dict[int, Array]]) -> Results:
        owner, points = visiting

        def first(like: Array) -> Array:
            return owner.astype(like.dtype) * jnp.asarray(size, like.dtype)

        def among_these(indices: Array) -> Array:
            places = indices - first(indices)
            return jnp.where((places >= 0) & (places < size), places, size)

        def among_all(places: Array) -> Array:
            return jnp.where(places < size, places + first(places), count)

        operands = [
            among_these(a) if core == merging.indices else points.get(i, a)
            for i, (a, core) in enumerate(zip(shards, signature.operands, strict=False))
        ]
        found = merging.of_share(evaluate, operands, call, size)
        return [among_all(a) if i in signature.indices else a for i, a in enumerate(found)]

    def merge(first: Results, second: Results) -> Results:
        if merging.merge:
            return merging.merge(first, second, call, count)
        return [*map(operator.add, first, second)]

    points = {i: a for i, a in enumerate(shards) if layout.in_operands[i]}
    own = jax.lax.axis_index(layout.axes), points
    is_empty = all(0 in result.shape for result in signature.result_types(shards, call))
    if layout.ring and jax.lax.axis_size(layout.ring) > 1 and not is_empty:
        devices = ring.Ring(layout.ring, visit, merge, layout.in_results)
        found = devices.fetch_in_turn(own) if differentiated else devices.pass_around(own)
    else:
        found = visit(own)
    return ring.all_merged(found, layout.tiled, merge) if merging.merge and layout.tiled else found
