"""Runs a formula's native code: packs its operands into words, and unpacks its results."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core import compat, lowering, maps, native
from jaxops15._core.bits import bitcast
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Fold, Result, Signature
from jaxops15._jit.backends import BACKENDS
from jaxops15._jit.translation import Translation
from jaxops15._pairs.formulas.formula import Role, is_real
from jaxops15._pairs.formulas.pairs import Near
from jaxops15._pairs.formulas.reduction import Reduction, State
from jaxops15._pairs.tree import kernels as trees


class Code(NamedTuple):
    """Steps, the side whose rows they have in their lanes, and their arguments' roles."""

    translation: Translation
    own: Role
    roles: Sequence[Role]


def inputs(own: Role) -> dict[Role, str]:
    """Which of the steps' inputs holds the arguments of each role."""
    shared = dict.fromkeys((Role.SHARED, Role.WEIGHTS), "parameter")
    return {own: "own", own.mirrored: "other", Role.PAIR: "pair", Role.SHIFT: "shift"} | shared


def reduce(
    code: Code, reduction: Reduction, values: Sequence[int], operands: Sequence[Array]
) -> list[State]:
    """The results of some values, each with its elements in one last dimension.

    They may have batch dimensions and rows that are still to be summed over.
    """
    program, pairs = code.translation.program, reduction.pairs(operands)
    real = np.dtype(np.float64 if program.float64 else np.float32)
    are_tables = code.translation.deposited

    def summed_by_all(tables: bool) -> frozenset[int]:
        axes = [reduction.summed[i] for i, t in zip(values, are_tables, strict=True) if t == tables]
        return frozenset.intersection(*axes) if axes else frozenset()

    k, reals = getattr(reduction.reducer, "k", 1), max(program.sums[0], 1)
    attributes = {"digest": program.digest, "steps": program.text, "k": k, "r": reals * k}
    attributes["s"] = max(program.sums[1], 1) if program.reducer == "sum" else reals * k
    given = _packed(code, reduction, operands, real)
    if pairs.near:
        attributes["z"] = reals * program.columns[-1]
        given += _space(pairs.near, code.own, real)
    if program.deposits:
        attributes |= {"e": program.deposited, "table_axes": (*sorted(summed_by_all(True)),)}
    adds = program.reducer == "sum" and not pairs.near
    axes = tuple(sorted(pairs.rank + i for i in summed_by_all(False))) if adds else ()
    own = "n" if pairs.near else code.own.rows  # A search's queries are its n rows.
    kernel = _kernel(program.reducer, own, bool(pairs.near), bool(program.deposits))
    call = Call(real, sum_axes=axes, attributes=tuple(attributes.items()))
    found = jax.tree.leaves(kernel(*given, call=call))

    if program.reducer == "store":
        if reduction.formula.destinations[values[0]] is Role.Y:
            return [(maps.SUM(found[0], call=Call(real, sum_axes=(pairs.rank + 1,))),)]
        return [((found[0].mT if code.own is Role.X else found[0])[..., None],)]
    if pairs.near and program.reducer == "smallest":
        shifts = found.pop().reshape(*found[0].shape, -1)
        strides = pairs.near.strides.astype(jnp.int32)[..., None, None, :]
        found += [(shifts * strides).sum(-1, jnp.int32)] * pairs.near.periodic
    used, results = [0] * len(found), []
    for i, is_table in zip(values, are_tables, strict=True):
        value = reduction.formula.values[i]
        sources = [*range(len(found))]
        if program.reducer == "sum":  # The results are the reals, the integers and the tables.
            sources = [2 if is_table else 0 if is_real(value) else 1]
        for source in sources:
            used[source] += value.size * k
        ends = ((found[s], used[s] - value.size * k, used[s]) for s in sources)
        results.append(tuple(jax.lax.slice_in_dim(*end, axis=-1) for end in ends))
    return results


