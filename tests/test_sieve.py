"""The CPU's sieve, and its loop for the nearest of a few points. Neither may change a bit."""

import contextlib
import functools

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import using
from sieve import assert_same, sifting, unsifted, without_vnni

from benchmarks import data
from jaxops15 import knn

pytestmark = pytest.mark.arithmetic
each_isa = pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])


def scaled(factor):
    return lambda rng, rows, d: factor * data.gaussian(rng, rows, d)


def with_junk(rng, rows, d):
    factors = rng.choice([1, 0, 1e-30, 1e30, np.inf, np.nan], (rows, 1), p=[0.99, *[0.002] * 5])
    return factors * data.gaussian(rng, rows, d)


def two_features(rng, rows, d):
    """What rounding leaves over points at other rows, so the bounds are tight. Both are at a
    byte's limit, and share a 16-bit sum."""
    return data.gaussian(rng, rows, d) * np.isin(np.arange(d), (0, -(-d // 4)))


def parallel(rng, rows, d):
    """The products of runs are as large as they can be."""
    return data.gaussian(rng, rows, 1) * rng.choice([-1, 1], d) + 0.01 * data.gaussian(rng, rows, d)


def few_values(rng, rows, d):
    return rng.integers(-1, 2, (rows, d))


EASY = data.gaussian, few_values
HARD = data.offset, data.plane, with_junk, two_features, parallel
EXTREME = *map(scaled, (1e-22, 1e-14, 1e14, 1e18)), data.clusters(4, 0), data.clusters(4, 1e-5)


@each_isa
@pytest.mark.parametrize(
    ("metric", "n", "d"),
    [("euclidean", 270, 33), ("sqeuclidean", 83, 150), ("cosine", 83, 70), ("dot", 530, 200)],
)
def test_no_bit_changes(metric, n, d, isa, rng):
    m = 4000
    where = rng.random(m) < 0.9
    with using(isa), np.errstate(invalid="ignore"):
        for kind in (*EASY, *HARD, *EXTREME):
            x, y = np.split(np.float32(kind(rng, n + m, d)), [n])
            y[-20:] = x[:20]
            expected = unsifted(x, y, 3, metric, where)
            for arithmetic in (contextlib.nullcontext, without_vnni):
                with arithmetic():
                    found, spared = sifting(
                        functools.partial(knn, x, y, 3, metric=metric, where=where)
                    )
                assert_same(found, expected)
                assert (
                    spared > 0.8 * n * m or kind not in EASY or (metric, isa) == ("dot", "baseline")
                )


@each_isa
@pytest.mark.parametrize(
    ("n", "m", "d", "k", "dtype"),
    [
        (700, 256, 64, 1, "float32"),  # One round.
        (300, 3000, 48, 2, "bfloat16"),  # The points are rounded ahead of the tasks.
        (16, 40_000, 100, 40, "float16"),  # Tasks share the queries, and keep pools.
    ],
)
def test_each_way_to_share_out_the_work(n, m, d, k, dtype, isa, rng):
    x, y = (jnp.asarray(data.gaussian(rng, rows, d), dtype) for rows in (n, m))
    with using(isa):
        found, spared = sifting(lambda: knn(x, y, k, metric="cosine", dtype="float32"))
        assert_same(found, unsifted(x, y, k, "cosine"))
    assert spared > 0.5 * n * m


@pytest.mark.parametrize("k", [1, 4])
def test_a_point_that_is_left_out_sets_no_reach(k, rng):
    x = data.gaussian(rng, 2500, 64)
    found, spared = sifting(lambda: knn(x, x, k, exclude_self=True))
    assert_same(found, unsifted(x, x, k, "euclidean", ~np.eye(len(x), dtype=bool)))
    assert spared > 0.9 * len(x) ** 2


@each_isa
def test_tight_clusters_take_the_finer_sieve(isa, rng):
    x, y = np.split(data.clusters(2, 0.01)(rng, 2048 + 6000, 64), [2048])
    with using(isa):
        found, spared = sifting(lambda: knn(x, y, 1))
        assert_same((a[:64] for a in found), unsifted(x[:64], y, 1, "euclidean"))
    assert spared > 0.7 * len(x) * len(y)  # Bytes cannot rule out a query's own half.


@each_isa
@pytest.mark.parametrize(
    ("metric", "m", "d"),
    [("euclidean", 7, 3), ("sqeuclidean", 16, 70), ("cosine", 32, 20), ("dot", 9, 2)],
)
def test_the_nearest_of_a_few_points(metric, m, d, isa, rng):
    def nearly_tied(rng, rows, d):
        """Squares that differ in their last bits have one root."""
        return few_values(rng, rows, d) + 1e-7 * data.gaussian(rng, rows, d)

    where = np.arange(m) != 2
    with using(isa), np.errstate(invalid="ignore"):
        for kind in (*EASY, nearly_tied, with_junk, *EXTREME, scaled(1e20)):
            x, y = np.split(np.float32(kind(rng, 1501 + m, d)), [1501])
            x[:m] = y
            assert_same(knn(x, y, 1, metric=metric, where=where), unsifted(x, y, 1, metric, where))
