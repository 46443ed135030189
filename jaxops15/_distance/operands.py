"""From the arguments that all distance functions share to a kernel's operands."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops15._core import arguments, mesh_axes
from jaxops15._core.signature import Call
from jaxops15._distance import catalog
from jaxops15._distance.metrics import METRICS


class Spec(NamedTuple):
    """The static arguments."""

    function: str
    metric: str
    p: float
    dtype: DTypeLike | None


class Operands(NamedTuple):
    """For a kernel, whose result is then rounded to `dtype`."""

    x1: Array
    x2: Array
    weights: tuple[Array, ...]  # One array (..., 1, d), or none.
    call: Call
    dtype: np.dtype


def split(
    function: str,
    metric: Any,
    p: Any,
    dtype: DTypeLike | None,
    w: Any,
    V: Any,
    VI: Any,
    estimates: bool = False,
) -> tuple[Spec, Any]:
    """Checks what can be checked before tracing. Returns the rest, and the metric's parameter."""
    plain = type(p) is float and dtype is None and (metric is None or type(metric) is str)
    spec = _remembered(function, metric, p, None) if plain else _spec(function, metric, p, dtype)
    takes = catalog.CATALOG[spec.metric].parameter
    if w is None and V is None and VI is None:
        if takes in ("V", "VI") and not estimates:
            example = "jnp.var(x, 0, ddof=1)" if takes == "V" else "jnp.linalg.inv(jnp.cov(x.T))"
            raise ValueError(
                f"{function}: metric={metric!r} needs {takes}, such as {example}. Only cdist and "
                "pdist estimate it from the data."
            )
        return spec, None
    parameters = arguments.given(w=w, V=V, VI=VI)
    for name in parameters.keys() - {takes}:
        label = f"p={spec.p}" if metric in (None, "minkowski") else f"metric={metric!r}"
        owners = [n for n in catalog.NAMES if catalog.CATALOG[n].parameter == name]
        raise ValueError(
            f"{function}: {label} does not take {name}{f', but {takes}' if takes else ''}. "
            f"{name} is for {', '.join(owners)}."
        )
    (parameter,) = parameters.values()
    if (
        takes != "VI"
        and _is_at_hand(parameter)
        and (least := np.min(np.real(parameter), initial=0)) < 0
    ):
        raise ValueError(f"{function}: {takes} must not be negative, but holds {least}.")
    return spec, parameter


def _spec(function: str, metric: Any, p: Any, dtype: DTypeLike | None) -> Spec:
    return Spec(function, *catalog.resolve(function, metric, p), dtype)


# A small eager call notices the checks, and jit finds the very same object sooner.
_remembered = functools.lru_cache(_spec)


def _is_at_hand(array: Any) -> bool:
    if isinstance(array, jax.Array):
        return not isinstance(array, jax.core.Tracer) and array.is_fully_addressable
    return isinstance(array, np.ndarray)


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


def prepare(
    spec: Spec,
    rows: Mapping[str, Array],
    parameter: ArrayLike | None,
    *,
    batches: Mapping[str, tuple] | None = None,
    promoted: Sequence[Array] = (),
    mask: Array | None = None,
) -> Operands:
    """Checks the parameter and the batch shapes, promotes, and transforms the rows.

    Args:
        rows: One or two arrays (..., rows, d), by name.
        batches: The batch shapes of the function's other arguments, by name.
        promoted: Those of them that have a say in the result's dtype.
        mask: Which rows of the second array count.
    """
    entry = catalog.CATALOG[spec.metric]
    x1, *_, x2 = *rows.values(), *rows.values()
    batches = {name: a.shape[:-2] for name, a in rows.items()} | dict(batches or {})
    if parameter is not None:
        assert entry.parameter
        parameter = _as_matrix(spec.function, entry.parameter, parameter, x1.shape[-1])
        batches[entry.parameter] = parameter.shape[:-2]
        promoted = (*promoted, parameter)
    arguments.require_broadcastable(spec.function, "batch shape", batches)
    rank = 2 + max(map(len, batches.values()))
    call, dtype = _result_type(spec, (*rows.values(), *promoted))

    compute = arguments.compute_dtype(call.dtype)
    if parameter is not None:
        parameter = mesh_axes.gathered(arguments.with_rank(parameter.astype(compute), rank))
        if entry.parameter != "VI":
            parameter = jnp.where(parameter < 0, jnp.nan, parameter)
    x1, *_, x2 = [arguments.with_rank(a, rank) for a in rows.values()] * 2
    mask = None if mask is None else arguments.with_rank(mask, rank - 1)
    pairs = entry.rewrite(
        catalog.Pairs(spec.function, spec.metric, compute, x1, x2, parameter, mask)
    )

    both = [pairs.x1, pairs.x2]
    if (
        not catalog.counts(spec.metric)
        or pairs.x1.dtype != pairs.word
        or pairs.x2.dtype != pairs.word
    ):
        both = arguments.as_operands(call.dtype, *both)
    if METRICS[pairs.metric].slope is None:
        both = jax.lax.stop_gradient(both)
    weights = () if pairs.parameter is None else (pairs.parameter,)
    return Operands(
        both[0], both[1], weights, call.with_attributes(metric=pairs.metric, p=spec.p), dtype
    )


def _as_matrix(function: str, name: str, parameter: ArrayLike, d: Any) -> Array:
    arrays = arguments.as_arrays(function, **{name: parameter})
    arguments.require_real(function, arrays)
    core = (d, d) if name == "VI" else (d,)
    if arrays[name].shape[-len(core) :] != core:
        raise ValueError(
            f"{function}: {name} must have shape (..., {', '.join(map(str, core))}) for rows of "
            f"{d} features, not {arrays[name].shape}."
        )
    return arrays[name] if name == "VI" else arrays[name][..., None, :]


def _result_type(spec: Spec, arrays: Sequence[Array]) -> tuple[Call, np.dtype]:
    floats = [a for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    # What is only compared need not promote, under strict promotion too.
    promoted = floats if floats and catalog.counts(spec.metric) else arrays
    dtype, weak = arguments.result_type(spec.function, *promoted, dtype=spec.dtype)
    wide_words = catalog.counts(spec.metric) and any(
        a.dtype in (np.int64, np.uint64) for a in arrays
    )
    return Call(
        np.dtype(np.float64) if wide_words else arguments.kernel_dtype(dtype, *arrays), weak
    ), dtype
