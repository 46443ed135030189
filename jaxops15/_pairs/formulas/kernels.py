"""A formula's reduction as a primitive, which is compiled where it can be.

Its operands are the formula's arguments, each with batch dimensions and then those of its rows.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops15._core import compat, lowering, mesh_axes
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Result, Signature
from jaxops15._jit.builder import Unsupported
from jaxops15._pairs.formulas import blocks, compiled, near
from jaxops15._pairs.formulas.formula import Formula
from jaxops15._pairs.formulas.reduction import ROWS, Reduction

# The "jvp" and the "transpose" rule of every such primitive. derivatives.py gives them.
RULES: dict[str, Callable[..., Any]] = {}


def reduce(
    formula: Formula,
    operands: Sequence[Array],
    reducer: str,
    *,
    kept: str = "x",
    k: int = 1,
    sum_axes: tuple[int, ...] = (),
) -> list[Array]:
    """Gives the results of `Reduction.results`. The operands have equally many batch dimensions."""
    reduction = Reduction(formula, reducer, kept, k)
    # Its results have their own dtypes. The call's says whether tracing for it needs x64.
    wide = any(a.dtype == np.float64 for a in (*formula.arguments, *formula.values))
    dtype = np.dtype(np.float64 if wide else np.float32)
    call = Call(dtype, sum_axes=sum_axes, attributes=(("reduction", reduction),))
    return jax.tree.leaves(kernel_of(call)(*operands, call=call))


def reduction_of(call: Call) -> Reduction:
    return dict(call.attributes)["reduction"]


def kernel_of(call: Call) -> Kernel:
    reduction = reduction_of(call)
    formula, letters = reduction.formula, map(chr, itertools.count(0x100))

    def core(rows: str, rank: int) -> str:
        return rows + "".join(itertools.islice(letters, rank))

    operands = [
        core(ROWS[side], a.ndim) for side, a in zip(formula.sides, formula.arguments, strict=True)
    ]
    results = [core(reduction.rows, len(shape)) for shape, _ in reduction.results(call)]
    # A device's part of a sum can be added to the others'. A tree is of all the points.
    splittable = "nm" if reduction.reducer in ("sum", "store") and not formula.within else "n"
    return _kernel(f"{','.join(operands)}->{','.join(results)}", splittable)


class _FormulaSignature(Signature):
    def result_types(self, operands: Sequence[Any], call: Call) -> list[Result]:
        sizes = self.sizes(operands) | dict.fromkeys(call.sum_axes, 1)
        leading = *range(self.batch_rank(operands)), *reduction_of(call).rows
        return [
            Result(
                (*leading[: self.batch_rank(operands)], *core),
                (*(sizes[i] for i in leading), *shape),
                dtype,
            )
            for core, (shape, dtype) in zip(
                self.results, reduction_of(call).results(call), strict=True
            )
        ]


class _FormulaKernel(Kernel):
    """Serves all formulas whose arrays have the same ranks."""

    def __init__(self, text: str, splittable: str) -> None:
        super().__init__("pair_reduce", _FormulaSignature(text, splittable), blocks.reduce)
        compat.set_lowering(self.primitive, functools.partial(self._lower, None))
        for platform in ("cpu", "cuda"):
            compat.set_lowering(self.primitive, functools.partial(self._lower, platform), platform)
        self.set_jvp(RULES["jvp"])
        self.set_transpose(RULES["transpose"])

    def reference(self, *operands: Array, call: Call) -> Any:
        plain = near if reduction_of(call).formula.within else blocks
        return self._per_shard(plain.reduce, operands, call)

    def _per_shard(self, function: Callable[..., Any], operands: Sequence[Any], call: Call) -> Any:
        def local(*shards: Array, call: Call) -> Any:
            return self.signature.pack(function(reduction_of(call), shards, call))

        return mesh_axes.per_shard(local, self.signature, [*map(jax.numpy.asarray, operands)], call)

    def _lower(self, platform: str | None, ctx: Any, *operands: Any, call: Call) -> Any:
        reduction = reduction_of(call)
        if compat.combiner_of(ctx, self.primitive):
            return lowering.lower_reference(self, ctx, *operands, call=call)
        try:
            plan = compiled.prepare(reduction, platform, compat.is_for_export(ctx))
        except Unsupported as error:
            cause, *line = error.args
            _warn(
                f"{reduction.formula.origin} runs as slower plain JAX, because {cause}"
                + "".join(f", at {a}" for a in line)
            )
            return lowering.lower_reference(self, ctx, *operands, call=call)
        native = functools.partial(compiled.reduce, plan)
        x64 = call.x64 or plan.translation.program.float64
        return compat.inline(ctx, lambda *args: self._per_shard(native, args, call), operands, x64)


_kernel = functools.cache(_FormulaKernel)


@functools.cache
def _warn(message: str) -> None:
    warnings.warn(f"jaxops15: {message}.", RuntimeWarning, stacklevel=1)
