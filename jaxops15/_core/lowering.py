"""Lowering rules. Partitioning and folding happen here, so vmap and autodiff know of neither."""

import contextvars
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jaxops15._core import auto_axes, compat, folding, mesh_axes, native
from jaxops15._core.signature import Call, Signature

Scratch = Callable[[Sequence[Any], Call], Any]

# Adapts operands and call to being shared out, given the number of parts of each batch dimension.
Cut = Callable[[Sequence[Any], Call, Sequence[int]], tuple[Sequence[Any], Call]]

# Set while a reference is traced for the function of a scatter or a reduction, where XLA allows
# neither custom calls nor loops.
in_combiner = contextvars.ContextVar("in_combiner", default=False)

# A call whose sizes multiply to this takes milliseconds, next to which a change of thread is free.
_LEAST_BACKGROUND_WORK = 1 << 27

_ATTRIBUTE_TYPES: dict[type, Callable[[Any], Any]] = {
    float: np.float64,
    int: np.int64,
    bool: np.int64,
    tuple: functools.partial(np.array, dtype=np.int64),
}


class Lowerable(Protocol):
    """What lowering needs of a kernel."""

    name: str
    signature: Signature
    primitive: compat.Primitive
    cpu: bool
    cuda_scratch: Scratch | None

    def __call__(self, *operands: Any, call: Call) -> Any: ...

    def reference(self, *operands: Any, call: Call) -> Any: ...


def register(kernel: Lowerable) -> None:
    compat.set_lowering(kernel.primitive, functools.partial(lower_reference, kernel))
    if kernel.cpu:
        cpu = functools.partial(lower_native, kernel, native.target(kernel.name), None)
        compat.set_lowering(kernel.primitive, cpu, "cpu")
    if kernel.cuda_scratch:
        compat.set_lowering(kernel.primitive, functools.partial(_lower_cuda, kernel), "cuda")


def lower_reference(kernel: Lowerable, ctx: Any, *operands: Any, call: Call, **_: Any) -> Any:
    combiner = compat.combiner_of(ctx, kernel.primitive)

    def reference(*args: Any) -> Any:
        return kernel.reference(*args, call=call)

    def combined(*args: Any) -> Any:
        token = in_combiner.set(True)
        try:
            if not all(
                map(compat.fits_combiner, [combiner, jax.make_jaxpr(reference)(*args).jaxpr])
            ):
                raise ValueError(
                    f"jaxops15's {kernel.name} is in the function of a scatter or a reduction, "
                    "which then sorts, scans or scatters. XLA cannot do that there. Use "
                    "jax.lax.associative_scan or jax.lax.scan in place of jax.lax.reduce."
                )
            return reference(*args)
        finally:
            in_combiner.reset(token)

    return compat.inline(ctx, combined if combiner else reference, operands, call.needs_x64)


def lower_native(
    kernel: Lowerable,
    target: str,
    scratch: Scratch | None,
    ctx: Any,
    *operands: Any,
    call: Call,
    block_rank: int | None = None,
    cut: Cut | None = None,
) -> Any:
    """A custom call on each device's share. `block_rank` is set once operands are in blocks.

    Each step rewrites the call as a simpler one, which is then lowered in its turn.
    """
    signature, types = kernel.signature, compat.operand_types(ctx)
    devices = compat.automatic_devices(ctx)

    def per_shard(*args: Any) -> Any:
        local = cut(args, call, _shard_counts(signature, types, call)) if cut else (args, call)
        return mesh_axes.per_shard(kernel, signature, *local)

    def per_block(*args: Any) -> Any:
        counts = auto_axes.block_counts(signature, args, call, devices)
        parts = [counts.get(i, 1) for i in range(signature.batch_rank(args))]
        local = cut(args, call, parts) if cut else (args, call)
        return auto_axes.per_block(kernel.primitive.bind, signature, *local, devices)

    if compat.combiner_of(ctx, kernel.primitive):
        return lower_reference(kernel, ctx, *operands, call=call)
    if block_rank is None and mesh_axes.is_split(types):
        return compat.inline(ctx, per_shard, operands, call.needs_x64)
    if block_rank is None and devices > 1:
        return compat.inline(ctx, per_block, operands, call.needs_x64)
    if fold := folding.find(signature, types, call, block_rank or 0):
        bind = functools.partial(kernel.primitive.bind, block_rank=block_rank or 0)
        folded = functools.partial(folding.apply, bind, signature, call, *fold)
        return compat.inline(ctx, folded, operands, call.needs_x64)
    on_one_cpu = not (scratch or block_rank or compat.is_for_export(ctx))
    background = on_one_cpu and math.prod(signature.sizes(types).values()) >= _LEAST_BACKGROUND_WORK
    call = call.with_attributes(**{signature.announces: True}) if signature.announces else call
    options = block_rank or 0, background, signature.in_place
    return _custom_call(target, scratch, ctx, operands, call, *options)


def _shard_counts(signature: Signature, types: Sequence[Any], call: Call) -> list[int]:
    """Into how many parts explicit mesh axes cut each batch dimension."""
    sharding = mesh_axes.result_shardings(signature, types, call.but(sum_axes=()))[0]
    return [
        math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[i]))
        for i in range(signature.batch_rank(types))
    ]


def _lower_cuda(kernel: Lowerable, ctx: Any, *operands: Any, **params: Any) -> Any:
    # An exported program runs elsewhere, so what is installed here says nothing about it.
    if native.CUDA_ABSENT_REASON and not compat.is_for_export(ctx):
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


def _custom_call(
    target: str,
    scratch: Scratch | None,
    ctx: Any,
    operands: Sequence[Any],
    call: Call,
    block_rank: int,
    background: bool,
    in_place: int,
) -> Any:
    scratch_shape = None
    if scratch:  # An extra result, so that XLA plans its memory. Each block brings its own.
        one_block = [
            jax.ShapeDtypeStruct((1,) * block_rank + a.shape[block_rank:], a.dtype)
            for a in compat.operand_types(ctx)
        ]
        scratch_shape = (*compat.result_types(ctx)[0].shape[:block_rank], scratch(one_block, call))
    attributes = {k: _ATTRIBUTE_TYPES.get(type(v), type(v))(v) for k, v in call.attributes}
    return compat.custom_call(
        ctx, target, operands, attributes, scratch_shape, block_rank, background, in_place
    )
