"""`index`: an element's place in the result that the caller sees, however that is shared out.

The loops count positions themselves, in 64 bits. They need only two things: the attribute `parts`,
which says into how many parts each of the caller's dimensions has been cut, and the position of a
part's first element. That origin differs from device to device, so it is an operand. JAX may have
no 64-bit types, so it comes as two floats.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core.signature import Call, Signature

# origin = _BASE * high + low, as in src/custom/functor.h. Float32 keeps that exact up to 2^44.
_BASE = 1 << 20


def origin(rank: int, dtype: Any) -> list[Array]:
    """The last two operands of an indexed call that has not been cut."""
    return [jnp.zeros((1,) * rank, dtype)] * 2


def cut(operands: Sequence[Array], call: Call, counts: Sequence[int]) -> tuple[list[Array], Call]:
    """Gives each part its origin, when dimension i is about to become counts[i] parts."""
    attributes = dict(call.attributes)
    *others, high, low = operands
    sizes = Signature("," * (len(others) - 1) + "->").sizes(others)
    # Any dimensions ahead of the caller's come from vmap, and do not count.
    parts = dict(enumerate(attributes["parts"], len(counts) - len(attributes["parts"])))

    table = np.zeros((1,) * len(counts), object)  # Sizes may be symbolic.
    for i in parts:
        stride = math.prod(sizes[j] * parts[j] for j in parts if j > i)
        starts = np.array([k * (sizes[i] // counts[i]) * stride for k in range(counts[i])], object)
        table = table + starts.reshape([-1 if j == i else 1 for j in range(len(counts))])

    def shifted(half: Array, shifts: list[Any]) -> Array:
        return half + jnp.array(shifts).astype(half.dtype).reshape(table.shape)

    high = shifted(high, [start // _BASE for start in table.flat])
    low = shifted(low, [start % _BASE for start in table.flat])
    finer = tuple(parts[i] * counts[i] for i in parts)
    return [*others, high, low], call.with_attributes(parts=finer)
