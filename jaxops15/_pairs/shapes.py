"""Checks the shapes of rows and of what goes with them, and brings those to one batch rank."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, entry, mesh_axes
from jaxops15._pairs.spec import Spec


def as_rows(spec: Spec, least_rank: int = 2, **arguments_by_name: ArrayLike) -> dict[str, Array]:
    """One or two real arrays, whose last dimensions are equally many features."""
    function = spec.function
    arrays = arguments.as_arrays(function, **arguments_by_name)
    arguments.require_real(function, arrays)
    for name, a in arrays.items():
        if a.ndim < least_rank:
            core = "rows, features" if least_rank == 2 else "features"
            raise ValueError(
                f"{function}: {name} must have shape (..., {core}), not {a.shape}. "
                f"Use {name}.reshape(1, -1) for one point, or (-1, 1) for points on a line."
            )
    (first, x1), *_, (second, x2) = *arrays.items(), *arrays.items()
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(
            f"{function}: {first} {x1.shape} and {second} {x2.shape} must have equally many "
            f"features, but their last dimensions are {x1.shape[-1]} and {x2.shape[-1]}. Points "
            "are rows: transpose an array that has them as columns."
        )
    return arrays


def per_row(function: str, name: str, value: ArrayLike, of: str, rows: Array) -> Array:
    """An argument (..., rows) that has a value for each of the rows of the argument `of`."""
    (array,) = arguments.as_arrays(function, **{name: value}).values()
    if array.shape[-1:] != rows.shape[-2:-1]:
        raise ValueError(
            f"{function}: {name} must have shape (..., {rows.shape[-2]}), with a value for each "
            f"row of {of} {rows.shape}, not {array.shape}."
        )
    return array


def batch_of(rank: int, *arrays: Any) -> tuple[Any, ...]:
    """The shape that the first `rank` dimensions of some pytrees' arrays broadcast to."""
    return jnp.broadcast_shapes(*(a.shape[:rank] for a in jax.tree.leaves(arrays)))


def count_of(rows: Any) -> Any:
    """Ahead of `as_rows`, which has the words for an array without rows."""
    return np.shape(rows)[-2] if np.ndim(rows) > 1 else np.inf


def require_square(function: str, exclude_self: bool, n: Any, m: Any) -> None:
    if exclude_self and n != m:
        raise ValueError(
            f"{function}: exclude_self leaves out the pairs (i, i), so it needs as many queries as "
            f"points, not {n} and {m}. Mask single points with where=."
        )


def own_points(exclude_self: bool, n: Any, rank: int) -> Array:
    """The point that each query leaves out. As an operand, it stays right when rows are split."""
    return arguments.with_rank(jnp.arange(n) if exclude_self else jnp.full(1, -1, int), rank + 1)


def warn_of_pair_masks(function: str, x: Any, y: Any, **per_point: Any) -> None:
    """An (n, m) array beside unbatched rows is a batch of n, which is seldom what was meant."""
    for name, value in per_point.items():
        if value is None or not np.ndim(value) == np.ndim(x) == np.ndim(y) == 2:
            continue
        if (n := x.shape[0]) != 1 and value.shape == (n, y.shape[0]):
            entry.warn(
                f"{function}: {name} of shape {value.shape} is read as a batch of {n}, each of "
                f"which serves all {n} queries, and not as a value per pair. To leave out the "
                "pairs (i, i), pass exclude_self=True. For a row per query, use jax.vmap. If you "
                "do mean a batch, give the queries a leading dimension of size 1."
            )


def aligned(spec: Spec, named: Mapping[str, tuple[str, Array]]) -> dict[str, Array]:
    """Arrays, each given after its core's letters, with the same batch rank and the same splits."""
    batches = {name: a.shape[: a.ndim - len(core)] for name, (core, a) in named.items()}
    arguments.require_broadcastable(spec.function, "batch shape", batches)
    rank = max(map(len, batches.values()))
    ranked = [arguments.with_rank(a, rank + len(core)) for core, a in named.values()]
    cores = [core for core, _ in named.values()]
    return dict(zip(named, mesh_axes.agreed(cores, ranked, "nm"), strict=True))
