"""The rules of a reduction. They are given the function that calls one."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxops15._core import autodiff, compat, maps
from jaxops15._core.signature import Call
from jaxops15._pairs.formulas import derived
from jaxops15._pairs.formulas.reduction import Reduce, reduction_of
from jaxops15._pairs.reducers.sums import SUM


def jvp(
    reduce: Reduce, primals: Sequence[Array], tangents: Sequence[Any], call: Call
) -> tuple[Any, Any]:
    reduction = reduction_of(call)
    formula, reducer, reals = reduction.formula, reduction.reducer, reduction.formula.real_values
    moving = {i: t for i, t in enumerate(tangents) if autodiff.is_moving(t)}
    primal = reduction.of(derived.primal_of(formula, [*moving]), reducer, reduction.summed)
    results, found = reduce(primal, primals), {}
    if moving and reals:
        pushed = reducer.tangents(reduce, reduction, primals, results, moving)
        found = {(i, k): t for i, own in zip(reals, pushed, strict=True) for k, t in own.items()}
    flat = {(i, k): a for i, own in enumerate(results) for k, a in enumerate(own)}
    totals = (autodiff.total([found[at]] if at in found else [], a) for at, a in flat.items())
    return reduction.signature.pack(flat.values()), reduction.signature.pack(totals)


def transpose(reduce: Reduce, cotangents: Any, *operands: Any, call: Call) -> list[Array | None]:
    reduction = reduction_of(call)
    if reduction.reducer != SUM:
        raise TypeError(
            f"{reduction.formula.origin}: only a sum can be linear, and so be transposed. "
            "Use jax.vjp."
        )
    cotangents = cotangents if isinstance(cotangents, list | tuple) else [cotangents]
    seeds = {i: g for i, g in enumerate(cotangents) if autodiff.is_moving(g)}
    if not seeds:
        return [None] * len(operands)
    wanted = {i: a.aval for i, a in enumerate(operands) if compat.is_undefined_primal(a)}
    known = [*(a for i, a in enumerate(operands) if i not in wanted), *seeds.values()]
    batch = reduction.batch(known)
    summed = [
        frozenset(i - len(batch) for i, n in enumerate(batch) if a.shape[i] == 1 != n)
        for a in wanted.values()
    ]
    formula = derived.transpose_of(reduction.formula, [*wanted], [*seeds])
    results = reduce(reduction.of(formula, SUM, summed), known)
    found = {
        i: autodiff.summed_to(maps.SUM, wanted[i], a)
        for i, (a,) in zip(wanted, results, strict=True)
    }
    return [found.get(i) for i in range(len(operands))]
