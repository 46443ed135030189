"""What `reduce=` means: a reducer, and what is done to its values and to its results."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments
from jaxops15._pairs.formulas import primitive
from jaxops15._pairs.formulas.formula import Outcome, is_real
from jaxops15._pairs.formulas.functions import Function
from jaxops15._pairs.formulas.pairs import Pairs
from jaxops15._pairs.formulas.reduction import Arguments, Reduction, State
from jaxops15._pairs.reducers import logsumexp
from jaxops15._pairs.reducers.smallest import Smallest
from jaxops15._pairs.reducers.sums import SUM

Reduce = Literal["sum", "logsumexp", "min", "max", "argmin", "argmax"]
REDUCTIONS = get_args(Reduce)


def of(
    function: Function,
    reduce: str,
    pairs: Pairs,
    given: Arguments,
    call: Callable[[Pairs, Arguments], Outcome],
) -> list[Array]:
    """For each of the function's values. `call` calls it for one pair."""
    # An empty result would be a kernel without values.
    if all(0 in shape for shape in function.shapes):
        dtypes = [int if reduce.startswith("arg") else dtype for dtype in function.dtypes]
        both = zip(function.shapes, dtypes, strict=True)
        return [jnp.zeros((pairs.sizes["n"], *shape), dtype) for shape, dtype in both]

    def values(pair: Pairs, rows: Arguments) -> Outcome:
        found = call(pair, rows)
        return found._replace(values=[_for_reducer(reduce, value) for value in found.values])

    reducer = {"sum": SUM, "logsumexp": logsumexp.LOGSUMEXP}.get(reduce, Smallest())
    found = primitive.reduce(*Reduction.trace(pairs, given, values, reducer, function.origin))
    return [_finished(reduce, *both) for both in zip(function.dtypes, found, strict=True)]


def _for_reducer(reduce: str, value: Array) -> Array:
    """The greatest are found as the smallest of these."""
    if is_real(value) or reduce == "logsumexp":
        value = value.astype(arguments.compute_dtype(value.dtype))
        return -value if reduce.endswith("max") else value
    if reduce == "sum":
        return value.astype(jax.eval_shape(jnp.sum, value).dtype)
    value = value.astype(jnp.int8) if value.dtype == bool else value
    return ~value if reduce.endswith("max") else value


def _finished(reduce: str, dtype: Any, results: State) -> Array:
    if reduce.startswith("arg"):
        return results[1][..., 0].astype(int)
    if reduce in ("sum", "logsumexp"):
        total = results[0] if reduce == "sum" else logsumexp.log_total(*results)
        return total.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) else total
    extreme = results[0][..., 0]
    if reduce == "max":
        extreme = -extreme if is_real(extreme) else ~extreme
    return extreme > 0 if dtype == jnp.bool_ else extreme.astype(dtype)
