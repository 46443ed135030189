"""A reduction as a primitive. Lowering chooses what evaluates it: compiled steps, or XLA."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import auto_axes, compat, lowering, mesh_axes, native
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature
from jaxops15._jit import backends
from jaxops15._jit.builder import TooLarge, Unsupported
from jaxops15._pairs.blocks import reduce as blocks
from jaxops15._pairs.formulas import cost, derivatives, passes
from jaxops15._pairs.formulas.reduction import Reduction, State, reduction_of
from jaxops15._pairs.wide import stages

_Evaluate = Callable[[Sequence[Array]], Sequence[State]]


def reduce(reduction: Reduction, operands: Sequence[Array]) -> list[State]:
    """The results for each of the formula's values."""
    return stages.reduce(_bind, reduction, operands) or _bind(reduction, operands)


def _bind(reduction: Reduction, operands: Sequence[Array]) -> list[State]:
    found = _kernel(reduction.signature)(*operands, call=reduction.as_call())
    return reduction.by_value(jax.tree.leaves(found))


class _ReductionKernel(Kernel):
    """Serves all formulas whose arrays have the same ranks."""

    def __init__(self, signature: Signature) -> None:
        super().__init__("pair_reduce", signature, self.reference)
        compat.set_lowering(self.primitive, functools.partial(self._lower, None))
        for platform in ("cpu", "cuda"):
            compat.set_lowering(self.primitive, functools.partial(self._lower, platform), platform)
        self.set_jvp(functools.partial(derivatives.jvp, _bind))
        self.set_transpose(functools.partial(derivatives.transpose, _bind))

    def reference(self, *operands: Array, call: Call) -> Any:
        by_blocks = functools.partial(blocks.reduce, reduction_of(call), platform=None)
        return self._per_shard(by_blocks, operands, call)

    def _batch(
        self, operands: Sequence[Array], axes: Sequence[int | None], call: Call
    ) -> tuple[Any, Any]:
        both = zip(operands, axes, strict=True)
        aligned = [jnp.expand_dims(a, 0) if i is None else jnp.moveaxis(a, i, 0) for a, i in both]
        results = self.signature.pack(jax.tree.leaves(reduce(reduction_of(call), aligned)))
        return results, jax.tree.map(lambda _: 0, results)

    def _per_shard(self, evaluate: _Evaluate, operands: Sequence[Any], call: Call) -> Any:
        def local(*shards: Array, call: Call) -> Any:
            return self.signature.pack(jax.tree.leaves(evaluate(shards)))

        return mesh_axes.per_shard(local, self.signature, [*map(jnp.asarray, operands)], call)

    def _lower(self, platform: str | None, ctx: Any, *operands: Any, call: Call) -> Any:
        reduction, types = reduction_of(call), compat.operand_types(ctx)
        if compat.combiner_of(ctx, self.primitive):
            return lowering.lower_reference(self, ctx, *operands, call=call)
        with jax.enable_x64(call.needs_x64):
            plan = _plan(reduction, platform, ctx) if platform else []

        def steps_of_share(shards: Sequence[Array]) -> Sequence[State]:
            m = reduction.pairs(shards).sizes["m"]
            if _keeps_more_than(m, reduction):
                return blocks.reduce(reduction, shards, backends.kind_of(ctx, platform))
            return passes.reduce(reduction, plan, shards)

        def by_steps(*arrays: Array) -> Any:
            return self._per_shard(steps_of_share, arrays, call)

        def by_blocks(*arrays: Array, call: Call = call, block_rank: int = 0) -> Any:
            own = backends.kind_of(ctx, platform)
            run = functools.partial(blocks.reduce, reduction, platform=own, whole_axes=block_rank)
            return self._per_shard(run, arrays, call)

        def by_blocks_of_each_device(*arrays: Array) -> Any:
            return auto_axes.per_block(by_blocks, self.signature, arrays, call, devices)

        if plan:
            x64 = call.x64 or any(p.code.translation.program.float64 for p in plan)
            return compat.inline(ctx, by_steps, operands, x64)
        # XLA cannot share out a loop whose length depends on the data.
        devices = 1 if reduction.pairs(types).near else compat.automatic_devices(ctx)
        is_cut = devices > 1 and not mesh_axes.is_split(types)
        function = by_blocks_of_each_device if is_cut else by_blocks
        return compat.inline(ctx, function, operands, call.needs_x64)


_kernel = functools.cache(_ReductionKernel)


def _keeps_more_than(m: Any, reduction: Reduction) -> bool:
    """The steps' handlers keep no more values than a device has rows of y."""
    return not jax.export.is_symbolic_dim(m) and getattr(reduction.reducer, "k", 0) > m


def _plan(reduction: Reduction, platform: str, ctx: Any) -> list[passes.Pass]:
    """The passes, compiled unless they are to run elsewhere. Empty if XLA is to do the work."""
    formula, types = reduction.formula, compat.operand_types(ctx)
    backend = backends.of_lowering(ctx, platform)
    kind, near = backends.kind_of(ctx, platform) or platform, bool(reduction.pairs(types).near)
    is_empty = 0 in (*reduction.batch(types), *reduction.pairs(types).sizes.values())
    if kind == "cuda" and reduction.pairs(types).segments:  # Its loops would skip no pair.
        return []
    if is_empty or not (reduction.compiles and cost.may_suit_steps(formula, near)):
        return []
    try:
        may_split = compat.automatic_devices(ctx) > 1
        runner = passes.Runner(platform, kind == "cuda", mesh_axes.is_split(types), may_split)
        plan = passes.plan(reduction, runner)
        programs = [p.code.translation.program for p in plan]
        if not cost.suits_steps(formula, near, programs, kind):
            return []
    except TooLarge:
        return []
    except Unsupported as error:
        cause, *line = error.args
        if cost.is_small(formula):
            at, remedy = "".join(f", at {a}" for a in line), "To have it compiled, do without that"
            _warn(f"{formula.origin} runs more slowly, by XLA, because {cause}{at}. {remedy}")
        return []
    if compat.is_for_export(ctx):
        return plan
    try:
        if backend is None:
            raise RuntimeError(native.CUDA_ABSENT_REASON)
        for capability in backend.capabilities():
            for program in programs:
                backend.add_formula(program, capability)
    except RuntimeError as error:
        _warn(f"{formula.origin} runs more slowly, by XLA, because {str(error).removesuffix('.')}")
        return []
    return plan


@functools.cache
def _warn(message: str) -> None:
    warnings.warn(f"jaxops15: {message}.", RuntimeWarning, stacklevel=1)
