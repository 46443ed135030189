"""JAX's primitives that move elements. Where the places are known, they make no step at all.

An index that is known only when the formula runs is looked up if the array is a Table. Otherwise it
selects among all the places that it could mean.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxops15._jit import arithmetic, lanes, scalars, tables
from jaxops15._jit.builder import Builder
from jaxops15._jit.rules import Rule, declined
from jaxops15._jit.tables import Table

_Mode = jax.lax.GatherScatterMode


def _shape(equation: Any) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape


def _broadcast(_: Builder, equation: Any, a: np.ndarray, *, broadcast_dimensions: Any) -> Any:
    new = [i for i in range(len(_shape(equation))) if i not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(a, tuple(new)), _shape(equation))


def _reshape(_: Builder, equation: Any, a: np.ndarray, *, dimensions: Any) -> np.ndarray:
    return (a if dimensions is None else a.transpose(dimensions)).reshape(_shape(equation))


def _slice(
    _: Any, __: Any, a: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any
) -> Any:
    return a[tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))]


def _pad(_: Builder, equation: Any, a: np.ndarray, fill: np.ndarray, *, padding_config: Any) -> Any:
    for axis, (low, _, interior) in enumerate(padding_config):
        size = _shape(equation)[axis]
        places = low + (interior + 1) * np.arange(a.shape[axis])
        inside = (places >= 0) & (places < size)
        rows = np.moveaxis(a, axis, 0)
        padded = np.full((size, *rows.shape[1:]), fill)
        padded[places[inside]] = rows[inside]
        a = np.moveaxis(padded, 0, axis)
    return a


def _iota(b: Builder, equation: Any, *, dtype: Any, dimension: int) -> np.ndarray:
    counts = np.indices(_shape(equation))[dimension].astype(dtype).astype(np.float64)
    return b.map(functools.partial(b.constant, scalars.kind_of(dtype)), counts)


def _window(
    b: Builder, dtype: Any, a: np.ndarray | Table, starts: Sequence[int], sizes: Sequence[int]
) -> Any:
    """The slice from these starts, which are clamped."""
    if isinstance(a, Table):
        return a.window(b, starts, sizes)
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        slices = np.lib.stride_tricks.sliding_window_view(a, size, axis)
        cases = np.moveaxis(slices, (axis, -1), (0, axis + 1))
        a = arithmetic.switch(b, dtype, start, cases)
    return a


def _dynamic_slice(
    b: Builder, equation: Any, a: np.ndarray | Table, *starts: np.ndarray, slice_sizes: Any
) -> Any:
    pairs = zip(equation.invars[1:], starts, strict=True)
    places = [lanes.as_index(b, v.aval.dtype, int(start)) for v, start in pairs]
    return _window(b, equation.outvars[0].aval.dtype, a, places, slice_sizes)


def _updated(
    b: Builder,
    dtype: Any,
    a: np.ndarray,
    starts: Sequence[int],
    update: np.ndarray,
    combine: Callable[[Any, Any], Any],
    clamps: bool,
) -> np.ndarray:
    """With a window combined with `update`. Unless it `clamps`, one that overhangs is dropped."""

    def options(start: int, last: int) -> Iterator[tuple[int, int]]:
        start = tables.clamped(b, start, last) if clamps else start
        places = [b.known[start]] if start in b.known else range(last + 1)
        return ((i, b.step("ieq", start, b.constant("i", i))) for i in places if 0 <= i <= last)

    corners: list[tuple[tuple, int]] = [((), b.constant("t", True))]
    for start, size, length in zip(starts, a.shape, update.shape, strict=True):
        along = [*options(int(start), size - length)]
        corners = [
            ((*c, slice(i, i + length)), b.step("and", t, u)) for c, t in corners for i, u in along
        ]
    a = a.copy()
    for corner, test in corners:
        a[corner] = arithmetic.select(b, dtype, test, combine(a[corner], update), a[corner])
    return a


def _starts(
    b: Builder, rank: int, indices: np.ndarray, indexed: Any, batched: Any, batching: Any
) -> Iterator[tuple[tuple[int, ...], list[int]]]:
    """Each position among the indices of a gather or a scatter, and where its window starts."""
    for position in np.ndindex(indices.shape[:-1]):
        starts = dict(zip(indexed, indices[position].tolist(), strict=True))
        starts |= {i: b.constant("i", position[k]) for i, k in zip(batched, batching, strict=True)}
        yield position, [starts.get(i, b.constant("i", 0)) for i in range(rank)]


def drops(equation: Any, mode: Any) -> bool:
    """Whether an index that is out of bounds is dropped, as XLA does it, and not clamped."""
    if mode not in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS):
        raise declined(equation, "mode")
    return mode == _Mode.FILL_OR_DROP or (
        mode != _Mode.CLIP and equation.primitive.name != "gather"
    )


def _gather(
    b: Builder,
    equation: Any,
    a: np.ndarray | Table,
    indices: np.ndarray,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
) -> Any:
    dtype, numbers, sizes = equation.outvars[0].aval.dtype, dimension_numbers, slice_sizes
    indices = b.map(functools.partial(lanes.as_index, b, equation.invars[1].aval.dtype), indices)
    result = np.empty(_shape(equation), np.int64)
    by_position = np.moveaxis(result, numbers.offset_dims, range(-len(numbers.offset_dims), 0))
    maps = (
        numbers.start_index_map,
        numbers.operand_batching_dims,
        numbers.start_indices_batching_dims,
    )
    for position, starts in _starts(b, a.ndim, indices, *maps):
        window = _window(b, dtype, a, starts, sizes)
        if isinstance(window, Table):
            is_all = window.view.size == result.size and not drops(equation, mode)
            if is_all and (whole := window.viewed(lambda view: view.reshape(result.shape))):
                return whole
            window = window.elements(b)
        if drops(equation, mode):
            inside = b.constant("t", True)
            for start, size, length in zip(starts, a.shape, sizes, strict=True):
                ends = (b.constant("i", 0), start), (start, b.constant("i", size - length))
                inside = b.step(
                    "and", inside, b.step("and", *(b.step("ile", *end) for end in ends))
                )
            fill = b.constant(scalars.kind_of(dtype), np.asarray(fill_value).astype(dtype))
            window = arithmetic.select(b, dtype, inside, window, fill)
        by_position[position] = window.reshape(by_position.shape[len(position) :])
    return result


def scatter(
    b: Builder,
    equation: Any,
    a: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    numbers: Any,
    mode: Any,
    combine: Callable[[Any, Any], Any] | None,
) -> np.ndarray:
    """Without `combine(old, update)`, an update takes the old value's place."""
    dtype, clamps = equation.outvars[0].aval.dtype, not drops(equation, mode)
    for starts, update in windows(b, a.ndim, indices, updates, numbers):
        a = _updated(b, dtype, a, starts, update, combine or _second, clamps)
    return a


