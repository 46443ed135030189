"""From a jaxpr to scalar steps. Its small arrays, its branches and its loops are all unrolled."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops15._core import compat
from jaxops15._core.kernel import KERNELS, Kernel
from jaxops15._jit import arithmetic, indexing, lanes, rounding, steps
from jaxops15._jit.builder import Builder, Unsupported
from jaxops15._jit.rules import Rule, declined
from jaxops15._jit.scalars import kind_of


class Translation(NamedTuple):
    """A program, and what to give it.

    Attributes:
        columns: For each of its inputs, the elements that it reads of that input's arguments, which
            are flattened and joined.
        constants: The words that follow the parameters.
    """

    program: steps.Program
    columns: dict[str, list[int]]
    constants: np.ndarray


def translate(jaxpr: Any, inputs: Sequence[str | None], reducer: str, platform: str) -> Translation:
    """Its arguments come from `inputs`, and its results are `keep`, `silent` and the values.

    It must not read an argument whose input is None. Raises Unsupported.
    """
    try:
        return _translate(Builder(False, platform), jaxpr, inputs, reducer)
    except lanes.TooNarrow:
        return _translate(Builder(True, platform), jaxpr, inputs, reducer)


def _translate(b: Builder, jaxpr: Any, inputs: Sequence[str | None], reducer: str) -> Translation:
    arguments, used = [], dict.fromkeys(steps.INPUTS, 0)
    for source, aval in zip(inputs, jaxpr.in_avals, strict=True):
        if source is None:
            arguments.append(np.empty(0, np.int64))
            continue
        if not all(isinstance(size, int) for size in aval.shape):
            raise Unsupported(f"a row has the symbolic shape {aval.shape}")
        if aval.size > steps.MOST_STEPS:
            raise Unsupported(f"it takes an array of shape {aval.shape}")
        words = b.each(source, used[source] + np.arange(aval.size).reshape(aval.shape))
        used[source] += aval.size
        if (kind := kind_of(aval.dtype)) != "r":
            words = b.each("bits", words)
        arguments.append(b.each("ine", words, b.constant("i", 0)) if kind == "t" else words)
        lanes.require_room(b, aval.dtype, arguments[-1])

    keep, silent, *results = _run(b, jaxpr, *arguments)
    values: dict[str, list[int]] = {"r": [], "i": []}
    for aval, result in zip(jaxpr.out_avals[2:], results, strict=True):
        kind = kind_of(aval.dtype)
        if kind == "i" and reducer != "sum":  # They are ordered as reals, which must hold them.
            if aval.dtype.itemsize == 8:
                raise Unsupported("it orders 64-bit integers")
            lanes.require_room(b, np.float64, result)
            kind, result = "r", b.each("to_real", result)
        elif kind == "i" and b.bits == 32 and aval.dtype.itemsize == 8:
            raise lanes.TooNarrow  # A constant that fits may have a sum that does not.
        values[kind] += result.ravel().tolist()
    return Translation(*b.finish(reducer, int(keep), int(silent), values["r"], values["i"]))


def _constant(b: Builder, value: Any, dtype: Any) -> np.ndarray:
    kind, array = kind_of(dtype), np.asarray(value)
    if kind == "i" and b.bits == 32 and (array != array.astype(np.int32).astype(np.int64)).any():
        raise lanes.TooNarrow
    return b.map(
        functools.partial(b.constant, kind), array.astype(np.float64) if kind == "r" else array
    )


def _run(b: Builder, function: Any, *arguments: np.ndarray) -> list[np.ndarray]:
    jaxpr, constants = compat.opened(function)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    pairs = zip(jaxpr.constvars, constants, strict=True)
    values |= {v: _constant(b, constant, v.aval.dtype) for v, constant in pairs}

    def read(v: Any) -> np.ndarray:
        dtype = v.aval.dtype
        return _constant(b, v.val, dtype) if isinstance(v, compat.Literal) else values[v]

    # A derivative often leaves the value behind, and that need not be supported.
    for equation in compat.needed(jaxpr.eqns, jaxpr.outvars)[0]:
        name = equation.primitive.name
        try:
            rule = _rule_of(name)
            if any(math.prod(v.aval.shape) > steps.MOST_STEPS for v in equation.outvars):
                raise Unsupported(f"it makes an array of over {steps.MOST_STEPS} elements")
            operands = [*map(read, equation.invars)]
            lanes.require_readable(b, equation, operands)
            results = rule(b, equation, *operands)
            if name in arithmetic.INEXACT and _is_half(dtype := equation.outvars[0].aval.dtype):
                results = b.map(functools.partial(rounding.to_dtype, b, dtype), results)
        except Unsupported as error:  # The innermost of the user's lines that JAX knows.
            if len(error.args) == 1 and (line := compat.users_line(equation)):
                error.args += (line,)
            raise
        several = equation.primitive.multiple_results
        for v, result in zip(equation.outvars, results if several else [results], strict=True):
            values[v] = np.broadcast_to(result, v.aval.shape)
            if not several:
                lanes.require_room(b, v.aval.dtype, values[v])
    return [*map(read, jaxpr.outvars)]


def _is_half(dtype: Any) -> bool:
    return kind_of(dtype) == "r" and dtype.itemsize < 4


def _call(
    b: Builder, _: Any, *arguments: np.ndarray, jaxpr: Any = None, call_jaxpr: Any = None
) -> Any:
    return _run(b, jaxpr or call_jaxpr, *arguments)


def _expanded(b: Builder, equation: Any, function: Callable[..., Any], arguments: Any) -> list[Any]:
    """A primitive that is taken as a function of simpler ones."""
    types = [compat.plain_type(v.aval.shape, v.aval.dtype) for v in equation.invars]
    with compat.off_the_mesh():
        return _run(b, jax.make_jaxpr(function)(*types), *arguments)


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
    if int(index) in b.known:
        return _run(b, branches[min(max(b.known[int(index)], 0), len(branches) - 1)], *arguments)
    cases = zip(*(_run(b, branch, *arguments) for branch in branches), strict=True)
    pairs = zip(equation.outvars, cases, strict=True)
    return [arithmetic.switch(b, v.aval.dtype, index, case) for v, case in pairs]


def _scan(
    b: Builder, equation: Any, *arguments: Any, jaxpr: Any, length: int, reverse: bool
) -> Any:
    # What is scanned over has one more dimension outside than inside.
    fixed = sum(a.ndim == aval.ndim for a, aval in zip(arguments, jaxpr.in_avals, strict=True))
    pairs = zip(equation.outvars, jaxpr.out_avals, strict=True)
    carried = sum(v.aval.ndim == aval.ndim for v, aval in pairs)
    if length > steps.MOST_STEPS:
        raise Unsupported(f"it has a loop of {length} rounds")
    constants, carry = arguments[: fixed - carried], arguments[fixed - carried : fixed]
    stacked = [np.empty(v.aval.shape, np.int64) for v in equation.outvars[carried:]]
    for i in range(length)[:: -1 if reverse else 1]:
        results = _run(b, jaxpr, *constants, *carry, *(a[i, ...] for a in arguments[fixed:]))
        carry = tuple(results[:carried])
        for all_rounds, result in zip(stacked, results[carried:], strict=True):
            all_rounds[i] = result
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
        return int(_run(b, update_jaxpr, np.asarray(old), np.asarray(update))[0])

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
