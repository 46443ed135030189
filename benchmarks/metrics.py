"""The rows for each metric, and for pdist and paired_distances."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.spatial.distance
from jax import Array

import jaxops15
from benchmarks import data
from benchmarks.case import OURS, Case, Contender, worst

_BOOLEAN = ["dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule"]
_OTHERS = ["braycurtis", "canberra", "chebyshev", "cityblock", "correlation", "euclidean"]
_OTHERS += ["hamming", "jensenshannon", "mahalanobis", "minkowski", "seuclidean", "sqeuclidean"]
_FEATURES = 128
# Errors are taken over this many of x1's rows.
_CHECKED_ROWS = 16


def _points(n: int, metric: str) -> list[np.ndarray]:
    x = data.gaussian(np.random.default_rng(0), 2 * n, _FEATURES)
    if metric in _BOOLEAN:
        x = x > 0
    elif metric == "hamming":
        x = np.round(x)
    elif metric == "jensenshannon":
        x = np.exp(x)
    return np.split(x, 2)


def _normalised_product(x: Array, y: Array) -> Array:
    x, y = (a / jnp.linalg.norm(a, axis=-1, keepdims=True) for a in (x, y))
    return 1 - jnp.matmul(x, y.T, precision="highest")


def _torch_normalised_product(x: Any, y: Any) -> Any:
    import torch

    x, y = (torch.nn.functional.normalize(a, dim=-1) for a in (x, y))
    return torch.addmm(x.new_ones(()), x, y.T, alpha=-1)


def _metric_case(gpu: bool, n: int, metric: str, target: float | None, **options: Any) -> Case:
    def scipys(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if metric == "dot":
            return -x.astype(np.float64) @ y.T
        return scipy.spatial.distance.cdist(x, y, metric, **options)

    def error(x: np.ndarray, y: np.ndarray) -> Any:
        expected = scipys(x[:_CHECKED_ROWS], y)
        scale = np.abs(x[:_CHECKED_ROWS]) @ np.abs(y.T) if metric == "dot" else None
        return lambda result: worst(result[:_CHECKED_ROWS], expected, scale)

    ours = jax.jit(lambda x, y: jaxops15.cdist(x, y, metric=metric, **options))
    contenders = {OURS: Contender("jax", ours)}
    if metric == "cosine":
        contenders["JAX matmul"] = Contender("jax", jax.jit(_normalised_product))
        contenders["PyTorch"] = Contender("torch", _torch_normalised_product)
    elif metric == "dot":
        product = jax.jit(lambda x, y: jnp.matmul(-x, y.T, precision="highest"))
        contenders["JAX matmul"] = Contender("jax", product)
    if metric != "dot" and not gpu:
        contenders["SciPy"] = Contender("numpy", scipys)
    name = f"{metric} {n} x {n} x {_FEATURES}" + ", weighted" * ("w" in options)
    return Case(name, functools.partial(_points, n, metric), contenders, error, target=target)


def _torch_pdist(x: Any) -> Any:
    import torch

    return torch.pdist(x)


def _pdist_case(gpu: bool, n: int) -> Case:
    def error(x: np.ndarray) -> Any:
        first_row = scipy.spatial.distance.cdist(x[:1], x[1:])[0]
        return lambda result: worst(result[: n - 1], first_row)

    contenders = {
        OURS: Contender("jax", jaxops15.pdist),
        "PyTorch": Contender("torch", _torch_pdist),
    }
    if not gpu:
        contenders["SciPy"] = Contender("numpy", scipy.spatial.distance.pdist)
    return Case(f"pdist {n} x {_FEATURES}", lambda: _points(n, "")[:1], contenders, error)


def _paired_case(n: int, d: int) -> Case:
    def error(x: np.ndarray, y: np.ndarray) -> Any:
        return functools.partial(worst, expected=np.linalg.norm(x.astype(np.float64) - y, axis=1))

    contenders = {
        OURS: Contender("jax", jaxops15.paired_distances),
        "JAX": Contender("jax", jax.jit(lambda x, y: jnp.linalg.norm(x - y, axis=1))),
        "PyTorch": Contender("torch", lambda x, y: (x - y).norm(dim=1)),
    }

    def inputs() -> list[np.ndarray]:
        return np.split(data.gaussian(np.random.default_rng(0), 2 * n, d), 2)

    return Case(f"paired_distances {n} x {d}", inputs, contenders, error)


def cases(gpu: bool) -> Iterator[Case]:
    n = 8192 if gpu else 2048
    case = functools.partial(_metric_case, gpu, n)
    w = np.linspace(0.5, 2, _FEATURES, dtype=np.float32)
    parameters: dict[str, dict[str, Any]] = {
        "mahalanobis": {"VI": np.diag(w) + np.float32(0.1)},
        "minkowski": {"p": 2.5},
        "seuclidean": {"V": w},
    }
    for metric in sorted(_BOOLEAN + _OTHERS):
        yield case(metric, None if gpu else 5, **parameters.get(metric, {}))
    for metric in ("euclidean", "jaccard"):
        yield case(metric, None if gpu else 5, w=w)
    yield case("cosine", None if gpu else 1.1)
    yield case("dot", None)
    yield _pdist_case(gpu, n)
    yield _paired_case(100_000, _FEATURES)
    yield _paired_case(1_000_000, 3)
