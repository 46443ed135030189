"""From any axis of any array to the rows that kernels take, and back. Checks of those arguments."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, mesh_axes


def real_arrays(function: str, **given: Any) -> list[Array]:
    arrays = arguments.as_arrays(function, **given)
    arguments.require_real(function, arrays)
    return list(arrays.values())


def static_axis(function: str, axis: Any) -> int | None:
    return None if axis is None else arguments.static_integer(function, "axis", axis)


def with_axis(function: str, a: Array, axis: int | None, name: str = "axis") -> tuple[Array, int]:
    """The array and a checked, non-negative axis. None stands for the flattened array."""
    if axis is None:
        return mesh_axes.gathered(a, range(a.ndim)).ravel(), 0
    if not -a.ndim <= axis < a.ndim:
        remedy = f"Choose one from {-a.ndim} to {a.ndim - 1}." if a.ndim else "Give it a dimension."
        raise ValueError(
            f"{function}: {name}={axis} is out of range for an input of shape {a.shape}. {remedy}"
        )
    return a, axis % a.ndim


def require_countable(function: str, length: Any, dtype: Any, remedy: str) -> None:
    """Indices that wrapped around would be silently wrong."""
    if not jax.export.is_symbolic_dim(length) and length - 1 > jnp.iinfo(dtype).max:
        raise ValueError(
            f"{function}: an axis of length {length} has indices that {jnp.dtype(dtype)} cannot "
            f"hold. {remedy}"
        )


def along(axis: int, function: Callable[..., Any], *arrays: Array) -> Any:
    """Calls a function from (..., n, i) to (..., k, i) on the rows along an axis.

    The dimensions after the axis merge into i, which copies nothing. Those that explicit mesh axes
    split cannot merge, so then the axis moves to the end.
    """
    arrays = tuple(mesh_axes.gathered(a, [axis]) for a in arrays)
    shape = arrays[0].shape
    trailing = range(axis + 1, len(shape))
    if len(trailing) == 1:
        return function(*arrays)
    if any(mesh_axes.splits(a, trailing) for a in arrays):
        moved = along(len(shape) - 1, function, *(jnp.moveaxis(a, axis, -1) for a in arrays))
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, axis), moved)
    after = shape[axis + 1 :]
    results = function(*(reshaped(a, axis + 1, (math.prod(after),)) for a in arrays))
    return jax.tree.map(lambda a: reshaped(a, axis + 1, after), results)


def reshaped(a: Array, kept: int, rest: tuple[Any, ...]) -> Array:
    """Reshapes all but the first `kept` dimensions. Only those may be split."""
    shape = (*a.shape[:kept], *rest)
    if not mesh_axes.splits(a, range(kept)):
        return jax.lax.reshape(a, shape)
    sharding = jax.typeof(a).sharding
    spec = jax.P(*tuple(sharding.spec)[:kept], *(None for _ in rest))
    return jax.lax.reshape(a, shape, out_sharding=sharding.update(spec=spec))
