"""Forces each path of the CUDA kernels, and shows that it ran and was right."""

import functools

import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paths import (
    A100,
    CONSUMER,
    DIRECT,
    DOUBLES,
    H100,
    HALVES,
    assert_path,
    check_distances,
    check_gradients,
    exact_distances,
    gpu,
    points,
    target,
    traced,
)

from jaxops15 import addcmul, binary_cross_entropy_with_logits, cdist

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.arithmetic]
METRICS = ["euclidean", "sqeuclidean"]
ORDERS = [{"p": p} for p in (0.5, 1, 2, 3, np.inf)] + [{"metric": "sqeuclidean"}]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("gaussian", ["HalvesTile"]),
        ("itself", ["HalvesTile"]),
        ("near duplicates", ["HalvesTile"]),
        ("offset", ["HalvesTile"]),
        ("extreme rows", ["HalvesTile"]),
        ("not finite", ["HalvesTile"]),
        ("one dense tile", ["HalvesTile", "DirectTile"]),
        ("photo patches", ["DoublesTile"]),
        ("two clusters", ["DoublesTile"]),
        ("plane", ["DoublesTile"]),
        ("duplicates", ["HalvesTile", "DirectTile"]),
    ],
)
@pytest.mark.halved
def test_the_data_choose_the_way_to_distances(kind, path, metric):
    with gpu(reverse=metric == "sqeuclidean"):
        check_distances(*points(kind), metric, path)


@pytest.mark.parametrize(
    ("capability", "kind", "forward", "backward"),
    [
        (A100, "itself", "HalvesTile", HALVES),
        (A100, "photo patches", "DoublesTile", DOUBLES),
        (CONSUMER, "itself", "HalvesTile", HALVES),
        (CONSUMER, "photo patches", "DirectTile", DIRECT),
    ],
)
def test_only_fast_float64_is_used(capability, kind, forward, backward):
    x, y = points(kind)
    with gpu(capability, reverse=True):
        ran = check_distances(x, y, "euclidean", [forward])
        ran += check_gradients(x, y, np.ones((150, 204), "float32"), "euclidean", backward)
    assert capability == A100 or not {"DoublesTile", DOUBLES} & set(ran)


@pytest.mark.parametrize("scale", [3e20, 3e-25])
def test_rows_whose_squares_are_out_of_range(scale):
    x, y = (np.float32(scale) * a for a in points("gaussian", 70, 130, 128))
    with gpu():
        check_distances(x, y, "euclidean", ["HalvesTile", "DirectTile"])
        g = np.ones((70, 130), "float32")
        check_gradients(x, y, g, "euclidean", DOUBLES)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("capability", [H100, A100])
def test_truncation_at_its_worst_stays_within_the_bound(capability, metric, rng):
    """One large feature, beside which every other product is just small enough to be dropped."""
    n, d = 256, 32
    x, y = rng.normal(size=(2, n, d))
    y[::8] = 0  # The rows that make the origin.
    small = 0.99 * 2.0 ** (-12.5 if capability == H100 else -12)
    for i, ratio in enumerate(np.geomspace(1.1, 3.9, 32)):
        row = 8 * i + 1
        y[row] = small * rng.choice([-1, 1], d)
        x[row] = y[row] * (1 + (ratio > 2))
        x[row, i % 8], y[row, i % 8] = (-1) ** (i // 8) * np.array([ratio, 1.001])
    with gpu(capability):
        check_distances(np.float32(x), np.float32(y), metric, ["HalvesTile"])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    ("kind", "path"), [("gaussian", "HalvesTile"), ("two clusters", "DoublesTile")]
)
@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((3, 67, 49), (3, 131, 49)),
        ((2, 1, 70, 18), (1, 3, 141, 18)),
        ((3, 44, 132), (68, 132)),
    ],
)
@pytest.mark.halved
def test_batches_and_edges_on_tensor_cores(x_shape, y_shape, kind, path, dtype, rng):
    x, y = points(kind, np.prod(x_shape[:-1]), np.prod(y_shape[:-1]), x_shape[-1])
    x, y = x.reshape(x_shape), y.reshape(y_shape)
    if kind == "two clusters":  # Loosely enough for bfloat16 to keep the rows apart.
        x, y = (a - 1000 + 0.1 * rng.normal(size=a.shape) for a in (x, y))
    if x_shape[:-2] == y_shape[:-2]:  # Each pair of batches has its own origin.
        x, y = (a + 20 * np.arange(3)[:, None, None] for a in (x, y))
    x, y = x.astype(dtype), y.astype(dtype)
    with gpu(reverse=kind != "gaussian"):
        check_distances(x, y, "euclidean", [path])
        g = rng.normal(size=jax.eval_shape(cdist, x, y).shape).astype(dtype)
        check_gradients(x, y, g, "euclidean", (HALVES if kind == "gaussian" else DOUBLES))


