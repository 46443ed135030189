"""The rows for pair histograms, connected groups and farthest points. All sorting is timed."""

import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from sklearn.cluster import DBSCAN
from sklearn.metrics import pairwise_distances

import jaxops15
from benchmarks.case import OURS, Case, Contender, worst
from benchmarks.measure import cores
from benchmarks.space import cloud

Function = Callable[..., Any]

# The heights of fpsample's tree that are tried, of which the fastest counts.
_HEIGHTS = 3, 5, 6, 7, 8, 9, 10


def _installed(**peers: tuple[str, Function]) -> dict[str, Contender]:
    """Each peer is given with the module that it needs."""
    return {
        name: Contender("numpy", function)
        for name, (module, function) in peers.items()
        if importlib.util.find_spec(module)
    }


def _in_box(m: int, clustered: bool) -> list[np.ndarray]:
    x = cloud(m, clustered) % 1
    return [np.where(x < 1, x, 0), np.random.default_rng(1).uniform(0.5, 1.5, m).astype("float32")]


def _histogram(name: str, m: int, clustered: bool, edges: np.ndarray, peer: str = "") -> Case:
    """In a periodic box. With a `peer`, that is the only one."""
    weighted = "weighted" in name

    def ours(x: Any, w: Any) -> Any:
        weights = (w, w) if weighted else None
        return jaxops15.pair_histogram(x, x, edges, weights=weights, box=1.0)

    def scipy(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        tree = KDTree(x, boxsize=1, balanced_tree=False)
        return tree.count_neighbors(tree, edges, weights=w if weighted else None, cumulative=False)[
            1:
        ]

    def corrfunc(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        options = {"weights1": w, "weight_type": "pair_product"} if weighted else {}
        count = importlib.import_module("Corrfunc.theory").DD
        found = count(1, cores(), edges, *np.ascontiguousarray(x.T), boxsize=1.0, **options)
        return found["npairs"] * (found["weightavg"] if weighted else 1)

    def freud(x: np.ndarray, _: np.ndarray) -> np.ndarray:
        module = importlib.import_module("freud")
        module.parallel.set_num_threads(cores())
        rdf = module.density.RDF(len(edges) - 1, edges[-1], edges[0])
        return rdf.compute((module.Box.cube(1), x - 0.5)).bin_counts

    def error(x: np.ndarray, w: np.ndarray) -> Callable[[Any], float]:
        """Relative to the largest bin. Float32 moves some pairs across an edge."""
        expected = scipy(x, w)
        return lambda found: worst(found, expected, expected.max())

    peers: dict[str, tuple[str, Function]] = {
        "SciPy": ("scipy", scipy),
        "Corrfunc": ("Corrfunc", corrfunc),
    }
    if not weighted and np.ptp(np.diff(edges)) < 1e-6:  # It has no other bins.
        peers["freud"] = "freud", freud
    contenders = _installed(**({peer: peers[peer]} if peer else peers))
    target = 20 if peer else 1
    inputs = functools.partial(_in_box, m, clustered)
    return Case(
        f"pair_histogram, {name}",
        inputs,
        {OURS: Contender("jax", jax.jit(ours)), **contenders},
        error,
        target=target,
    )


def _wide_histogram(m: int, d: int) -> Case:
    edges = np.linspace(0, 16, 51)

    def by_matrix(x: np.ndarray) -> np.ndarray:
        return np.histogram(pairwise_distances(x), edges)[0]

    def error(x: np.ndarray) -> Callable[[Any], float]:
        expected = by_matrix(x.astype(np.float64))
        return lambda found: worst(found, expected, expected.max())

    contenders = {
        OURS: Contender("jax", jax.jit(lambda x: jaxops15.pair_histogram(x, x, edges))),
        "scikit-learn and NumPy": Contender("numpy", by_matrix),
    }
    name = f"pair_histogram, {m:,} points in {d}-d, 50 equal bins"
    return Case(name, functools.partial(_blobs, m, d), contenders, error)


def _lowest_indices(labels: np.ndarray) -> np.ndarray:
    _, firsts, groups = np.unique(labels, return_index=True, return_inverse=True)
    return firsts[groups]


def _components(name: str, inputs: Function, radius: float, target: float | None) -> Case:
    def scipy(x: np.ndarray) -> np.ndarray:
        i, j = KDTree(x, balanced_tree=False).query_pairs(radius, output_type="ndarray").T
        graph = coo_array((np.ones(len(i), bool), (i, j)), (len(x), len(x)))
        return connected_components(graph, directed=False)[1]

    def dbscan(x: np.ndarray) -> np.ndarray:
        return DBSCAN(radius, min_samples=1, n_jobs=cores()).fit_predict(x)

    peers = {"scikit-learn": dbscan} if "64-d" in name else {"SciPy": scipy}

    def error(x: np.ndarray) -> Callable[[Any], float]:
        """The share of points with another label."""
        expected = _lowest_indices(next(iter(peers.values()))(x))
        return lambda found: float((_lowest_indices(found) != expected).mean())

    ours = Contender("jax", jax.jit(lambda x: jaxops15.radius_components(x, radius)))
    contenders = {peer: Contender("numpy", function) for peer, function in peers.items()}
    return Case(
        f"radius_components, {name}", inputs, {OURS: ours, **contenders}, error, target=target
    )


def _chain(m: int) -> list[np.ndarray]:
    """Along a helix, with steps of 1 and turns that are 3 apart."""
    steps = np.random.default_rng(0).permutation(m)
    helix = 500 * np.cos(steps / 500), 500 * np.sin(steps / 500), steps / 1000
    return [np.stack(helix, 1).astype(np.float32)]


def _blobs(m: int, d: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [
        np.float32(rng.normal(size=(50, d))[rng.integers(50, size=m)] + rng.normal(0, 0.1, (m, d)))
    ]


def _farthest(name: str, inputs: Function, k: int, target: float | None) -> Case:
    def sampler(name: str, *height: int) -> tuple[str, Function]:
        def sample(x: np.ndarray) -> np.ndarray:
            return getattr(importlib.import_module("fpsample"), name)(x, k, *height, start_idx=0)

        return "fpsample", sample

    def error(x: np.ndarray) -> Callable[[Any], float]:
        """By how much any sample fell short of being the farthest from those before it."""

        def of(found: np.ndarray) -> float:
            gaps, shortfall = np.full(len(x), np.inf), 0.0
            for latest, following in itertools.pairwise(found):
                gaps = np.minimum(gaps, np.linalg.norm(np.float64(x[latest]) - x, axis=1))
                shortfall = max(shortfall, 1 - gaps[following] / gaps.max())
            return shortfall

        return of

    peers = {"fpsample": sampler("fps_sampling")}
    if "64-d" not in name:
        peers["fpsample, k-d tree"] = sampler("bucket_fps_kdtree_sampling")
        peers |= {f"fpsample, h={h}": sampler("bucket_fps_kdline_sampling", h) for h in _HEIGHTS}
    ours = Contender("jax", jax.jit(lambda x: jaxops15.farthest_points(x, k)))
    return Case(
        f"farthest_points, {name}",
        inputs,
        {OURS: ours, **_installed(**peers)},
        error,
        target=target,
    )


def cases(gpu: bool) -> Iterator[Case]:
    geometric, equal = np.geomspace(1e-4, 0.05, 21), np.linspace(1e-4, 0.05, 51)
    clustered = "200,000 clustered points"
    yield _histogram(f"{clustered}, 20 geometric bins, SciPy", 200_000, True, geometric, "SciPy")
    yield _histogram(f"{clustered}, 20 geometric bins", 200_000, True, geometric)
    yield _histogram(f"{clustered}, 20 geometric bins, weighted", 200_000, True, geometric)
    yield _histogram(f"{clustered}, 50 equal bins", 200_000, True, equal)
    yield _histogram("200,000 uniform points, 50 equal bins", 200_000, False, equal)
    yield _wide_histogram(5000, 64)

    # The linking lengths are 0.2 and 0.9 of the mean spacing, at which uniform points percolate.
    yield _components("200,000 clustered points", lambda: [cloud(200_000, True)], 0.0034, 8)
    yield _components("10^6 uniform points", lambda: [cloud(10**6, False)], 0.009, 8)
    yield _components("a shuffled chain of 10^6", functools.partial(_chain, 10**6), 1.5, 8)
    yield _components("20,000 points in 64-d", functools.partial(_blobs, 20_000, 64), 1.0, None)

    yield _farthest("512 of 4,096", lambda: [cloud(4096, False)], 512, 1.3)
    yield _farthest("4,096 of 100,000", lambda: [cloud(100_000, False)], 4096, 1.3)
    yield _farthest("512 of 20,000 in 64-d", functools.partial(_blobs, 20_000, 64), 512, None)
