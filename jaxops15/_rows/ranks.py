"""Order statistics by selection."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, autodiff, entry, mesh_axes
from jaxops15._core.signature import Call
from jaxops15._rows import layout, places
from jaxops15._rows.kernel import NATIVE_DTYPES, RankKernel, call_of
from jaxops15._rows.sorting import argsort

Axis = int | Sequence[int] | None


def median(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The median, as from `jnp.median`, but found without sorting. It is NaN if any element is.

    Args:
        a: Floats, integers or booleans.
        axis: What to take it along, which must not be empty. None stands for all dimensions.
        out: Must be None, and `overwrite_input` must be False.
        keepdims: Whether those dimensions remain, with size one.

    >>> jaxops15.median(jnp.array([[4.0, 1.0, 3.0, 9.0], [2.0, 2.0, 7.0, 0.0]]), axis=1)
    Array([3.5, 2. ], dtype=float32)
    """
    return _statistic("median", a, None, axis, out, overwrite_input, "midpoint", keepdims)


def nanmedian(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """`median` of the elements that are not NaN, as from `jnp.nanmedian`. Without any, it is NaN.

    >>> jaxops15.nanmedian(jnp.array([4.0, jnp.nan, 1.0]))
    Array(2.5, dtype=float32)
    """
    return _statistic("nanmedian", a, None, axis, out, overwrite_input, "midpoint", keepdims)


def quantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike | None = None,
) -> Array:
    """Quantiles, as from `jnp.quantile`, but found without sorting.

    The other arguments are those of `median`.

    Args:
        q: A number from 0 to 1, or a vector of them, which then is the result's first dimension. If
            it is traced, the result is NaN for any other number.
        method: "linear", "lower", "higher", "midpoint", "nearest" or "inverted_cdf".
        weights: For "inverted_cdf": how often each element counts. They have the shape of `a`, or
            of its dimensions `axis`. The result is NaN unless their sum is positive and finite.

    >>> jaxops15.quantile(jnp.array([8.0, 0.0, 4.0]), jnp.array([0.25, 1.0]))
    Array([2., 8.], dtype=float32)
    """
    q = _read_q("quantile", q)
    return _statistic("quantile", a, q, axis, out, overwrite_input, method, keepdims, weights)


def nanquantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike | None = None,
) -> Array:
    """`quantile` of the elements that are not NaN, as from `jnp.nanquantile`.

    >>> jaxops15.nanquantile(jnp.array([8.0, jnp.nan, 0.0]), 0.75)
    Array(6., dtype=float32)
    """
    q = _read_q("nanquantile", q)
    return _statistic("nanquantile", a, q, axis, out, overwrite_input, method, keepdims, weights)


def _read_q(function: str, q: Any) -> Any:
    if q is None:
        raise entry.not_an_array(function, "q", q)
    q = entry.from_host(function, "q", q)
    if jnp.ndim(q) > 1 or jnp.iscomplexobj(q):
        raise ValueError(f"{function}: q must be a real number or a vector of them, not {q!r}.")
    if arguments.is_at_hand(q) and not np.all(((own := jax.device_get(q)) >= 0) & (own <= 1)):
        raise ValueError(f"{function}: q must be from 0 to 1, not {q}. Divide a percentile by 100.")
    return q


def _read_weights(function: str, method: str, weights: Any) -> Any:
    if method != "inverted_cdf":
        raise ValueError(f'{function}: weights need method="inverted_cdf", not {method!r}.')
    weights = entry.from_host(function, "weights", weights)
    if arguments.is_at_hand(weights) and np.any(np.real(jax.device_get(weights)) < 0):
        raise ValueError(f"{function}: weights must not be negative. Give 0 to what is left out.")
    return weights


def _statistic(
    function: str,
    a: Any,
    q: Any,
    axis: Any,
    out: Any,
    overwrite: bool,
    method: str,
    keepdims: bool,
    weights: Any = None,
) -> Array:
    if out is not None or overwrite:
        raise ValueError(
            f"{function}: arrays cannot be changed, so leave out out and overwrite_input."
        )
    arguments.require_choice(function, "method", method, places.METHODS)
    a, axes = entry.from_host(function, "a", a), arguments.static_axes(function, axis)
    if weights is not None:
        weights = _read_weights(function, method, weights)
    return _quantile(function, axes, method, bool(keepdims), a, q, weights)


