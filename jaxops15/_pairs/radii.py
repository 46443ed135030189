"""Radii: which are valid, and what one takes in where distances are rounded to a narrower type."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, entry
from jaxops15._core.bits import bitcast
from jaxops15._pairs.spec import Spec


def allows(radius: Any, metric: str) -> Any:
    """Whether a distance could be at most this. Some metrics give negative ones."""
    return radius >= (-np.inf if metric in ("dot", "function") else 0)


def read(spec: Spec, name: str, radius: Any, mask: Any, segments: Any) -> Any:
    """One number, or one for each row. Rows that are masked, or padding, may have any."""
    function = spec.function
    radius = entry.from_host(function, name, radius)
    if radius is None or np.iscomplexobj(radius):
        raise ValueError(
            f"{function}: {name} must be one real number, or one for each row, not {radius!r}."
        )
    values = of_used_rows(radius, mask, segments)
    if values is not None and not (is_valid := allows(values, spec.metric)).all():
        raise ValueError(
            f"{function}: {name} must not be negative or NaN, but "
            f"{'one' if np.ndim(radius) else 'it'} is {values[~is_valid][0]}."
        )
    return radius


def of_used_rows(radius: Any, mask: Any, segments: Any) -> np.ndarray | None:
    """A vector, if the host can tell."""
    if not np.ndim(radius):
        mask = segments = None
    given = jax.tree.leaves((radius, mask, segments))
    if not all(map(arguments.is_at_hand, given)) or len({np.shape(a)[-1:] for a in given}) > 1:
        return None
    radius, mask, segments = jax.device_get((radius, mask, segments))
    used = np.logical_and(mask is None or mask, segments is None or segments >= 0)
    values, used = np.broadcast_arrays(radius, used)
    return values[used]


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
        widest = _at_least(widest, _greatest_rounding_to(length, dtype))
    if any(dtype.itemsize < 4 < compute.itemsize for dtype in narrow):
        # XLA may round twice.
        widest = _at_least(widest, _greatest_rounding_to(widest, np.dtype(np.float32)))
    return widest


def limits_of_bins(edges: Array, result: np.dtype, compute: np.dtype) -> Array:
    """In the compute dtype: for each edge, the greatest distance that is rounded to less than it.

    For the last, which belongs to its bin, it may be rounded to the edge itself.
    """
    is_last = jnp.arange(len(edges)) == len(edges) - 1
    nearest = jax.lax.optimization_barrier(edges.astype(compute))
    wide = np.promote_types(arguments.compute_dtype(edges.dtype), compute)
    edges, back = edges.astype(wide), nearest.astype(wide)
    lower = bitcast(bitcast(nearest, f"int{8 * compute.itemsize}") - 1, compute)
    limits = jnp.where(jnp.where(is_last, back <= edges, back < edges), nearest, lower)
    if result.itemsize < compute.itemsize:
        rounding = _greatest_rounding_to(limits.clip(max=float(jnp.finfo(result).max)), result)
        limits = jnp.where(limits < jnp.inf, rounding, limits)
    return jnp.where(jnp.where(is_last, edges < 0, edges <= 0), -1, limits)


def _at_least(length: Array, other: Array) -> Array:
    """The other does not count if it is NaN."""
    return jnp.where(other > length, other, length)


def _greatest_rounding_to(length: Array, dtype: np.dtype) -> Array:
    """Of the numbers that round to no more than `length`, if that is finite.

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
    return jnp.where(steps % 2 == 0, middle, below)  # Ties go to the even one.
