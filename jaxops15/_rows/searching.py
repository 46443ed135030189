"""searchsorted."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, entry, mesh_axes
from jaxops15._core.bits import bitcast
from jaxops15._rows import layout
from jaxops15._rows.kernel import NATIVE_DTYPES, RankKernel, call_of


def _bisect(a: Array, v: Array, side: str) -> Array:
    """Unlike `jnp.searchsorted`, it takes a symbolic length."""

    def is_before(x: Array, y: Array) -> Array:
        return (x < y) | (jnp.isnan(y) & ~jnp.isnan(x))

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, places = state
        stride = left - left // 2
        met = jnp.pad(a, (0, 1))[places + stride - 1]
        passes = is_before(met, v) if side == "left" else ~is_before(v, met)
        return left // 2, jnp.where(passes, places + stride, places)

    start = jnp.asarray(a.shape[0], int), jnp.zeros_like(v, int)
    if jax.export.is_symbolic_dim(a.shape[0]):
        return jax.lax.while_loop(lambda state: state[0] > 0, step, start)[1]
    # A loop of a static length can be compiled within a user's function.
    return jax.lax.fori_loop(0, a.shape[0].bit_length(), lambda _, state: step(state), start)[1]


_SEARCH = RankKernel("searchsorted", _bisect)


def searchsorted(
    a: ArrayLike,
    v: ArrayLike,
    side: str = "left",
    sorter: ArrayLike | None = None,
    *,
    method: str = "scan",
) -> Array:
    """Where in a sorted vector each of `v` would go, as from `jnp.searchsorted`. NaN comes last.

    Numbers of different dtypes are compared exactly.

    Args:
        a: A vector in ascending order.
        v: Any shape, which is the result's too.
        side: Whether an element goes to the "left" or to the "right" of those that equal it.
        sorter: The indices that sort `a`, if it is not sorted.
        method: Any of JAX's. It changes nothing.

    >>> jaxops15.searchsorted(jnp.array([1, 3, 3, 7]), jnp.array([3, 4]))
    Array([1, 3], dtype=int32)
    """
    name = "searchsorted"
    arguments.require_choice(name, "side", side, ("left", "right"))
    arguments.require_choice(
        name, "method", method, ("scan", "scan_unrolled", "sort", "compare_all")
    )
    if isinstance(v, int) and abs(v) >= 2**31:  # jit would take it for a signed integer.
        v = np.asarray(v, np.uint64 if v > 0 else np.int64) if -(2**63) <= v < 2**64 else float(v)
    given = {"a": a, "v": v, "sorter": sorter}
    a, v, sorter = (entry.from_host(name, *pair) for pair in given.items())
    if arguments.is_at_hand(sorter) and not _are_indices(np.asarray(sorter)):
        raise ValueError(f"{name}: sorter holds an index that is out of range. Use argsort(a).")
    return _searchsorted(side, a, v, sorter)


def search_rows(a: Array, v: Array, side: str) -> Array:
    """Along the last dimension, of arrays that have one dtype and rank."""
    long = not jax.export.is_symbolic_dim(a.shape[-1]) and a.shape[-1] >= 2**31
    return _SEARCH(a, v, call=call_of(jnp.int64 if long else jnp.int32, side=side))


def _are_indices(sorter: Any) -> Any:
    indices = sorter.astype(int)
    return ((indices >= -sorter.size) & (indices < sorter.size)).all()


@jax.jit(static_argnums=0)
def _searchsorted(side: str, a: Any, v: Any, sorter: Any) -> Array:
    a, v = layout.real_arrays("searchsorted", a=a, v=v)
    if a.ndim != 1 or (sorter is not None and jnp.shape(sorter) != a.shape):
        raise ValueError(
            f"searchsorted: a must be a vector, with a sorter as long, but its shape is {a.shape}. "
            "Use jax.vmap for several."
        )
    layout.require_countable(
        "searchsorted", a.shape[0] + 1, jax.dtypes.canonicalize_dtype(int), "Set jax_enable_x64."
    )
    a, usable = mesh_axes.whole(a), True
    if sorter is not None:
        sorter = mesh_axes.whole(jnp.asarray(sorter))
        if not jnp.issubdtype(sorter.dtype, jnp.integer):
            raise TypeError(f"searchsorted: sorter must hold integers, not {sorter.dtype}.")
        a, usable = a[sorter], _are_indices(sorter)
    a, rows = (_native(jax.lax.stop_gradient(x)) for x in (a, jnp.atleast_1d(v)))

    a, rows, is_under, is_over = _in_one_dtype(a, rows, side)
    found = search_rows(arguments.with_rank(a, rows.ndim), rows, side)
    found = jnp.where(usable, jnp.where(is_over, a.shape[0], jnp.where(is_under, 0, found)), -1)
    return found if v.ndim else mesh_axes.whole(found)[0]


def _native(a: Array) -> Array:
    if a.dtype in NATIVE_DTYPES:
        return a
    return a.astype(jnp.float32 if jnp.issubdtype(a.dtype, jnp.floating) else jnp.int8)


def _in_one_dtype(a: Array, v: Array, side: str) -> tuple[Array, Array, Any, Any]:
    """With v in the same places. Also whether it is under all that the dtype holds, or over."""
    if a.dtype == v.dtype:
        return a, v, False, False
    if not jnp.issubdtype(a.dtype, jnp.floating):
        a = a.astype(jnp.uint8) if a.dtype == bool else a
        return a, *_as_integers(v, a.dtype, side)
    if jnp.issubdtype(v.dtype, jnp.integer):
        wide = arguments.compute_dtype(a.dtype)
        return a.astype(wide), _as_floats(v, wide, side), False, False
    wide = np.promote_types(*(arguments.compute_dtype(x.dtype) for x in (a, v)))
    return a.astype(wide), v.astype(wide), False, False


# These two round v up for the left side, and down for the right, which keeps its place.


def _as_integers(v: Array, dtype: np.dtype, side: str) -> tuple[Array, Array, Array]:
    """Also whether v is under the range of `dtype`, and whether it is over it or NaN."""
    least, most = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    if jnp.issubdtype(v.dtype, jnp.floating):
        v = (jnp.ceil if side == "left" else jnp.floor)(v.astype(arguments.compute_dtype(v.dtype)))
        return v.astype(dtype), v < float(least), ~(v < float(most + 1))
    v = v.astype(jnp.uint8) if v.dtype == bool else v
    own = jnp.iinfo(v.dtype)
    bounds = np.array([max(least, own.min), min(most, own.max)], v.dtype)
    return v.astype(dtype), v < bounds[0], v > bounds[1]


def _as_floats(v: Array, dtype: np.dtype, side: str) -> Array:
    nearest = jax.lax.optimization_barrier(v.astype(dtype))
    if side == "left":
        step = (nearest.astype(v.dtype) < v).astype(jnp.int8)
    else:
        is_above = (nearest >= float(jnp.iinfo(v.dtype).max + 1)) | (nearest.astype(v.dtype) > v)
        step = -is_above.astype(jnp.int8)
    bits = bitcast(nearest, f"int{8 * dtype.itemsize}")
    return bitcast(bits + jnp.where(nearest < 0, -step, step).astype(bits.dtype), dtype)
