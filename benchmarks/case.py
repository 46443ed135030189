"""What a row of the benchmark is made of."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

OURS = "jaxops15"


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to do a case's work. `function` takes the case's arrays as `library`'s own.

    With "clock" it takes NumPy's, times the work itself, and returns the seconds.
    """

    library: Literal["jax", "torch", "numpy", "clock"]
    function: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Limit:
    """The least that the work could take: a copy of some bytes, or some matrix products."""

    copied_bytes: int = 0
    products: int = 0  # Of the case's first two arrays, as x @ y.T.


@dataclasses.dataclass(frozen=True)
class Case:
    """A row of the benchmark.

    Attributes:
        name: Words by which `--only` selects it.
        inputs: Makes the arrays.
        contenders: By name. One is OURS; those whose library is not installed are left out.
        error: Given the arrays, makes a function from a result to its worst error against float64.
        limit: What our time is a share of.
        target: The ratio to the fastest peer that we aim for, if there is one.
    """

    name: str
    inputs: Callable[[], Sequence[np.ndarray]]
    contenders: Mapping[str, Contender]
    error: Callable[..., Callable[[Any], float]]
    limit: Limit | None = None
    target: float | None = None


def worst(actual: Any, expected: np.ndarray, scale: Any = None) -> float:
    """The largest error relative to `scale` or `expected`. NaN and missed zeros are infinite."""
    error = np.abs(np.asarray(actual, np.float64) - expected)
    with np.errstate(all="ignore"):
        relative = np.where(error == 0, 0, error / np.abs(expected if scale is None else scale))
    return float(np.where(np.isnan(relative), np.inf, relative).max())
