"""The rows for cdist."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.spatial.distance
from jax import Array

import jaxops15
from benchmarks import data
from benchmarks.case import OURS, Case, Contender, Limit, worst

# Errors are taken over this many of x1's rows, in the first batch, against all of x2's.
_CHECKED_ROWS = 64


def _broadcast(x: Array, y: Array, p: float) -> Array:
    return jnp.linalg.norm(x[..., :, None, :] - y[..., None, :, :], p, axis=-1)


def _expansion(x: Array, y: Array, precision: str) -> Array:
    dots = jnp.matmul(x, y.mT, precision=precision)
    squares = (x * x).sum(-1)[..., :, None] + (y * y).sum(-1)[..., None, :] - 2 * dots
    return jnp.sqrt(jnp.maximum(squares, 1e-30))


def _torch(x: Any, y: Any, p: float) -> Any:
    import torch

    return torch.cdist(x, y, p)


def _scipy(x: np.ndarray, y: np.ndarray, p: float) -> np.ndarray:
    return scipy.spatial.distance.cdist(x, y, "minkowski", p=p)


def _contenders(p: float, gpu: bool, batched: bool, gradients: bool) -> dict[str, Contender]:
    functions: dict[str, Callable[..., Array]] = {
        OURS: lambda x, y: jaxops15.cdist(x, y, p),
        "JAX broadcast": lambda x, y: _broadcast(x, y, p),
    }
    if p == 2:  # On a CPU, every precision is float32.
        functions["JAX matmul"] = lambda x, y: _expansion(x, y, "highest")
        if gpu:
            functions["JAX matmul TF32"] = lambda x, y: _expansion(x, y, "default")

    def in_jax(f: Callable[..., Array], x: Array, y: Array, g: Array) -> Any:
        distances, pullback = jax.vjp(f, x, y)
        return *pullback(g), distances

    def in_torch(x: Any, y: Any, g: Any) -> Any:
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        (distances := _torch(x, y, p)).backward(g)
        return x.grad, y.grad, distances

    contenders = {
        name: Contender("jax", jax.jit(functools.partial(in_jax, f) if gradients else f))
        for name, f in functions.items()
    }
    contenders["PyTorch"] = Contender(
        "torch", in_torch if gradients else functools.partial(_torch, p=p)
    )
    if not (gpu or batched or gradients):
        contenders["SciPy"] = Contender("numpy", lambda x, y: _scipy(x, y, p))
    return contenders


def _error(x: np.ndarray, y: np.ndarray, g: Any = None, *, p: float) -> Callable[[Any], float]:
    def first(a: np.ndarray) -> np.ndarray:
        return a[(0,) * (a.ndim - 2)]

    x, y = first(x)[:_CHECKED_ROWS].astype(np.float64), first(y).astype(np.float64)
    distances = _scipy(x, y, p)
    if g is None:
        return lambda result: worst(first(result)[:_CHECKED_ROWS], distances)

    # As in the accuracy promise: relative to the summed lengths of a row's terms.
    expected, scale = np.empty_like(x), np.empty((len(x), 1))
    for i, row in enumerate(x):
        directions = (row - y) / np.where(distances[i] == 0, 1, distances[i])[:, None]
        terms = first(g)[i, :, None] * np.sign(directions) * np.abs(directions) ** (p - 1)
        expected[i], scale[i] = terms.sum(0), np.linalg.norm(terms, axis=1).sum()
    return lambda result: worst(first(result[0])[:_CHECKED_ROWS], expected, scale)


def _case(
    gpu: bool,
    label: str,
    n: int,
    m: int,
    d: int,
    target: float | None = None,
    *,
    p: float = 2,
    points: data.Points = data.gaussian,
    batches: tuple[int, int] = (1, 1),
    same: bool = False,
    dtype: str = "float32",
    gradients: bool = False,
) -> Case:
    batched = max(batches) > 1

    def inputs() -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        x, y = np.split(points(rng, batches[0] * n + batches[1] * m, d), [batches[0] * n])
        arrays = [x.reshape(-1, n, d), (x if same else y).reshape(-1, m, d)]
        if gradients:
            arrays.append(rng.standard_normal((max(batches), n, m), np.float32))
        return [(a if len(a) > 1 else a[0]).astype(jnp.dtype(dtype)) for a in arrays]

    values = max(batches) * n * m + (batches[0] * n + batches[1] * m) * d
    passes = 3 if gradients else 1
    size = f"{max(batches)} x " * batched + f"{n} x {m} x {d}"
    return Case(
        ", ".join(filter(None, ["cdist" + " + gradients" * gradients + f" {size}", label])),
        inputs,
        _contenders(p, gpu, batched, gradients),
        functools.partial(_error, p=p),
        Limit(passes * values * jnp.dtype(dtype).itemsize // 2, passes if d >= 32 else 0),
        target,
    )


def cases(gpu: bool) -> Iterator[Case]:
    n = 8192 if gpu else 2048
    case = functools.partial(_case, gpu)

    def aim(on_cpu: float | None) -> float | None:
        return None if gpu else on_cpu  # The GPU's targets are against particular peers.

    for d, target in ((3, 2), (32, None), (128, 1.5), (768, 1.2)):
        yield case("", n, n, d, aim(target))
    for p, target in ((1, 4), (3, 4), (math.inf, 4), (2.5, None)):
        yield case(f"p = {p}", n, n, 128, aim(target), p=p)
    yield case("", n, n, 128, aim(1.5), gradients=True)
    yield case("p = 1", n, n, 128, aim(6), p=1, gradients=True)
    yield case("photo patches", n, n, 128, points=data.patches, gradients=True)
    yield case("", n, n, 3, gradients=True)

    yield case("photo patches", n, n, 128, aim(1.1), points=data.patches)
    yield case("random walks", n, n, 128, aim(1.1), points=data.walks)
    for label, points in {
        "2 clusters": data.clusters(2),
        "100 clusters": data.clusters(100),
        "10 distinct rows": data.clusters(10, spread=0),
        "a plane": data.plane,
        "offset 1000": data.offset,
    }.items():
        yield case(label, n, n, 128, points=points)
    yield case("cdist(X, X)", n, n, 128, same=True)

    for shape in (
        (1, 10**6, 128),
        (10**6, 1, 3),
        (10**6, 8, 16),
        (16, 16, 100_000),
        (1999, 2053, 127),
    ):
        yield case("", *shape)
    yield case("", 1, 10**6, 32, gradients=True)
    yield case("", 1024, 1024, 64, batches=(64, 64))
    yield case("", 8, 8, 16, batches=(20_000, 20_000))
    yield case("x2 shared", 4, 8192, 128, batches=(256, 1))
    yield case("x1 shared", 8192, 4, 128, batches=(1, 256))
    for dtype in ("float16", "bfloat16", "float64"):
        yield case(dtype, n, n, 128, dtype=dtype)
