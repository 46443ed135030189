"""The rows for knn and the kernel sums."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import scipy.spatial.distance
import scipy.special
from jax import Array
from sklearn.neighbors import NearestNeighbors

import jaxops15
from benchmarks import data
from benchmarks.case import OURS, Case, Contender, worst

# Errors are taken over this many queries.
_CHECKED_ROWS = 32
# Peers that store the matrix are left out above this many pairs.
_MOST_STORED = 2**30


def _inputs(n: int, m: int, d: int, points: data.Points, channels: int = 0) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    arrays = np.split(points(rng, n + m, d).astype(np.float32), [n])
    return arrays + [rng.random((m, channels), np.float32)] * (channels > 0)


def _squares(x: Array, y: Array, by_product: bool) -> Array:
    if not by_product:
        return ((x[:, None] - y) ** 2).sum(-1)
    return (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * jnp.matmul(x, y.T, precision="highest")


def _torch_cdist(x: Any, y: Any) -> Any:
    import torch

    return torch.cdist(x, y)


def _faiss(x: np.ndarray, y: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    import faiss

    squares, indices = faiss.knn(x, y, k)
    return np.sqrt(squares), indices


def _scikit_learn(x: np.ndarray, y: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """It builds a tree for few features, and otherwise searches as the others do."""
    with joblib.parallel_config("threading"):  # In a daemon, the default would use one core.
        return NearestNeighbors(n_neighbors=k, n_jobs=-1).fit(y).kneighbors(x)


def _knn_case(
    gpu: bool,
    n: int,
    m: int,
    d: int,
    k: int,
    target: float | None = None,
    label: str = "",
    points: data.Points = data.gaussian,
) -> Case:
    def in_jax(x: Array, y: Array) -> tuple[Array, Array]:
        negated, indices = jax.lax.top_k(-_squares(x, y, True), k)
        return jnp.sqrt(jnp.maximum(-negated, 0)), indices

    def error(x: np.ndarray, y: np.ndarray) -> Callable[[Any], float]:
        expected = np.sort(scipy.spatial.distance.cdist(x[:_CHECKED_ROWS], y))[:, :k]
        return lambda found: worst(found[0][:_CHECKED_ROWS], expected)

    contenders = {
        OURS: Contender("jax", functools.partial(jaxops15.knn, k=k)),
        "JAX matmul": Contender("jax", jax.jit(in_jax)),
        "PyTorch": Contender(
            "torch", lambda x, y: tuple(_torch_cdist(x, y).topk(k, largest=False))
        ),
    }
    if not gpu:
        contenders["scikit-learn"] = Contender("numpy", functools.partial(_scikit_learn, k=k))
    if not gpu and importlib.util.find_spec("faiss"):
        contenders["Faiss"] = Contender("numpy", functools.partial(_faiss, k=k))
    name = ", ".join(filter(None, [f"knn {n} x {m} x {d}", f"k = {k}", label]))
    return Case(name, functools.partial(_inputs, n, m, d, points), contenders, error, target=target)


def _few_centres() -> Case:
    def plain(x: Array, y: Array) -> Array:
        return jnp.argmin(sum((x[:, c, None] - y[:, c]) ** 2 for c in range(3)), 1)

    def error(x: np.ndarray, y: np.ndarray) -> Callable[[Any], float]:
        expected = scipy.spatial.distance.cdist(x, y).argmin(1)
        return lambda found: float(np.mean(found != expected))

    contenders = {
        OURS: Contender("jax", jax.jit(lambda x, y: jaxops15.knn(x, y, 1).indices[:, 0])),
        "JAX argmin": Contender("jax", jax.jit(plain)),
    }
    inputs = functools.partial(_inputs, 270_000, 6, 3, data.gaussian)
    return Case("knn 270000 x 6 x 3, k = 1", inputs, contenders, error, target=0.9)


def _sum_case(
    n: int,
    d: int,
    target: float | None = None,
    *,
    channels: int = 0,
    gradients: bool = False,
    dot: bool = False,
) -> Case:
    """The RBF kernel's logsumexp, or with `channels` its normalised product.

    With `dot`, the logits are scaled products, as in a contrastive loss.
    """
    metric, scale = ("dot", d**-0.5) if dot else ("sqeuclidean", 3 / d)

    def ours(x: Array, y: Array, *v: Array) -> Array:
        if v:
            return jaxops15.kernel_matmul(x, y, *v, scale=scale, normalize=True, metric=metric)
        return jaxops15.kernel_logsumexp(x, y, scale=scale, metric=metric)

    def plain(by_product: bool, x: Array, y: Array, *v: Array) -> Array:
        logits = scale * (
            jnp.matmul(x, y.T, precision="highest") if dot else -_squares(x, y, by_product)
        )
        return (
            jnp.matmul(jax.nn.softmax(logits), *v, precision="highest")
            if v
            else jax.nn.logsumexp(logits, 1)
        )

    def timed(function: Callable[..., Array]) -> Contender:
        def with_gradients(*arrays: Array) -> Any:
            result, pullback = jax.vjp(function, *arrays)
            return result, pullback(jnp.cos(result))

        return Contender(
            "jax", jax.jit(with_gradients if gradients else lambda *a: (function(*a),))
        )

    def error(x: np.ndarray, y: np.ndarray, *v: np.ndarray) -> Callable[[Any], float]:
        x = x[:_CHECKED_ROWS].astype(np.float64)
        logits = scale * (x @ y.T if dot else -scipy.spatial.distance.cdist(x, y, metric))
        expected = (
            scipy.special.softmax(logits, 1) @ v[0] if v else scipy.special.logsumexp(logits, 1)
        )
        return lambda result: worst(result[0][:_CHECKED_ROWS], expected, np.abs(expected).max())

    contenders = {OURS: timed(ours)}
    if n * n <= _MOST_STORED:
        contenders["JAX matmul"] = timed(functools.partial(plain, True))
        if d < 16:
            contenders["JAX broadcast"] = timed(functools.partial(plain, False))
    name = ("kernel_matmul" if channels else "kernel_logsumexp") + " + gradients" * gradients
    name += f" {n} x {n} x {d}" + f", {channels} columns" * (channels > 0) + ", dot" * dot
    return Case(
        name,
        functools.partial(_inputs, n, n, d, data.gaussian, channels),
        contenders,
        error,
        target=target,
    )


def cases(gpu: bool) -> Iterator[Case]:
    knn = functools.partial(_knn_case, gpu)
    yield knn(4096, 65_536, 128, 16, 3 if gpu else 1.5)
    yield knn(1024, 65_536, 128, 16, label="photo patches", points=data.patches)
    yield knn(1024, 65_536, 128, 16, label="10 tight clusters", points=data.clusters(10))
    yield knn(2048, 100_000, 96, 10, 4)
    yield knn(1, 1_000_000, 128, 16)
    yield knn(8192, 8192, 3, 1)
    yield knn(1024, 16_384, 32, 1000, None if gpu else 1.5)
    yield _few_centres()

    n = 32_768 if gpu else 8192
    yield _sum_case(n, 3, 2 if gpu else 10)
    yield _sum_case(n, 3, gradients=True)
    yield _sum_case(n, 3, channels=3)
    yield _sum_case(n // 2, 64, channels=64)
    yield _sum_case(n // 2, 64, channels=64, gradients=True)
    yield _sum_case(n // 2, 512, None if gpu else 0.75, gradients=True, dot=True)
    if gpu:
        yield _sum_case(1_000_000, 3)
