"""Transformations of rows (..., n, d), after which one metric's kernel serves another.

Sums along a row go through the `paired` kernel, so that equal rows stay equal wherever they stand.
A row that has no transform becomes NaN, and gets no gradient.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import autodiff
from jaxops15._core.bits import bitcast
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature
from jaxops15._pairs import kernels, scaling


def _against(x: Array, other: Array, metric: str, w: Array | None = None) -> Array:
    """Each row's distance (..., n, 1) to a row of `other`."""
    operands = (a[..., None, :] for a in (x, other, w) if a is not None)
    call = Call(x.dtype, attributes=(("metric", metric), ("p", 2.0)))
    return kernels.paired(*operands, call=call)[..., 0]


def _norm(x: Array, metric: str, w: Array | None = None) -> Array:
    return _against(x, _row_of(0, x), metric, w)


def _row_of(value: Any, x: Array) -> Array:
    return jnp.full((1,) * (x.ndim - 1) + x.shape[-1:], value, x.dtype)


def _tamed(x: Array) -> tuple[Array, Array]:
    """Each row brought near 1 by a power of two, and whether it is finite and not zero."""
    peak = _norm(jax.lax.stop_gradient(x), "chebyshev")
    usable = (peak >= jnp.finfo(x.dtype).tiny) & (peak < jnp.inf)
    return jnp.where(usable, x, 1) * scaling.unit_factor(peak), usable


def _divided(x: Array, size: Array, usable: Array) -> Array:
    usable &= size > 0
    # XLA would turn a division into this product for some shapes, and perhaps not for others.
    inverse = scaling.quotient(jnp.ones_like(size), jnp.where(usable, size, 1))
    return jnp.where(usable, x * inverse, jnp.nan)


def unit(x: Array, w: Array | None) -> Array:
    """Rows of norm 1."""
    return _UNIT(x, call=Call(x.dtype)) if w is None else _unit(x, w)


def _unit(x: Array, w: Array | None) -> Array:
    x, usable = _tamed(x)
    return _divided(x, _norm(x, "euclidean", w), usable)


# It has the very bits that a search gets when it normalises its points as it reads them.
_UNIT = Kernel(
    "unit_rows",
    Signature("d->d"),
    lambda x, sum_axes: _unit(x[..., None, :], None)[..., 0, :],
    cpu=True,
)
_UNIT.set_jvp(functools.partial(autodiff.reference_jvp, _UNIT))


def standardized(x: Array, w: Array | None) -> Array:
    """Rows of mean 0 and norm 1."""
    x, usable = _tamed(x)
    shares = _row_of(1, x) if w is None else w
    counted = jnp.where(shares > 0, x, -jnp.inf).max(-1, keepdims=True, initial=-jnp.inf)
    usable &= ((x != counted) & (shares > 0)).any(-1, keepdims=True)
    shares = scaling.quotient(shares, shares.sum(-1, keepdims=True), 0)
    for _ in range(2):  # The second pass removes what the first mean was off by.
        x += _against(x, shares, "dot")
    return _divided(x, _norm(x, "euclidean", w), usable)


def distributions(x: Array) -> Array:
    """Rows that sum to 1."""
    negative = (x < 0).any(-1, keepdims=True)
    x, usable = _tamed(x)
    return _divided(x, _against(x, _row_of(-1, x), "dot"), usable & ~negative)


def projected(x: Array, centre: Array, axes: Array) -> Array:
    """The inner products of each x - centre with the rows of `axes` (..., d, d)."""
    # Without the barrier, XLA could fuse a product into one side's differences and not the other's.
    centred = jax.lax.optimization_barrier(x) - centre
    return _against(axes[..., None, :, :], centred[..., None, :], "dot")[..., 0]


def words(x: Array, word: Any, side: int) -> Array:
    """Unsigned integers that are equal where the values are. A NaN's differs between the sides."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(word)
    bits = jnp.where(x == 0, 0, bitcast(x, word))
    return jnp.where(jnp.isnan(x), ~jnp.array(side, word), bits)


def packed(x: Array, word: Any) -> Array:
    """A bit for each feature, set where that is not zero."""
    size = jnp.iinfo(word).bits
    count = (x.shape[-1] + size - 1) // size
    padded = jnp.pad(x.astype(bool), [(0, 0)] * (x.ndim - 1) + [(0, size)])[..., : count * size]
    bits = padded.reshape(*x.shape[:-1], count, size).astype(word)
    return (bits << jnp.arange(size, dtype=word).reshape((1,) * x.ndim + (size,))).sum(-1, word)
