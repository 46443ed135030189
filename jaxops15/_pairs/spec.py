"""The arguments of distance functions that can be checked before tracing."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops15._core import arguments
from jaxops15._pairs import catalog

# A name, or a JAX function of two rows.
Metric = str | Callable[[Array, Array], ArrayLike]


class Spec(NamedTuple):
    """The static arguments."""

    function: str
    metric: str
    p: float
    dtype: DTypeLike | None


def read_spec(
    function: str,
    metric: Any,
    p: Any,
    dtype: DTypeLike | None,
    w: Any,
    V: Any,
    VI: Any,
    estimates: bool = False,
) -> tuple[Spec, Any]:
    """Checks what can be checked before tracing. Returns the rest, and the metric's parameter."""
    if isinstance(p, str):  # SciPy's place for the metric.
        if metric is not None:
            raise TypeError(f"{function}: got two metrics, {p!r} and metric={metric!r}. Pass one.")
        metric, p = p, 2.0
    plain = type(p) is float and dtype is None and (metric is None or type(metric) is str)
    spec = _remembered(function, metric, p, None) if plain else _spec(function, metric, p, dtype)
    takes = catalog.CATALOG[spec.metric].parameter
    if w is None and V is None and VI is None:
        if takes in ("V", "VI") and not estimates:
            example = "jnp.var(x, 0, ddof=1)" if takes == "V" else "jnp.linalg.inv(jnp.cov(x.T))"
            raise ValueError(
                f"{function}: metric={metric!r} needs {takes}, such as {example}. Only cdist and "
                "pdist estimate it from the data."
            )
        return spec, None
    parameters = arguments.given(w=w, V=V, VI=VI)
    for name in parameters.keys() - {takes}:
        label = f"p={spec.p}" if metric in (None, "minkowski") else f"metric={metric!r}"
        owners = [n for n in catalog.NAMES if catalog.CATALOG[n].parameter == name]
        raise ValueError(
            f"{function}: {label} does not take {name}{f', but {takes}' if takes else ''}. "
            f"{name} is for {', '.join(owners)}."
        )
    (parameter,) = parameters.values()
    if takes != "VI" and arguments.is_at_hand(parameter) and (least := _least(parameter)) < 0:
        raise ValueError(f"{function}: {takes} must not be negative, but holds {least}.")
    return spec, parameter


def _spec(function: str, metric: Any, p: Any, dtype: DTypeLike | None) -> Spec:
    return Spec(function, *catalog.resolve(function, metric, p), dtype)


# A small eager call notices the checks, and jit finds the very same object sooner.
_remembered = functools.lru_cache(_spec)


def _least(array: Any) -> Any:
    """On the host: inside a trace, JAX would stage even the minimum of a concrete array."""
    return np.asarray(jax.device_get(array)).real.min(initial=0)
