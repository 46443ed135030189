"""What a radius takes in, where distances are rounded to a narrower type than a search's."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core.bits import bitcast


def widened(radius: ArrayLike, result: np.dtype, compute: np.dtype) -> Array:
    """In the compute dtype, the greatest distance that is at most the radius, as it is or rounded.

    It may be rounded to the type of the results, or to the radius's own, in which an earlier call
    may have returned it.
    """
    given = jax.lax.stop_gradient(jnp.asarray(radius))
    own = [] if given.weak_type or not jnp.issubdtype(given.dtype, jnp.floating) else [given.dtype]
    narrow = {np.dtype(a) for a in (result, *own) if np.dtype(a).itemsize < compute.itemsize}
    widest = length = given.astype(compute)
    for dtype in sorted(narrow, key=str):
        widest = jnp.maximum(widest, _greatest_rounding_to(length, dtype))
    if any(dtype.itemsize < 4 < compute.itemsize for dtype in narrow):
        widest = _greatest_rounding_to(widest, np.dtype(np.float32))  # XLA may round twice.
    return widest


def _greatest_rounding_to(length: Array, dtype: np.dtype) -> Array:
    """Of the numbers that round to no more than `length`, or else that itself.

    XLA may skip a conversion to a narrow type and back, so this is arithmetic.
    """
    wide, narrow = jnp.finfo(length.dtype), jnp.finfo(dtype)
    start = length
    if narrow.maxexp < wide.maxexp:  # Finite numbers round to -inf too.
        start = jnp.maximum(length, -(2.0**narrow.maxexp))
    # Above a negative power of two, the steps are those of the next smaller one.
    inward = jnp.where(start < 0, start * (1 - float(wide.epsneg)), start)
    bits = bitcast(inward, f"int{wide.bits}") >> wide.nmant << wide.nmant
    power = jnp.maximum(abs(bitcast(bits, length.dtype)), float(narrow.tiny))
    steps = jnp.floor(start / power * 2.0**narrow.nmant)
    middle = (steps + 0.5) * 2.0**-narrow.nmant * power
    bits = bitcast(middle, bits.dtype)
    below = bitcast(bits - jnp.sign(bits), length.dtype)
    greatest = jnp.where(steps % 2 == 0, middle, below)  # Ties go to the even one.
    return jnp.where(greatest > length, greatest, length)
