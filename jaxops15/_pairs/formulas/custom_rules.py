"""The derivatives that a user's function states with `custom_jvp` and `custom_vjp`.

JAX runs such a rule only when it needs it. By then the rule may read other values than it would
have read at the call, and the tracers that it closed over are gone. So rules are traced at the
call, and their tracers become operands.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops15._core import compat

# A rule may call functions that have rules, and often calls its own. This many levels are traced,
# which serves derivatives up to this order. Higher ones are left to JAX.
ORDERS = 3
# JAX's primitives, and whether each has a rule for reverse mode.
_IS_REVERSE = {"custom_jvp_call": False, "custom_vjp_call": True}


def has_rule(equation: Any) -> bool:
    return equation.primitive.name in _IS_REVERSE


def are_in(jaxpr: Any) -> bool:
    return any(map(has_rule, compat.equations_in(jaxpr)))


def derivative_of(equation: Any) -> Any:
    """A closed jaxpr of the call's operands and some seeds, or None if the rule raises.

    It gives the call's results, and then what the rule makes of the seeds: the real results'
    tangents from those of the real arguments, or in reverse the cotangents.
    """
    operands = [v.aval for v in equation.invars]
    moving = _reals(operands, equation.params["num_consts"])
    reals = _reals([v.aval for v in equation.outvars])
    reverse = _IS_REVERSE[equation.primitive.name]

    def derivative(given: list[Array], seeds: list[Array]) -> tuple[list[Array], list[Array]]:
        def call(some: list[Array]) -> tuple[list[Array], list[Array]]:
            results = compat.apply(equation, *_with(given, moving, some))
            return [results[i] for i in reals], results

        point = [given[i] for i in moving]
        if reverse:
            _, pullback, results = jax.vjp(call, point, has_aux=True)
            return results, pullback(seeds)[0]
        _, tangents, results = jax.jvp(call, [point], [seeds], has_aux=True)
        return results, tangents

    seeds = [equation.outvars[i].aval for i in reals] if reverse else [operands[i] for i in moving]
    try:
        with compat.off_the_mesh():
            return jax.make_jaxpr(derivative)(operands, seeds)
    except Exception:  # It will raise again, if a derivative is ever asked for.
        return None


def traced_now(closed: Any, orders: int) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants, in which each outermost call with a rule is a CALL."""
    jaxpr, values = compat.opened(closed)
    constants = dict(zip(jaxpr.constvars, values, strict=True))
    defined, equations = {*jaxpr.constvars, *jaxpr.invars}, []

    def atom(tracer: Any) -> Any:
        own = compat.atom_of(tracer)
        if isinstance(own, compat.Literal) or own in defined:
            return own
        constants[variable := compat.Var(jax.typeof(tracer))] = tracer
        return variable

    for equation in jaxpr.eqns:
        # A rule that asks which of its tangents are zero has a jaxpr for each answer.
        traceable = orders and has_rule(equation) and not equation.params["symbolic_zeros"]
        if traceable and (derivative := derivative_of(equation)):
            derivative, read = traced_now(derivative, orders - 1)
            variables = dict(zip(compat.inputs_of(derivative), read, strict=False))
            tracers = {v: a for v, a in variables.items() if isinstance(a, jax.core.Tracer)}
            arrays = {v: a for v, a in variables.items() if v not in tracers}
            taken = [*compat.inputs_of(derivative)[len(read) :], *tracers]
            params = {
                "function": equation.params["call_jaxpr"],
                "derivative": compat.closed(derivative, arrays, invars=taken),
                "enclosed": equation.params["num_consts"],
                "reverse": _IS_REVERSE[equation.primitive.name],
            }
            operands = [*equation.invars, *map(atom, tracers.values())]
            equation = equation.replace(primitive=CALL, invars=operands, params=params)
        equations.append(equation)
        defined.update(equation.outvars)
    rewritten = compat.rewritten(jaxpr, constvars=[*constants], eqns=equations)
    return rewritten, [*constants.values()]


def _call(*operands: Array, function: Any, derivative: Any, enclosed: int, reverse: bool) -> Any:
    """The function's own operands come first, and then the tracers that the derivative reads.

    The first few are `enclosed`: the function closed over them, and the rule says nothing of them.
    So they have the derivative of the function's code.
    """
    count = len(function.in_avals)
    moving, reals = _reals(function.in_avals, enclosed), _reals(function.out_avals)

    def plain(*given: Array) -> list[Array]:
        return compat.evaluate(*compat.opened(function), *given[:count])

    def real_results(given: Sequence[Array], some: dict[int, Array]) -> list[Array]:
        results = plain(*_with(given, [*some], [*some.values()]))
        return [results[i] for i in reals]

    def by_rule(given: Sequence[Array], seeds: Sequence[Any]) -> tuple[list[Array], list[Array]]:
        seeds = [_zeros(a) if isinstance(a, SymbolicZero) else a for a in seeds]
        found = compat.evaluate(*compat.opened(derivative), *given[:count], *seeds, *given[count:])
        return found[: len(function.out_avals)], found[len(function.out_avals) :]

    def jvp(given: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        is_moving = [not isinstance(t, SymbolicZero) for t in tangents]
        results, pushed = by_rule(given, [tangents[i] for i in moving])
        terms = [pushed] * any(is_moving[i] for i in moving)
        if some := [i for i in _reals(function.in_avals[:enclosed]) if is_moving[i]]:
            point, seeds = ({i: a[i] for i in some} for a in (given, tangents))
            terms.append(jax.jvp(functools.partial(real_results, given), [point], [seeds])[1])
        zeros = [SymbolicZero(jax.typeof(a).to_tangent_aval()) for a in results]
        totals = [sum(rest, first) for first, *rest in zip(*terms, strict=True)]
        return results, _with(zeros, reals, totals) if terms else zeros

    def forward(*primals: Any) -> tuple[list[Array], Any]:
        given = [a.value for a in primals]
        some = {i: given[i] for i in _reals(function.in_avals[:enclosed]) if primals[i].perturbed}
        return by_rule(given, [_zeros(function.out_avals[i]) for i in reals])[0], (given, some)

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        given, some = residuals
        seeds = [cotangents[i] for i in reals]
        seeds = [_zeros(a) if isinstance(a, SymbolicZero) else a for a in seeds]
        found = dict(zip(moving, by_rule(given, seeds)[1], strict=True))
        if some:
            found |= jax.vjp(functools.partial(real_results, given), some)[1](seeds)[0]
        return tuple(map(found.get, range(len(given))))

    if reverse:
        with_vjp = jax.custom_vjp(plain)
        with_vjp.defvjp(forward, backward, symbolic_zeros=True)
        return with_vjp(*operands)
    with_jvp = jax.custom_jvp(plain)
    with_jvp.defjvp(jvp, symbolic_zeros=True)
    return with_jvp(*operands)


CALL = compat.Macro("jaxops15_custom_call", _call)


def _reals(types: Sequence[Any], first: int = 0) -> list[int]:
    return [i for i in range(first, len(types)) if jnp.issubdtype(types[i].dtype, jnp.inexact)]


def _zeros(like: Any) -> Array:
    return jnp.zeros(like.shape, like.dtype)


def _with(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    changed = dict(zip(places, others, strict=True))
    return [changed.get(i, value) for i, value in enumerate(values)]
