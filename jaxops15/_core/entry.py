"""What every public function does first: it takes arrays as people have them.

This must happen ahead of `jit`, whose cache looks at neither a byte order nor a mask.
"""

import functools
import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Types whose values need nothing done to them. Those of JAX's arrays and tracers join as they come.
_READY: set[type] = {type(None), bool, int, float, complex}

# What a jitted function has, and keeps.
JIT_METHODS = "lower", "trace", "eval_shape", "clear_cache"

_MASK_REMEDIES = {
    True: "Pass its .data, and the valid entries or rows as where=.",
    False: "Drop the masked entries or fill them; knn, the kernel sums and the loss take where=.",
}


def public(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Passes the arguments that are annotated `ArrayLike` through `from_host`."""
    parameters = inspect.signature(function).parameters
    names = [k for k, p in parameters.items() if p.annotation in (ArrayLike, ArrayLike | None)]
    return taking_arrays(function, names, takes_where="where" in parameters)


def taking_arrays(
    function: Callable[_P, _R], names: Iterable[str], takes_where: bool = False
) -> Callable[_P, _R]:
    """The same for the arguments `names`. Those that go by position must come first."""
    names, label = tuple(names), function.__name__
    kinds = {k: p.kind for k, p in inspect.signature(function).parameters.items()}
    count = sum(kinds.get(k) != inspect.Parameter.KEYWORD_ONLY for k in names)

    convert = functools.partial(from_host, label, takes_where=takes_where)

    def entry(*args: Any, **kwargs: Any) -> Any:
        for value in args[:count]:
            if type(value) not in _READY:
                args = (*map(convert, names, args[:count]), *args[count:])
                break
        for name, value in kwargs.items():
            if type(value) not in _READY and name in names:
                kwargs[name] = convert(name, value)
        return function(*args, **kwargs)

    functools.update_wrapper(entry, function, updated=())
    for method in JIT_METHODS:
        if hasattr(function, method):
            setattr(entry, method, getattr(function, method))
    return entry


def from_host(function: str, name: str, value: Any, takes_where: bool = False) -> Any:
    """A value that `jit` reads rightly, from a NumPy array or anything that offers one."""
    if isinstance(value, jax.Array):
        _READY.add(type(value))
    if type(value) in _READY or isinstance(value, int | float | complex):
        return value
    if hasattr(value, "__jax_array__"):
        return jnp.asarray(value)
    if not hasattr(value, "__array__"):
        raise not_an_array(function, name, value)
    if np.ma.is_masked(value):
        raise TypeError(
            f"{function}: {name} is a masked array, and JAX would ignore its mask. "
            + _MASK_REMEDIES[takes_where]
        )
    array = value.data if isinstance(value, np.ma.MaskedArray) else np.asanyarray(value)
    if array.dtype.kind in "OSUMm" or array.dtype.fields:
        raise TypeError(
            f"{function}: {name} must hold numbers, not {array.dtype}. Select the numeric columns, "
            "or convert it with astype."
        )
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind in "iu":
        _require_unwrapped(function, name, array)
    return array


def warn(message: str) -> None:
    """At the line that called the public function."""
    modules = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    ours = itertools.takewhile(lambda name: name.startswith("jaxops15."), modules)
    warnings.warn(message, stacklevel=len([*ours]) + 1)


def not_an_array(function: str, name: str, value: Any) -> TypeError:
    return TypeError(
        f"{function}: {name} must be an array or a scalar, not {type(value).__name__}. "
        "Convert it with jnp.asarray."
    )


def _require_unwrapped(function: str, name: str, array: np.ndarray) -> None:
    narrow = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    if narrow.dtype == array.dtype or not array.size:
        return
    for extreme in (int(array.max()), int(array.min())):
        if not narrow.min <= extreme <= narrow.max:
            raise ValueError(
                f"{function}: {name} holds {extreme}, which would wrap around as {narrow.dtype}. "
                "Set jax_enable_x64, or subtract an offset first."
            )
