"""Where in a sorted row a quantile lies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, autodiff
from jaxops15._core.bits import bitcast
from jaxops15._rows.scans import cumsum
from jaxops15._rows.searching import search_rows
from jaxops15._rows.sorting import sort_key_val

METHODS = "linear", "lower", "higher", "midpoint", "nearest", "inverted_cdf"

# float32 tells all decimals of six places apart.
_DECIMALS = [10**places for places in range(7)]
# The denominator of a q that is no simple fraction. An int32 holds 2^11 times as much.
_FINEST = 2**20


class Place(NamedTuple):
    """Between two ranks. Each has a weight of its own, as 1 minus the other may lack digits."""

    low: Array
    high: Array
    low_weight: Array
    high_weight: Array


def midway(low: Array, high: Array, dtype: jnp.dtype) -> Place:
    return Place(low, high, *[jnp.full_like(low, 0.5, dtype)] * 2)


def place_of(method: str, q: Array, count: Array, dtype: jnp.dtype) -> Place:
    """Among `count` elements, with weights of `dtype`."""
    steps = count if method == "inverted_cdf" else jnp.maximum(count - 1, 0)
    low, past, short = _product(jax.lax.stop_gradient(q), steps, dtype)
    high = low + (past > 0).astype(low.dtype)
    if method == "linear":
        # Also on an element there are two ranks, so that q has a derivative there.
        is_last = (low == steps) & (steps > 0)
        low, moved = low - is_last.astype(low.dtype), q.astype(dtype) * steps.astype(dtype)
        past, short = jnp.where(is_last, 1, past), jnp.where(is_last, 0, short)
        moved = jnp.broadcast_to(moved, past.shape)
        weights = autodiff.with_derivatives(short, -moved), autodiff.with_derivatives(past, moved)
        return Place(low, low + 1, *weights)
    if method == "midpoint":
        return midway(low, high, dtype)
    rounds_up = (past > short) | ((past == short) & (low % 2 == 1))
    rank = {
        "lower": low,
        "higher": high,
        "nearest": jnp.where(rounds_up, high, low),
        "inverted_cdf": high - 1,
    }[method]
    return midway(rank, rank, dtype)


def weighted_rank(rows: Array, weights: Array, q: Array) -> tuple[Array, Array]:
    """The first rank up to which the weights make a share of q, and whether they can be used.

    An element without weight is never chosen.
    """
    rows, weights, q = jax.lax.stop_gradient((rows, weights, q))
    _, weights = sort_key_val(rows, jnp.where(jnp.isnan(rows), 0, weights))
    counts = weights > 0
    usable = ((weights >= 0) & jnp.isfinite(weights)).all(-1, keepdims=True)

    # Equal weights, such as 1 / n, become ones, which add up exactly.
    multiples = _divide(weights, jnp.where(counts, weights, jnp.inf).min(-1, keepdims=True))
    are_whole = ((multiples == jnp.round(multiples)) & (multiples < 2**24)).all(-1, keepdims=True)
    are_huge = weights.max(-1, keepdims=True) > 2.0**64
    sums = cumsum(jnp.where(are_whole, multiples, weights * jnp.where(are_huge, 2.0**-64, 1)), -1)
    shares = _divide(sums, sums[..., -1:]).astype(q.dtype)

    # Rounding may lose a small weight, which matters at the two ends.
    first = jnp.argmax(counts, -1, keepdims=True)
    last = rows.shape[-1] - 1 - jnp.argmax(jnp.flip(counts, -1), -1, keepdims=True)
    rank = jnp.where(q == 1, last, search_rows(shares, q, "left").clip(first, last))
    return rank, usable & counts.any(-1, keepdims=True)


def _product(q: Array, steps: Array, dtype: jnp.dtype) -> tuple[Array, Array, Array]:
    """The whole part of q * steps, how far it is past that, and how far short of the next."""
    numerator, denominator = _fraction(q, steps)
    is_simple = denominator > 0
    scaled = q * _FINEST
    numerator = jnp.where(is_simple, numerator, jnp.floor(scaled).astype(steps.dtype))
    denominator = jnp.where(is_simple, denominator, _FINEST)
    excess = jnp.where(is_simple, 0, scaled - jnp.floor(scaled)).astype(dtype) * steps.astype(dtype)

    # These products may wrap around. Their difference is small, and so exact.
    guess = (q * steps.astype(q.dtype)).astype(steps.dtype)
    left = numerator * steps + jnp.floor(excess).astype(steps.dtype) - guess * denominator
    carry, left = jnp.divmod(left, denominator)
    excess, whole = excess - jnp.floor(excess), denominator.astype(dtype)
    past, short = left.astype(dtype) + excess, (denominator - left).astype(dtype) - excess
    return guess + carry, _divide(past, whole), _divide(short, whole)


def _fraction(q: Array, steps: Array) -> tuple[Array, Array]:
    """The number that q was rounded from, or a denominator of 0.

    float32's 0.53 is less than 53 / 100, but was meant to equal it. So q is taken for a decimal, or
    for a multiple of half a step, if that rounds to it. The least denominator wins.
    """
    decimals = arguments.with_rank(jnp.array(_DECIMALS, steps.dtype), q.ndim + 1)
    numerators, fits = _rounds_to(q[..., None], decimals)
    decimal = jnp.where(fits, decimals, jnp.iinfo(steps.dtype).max).min(-1)
    numerator = jnp.where(decimals == decimal[..., None], numerators, 0).max(-1)

    halves = jnp.where((steps > 0) & (steps < 2 ** (jnp.finfo(q.dtype).nmant - 1)), 2 * steps, 1)
    in_halves, wins = _rounds_to(q, halves)
    wins &= halves < decimal
    decimal = jnp.where(fits.any(-1), decimal, 0)
    return jnp.where(wins, in_halves, numerator), jnp.where(wins, halves, decimal)


def _rounds_to(q: Array, denominator: Array) -> tuple[Array, Array]:
    """The numerator that comes nearest to q, and whether that fraction rounds to it."""
    info, product = jnp.finfo(q.dtype), q * denominator.astype(q.dtype)
    is_near = abs(product - jnp.round(product)) <= 2 * info.eps * product
    numerator = jnp.round(product).astype(denominator.dtype)

    # q is digits / 2^shift. The error is in units of its last place, times the denominator.
    bits = bitcast(q, f"int{info.bits}").astype(denominator.dtype)
    digits = bits & (2**info.nmant - 1) | 2**info.nmant
    shift = info.nmant + 1 - info.minexp - (bits >> info.nmant)
    error = digits * denominator - (numerator << shift // 2 << (shift + 1) // 2)
    return numerator, is_near & (2 * abs(error) <= denominator)


def _divide(a: Array, b: Array) -> Array:
    """XLA would multiply by the rounded reciprocal of a constant, or of what is broadcast."""
    return a / jax.lax.optimization_barrier(jnp.broadcast_arrays(a, b)[1])
