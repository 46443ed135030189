"""Nearest neighbours."""

import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial
import scipy.spatial.distance as scipy_distance
from probes import along, assert_trees_close

import jaxops15

INF, NAN = np.inf, np.nan


def assert_found(found, distances, indices):
    np.testing.assert_array_equal(found.indices, indices)
    np.testing.assert_array_equal(found.distances, distances)


@pytest.mark.arithmetic
@pytest.mark.parametrize(
    ("n", "m", "d", "k"),
    [
        (1, 5000, 3, 4),
        (3, 3000, 40, 70),
        (70, 900, 3, 1),
        (300, 300, 17, 16),
        (40, 333, 150, 333),
        (2, 3, 5000, 2),
        (5, 4, 0, 3),
    ],
)
@pytest.mark.halved
def test_ties_go_to_the_lower_index(n, m, d, k, wide_dtype, native, rng):
    # Small integers have exact sums, and many ties.
    x, y = (rng.integers(0, 5, (rows, d)).astype(wide_dtype) for rows in (n, m))
    where = rng.random(m) < (0.9 if k < m - 1 else 2)
    matrix = np.where(where, np.sqrt(scipy_distance.cdist(x, y, "sqeuclidean")), INF)
    order = np.argsort(matrix, kind="stable")[:, :k]
    found = jaxops15.knn(x, y, k, where=where)
    assert found.indices.dtype == jnp.arange(1).dtype
    np.testing.assert_array_equal(found.indices, order)
    exact.assert_within(found.distances, np.take_along_axis(matrix, order, 1), 2.0**-23)


def test_close_points_far_from_the_origin_are_those_of_a_tree(backend, rng):
    x, y = (np.float32(1000 + rng.normal(size=(rows, 32)) / 100) for rows in (140, 400))
    y[:70] = x[:70]
    distances, indices = scipy.spatial.KDTree(y).query(x, 3)
    found = jaxops15.knn(x, y, 3)
    exact.assert_within(found.distances, distances, 1e-5)
    assert (found.indices == indices).mean() > 0.99  # The rest are ties.
    exact.assert_within(
        found.distances, np.linalg.norm(np.float64(x)[:, None] - y[found.indices], axis=-1), 1e-5
    )


def test_sorted_points_and_extreme_scales(native):
    y = np.float32(np.geomspace(1e30, 1e-30, 2000))[:, None]
    found = jaxops15.knn(np.zeros((20, 1)), y, 50)
    np.testing.assert_array_equal(found.indices[19], np.arange(1999, 1949, -1))
    np.testing.assert_allclose(found.distances[19], y[:-51:-1, 0], 1e-6)
    np.testing.assert_allclose(
        jaxops15.knn(np.zeros((20, 1)), y[:99], 2).distances[0], y[[98, 97], 0], 1e-6
    )


def test_points_are_ranked_before_their_distances_are_rounded(backend):
    y = jnp.array([[256, 2], [256, 1], [256, 0]], "bfloat16")
    found = jaxops15.knn(jnp.zeros((1, 2), "bfloat16"), y, 3)
    assert found.distances.dtype == "bfloat16"
    assert_found(found, [[256] * 3], [[2, 1, 0]])


def test_negative_distances_come_first(backend):
    assert_found(
        jaxops15.knn(np.ones((1, 1)), np.array([[0], [-1], [INF], [2]]), 4, metric="dot"),
        [[-INF, -2, 0, 1]],
        [[2, 3, 0, 1]],
    )


def test_nan_comes_last_and_missing_neighbours_have_index_m(backend):
    x, y = np.array([[0], [NAN]]), np.array([[NAN], [INF], [2], [-NAN], [1], [NAN]])
    assert_found(
        jaxops15.knn(x, y, 6),
        [[1, 2, INF, NAN, NAN, NAN], [NAN] * 6],
        [[4, 2, 1, 0, 3, 5], range(6)],
    )
    masks = {"where": np.array([0, 1, 1, 1, 0, 1], bool), "query_where": np.array([True, False])}
    assert_found(
        jaxops15.knn(x, y, 5, **masks),
        [[2, INF, INF, NAN, NAN], [INF] * 5],
        [[2, 1, 6, 3, 5], [6] * 5],
    )


def test_exclude_self_keeps_duplicates_in_every_batch(backend):
    x = np.array([[0], [0], [3]], "float32")
    distances, indices = [[0, 3, INF], [0, 3, INF], [3, 3, INF]], [[1, 2, 3], [0, 2, 3], [0, 1, 3]]
    assert_found(jaxops15.knn(x, x, 3, exclude_self=True), distances, indices)
    mapped = jax.vmap(lambda queries: jaxops15.knn(queries, x, 3, exclude_self=True))
    assert_found(mapped(np.stack([x, x])), [distances] * 2, [indices] * 2)


def test_padding_passes_no_gradient(backend, rng):
    x, y = np.float32(rng.normal(size=(2, 2, 6, 3)))
    sizes = [(6, 2), (4, 6)]
    of_x, of_y = np.arange(6) < np.transpose(sizes)[..., None]

    def padded(args):
        distances, indices = jaxops15.knn(*args, 3, where=of_y, query_where=of_x)
        return jnp.where(indices < 6, distances, 0).sum()

    def each_alone(args):
        return sum(
            jnp.sort(jaxops15.cdist(a[:n], b[:m]))[:, :3].sum()
            for a, b, (n, m) in zip(*args, sizes, strict=True)
        )

    args = np.where(of_x[..., None], x, NAN), np.where(of_y[..., None], y, NAN)
    assert_trees_close(jax.value_and_grad(padded)(args), jax.value_and_grad(each_alone)((x, y)))
    assert_trees_close(along(padded)(args), along(each_alone)((x, y)))
    unmasked = jax.grad(lambda a: jaxops15.knn(*a, 3, where=of_y, query_where=of_x)[0].sum())(args)
    assert_trees_close(unmasked, jax.grad(each_alone)((x, y)))


def test_the_gradient_of_a_half_type_is_summed_unrounded():
    x, y = jnp.ones((1000, 1), "bfloat16"), jnp.zeros((1, 1), "bfloat16")
    np.testing.assert_array_equal(jax.grad(lambda y: jaxops15.knn(x, y, 1)[0].sum())(y), [[-1000]])


@pytest.mark.parametrize(("n", "m", "k"), [(0, 3, 2), (2, 3, 0), (2, 0, 0)])
def test_empty_dimensions(n, m, k, backend):
    x, y = jnp.ones((n, 4)), jnp.ones((m, 4))
    distances, pullback = jax.vjp(
        lambda x, y: jaxops15.knn(x, y, k, where=jnp.ones(m, bool))[0], x, y
    )
    assert distances.shape == (n, k)
    assert_trees_close(pullback(distances), (0 * x, 0 * y))


def test_the_gradient_of_200_000_points_takes_under_a_gibibyte(backend):
    x = jax.ShapeDtypeStruct((200_000, 16), "float32")
    gradient = jax.grad(lambda x, y: jaxops15.knn(x, y, 16).distances.sum(), (0, 1))
    assert jax.jit(gradient).lower(x, x).compile().memory_analysis().temp_size_in_bytes < 2**30
