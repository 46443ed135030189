"""A user's function, traced on one row of each side."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, compat
from jaxops15._pairs.formulas import custom_rules, parameters, refusals, structure


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """It is static under `jit`, and takes its parameters ahead of its arguments' leaves.

    Attributes:
        jaxpr: Takes the constants, the parameters, the leaves, and the `numbers`.
        constants: What it closed over that is part of its code.
        numbers: How many Python numbers it has. If any, they are its last parameter, a vector.
        results: The tree of what it returns.
        dtypes: Of those leaves, as the user's dtypes make them. Half types compute in float32.
    """

    jaxpr: Any
    constants: Sequence[Any]
    numbers: int
    results: Any
    dtypes: tuple[Any, ...]
    origin: str

    def __call__(self, closure: Sequence[Array], *leaves: Array) -> list[Array]:
        closure, numbers = (closure[:-1], [*closure[-1]]) if self.numbers else (closure, [])
        dtypes = (v.aval.dtype for v in self.jaxpr.invars[len(self.constants) :])
        given = *self.constants, *map(parameters.from_reals, dtypes, closure), *leaves, *numbers
        return [*map(jnp.asarray, compat.evaluate(self.jaxpr, (), *given))]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [v.aval.shape for v in self.jaxpr.outvars]

    def last_arguments(self, count: int) -> list[Any]:
        return [v.aval for v in self.jaxpr.invars[-count - self.numbers :][:count]]


# One for each structure, so that `jit` knows it again. Each lasts as long as `jit` keeps it.
_FUNCTIONS: weakref.WeakValueDictionary[Hashable, Function] = weakref.WeakValueDictionary()


def widened(dtype: Any) -> Any:
    return arguments.compute_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def trace(
    caller: str, name: str, f: Callable[..., Any], *rows: Any
) -> tuple[Function, list[Array]]:
    """`rows` are trees of the types of its arguments. Also returns its parameters."""
    label = f"{caller}: {name}"
    refusals.require_arguments(label, f, len(rows))
    rows = jax.tree.map(lambda a: compat.plain_type(a.shape, a.dtype), rows)
    wide = jax.tree.map(lambda a: a.update(dtype=widened(a.dtype)), rows)
    closed, results = _trace_anew(label, f, wide)
    if any(map(compat.is_of_named_axis, closed.effects)):
        with jax.disable_jit():  # Or a jitted function would hide which part names the axis.
            closed, _ = _trace_anew(label, f, wide)
    leaves, tree = jax.tree.flatten(results if rows == wide else _trace_anew(label, f, rows)[1])
    dtypes = tuple(a.dtype for a in leaves)
    refusals.require_real(label, dtypes)

    orders = 0 if compat.is_untransformed() else custom_rules.ORDERS
    jaxpr, closure = custom_rules.traced_now(closed, orders)
    outer, inner, constants = parameters.split(jaxpr, closure)
    refusals.require_no_effect(label, inner)
    is_wide = any(a.dtype == jnp.float64 for a in jax.tree.leaves(wide))
    dtype = jax.dtypes.canonicalize_dtype(float if is_wide else jnp.float32)
    inner, numbers = parameters.without_numbers(inner, dtype)

    origin = compat.definition_of(jaxpr) or type(f).__name__
    key = structure.of(inner, constants, orders), len(numbers), tree, dtypes, origin
    function = Function(inner, constants, len(numbers), tree, dtypes, origin)
    shared = [parameters.as_reals(jnp.asarray(a)) for a in compat.evaluate(outer, closure)]
    if len(numbers):
        shared.append(jax.device_put(numbers))
    return _FUNCTIONS.setdefault(key, function), shared


def _trace_anew(label: str, f: Callable[..., Any], rows: Sequence[Any]) -> tuple[Any, Any]:
    """JAX traces a function only once, though what that reads may change. So it gets a new one."""

    @functools.wraps(f, updated=())
    def anew(*given: Any) -> Any:
        return f(*given)

    with compat.off_the_mesh(), refusals.flax_variables_unchanged(label):
        return jax.make_jaxpr(anew, return_shape=True)(*rows)


def row_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape[1:], array.dtype)


def unrounded(rows: Any) -> Any:
    """A pytree of arrays in the dtypes that its function was traced for."""
    return jax.tree.map(lambda a: a.astype(widened(a.dtype)), rows)


def unbatched(shared: Any, rank: int) -> Any:
    """A pytree of arrays with so many batch dimensions of size one."""
    return jax.tree.map(functools.partial(jnp.expand_dims, axis=range(rank)), shared)
