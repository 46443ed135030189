"""A user's function, traced on one row of each side."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, compat


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """It is static under `jit`, and takes its parameters ahead of its arguments' leaves.

    Attributes:
        constants: What it closed over that is part of its code.
        results: The tree of what it returns.
        dtypes: Of those leaves, as the user's dtypes make them. Half types compute in float32.
    """

    jaxpr: Any
    constants: Sequence[Any]
    results: Any
    dtypes: tuple[Any, ...]
    origin: str

    def __call__(self, closure: Sequence[Array], *leaves: Array) -> list[Array]:
        return [*map(jnp.asarray, compat.evaluate(self.jaxpr, self.constants, *closure, *leaves))]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [v.aval.shape for v in self.jaxpr.outvars]


# JAX traces a function once for each type of its arguments, and so must we, or `jit` would miss.
_TRACED: weakref.WeakKeyDictionary[Any, dict] = weakref.WeakKeyDictionary()


def widened(dtype: Any) -> Any:
    return arguments.compute_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def trace(
    caller: str, name: str, f: Callable[..., Any], *rows: Any
) -> tuple[Function, list[Array]]:
    """`rows` are trees of the types of its arguments. Also returns its parameters."""
    if not callable(f):
        raise TypeError(f"{caller}: {name} must be a function, not {type(f).__name__}.")
    with compat.off_the_mesh():
        rows = jax.tree.map(lambda a: compat.plain_type(a.shape, a.dtype), rows)
        wide = jax.tree.map(lambda a: a.update(dtype=widened(a.dtype)), rows)
        closed, results = jax.make_jaxpr(f, return_shape=True)(*wide)
        leaves, tree = jax.tree.flatten(results if rows == wide else jax.eval_shape(f, *rows))
    dtypes = tuple(a.dtype for a in leaves)
    for dtype in dtypes:
        if not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
            raise TypeError(
                f"{caller}: {name} must return real numbers, not {dtype}. Return the real and "
                "imaginary parts as a tuple."
            )
    jaxpr, closure = compat.opened(closed)
    known = _TRACED.setdefault(jaxpr, {})
    if dtypes not in known:
        outer, inner, constants = _hoisted(jaxpr, closure)
        origin = compat.definition_of(jaxpr) or repr(f)
        known[dtypes] = outer, Function(inner, constants, tree, dtypes, origin)
    outer, function = known[dtypes]
    return function, [*map(jnp.asarray, compat.evaluate(outer, closure))]


def _hoisted(jaxpr: Any, closure: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
    """What depends on no row, which makes the parameters; the rest; and its constants.

    The first part is left to JAX, and so may hold anything, such as a matrix's inverse.
    """
    # NumPy's integers and booleans are most often static indices, which then cost nothing.
    constants = {
        v: a
        for v, a in zip(jaxpr.constvars, closure, strict=True)
        if not isinstance(a, jax.Array) and not jnp.issubdtype(v.aval.dtype, jnp.inexact)
    }
    of_rows, shared = {*jaxpr.invars}, {*jaxpr.constvars} - constants.keys()
    for equation in jaxpr.eqns:
        if equation.effects or of_rows & _variables(equation.invars):
            of_rows.update(equation.outvars)
        elif shared & _variables(equation.invars):
            shared.update(equation.outvars)

    def stays(equation: Any) -> bool:  # A broadcast would only multiply the parameters.
        return not shared & {*equation.outvars} or equation.primitive.name == "broadcast_in_dim"

    inner, read = compat.needed([*filter(stays, jaxpr.eqns)], jaxpr.outvars)
    parameters = [v for v in read if v in shared]
    outer, _ = compat.needed([e for e in jaxpr.eqns if not e.effects], parameters)
    return (
        compat.rewritten(jaxpr, invars=[], eqns=outer, outvars=parameters),
        compat.rewritten(
            jaxpr, constvars=[*constants], invars=[*parameters, *jaxpr.invars], eqns=inner
        ),
        [*constants.values()],
    )


def _variables(atoms: Sequence[Any]) -> set[Any]:
    return {v for v in atoms if not isinstance(v, compat.Literal)}


def row_of(array: Any, dimensions: int = 1) -> jax.ShapeDtypeStruct:
    """The type of what is left without the first dimensions."""
    return jax.ShapeDtypeStruct(array.shape[dimensions:], array.dtype)


def as_operands(rank: int, arrays: Sequence[Array], closure: Sequence[Array]) -> list[Array]:
    """Arrays with `rank` batch dimensions, and then the closure with as many."""
    expand = functools.partial(jnp.expand_dims, axis=range(rank))
    return [*(a.astype(widened(a.dtype)) for a in arrays), *map(expand, closure)]
