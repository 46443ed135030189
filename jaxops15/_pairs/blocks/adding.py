"""Adds each value of a block to the state of its row, in an order that the block alone decides."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import compat
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature
from jaxops15._pairs import scratch
from jaxops15._pairs.formulas.formula import is_real
from jaxops15._pairs.formulas.reduction import Labels, Reducer, State
from jaxops15._pairs.reducers.logsumexp import LOGSUMEXP
from jaxops15._pairs.reducers.smallest import Smallest
from jaxops15._pairs.reducers.sums import SUM
from jaxops15._pairs.scan import broadcasting

NO_ROW = -1


def add(
    reducer: Reducer, state: State, values: Array, rows: Array, labels: Labels, platform: str | None
) -> State:
    """The values are (pairs, ...), and `rows` are flat positions in the states' other dimensions."""
    columns = math.prod(values.shape[1:])
    if 0 in state[0].shape:
        return state
    flat, values = [a.reshape(-1, columns) for a in state], values.reshape(-1, columns)
    if not is_real(values):
        found = _in_plain_jax(reducer, flat, values, rows, labels)
    else:
        more = [*labels] if reducer.name == "smallest" else []
        if len(more) == 1:  # Without a box, there are no images.
            flat, more = [*flat, flat[1][:, :0]], more * 2
        if platform == "cuda":
            rows, order = jax.lax.sort([rows, jnp.arange(len(rows), dtype=jnp.int32)], num_keys=1)
            more.append(order)
        found = _KERNELS[reducer.name](*flat, values, rows, *more, call=Call(values.dtype))
    return tuple(a.reshape(old.shape) for a, old in zip(found, state, strict=False))


def scatter_add(
    platform: str | None, equation: Any, table: Array, indices: Array, updates: Array
) -> list[Array]:
    """What an equation of `jax.lax.scatter_add` gives."""
    numbers, options = equation.params["dimension_numbers"], equation.params
    if numbers.operand_batching_dims or options["unique_indices"] or table.dtype.itemsize < 4:
        return [compat.apply(equation, table, indices, updates)]
    window = iter(updates.shape[i] for i in numbers.update_window_dims)
    sizes = [1 if i in numbers.inserted_window_dims else next(window) for i in range(table.ndim)]
    backwards = jax.lax.GatherDimensionNumbers(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
    )
    places = jnp.arange(table.size, dtype=jnp.int32).reshape(table.shape)
    mode = "clip" if options["mode"] == jax.lax.GatherScatterMode.CLIP else "fill"
    rows = jax.lax.gather(places, indices, backwards, sizes, mode=mode, fill_value=NO_ROW)
    return [add(SUM, SUM.of_total(table), updates.ravel(), rows.ravel(), [], platform)[0]]


def _in_plain_jax(
    reducer: Reducer, state: Sequence[Array], values: Array, rows: Array, labels: Labels
) -> State:
    """Of states (rows, columns). Each pair takes in those before it in its row, by doubling."""
    count, order = len(rows), jnp.argsort(rows, stable=True)
    rows, places = rows[order], jnp.arange(count, dtype=jnp.int32)
    own = [a[order, None, None] for a in labels]
    alone = reducer.along(values[order, None], jnp.ones((1, 1, 1), bool), own, [1])
    parts = tuple(a[:, 0] for a in alone)

    def double(level: Array, parts: State) -> State:
        before = jnp.maximum(places - (1 << level), 0)
        joins = (places >= 1 << level) & (rows[before] == rows)
        merged = reducer.merge(tuple(a[before] for a in parts), parts)
        return tuple(map(functools.partial(_where, joins), merged, parts))

    parts = jax.lax.fori_loop(jnp.int32(0), jnp.int32((count - 1).bit_length()), double, parts)
    old = tuple(a[rows].reshape(part.shape) for a, part in zip(state, parts, strict=True))
    ends = jnp.where(
        (rows != jnp.append(rows[1:], NO_ROW)) & (rows != NO_ROW), rows, state[0].shape[0]
    )
    both = zip(state, reducer.merge(old, parts), strict=True)
    return tuple(a.at[ends].set(new.reshape(values.shape), mode="drop") for a, new in both)


def _where(flags: Array, a: Array, b: Array) -> Array:
    return jnp.where(jnp.expand_dims(flags, range(1, a.ndim)), a, b)


def _kernel(reducer: Reducer, state: str, labels: int = 0, int32: tuple[int, ...] = ()) -> Kernel:
    """It takes the state, the values, their rows and their labels.

    On CUDA the rows must be sorted, and a last operand says which value each belongs to.
    """
    count = len(state.split(","))

    def of_one(*operands: Array) -> list[Array]:
        given, (values, rows, *more) = operands[:count], operands[count:]
        if more[labels:]:
            rows = jnp.zeros_like(rows).at[more[labels]].set(rows)
        kept = [a for a in given if a.shape[-1]]
        found = _in_plain_jax(reducer, kept, values, rows, more[:labels][: len(kept) - 1])
        return [*found, *given[len(kept) :]]

    def reference(*operands: Array, sum_axes: tuple) -> Any:
        with compat.off_the_mesh():
            return broadcasting(of_one, operands, operands[0].ndim - 2)

    text = f"{state},bc,b{',b' * (labels + 1)}->{state}"
    signature = Signature(text, int32=int32, in_place=count)
    return Kernel(f"block_{reducer.name}", signature, reference, scratch.for_block)


_KERNELS = {
    "sum": _kernel(SUM, "nc,nc"),
    "logsumexp": _kernel(LOGSUMEXP, "nc,nc,nc"),
    "smallest": _kernel(Smallest(), "nc,nc,ne", labels=2, int32=(1, 2)),
}
