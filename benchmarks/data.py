"""Point sets. Gaussian ones flatter the matmul expansion; in the others, many pairs cancel."""

from collections.abc import Callable

import numpy as np
from sklearn.datasets import load_sample_image

Points = Callable[[np.random.Generator, int, int], np.ndarray]


def gaussian(rng: np.random.Generator, rows: int, d: int) -> np.ndarray:
    return rng.standard_normal((rows, d), np.float32)


def offset(rng: np.random.Generator, rows: int, d: int) -> np.ndarray:
    return 1000 + gaussian(rng, rows, d)


def patches(rng: np.random.Generator, rows: int, d: int) -> np.ndarray:
    """Grey patches, 8 pixels high, from random places in scikit-learn's photograph of a temple."""
    grey = load_sample_image("china.jpg").mean(-1) / 255
    windows = np.lib.stride_tricks.sliding_window_view(grey, (8, d // 8))
    down, across = np.divmod(rng.choice(np.prod(windows.shape[:2]), rows, False), windows.shape[1])
    return windows[down, across].reshape(rows, d)


def walks(rng: np.random.Generator, rows: int, d: int) -> np.ndarray:
    """Each row is a random walk of d steps, as in a set of time series."""
    return gaussian(rng, rows, d).cumsum(1)


def clusters(count: int, spread: float = 0.01) -> Points:
    def points(rng: np.random.Generator, rows: int, d: int) -> np.ndarray:
        centres = gaussian(rng, count, d)[rng.integers(count, size=rows)]
        return centres + spread * gaussian(rng, rows, d)

    return points


def plane(rng: np.random.Generator, rows: int, d: int) -> np.ndarray:
    return gaussian(rng, rows, 2) @ gaussian(rng, 2, d)
