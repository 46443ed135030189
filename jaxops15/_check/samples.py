"""The rows of a result that are compared, and formulas for them in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

# All pairs are computed, and those of this many rows are compared.
COMPARED_ROWS = 16

Formula = Callable[[np.ndarray, np.ndarray], np.ndarray]


def some(a: Any) -> Any:
    """Rows from the first to the last."""
    return a[np.linspace(0, len(a) - 1, COMPARED_ROWS).astype(np.int32)]


def norm(x: np.ndarray, y: np.ndarray, p: float = 2) -> np.ndarray:
    return np.linalg.norm(x - y, p, axis=-1)


def matrix(x: np.ndarray, y: np.ndarray, formula: Formula = norm) -> np.ndarray:
    return np.stack([formula(row, y) for row in some(x)])


def nearest_images(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """In a box of length 1."""
    return norm(x - y, np.round(x - y))


def on_a_grid(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Their differences are exact, so no rounding decides what is within a radius."""
    return (rng.integers(64, size=(rows, 3)) / 64).astype(np.float32)
