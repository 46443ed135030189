"""Folds a batch into a core dimension, so that what the batch shares is worked on once.

A batch of queries against the same points is one longer array of queries, and a batch of vectors
times the same kernel matrix is one matrix of values. This happens on each device's share.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core.signature import Call, Fold, Labels, Result, Signature

# A batch with this many rows or columns keeps a kernel busy by itself, and is not worth a copy.
_ENOUGH = 128


def find(
    signature: Signature, types: Sequence[Any], call: Call, first_axis: int
) -> tuple[Fold, tuple[int, ...]] | None:
    """A fold that is possible and pays, and the batch axes from `first_axis` on that it takes."""
    sizes = signature.sizes(types)
    if any(size == 0 for size in sizes.values()):
        return None
    operands = list(zip(signature.operand_labels(types), types, strict=True))
    results = [(r.labels, r) for r in signature.result_types(types, call)]

    def takes(fold: Fold, axis: int) -> bool:
        def is_other(labels: Labels) -> bool:
            return fold.letter not in labels and fold.unaffected not in labels

        if axis in call.sum_axes:
            fits = all(is_other(labels) for labels, _ in results)
        else:
            fits = not any(is_other(labels) for labels, _ in results)
        shared = all(a.shape[axis] == 1 for labels, a in operands if is_other(labels))
        return fits and shared and types[fold.leader].shape[axis] != 1

    for fold in (f for f in signature.folds if f.unless not in dict(call.attributes)):
        batch = range(first_axis, signature.batch_rank(types))
        axes = tuple(axis for axis in batch if takes(fold, axis))
        size = sizes[fold.letter]
        is_small = not jax.export.is_symbolic_dim(size) and size < _ENOUGH
        if axes and (is_small or all(_is_free(fold, axes, sizes, *a) for a in operands + results)):
            after = [_folded_type(fold, axes, sizes, *a) for a in operands]
            # A result may have a size that is derived from the letter's.
            if [r.shape for r in signature.result_types(after, call)] == [
                _folded_shape(fold, axes, sizes, labels, r.shape) for labels, r in results
            ]:
                return fold, axes
    return None


def apply(
    bind: Callable[..., Any],
    signature: Signature,
    call: Call,
    fold: Fold,
    axes: tuple[int, ...],
    *operands: Array,
) -> Any:
    """Calls `bind` on folded operands, and unfolds its results."""
    sizes = signature.sizes(operands)

    def folded(labels: Labels, a: Array) -> Array:
        shape = _folded_type(fold, axes, sizes, labels, a).shape
        if not _is_carried(fold, axes, sizes, labels, a.shape):
            return jax.lax.slice(a, (0,) * a.ndim, shape)
        full = jnp.broadcast_to(a, _full_shape(fold, axes, sizes, labels, a.shape))
        return full.transpose(_order(fold, axes, labels)).reshape(shape)

    def unfolded(a: Array, wanted: Result) -> Array:
        if fold.letter not in wanted.labels:
            return jnp.broadcast_to(a, wanted.shape)
        order = _order(fold, axes, wanted.labels)
        return a.reshape([wanted.shape[i] for i in order]).transpose(np.argsort(order))

    results = bind(*map(folded, signature.operand_labels(operands), operands), call=call)
    wanted = signature.result_types(operands, call)
    return signature.pack(map(unfolded, jax.tree.leaves(results), wanted))


def _is_carried(
    fold: Fold, axes: tuple[int, ...], sizes: dict, labels: Labels, shape: Sequence[Any]
) -> bool:
    """Whether an array varies along the folded dimension. If not, it stays broadcast."""
    if fold.letter not in labels:
        return False
    places = *axes, labels.index(fold.letter)
    return sizes[fold.letter] == 1 or any(shape[i] != 1 for i in places)


def _full_shape(
    fold: Fold, axes: tuple[int, ...], sizes: dict, labels: Labels, shape: Sequence[Any]
) -> tuple:
    pairs = zip(labels, shape, strict=True)
    return tuple(sizes[label] if label in (*axes, fold.letter) else n for label, n in pairs)


def _folded_shape(
    fold: Fold, axes: tuple[int, ...], sizes: dict, labels: Labels, shape: Sequence[Any]
) -> tuple:
    after = dict.fromkeys(axes, 1) | {
        fold.letter: math.prod(sizes[i] for i in (*axes, fold.letter))
    }
    return tuple(after.get(label, n) for label, n in zip(labels, shape, strict=True))


def _folded_type(fold: Fold, axes: tuple[int, ...], sizes: dict, labels: Labels, a: Any) -> Any:
    if fold.letter in labels and not _is_carried(fold, axes, sizes, labels, a.shape):
        return a
    return jax.ShapeDtypeStruct(_folded_shape(fold, axes, sizes, labels, a.shape), a.dtype)


def _order(fold: Fold, axes: tuple[int, ...], labels: Labels) -> list[int]:
    """The transposition that puts the axes just ahead of the letter."""
    place = labels.index(fold.letter)
    return [*(i for i in range(place) if i not in axes), *axes, *range(place, len(labels))]


def _is_free(fold: Fold, axes: tuple[int, ...], sizes: dict, labels: Labels, a: Any) -> bool:
    """Whether folding an array only reshapes it."""
    if not _is_carried(fold, axes, sizes, labels, a.shape):
        return True
    moved = [i for i in _order(fold, axes, labels) if a.shape[i] != 1]
    return a.shape == _full_shape(fold, axes, sizes, labels, a.shape) and moved == sorted(moved)
