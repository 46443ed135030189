"""From a jaxpr to scalar steps. Its small arrays, its branches and its loops are all unrolled."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops15._core import compat
from jaxops15._core.kernel import KERNELS
from jaxops15._jit import arithmetic, indexing, steps
from jaxops15._jit.arithmetic import kind_of
from jaxops15._jit.builder import Builder, Unsupported

# They tell JAX something, and change no value.
_IDENTITIES = (
    "copy",
    "stop_gradient",
    "optimization_barrier",
    "name",
    "device_put",
    "reshard",
    "sharding_constraint",
    "pvary",
)
# They call one jaxpr. A custom rule has done its work by the time that a formula is compiled.
_CALLS = (
    "jit",
    "closed_call",
    "eval_jaxpr",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)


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


class _NeedsWideLanes(Exception):
    pass


def translate(jaxpr: Any, inputs: Sequence[str | None], reducer: str) -> Translation:
    """Its arguments come from `inputs`, and its results are `keep`, `silent` and the values.

    It must not read an argument whose input is None. Raises Unsupported.
    """
    try:
        return _translate(Builder(False), jaxpr, inputs, reducer)
    except _NeedsWideLanes:
        return _translate(Builder(True), jaxpr, inputs, reducer)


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
        _require_room(b, aval.dtype, arguments[-1])

    keep, silent, *results = _run(b, jaxpr, *arguments)
    values: dict[str, list[int]] = {"r": [], "i": []}
    for aval, result in zip(jaxpr.out_avals[2:], results, strict=True):
        kind = kind_of(aval.dtype)
        if kind == "i" and reducer != "sum":  # They are ordered as reals, which must hold them.
            if aval.dtype.itemsize == 8:
                raise Unsupported("it orders 64-bit integers")
            _require_room(b, np.float64, result)
            kind, result = "r", b.each("to_real", result)
        elif kind == "i" and b.bits == 32 and aval.dtype.itemsize == 8:
            raise _NeedsWideLanes  # A constant that fits may have a sum that does not.
        values[kind] += result.ravel().tolist()
    return Translation(*b.finish(reducer, int(keep), int(silent), values["r"], values["i"]))


def _require_room(b: Builder, dtype: Any, numbers: np.ndarray) -> None:
    """Under x64, many a constant is wide though all that is computed is not."""
    if b.bits == 64 or (np.dtype(dtype).itemsize < 8 and dtype != np.uint32):
        return
    least = 0 if np.dtype(dtype).kind == "u" else -np.inf
    if b.wrapped or any(i not in b.known or b.known[i] < least for i in numbers.flat):
        raise _NeedsWideLanes


def _constant(b: Builder, value: Any, dtype: Any) -> np.ndarray:
    kind, array = kind_of(dtype), np.asarray(value)
    if kind == "i" and b.bits == 32 and (array != array.astype(np.int32).astype(np.int64)).any():
        raise _NeedsWideLanes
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
            if (rule := _RULES.get(name) or _of_kernel(name)) is None:
                raise Unsupported(f"it uses {name}")
            if any(math.prod(v.aval.shape) > steps.MOST_STEPS for v in equation.outvars):
                raise Unsupported(f"it makes an array of over {steps.MOST_STEPS} elements")
            results = rule(b, equation, *map(read, equation.invars), **equation.params)
        except Unsupported as error:  # The innermost of the user's lines that JAX knows.
            if len(error.args) == 1 and (line := compat.users_line(equation)):
                error.args += (line,)
            raise
        several = equation.primitive.multiple_results
        for v, result in zip(equation.outvars, results if several else [results], strict=True):
            values[v] = np.broadcast_to(result, v.aval.shape)
            if not several:
                _require_room(b, v.aval.dtype, values[v])
    return [*map(read, jaxpr.outvars)]


def _call(b: Builder, _: Any, *arguments: np.ndarray, **params: Any) -> list[np.ndarray]:
    return _run(b, params.get("jaxpr") or params["call_jaxpr"], *arguments)


def _of_kernel(name: str) -> Callable[..., Any] | None:
    """One of our own kernels is taken as its reference."""
    kernel = next((k for k in KERNELS.values() if k.primitive.name == name), None)

    def rule(b: Builder, equation: Any, *arguments: np.ndarray, call: Any) -> Any:
        assert kernel
        types = [compat.plain_type(v.aval.shape, v.aval.dtype) for v in equation.invars]
        with jax.enable_x64(call.needs_x64), compat.off_the_mesh():
            jaxpr = jax.make_jaxpr(functools.partial(kernel.reference, call=call))(*types)
        return kernel.signature.pack(_run(b, jaxpr, *arguments))

    return kernel and rule


def _cond(
    b: Builder, equation: Any, index: Any, *arguments: Any, branches: Any, **params: Any
) -> Any:
    if params.get("branches_platforms"):
        raise Unsupported("it depends on the platform")
    cases = zip(*(_run(b, branch, *arguments) for branch in branches), strict=True)
    pairs = zip(equation.outvars, cases, strict=True)
    return [arithmetic.switch(b, v.aval.dtype, index, case) for v, case in pairs]


def _scan(
    b: Builder, equation: Any, *arguments: Any, jaxpr: Any, length: int, reverse: bool, **_: Any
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


def _while(*_: Any, **__: Any) -> Any:
    raise Unsupported("it has a loop whose length is not static")


def _identity(_: Builder, equation: Any, *arguments: np.ndarray, **__: Any) -> Any:
    return arguments if equation.primitive.multiple_results else arguments[0]


def _empty(b: Builder, equation: Any, **_: Any) -> int:
    return b.constant(kind_of(equation.outvars[0].aval.dtype), 0)


_RULES: dict[str, Callable[..., Any]] = {
    **arithmetic.RULES,
    **indexing.RULES,
    **dict.fromkeys(_IDENTITIES, _identity),
    **dict.fromkeys(_CALLS, _call),
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    **dict.fromkeys(["empty", "empty2"], _empty),
}
