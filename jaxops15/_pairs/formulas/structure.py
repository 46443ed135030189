"""What a jaxpr computes, as a hashable value. Jaxprs with equal ones are interchangeable."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops15._core import compat
from jaxops15._pairs.formulas import custom_rules

# JAX keeps the jaxprs of jitted functions, such as its own, so most inner ones come again.
_KNOWN: weakref.WeakKeyDictionary[Any, dict[int, Hashable]] = weakref.WeakKeyDictionary()


def of(jaxpr: Any, constants: Sequence[Any], orders: int) -> Hashable:
    """It covers the custom derivatives up to this order."""
    numbers: dict[Any, int] = {}

    def defined(variables: Sequence[Any]) -> Hashable:
        for v in variables:
            numbers[v] = len(numbers)
        return tuple(v.aval for v in variables)

    def read(atoms: Sequence[Any]) -> Hashable:
        return tuple(
            (v.aval, _of_array(v.val)) if isinstance(v, compat.Literal) else numbers[v]
            for v in atoms
        )

    inputs = defined(compat.inputs_of(jaxpr))
    equations = tuple(
        (e.primitive, _of_parameters(e, orders), read(e.invars), defined(e.outvars))
        for e in jaxpr.eqns
    )
    return tuple(map(_of_array, constants)), inputs, equations, read(jaxpr.outvars)


def _of_parameters(equation: Any, orders: int) -> Hashable:
    params, derivative = {**equation.params}, None
    if custom_rules.has_rule(equation):
        params = {k: params[k] for k in ("call_jaxpr", "num_consts", "symbolic_zeros")}
        derivative = custom_rules.derivative_of(equation) if orders else None
    elif equation.primitive is custom_rules.CALL:
        derivative = params.pop("derivative")
    elif equation.primitive.name == "remat2":
        del params["policy"]  # It changes no value, and is often made anew for each call.
    return _of_value(params, orders), _of_value(derivative, orders - 1)


def _of_value(value: Any, orders: int) -> Any:
    if isinstance(value, compat.JAXPRS):
        known = _KNOWN.setdefault(value, {})
        if orders not in known:
            known[orders] = of(*compat.opened(value), orders)
        return known[orders]
    if isinstance(value, dict):
        return _of_value([*value.items()], orders)
    if isinstance(value, tuple | list):
        return type(value), *(_of_value(item, orders) for item in value)
    if isinstance(value, float | np.generic | np.ndarray | jax.Array):
        return _of_array(value)
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value


def _of_array(value: Any) -> Hashable:
    """By its bits, so that NaN equals NaN, and 0 differs from -0."""
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, _of_array(jax.random.key_data(value))
    array = np.asarray(jax.device_get(value))
    return array.dtype, array.shape, array.tobytes()
