"""Runs a formula's native code: packs its operands into words, and unpacks its results."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core import compat, lowering, native
from jaxops15._core.bits import bitcast
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Fold, Result, Signature
from jaxops15._jit import source, translation
from jaxops15._jit.backends import BACKENDS
from jaxops15._jit.builder import Unsupported
from jaxops15._pairs.formulas.formula import is_real
from jaxops15._pairs.formulas.reduction import ROWS, Reduction
from jaxops15._pairs.tree import kernels as trees


class Plan(NamedTuple):
    translation: translation.Translation
    inputs: dict[str, str]  # By side.


def prepare(reduction: Reduction, platform: str | None, for_export: bool) -> Plan:
    """Translates a formula, and compiles it unless it is to run elsewhere. Raises Unsupported."""
    if platform is None:
        raise Unsupported("only CPUs and CUDA GPUs have native code")
    # Stored values are written along the lanes, and so the lanes must run along y.
    own = "y" if reduction.reducer == "store" else reduction.kept
    inputs = {"x": "other", "y": "other", own: "own", "p": "parameter", "q": "pair", "s": "shift"}
    formula = reduction.formula
    sources = [*map(inputs.get, formula.sides)]
    found = translation.translate(formula.jaxpr, sources, reduction.reducer, platform)
    try:
        if for_export:
            source.write(found.program, platform)
        elif (backend := BACKENDS.get(platform)) is None:
            raise Unsupported(native.CUDA_ABSENT_REASON)
        else:
            for capability in backend.capabilities():
                source.add(backend, found.program, capability)
    except (source.TooLong, RuntimeError) as error:
        raise Unsupported(str(error).removesuffix(".")) from None
    return Plan(found, inputs)


def reduce(plan: Plan, reduction: Reduction, operands: Sequence[Array], call: Call) -> list[Array]:
    program, columns, constants = plan.translation
    real = np.dtype(np.float64 if program.float64 else np.float32)
    rank, sizes = reduction.batch_rank(operands), reduction.sizes(operands)
    batch = jnp.broadcast_shapes(*(a.shape[:rank] for a in operands))

    def packed(side: str) -> Array:
        own = [a for a, s in zip(operands, reduction.formula.sides, strict=True) if s == side]
        rows = [sizes[k] for k in ROWS[side]]
        pool = constants if side == "p" else constants[:0]
        return _pack(own, rank, rows, columns[plan.inputs[side]], pool, real)

    own, other = ("x", "y") if plan.inputs["x"] == "own" else ("y", "x")
    if program.columns[3]:  # As (q, other, own).
        pairs = jnp.moveaxis(packed("q"), -1, -3)
        pairs = pairs.mT if own == "x" else pairs
    else:
        pairs = jnp.zeros((1,) * (rank + 3), constants.dtype)
    words = [packed(own), packed(other), packed("p")[..., None, :], pairs]
    # A batch that the code reads nothing of still counts, or repeats.
    read = jnp.broadcast_shapes(*(a.shape[:rank] for a in words))
    unread = [full if size == 1 else 1 for full, size in zip(batch, read, strict=True)]
    words[2] = jnp.broadcast_to(
        words[2], (*jnp.broadcast_shapes(words[2].shape[:rank], unread), *words[2].shape[rank:])
    )

    reals, integers = (max(len(values), 1) for values in (program.reals, program.integers))
    attributes = {"digest": program.digest, "steps": program.text, "k": reduction.k}
    attributes |= {
        "r": reals * reduction.k,
        "s": integers if reduction.reducer == "sum" else reals * reduction.k,
    }
    if program.within:
        attributes["z"] = reals * program.columns[-1]
        within = call.but(dtype=real, sum_axes=(), attributes=tuple(attributes.items()))
        space = _space(reduction, operands, real)
        found = _kernel(reduction.reducer, "n", True)(*words, *space, call=within)
        if call.sum_axes:
            found = [a.sum(call.sum_axes, a.dtype, keepdims=True) for a in found]
        return _unpack(reduction, found, call)
    native_call = call.but(dtype=real, attributes=tuple(attributes.items()))
    kernel = _kernel(reduction.reducer, ROWS[own], False)
    return _unpack(reduction, jax.tree.leaves(kernel(*words, call=native_call)), call)


def _space(reduction: Reduction, operands: Sequence[Array], real: np.dtype) -> list[Array]:
    """The kept rows are the queries. For those of y, all is seen from the other side."""
    sides = reduction.formula.sides
    queries, points = (operands[sides.index(side)] for side in "XY")
    radius, lattice, reaches, *nodes = (a for a, s in zip(operands, sides, strict=True) if s == "g")
    if reduction.kept == "y":
        present = jnp.ones((*(1,) * (queries.ndim - 2), queries.shape[-2]), bool)
        nodes = trees.tree(queries, present, call=Call(queries.dtype))
        queries, lattice = points, -lattice
    return [
        a.astype(real) if is_real(a) else a for a in (queries, radius, lattice, reaches, *nodes)
    ]


def _pack(
    arrays: Sequence[Array],
    rank: int,
    rows: Sequence[Any],
    wanted: Sequence[int],
    pool: np.ndarray,
    real: np.dtype,
) -> Array:
    """The wanted elements of the arrays side by side, and then the pool, as (..., rows, words)."""
    parts, first = [], 0
    for a in arrays:
        size = math.prod(a.shape[rank + len(rows) :])
        own = [i - first for i in wanted if first <= i < first + size]
        if own:
            flat = a.reshape(*a.shape[:rank], *rows, size)
            flat = flat if len(own) == size else flat[..., np.array(own)]
            lane = real if is_real(a) else f"int{8 * real.itemsize}"
            parts.append(bitcast(flat.astype(lane), pool.dtype))
        first += size
    if len(pool) or not parts:
        rest = pool if len(pool) else np.zeros(1, pool.dtype)
        parts.append(jnp.broadcast_to(rest, (*(1,) * rank, *rows, len(rest))))
    leading = jnp.broadcast_shapes(*(a.shape[:-1] for a in parts))
    return jnp.concatenate([jnp.broadcast_to(a, (*leading, a.shape[-1])) for a in parts], -1)


def _unpack(reduction: Reduction, packed: Sequence[Array], call: Call) -> list[Array]:
    wanted = reduction.results(call)
    if reduction.reducer == "store":
        return [packed[0].astype(wanted[0][1])]
    sources = [i // len(reduction.formula.values) for i in range(len(wanted))]
    if reduction.reducer == "sum":
        sources = [int(not is_real(a)) for a in reduction.formula.values]
    results, used = [], [0, 0, 0]
    for which, (shape, dtype) in zip(sources, wanted, strict=True):
        first, used[which] = used[which], used[which] + math.prod(shape)
        part = jax.lax.slice_in_dim(packed[which], first, used[which], axis=-1)
        results.append(part.reshape((*part.shape[:-1], *shape)).astype(dtype))
    return results


class _WordsSignature(Signature):
    def __init__(self, reducer: str, own: str, within: bool) -> None:
        other = "m" if own == "n" else "n"
        results = "nm" if reducer == "store" else f"{own}r,{own}s"
        results += ",nz" * (within and reducer == "smallest")
        adds = reducer in ("sum", "store") and not within
        super().__init__(
            f"{own}a,{other}b,up,q{other}{own}{f',{trees.SPACE}' * within}->{results}",
            splittable="nm" if adds else "n",
            folds=[Fold(own, 0), Fold(other, 1)][: 1 + adds],
            int32=(2,),
        )
        self._reducer = reducer

    def result_types(self, operands: Sequence[Any], call: Call) -> list[Result]:
        first, *rest = super().result_types(operands, call)
        integer = np.dtype(f"int{8 * call.dtype.itemsize}")
        second = {"sum": integer, "smallest": call.index_dtype}.get(self._reducer, call.dtype)
        return [first, *(result._replace(dtype=second) for result in rest[:1]), *rest[1:]]


class _WordsKernel(Kernel):
    """Exists only while its formula is lowered, and only for a platform that can run it."""

    def __init__(self, reducer: str, own: str, within: bool) -> None:
        super().__init__(native.FORMULA, _WordsSignature(reducer, own, within), _no_reference)
        for platform in ("cpu", "cuda"):
            compat.set_lowering(self.primitive, functools.partial(self._lower, platform), platform)

    def _lower(self, platform: str, ctx: Any, *operands: Any, **params: Any) -> Any:
        backend = None if compat.is_for_export(ctx) else BACKENDS.get(platform)
        target = (backend.target if backend else native.target)(native.FORMULA)
        scratch = (lambda *_: 0) if (backend.platform if backend else platform) == "cuda" else None
        return lowering.lower_native(self, target, scratch, ctx, *operands, **params)


def _no_reference(*_: Array, **__: Any) -> Any:
    raise AssertionError("a formula's words were lowered for a platform without native code")


_kernel = functools.cache(_WordsKernel)
