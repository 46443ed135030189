"""The paths of knn: the direct tile, its parts, and the tensor filter."""

import exact
import jax
import numpy as np
import pytest
import scipy.spatial.distance as scipy_distance
from paths import (
    gpu,
    points,
    target,
    tiles,
    traced,
)

from jaxops15 import knn

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.arithmetic]
FILTER = ["HalvesBounds", "RankGroups"]


def search(x, y, k, scratch, mask=None, excluded=None, metric="euclidean", indices="int32"):
    """Calls the handler with that many bytes of scratch. Returns the result and the kernels."""
    batch, n = np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2]
    mask = np.ones(y.shape[:-1], bool) if mask is None else mask
    excluded = np.full(x.shape[:-1], -1) if excluded is None else excluded
    shapes = ((*batch, n, k), x.dtype), ((*batch, n, k), indices), ((scratch,), "u1")
    run = jax.ffi.ffi_call(target("knn"), [jax.ShapeDtypeStruct(*s) for s in shapes])
    found, ran = traced(lambda: run(x, y, mask, excluded, metric=metric, p=np.float64(2))[:2])
    return [np.asarray(a) for a in found], tiles(ran)


def assert_nearest(found, matrix, ties_are_exact=False):
    distances, indices = map(np.asarray, found)
    order = np.argsort(matrix, kind="stable")[..., : indices.shape[-1]]
    exact.assert_within(distances, np.take_along_axis(matrix, order, -1), 1e-5)
    exact.assert_within(distances, np.take_along_axis(matrix, indices, -1), 1e-5)
    assert (np.diff(np.sort(indices)) > 0).all()
    if ties_are_exact:
        np.testing.assert_array_equal(indices, order)


@pytest.mark.parametrize(
    ("n", "m", "k", "multiprocessors", "merges"),
    [(130, 300, 3, 1, 0), (2, 1400, 40, 2, 1), (1, 9000, 3, 40, 2), (3, 200, 200, 8, 0)],
)
def test_few_queries_cut_the_points_into_parts(n, m, k, multiprocessors, merges, wide_dtype, rng):
    x, y = (rng.integers(0, 9, (rows, 2)).astype(wide_dtype) for rows in (n, m))
    with gpu(multiprocessors=multiprocessors, reverse=wide_dtype == "float32"):
        found, ran = traced(lambda: knn(x, y, k, p=1))
    assert ran == ["DirectTile"] + ["MergeNearest"] * merges
    assert_nearest(found, scipy_distance.cdist(x, y, "cityblock"), ties_are_exact=True)


@pytest.mark.parametrize(
    ("scratch", "path"),
    [
        (0, ["DirectTile"]),
        (7, ["DirectTile"]),
        (2500, ["DirectTile", "MergeNearest"]),
        (400_000, FILTER * 2),
        (600_000, FILTER),
    ],
)
def test_any_scratch_will_do(scratch, path, rng):
    """Small integers tie. Some points are masked, and each query leaves out its nearest."""
    x, y = (np.float32(rng.integers(0, 3, (2, rows, 30))) for rows in (33, 1100))
    mask = rng.random((2, 1100)) < 0.9
    y[~mask] = np.nan
    matrix = np.stack(
        [scipy_distance.cdist(a, b, "sqeuclidean") for a, b in zip(x, y, strict=True)]
    )
    matrix = np.where(mask[:, None], matrix, np.inf)
    excluded = matrix.argmin(-1)
    np.put_along_axis(matrix, excluded[..., None], np.inf, -1)
    with jax.enable_x64(), gpu(multiprocessors=2, reverse=len(path) == 2):
        found, ran = search(x, y, 2, scratch, mask, excluded, "sqeuclidean", "int64")
    assert ran == path
    assert_nearest(found, matrix, ties_are_exact=True)


@pytest.mark.parametrize(
    "kind",
    ["near duplicates", "offset", "two clusters", "duplicates", "extreme rows", "not finite"],
)
def test_the_filter_loses_no_neighbour(kind):
    x, y = points(kind, 33, 1030, 32)
    if kind == "two clusters":  # So tight that float16 halves cannot tell a cluster's rows apart.
        x, y = (np.where(np.arange(32) == 0, 100 * np.sign(a - x[0]).round(), a) for a in (x, y))
    if kind == "extreme rows":
        y[900:904] = 1.5 * x[3], 1.25 * x[3], 2 * x[4], 3 * x[4]
    with gpu(reverse=kind != "offset"):
        found, ran = traced(lambda: knn(x, y, 2))
    assert tiles(ran) == FILTER
    assert_nearest(found, scipy_distance.cdist(x, y))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cosine_neighbours_take_the_filter(dtype):
    x, y = (a.astype(jax.numpy.dtype(dtype)) for a in points("gaussian", 40, 1600, 18))
    with gpu():
        found, ran = traced(lambda: knn(x, y, 3, metric="cosine", dtype="float32"))
    assert ran[-2:] == FILTER
    assert_nearest(found, scipy_distance.cdist(np.float64(x), np.float64(y), "cosine"))


def test_the_filter_finds_more_neighbours_than_a_warp_has_lanes():
    x, y = points("gaussian", 32, 17_000, 16)
    with gpu():
        found, ran = traced(lambda: knn(x, y, 33, where=np.arange(17_000) < 900))
    assert tiles(ran) == FILTER
    assert_nearest(found, scipy_distance.cdist(x, y[:900]))


def test_the_filter_fills_up_missing_neighbours():
    x, y = points("gaussian", 33, 1030, 32)
    with gpu():
        (distances, indices), ran = search(x, y, 2, 1 << 20, mask=np.arange(1030) == 700)
    assert ran == FILTER
    np.testing.assert_array_equal(indices, [[700, 1030]] * 33)
    np.testing.assert_array_equal(distances[:, 1], np.inf)
