"""How devices merge the k smallest, when each has found those of its own points."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops15._core.signature import Call, Merging
from jaxops15._pairs.ordering import merged


def _at_most_all(
    evaluate: Callable[..., list[Array]], operands: Sequence[Array], call: Call, m: int
) -> list[Array]:
    """A handler finds no more neighbours than there are points. The other places are missing."""
    k = dict(call.attributes)["k"]
    if k <= m:
        return evaluate(operands, call)
    found = evaluate(operands, call.with_attributes(k=m))
    padding = [(0, 0)] * (found[0].ndim - 1) + [(0, k - m)]
    both = zip(found, (jnp.inf, m), strict=True)
    return [jnp.pad(a, padding, constant_values=missing) for a, missing in both]


def _nearest(first: list[Array], second: list[Array], _: Call, m: Any) -> list[Array]:
    return merged(first, second, m)


# For a kernel that takes `segments.as_operand` and gives k distances and their indices. It
# never gets spans together with split points, since sorting by segment gathers those.
NEAREST = Merging(indices="nx", merge=_nearest, of_share=_at_most_all)
