"""The CPU's Euclidean distances and gradients by products of split rows."""

import contextlib
import ctypes
import pathlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import using
from scipy.spatial import distance

import jaxops15
from benchmarks import data
from jaxops15._core.native import cpu

pytestmark = pytest.mark.arithmetic
WAYS = {"differences": -1, "chosen": 0, "plain": 1, "paired": 2}


@contextlib.contextmanager
def going_by(isa, way):
    """Gives the pairs that were multiplied and repaired, once it has ended."""
    with using(isa):
        library = ctypes.CDLL(pathlib.Path(cpu.__file__).with_name(f"libkernels_{isa}.so"))
        names = "forced_products", "multiplied", "repaired"
        forced, multiplied, repaired = (
            ctypes.c_int64.in_dll(library, f"jaxops15_{k}") for k in names
        )
        forced.value, multiplied.value, repaired.value = WAYS[way], 0, 0
        counts = types.SimpleNamespace(multiplied=multiplied, repaired=repaired)
        try:
            yield counts
        finally:
            forced.value = 0


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def isa(request):
    return request.param


@pytest.fixture(params=["plain", "paired"])
def products(request, isa):
    with going_by(isa, request.param) as counts:
        yield counts
        assert counts.multiplied.value > 0


def sides(points, rng, n, m, d):
    return np.split(np.float32(points(rng, n + m, d)), [n])


def assert_exact(x, y, metric="euclidean", tolerance=5e-6):
    found = jaxops15.cdist(x, y, metric=metric)
    np.testing.assert_allclose(found, distance.cdist(x, y, metric), tolerance)


def assert_gradients_exact(x, y, g, metric="euclidean"):
    ends = np.float64(x)[:, None] - y
    lengths = np.linalg.norm(ends, axis=-1, keepdims=True)
    terms = (
        g[..., None] * ends * (1 / np.where(lengths, lengths, 1) if metric == "euclidean" else 2)
    )
    terms = np.where(g[..., None] == 0, 0, terms)
    found = jax.vjp(lambda x, y: jaxops15.cdist(x, y, metric=metric), x, y)[1](g)
    for gradient, axis, sign in zip(found, (1, 0), (1, -1), strict=True):
        error = np.linalg.norm(gradient - sign * terms.sum(axis), axis=-1)
        assert (error <= 1e-5 * np.linalg.norm(terms, axis=-1).sum(axis)).all()