def windows(
    b: Builder, rank: int, indices: np.ndarray, updates: np.ndarray, numbers: Any
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Of a scatter: where each starts, and its updates with all the dimensions of the array."""
    inner = numbers.update_window_dims
    by_position = np.moveaxis(updates, inner, range(-len(inner), 0))
    dropped = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    maps = (
        numbers.scatter_dims_to_operand_dims,
        numbers.operand_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    for position, starts in _starts(b, rank, indices, *maps):
        yield starts, np.expand_dims(by_position[position], dropped)


def _second(_: Any, update: Any) -> Any:
    return update


RULES: dict[str, Rule] = {
    "broadcast_in_dim": Rule(_broadcast, idle="shape sharding"),
    "reshape": Rule(_reshape, idle="new_sizes sharding"),
    "squeeze": Rule(lambda _, __, a, *, dimensions: a.squeeze(dimensions)),
    "transpose": Rule(lambda _, __, a, *, permutation: a.transpose(permutation)),
    "rev": Rule(lambda _, __, a, *, dimensions: np.flip(a, dimensions)),
    "slice": Rule(_slice),
    "concatenate": Rule(lambda _, __, *arrays, dimension: np.concatenate(arrays, dimension)),
    "stack": Rule(lambda _, __, *arrays, axis: np.stack(arrays, axis)),
    "unstack": Rule(lambda _, __, a, *, axis: [*np.moveaxis(a, axis, 0)]),
    "split": Rule(lambda _, __, a, *, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis)),
    "tile": Rule(lambda _, __, a, *, reps: np.tile(a, reps)),
    "pad": Rule(_pad),
    "iota": Rule(_iota, idle="shape sharding"),
    "dynamic_slice": Rule(_dynamic_slice),
    "dynamic_update_slice": Rule(
        lambda b, equation, a, update, *starts: _updated(
            b, equation.outvars[0].aval.dtype, a, starts, update, _second, True
        )
    ),
    "gather": Rule(_gather, idle="unique_indices indices_are_sorted out_sharding"),
}
