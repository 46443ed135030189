"""Adds each value of a block to the state of its row, in an order that the block alone decides."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import compat
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature
from jaxops15._pairs import scratch
from jaxops15._pairs.formulas.formula import is_real, where_pairs
from jaxops15._pairs.formulas.reduction import Labels, Reducer, State
from jaxops15._pairs.reducers.logsumexp import LOGSUMEXP
from jaxops15._pairs.reducers.smallest import Smallest
from jaxops15._pairs.reducers.sums import SUM
from jaxops15._pairs.scan import broadcasting

NO_ROW = -1


def add(
    reducer: Reducer, state: State, values: Array, rows: Array, labels: Labels, platform: str | None
) -> State:
    """The states are (rows, columns), and the values have as many elements for each pair.

    In a loop, XLA would copy a state that is reshaped on the way.
    """
    if 0 in state[0].shape:
        return state
    values = values.reshape(-1, state[0].shape[1])
    if not is_real(values):
        return _in_plain_jax(reducer, state, values, rows, labels)
    given, more = [*state], [*labels] if reducer.name == "smallest" else []
    if len(more) == 1:  # Without a box, there are no images.
        given, more = [*state, jnp.zeros((state[0].shape[0], 0), jnp.int32)], more * 2
    if platform == "cuda":
        rows, order = jax.lax.sort([rows, jnp.arange(rows.shape[0], dtype=jnp.int32)], num_keys=1)
        more.append(order)
    found = _KERNELS[reducer.name](*given, values, rows, *more, call=Call(values.dtype))
    return (*found[: len(state)],)


def _in_plain_jax(
    reducer: Reducer, state: Sequence[Array], values: Array, rows: Array, labels: Labels
) -> State:
    """Of states (rows, columns). Each pair takes in those before it in its row, by doubling."""
    count, order = rows.shape[0], jnp.argsort(rows, stable=True)
    rows, places = rows[order], jnp.arange(count, dtype=jnp.int32)
    own = [a[order, None, None] for a in labels]
    alone = reducer.along(values[order, None], jnp.ones((1, 1, 1), bool), own, [1])
    parts = tuple(a[:, 0] for a in alone)

    def double(level: Array, parts: State) -> State:
        before = jnp.maximum(places - (1 << level), 0)
        joins = (places >= 1 << level) & (rows[before] == rows)
        merged = reducer.merge(tuple(a[before] for a in parts), parts)
        return tuple(map(functools.partial(where_pairs, joins), merged, parts))

    levels = 32 - jax.lax.clz(jnp.asarray(count - 1, jnp.int32))
    parts = jax.lax.fori_loop(jnp.int32(0), levels, double, parts)
    old = tuple(a[rows].reshape(part.shape) for a, part in zip(state, parts, strict=True))
    ends = jnp.where(
        (rows != jnp.append(rows[1:], NO_ROW)) & (rows != NO_ROW), rows, state[0].shape[0]
    )
    both = zip(state, reducer.merge(old, parts), strict=True)
    return tuple(a.at[ends].set(new.reshape(values.shape), mode="drop") for a, new in both)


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
