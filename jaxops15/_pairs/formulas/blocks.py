"""A formula's reduction in plain JAX, a few rows of one side at a time."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import compat
from jaxops15._core.signature import Call
from jaxops15._pairs.formulas.formula import is_real
from jaxops15._pairs.formulas.reduction import ROWS, Reduction
from jaxops15._pairs.scan import broadcasting, scan

# The grades of a pair's value, from the best.
_NUMBER, _NAN, _MISSING = range(3)


def reduce(reduction: Reduction, operands: Sequence[Array], call: Call) -> list[Array]:
    formula, rank, sizes = (
        reduction.formula,
        reduction.batch_rank(operands),
        reduction.sizes(operands),
    )
    # A sum goes through y, so that x may stay split among devices. The others need all of y.
    through, whole = "mn" if reduction.reducer in ("sum", "store") else "nm"

    def laid_out(a: Array, side: str) -> Array:
        """As (..., whole rows, rows that are scanned, elements)."""
        leading = a.shape[:rank], [sizes[k] if k in ROWS[side] else 1 for k in "nm"]
        flat = a.reshape(*leading[0], *leading[1], math.prod(a.shape[rank + len(ROWS[side]) :]))
        return flat if whole == "n" else flat.swapaxes(-2, -3)

    arrays = [*map(laid_out, operands, formula.sides)]
    scanned = [i for i, side in enumerate(formula.sides) if through in ROWS[side]]
    adds = reduction.reducer == "sum" and reduction.kept == "x"

    def of_pair(*flat: Array) -> tuple[Array, list[Array]]:
        pairs = zip(flat, formula.arguments, strict=True)
        keep, silent, values = formula(*(a.reshape(t.shape).astype(t.dtype) for a, t in pairs))
        counts = [
            keep & (~silent | jnp.isfinite(v)) if is_real(v) else jnp.broadcast_to(keep, v.shape)
            for v in values
        ]
        return jax.tree.map(jnp.ravel, (counts, [*values]))

    def step(_: Array, __: Array, *some: Array) -> list[Array]:
        given = dict(zip(scanned, some, strict=True))
        these = [given.get(i, a) for i, a in enumerate(arrays)]
        counts, values = broadcasting(of_pair, these, rank + 2)
        if reduction.reducer == "logsumexp":
            found = [
                _logsumexp(jnp.where(c, v, -jnp.inf)) for c, v in zip(counts, values, strict=True)
            ]
        elif reduction.reducer == "smallest":
            found = [
                _smallest(c, v, reduction.k, call) for c, v in zip(counts, values, strict=True)
            ]
        else:
            axes = (*call.sum_axes, *[-2 if adds else -3] * (reduction.reducer == "sum"))
            masked = (
                jnp.where(c, v, jnp.zeros((), v.dtype)) for c, v in zip(counts, values, strict=True)
            )
            return [v.sum(axes, v.dtype, keepdims=True) for v in masked]
        return [pair[i] for i in range(2) for pair in found]

    width = sum(math.prod(a.shape) for a in (*formula.arguments, *formula.values))
    ends = (jnp.zeros((*(1,) * rank, sizes[k], 1), bool) for k in (whole, through))
    with compat.off_the_mesh():
        results = scan(
            step, *ends, *(arrays[i] for i in scanned), add=adds, compensate=True, width=width
        )
    rows = [sizes[k] for k in reduction.rows]
    pairs = zip(results, reduction.results(call), strict=True)
    return [a.reshape(*a.shape[:rank], *rows, *shape) for a, (shape, _) in pairs]


def _logsumexp(logits: Array) -> tuple[Array, Array]:
    # Without the barrier, XLA could round a logit in one way for the shift and in another below.
    logits = jax.lax.optimization_barrier(logits)
    numbers = jnp.where(jnp.isnan(logits), -jnp.inf, logits)
    shift = numbers.max(-3, keepdims=True, initial=jnp.finfo(logits.dtype).min)
    return shift, jnp.exp(logits - shift).sum(-3, keepdims=True)


def _lesser(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
    """By grade, value and index at once. In a second pass, XLA could round the values otherwise."""
    wins = (a[0] < b[0]) | (a[0] == b[0]) & ((a[1] < b[1]) | (a[1] == b[1]) & (a[2] < b[2]))
    return [jnp.where(wins, *both) for both in zip(a, b, strict=True)]


def _smallest(counts: Array, values: Array, k: int, call: Call) -> tuple[Array, Array]:
    m, axis = values.shape[-3], values.ndim - 3
    last = jnp.inf if is_real(values) else jnp.iinfo(values.dtype).max
    index = jax.lax.broadcasted_iota(call.index_dtype, values.shape, axis)
    if k == 1:  # A sort would take many times as long.
        grades = jnp.where(counts, jnp.where(values == values, _NUMBER, _NAN), _MISSING)
        columns = [grades.astype(jnp.int8), jnp.where(grades == _NUMBER, values, last), index]
        worst = [_MISSING, last, jnp.iinfo(index.dtype).max]
        starts = [jnp.asarray(start, a.dtype) for start, a in zip(worst, columns, strict=True)]
        grades, values, index = (
            jnp.expand_dims(a, axis) for a in jax.lax.reduce(columns, starts, _lesser, [axis])
        )
        missing = grades == _MISSING
        values = jnp.where(grades == _NAN, jnp.nan, values) if is_real(values) else values
    else:
        padding = [(0, 0)] * axis + [(0, k), (0, 0), (0, 0)]  # For a symbolic m.
        columns = [jnp.pad(a, padding, constant_values=1) for a in (~counts, values, index)]
        missing, values, index = (a[..., :k, :, :] for a in jax.lax.sort(columns, axis, num_keys=2))
    found = jnp.where(missing, last, values), jnp.where(missing, m, index)
    first, second = (jnp.moveaxis(a, axis, -1) for a in found)
    shape = *first.shape[:-3], 1, first.shape[-3], first.shape[-2] * k
    return first.reshape(shape), second.reshape(shape)
