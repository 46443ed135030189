"""Rows that are built against each error bound of the tensor cores.

Most have one early term just above a power of two. The others are each just too small to survive
being added to it, or just large enough to count double, so that every rounding goes the same way.
`pytest -m "" -rP` shows the errors.
"""

import exact
import jax
import numpy as np
import pytest
import scipy.spatial.distance as scipy_distance
from paths import (
    A100,
    DIRECT,
    DOUBLES,
    H100,
    HALVES,
    assert_gradient_path,
    assert_path,
    check_distances,
    check_gradients,
    gpu,
    points,
    target,
    traced,
)

from jaxops15 import cdist, knn

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.arithmetic]
U = 2.0**-24
LOST, DOUBLED = 0.99 * U, 1.01 * U
CHUNK = 32
# The place below its largest term at which a tensor core cuts the others.
CUT = {H100: U / 2, A100: U}
# What the kernels allow a Euclidean distance, so that its derivatives have room for their own.
ROOT_ERROR = 82 * U
DISTANCE_BOUNDS = {"euclidean": ROOT_ERROR, "sqeuclidean": 1e-5}


def assert_within(actual, expected, bound=1e-5, scale=None):
    share = exact.assert_within(actual, expected, bound, scale)
    print(f"error {share * bound:.1e}")
    return share


def dominated(count, rest):
    return np.r_[1, np.full(count - 1, rest)]


def truncated(count, capability, rest=LOST):
    """Products of which a tensor core cuts the first chunk's. Each other chunk sums to `rest`."""
    products = dominated(count, rest / CHUNK)
    products[1:CHUNK] = 0.99 * CUT[capability]
    return products


def origin_rows(m):
    """The rows of y whose mean becomes the origin."""
    return np.arange(32) * m // 32


def side_for(d):
    """Enough rows for tensor cores."""
    return max(64, int(np.ceil(1024 / np.sqrt(d))))


def measured(x, y, metric, **options):
    """The distances, their kernels, and what they should be."""
    x, y = np.float32(x), np.float32(y)
    actual, kernels = traced(lambda: cdist(x, y, metric=metric, **options))
    return actual, kernels, scipy_distance.cdist(np.float64(x), np.float64(y), metric, **options)


