"""A derivative of a reduction over pairs is a sum over the pairs, of a formula that JAX derives."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import autodiff, compat, maps, mesh_axes
from jaxops15._core.signature import Call, Signature
from jaxops15._pairs.formulas import formula as formulas
from jaxops15._pairs.formulas import kernels
from jaxops15._pairs.formulas.formula import Formula, is_real


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], call: Call) -> tuple[Any, Any]:
    kernel, reduction = kernels.kernel_of(call), kernels.reduction_of(call)
    formula = reduction.formula
    moving = {i: t for i, t in enumerate(tangents) if autodiff.is_moving(t)}
    primal = dataclasses.replace(reduction, formula=formulas.primal_of(formula, [*moving]))
    results = jax.tree.leaves(kernel(*primals, call=call.with_attributes(reduction=primal)))
    reals = [i for i, value in enumerate(formula.values) if is_real(value)]
    count, found = len(formula.values), {}

    if moving and reals and reduction.reducer == "smallest":
        for i in reals:

            def selected(some: dict[int, Array], i: int = i) -> Array:
                operands = [some.get(k, a) for k, a in enumerate(primals)]
                return _at_indices(formula, i, operands, results[count + i :: count], call)

            found[i] = jax.jvp(selected, [{k: primals[k] for k in moving}], [moving])[1]
    elif moving and reals:
        if reduction.reducer == "logsumexp":  # A shift is a constant, and then its total is a sum.
            formula, reals = formulas.exponentials_of(formula), [count + i for i in reals]
            primals = [*primals, *jax.lax.stop_gradient(results[:count])]
        pushed = kernels.reduce(
            formulas.tangent_of(formula, [*moving]),
            [*primals, *moving.values()],
            "store" if reduction.reducer == "store" else "sum",
            kept=reduction.kept,
            sum_axes=call.sum_axes,
        )
        found = dict(zip(reals, pushed, strict=True))
    pack = kernel.signature.pack
    return pack(results), pack(
        autodiff.total([found[i]] if i in found else [], a) for i, a in enumerate(results)
    )


def _at_indices(
    formula: Formula, value: int, operands: Sequence[Array], found: Sequence[Array], call: Call
) -> Array:
    """One of the formula's values again, for the rows of y that were found for each row of x.

    `found` is their indices, and within a radius their shifts.
    """
    signature, shape = kernels.kernel_of(call).signature, formula.values[value].shape
    core = signature.results[value]
    of_matches = formulas.paired(formula, value)

    def local(indices: Array, *operands: Array, call: Call) -> Array:
        shifts, operands = operands[: len(found) - 1], operands[len(found) - 1 :]
        rank = indices.ndim - len(core)
        n, per_row = indices.shape[rank], math.prod(indices.shape[rank + 1 :])
        flat = indices.reshape(*indices.shape[:rank], n * per_row)
        m = kernels.reduction_of(call).sizes(operands)["m"]

        def rows(a: Array, side: str) -> Array:
            if side == "y":  # There is a row for a missing one too.
                padded = jnp.pad(a, [(0, i == rank) for i in range(a.ndim)])
                return jnp.take_along_axis(
                    padded, jnp.expand_dims(flat, range(rank + 1, a.ndim)), rank, mode="clip"
                )
            if side == "s":
                return shifts[0].reshape(*flat.shape, a.shape[-1]).astype(a.dtype)
            if side == "p":
                return a
            repeated = jnp.broadcast_to(
                jnp.expand_dims(a, rank + 1), (*a.shape[: rank + 1], per_row, *a.shape[rank + 1 :])
            )
            return repeated.reshape(*a.shape[:rank], n * per_row, *a.shape[rank + 1 :])

        ones = (1,) * rank
        elements = jax.lax.broadcasted_iota(
            jnp.int32, (*ones, n, math.prod(shape), indices.shape[-1]), rank + 1
        )
        more = flat < m, elements.reshape(*ones, n * per_row), jnp.zeros((*ones, 1), bool)
        pairs = zip(operands, formula.sides, strict=True)
        given = [rows(a, side) for a, side in pairs if side not in formulas.GEOMETRY]
        (result,) = kernels.reduce(of_matches, [*given, *more], "sum")
        return result.reshape(*result.shape[:rank], *indices.shape[rank:])

    cores = *[core, f"{core}d"][: len(found)], *signature.operands
    whole = Signature(f"{','.join(cores)}->{core}", splittable="n")
    return mesh_axes.per_shard(local, whole, [*found, *operands], call)


def _transpose(cotangents: Any, *operands: Any, call: Call) -> list[Array | None]:
    reduction = kernels.reduction_of(call)
    formula = reduction.formula
    if reduction.reducer not in ("sum", "store"):
        raise TypeError(
            f"{formula.origin}: only a sum can be linear, and so be transposed. Use jax.vjp."
        )
    cotangents = cotangents if isinstance(cotangents, list | tuple) else [cotangents]
    seeds = {i: g for i, g in enumerate(cotangents) if autodiff.is_moving(g)}
    types = {i: a.aval for i, a in enumerate(operands) if compat.is_undefined_primal(a)}
    known = [*(a for i, a in enumerate(operands) if i not in types), *seeds.values()]
    side = "q" if reduction.reducer == "store" else reduction.kept
    rank = reduction.batch_rank([getattr(operands[0], "aval", operands[0])])
    batches = [i for i in range(rank) if any(a.shape[i] != 1 for a in known)]

    found = {}
    for wanted, kept in _passes(formula, [*types]) if seeds else []:
        transposed = formulas.transpose_of(formula, [*types], wanted, [*seeds], side)
        transposed, given = _with_both_sides(
            transposed, known, reduction.sizes([getattr(a, "aval", a) for a in operands]), rank
        )
        axes = tuple(i for i in batches if all(types[k].shape[i] == 1 for k in wanted))
        if kept == "xy":
            transposed, again = formulas.both_ways(
                transposed, [formula.sides[i] == "y" for i in wanted]
            )
            results = kernels.reduce(
                transposed, [*given, *(given[i] for i in again)], "sum", sum_axes=axes
            )
        elif kept == "q":
            results = kernels.reduce(transposed, given, "store")
        else:
            results = kernels.reduce(transposed, given, "sum", kept=kept, sum_axes=axes)
        for i, result in zip(wanted, results, strict=True):
            found[i] = _summed_to(types[i], result, rank if formula.sides[i] == "p" else None)
    return [found.get(i) for i in range(len(operands))]


def _passes(formula: Formula, linear: Sequence[int]) -> list[tuple[list[int], str]]:
    """Which arguments get their cotangents together, and whose rows that pass keeps."""
    of = {side: [i for i in linear if formula.sides[i] == side] for side in "xypq"}
    of["y" if of["y"] and not of["x"] else "x"] += of["p"]  # Each row has a share of those.
    if formula.mutual and of["x"] and of["y"]:
        return [(of["x"] + of["y"], "xy")]
    return [(of[side], side) for side in "xy" if of[side]] + [([i], "q") for i in of["q"]]


def _with_both_sides(
    formula: Formula, operands: Sequence[Array], sizes: dict[str, Any], rank: int
) -> tuple[Formula, Sequence[Array]]:
    """If all of a side's arguments were linear, something else must tell how many rows it has."""
    for side, letter in (("x", "n"), ("y", "m")):
        if side not in formula.sides:
            rows = jnp.zeros((*(1,) * rank, sizes[letter]), bool)
            types = [*formula.arguments, jax.ShapeDtypeStruct((), bool)]
            formula = formula.derive(lambda *a, f=formula: f(*a[:-1]), types, formula.sides + side)
            operands = [*operands, rows]
    return formula, operands


def _summed_to(wanted: Any, array: Array, rows: int | None) -> Array:
    """Over the dimensions that `wanted` lacks, among them that of the `rows`, if it is given."""
    if rows is not None:
        array = maps.SUM(array, call=Call(array.dtype, sum_axes=(rows,))).squeeze(rows)
    return autodiff.summed_to(maps.SUM, wanted, array)


kernels.RULES.update(jvp=_jvp, transpose=_transpose)
