"""Splits a user's traced function into its code and its parameters, which all pairs share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core import compat

# A smaller constant array is part of the code, where its zeros and ones may cost nothing.
_MOST_IN_CODE = 64


class Split(NamedTuple):
    """A function in two stages.

    Attributes:
        outer: A jaxpr of the closure alone, which makes the parameters. It is left to JAX, and so
            may hold anything, such as a matrix's inverse.
        inner: A jaxpr of the parameters and the rows.
        constants: Of `inner`: what the function closed over that is part of its code.
    """

    outer: Any
    inner: Any
    constants: list[Any]


def split(jaxpr: Any, closure: Sequence[Any]) -> Split:
    # NumPy's integers and booleans are most often static indices, which then cost nothing.
    constants = {
        v: np.array(a)
        for v, a in zip(compat.inputs_of(jaxpr), closure, strict=False)
        if not isinstance(a, jax.Array) and jnp.isdtype(v.aval.dtype, ("integral", "bool"))
    }
    enclosed, rows = (compat.inputs_of(jaxpr)[s] for s in np.s_[: len(closure), len(closure) :])
    of_rows, shared = {*rows}, {*enclosed} - constants.keys()
    for equation in jaxpr.eqns:
        # The name of an axis means something only where the function was called.
        names_axis = any(map(compat.is_of_named_axis, equation.effects))
        if _acts(equation) or of_rows & _variables(equation.invars):
            of_rows.update(equation.outvars)
        elif names_axis or shared & _variables(equation.invars) or _makes_table(equation):
            shared.update(equation.outvars)

    def stays(equation: Any) -> bool:  # A broadcast would only multiply the parameters.
        return not shared & {*equation.outvars} or equation.primitive.name == "broadcast_in_dim"

    inner, read = compat.needed([*filter(stays, jaxpr.eqns)], jaxpr.outvars)
    parameters = [v for v in read if v in shared]
    outer, _ = compat.needed([e for e in jaxpr.eqns if not _acts(e)], parameters)
    return Split(
        compat.rewritten(jaxpr, constvars=enclosed, invars=[], eqns=outer, outvars=parameters),
        compat.rewritten(jaxpr, constvars=[*constants], invars=[*parameters, *rows], eqns=inner),
        [*constants.values()],
    )


def _makes_table(equation: Any) -> bool:
    """Such as `jnp.linspace`. As a parameter, it is computed once and indexed in constant time."""
    types = [v.aval for v in equation.outvars if jnp.issubdtype(v.aval.dtype, jnp.floating)]
    is_long = any(isinstance(a.size, int) and a.size > _MOST_IN_CODE for a in types)
    return is_long and equation.primitive.name != "broadcast_in_dim"


def _acts(equation: Any) -> bool:
    return not all(map(compat.is_of_named_axis, equation.effects))


def _variables(atoms: Sequence[Any]) -> set[Any]:
    return {v for v in atoms if not isinstance(v, compat.Literal)}


def without_numbers(jaxpr: Any, dtype: Any) -> tuple[Any, np.ndarray]:
    """Takes the Python numbers of this dtype out of a jaxpr's code, so that they may change.

    The new jaxpr takes them one by one after all other arguments.
    """
    variables: dict[float, Any] = {}

    def replaced(v: Any) -> Any:
        is_number = v.aval.dtype == dtype and not v.aval.shape and isinstance(v, compat.Literal)
        if not is_number or _simplifies(number := float(v.val)):
            return v
        return variables.setdefault(number, compat.Var(v.aval))

    equations = [e.replace(invars=[*map(replaced, e.invars)]) for e in jaxpr.eqns]
    inputs = [*compat.inputs_of(jaxpr), *variables.values()]
    rewritten = compat.rewritten(jaxpr, constvars=[], invars=inputs, eqns=equations)
    return rewritten, np.array([*variables], dtype)


def _simplifies(number: float) -> bool:
    """Whether code is faster for knowing it: as an exponent, a divisor or a neutral element."""
    is_small = abs(number) <= 4 and (2 * number).is_integer()
    return is_small or not math.isfinite(number) or abs(math.frexp(number)[0]) == 0.5


def as_reals(parameter: Array) -> Array:
    """A complex parameter gets a last dimension for its two parts, and a key for its data."""
    if jnp.issubdtype(parameter.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(parameter)
    if jnp.iscomplexobj(parameter):
        return jnp.stack([parameter.real, parameter.imag], -1)
    return parameter


def from_reals(dtype: Any, parameter: Array) -> Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(parameter, dtype=dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return jax.lax.complex(parameter[..., 0], parameter[..., 1])
    return parameter
