"""The rows for trees. Every contender builds its own tree, unless the name says not."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.spatial import KDTree

import jaxops15
from benchmarks.case import OURS, Case, Contender, worst
from benchmarks.measure import cores

Function = Callable[..., Any]

_COMPARED = 2000


def cloud(m: int, clustered: bool, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if not clustered:
        return rng.random((m, 3), np.float32)
    centres, widths = rng.random((100, 3)), 10 ** rng.uniform(-3, -1.5, (100, 1))
    own = rng.integers(100, size=m)
    return (centres[own] + widths[own] * rng.standard_normal((m, 3))).astype(np.float32)


def _scipy(points: np.ndarray) -> Function:
    tree = KDTree(points, balanced_tree=False, compact_nodes=False)
    return lambda queries, k: tree.query(queries, k, workers=-1)


def _pykdtree(points: np.ndarray) -> Function:
    return importlib.import_module("pykdtree.kdtree").KDTree(points).query


def _nanoflann(points: np.ndarray) -> Function:
    tree = importlib.import_module("pynanoflann").KDTree()
    tree.fit(points)
    return lambda queries, k: tree.kneighbors(queries, k, n_jobs=cores())


_TREES = {"SciPy": ("scipy", _scipy), "pykdtree": ("pykdtree", _pykdtree)}
_TREES["nanoflann"] = "pynanoflann", _nanoflann


def _nearest(name: str, inputs: Function, k: int, reused: bool, target: float | None) -> Case:
    def contender(library: Any, build: Function) -> Contender:
        built = functools.cache(lambda: build(inputs()[1]))
        return Contender(library, lambda q, points: (built() if reused else build(points))(q, k))

    def ours(points: Any) -> Function:
        searched = jaxops15.build_tree(points) if reused else points
        return lambda queries, k: jaxops15.knn(queries, searched, k)

    def error(queries: np.ndarray, points: np.ndarray) -> Callable[[Any], float]:
        expected = _scipy(points)(queries[:_COMPARED], k)[0].ravel()
        return lambda found: worst(found[0][:_COMPARED].ravel(), expected)

    peers = {
        peer: contender("numpy", build)
        for peer, (module, build) in _TREES.items()
        if importlib.util.find_spec(module)
    }
    return Case(name, inputs, {OURS: contender("jax", ours), **peers}, error, target=target)


def cases(gpu: bool) -> Iterator[Case]:
    for power, clustered in ((6, False), (6, True), (5, False)):
        name = f"knn by tree, 16 of 10^{power} {'clustered' if clustered else 'uniform'} points"
        inputs = functools.partial(lambda *a: [cloud(*a)] * 2, 10**power, clustered)
        yield _nearest(name, inputs, 16, False, 8 if power == 6 else None)
    name = "knn by tree, 1 of 10^5 for 10^5 others, tree reused"
    yield _nearest(name, lambda: [cloud(10**5, False, seed) for seed in (1, 2)], 1, True, 3)
