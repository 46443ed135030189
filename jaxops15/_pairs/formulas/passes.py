"""A reduction by compiled steps, in as few passes through the pairs as they allow."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops15._core import maps
from jaxops15._core.signature import Call
from jaxops15._jit import translation
from jaxops15._jit.translation import Output, Request
from jaxops15._pairs.formulas import formula as formulas
from jaxops15._pairs.formulas import words
from jaxops15._pairs.formulas.formula import Role
from jaxops15._pairs.formulas.reduction import Reduction, State

_SIDES = Role.X, Role.Y
_TOTALS = Role.SHARED, Role.WEIGHTS


class Pass(NamedTuple):
    """Once through the pairs.

    Attributes:
        values: Those of the formula that it gives.
        operands: Those of the reduction that its code takes, some perhaps for both sides.
    """

    values: list[int]
    operands: list[int]
    code: words.Code


class Runner(NamedTuple):
    """What will run the passes.

    Attributes:
        platform: As JAX names it.
        is_cuda: Whether the code is CUDA's, which keeps only one side's rows.
        is_split: Whether a device has only some of the rows.
        may_split: Whether XLA is yet to share them out among devices.
    """

    platform: str
    is_cuda: bool
    is_split: bool
    may_split: bool


def plan(reduction: Reduction, runner: Runner) -> list[Pass]:
    """Raises Unsupported."""
    formula, pairs = reduction.formula, reduction.pairs(reduction.formula.arguments)
    of = {role: [i for i, r in enumerate(formula.destinations) if r is role] for role in Role}
    has_both, has_matrices = of[Role.X] and of[Role.Y], Role.PAIR in formula.roles or of[Role.PAIR]
    keeps_both = not (runner.is_cuda or runner.may_split or has_matrices)
    if reduction.is_mutual and not runner.is_split:
        # Only a sum can leave out one way of a pair and keep the other.
        if keeps_both and (
            reduction.reducer.name == "sum" or (pairs.near and not pairs.exclusions)
        ):
            return [_both_ways(reduction, runner, once=True)]
        if pairs.near and has_both:
            return [_both_ways(reduction, runner, once=False)]
    one_way = functools.partial(_one_way, reduction, runner)
    varied = pairs.near.varied_side if pairs.near and reduction.reducer.name == "sum" else None
    if (has_both or varied) and keeps_both:
        return [one_way(varied or Role.X, [*range(len(formula.values))])]

    # A pass for y would have to transpose the matrices. Storing a scalar and summing it is faster.
    if pairs.by_columns and [formula.values[i].size for i in of[Role.Y]] == [1]:
        of[Role.PAIR], of[Role.Y] = of[Role.PAIR] + of[Role.Y], []
    # Any pass can give those that all pairs add to.
    of[Role.Y if of[Role.Y] and not of[Role.X] else Role.X] += of[Role.SHARED] + of[Role.WEIGHTS]
    # Stored values are written along the lanes.
    along = Role.X if pairs.by_columns else Role.Y
    reducing = [one_way(side, of[side]) for side in _SIDES if of[side]]
    return reducing + [one_way(along, [i], stores=True) for i in of[Role.PAIR]]


def _one_way(
    reduction: Reduction, runner: Runner, own: Role, values: list[int], stores: bool = False
) -> Pass:
    formula = reduction.formula

    def function(*arguments: Array) -> list[Any]:
        found = formula(*arguments)
        return [(found.counts, found.silent, found.values[i]) for i in values]

    outputs = [
        Output((), (term,)) if role is own.mirrored and not stores else Output((term,), ())
        for term, role in enumerate(formula.destinations[i] for i in values)
    ]
    operands = [*range(len(formula.roles))]
    code = _code(reduction, runner, function, operands, formula.roles, values, outputs, own, stores)
    return Pass(values, operands, code)


def _both_ways(reduction: Reduction, runner: Runner, once: bool) -> Pass:
    """Its code takes a pair as (i, j) and as (j, i), so that the steps that those share merge.

    With `once`, it gives the values for both rows, and the loop meets each unordered pair once.
    Otherwise it gives those for the own row.
    """
    formula, count = reduction.formula, len(reduction.formula.roles)
    twin_of, places = {y: x for x, y in formula.twins}, reduction.pairs(range(count))
    rows = [i for i, role in enumerate(formula.roles) if role in _SIDES and i not in twin_of]
    shared = [i for i, role in enumerate(formula.roles) if role not in _SIDES]
    # That search leaves out the pairs (i, i) itself.
    apart: dict[Any, int] = (
        {places.x_indices: 0, places.y_indices: 1} if once and places.near else {}
    )

    def function(*arguments: Array) -> list[Any]:
        given = iter(arguments)
        own, other, common = (dict(zip(p, given, strict=False)) for p in (rows, rows, shared))

        def argument(i: int, is_mirrored: bool) -> Array:
            if (role := formula.roles[i]) not in _SIDES:
                return -common[i] if is_mirrored and role is Role.SHIFT else common[i]
            row = (own if (role is Role.X) != is_mirrored else other)[twin_of.get(i, i)]
            return jnp.full_like(row, apart[i]) if i in apart else row

        ways = [formula(*(argument(i, way) for i in range(count))) for way in (False, True)]
        return [(way.counts, way.silent, value) for way in ways for value in way.values]

    def term(value: int, side: Role) -> int:
        """For the row that is on this side of the pair as it is met."""
        is_first_way = (formula.destinations[value] is Role.Y) == (side is Role.Y)
        return value if is_first_way else len(formula.values) + value

    # Of two pooled values, the first takes in the second.
    pooled = dict(formula.pooled)
    values = [i for i in range(len(formula.values)) if i not in pooled.values()]
    outputs = []
    for i in values:
        members = [i, pooled[i]] if i in pooled else [i]
        own, other = (tuple(term(k, side) for k in members) for side in _SIDES)
        outputs.append(Output(own, other if once else ()))
    operands = [*rows, *rows, *shared]
    roles = [*(side for side in _SIDES for _ in rows), *(formula.roles[i] for i in shared)]
    code = _code(reduction, runner, function, operands, roles, values, outputs, mutual=once)
    return Pass(values, operands, code)


def _code(
    reduction: Reduction,
    runner: Runner,
    function: Any,
    operands: Sequence[int],
    roles: Sequence[Role],
    values: Sequence[int],
    outputs: Sequence[Output],
    own: Role = Role.X,
    stores: bool = False,
    mutual: bool = False,
) -> words.Code:
    formula = reduction.formula
    request = Request(
        jaxpr=formulas.trace(function, [formula.arguments[i] for i in operands]),
        inputs=[*map(words.inputs(own).get, roles)],
        outputs=[
            output._replace(is_total=formula.destinations[i] in _TOTALS)
            for output, i in zip(outputs, values, strict=True)
        ],
        reducer="store" if stores else reduction.reducer.name,
        mutual=mutual,
        platform=runner.platform,
        is_cuda=runner.is_cuda,
    )
    return words.Code(translation.translate(request), own, roles, runner.is_cuda)


def reduce(reduction: Reduction, passes: Sequence[Pass], operands: Sequence[Array]) -> list[State]:
    formula, pairs, found = reduction.formula, reduction.pairs(operands), {}
    for values, taken, code in passes:
        given = words.reduce(code, reduction, values, pairs, [operands[i] for i in taken])
        for i, results in zip(values, given, strict=True):
            types = reduction.reducer.results(formula.values[i], pairs)
            leading = reduction.leading_shape(i, operands)
            found[i] = tuple(
                _summed_to(leading, *both) for both in zip(results, types, strict=True)
            )
    for first, second in formula.pooled:
        found.setdefault(second, (jnp.zeros_like(found[first][0]),))
    return [found[i] for i in range(len(found))]


def _summed_to(leading: Sequence[Any], array: Array, result: Any) -> Array:
    """Of an array whose last dimension has a row's elements. Not all its rows may be wanted."""
    wanted = *leading, *(1,) * (array.ndim - 1 - len(leading))
    if axes := tuple(i for i, size in enumerate(wanted) if size != array.shape[i]):
        array = maps.SUM(array, call=Call(array.dtype, sum_axes=axes))
    return array.reshape((*leading, *result.shape)).astype(result.dtype)
