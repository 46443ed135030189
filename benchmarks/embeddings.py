"""The rows for searching embeddings, and for k-means."""

import functools
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.spatial.distance
from jax import Array
from sklearn.cluster import KMeans

import jaxops15
from benchmarks import data
from benchmarks.case import OURS, Case, Contender, worst

_NEIGHBOURS, _CHECKED_ROWS = 10, 16
# scikit-learn's step is the difference of two fits, which leaves out its checks and copies.
_TIMED_STEPS = 4


def token_table(rng: np.random.Generator, rows: int, d: int) -> np.ndarray:
    """Rows of the 30,522 x 384 table of all-MiniLM-L6-v2, by Sentence Transformers (Apache-2.0)."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    )
    return rng.permutation(weights["embeddings.word_embeddings.weight"])[:rows, :d]


def _with_kept(
    build: Callable[[Any], Any], search: Callable[[Any, Any], Any]
) -> Callable[..., Any]:
    """Its first call, which is not timed, builds what the others search."""
    kept: list[Any] = []

    def call(queries: Any, points: Any) -> Any:
        if not kept:
            kept.append(build(points))
        return search(queries, kept[0])

    return call


def _unit(rows: Any) -> Any:
    return rows / (rows * rows).sum(1, keepdims=True) ** 0.5


def _flat_index(points: np.ndarray) -> Any:
    import faiss

    index = faiss.IndexFlatIP(points.shape[1])
    index.add(_unit(points))
    return index


def _by_faiss(queries: np.ndarray, index: Any) -> tuple[np.ndarray, np.ndarray]:
    cosines, indices = index.search(_unit(queries), _NEIGHBOURS)
    return 1 - cosines, indices


@jax.jit
def _by_product(queries: Array, units: Array) -> tuple[Array, Array]:
    products = jnp.matmul(_unit(queries), units.T, precision="highest")
    cosines, indices = jax.lax.top_k(products, _NEIGHBOURS)
    return 1 - cosines, indices


def _cosine_case(
    gpu: bool,
    n: int,
    m: int,
    d: int,
    target: float | None = None,
    *,
    indexed: bool = False,
    label: str = "",
    points: data.Points = data.gaussian,
) -> Case:
    """The peers' points are normalised ahead of time."""

    def inputs() -> list[np.ndarray]:
        return np.split(points(np.random.default_rng(0), n + m, d), [n])

    def error(x: np.ndarray, y: np.ndarray) -> Callable[[Any], float]:
        expected = np.sort(scipy.spatial.distance.cdist(x[:_CHECKED_ROWS], y, "cosine"))
        return lambda found: worst(found[0][:_CHECKED_ROWS], expected[:, :_NEIGHBOURS])

    search: Callable[..., Any] = functools.partial(jaxops15.knn, k=_NEIGHBOURS, metric="cosine")
    if indexed:
        search = _with_kept(functools.partial(jaxops15.build_index, metric="cosine"), search)
    contenders = {
        OURS: Contender("jax", search),
        "JAX matmul": Contender("jax", _with_kept(_unit, _by_product)),
    }
    if not gpu and importlib.util.find_spec("faiss"):
        contenders["Faiss"] = Contender("numpy", _with_kept(_flat_index, _by_faiss))
    name = ", ".join(filter(None, [f"cosine knn {n} x {m} x {d}", label, "index" * indexed]))
    return Case(name, inputs, contenders, error, target=target)


def _scikit_learn_step(x: np.ndarray, centres: np.ndarray) -> float:
    def fit(steps: int) -> float:
        start = time.perf_counter()
        KMeans(len(centres), init=centres, n_init=1, max_iter=steps, tol=0).fit(x)
        return time.perf_counter() - start

    return (fit(1 + _TIMED_STEPS) - fit(1)) / _TIMED_STEPS


def _k_means_case(gpu: bool, count: int) -> Case:
    """The error is the share of the points that are given another centre than their nearest."""

    def inputs() -> list[np.ndarray]:
        x = data.gaussian(np.random.default_rng(0), 10**6, 64)
        return [x, x[:count].copy()]

    def step(assign: Callable[[Array, Array], Array]) -> Contender:
        def run(x: Array, centres: Array) -> tuple[Array, Array]:
            labels = assign(x, centres)
            sizes = jnp.bincount(labels, length=count)
            return jax.ops.segment_sum(x, labels, count) / sizes[:, None], labels

        return Contender("jax", jax.jit(run))

    def by_product(x: Array, centres: Array) -> Array:
        return ((centres**2).sum(1) - 2 * jnp.matmul(x, centres.T, precision="highest")).argmin(1)

    def error(x: np.ndarray, centres: np.ndarray) -> Callable[[Any], float]:
        expected = scipy.spatial.distance.cdist(x[:10_000], centres).argmin(1)
        return lambda found: float(np.mean(found[1][:10_000] != expected))

    contenders = {
        OURS: step(lambda x, centres: jaxops15.knn(x, centres, 1).indices[:, 0]),
        "JAX matmul": step(by_product),
    }
    if not gpu:
        contenders["scikit-learn"] = Contender("clock", _scikit_learn_step)
    return Case(
        f"a k-means step, 10^6 x 64, {count} centres", inputs, contenders, error, target=1.5
    )


def cases(gpu: bool) -> Iterator[Case]:
    cosine = functools.partial(_cosine_case, gpu)
    for n, target in (1, 1), (16, 1), (1024, 1.5):
        yield cosine(n, 80_000, 512, target)
    yield cosine(1, 80_000, 512, 2.5, indexed=True)
    yield cosine(16, 80_000, 512, indexed=True)
    if all(map(importlib.util.find_spec, ("huggingface_hub", "safetensors"))):
        yield cosine(1, 29_000, 384, indexed=True, label="MiniLM's tokens", points=token_table)
        yield cosine(1024, 29_000, 384, label="MiniLM's tokens", points=token_table)
    yield _k_means_case(gpu, 16)
    yield _k_means_case(gpu, 256)
