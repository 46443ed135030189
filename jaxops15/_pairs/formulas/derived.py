"""The formulas of a sum's derivatives, which JAX derives. Each is a sum over the same pairs."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import compat
from jaxops15._pairs.formulas import custom_rules
from jaxops15._pairs.formulas import formula as formulas
from jaxops15._pairs.formulas.formula import Derivation, Formula, OfPair, Outcome, Role, Seeds

_Couples = tuple[tuple[int, int], ...]


def _derived(
    derivation: Derivation,
    arguments: Sequence[tuple[Role, Any]],
    destinations: Sequence[Role],
    seeds: Sequence[Seeds],
    twins: _Couples,
    pooled: _Couples,
) -> Formula:
    roles, types = zip(*arguments, strict=True)
    jaxpr = formulas.trace(derivation.transform(derivation.parent, None), types)
    origin = derivation.parent.origin
    return Formula(jaxpr, roles, (*destinations,), origin, (*seeds,), twins, pooled, derivation)


def _among(couples: _Couples, kept: Sequence[int], first: int = 0) -> _Couples:
    """Those of which both are kept, where the kept are numbered from `first` on."""
    places = {old: new for new, old in enumerate(kept, first)}
    return tuple((places[x], places[y]) for x, y in couples if x in places and y in places)


def _arguments_of(formula: Formula) -> list[tuple[Role, Any]]:
    return [*zip(formula.roles, formula.arguments, strict=True)]


def tangent_of(formula: Formula, moving: Sequence[int]) -> Formula:
    """Takes some arguments' tangents after all arguments, and gives those of the real values."""
    own, reals = _arguments_of(formula), formula.real_values

    def transform(function: OfPair, _: Array | None) -> OfPair:
        def tangents(*arguments: Array) -> Outcome:
            def values(*some: Array) -> tuple[list[Array], Outcome]:
                changed = dict(zip(moving, some, strict=True))
                found = function(*(changed.get(i, arguments[i]) for i in range(len(own))))
                return [found.values[i] for i in reals], found._replace(values=[])

            point = tuple(arguments[i] for i in moving)
            _, pushed, flags = jax.jvp(values, point, arguments[len(own) :], has_aux=True)
            return flags._replace(values=pushed)

        return tangents

    places = {i: len(own) + k for k, i in enumerate(moving)}
    seeds = [
        s._replace(positions=s.positions | {places[i] for i in s.positions if i in places})
        for s in formula.seeds
    ]
    destinations = [formula.destinations[i] for i in reals]
    arguments = [*own, *(own[i] for i in moving)]
    twins, pooled = (
        formula.twins + _among(formula.twins, moving, len(own)),
        _among(formula.pooled, reals),
    )
    return _derived(Derivation(formula, transform), arguments, destinations, seeds, twins, pooled)


def primal_of(formula: Formula, moving: Sequence[int]) -> Formula:
    """The values as they are computed beside a derivative, which is by any custom rules' own code.

    A higher derivative then differentiates that code, as it does elsewhere in JAX.
    """
    if not custom_rules.are_in(compat.opened(formula.jaxpr)[0]):
        return formula

    def transform(function: OfPair, _: Array | None) -> OfPair:
        def primal(*arguments: Array) -> Outcome:
            def outcome(some: dict[int, Array]) -> Outcome:
                return function(*(some.get(i, a) for i, a in enumerate(arguments)))

            point = {i: arguments[i] for i in moving}
            return jax.jvp(outcome, [point], [point])[0]

        return primal

    derivation = Derivation(formula, transform)
    return _derived(
        derivation,
        _arguments_of(formula),
        formula.destinations,
        formula.seeds,
        formula.twins,
        formula.pooled,
    )


def transpose_of(formula: Formula, linear: Sequence[int], seeded: Sequence[int]) -> Formula:
    """Gives the cotangents of the `linear` arguments, each to where that argument came from.

    It takes the other arguments, and then the cotangents of the `seeded` values, each from where
    that value went.
    """
    own = _arguments_of(formula)
    known = [i for i in range(len(own)) if i not in linear]

    def transform(function: OfPair, counts: Array | None) -> OfPair:
        def zeros(role: Role, like: Any) -> Array:
            pairs = () if counts is None or role is Role.WEIGHTS else counts.shape
            return jnp.zeros((*pairs, *like.shape), like.dtype)

        def heard(value: int, seed: Array) -> Array:
            if counts is None or formula.destinations[value] is Role.WEIGHTS:
                return seed
            return formulas.where_pairs(counts, seed, 0)

        def cotangents(*arguments: Array) -> Outcome:
            given, seeds = dict(zip(known, arguments, strict=False)), arguments[len(known) :]

            def values(some: dict[int, Array]) -> list[Array]:
                outcome = function(*map((given | some).get, range(len(own))))
                return [outcome.values[i] for i in seeded]

            origin = {i: zeros(*own[i]) for i in linear}
            (found,) = jax.linear_transpose(values, origin)([*map(heard, seeded, seeds)])
            # The flags have no derivative, and a custom_vjp's tangent cannot be differentiated.
            flags = function(*map(jax.lax.stop_gradient(given | origin).get, range(len(own))))
            pulled = [found[i] for i in linear]
            if counts is not None:  # A block's flags come from the formula of a pair.
                return flags._replace(values=pulled)
            unasked = jnp.stack([(seed == 0).all() for seed in seeds]).all()
            return Outcome(flags.counts, flags.silent | unasked, pulled)

        return cotangents

    seeds = [
        Seeds(
            frozenset(known.index(i) for i in s.positions if i in known),
            s.scale_all and s.positions.isdisjoint(linear),
        )
        for s in formula.seeds
    ]
    seeds.append(Seeds(frozenset(range(len(known), len(known) + len(seeded))), True))
    arguments = [own[i] for i in known]
    arguments += [(formula.destinations[i], formula.values[i]) for i in seeded]
    destinations = [formula.roles[i] for i in linear]
    twins = _among(formula.twins, known) + _among(formula.pooled, seeded, len(known))
    pooled = _among(formula.twins, linear)
    return _derived(Derivation(formula, transform), arguments, destinations, seeds, twins, pooled)
