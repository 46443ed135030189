"""Launches each compiled form of each built-in CUDA kernel, and compares it with float64.

A kernel is compiled once for each op or metric and for each compute type. Other modules test its
edges on a few of those. `tools/check ptx` names any form that no test reaches.
"""

import functools

import formulas
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial.distance as scipy_distance
import test_kernel_sums as sums
from paths import DOUBLES, HALVES, check_distances, check_gradients, gpu, points, traced
from probes import assert_trees_close
from test_cuda_neighbours import assert_nearest

import jaxops15

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.arithmetic]

TOLERANCES = {"float32": 1e-5, "float64": 1e-12}


def derivatives(function, args):
    """The value, all gradients, and a tangent."""

    def waves(a):
        return jnp.asarray(np.cos(np.arange(a.size), dtype="float32").reshape(a.shape), a.dtype)

    value, pullback = jax.vjp(function, *args)
    return value, pullback(waves(value)), jax.jvp(function, args, tuple(map(waves, args)))[1]


def check(function, plain, arrays, dtype, kernels, transform=derivatives):
    """`function` launches these kernels, and is `plain` in float64 under the transformation."""
    arrays = [np.float32(a) for a in arrays]
    with jax.enable_x64():
        expected = jax.jit(functools.partial(transform, plain))(tuple(map(np.float64, arrays)))
    with jax.enable_x64(dtype == "float64"), gpu():
        run = jax.jit(functools.partial(transform, function))
        actual, ran = traced(run, tuple(a.astype(dtype) for a in arrays))
        assert set(kernels) <= set(ran)
        expected = jax.tree.map(lambda a: np.asarray(a, dtype), expected)
        assert_trees_close(actual, expected, TOLERANCES[dtype])


def bce(reduction):
    def ours(x, y, weight, pos_weight):
        loss = jaxops15.binary_cross_entropy_with_logits
        return loss(x, y, weight, pos_weight=pos_weight, reduction=reduction)

    def plain(x, y, weight, pos_weight):
        terms = weight * (pos_weight * y * jax.nn.softplus(-x) + (1 - y) * jax.nn.softplus(x))
        return terms.mean() if reduction == "mean" else terms

    return ours, plain, [(300,)] * 4, [(5, 7), (5, 7), (5, 1), (7,)]


# Our function, the plain one, and shapes that in float32 take FlatMap and StridedMap.
MAPS = {
    "atanh": (jaxops15.atanh, jnp.arctanh, [(300,)], [()]),
    "reciprocal": (jaxops15.reciprocal, jnp.reciprocal, [(300,)], [()]),
    "addcmul": (
        jaxops15.addcmul,
        lambda a, b, c: a + b * c,
        [(), (300,), (300,)],
        [(7,), (5, 7), (5, 1)],
    ),
    "bce": bce("none"),
    "bce mean": bce("mean"),
}


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize(
    ("dtype", "flat"), [("float32", True), ("float32", False), ("float64", True)]
)
def test_maps(name, dtype, flat, rng):
    ours, plain, *shapes = MAPS[name]
    arrays = [rng.uniform(0.1, 0.9, shape) for shape in shapes[not flat]]
    check(ours, plain, arrays, dtype, ["FlatMap" if flat and dtype == "float32" else "StridedMap"])


each_dtype = pytest.mark.parametrize("dtype", TOLERANCES)
each_size = pytest.mark.parametrize(
    ("n", "m", "kernels"),
    [(54, 53, ["DirectTile", "GradientTile"]), (3, 5, ["DirectTeams", "GradientRuns"])],
    ids=["tiles", "teams"],
)
WEIGHTED = ["euclidean", "sqeuclidean", "cityblock", "minkowski", "canberra", "braycurtis"]
# A metric, its order, and whether it has weights.
SMOOTH = [
    *((metric, 2.5, False) for metric in [*WEIGHTED, "chebyshev", "dot", "jensenshannon"]),
    *(("minkowski", p, False) for p in (3, 4, 5)),
    *((metric, 2.5, True) for metric in WEIGHTED),
    ("minkowski", 0.75, True),
]


@each_dtype
@each_size
@pytest.mark.parametrize(("metric", "p", "weighted"), SMOOTH)
@pytest.mark.halved
def test_distances_and_their_derivatives(metric, p, weighted, n, m, kernels, dtype, rng):
    options = {"metric": metric, **({"p": p} if metric == "minkowski" else {})}

    def of(cdist):
        return lambda x, y, *w: cdist(x, y, **options, **dict(zip("w", w, strict=False)))

    arrays = [rng.uniform(0.2, 2, shape) for shape in [(n, 6), (m, 6), (6,)][: 2 + weighted]]
    check(of(jaxops15.cdist), of(formulas.cdist), arrays, dtype, kernels)