@pytest.mark.parametrize("metric", DISTANCE_BOUNDS)
@pytest.mark.parametrize(
    ("capability", "d", "rest"),
    [
        (H100, 16, LOST),
        (A100, 32, LOST),
        (H100, 128, LOST),
        (A100, 768, LOST),
        (H100, 768, DOUBLED),
        (H100, 4096, LOST),
    ],
    ids=lambda value: {LOST: "lost", DOUBLED: "doubled"}.get(value),
)
def test_halves_on_either_side_of_their_threshold(capability, d, rest, metric, rng):
    n = side_for(d)
    x, y = rng.normal(size=(2, n, d))
    y[origin_rows(n)] = 0
    # Pairs differ only in the last feature's sign, so running totals stay as large as they can.
    for i, share in enumerate(np.geomspace(0.08, 0.98, 32)):  # Squared distance over norms.
        row = 1.001 * np.sqrt(truncated(d, capability, rest))
        row[0], row[i % 15] = row[i % 15], (-1) ** (i // 16) * row[0]
        j = origin_rows(n)[i] + 1
        x[j] = y[j] = row
        if rest == DOUBLED:  # Cutting negative products errs upwards too.
            x[j, :CHUNK] *= np.where(np.arange(CHUNK) == i % 15, 1, -1)
        x[j, -1], y[j, -1] = np.array([1, -1]) * np.sqrt(share / (2 - share))
    with gpu(capability):
        actual, kernels, expected = measured(x, y, metric)
    assert_path(kernels, ["HalvesTile"])
    share = assert_within(actual, expected, DISTANCE_BOUNDS[metric])
    # Repairing them all would pass too. A GPU may be more accurate than the one that it imitates.
    assert share > 0.15 or not kernels.counted


@pytest.mark.parametrize("metric", DISTANCE_BOUNDS)
@pytest.mark.parametrize(("capability", "d"), [(H100, 16), (A100, 512), (H100, 8192)])
def test_doubles_on_either_side_of_their_threshold(capability, d, metric):
    n = side_for(d)
    x, y = np.zeros((2, n, d))
    x[:] = y[1::16] = np.sqrt(dominated(d, 0.99 * 2.0**-53))
    x[:, -1] += np.sqrt(2 * d * 2.0**-32 * np.geomspace(1 / 30, 30, n))
    with gpu(capability):
        actual, kernels, expected = measured(x, y, metric)
    assert_path(kernels, ["DoublesTile"])
    assert_within(actual, expected, 18 * U)


@pytest.mark.parametrize(("capability", "d"), [(A100, 16), (H100, 8192)])
@pytest.mark.halved
def test_no_bound_rules_out_a_duplicate(capability, d, rng):
    x, y = (rng.normal(size=(rows, d)) / np.sqrt(d) for rows in (128 if d == 16 else 32, 512))
    y[origin_rows(512)] = 0
    x[0] = y[1] = y[200] = np.sqrt(truncated(d, capability))
    y[200, 1:] *= 1.2  # Its products round up, so that its group looks nearer.
    with gpu(capability):
        (distances, indices), kernels = traced(lambda: knn(np.float32(x), np.float32(y), 1))
    assert_path(kernels, ["HalvesBounds", "RankGroups"])
    assert (indices[0, 0], distances[0, 0]) == (1, 0)


# With one multiprocessor, a block's gradient over these rows is cut into parts of 16 chunks.
PART_ROWS, PARTS = 16 * CHUNK, 12


def check_gradient_of_equal_rows(own, other, weights, path):
    """Every part has those weights, and distances that are as much too large as they may be."""
    x, y = np.zeros((33, 16), "float32"), np.zeros((PARTS * PART_ROWS, 16), "float32")
    x[:, :2], y[:, :2] = own, other
    weights = np.tile(np.roll(weights, 1), PARTS)  # A part's first row may make the origin.
    y[origin_rows(len(y))] = weights[origin_rows(len(y))] = 0
    delta = np.float64(x[0]) - y
    distances = np.linalg.norm(delta, axis=1)
    g, residual = (
        np.float32(np.tile(a * distances, (len(x), 1))) for a in (weights, 1 + ROOT_ERROR - U)
    )
    results = [jax.ShapeDtypeStruct(x.shape, "float32"), jax.ShapeDtypeStruct((1 << 20,), "u1")]
    run = jax.ffi.ffi_call(target("cdist_vjp_x1"), results)
    dx, kernels = traced(lambda: run(g, x, y, residual, metric="euclidean", p=np.float64(2))[0])
    assert_gradient_path(kernels, path)
    assert_within(dx, g / distances @ delta, scale=np.float64(g).sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("capability", "reach", "path"),
    [(H100, 1.55, HALVES), (H100, 1.6, DOUBLES), (A100, 1.1, HALVES), (A100, 1.15, DOUBLES)],
)
def test_a_gradient_on_either_side_of_the_halves_margin(cuda, capability, reach, path):
    """`reach` is the other row's length over the distance."""
    if capability == H100 != cuda.capability:
        pytest.skip("this margin is sm_90's")
    weights = 1.001 * truncated(PART_ROWS, capability)
    weights[CHUNK - 1] = weights[-1]
    with gpu(capability):
        check_gradient_of_equal_rows((1.001 - 1.001 / reach, 0), (1.001, 0), weights, path)


@pytest.mark.parametrize(("factor", "path"), [(1.01, DOUBLES), (0.99, DIRECT)])
@pytest.mark.parametrize("capability", [H100, A100])
def test_a_gradient_on_either_side_of_the_doubles_limit(capability, factor, path):
    weights = 1.001 * dominated(PART_ROWS, 0.99 * 2.0**-53)
    with gpu(capability):
        check_gradient_of_equal_rows((1, factor * PART_ROWS * 2.0**-33), (1, 0), weights, path)


def test_a_distance_and_its_gradient_share_the_contract(rng):
    """The errors of the first point's distance and of the sum over the points go the same way."""
    m, d = 256, 1792
    x = np.float32(rng.normal(size=(64, d)))
    y = np.float32(np.tile(2.002 * np.sqrt(truncated(d, H100)), (m, 1)))
    g = np.zeros((len(x), m), "float32")
    x[0], g[0] = y[0] / 2, 1.003 * np.roll(truncated(m, H100, LOST * 32 / 28), 1)
    g[0, CHUNK] = y[origin_rows(m)] = g[0, origin_rows(m)] = 0
    with gpu():
        (distances, pullback), forward = traced(jax.vjp, lambda x: cdist(x, y), x)
        (dx,), backward = traced(pullback, g)
    assert_path(forward, ["HalvesTile"])
    assert_gradient_path(backward, HALVES, DOUBLES)
    lengths = exact.cdist(x[:1], y)[0]
    exact.assert_within(distances[0], lengths, 1e-5)
    assert_within(dx[0], g[0] / lengths @ exact.differences(x[:1], y)[0], scale=g.sum())


@pytest.mark.parametrize("d", [128, 768])
def test_gaussian_points_stay_on_halves_where_the_bounds_are_widest(d, rng):
    x, y = points("gaussian", side_for(d), side_for(d), d)
    g = np.float32(rng.normal(size=(len(x), len(y))))
    with gpu(A100):
        check_distances(x, y, "euclidean", ["HalvesTile"])
        check_gradients(x, y, g, "euclidean", HALVES)
