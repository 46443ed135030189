"""build_index."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import using
from probes import assert_trees_close
from sieve import assert_same, sifting

import jaxops15
from jaxops15 import build_index, knn, radius_neighbors
from jaxops15._pairs import rounded

M, D = 6000, 70


@pytest.fixture
def rows(rng):
    return tuple(jnp.asarray(1 + rng.normal(size=(n, D)), "float32") for n in (2, M))


@jax.jit
def search(x, points):
    return knn(x, points, 4)


@pytest.mark.parametrize(
    ("metric", "dtype"),
    [*zip(rounded.METRICS, ("float32", "float16", "bfloat16", "float32"), strict=True)],
)
def test_it_changes_no_result_and_spares_most_pairs(metric, dtype, rows, rng):
    x, y = (a.astype(dtype) for a in rows)
    where = rng.random(M) < 0.9
    index = build_index(jnp.where(where[:, None], y, jnp.nan), metric=metric, where=where)
    expected = knn(x, y, 4, metric=metric, where=where)
    for way in (lambda: knn(x, index, 4, metric=metric), lambda: search(x, index)):
        found, spared = sifting(way)
        assert_same(found, expected)
        assert found.distances.dtype == dtype
        assert spared > 0.9 * 2 * M


def is_used(x, index):
    """Bytes that are used are believed, unless they are among the few that are compared."""
    nearest = search(x, index).indices[0, 0]
    centre, words, summaries = index._rounded
    moved = centre, words, summaries.at[nearest, 1].set(1e6)
    forged = jax.tree.unflatten(jax.tree.structure(index), [index.points, *moved])
    return search(x, forged).indices[0, 0] != nearest


@pytest.mark.parametrize("maker", ["baseline", "avx2", "reference"])
def test_any_processor_uses_the_bytes_of_any_other(maker, rows):
    x, y = rows
    with using(maker):
        index = jax.block_until_ready(build_index(y, metric="cosine"))
    index = pickle.loads(pickle.dumps(jax.device_get(index)))
    assert_same(search(x, index), knn(x, y, 4, metric="cosine"))
    assert is_used(x, jax.device_put(index))


def test_other_back_ends_search_its_points(platform, rows):
    x, y = rows[0], rows[1][:300]
    assert_same(search(x, build_index(y, metric="cosine")), knn(x, y, 4, metric="cosine"))


def with_points(index, points):
    return jax.tree.unflatten(jax.tree.structure(index), [points, *jax.tree.leaves(index)[1:]])


def test_changed_points_are_the_ones_searched(rows):
    x, y = rows
    index, one_moved = build_index(y), y.at[1234].set(x[0])
    assert_same(search(x, dataclasses.replace(index, points=one_moved)), search(x, one_moved))
    assert_same(knn(x, with_points(index, one_moved), 4), search(x, one_moved))
    assert_same(
        knn(x, with_points(jax.device_get(index), np.array(one_moved)), 4), search(x, one_moved)
    )
    assert_same(
        jax.jit(lambda y: knn(x, with_points(index, y), 4))(one_moved), search(x, one_moved)
    )
    for changed in (y[::-1], y * 1.05, y[:100], y[:, ::-1].astype("bfloat16")):
        assert_same(search(x, with_points(index, changed)), search(x, changed))
    halves = jax.tree.map(lambda a: a.astype("bfloat16") if a.dtype == "float32" else a, index)
    assert_same(search(x, halves), search(x, halves.points))


def test_gradients_reach_the_points(rows):
    def loss(x, points, **options):
        return knn(x, points, 4, **options).distances.sum()

    def plain(x, y):
        x, y = (a / jnp.linalg.norm(a, axis=1, keepdims=True) for a in (x, y))
        return -jax.lax.top_k(jnp.matmul(x, y.T, precision="highest") - 1, 4)[0].sum()

    x, y = rows
    expected = jax.grad(plain, (0, 1))(x, y)
    assert_trees_close(jax.grad(loss, (0, 1))(x, y, metric="cosine"), expected)
    dx, d_index = jax.grad(loss, (0, 1), allow_int=True)(x, build_index(y, metric="cosine"))
    assert_trees_close((dx, d_index.points), expected)


def test_batches_of_points_masks_and_indexes(rows, rng):
    x, y = rows
    masks = rng.random((3, M)) < 0.5
    expected = jax.tree.map(lambda *a: jnp.stack(a), *(knn(x, y, 4, where=mask) for mask in masks))
    index = build_index(y, where=masks)
    assert_same(search(x, index), expected)
    assert_same(jax.vmap(search, (None, 0))(x, index), expected)
    assert_same(jax.vmap(lambda mask: search(x, build_index(y, where=mask)))(masks), expected)
    one_by_one = jax.lax.map(lambda query: search(query[None], build_index(y)), x)
    np.testing.assert_array_equal(one_by_one.indices[:, 0], search(x, y).indices)


def test_a_cosine_search_makes_no_copy_of_the_points(rows):
    x, y = rows
    program = jax.jit(lambda x, y: knn(x, y, 4, metric="cosine")).lower(x, y).compile()
    assert program.memory_analysis().temp_size_in_bytes < y.nbytes // 10

    index = build_index(y, metric="cosine")
    for k in (2, 300):  # Only a full list makes it look at all the points.
        found = radius_neighbors(x, index, 0.35, k)
        counts = (jaxops15.cdist(x, y, metric="cosine") <= 0.35).sum(1)
        assert 2 < counts.max() < 300
        np.testing.assert_array_equal(found.counts, counts)


def test_the_radius_functions_take_it(rows, rng):
    x, y = rows[0], rows[1][:500]
    where = rng.random(500) < 0.9
    index, ids = build_index(y, where=where), (np.arange(2), np.arange(500) % 2)

    def calls(points, **mask):
        return (
            radius_neighbors(x, points, 10.5, 500, **mask),
            radius_neighbors(x, points, 10.5, 2, **mask),
            knn(x, points, 3, segment_ids=ids, **mask),
            jaxops15.radius_pairs(points, 9.0, **mask),
            jaxops15.radius_reduce(lambda r, *_: r @ r, x, points, 10.5, **mask),
        )

    found = calls(index)
    assert_same(*map(jax.tree.leaves, (found, calls(y, where=where))))
    counts = ((jaxops15.cdist(x, y) <= 10.5) & where).sum(1)
    assert counts.min() > 2
    assert_same((found[0].counts, found[1].counts), (counts, counts))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((9, 3), "float32"), ((9, 20), "float64"), ((9, 20), "int8"), ((0, 20), "float32")],
)
def test_points_of_any_kind(shape, dtype, rng):
    with jax.enable_x64():
        y, k = (9 * rng.normal(size=shape)).astype(dtype), min(2, shape[0])
        x = rng.normal(size=(2, shape[1]))
        for queries in (x, np.float32(x)):
            assert_same(knn(queries, build_index(y), k), knn(queries, y, k))


def test_it_can_be_saved_with_a_program(rows):
    x, y = rows
    index = build_index(y, metric="dot")
    export = jax.export.export(search, disabled_checks=jaxops15.export_checks())
    saved = jax.export.deserialize(export(x, index).serialize())
    assert_same(saved.call(x, index), knn(x, y, 4, metric="dot"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x, index: knn(x, index, 1, metric="euclidean"),
            "built for metric='cosine'.*'euclidean'",
        ),
        (lambda x, index: knn(x, index, 1, p=1), "built for metric='cosine'.*'cityblock'"),
        (lambda x, index: knn(x, index, 1, metric=jnp.vdot), "built for metric='cosine'"),
        (lambda x, index: jaxops15.radius_pairs(index, 1.0), "built for metric='cosine'"),
        (lambda x, index: knn(x, index, 1, w=x[0]), "takes no w"),
        (lambda x, index: knn(x, index, 1, where=x[:, 0] > 0), "brings its own where"),
        (lambda x, index: knn(x, index, 1, box=1.0), "has no box"),
        (lambda x, index: knn(x[:, 1:], index, 1), "features"),
        (lambda x, index: build_index(x, metric="cityblock"), "metric"),
        (lambda x, index: build_index(x[0]), "points"),
        (lambda x, index: build_index(x, where=np.ones(3, bool)), "where"),
    ],
)
def test_wrong_calls(call, message, rows):
    with pytest.raises(ValueError, match=message):
        call(rows[0], build_index(rows[0], metric="cosine"))