@each_dtype
@each_size
@pytest.mark.parametrize(
    ("metric", "kind", "weighted"),
    [
        (None, float, False),
        ("hamming", int, False),
        ("hamming", int, True),
        *((metric, bool, False) for metric in ("hamming", "jaccard", "yule")),
        ("yule", bool, True),
    ],
)
def test_counts(metric, kind, weighted, n, m, kernels, dtype, rng):
    x, y = (rng.integers(3, size=(rows, 20)).astype(kind) for rows in (n, m))
    w = {"w": rng.uniform(0.2, 2, 20).astype(dtype)} if weighted else {}
    with jax.enable_x64(dtype == "float64"), gpu():
        options = {"metric": metric} if metric else {"p": 0}
        actual, ran = traced(lambda: jaxops15.cdist(x, y, dtype=dtype, **options, **w))
    assert kernels[0] in ran
    expected = scipy_distance.cdist(x, y, metric, **w) if metric else (x[:, None] != y).sum(-1)
    assert_trees_close(np.asarray(actual), expected.astype(dtype), TOLERANCES[dtype])


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize(
    ("kind", "forward", "backward"),
    [("gaussian", "HalvesTile", HALVES), ("two clusters", "DoublesTile", DOUBLES)],
)
def test_tensor_cores(kind, forward, backward, metric, rng):
    x, y = points(kind, 128, 128, 64)
    near = np.linalg.norm(x[:, None] - y, axis=-1) < (1 if backward == DOUBLES else np.inf)
    with gpu():
        check_distances(x, y, metric, [forward])
        check_gradients(x, y, np.float32(rng.normal(size=near.shape) * near), metric, backward)


@pytest.mark.parametrize(
    ("metric", "n", "dtype", "kernels"),
    [
        ("euclidean", 32, "float32", ["HalvesBounds", "RankGroups"]),
        ("sqeuclidean", 32, "float32", ["HalvesBounds", "RankGroups"]),
        ("euclidean", 2, "float32", ["DirectTile", "MergeNearest"]),
        ("euclidean", 2, "float64", ["DirectTile", "MergeNearest"]),
    ],
)
def test_neighbours(metric, n, dtype, kernels):
    x, y = (a.astype(dtype) for a in points("gaussian", n, 1030, 32))
    with jax.enable_x64(dtype == "float64"), gpu(multiprocessors=1 if n > 2 else 2):
        found, ran = traced(lambda: jaxops15.knn(x, y, 2, metric=metric))
    assert ran[-2:] == kernels
    assert_nearest(found, scipy_distance.cdist(x, y, metric))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_squareform(dtype, rng):
    condensed = rng.integers(1, 99, 45).astype(dtype)
    with jax.enable_x64(dtype == "float64"), gpu():
        square, ran = traced(jaxops15.squareform, condensed)
    assert ran == ["Squareform"]
    np.testing.assert_array_equal(square, scipy_distance.squareform(np.float64(condensed)))


SUMMED = ["euclidean", "sqeuclidean", "cityblock", "dot"]


def check_sum(function, metric, arrays, dtype, kernels):
    def gradients(function, args):
        return sums.value_and_gradients(function)(args)

    plain = functools.partial(sums.plain, function, metric=metric)
    check(functools.partial(function, metric=metric), plain, arrays, dtype, kernels, gradients)


@pytest.mark.parametrize("metric", SUMMED)
@pytest.mark.parametrize("function", [sums.logsumexp, sums.matmul])
def test_short_sums(function, metric, rng):
    arrays = sums.sample(rng, d=3)
    check_sum(function, metric, arrays, "float32", ["ShortSum", "ShortSumGradient"])


@each_dtype
@pytest.mark.parametrize(
    ("metric", "weighted"), [*((m, False) for m in SUMMED), *((m, True) for m in SUMMED[:3])]
)
def test_tiled_sums(metric, weighted, dtype, rng):
    arrays = sums.sample(rng, weighted=weighted)
    check_sum(sums.matmul, metric, arrays, dtype, ["SumTile", "SumGradientTile"])


@each_dtype
def test_sums_in_parts(dtype, rng):
    check_sum(sums.logsumexp, "euclidean", sums.sample(rng, 3, 1100), dtype, ["MergeSums"])