KINDS = {
    "gaussian": data.gaussian,
    "offset": data.offset,
    "patches": data.patches,
    "plane": data.plane,
    "2 clusters": data.clusters(2, 1e-4),
    "10 clusters": data.clusters(10),
    "duplicates": data.clusters(10, 0),
    "tiny": lambda *a: data.gaussian(*a) * 1e-25,
    "huge": lambda *a: data.gaussian(*a) * 1e25,
    "uneven": lambda rng, n, d: data.gaussian(rng, n, d) * np.geomspace(1e-6, 1e6, n)[:, None],
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_pair_is_exact_whatever_the_data(products, rng, kind):
    x, y = sides(KINDS[kind], rng, 131, 203, 56)
    y[:9] = x[:9]
    assert_exact(x, y)
    assert_gradients_exact(x, y, rng.standard_normal((131, 203), "float32"))


@pytest.mark.parametrize("d", [24, 49, 97, 128, 770])
def test_any_length_of_rows(products, rng, d):
    x, y = sides(data.offset, rng, 70, 150, d)
    assert_exact(x, y, "sqeuclidean", 1e-5)
    assert products.repaired.value < 0.05 * products.multiplied.value
    assert_gradients_exact(x, y, rng.standard_normal((70, 150), "float32"), "sqeuclidean")
    assert_exact(x - 1000, y - 1000, "cosine", 1e-5)


@pytest.mark.parametrize("kind", ["2 clusters", "plane"])
def test_directions_spare_nearly_all_repairs(products, rng, kind):
    assert_exact(*sides(KINDS[kind], rng, 300, 300, 128))
    assert products.repaired.value < 0.01 * products.multiplied.value


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_repairs_of_long_rows_tell_copies_from_squares_that_underflow(products, rng, dtype):
    x = data.gaussian(rng, 70, 555).astype(dtype)
    x[:, 0] = 0
    y = np.float32(np.r_[x, x, x + 1e-3 * data.gaussian(rng, 70, 555)])
    y[:70, 0] = 1e-25
    assert_exact(x, y)
    assert products.repaired.value >= 3 * 70


@pytest.mark.parametrize("d", [48, 480])
def test_rows_that_are_built_against_the_bound(products, rng, d):
    """A large feature leads each run, and each later product just fails to change the sum. Rows of
    other signs keep the centre near 0, and the pairs' distances sweep across the threshold."""
    small = np.sqrt(2.0**-24 * rng.uniform(0.2, 1, (400, 1)))
    rows = np.where(np.arange(d) % 48 == 0, 1, small * rng.choice([1, 1.4, 2], (400, 1)))
    rows *= np.geomspace(1, 8, 400)[:, None]
    filler = rng.choice([-1, 1], (4000, d)) * np.abs(rows).mean() * 8
    x, y = np.float32(rows[::2]), np.float32(rng.permutation(np.r_[rows[1::2], filler]))
    assert_exact(x, y, "sqeuclidean", 1e-5)
    assert 0 < products.repaired.value < 200 * 200


def test_cdist_is_symmetric_and_pdist_is_its_triangle(products, rng):
    x = np.float32(data.patches(rng, 1100, 64))
    square = np.asarray(jaxops15.cdist(x, x))
    np.testing.assert_array_equal(square, square.T)
    np.testing.assert_allclose(jaxops15.pdist(x), distance.pdist(x), 5e-6)


def test_small_integers_keep_exact_squares(products, rng):
    x, y = sides(lambda rng, *shape: rng.integers(0, 2, shape), rng, 200, 200, 100)
    assert_exact(x, y, "sqeuclidean", 0)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, 1e12])
def test_a_bad_row_spoils_no_other_pair_even_in_the_sample(products, rng, value):
    x, y = sides(data.clusters(2), rng, 140, 140, 32)
    x[0, 3] = y[0, 5] = y[86] = value  # The sample begins with these two of y.
    found, expected = jaxops15.cdist(x, y), distance.cdist(x, y)
    np.testing.assert_allclose(found, expected, 5e-6)
    assert products.repaired.value < 0.1 * products.multiplied.value
    g = rng.standard_normal((140, 140), "float32")
    g[0] = g[:, 0] = g[:, 86] = 0
    with np.errstate(invalid="ignore"):
        assert_gradients_exact(x, y, g)


