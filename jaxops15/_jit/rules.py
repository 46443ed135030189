"""How a primitive becomes steps, and which of its parameters that takes into account."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops15._jit.builder import Builder, Unsupported


@dataclasses.dataclass(frozen=True)
class Rule:
    """It declines a parameter that it does not name, since that may change the result.

    Attributes:
        apply: `apply(builder, equation, *arrays, **parameters)`. It gets those of the parameters
            that it names as keyword-only arguments.
        idle: The names of those that change no value, or say only what the result's type says.
    """

    apply: Callable[..., Any]
    idle: str = ""

    @functools.cached_property
    def _read(self) -> set[str]:
        parameters = inspect.signature(self.apply).parameters.values()
        return {p.name for p in parameters if p.kind == p.KEYWORD_ONLY}

    def __call__(self, b: Builder, equation: Any, *arrays: np.ndarray) -> Any:
        for name in sorted(equation.params.keys() - self._read - {*self.idle.split()}):
            raise declined(equation, name)
        read = {k: value for k, value in equation.params.items() if k in self._read}
        return self.apply(b, equation, *arrays, **read)


def declined(equation: Any, parameter: str) -> Unsupported:
    return Unsupported(f"it uses {equation.primitive.name} with this value of {parameter}")
