"""Runs a jaxpr on steps. Its small arrays, its branches and its loops are all unrolled."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops15._core import compat
from jaxops15._core.kernel import KERNELS, Kernel
from jaxops15._jit import arithmetic, deposits, indexing, lanes, rounding, steps, tables
from jaxops15._jit.builder import Builder, TooLarge, Unsupported
from jaxops15._jit.deposits import Deposits
from jaxops15._jit.rules import Rule, declined
from jaxops15._jit.scalars import kind_of
from jaxops15._jit.tables import Table

# An array of a function: a step for each element, or one of two forms that make steps as needed.
Value = np.ndarray | Table | Deposits


def dense(b: Builder, value: Value) -> np.ndarray:
    return value.elements(b) if isinstance(value, Table | Deposits) else value


def _constant(b: Builder, value: Any, dtype: Any) -> Value:
    kind, array = kind_of(dtype), np.asarray(value)
    if kind == "i" and b.bits == 32 and (array != array.astype(np.int32).astype(np.int64)).any():
        raise lanes.TooNarrow
    numbers = array.astype(np.float64) if kind == "r" else array
    if array.size < tables.LEAST_SIZE:
        return b.map(functools.partial(b.constant, kind), numbers)
    narrow = np.int32 if kind == "i" and b.bits == 32 else dtype
    return Table.of(
        given := array.astype(narrow), given, lambda i: b.constant(kind, numbers.flat[i])
    )


def run(b: Builder, function: Any, *arguments: Value) -> list[Any]:
    jaxpr, constants = compat.opened(function)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    pairs = zip(jaxpr.constvars, constants, strict=True)
    values |= {v: _constant(b, constant, v.aval.dtype) for v, constant in pairs}

    def read(v: Any) -> Value:
        dtype = v.aval.dtype
        return _constant(b, v.val, dtype) if isinstance(v, compat.Literal) else values[v]

    # A derivative often leaves the value behind, and that need not be supported.
    for equation in compat.needed(jaxpr.eqns, jaxpr.outvars)[0]:
        try:
            results = _apply(b, equation, [*map(read, equation.invars)])
        except Unsupported as error:  # The innermost of the user's lines that JAX knows.
            if len(error.args) == 1 and (line := compat.users_line(equation)):
                error.args += (line,)
            raise
        several = equation.primitive.multiple_results
        for v, result in zip(equation.outvars, results if several else [results], strict=True):
            if not isinstance(result, Table | Deposits):
                result = np.broadcast_to(result, v.aval.shape)
                if not several:
                    lanes.require_room(b, v.aval.dtype, result)
            values[v] = result
    return [*map(read, jaxpr.outvars)]


def _apply(b: Builder, equation: Any, operands: Sequence[Any]) -> Any:
    name, steps_of = equation.primitive.name, functools.partial(dense, b)
    rule, first = _rule_of(name), operands[0] if operands else None
    if name in _PASSING or name not in _RULES:
        return rule(b, equation, *operands)
    if operands and (terms := deposits.of_primitive(b, equation, operands, steps_of)):
        return terms
    if isinstance(first, Table):
        if name in ("dynamic_slice", "gather"):
            return rule(b, equation, operands[0], *map(steps_of, operands[1:]))
        is_same = (
            name == "convert_element_type" and equation.params["new_dtype"] == first.source.dtype
        )
        if (name in _VIEWS or is_same) and (
            view := first.viewed(functools.partial(rule, b, equation))
        ):
            return view
    if any(math.prod(v.aval.shape) > steps.MOST_STEPS for v in equation.outvars):
        raise TooLarge(f"it makes an array of over {steps.MOST_STEPS} elements")
    arrays = [*map(steps_of, operands)]
    lanes.require_readable(b, equation, arrays)
    results = rule(b, equation, *arrays)
    if name in arithmetic.INEXACT and _is_half(dtype := equation.outvars[0].aval.dtype):
        return b.map(functools.partial(rounding.to_dtype, b, dtype), results)
    return results


def _is_half(dtype: Any) -> bool:
    return kind_of(dtype) == "r" and dtype.itemsize < 4


def _call(
    b: Builder, _: Any, *arguments: np.ndarray, jaxpr: Any = None, call_jaxpr: Any = None
) -> Any:
    return run(b, jaxpr or call_jaxpr, *arguments)


def _expanded(b: Builder, equation: Any, function: Callable[..., Any], arguments: Any) -> list[Any]:
    """A primitive that is taken as a function of simpler ones."""
    return run(b, compat.traced_for(equation, function), *arguments)


def _high_level(b: Builder, equation: Any, *arguments: np.ndarray) -> list[np.ndarray]:
    return _expanded(b, equation, compat.expansion_of(equation), arguments)


def _of_kernel(kernel: Kernel) -> Rule:
    """One of our own kernels is taken as its reference."""

    def apply(b: Builder, equation: Any, *arguments: np.ndarray, call: Any) -> Any:
        with jax.enable_x64(call.needs_x64):
            reference = functools.partial(kernel.reference, call=call)
            return kernel.signature.pack(_expanded(b, equation, reference, arguments))

    return Rule(apply)


def _platform_index(b: Builder, _: Any, *, platforms: Sequence[Any]) -> int:
    """Each case names some platforms. The default is None, and comes last."""
    for index, names in enumerate(platforms):
        if names is None or b.platform in names:
            return b.constant("i", index)
    raise Unsupported(f"it has no case for {b.platform}")


def _cond(b: Builder, equation: Any, index: Any, *arguments: Any, branches: Any) -> Any:
    index = tables.clamped(b, int(dense(b, index)), len(branches) - 1)
    if index in b.known:
        return run(b, branches[b.known[index]], *arguments)

    def chosen(v: Any, *cases: Any) -> Value:
        if not all(isinstance(case, Deposits) for case in cases):
            return arithmetic.switch(b, v.aval.dtype, index, [dense(b, case) for case in cases])
        tests = (b.step("ieq", index, b.constant("i", i)) for i in range(len(cases)))
        return functools.reduce(
            Deposits.plus, map(Deposits.only_if, cases, itertools.repeat(b), tests)
        )

    return [*map(chosen, equation.outvars, *(run(b, branch, *arguments) for branch in branches))]


def _scan(
    b: Builder, equation: Any, *arguments: Any, jaxpr: Any, length: int, reverse: bool
) -> Any:
    # What is scanned over has one more dimension outside than inside.
    fixed = sum(a.ndim == aval.ndim for a, aval in zip(arguments, jaxpr.in_avals, strict=True))
    pairs = zip(equation.outvars, jaxpr.out_avals, strict=True)
    carried = sum(v.aval.ndim == aval.ndim for v, aval in pairs)
    if length > steps.MOST_STEPS:
        raise TooLarge(f"it has a loop of {length} rounds")
    constants, carry = arguments[: fixed - carried], arguments[fixed - carried : fixed]
    if any(v.aval.size > steps.MOST_STEPS for v in equation.outvars[carried:]):
        raise TooLarge(f"it makes an array of over {steps.MOST_STEPS} elements")
    scanned = [a if isinstance(a, Table) else dense(b, a) for a in arguments[fixed:]]
    stacked = [np.empty(v.aval.shape, np.int64) for v in equation.outvars[carried:]]
    for i in range(length)[:: -1 if reverse else 1]:
        results = run(b, jaxpr, *constants, *carry, *(a[i, ...] for a in scanned))
        carry = tuple(results[:carried])
        for all_rounds, result in zip(stacked, results[carried:], strict=True):
            all_rounds[i] = dense(b, result)
    return [*carry, *stacked]


def _scatter(
    b: Builder,
    equation: Any,
    *arrays: np.ndarray,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any,
    update_consts: Sequence[Any],
) -> np.ndarray:
    if update_consts:
        raise declined(equation, "update_consts")

    def combined(old: int, update: int) -> int:
        return int(run(b, update_jaxpr, np.asarray(old), np.asarray(update))[0])

    combine = update_jaxpr and functools.partial(b.map, combined)
    a, indices, updates = arrays
    return indexing.scatter(b, equation, a, indices, updates, dimension_numbers, mode, combine)


def _identity(_: Builder, equation: Any, *arguments: np.ndarray) -> Any:
    return arguments if equation.primitive.multiple_results else arguments[0]


def _empty(b: Builder, equation: Any, *_: np.ndarray) -> int:
    return b.constant(kind_of(equation.outvars[0].aval.dtype), 0)


# They tell JAX something, and change no value. Each has its parameters.
_IDENTITIES = {
    "copy": "",
    "stop_gradient": "",
    "optimization_barrier": "",
    "name": "name",
    "device_put": "devices srcs copy_semantics",
    "reshard": "dst_sharding concrete_mesh reduction_order",
    "sharding_constraint": "sharding layout context_mesh unconstrained_dims",
    "pvary": "axes",
}
# They call one jaxpr. A custom rule has done its work by the time that a formula is compiled.
_CALLS = {
    "jit": "name inline keep_unused donated_invars ctx_mesh compiler_options_kvs "
    "in_shardings out_shardings in_layouts out_layouts",
    "closed_call": "",
    "eval_jaxpr": "",
    "custom_jvp_call": "jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vjp_call": "fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros",
    "remat2": "policy prevent_cse differentiated",
}
# They hand their operands on as they are.
_PASSING = {*_IDENTITIES, *_CALLS, "call_hi_primitive", "cond", "scan"}
# They only move one array's elements.
_VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice"}
_SCATTERS = "scatter", *(f"scatter-{k}" for k in ("add", "sub", "mul", "min", "max"))

_RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **indexing.RULES,
    **{name: Rule(_identity, idle) for name, idle in _IDENTITIES.items()},
    **{name: Rule(_call, idle) for name, idle in _CALLS.items()},
    **dict.fromkeys(_SCATTERS, Rule(_scatter, "unique_indices indices_are_sorted out_sharding")),
    "call_hi_primitive": Rule(_high_level, idle="_prim"),
    "platform_index": Rule(_platform_index),
    "cond": Rule(_cond, idle="branches_platforms"),
    "scan": Rule(_scan, idle="unroll num_consts num_carry ft_in ft_out"),
    "empty": Rule(_empty, idle="shape dtype out_sharding"),
    "empty2": Rule(_empty, idle="dtype memory_space"),
}


def _rule_of(name: str) -> Rule:
    if name in _RULES:
        return _RULES[name]
    for kernel in KERNELS.values():
        if kernel.primitive.name == name:
            return _of_kernel(kernel)
    if name == "custom_lin":
        raise TypeError(
            "jaxops15: a function of pairs calls a jax.custom_vjp, which has no derivative in "
            "forward mode. Use reverse mode, or jax.custom_jvp."
        )
    raise Unsupported(
        "it has a loop whose length is not static" if name == "while" else f"it uses {name}"
    )