def padded(rng, n, m, d):
    """Half of each side's rows hold NaN, and have no cotangent."""
    x, y = sides(data.gaussian, rng, n, m, d)
    x[n // 2 :], y[::2, -1] = np.nan, np.nan
    g = rng.standard_normal((n, m), "float32")
    g[n // 2 :] = g[:, ::2] = 0
    return x, y, g


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_padding_of_nan_needs_no_repairs(products, rng, metric):
    x, y, g = padded(rng, 70, 150, 70)
    assert_exact(x, y, metric)
    assert_gradients_exact(x, y, g, metric)
    assert products.repaired.value < 0.01 * products.multiplied.value


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_infinite_rows_need_repairs_only_against_each_other(products, rng, metric):
    x, y = sides(data.gaussian, rng, 70, 150, 70)
    x[:20, 3], x[20:30, 69], y[:10, 3], y[10:20, 3] = np.inf, -np.inf, np.inf, -np.inf
    x[0, 0], y[20] = np.nan, 1e15
    assert_exact(x, y, metric)
    assert products.repaired.value < 0.1 * products.multiplied.value


@pytest.mark.parametrize("way", ["differences", "plain"])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_one_cotangent_among_padding_brings_nan_to_its_own_rows_alone(isa, rng, way, metric):
    x, y, g = padded(rng, 70, 150, 70)
    with going_by(isa, way):
        assert_gradients_exact(x, y, g, metric)
        g[3, 140] = 1
        dx, dy = map(np.isnan, jax.vjp(lambda *a: jaxops15.cdist(*a, metric), x, y)[1](g))
    features = np.arange(70) >= (0 if metric == "euclidean" else 69)
    np.testing.assert_array_equal(dx, np.outer(np.arange(70) == 3, features))
    np.testing.assert_array_equal(dy, np.outer(np.arange(150) == 140, features))


def test_batches_and_half_types(products, rng):
    x, y = (rng.standard_normal(shape, "float32") for shape in ((2, 1, 50, 40), (3, 90, 40)))
    y *= np.float32([1, 100, 1e-3])[:, None, None]
    expected = np.linalg.norm(np.float64(x)[..., None, :] - y[:, None], axis=-1)
    np.testing.assert_allclose(jaxops15.cdist(x, y), expected, 5e-6)
    halves = jnp.bfloat16(x[0, 0]), jnp.bfloat16(y[0])
    expected = distance.cdist(*map(np.float64, halves))
    np.testing.assert_allclose(np.float64(jaxops15.cdist(*halves)), expected, 2.0**-8)


def test_gradients_in_parts_and_in_batches(products, rng):
    x, y = sides(data.patches, rng, 20, 2500, 32)
    assert_gradients_exact(x, y, rng.standard_normal((20, 2500), "float32") * np.float32(1e20))
    assert_gradients_exact(x, y, np.ones((20, 2500), "float32"))
    gradient = jax.grad(lambda x, y: jaxops15.cdist(x, y).sum())
    x, y = x.reshape(2, 10, 32), y.reshape(2, 1250, 32)
    np.testing.assert_array_equal(jax.vmap(gradient)(x, y)[1], gradient(x[1], y[1]))


def test_distances_of_other_rows_never_vouch_for_a_gradient(isa, rng):
    """With weights, or at second order, they do not show which pairs are close."""
    x, y = sides(data.gaussian, rng, 40, 40, 32)
    with going_by(isa, "plain") as counts:
        jax.block_until_ready(jax.grad(lambda x: jaxops15.cdist(x, y, w=x[0] ** 2).sum())(x))
        assert counts.multiplied.value == 0
        gradient = jax.grad(lambda x: jaxops15.cdist(x, y, "sqeuclidean").sum())
        _, push = jax.block_until_ready(jax.linearize(gradient, x))
        before = counts.multiplied.value
        np.testing.assert_allclose(push(x), 80 * x, 1e-5)
        assert counts.multiplied.value == before


def test_the_data_choose(rng):
    isa = jaxops15.info().instruction_set
    for points, multiplied in (
        (data.gaussian, True),
        (data.clusters(3, 0), False),
        (KINDS["tiny"], False),
        (lambda *a: np.where(np.arange(3000)[:, None] % 4, np.nan, data.gaussian(*a)), True),
    ):
        with going_by(isa, "chosen") as counts:
            assert_exact(*sides(points, rng, 1500, 1500, 256))
            assert multiplied == (counts.multiplied.value > 0)


def test_kernel_sums_of_long_rows(products, rng):
    x, y = sides(data.patches, rng, 150, 333, 64)
    v = rng.uniform(size=(333, 2)).astype("float32")
    expected = np.exp(-0.5 * distance.cdist(x, y, "sqeuclidean")) @ v
    found = jaxops15.kernel_matmul(x, y, v, scale=0.5, metric="sqeuclidean")
    np.testing.assert_allclose(found, expected, 1e-5)
