"""Exact changes of scale, which keep intermediates and their derivatives in range."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core.bits import bitcast


def unit_factor(size: Array) -> Array:
    """The power of two that brings a size into [1, 4), as a constant. 1 for 0, infinity and NaN.

    Multiply by it: XLA turns a quotient of quotients into one of products, which may overflow.
    """
    size, info = jax.lax.stop_gradient(size), jnp.finfo(size.dtype)
    usable = (size >= info.tiny) & (size < jnp.inf)
    bits = bitcast(jnp.where(usable, jnp.minimum(size, 1 / info.tiny), 1), f"int{info.bits}")
    return bitcast((2 * (info.maxexp - 1) - (bits >> info.nmant)) << info.nmant, size.dtype)


def quotient(above: Array, below: Array, undefined: float = jnp.nan) -> Array:
    """above / below, or a constant where that is 0. No derivative squares `below`, or is NaN."""
    factor = unit_factor(below)
    return jnp.where(
        below == 0, undefined, above * factor / jnp.where(below == 0, 1, below * factor)
    )


def sqrt(square: Array) -> Array:
    """A square root whose derivatives at 0 are 0, and not infinite."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def relative(w: Array) -> Array:
    """Weights (..., d) whose scale is of no account, with the largest near 1 if none is lost so."""
    frozen = jax.lax.stop_gradient(w)
    most = frozen.max(-1, keepdims=True, initial=0)
    least = jnp.where(frozen > 0, frozen, jnp.inf).min(-1, keepdims=True, initial=jnp.inf)
    return w * unit_factor(jnp.minimum(most, least / jnp.finfo(w.dtype).tiny))
