"""The paths of weighted metrics, cosine distances, pdist and squareform."""

import functools

import exact
import jax
import numpy as np
import pytest
import scipy.spatial.distance as scipy_distance
from paths import (
    DOUBLES,
    HALVES,
    assert_gradient_path,
    assert_path,
    exact_distances,
    gpu,
    points,
    traced,
)

from jaxops15 import cdist, paired_distances, pdist, squareform
from jaxops15._core.signature import Call
from jaxops15._pairs import kernels

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.arithmetic]


@pytest.mark.parametrize(
    ("kind", "forward", "backward"),
    [("itself", "HalvesTile", HALVES), ("two clusters", "DoublesTile", DOUBLES)],
)
def test_cosine_distances_take_the_tensor_cores(kind, forward, backward, rng):
    x, y = (a - 1000 * (kind == "two clusters") for a in points(kind))
    x, y = (a / np.linalg.norm(a, axis=1, keepdims=True) for a in (x, y))
    y[-1] = -1.001 * x[0]  # As if rounding had put it past the limit of 2.
    delta, squares = exact_distances(x, y, "sqeuclidean")
    g = np.float32(
        rng.normal(size=squares.shape) * (squares < (0.01 if backward == DOUBLES else 4))
    )
    call = Call(x.dtype, attributes=(("metric", "cosine"), ("p", 2.0)))
    with gpu(reverse=kind == "itself"):
        distances, ran = traced(lambda: kernels.distances(x, y, call=call))
        assert_path(ran, [forward])
        dx, ran = traced(lambda: kernels.grad_x1(g, x, y, distances, call=call))
        assert_gradient_path(ran, backward)
        assert forward in traced(lambda: cdist(x, y, metric="cosine"))[1]
    exact.assert_within(distances, np.minimum(squares / 2, 2), 1e-5)
    scale = (abs(g) * np.sqrt(squares)).sum(1, keepdims=True)
    exact.assert_within(dx, (g[..., None] * delta).sum(1), 1e-5, scale)


@pytest.mark.parametrize(
    ("metric", "dtype"),
    [("euclidean", "float32"), ("braycurtis", "float64"), ("yule", "float32"), ("yule", "float64")],
)
@pytest.mark.parametrize(
    ("n", "d", "path"),
    [(66, 300, ["DirectTile"]), (60, 1100, ["DirectTile", "DirectTeams"])],
    ids=["blocks", "parts"],
)
def test_weights_and_wide_states_take_the_direct_tile(n, d, path, metric, dtype, rng):
    x, y = (np.maximum(rng.normal(size=(rows, d)), 0).astype(dtype) for rows in (n, 64))
    w = rng.uniform(0, 2, d).astype(dtype)
    with jax.enable_x64(dtype == "float64"), gpu(multiprocessors=len(path), reverse=d > 300):
        distances, ran = traced(lambda: cdist(x, y, metric=metric, w=w))
    assert ran == path
    rows = (a != 0 if metric == "yule" else np.float64(a) for a in (x, y))
    exact.assert_within(distances, scipy_distance.cdist(*rows, metric, w=np.float64(w)), 1e-5)


def test_a_tiny_weight_does_not_hide_a_difference_from_the_tile():
    x, y = np.zeros((2, 64, 3), "float32")
    x[:, 1], x[5, 1], x[6, 0] = 1e-6, 0, 1e30
    w = np.float32([4, 1e-36, 0])
    with gpu():
        distances, ran = traced(lambda: cdist(x, y, w=w))
    assert ran == ["DirectTile"]
    exact.assert_within(distances, scipy_distance.cdist(x, y, w=np.float64(w)), 1e-5)


@pytest.mark.parametrize(
    ("kind", "shape", "dtype", "path", "blocks"),
    [
        ("gaussian", (2, 270, 3), "float32", ["DirectTile"], 2 * 6),
        ("gaussian", (400, 2), "bfloat16", ["DirectTile"], 10),
        ("itself", (261, 17), "float32", ["HalvesTile"], 6),
        ("two clusters", (2, 170, 33), "float32", ["DoublesTile"], 2 * 3),
        ("duplicates", (200, 32), "float32", ["HalvesTile", "DirectTile"], 3),
        ("gaussian", (3, 10, 4), "float32", ["DirectTeams"], 2),
    ],
)
def test_pdist_launches_nothing_below_the_diagonal(kind, shape, dtype, path, blocks):
    rows = np.prod(shape[:-1])
    x = np.concatenate(points(kind, rows // 3, rows - rows // 3, shape[-1])).reshape(shape)
    x = x.astype(jax.numpy.dtype(dtype))
    with gpu(reverse=len(shape) > 2):
        distances, ran = traced(pdist, x)
    assert_path(ran, path)
    assert ran.blocks[path[0]] == blocks
    matrix = exact_distances(x, x, "euclidean")[1]
    exact.assert_within(distances, matrix[..., *np.triu_indices(shape[-2], 1)], 1e-5)


def test_pdist_cuts_long_rows_into_parts(rng):
    x = np.float32(rng.normal(size=(64, 1024)))
    with gpu(multiprocessors=2):
        distances, ran = traced(functools.partial(pdist, p=3), x)
    assert ran == ["DirectTile", "DirectTeams"]
    exact.assert_within(distances, scipy_distance.pdist(x, "minkowski", p=3), 1e-5)


def test_paired_distances_have_the_same_bits_in_any_batch_and_on_any_gpu(rng):
    x, y = np.float32(rng.normal(size=(2, 40, 2100)))
    with gpu():
        many = np.asarray(paired_distances(x, y))
    with gpu(multiprocessors=64, reverse=True):
        one, ran = traced(paired_distances, x[7], y[7])
    assert ran == ["DirectTeams"]
    assert one == many[7]


def test_squareform_moves_each_pair_of_tiles_once(rng):
    v = rng.integers(1, 99, (2, 130 * 129 // 2)).astype("int16")
    with gpu(reverse=True):
        square, there = traced(squareform, v)
        again, back = traced(squareform, square)
    assert there == back == ["Squareform"]
    assert there.blocks == back.blocks == {"Squareform": 2 * 6}
    np.testing.assert_array_equal(square[1], scipy_distance.squareform(v[1]))
    np.testing.assert_array_equal(again, v)
