"""The rows for data whose powers leave the range. The peer is the same call on Gaussian data."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from scipy.spatial.distance import cdist

import jaxops15
from benchmarks import data
from benchmarks.case import OURS, Case, Contender, worst

Function = Callable[..., Any]
_CHECKED_ROWS = 64


def _gaussian(rows: int = 2048) -> np.ndarray:
    return data.gaussian(np.random.default_rng(0), rows, 3)


def _case(name: str, change: Function, ours: Function, exact: Function) -> Case:
    def error(odd: np.ndarray, _: np.ndarray) -> Callable[[Any], float]:
        expected = exact(np.float64(odd[:_CHECKED_ROWS]), np.float64(odd))
        # Results below the least normal number may be flushed.
        return lambda found: worst(
            found[:_CHECKED_ROWS], expected, np.maximum(abs(expected), 1e-30)
        )

    contenders = {
        OURS: Contender("jax", jax.jit(lambda odd, _: ours(odd, odd))),
        "Gaussian data": Contender("jax", jax.jit(lambda _, plain: ours(plain, plain))),
    }

    def inputs() -> list[np.ndarray]:
        return [np.asarray(change(_gaussian()), np.float32), _gaussian()]

    return Case(f"cliff: {name}", inputs, contenders, error, target=1 / 3)


def _confident(x: np.ndarray) -> np.ndarray:
    return scipy.special.softmax(np.where(x == x.max(1, keepdims=True), 0, x - 60), 1)


def _all_neighbours() -> Case:
    m = 200_000

    def by_sorting(x: Array) -> Array:
        return -jaxops15.top_k(-jaxops15.cdist(x[:4], x), m)[0]

    def error(x: np.ndarray) -> Callable[[Any], float]:
        expected = np.sort(cdist(x[:4], x))
        return lambda found: worst(found, expected)

    contenders = {
        OURS: Contender("jax", jax.jit(lambda x: jaxops15.knn(x[:4], x, m).distances)),
        "top_k of cdist": Contender("jax", jax.jit(by_sorting)),
    }
    return Case(
        f"cliff: knn with k = m = {m}", lambda: [_gaussian(m)], contenders, error, target=1 / 3
    )


def _in_tree(name: str, change: Function, box: float | None = None) -> Case:
    """`change` makes the queries and the points from Gaussian rows."""
    rows, k = 50_000, 8

    def search(queries: Array, points: Array) -> Array:
        return jaxops15.knn(queries, points, k, method="tree", box=box).distances

    def error(queries: np.ndarray, points: np.ndarray, _: np.ndarray) -> Callable[[Any], float]:
        checked = np.flatnonzero(np.isfinite(queries).all(1))[:_CHECKED_ROWS]
        expected = np.sort(cdist(queries[checked], points))[:, :k]
        return lambda found: worst(np.asarray(found)[checked], expected)

    def inputs() -> list[np.ndarray]:
        x = _gaussian(rows)
        return [np.asarray(a, np.float32) for a in (*change(x), x)]

    contenders = {
        OURS: Contender("jax", jax.jit(lambda queries, points, _: search(queries, points))),
        "Gaussian data": Contender("jax", jax.jit(lambda *given: search(given[2], given[2]))),
    }
    return Case(f"cliff: tree knn {name}", inputs, contenders, error, target=1 / 3)


def _half(x: np.ndarray, value: float) -> np.ndarray:
    return np.where(np.arange(len(x))[:, None] % 2, x, value)


def _padded_gradient(d: int) -> Case:
    rows = 1024
    is_real = np.arange(rows) < rows // 2

    def gradient(x: Array, y: Array) -> Array:
        return jax.grad(lambda x: jnp.where(is_real, jaxops15.cdist(x, y), 0).sum())(x)

    def error(x: np.ndarray, padded: np.ndarray, _: np.ndarray) -> Callable[[Any], float]:
        ends = np.float64(x[:4, None]) - padded[is_real]
        expected = (ends / np.linalg.norm(ends, axis=-1, keepdims=True)).sum(1)
        return lambda found: worst(found[:4], expected, is_real.sum())

    def inputs() -> list[np.ndarray]:
        x, y = np.split(np.float32(data.gaussian(np.random.default_rng(0), 2 * rows, d)), 2)
        return [x, np.where(is_real[:, None], y, np.float32(np.nan)), y]

    contenders = {
        OURS: Contender("jax", jax.jit(lambda x, padded, _: gradient(x, padded))),
        "Gaussian data": Contender("jax", jax.jit(lambda x, _, plain: gradient(x, plain))),
    }
    name = f"cliff: masked gradient with NaN padding, d = {d}"
    return Case(name, inputs, contenders, error, target=1 / 3)


def cases(gpu: bool) -> Iterator[Case]:
    yield _case("cdist of confident softmax rows", _confident, jaxops15.cdist, cdist)
    yield _case(
        "kernel_logsumexp of those",
        _confident,
        functools.partial(jaxops15.kernel_logsumexp, metric="sqeuclidean"),
        lambda x, y: scipy.special.logsumexp(-cdist(x, y, "sqeuclidean"), 1),
    )
    for p, scale in ((2, 1e-25), (2, 1e30), (8, 1e-5), (50, 0.05)):
        ours, exact = (
            functools.partial(jaxops15.cdist, p=p),
            functools.partial(cdist, metric="minkowski", p=p),
        )
        yield _case(
            f"p = {p} on data times {scale:g}", functools.partial(np.multiply, scale), ours, exact
        )
    yield _case(
        "w = (1, 1, 1e-8) on zero rows",
        np.zeros_like,
        lambda x, y: jaxops15.cdist(x, y, w=jnp.array([1, 1, 1e-8])),
        cdist,
    )
    yield _all_neighbours()
    yield from map(_padded_gradient, (16, 768))
    for value in (np.inf, np.nan, 1e22):
        yield _in_tree(f"with half the queries {value:g}", lambda x, v=value: (_half(x, v), x))
    yield _in_tree("with half of all rows inf", lambda x: [_half(x, np.inf)] * 2)
    yield _in_tree("in a box with half the queries nan", lambda x: (_half(x, np.nan), x), 20.0)
    for scale in (1e-22, 1e22):
        yield _in_tree(f"on data times {scale:g}", lambda x, s=scale: (s * x, s * x))
