"""pdist, squareform and paired_distances."""

import functools

import exact
import formulas
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial.distance as scipy_distance
from probes import assert_trees_close, loss_of

import jaxops15
from jaxops15._pairs.catalog import NAMES


@pytest.mark.arithmetic
@pytest.mark.parametrize(
    "shape", [(0, 3), (1, 3), (2, 3), (2, 67, 5), (300, 3), (270, 130), (5, 5000)], ids=str
)
@pytest.mark.parametrize("p", [1, 2])
def test_pdist_is_the_upper_triangle(shape, p, native, rng):
    x = np.float32(1000 + rng.normal(size=shape))
    x[..., 1::7, :] = 1e25 * (p == 2)  # Duplicates, and squares that overflow.
    i, j = np.triu_indices(shape[-2], 1)
    rows = np.float64(x).reshape(np.prod(shape[:-2], dtype=int), *shape[-2:])
    expected = np.array([scipy_distance.cdist(a, a, "minkowski", p=p)[i, j] for a in rows])
    exact.assert_within(jaxops15.pdist(x, p), expected.reshape(*shape[:-2], len(i)), 1e-5)


@pytest.mark.parametrize("metric", NAMES)
@pytest.mark.cases(emulated=8, reference=3)
@pytest.mark.halved
def test_every_metric_works_in_every_function(metric, backend, rng):
    x = np.float32(rng.integers(0, 4, (2, 12, 9)) + (metric == "jensenshannon"))
    options = {"seuclidean": {"V": np.arange(1, 10)}, "mahalanobis": {"VI": np.eye(9) + 1}}.get(
        metric, {}
    )
    options |= {"metric": metric, **({"p": 1.5} if metric == "minkowski" else {})}
    matrix = np.asarray(jaxops15.cdist(x, x, **options))
    assert_trees_close(jaxops15.pdist(x, **options), matrix[:, *np.triu_indices(12, 1)], 1e-6)
    assert_trees_close(
        jaxops15.paired_distances(x, x[:, ::-1], **options),
        matrix[:, range(12), range(11, -1, -1)],
        1e-6,
    )
    assert_trees_close(jaxops15.knn(x, x, 5, **options).distances, np.sort(matrix)[..., :5], 1e-6)


@pytest.mark.parametrize("metric", ["chebyshev", "braycurtis", "dot"])
@pytest.mark.halved
def test_gradients_that_need_more_than_a_slope(metric, backend, rng):
    x, y = np.float32(rng.normal(size=(2, 9, 20)))
    for ours, plain, args in (
        (jaxops15.pdist, formulas.pdist, (x,)),
        (jaxops15.paired_distances, formulas.paired, (x, y)),
    ):
        assert_trees_close(
            *(jax.grad(loss_of(functools.partial(f, metric=metric)))(args) for f in (ours, plain))
        )


def test_duplicates_add_nothing_to_the_gradient_of_pdist(backend):
    x = jnp.array([[1.0, 2], [1, 2], [4, 6]])
    np.testing.assert_allclose(
        jax.grad(lambda x: jaxops15.pdist(x).sum())(x),
        [[-0.6, -0.8], [-0.6, -0.8], [1.2, 1.6]],
        1e-6,
    )


@pytest.mark.parametrize(
    "kind", ["bool", "int8", "bfloat16", "float8_e4m3fn", "int32", "float32", "float64"]
)
def test_squareform_is_scipys_in_both_directions(kind, backend, rng):
    with jax.enable_x64(kind == "float64"):
        for n in (1, 2, 150) if kind == "float32" else (70,):
            v = rng.integers(0, 9, (2, n * (n - 1) // 2)).astype(jnp.dtype(kind))
            expected = np.stack([scipy_distance.squareform(np.float32(a)) for a in v]).astype(
                v.dtype
            )
            np.testing.assert_array_equal(jaxops15.squareform(v), expected, strict=True)
            np.testing.assert_array_equal(jaxops15.squareform(expected), v, strict=True)


def test_a_square_batch_of_vectors_can_be_forced():
    v = np.arange(9).reshape(3, 3)
    np.testing.assert_array_equal(jaxops15.squareform(v), [1, 2, 5])
    np.testing.assert_array_equal(
        jaxops15.squareform(v, force="tomatrix")[2], [[0, 6, 7], [6, 0, 8], [7, 8, 0]]
    )


def test_squareform_is_differentiable_in_both_directions(backend):
    g = jnp.arange(9.0).reshape(3, 3)
    np.testing.assert_array_equal(
        jax.grad(lambda v: (jaxops15.squareform(v) * g).sum())(g[0]), [4, 8, 12]
    )
    np.testing.assert_array_equal(
        jax.grad(lambda a: (jaxops15.squareform(a) * g[1]).sum())(g),
        [[0, 3, 4], [0, 0, 5], [0, 0, 0]],
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((5,), (5,)),
        ((700, 3), (700, 3)),
        ((40, 1, 17), (1, 9, 17)),
        ((3, 40, 300), (300,)),
        ((2, 9000), (2, 9000)),
        ((0, 4), (1, 4)),
    ],
    ids=str,
)
@pytest.mark.cases(emulated=8)
@pytest.mark.halved
def test_paired_rows_broadcast(first, second, dtype, native, rng):
    x, y = (jnp.asarray(rng.normal(size=shape), dtype) for shape in (first, second))
    result, pullback = jax.vjp(jaxops15.paired_distances, x, y)
    exact.assert_within(result, formulas.widened(formulas.paired)(x, y), 1e-5)
    g = jnp.asarray(rng.normal(size=result.shape), dtype)
    dx, dy, x, y = (a[..., None, :] for a in (*pullback(g), x, y))
    exact.assert_cdist_gradients(dx, dy, x, y, g[..., None, None])


def test_paired_mahalanobis_distances_are_exact_for_close_rows(rng):
    x = np.float32(100 * rng.normal(size=(2, 50, 4)))
    y, inverse = np.nextafter(x, np.inf), np.float32([np.eye(4) + 1, np.eye(4)])
    expected = formulas.widened(formulas.paired)(x, y, metric="mahalanobis", VI=inverse)
    exact.assert_within(
        jaxops15.paired_distances(x, y, metric="mahalanobis", VI=inverse), expected, 1e-5
    )
