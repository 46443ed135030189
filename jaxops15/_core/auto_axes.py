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
from jax.interpreters import mlir

from jaxops15._core.signature import Call, Label, Labels, Result, Signature


def device_count(context: Any) -> int:
    """The number of devices that the compiler is free to partition over."""
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(n for a, n in context.mesh.shape.items() if a not in context.manual_axes)
    return getattr(context, "num_devices", 1)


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
    summed = tuple(b for b, label in enumerate(blocks) if signature.is_summed(label, call))

    def cut(a: Array, labels: Labels) -> Array:
        shape, order = _layout(blocks, labels, a.shape)
        a = a.reshape(shape).transpose(order)
        return jnp.broadcast_to(a, (*blocks.values(), *a.shape[rank:]))

    def join(a: Array, wanted: Result) -> Array:
        _, order = _layout(blocks, wanted.labels, wanted.shape)
        a = a.sum(summed, keepdims=True).astype(wanted.dtype)
        return a.transpose(np.argsort(order)).reshape(wanted.shape)

    local = call.unrounded() if summed else call
    local = local.but(sum_axes=tuple(rank + 1 + i for i in call.sum_axes))
    pieces = map(cut, operands, signature.operand_labels(operands))
    results = jax.tree.leaves(bind(*pieces, call=local, block_rank=rank))
    return signature.pack(map(join, results, signature.result_types(operands, call)))


def attributes(operands: Sequence[Any], results: Sequence[Any], rank: int) -> dict[str, Any]:
    """Tells XLA's partitioner and Shardy's propagation that `rank` leading dimensions line up."""
    sizes = list(results[0].shape[:rank])
    terms = []
    for a in (*operands, *results):
        own = range(len(sizes), len(sizes) + a.ndim - rank)
        sizes += a.shape[rank:]
        terms.append(f"[{', '.join(map(_factor, (*range(rank), *own)))}]")
    extents = ", ".join(f"{_factor(i)}={size}" for i, size in enumerate(sizes))
    whole = ", ".join(map(_factor, range(rank, len(sizes))))
    rule = (
        f"({', '.join(terms[: len(operands)])})->({', '.join(terms[len(operands) :])}) "
        f"{{{extents}}} need_replication={{{whole}}}, custom"
    )
    return {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(rank)}),
        "sdy.sharding_rule": mlir.ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}>"),
    }


def _factor(index: int) -> str:
    """Shardy's factors are i to z, and then z_1, z_2 and so on."""
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"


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
