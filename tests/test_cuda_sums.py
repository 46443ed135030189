"""The paths of kernel sums. The handlers are called with a given scratch."""

import jax
import numpy as np
import pytest
import scipy.special
from paths import (
    gpu,
    target,
    traced,
)
from probes import assert_trees_close
from test_kernel_sums import assert_as_in_float64, logsumexp, matmul, sample

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.arithmetic]
SHORT, TILED = ["ShortSum", "ShortSumGradient"], ["SumTile", "SumGradientTile"]
MEAN = {"metric": "euclidean", "kernel": "matern52", "normalize": True}


def call(name, shapes, scratch, *operands, metric="euclidean", reduction="logsumexp"):
    results = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    run = jax.ffi.ffi_call(target(name), [*results, jax.ShapeDtypeStruct((scratch,), "u1")])
    options = {"metric": metric, "p": np.float64(2), "kernel": "exp", "reduction": reduction}
    found, ran = traced(lambda: run(*operands, **options)[:-1])
    return [np.asarray(a) for a in found], ran


def ending_in(rows, *columns):
    return np.float32(np.column_stack([rows, *(np.broadcast_to(c, len(rows)) for c in columns)]))


@pytest.mark.parametrize(
    ("function", "options", "shape", "path", "is_cut"),
    [
        (logsumexp, {"metric": "sqeuclidean"}, (130, 140, 3, 1), SHORT, False),
        (matmul, MEAN, (3, 1100, 3, 4), SHORT, True),
        (matmul, {"metric": "dot"}, (1100, 3, 1, 1), SHORT, True),
        (matmul, {"metric": "cityblock"}, (9, 70, 2, 5), TILED, False),
        (logsumexp, {"metric": "sqeuclidean"}, (3, 520, 4, 1), TILED, True),
        (matmul, MEAN, (9, 66, 70, 67), TILED, False),
    ],
)
def test_the_widths_choose_the_kernels(function, options, shape, path, is_cut, rng):
    args = sample(rng, *shape)

    def run():
        with gpu(reverse=is_cut):
            assert_as_in_float64(function, args, **options)

    ran = traced(run)[1]
    assert [name for name in ran if name in SHORT + TILED][:3] == [path[0], path[1], path[1]]
    assert ("MergeSums" in ran or "StridedMap" in ran) == is_cut


@pytest.mark.parametrize(("d", "path"), [(3, SHORT), (5, TILED)])
@pytest.mark.parametrize("scratch", [0, 7, 60, 10_000])
def test_any_scratch_will_do(scratch, d, path, rng):
    x, y = (np.float32(rng.normal(size=(rows, d))) for rows in (2, 1100))
    delta = np.float64(x)[:, None] - y
    logits = -3 * (delta**2).sum(-1)
    queries, points, options = ending_in(x, 3), ending_in(y, 0), {"metric": "sqeuclidean"}
    with gpu():
        sums, ran = call("kernel_sum", [(2, 1), (2, 2)], scratch, queries, points, **options)
        assert ran == [path[0]] + ["MergeSums"] * (scratch >= 60)
        operands = np.ones((2, 1), "float32"), queries, points, *sums
        (dx,), ran = call("kernel_sum_vjp_x", [(2, d + 1)], scratch, *operands, **options)
        assert ran == [path[1]] + ["StridedMap"] * (scratch > 60)
    weights = scipy.special.softmax(logits, 1)
    expected = scipy.special.logsumexp(logits, 1), -6 * (weights[..., None] * delta).sum(1)
    assert_trees_close((sums[0][:, 0], dx[:, :d]), jax.tree.map(np.float32, expected), 2e-6)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock", "dot"])
@pytest.mark.parametrize("d", [3, 150])
def test_a_logit_has_the_same_bits_whatever_else_is_in_the_call(d, metric, rng):
    """At this scale a logit that is off by a bit has a weight of 0 or infinity."""
    x, y = (np.float32(rng.normal(size=(rows, d))) for rows in (9, 140))
    x[3] = y[3] = 0
    x[3, 0], x[4], y[4] = 1e-20, 1e-10 * x[4], 1e-10 * y[4]
    queries, points = ending_in(x, 1e30), ending_in(y, 0)
    with gpu():
        sums, _ = call("kernel_sum", [(9, 1), (9, 2)], 0, queries, points, metric=metric)
    # In another order, beside absent points that send their neighbours down the careful loops.
    absent = ending_in(np.full((30, d), [[np.nan], [1e-30], [1e30]] * 10), -np.inf)
    others = np.concatenate([absent[:15], points[::-1], absent[15:]])
    operands = np.ones((8, 1), "float32"), queries[1:], others, *(a[1:] for a in sums)
    with gpu(multiprocessors=8, reverse=True):
        (dy,), _ = call("kernel_sum_vjp_y", [others.shape], 1 << 20, *operands, metric=metric)
        (dx,), _ = call("kernel_sum_vjp_x", [(8, d + 1)], 1 << 20, *operands, metric=metric)
    assert dy[:, d].sum() == 8
    np.testing.assert_array_equal(dy[others[:, d] < 0], 0)
    np.testing.assert_allclose(1e30 * dx[:, d], sums[0][1:, 0], 1e-6)


@pytest.mark.parametrize("d", [2, 5])
@pytest.mark.parametrize("size", [3e20, 3e-25])
def test_rows_whose_squares_are_out_of_range(size, d, rng):
    x, y, log_weights, *_ = (np.float64(a) for a in sample(rng, d=d))
    operands = ending_in(size * x, 1 / size), ending_in(size * y, log_weights)
    with gpu():
        (result, _), _ = call("kernel_sum", [(9, 1), (9, 2)], 0, *operands)
    logits = log_weights - np.linalg.norm(x[:, None] - y, axis=-1)
    np.testing.assert_allclose(result[:, 0], scipy.special.logsumexp(logits, 1), 1e-6)


@pytest.mark.parametrize("d", [2, 5])
def test_a_pair_without_weight_and_a_query_without_cotangent_add_nothing(d, rng):
    x, y, log_weights, scale, v = sample(rng, d=d)
    queries, points = ending_in(x, scale), ending_in(y, log_weights, *v.T)
    g = np.float32(rng.normal(size=(9, 3)))
    g[8], points[19, d], points[20, 0] = 0, -np.inf, 1e6

    def results():
        sums, _ = call("kernel_sum", [(9, 3), (9, 2)], 0, queries, points, reduction="mean")
        gradients = (
            call(
                f"kernel_sum_vjp_{side}",
                [own.shape],
                0,
                g,
                queries,
                points,
                *sums,
                reduction="mean",
            )
            for side, own in (("x", queries), ("y", points))
        )
        return [sums[0][:8], *(found[0] for found, _ in gradients)]

    with gpu():
        expected = results()
        queries[8], points[19, :d], points[19:, d + 1 :] = np.nan, np.nan, [[np.nan], [np.inf]]
        assert_trees_close(results(), expected, 1e-6)


@pytest.mark.parametrize(("d", "m"), [(1, 1_000_000), (4, 60_000)])
def test_one_block_sums_equal_terms_without_drift(d, m):
    points = ending_in(np.full((m, d), 0.3), 0, 0.1)
    operands = ending_in(np.zeros((1, d)), 1), points
    with gpu():
        (one, _), _ = call(
            "kernel_sum", [(1, 1), (1, 2)], 0, operands[0], points[:1], reduction="sum"
        )
        (many, _), ran = call("kernel_sum", [(1, 1), (1, 2)], 0, *operands, reduction="sum")
    assert len(ran) == 1
    np.testing.assert_allclose(many, m * np.float64(one), 3e-7)
