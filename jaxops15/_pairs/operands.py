"""From the arguments that all distance functions share to a kernel's operands."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments
from jaxops15._core.signature import Call
from jaxops15._pairs import catalog, choice
from jaxops15._pairs.metrics import METRICS
from jaxops15._pairs.shapes import aligned
from jaxops15._pairs.spec import Spec


class Operands(NamedTuple):
    """For a kernel, whose result is then rounded to `dtype`."""

    x1: Array
    x2: Array
    weights: tuple[Array, ...]  # One array (..., 1, d), or none.
    call: Call
    dtype: np.dtype
    others: dict[str, Array]


def prepare(
    spec: Spec,
    rows: Mapping[str, Array],
    parameter: ArrayLike | None,
    others: Mapping[str, tuple[str, Array]] | None = None,
) -> Operands:
    """Checks the parameter and the batch shapes, promotes, and transforms the rows.

    Args:
        rows: One or two arrays (..., rows, d), by name.
        others: The function's other arrays by name, each after the letters of its core dimensions.
            They come back with as many batch dimensions as the rows. "where" masks the second's.
    """
    entry = catalog.CATALOG[spec.metric]
    named = dict(zip(rows, zip(("nd", "md"), rows.values(), strict=False), strict=True))
    if parameter is not None:
        assert entry.parameter
        d = next(iter(rows.values())).shape[-1]
        named[entry.parameter] = "ud", _as_matrix(spec.function, entry.parameter, parameter, d)
    named |= others or {}
    arrays = aligned(spec, named)
    numbers = [a for name, (_, a) in named.items() if name not in choice.NAMES]
    call, dtype = result_type(spec, numbers, len(rows))

    x1, *_, x2 = [arrays.pop(name) for name in rows] * 2
    compute = arguments.compute_dtype(call.dtype)
    with jax.enable_x64(call.needs_x64):
        if parameter is not None:
            parameter = arrays.pop(str(entry.parameter)).astype(compute)
            if entry.parameter != "VI":
                parameter = jnp.where(parameter < 0, jnp.nan, parameter)
        mask = arrays.get("where")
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
    call = call.with_attributes(metric=pairs.metric, p=spec.p)
    return Operands(both[0], both[1], weights, call, dtype, arrays)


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


def result_type(spec: Spec, arrays: Sequence[Array], rows: int) -> tuple[Call, np.dtype]:
    """The first `rows` of the arrays are the rows."""
    floats = [a for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    # What is only compared need not promote, under strict promotion too.
    promoted = floats if floats and catalog.counts(spec.metric) else arrays
    dtype, weak = arguments.result_type(spec.function, *promoted, dtype=spec.dtype)
    wide = arguments.kernel_dtype(dtype, *arrays)
    if any(a.dtype in (np.int64, np.uint64) for a in arrays) and catalog.counts(spec.metric):
        wide = np.dtype(np.float64)
    elif not catalog.counts(spec.metric):
        wide = arguments.exact_dtype(wide, *arrays[:rows])
    return Call(wide, weak), dtype
