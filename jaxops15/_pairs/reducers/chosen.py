"""A formula's value for the pairs that a reducer chose, as a sum, which can be differentiated."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import mesh_axes
from jaxops15._core.signature import Call, Merging, Signature
from jaxops15._pairs import segments
from jaxops15._pairs.formulas.formula import Outcome, Role
from jaxops15._pairs.formulas.pairs import Pairs
from jaxops15._pairs.formulas.reduction import Arguments, Reduce, Reduction
from jaxops15._pairs.reducers.sums import SUM
from jaxops15._pairs.tree import images

# A guess at how many pairs a row has within a radius.
_NEAR_PAIRS = 16


def values(
    reduce: Reduce, reduction: Reduction, operands: Sequence[Array], value: int, *labels: Array
) -> Array:
    """Each element has k choices, whose labels are their indices and perhaps their images."""
    pairs = reduction.pairs(operands)
    choices = math.prod(labels[0].shape[pairs.rank + 1 :])
    per_row = _NEAR_PAIRS if pairs.near else pairs.sizes["m"]
    is_wide = reduction.formula.values[value].size > 1 and labels[0].shape[-1] == 1
    if is_wide and not jax.export.is_symbolic_dim(per_row) and choices >= per_row:
        return _among_all(reduce, reduction, operands, value, *labels)
    return _one_by_one(reduce, reduction, operands, value, *labels)


def _among_all(
    reduce: Reduce, reduction: Reduction, operands: Sequence[Array], value: int, *labels: Array
) -> Array:
    """Goes through all the pairs again. Each gives the elements for which it was chosen."""
    formula, count, pairs = reduction.formula, len(operands), reduction.pairs(operands)

    def where_chosen(*arguments: Array) -> Outcome:
        counts, silent, found = formula(*arguments[:count])
        near, (index, indices, *numbers) = reduction.pairs(arguments).near, arguments[count:]
        is_chosen = indices == index
        if near and numbers:
            is_chosen &= numbers[0] == near.image_number().astype(jnp.int32)
        return Outcome(counts & is_chosen.any(), silent, [jnp.where(is_chosen, found[value], 0)])

    shape = formula.values[value].shape
    more = [(Role.Y, jax.ShapeDtypeStruct((), pairs.y_indices.dtype))]
    more += [(Role.X, jax.ShapeDtypeStruct(shape, a.dtype)) for a in labels]
    given = [*operands, pairs.y_indices, *(a[..., 0] for a in labels)]
    ((result,),) = reduce(reduction.of(formula.extended(where_chosen, more, [Role.X]), SUM), given)
    return result[..., None]


def _one_by_one(
    reduce: Reduce, reduction: Reduction, operands: Sequence[Array], value: int, *labels: Array
) -> Array:
    """Each choice becomes a row of x, which has both rows' arguments and a single pair."""
    formula, signature = reduction.formula, reduction.signature

    def of_choice(_: Pairs, given: Arguments) -> Outcome:
        own, element = given.x
        counts, silent, found = formula(*map((own | given.shared).get, range(len(operands))))
        flat = found[value].ravel()
        wanted = flat[0] if len(flat) == 1 else flat.at[element].get(mode="clip")
        return Outcome(counts, silent, [wanted])

    def local(*shards: Array, call: Call) -> Array:
        (indices, *numbers), operands = shards[: len(labels)], shards[len(labels) :]
        pairs = reduction.pairs(operands)
        rank, n = pairs.rank, pairs.sizes["n"]
        per_row = math.prod(indices.shape[rank + 1 :])
        flat = indices.reshape(*indices.shape[:rank], n * per_row)

        def of_choices(a: Array, role: Role) -> Array:
            if role is Role.Y:  # There is a row for a missing one too.
                padded = jnp.pad(a, [(0, i == rank) for i in range(a.ndim)])
                places = jnp.expand_dims(flat, range(rank + 1, a.ndim))
                return jnp.take_along_axis(padded, places, rank, mode="clip")
            if role is Role.SHIFT:
                return _shifts(pairs, numbers, flat.shape).astype(a.dtype)
            if role is Role.PAIR:
                by_row = indices.reshape(*indices.shape[:rank], n, per_row)
                padded = jnp.pad(a, [(0, i == rank + 1) for i in range(a.ndim)])
                return jnp.take_along_axis(padded, by_row, -1, mode="clip").reshape(flat.shape)
            shape = *a.shape[: rank + 1], per_row, *a.shape[rank + 1 :]
            repeated = jnp.broadcast_to(jnp.expand_dims(a, rank + 1), shape)
            return repeated.reshape(*a.shape[:rank], n * per_row, *a.shape[rank + 1 :])

        by_role = [*enumerate(zip(operands, formula.roles, strict=True))]
        shared = {i: a for i, (a, role) in by_role if role in (Role.SHARED, Role.WEIGHTS)}
        own = {
            i: of_choices(a, role) for i, (a, role) in by_role if role.rows or role is Role.SHIFT
        }
        shape = *(1,) * rank, n, formula.values[value].size, indices.shape[-1]
        elements = jax.lax.broadcasted_iota(jnp.int32, shape, rank + 1).reshape(*shape[:rank], -1)
        choices = Pairs.of(n * per_row, 1, rank, x_mask=flat < pairs.sizes["m"])
        given = Arguments(x=(own, elements), shared=shared)
        ((result,),) = reduce(*Reduction.trace(choices, given, of_choice, SUM, formula.origin))
        return result.reshape(*result.shape[:rank], *indices.shape[rank:])

    core = reduction.by_value(signature.results)[value][0]
    text = f"{','.join([*[core] * len(labels), *signature.operands])}->{core}"
    # A device gives 0 for the rows of y that it lacks, so the results add up.
    whole = Signature(text, "n", merging=signature.merging and Merging(indices=core))
    call = Call(formula.values[value].dtype)
    return mesh_axes.per_shard(local, whole, [*labels, *operands], call, differentiated=True)


def _shifts(pairs: Pairs, numbers: Sequence[Array], shape: Sequence[Any]) -> Array:
    assert pairs.near
    reaches = pairs.near.reaches
    if not numbers:
        return jnp.zeros((*shape, reaches.shape[-1]), jnp.int32)
    if (ids := pairs.near.segments) and pairs.near.has_boxes:
        per_row = math.prod(numbers[0].shape[pairs.rank + 1 :])
        reaches = segments.take(reaches, jnp.repeat(ids.x, per_row, -1), pairs.rank)
    return images.shift_of(
        numbers[0].reshape(*shape, 1) + images.count(reaches)[..., None] // 2, reaches
    )