def test_long_rows_on_tensor_cores():
    x, y = points("gaussian", 64, 65, 1500)
    y[9] = x[5] + 1e-3
    with gpu():
        check_distances(x, y, "euclidean", ["HalvesTile"])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("kind", "path"),
    [("itself", HALVES), ("offset", HALVES), ("duplicates", HALVES), ("two clusters", DOUBLES)],
)
@pytest.mark.halved
def test_the_data_choose_the_way_to_gradients(kind, path, metric, rng):
    x, y = points(kind)
    g = rng.normal(size=(150, 204)).astype("float32")
    if kind == "two clusters":  # As after a narrow kernel, only close pairs count.
        g *= exact_distances(x, y, "euclidean")[1] < 1
    with gpu(reverse=metric == "sqeuclidean"):
        check_gradients(x, y, g, metric, path)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["near duplicates", "photo patches", "plane", "extreme rows"])
def test_gradients_of_awkward_data_stay_on_tensor_cores(kind, metric, rng):
    g = rng.normal(size=(150, 204)).astype("float32")
    with gpu():
        check_gradients(*points(kind), g, metric, HALVES, DOUBLES)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("path", [HALVES, DOUBLES])
def test_masked_rows_stay_on_tensor_cores(path, metric, rng):
    x, y = points("not finite")
    g = rng.normal(size=(150, 204)).astype("float32")
    g[3], g[:, 200] = 0, 0
    if path == DOUBLES:
        y[0], g[0, 1:], g[1:, 0] = x[0] + 1e-3, 0, 0
    with gpu():
        check_gradients(x, y, g, metric, path)


@pytest.mark.parametrize(
    ("data", "cotangent", "path"),
    [
        (1, 1e-27, HALVES),
        (1, 1e33, HALVES),
        (1, 1e-35, DOUBLES),
        (1e25, 1e-30, DIRECT),
        (1e-25, 1e30, DIRECT),
    ],
)
def test_cotangents_of_any_size(data, cotangent, path, rng):
    x, y = (np.float32(data) * a for a in points("gaussian", 70, 130, 128))
    g = np.float32(cotangent * rng.uniform(1, 2, (70, 130)))
    with gpu():
        check_gradients(x, y, g, "euclidean", path)


@pytest.mark.parametrize("metric", METRICS)
def test_a_pair_too_close_for_float64_goes_to_the_direct_kernel(metric, rng):
    x, y = points("gaussian", 70, 130, 200)
    y[7] = x[66]
    x[66, 150], y[7, 150] = 0, 1e-30
    g = rng.normal(size=(70, 130)).astype("float32")
    g[66], g[66, 7] = 0, 1
    with gpu():
        check_gradients(x, y, g, metric, DIRECT)


