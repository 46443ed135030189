"""Lowering rules. Partitioning happens here, after vmap and autodiff, so neither knows of it."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.interpreters import mlir

from jaxops15._core import auto_axes, mesh_axes, native
from jaxops15._core.signature import Call, Signature

if TYPE_CHECKING:
    from jaxops15._core.kernel import Kernel

Scratch = Callable[[Sequence[Any], Call], Any]

# Adapts operands and call to being shared out, given the number of parts of each batch dimension.
Cut = Callable[[Sequence[Any], Call, Sequence[int]], tuple[Sequence[Any], Call]]

_ATTRIBUTE_TYPES: dict[type, Callable[[Any], Any]] = {
    float: np.float64,
    int: np.int64,
    bool: np.int64,
    tuple: functools.partial(np.array, dtype=np.int64),
}


def register(kernel: "Kernel") -> None:
    mlir.register_lowering(kernel.primitive, functools.partial(lower_reference, kernel))
    if kernel.cpu:
        cpu = functools.partial(lower_native, kernel, native.target(kernel.name), None)
        mlir.register_lowering(kernel.primitive, cpu, "cpu")
    if kernel.cuda_scratch:
        mlir.register_lowering(kernel.primitive, functools.partial(_lower_cuda, kernel), "cuda")


def lower_reference(kernel: "Kernel", ctx: Any, *operands: Any, call: Call, **_: Any) -> Any:
    return _inline(functools.partial(kernel.reference, call=call), ctx, operands)


def lower_native(
    kernel: "Kernel",
    target: str,
    scratch: Scratch | None,
    ctx: Any,
    *operands: Any,
    call: Call,
    block_rank: int | None = None,
    cut: Cut | None = None,
) -> Any:
    """A custom call on each device's share. `block_rank` is set once operands are in blocks."""
    signature, types = kernel.signature, ctx.avals_in

    def per_shard(*args: Any) -> Any:
        local = cut(args, call, _shard_counts(signature, types, call)) if cut else (args, call)
        return mesh_axes.per_shard(kernel, signature, *local)

    def per_block(*args: Any) -> Any:
        counts = auto_axes.block_counts(signature, args, call, devices)
        parts = [counts.get(i, 1) for i in range(signature.batch_rank(args))]
        local = cut(args, call, parts) if cut else (args, call)
        return auto_axes.per_block(kernel.primitive.bind, signature, *local, devices)

    if block_rank is not None:
        return _custom_call(kernel, target, scratch, ctx, operands, call, block_rank)
    if mesh_axes.is_split(types):
        return _inline(per_shard, ctx, operands)
    if (devices := auto_axes.device_count(ctx.module_context.axis_context)) > 1:
        return _inline(per_block, ctx, operands)
    return _custom_call(kernel, target, scratch, ctx, operands, call, 0)


def _shard_counts(signature: Signature, types: Sequence[Any], call: Call) -> list[int]:
    """Into how many parts explicit mesh axes cut each batch dimension."""
    unsummed = signature.result_types(types, call.but(sum_axes=()))[0]
    sharding = mesh_axes.result_sharding(signature, types, unsummed)
    return [
        math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[i]))
        for i in range(signature.batch_rank(types))
    ]


def _lower_cuda(kernel: "Kernel", ctx: Any, *operands: Any, **params: Any) -> Any:
    # An exported program runs elsewhere, so what is installed here says nothing about it.
    if native.CUDA_ABSENT_REASON and not ctx.module_context.lowering_parameters.for_export:
        _warn_of_reference()
        return lower_reference(kernel, ctx, *operands, **params)
    target = native.target(kernel.name)
    return lower_native(kernel, target, kernel.cuda_scratch, ctx, *operands, **params)


@functools.cache
def _warn_of_reference() -> None:
    warnings.warn(
        f"Using slow plain-JAX code on this GPU: {native.CUDA_ABSENT_REASON}.",
        RuntimeWarning,
        stacklevel=1,
    )


def _inline(function: Callable[..., Any], ctx: Any, operands: Sequence[Any]) -> Any:
    return mlir.lower_fun(function, multiple_results=len(ctx.avals_out) > 1)(ctx, *operands)


def _custom_call(
    kernel: "Kernel",
    target: str,
    scratch: Scratch | None,
    ctx: Any,
    operands: Sequence[Any],
    call: Call,
    block_rank: int,
) -> Any:
    if scratch:  # An extra result, so that XLA plans its memory. Each block brings its own.
        blocks = ctx.avals_out[0].shape[:block_rank]
        one_block = [
            jax.ShapeDtypeStruct((1,) * block_rank + a.shape[block_rank:], a.dtype)
            for a in ctx.avals_in
        ]
        space = jax.core.ShapedArray((*blocks, scratch(one_block, call)), np.uint8)
        ctx = ctx.replace(avals_out=[*ctx.avals_out, space])
    extra = auto_axes.attributes(ctx.avals_in, ctx.avals_out, block_rank) if block_rank else {}
    attributes = {k: _ATTRIBUTE_TYPES.get(type(v), type(v))(v) for k, v in call.attributes}
    results = jax.ffi.ffi_lowering(target, extra_attributes=extra)(ctx, *operands, **attributes)
    return list(results)[: len(kernel.signature.results)]
