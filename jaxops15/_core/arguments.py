"""From what users pass to what kernels take: checks, promotion and ranks."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops15._core import entry

_HALVES = (jnp.float16, jnp.bfloat16)


def as_arrays(function: str, **arguments: Any) -> dict[str, Array]:
    """The arguments as numeric arrays."""
    arrays = {}
    for name, value in arguments.items():
        if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise entry.not_an_array(function, name, value)
        arrays[name] = jnp.asarray(value)
        if not (jnp.issubdtype(arrays[name].dtype, np.number) or arrays[name].dtype == bool):
            raise TypeError(f"{function}: {name} must hold numbers, not {arrays[name].dtype}.")
        _require_settled(function, name, jax.typeof(arrays[name]))
    return arrays


def is_at_hand(value: Any) -> bool:
    """Whether the host can read it now."""
    if isinstance(value, jax.Array):
        return not isinstance(value, jax.core.Tracer) and value.is_fully_addressable
    return isinstance(value, np.ndarray | np.generic | int | float)


def from_nested(function: str, name: str, value: Any) -> Any:
    """As `entry.from_host`, for a small array that may be written as a list."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        is_known = all(map(is_at_hand, jax.tree.leaves(value)))
        value = np.asarray(value) if is_known else jnp.array(value)
    return entry.from_host(function, name, value)


def given(**arguments: Any) -> dict[str, Any]:
    """The optional arguments that are not None."""
    return {name: value for name, value in arguments.items() if value is not None}


def _require_settled(function: str, name: str, aval: Any) -> None:
    """Each device holds only a term of an unreduced array, and of a reduced one's cotangent."""
    spec = aval.sharding.spec
    if spec.unreduced or spec.reduced or aval.manual_axis_type.unreduced:
        raise ValueError(
            f"{function}: {name} has type {aval}, which is reduced or unreduced along a mesh axis. "
            "Pass it through jax.reshard with a plain PartitionSpec, or jax.lax.psum in shard_map."
        )


def require_real(function: str, arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        if jnp.iscomplexobj(array):
            raise TypeError(
                f"{function}: {name} must be real, not {array.dtype}. "
                "Pass its real part, or its real and imaginary parts side by side."
            )


def require_boolean(function: str, arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        if array.dtype != bool:
            raise TypeError(
                f"{function}: {name} must be boolean, not {array.dtype}. Pass {name}=(mask != 0)."
            )


def require_choice(function: str, name: str, value: Any, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{function}: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}."
        )


def require_broadcastable(function: str, what: str, shapes: Mapping[str, tuple]) -> None:
    """`what` says which part of the arguments' shapes these are."""
    for back in range(1, max(map(len, shapes.values())) + 1):
        sizes = {name: s[-back] for name, s in shapes.items() if len(s) >= back and s[-back] != 1}
        first = next(iter(sizes), "")
        for name, size in sizes.items():
            if size != sizes[first]:
                raise ValueError(
                    f"{function}: {first}'s {what} {shapes[first]} and {name}'s {shapes[name]} do "
                    f"not broadcast: dimension {-back} has sizes {sizes[first]} and {size}. "
                    "Make them equal, or one of them 1."
                )


def static_integer(function: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"{function}: {name} must be an integer that is known while tracing, not {value!r}. "
            "Under jit, close over it or list it in static_argnames."
        ) from None


def static_axes(function: str, axis: Any) -> tuple[int, ...] | None:
    """An `axis` argument in a form that `jit` can hash."""
    if axis is None:
        return None
    try:
        several = isinstance(axis, Sequence) or getattr(axis, "ndim", 0) == 1
        return tuple(map(operator.index, axis if several else [axis]))
    except TypeError:
        raise TypeError(
            f"{function}: axis must be None, an integer or a sequence of integers, known while "
            f"tracing, not {axis!r}."
        ) from None


def normalized_axes(function: str, axis: tuple[int, ...] | None, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(rank))
    if any(not -rank <= i < rank for i in axis) or len({i % rank for i in axis}) < len(axis):
        raise ValueError(
            f"{function}: axis={axis} does not fit an input of rank {rank}. "
            f"Name each dimension at most once, from {-rank} to {rank - 1}."
        )
    return tuple(sorted(i % rank for i in axis))


def result_type(function: str, *arrays: Array, dtype: DTypeLike | None = None) -> tuple[Any, bool]:
    """The dtype and weakness of a floating result: `dtype`, or else as `jax.numpy` promotes."""
    promoted, weak = jax.dtypes.result_type(*arrays, return_weak_type_flag=True)
    if dtype is None:
        inexact = jax.eval_shape(jnp.sqrt, jax.core.ShapedArray((), promoted, weak))
        return inexact.dtype, inexact.weak_type
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(
            f"{function}: dtype must be a floating type such as float32, not {np.dtype(dtype)}."
        )
    return jnp.zeros((), dtype).dtype, False


def compute_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)


def kernel_dtype(dtype: DTypeLike, *operands: Array) -> np.dtype:
    """The dtype of a kernel's result that is to end up as `dtype`, with one rounding."""
    if any(a.dtype == np.float64 and not jax.typeof(a).weak_type for a in operands):
        return np.dtype(np.float64)
    return np.dtype(dtype) if dtype in _HALVES else compute_dtype(dtype)


def exact_dtype(dtype: DTypeLike, *arrays: Array) -> np.dtype:
    """Like `kernel_dtype`, where differences matter: float32 would round large integers first."""
    if jax.enable_x64.value and any(a.dtype.kind in "iu" and a.itemsize >= 4 for a in arrays):
        return np.dtype(np.float64)
    return kernel_dtype(dtype, *arrays)


def as_operands(dtype: DTypeLike, *arrays: Array) -> list[Array]:
    """Floating arrays of equal rank, for a kernel whose result has `dtype`.

    Kernels widen half types as they load. Everything else goes to the compute dtype, never to a
    half type: a Python scalar or an integer would be rounded, or overflow, on its way in.
    """
    compute, rank = compute_dtype(dtype), max(a.ndim for a in arrays)
    return [
        with_rank(a if a.dtype in _HALVES and compute == np.float32 else a.astype(compute), rank)
        for a in arrays
    ]


def with_rank(array: Array, rank: int) -> Array:
    return jnp.expand_dims(array, range(rank - array.ndim))


def rounded(array: Array, dtype: DTypeLike) -> Array:
    """Unlike `astype`, this keeps a weak type where there is nothing to convert."""
    return array if array.dtype == dtype else array.astype(dtype)
