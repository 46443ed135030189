"""Chooses between compiled steps and XLA, and the size of XLA's blocks. Nothing is timed."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops15._core import compat
from jaxops15._jit import source
from jaxops15._jit.steps import Program
from jaxops15._pairs.blocks import evaluation
from jaxops15._pairs.formulas.formula import Formula, Role


class Work(NamedTuple):
    """What XLA does for one pair of a block.

    Attributes:
        elements: Of the arrays that it reads and makes.
        products: The multiply-adds of matrix products and convolutions.
    """

    elements: float
    products: float


class _Rates(NamedTuple):
    """Nanoseconds per pair on two cores, fitted to networks of widths from 1 to 512."""

    step: float  # For each instruction of compiled steps.
    pair: float  # XLA's, for any pair.
    element: float
    product: float


# Within a radius, the steps' inputs and values go through memory, and XLA's pairs must be listed.
_OF_ALL_PAIRS, _OF_NEAR_PAIRS = _Rates(0.012, 2, 0.2, 0.005), _Rates(0.025, 35, 0.2, 0.005)
# The elements of a block. On a CPU they stay in the cache, and on a GPU they hide the launches.
_BLOCK_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
_LEAST_PAIRS, _MOST_PAIRS = 64, {"cpu": 1 << 14, "cuda": 1 << 22}
# A function of no more elements would have been compiled, but for what is missing.
_SMALL_ELEMENTS = 256
# No other dimension is likely to have this size, so it shows which arrays are those of pairs.
_PROBE = 10_007
_FREE = {"broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "convert_element_type"}

_WORK: weakref.WeakKeyDictionary[Formula, Work] = weakref.WeakKeyDictionary()


def block_size(formula: Formula, platform: str | None) -> int:
    """In pairs. Adding to all the weights' gradients must not take most of a block's time."""
    kind = "cpu" if platform == "cpu" else "cuda"
    elements = max(work_of(formula).elements, 1)
    totals = zip(formula.values, formula.destinations, strict=True)
    weights = sum(_size(value.shape) for value, role in totals if role is Role.WEIGHTS)
    pairs = max(min(_BLOCK_ELEMENTS[kind] / elements, _MOST_PAIRS[kind]), 4 * weights / elements)
    return max(1 << int(math.log2(max(pairs, 1))), _LEAST_PAIRS)


def may_suit_steps(formula: Formula, near: bool) -> bool:
    """Before it is translated, which would take long for a large network."""
    if Role.WEIGHTS not in formula.roles:
        return True
    rates = _OF_NEAR_PAIRS if near else _OF_ALL_PAIRS
    return rates.step * source.least_instructions(work_of(formula).products) <= _time_by_xla(
        formula, rates
    )


def suits_steps(formula: Formula, near: bool, programs: Sequence[Program], platform: str) -> bool:
    rates = _OF_NEAR_PAIRS if near else _OF_ALL_PAIRS
    # A mutual program's steps serve two ordered pairs.
    time = rates.step * sum(source.instructions(p, platform) / (1 + p.mutual) for p in programs)
    if platform == "cuda":  # There, whatever fits in a thread beats a trip through memory.
        return math.isfinite(time)
    return time <= rates.pair or time <= _time_by_xla(formula, rates)


def is_small(formula: Formula) -> bool:
    return sum(work_of(formula)) <= _SMALL_ELEMENTS


def _time_by_xla(formula: Formula, rates: _Rates) -> float:
    work = work_of(formula)
    return rates.pair + rates.element * work.elements + rates.product * work.products


def work_of(formula: Formula) -> Work:
    if formula not in _WORK:
        types = [
            None
            if role is Role.SEARCH
            else compat.plain_type((_PROBE,) * (role is not Role.WEIGHTS) + a.shape, a.dtype)
            for a, role in zip(formula.arguments, formula.roles, strict=True)
        ]

        def block(*arguments: Any) -> Any:
            return evaluation.of_block(formula, jnp.ones(_PROBE, bool))(*arguments).values

        with compat.off_the_mesh():
            jaxpr = compat.opened(compat.pruned(jax.make_jaxpr(block)(*types)))[0]
        read = {v for e in jaxpr.eqns for v in e.invars if not isinstance(v, compat.Literal)}
        ends = [*(v for v in jaxpr.invars if v in read), *jaxpr.outvars]
        elements, products = _count(jaxpr)
        _WORK[formula] = Work(elements + sum(_per_pair(v.aval) for v in ends), products)
    return _WORK[formula]


def _count(jaxpr: Any) -> Work:
    elements = products = 0.0
    for equation in jaxpr.eqns:
        name, results = equation.primitive.name, [v.aval for v in equation.outvars]
        inner = [*compat.jaxprs_in_params(equation.params)] * (not name.startswith("scatter"))
        if name == "call_hi_primitive":  # Such as a whole binary search.
            inner = [compat.opened(compat.traced_for(equation, compat.expansion_of(equation)))[0]]
        for work in map(_count, inner):
            rounds = _size([equation.params.get("length", 1)])
            elements, products = (
                elements + rounds * work.elements,
                products + rounds * work.products,
            )
        if not inner and name not in _FREE:
            elements += sum(map(_per_pair, results))
        if name in ("dot_general", "conv_general_dilated"):
            # Each dimension is in two of the three arrays, or in all if it is the block's.
            types = [v.aval for v in equation.invars] + results
            if blocks := sum(_PROBE in a.shape for a in types):
                volume = math.prod(_size(a.shape) for a in types) / _PROBE**blocks
                products += math.sqrt(volume)
    return Work(elements, products)


def _per_pair(aval: Any) -> float:
    shape = getattr(aval, "shape", ())
    return _size(shape) / _PROBE if _PROBE in shape else 0


def _size(shape: Sequence[Any]) -> int:
    """A symbolic size is taken to be moderate."""
    return math.prod(64 if jax.export.is_symbolic_dim(n) else n for n in shape)