@jax.jit(static_argnums=(0, 1, 2, 3))
def _quantile(
    function: str, axis: Any, method: str, keepdims: bool, a: Any, q: Any, weights: Any
) -> Array:
    """`q` is None for a median."""
    (given,) = layout.real_arrays(function, a=a)
    axes = arguments.normalized_axes(function, axis, given.ndim)
    kept = [i for i in range(given.ndim) if i not in axes]
    if (n := math.prod(given.shape[i] for i in axes)) == 0:
        raise ValueError(
            f"{function}: a has shape {given.shape}, so with axis={axis} there is an empty "
            "sequence. Check for that case first."
        )
    layout.require_countable(
        function, n + 1, jax.dtypes.canonicalize_dtype(int), "Set jax_enable_x64."
    )

    def as_rows(array: Array) -> Array:
        moved = mesh_axes.gathered(array, axes).transpose(*kept, *axes)
        return layout.reshaped(moved, len(kept), (n,))

    if weights is not None:
        weights = _spread(function, weights, given, axis)
    dtype, _ = arguments.result_type(function, given, *([] if weights is None else [weights]))
    compute = arguments.compute_dtype(dtype)
    rows = as_rows(given if given.dtype in NATIVE_DTYPES else given.astype(compute))

    count, usable = arguments.with_rank(jnp.asarray(n, int), rows.ndim), jnp.array(True)
    if function.startswith("nan"):
        count = count - jnp.isnan(rows).sum(-1, keepdims=True)
    else:
        usable = ~jnp.isnan(rows).any(-1, keepdims=True)
    if q is None:
        place = places.midway((count - 1) // 2, count // 2, compute)
    else:
        shares = arguments.with_rank(mesh_axes.whole(jnp.atleast_1d(q)), rows.ndim)
        shares = shares.astype(arguments.compute_dtype(shares.dtype))
        usable = usable & (shares >= 0) & (shares <= 1)
        if weights is None:
            place = places.place_of(method, shares, count, compute)
        else:
            weights = as_rows(weights).astype(arguments.exact_dtype(compute, weights))
            rank, has_weight = places.weighted_rank(rows, weights, shares)
            place, usable = places.midway(rank, rank, compute), usable & has_weight
    ranks = jnp.concatenate([place.low, place.high], -1).clip(0, jnp.maximum(count - 1, 0))
    below, above = jnp.split(_SELECT(rows, ranks, call=call_of(rows.dtype)).astype(compute), 2, -1)
    result = jnp.where(usable, _between(below, above, place, method == "linear"), jnp.nan)

    result = jnp.moveaxis(result.astype(dtype), -1, 0)
    result = jnp.expand_dims(result, [i + 1 for i in axes]) if keepdims else result
    return result if q is not None and jnp.ndim(q) else result[0]


def _spread(function: str, weights: Any, a: Array, axis: tuple[int, ...] | None) -> Array:
    """The weight of each element of `a`."""
    (weights,) = layout.real_arrays(function, weights=weights)
    if weights.shape != a.shape:
        axes = list(range(a.ndim)) if axis is None else [i % a.ndim for i in axis]
        if weights.shape != tuple(a.shape[i] for i in axes):
            raise ValueError(
                f"{function}: weights must have a's shape {a.shape}, or that of its dimensions "
                f"axis={axis}, not {weights.shape}."
            )
        in_order = mesh_axes.whole(weights).transpose(np.argsort(axes))
        weights = jnp.expand_dims(in_order, [i for i in range(a.ndim) if i not in axes])
    return jnp.broadcast_arrays(mesh_axes.placed_like(weights, jax.typeof(a)), a)[0]


def _between(low: Array, high: Array, place: places.Place, slides: bool) -> Array:
    """It stays between the ends, which may be infinite, and never falls as the place advances."""
    # Without the barrier XLA would halve the sum of the ends, which may overflow.
    low_weight, high_weight = jax.lax.optimization_barrier((place.low_weight, place.high_weight))
    formula = low * low_weight + high * high_weight

    # A term of small ends would be flushed to zero.
    scale = jnp.where(jnp.maximum(abs(low), abs(high)) < 2.0**-60, 2.0**60, 1).astype(low.dtype)
    start, end = low * scale, high * scale
    value = start * low_weight + end * high_weight
    if slides:
        # If the ends have one sign, one of those terms rises and the other falls. A step from the
        # end that is nearer to zero only rises, and cancels nothing.
        value = jnp.where(start >= 0, start + high_weight * (end - start), value)
        value = jnp.where(end <= 0, end - low_weight * (end - start), value)
    value = (value / scale).clip(low, high)
    value = jnp.where(
        (low == high) | (high_weight == 0), low, jnp.where(low_weight == 0, high, value)
    )
    return autodiff.with_derivatives(value, formula)


def _select_jvp(primals: Sequence[Array], tangents: Sequence[Any], call: Call) -> tuple[Array, Any]:
    """As in `jnp.quantile`, equal elements keep their order."""
    (rows, ranks), found = primals, _SELECT(*primals, call=call)
    if not autodiff.is_moving(tangents[0]):
        return found, autodiff.zero_tangent(found)

    def taken(tangent: Array, order: Array, ranks: Array) -> Array:
        take = functools.partial(jnp.take_along_axis, axis=-1, mode="clip")
        return take(tangent, take(order, ranks))

    moved = mesh_axes.per_batch(taken, "m,m,n->n", tangents[0], argsort(rows), ranks)
    return found, autodiff.total([moved], found)


_SELECT = RankKernel("select_ranks", lambda a, ranks: jnp.sort(a)[ranks])
_SELECT.set_jvp(_select_jvp)
