"""Automatic mesh axes: XLA chooses the sharding later, so every choice must be right.

XLA can split a custom call along leading dimensions that all operands and results have in full. A
dimension along which something is broadcast or summed is therefore cut into blocks, as many as
could go to different devices. What was broadcast is copied once per block, and sums are per block.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core.signature import Call, Label, Labels, Result, Signature


def per_block(
    bind: Callable[..., Any],
    signature: Signature,
    operands: Sequence[Array],
    call: Call,
    devices: int,
) -> Any:
    """Calls `bind` on operands of shape (*blocks, 1, *rest), and undoes that on its results."""
    blocks = block_counts(signature, operands, call, devices)
    rank = len(blocks)
    types = signature.result_types(operands, call)

    def cut(a: Array, labels: Labels) -> Array:
        shape, order = _layout(blocks, labels, a.shape)
        a = a.reshape(shape).transpose(order)
        return jnp.broadcast_to(a, (*blocks.values(), *a.shape[rank:]))

    def join(a: Array, wanted: Result) -> Array:
        _, order = _layout(blocks, wanted.labels, wanted.shape)
        summed = [b for b, label in enumerate(blocks) if wanted.sums_over(label)]
        a = a.sum(summed, a.dtype, keepdims=True).astype(wanted.dtype)
        return a.transpose(np.argsort(order)).reshape(wanted.shape)

    local = call.unrounded() if any(map(types[0].sums_over, blocks)) else call
    local = local.but(sum_axes=tuple(rank + 1 + i for i in call.sum_axes))
    pieces = map(cut, operands, signature.operand_labels(operands))
    results = jax.tree.leaves(bind(*pieces, call=local, block_rank=rank))
    return signature.pack(map(join, results, types))


def block_counts(
    signature: Signature, operands: Sequence[Array], call: Call, devices: int
) -> dict[Label, int]:
    sizes = signature.sizes(operands)
    if any(jax.export.is_symbolic_dim(size) or size == 0 for size in sizes.values()):
        return {}
    counts: dict[Label, int] = {}
    for i in range(signature.batch_rank(operands)):
        in_full = i not in call.sum_axes and all(a.shape[i] == sizes[i] for a in operands)
        counts[i] = sizes[i] if in_full else math.gcd(sizes[i], devices)
    # A second core dimension would cost a transposition of the result.
    counts |= {letter: math.gcd(sizes[letter], devices) for letter in signature.splittable[:1]}
    return {label: count for label, count in counts.items() if count > 1}


def _layout(
    blocks: dict[Label, int], labels: Labels, shape: Sequence[Any]
) -> tuple[list[Any], list[int]]:
    """A shape in which blocks are dimensions of their own, and the order that puts those first.

    A dimension of size one follows the blocks: before JAX 0.12, XLA needs one left over.
    """
    split: list[Any] = [1]
    rest = [0]
    where = {}
    for label, size in zip(labels, shape, strict=True):
        if label in blocks:
            count = 1 if size == 1 else blocks[label]
            where[label] = len(split)
            split.append(count)
            size //= count
        rest.append(len(split))
        split.append(size)
    for label in blocks:
        if label not in where:
            where[label] = len(split)
            split.append(1)
    return split, [*(where[label] for label in blocks), *rest]
