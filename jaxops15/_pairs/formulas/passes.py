"""A reduction by compiled steps. They keep one side's rows, so it may take several passes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops15._core import maps
from jaxops15._core.signature import Call
from jaxops15._jit import translation
from jaxops15._jit.translation import Request
from jaxops15._pairs.formulas import formula as formulas
from jaxops15._pairs.formulas import words
from jaxops15._pairs.formulas.formula import Role
from jaxops15._pairs.formulas.reduction import Reduction, State


class Pass(NamedTuple):
    """Once through the pairs.

    Attributes:
        values: Those of the formula that it gives.
        again: The arguments that it takes once more after all, from the other side.
    """

    values: list[int]
    again: list[int]
    code: words.Code


def plan(reduction: Reduction, platform: str, is_cuda: bool, is_split: bool) -> list[Pass]:
    """Raises Unsupported. `is_split` says whether a device may have only some of the rows."""
    translated = functools.partial(_translated, reduction, platform, is_cuda)
    formula, pairs = reduction.formula, reduction.pairs(reduction.formula.arguments)
    of = {role: [i for i, r in enumerate(formula.destinations) if r is role] for role in Role}
    # A pass for y would have to transpose the matrices. Storing a scalar and summing it is faster.
    if pairs.by_columns and [formula.values[i].size for i in of[Role.Y]] == [1]:
        of[Role.PAIR], of[Role.Y] = of[Role.PAIR] + of[Role.Y], []
    # Each row has a share of those that all pairs add to.
    of[Role.Y if of[Role.Y] and not of[Role.X] else Role.X] += of[Role.SHARED] + of[Role.WEIGHTS]
    if pairs.near and pairs.near.mutual and not is_split and of[Role.X] and of[Role.Y]:
        return [translated(Role.X, of[Role.X], of[Role.Y])]
    # Stored values are written along the lanes.
    along = Role.X if pairs.by_columns else Role.Y
    reducing = [translated(side, of[side]) for side in (Role.X, Role.Y) if of[side]]
    return reducing + [translated(along, [i], stores=True) for i in of[Role.PAIR]]


def _translated(
    reduction: Reduction,
    platform: str,
    is_cuda: bool,
    own: Role,
    values: Sequence[int],
    mirrored: Sequence[int] = (),
    stores: bool = False,
) -> Pass:
    """The `mirrored` values are those of the pair (j, i), so that one walk serves both sides."""
    formula, count = reduction.formula, len(reduction.formula.roles)
    others = range(reduction.layout.num_leaves, count) if mirrored else []
    again = [i for i in others if formula.roles[i] in (Role.X, Role.Y)]

    def function(*arguments: Array) -> list[Any]:
        ways = [(formula(*arguments[:count]), values)]
        if mirrored and (pair := reduction.pairs(arguments)).near:
            back = jax.tree.leaves(dataclasses.replace(pair, near=pair.near.mirrored()))
            swapped = dict(enumerate(back)) | dict(zip(again, arguments[count:], strict=True))
            ways.append((formula(*(swapped.get(i, arguments[i]) for i in range(count))), mirrored))
        return [(way.counts, way.silent, way.values[i]) for way, wanted in ways for i in wanted]

    jaxpr = formulas.trace(function, [*formula.arguments, *(formula.arguments[i] for i in again)])
    roles = [*formula.roles, *(formula.roles[i].mirrored for i in again)]
    destinations = [formula.destinations[i] for i in (*values, *mirrored)]
    reducer = "store" if stores else reduction.reducer.name
    inputs, totals = [*map(words.inputs(own).get, roles)], [r is Role.WEIGHTS for r in destinations]
    found = translation.translate(Request(jaxpr, inputs, totals, reducer, platform, is_cuda))
    return Pass([*values, *mirrored], again, words.Code(found, own, roles))


def reduce(reduction: Reduction, passes: Sequence[Pass], operands: Sequence[Array]) -> list[State]:
    formula, pairs, found = reduction.formula, reduction.pairs(operands), {}
    for values, again, code in passes:
        given = [*operands, *(operands[i] for i in again)]
        for i, results in zip(values, words.reduce(code, reduction, values, given), strict=True):
            types = reduction.reducer.results(formula.values[i], pairs)
            leading = reduction.leading_shape(i, operands)
            found[i] = tuple(
                _summed_to(leading, *both) for both in zip(results, types, strict=True)
            )
    return [found[i] for i in range(len(found))]


def _summed_to(leading: Sequence[Any], array: Array, result: Any) -> Array:
    """Of an array whose last dimension has a row's elements. Not all its rows may be wanted."""
    wanted = *leading, *(1,) * (array.ndim - 1 - len(leading))
    if axes := tuple(i for i, size in enumerate(wanted) if size != array.shape[i]):
        array = maps.SUM(array, call=Call(array.dtype, sum_axes=axes))
    return array.reshape((*leading, *result.shape)).astype(result.dtype)