@pytest.mark.parametrize(("own", "path"), [(1010.1, HALVES), (1000.2, DOUBLES)])
def test_a_long_gradient_on_tensor_cores_does_not_drift(own, path):
    x, y = np.full((33, 16), own, "float32"), np.full((9000, 16), 1000.1, "float32")
    y[np.arange(32) * 9000 // 32] = 999  # The rows that make the origin.
    with gpu():
        check_gradients(x, y, np.full((33, 9000), 0.1, "float32"), "euclidean", path)


@pytest.mark.parametrize("kind", ["itself", "photo patches"])
def test_the_order_of_threads_changes_no_bit(kind):
    results = []
    for reverse in (False, True):
        with gpu(reverse=reverse):
            distances, pullback = jax.vjp(cdist, *points(kind))
            results.append([np.asarray(a) for a in (distances, *pullback(distances))])
    for forward, backward in zip(*results, strict=True):
        np.testing.assert_array_equal(forward, backward)


@pytest.mark.parametrize("size", [0, 7, 3000, 60_000, 200_000])
def test_any_scratch_will_do(size):
    def call(name, result, *operands):
        results = jax.ShapeDtypeStruct(result.shape, "float32"), jax.ShapeDtypeStruct((size,), "u1")
        run = jax.ffi.ffi_call(target(name), results)
        return run(*operands, metric="euclidean", p=np.float64(2))[0]

    x, y = points("gaussian", 110, 260)
    delta, expected = exact_distances(x, y, "euclidean")
    with gpu():
        distances, kernels = traced(call, "cdist", expected, x, y)
        assert_path(kernels, ["HalvesTile" if size == 200_000 else "DirectTile"])
        assert ("HalvesTile" in kernels) == (size == 200_000)
        exact.assert_within(distances, expected, 1e-5)
        dx, kernels = traced(call, "cdist_vjp_x1", x, distances, x, y, distances)
        assert_path(kernels, [HALVES if size == 200_000 else DIRECT])
        assert (HALVES in kernels) == (size == 200_000)
        assert ("StridedMap" in kernels) == (size >= 60_000)
        exact.assert_within(dx, delta.sum(1), 1e-5, expected.sum(1, keepdims=True))


@pytest.mark.parametrize("metric", ORDERS, ids=str)
@pytest.mark.parametrize(
    ("x_shape", "y_shape", "multiprocessors", "forward", "backward"),
    [
        ((2, 130, 5), (2, 67, 5), 1, ["DirectTile"], "GradientTile"),
        ((1, 3), (3000, 3), 1, ["DirectTeams"], "GradientTile"),
        ((2, 2100), (3, 2100), 8, ["DirectTeams", "DirectTeams"], "GradientRuns"),
        ((3, 4), (200, 2, 4), 8, ["DirectTeams"], "GradientRuns"),
    ],
)
@pytest.mark.halved
def test_the_shape_chooses_a_direct_kernel(
    x_shape, y_shape, multiprocessors, forward, backward, metric, wide_dtype, rng
):
    x, tx, y = (rng.normal(size=s).astype(wide_dtype) for s in (x_shape, x_shape, y_shape))
    ty = y[..., ::-1]
    f = functools.partial(cdist, **metric)
    with gpu(multiprocessors=multiprocessors, reverse=wide_dtype == "float64"):
        distances, kernels = traced(f, x, y)
        assert kernels == forward
        exact.assert_within(distances, exact.cdist(x, y, **metric), exact.distance_bound(**metric))
        g = rng.normal(size=distances.shape).astype(wide_dtype)
        both = jax.jit(lambda: (jax.vjp(f, x, y)[1](g), jax.jvp(f, (x, y), (tx, ty))[1]))
        (gradients, tangent), kernels = traced(both)
        assert backward in kernels
    exact.assert_cdist_gradients(*gradients, x, y, g, **metric)
    exact.assert_cdist_tangent(tangent, x, y, tx, ty, **metric)


@pytest.mark.parametrize(
    ("d", "path"), [(700, ["DirectTile"]), (1100, ["DirectTile", "DirectTeams"])]
)
@pytest.mark.parametrize("p", [1, 2, 3, np.inf])
def test_a_tile_sums_long_rows_in_blocks_and_parts(p, d, path):
    x, y = np.full((60, d), 0.1, "float32"), np.zeros((50, d), "float32")
    x[:, 0], x[1], x[2], x[3], x[4, 5] = 30, 0, 1e-30, 1e30, np.nan
    with gpu():
        distances, kernels = traced(lambda: cdist(x, y, p))
    assert kernels == path
    exact.assert_within(distances, np.repeat(exact.cdist(x, y[:1], p), 50, 1), 1e-5)


@pytest.mark.parametrize(
    ("shape", "axis", "stages"),
    [
        ((40_003,), None, 2),
        ((2, 20_001), 1, 2),
        ((9000, 3), 1, 1),
        ((9000, 3), 0, 2),
        ((5, 3001), 0, 1),
        ((40, 6, 130), (0, 2), 1),
    ],
)
def test_sums_take_a_second_stage_only_when_they_are_long(shape, axis, stages, dtype, rng):
    x, y = rng.normal(size=shape).astype(dtype), rng.random(shape) < 0.5
    with gpu(multiprocessors=4, reverse=dtype == "float32"):
        loss, kernels = traced(lambda: binary_cross_entropy_with_logits(x, y, axis=axis))
    first = "FlatMap" if axis is None and dtype != "float64" else "StridedMap"
    assert kernels == [first, "StridedMap"][:stages]
    exact.assert_within(loss, exact.bce(x, y).mean(axis), 2e-6)


@pytest.mark.parametrize("size", [2, 256, 20_000, 70_001])
@pytest.mark.parametrize("other", ["bool", "bfloat16", "float32"])
@pytest.mark.parametrize("own", ["bfloat16", "float32"])
def test_contiguous_operands_of_mixed_dtypes(own, other, size, rng):
    x, y = rng.normal(size=size).astype(own), rng.random(size).round().astype(other)
    with gpu(reverse=size > 256):
        loss, kernels = traced(lambda: binary_cross_entropy_with_logits(x, y, 2, reduction="none"))
    assert kernels == ["FlatMap"]
    exact.assert_within(loss, exact.bce(x, y, 2), 1e-6)


def test_an_older_gpu_is_refused_by_name():
    with gpu(75), pytest.raises(jax.errors.JaxRuntimeError, match=r"sm_80 or later.*sm_75"):
        jax.block_until_ready(cdist(*points("gaussian", 2, 3, 4)))


def test_many_axes_that_do_not_collapse(rng):
    x, y = (rng.integers(9, size=s * 6).astype("float32") for s in ((3, 1), (1, 2)))
    with gpu():
        np.testing.assert_array_equal(addcmul(x, y, 2), x + 2 * y)