def _packed(
    code: Code, reduction: Reduction, operands: Sequence[Array], real: np.dtype
) -> list[Array]:
    """The own rows, the other rows, the parameters and the pairs."""
    translation, pairs, names = code.translation, reduction.pairs(operands), inputs(code.own)
    rank, word = pairs.rank, translation.constants.dtype

    def read(name: str, rows: Sequence[Any]) -> list[Array]:
        """The columns that the steps read of each argument."""
        parts, first = [], 0
        for a in (
            a for a, role in zip(operands, code.roles, strict=True) if names.get(role) == name
        ):
            size = math.prod(a.shape[rank + len(rows) :])
            if own := [i - first for i in translation.columns[name] if first <= i < first + size]:
                flat = a.reshape(*a.shape[:rank], *rows, size)
                parts.append(flat if len(own) == size else flat[..., np.array(own)])
            first += size
        return parts

    def as_words(a: Array) -> Array:
        return bitcast(a.astype(real if is_real(a) else f"int{8 * real.itemsize}"), word)

    def joined(parts: Sequence[Array], rows: Sequence[Any]) -> Array:
        parts = parts or [jnp.zeros((*(1,) * rank, *rows, 1), word)]
        leading = jnp.broadcast_shapes(*(a.shape[:-1] for a in parts))
        return jnp.concatenate([jnp.broadcast_to(a, (*leading, a.shape[-1])) for a in parts], -1)

    def of_side(role: Role) -> Array:
        rows = [pairs.sizes[role.rows]]
        return joined([*map(as_words, read(names[role], rows))], rows)

    shared = [*map(as_words, read("parameter", []))]
    shared += [jnp.asarray(translation.constants).reshape(*(1,) * rank, -1)] * bool(
        len(translation.constants)
    )
    for table in translation.tables:
        own = operands[table] if isinstance(table, int) else jnp.expand_dims(table, range(rank))
        shared.append(as_words(own.reshape(*own.shape[:rank], math.prod(own.shape[rank:]))))
    # Matrices hold a real for each pair, and need no copy. They lie as (columns, other, own).
    matrices = jnp.zeros((1,) * (rank + 3), word)
    stored = [a for a, role in zip(operands, code.roles, strict=True) if role is Role.PAIR]
    if planes := [stored[i] for i in translation.columns["pair"]]:
        planes = [(a.mT if code.own is Role.X else a).astype(real)[..., None, :, :] for a in planes]
        matrices = jnp.concatenate(jnp.broadcast_arrays(*planes), -3)
    rows = [of_side(code.own), of_side(code.own.mirrored)]
    parameters = joined(shared, [])[..., None, :]
    # A batch that the code reads nothing of still counts, or repeats.
    seen = jnp.broadcast_shapes(*(a.shape[:rank] for a in (*rows, parameters, matrices)))
    unread = [
        n if size == 1 else 1 for n, size in zip(reduction.batch(operands), seen, strict=True)
    ]
    batch = jnp.broadcast_shapes(parameters.shape[:rank], (*unread,))
    return [*rows, jnp.broadcast_to(parameters, (*batch, *parameters.shape[rank:])), matrices]


def _space(near: Near, own: Role, real: np.dtype) -> list[Array]:
    """The own rows are the queries. For those of y, all is seen from the other side."""
    space = near.space
    if own is Role.Y:
        nodes = trees.tree_of_all(near.queries)
        space = [near.points, near.radius, -near.lattice, near.reaches, *nodes]
    return [a.astype(real) if is_real(a) else a for a in space]


class _WordsSignature(Signature):
    def __init__(self, reducer: str, own: str, within: bool, deposits: bool) -> None:
        other = "m" if own == "n" else "n"
        results = other + own if reducer == "store" else f"{own}r,{own}s"
        results += ",nz" * (within and reducer == "smallest") + ",e" * deposits
        adds = reducer in ("sum", "store") and not within
        super().__init__(
            f"{own}a,{other}b,up,q{other}{own}{f',{trees.SPACE}' * within}->{results}",
            splittable="nm" if adds else "n",
            folds=[] if deposits else [Fold(own, 0), Fold(other, 1)][: 1 + adds],
            int32=() if deposits else (2,),
        )
        self._reducer = reducer

    def result_types(self, operands: Sequence[Any], call: Call) -> list[Result]:
        results = super().result_types(operands, call)
        integer = np.dtype(f"int{8 * call.dtype.itemsize}")
        second = {"sum": integer, "smallest": call.index_dtype}.get(self._reducer, call.dtype)
        results[1:2] = [result._replace(dtype=second) for result in results[1:2]]
        if (summed := dict(call.attributes).get("table_axes")) is not None:
            *batch, size = super().result_types(operands, call.but(sum_axes=()))[2].shape
            kept = (1 if i in summed else n for i, n in enumerate(batch, -len(batch)))
            results[2] = results[2]._replace(shape=(*kept, size))
        return results


class _WordsKernel(Kernel):
    """Exists only while its formula is lowered, and only for a platform that can run it."""

    def __init__(self, reducer: str, own: str, within: bool, deposits: bool) -> None:
        signature = _WordsSignature(reducer, own, within, deposits)
        super().__init__(native.FORMULA, signature, _no_reference)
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
