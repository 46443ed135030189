"""median, quantile, their NaN-skipping forms, and searchsorted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import using
from probes import assert_trees_close, kernels_in

import jaxops15

METHODS = "linear", "lower", "higher", "midpoint", "nearest", "inverted_cdf"
DTYPES = "bool", "int8", "uint16", "int32", "uint64", "bfloat16", "float16", "float32", "float64"


@pytest.fixture(params=["baseline", "avx2", "avx512", "reference"])
def cpu(request):
    with using(request.param):
        yield


def test_the_kernels_run():
    x = jnp.ones(9)
    assert (
        kernels_in(jaxops15.nanmedian, x) == kernels_in(jaxops15.quantile, x, x) == ["select_ranks"]
    )
    assert kernels_in(jaxops15.searchsorted, x, x) == ["searchsorted"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.halved
def test_every_dtype_agrees_with_jax(cpu, rng, dtype):
    with jax.enable_x64("64" in dtype):
        a = jnp.asarray(rng.integers(-60, 60, (3, 250)) % (2 if dtype == "bool" else 127), dtype)
        assert_trees_close(jaxops15.median(a, 1), jnp.median(a, 1), 0)
        for side in ("left", "right"):
            given = jnp.sort(a[0]), a[1:], side
            assert_trees_close(jaxops15.searchsorted(*given), jnp.searchsorted(*given), 0)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()])
@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.halved
def test_axes_and_nan(rng, axis, keepdims):
    a = rng.normal(size=(4, 5, 6)).astype("float32")
    a[1, 2], a[3, 0, 0] = np.nan, -np.nan
    for name, q in (("median", ()), ("quantile", (0.3,)), ("quantile", (np.float32([1, 0.1]),))):
        for function in (name, f"nan{name}"):
            found = getattr(jaxops15, function)(a, *q, axis=axis, keepdims=keepdims)
            expected = getattr(jnp, function)(a, *q, axis=axis, keepdims=keepdims)
            np.testing.assert_allclose(found, expected, 1e-6, 1e-6, strict=True)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.halved
def test_methods_and_derivatives_agree_with_jax(cpu, rng, method):
    a, q = (
        rng.integers(0, 9, (3, 21)).astype("float32"),
        np.float32([0.01, 0.125, 0.33, 0.52, 0.99]),
    )
    g = rng.normal(size=(5, 3)).astype("float32")

    def everything(module):
        value, pullback = jax.vjp(functools.partial(module.quantile, axis=1, method=method), a, q)
        return value, pullback(g), jax.jacfwd(lambda a: module.nanmedian(a, 0))(a)

    assert_trees_close(everything(jaxops15), everything(jnp), 1e-6)


def long_rows(rng, n):
    normal = rng.standard_normal(n, "float32")
    # The sample takes one element from each of 8192 stretches, at golden places.
    misleading = normal.copy()
    places = (np.arange(8192) + np.arange(8192) * (1 + 5**0.5) / 2 % 1) / 8192
    misleading[(places * n).astype(int)] += 100
    two_values, with_nan = np.float32(normal > 0), np.where(normal > -1, np.nan, normal)
    return np.stack(
        [normal, np.sort(normal), np.ones_like(normal), two_values, with_nan, misleading]
    )


@pytest.mark.parametrize("n", [5000, 2**18 + 3])
@pytest.mark.parametrize("q", [[0.5], [0, 0.01, 0.99, 1]])
@pytest.mark.arithmetic
def test_long_rows_are_exact(cpu, rng, n, q):
    a = long_rows(rng, n)
    found = jaxops15.nanquantile(a, np.float32(q), 1, method="lower")
    counts = (~np.isnan(a)).sum(1)
    ranks = np.int64(np.round(np.multiply(q, 100)))[:, None] * (counts - 1) // 100
    np.testing.assert_array_equal(found, np.sort(a)[np.arange(6), ranks])


def test_a_median_has_exact_ranks_beyond_float32s_integers():
    a = jnp.arange(2**24 + 3) - (2**23 + 1)
    assert jaxops15.median(a) == 0
    assert jaxops15.quantile(a[:-1], 1.0) == 2**23


def test_infinities_and_extremes(cpu):
    assert jaxops15.median(jnp.array([3e38, 3.2e38])) == pytest.approx(3.1e38)
    assert jaxops15.quantile(jnp.array([1, jnp.inf, jnp.inf]), 0.5) == jnp.inf
    assert jnp.isnan(jaxops15.nanmedian(jnp.full(3, jnp.nan)))
    assert jnp.isnan(jax.jit(jaxops15.quantile)(jnp.ones(3), 1.5))
    a = jnp.array([-jnp.inf, -0.0, 0.0, 1, jnp.inf, jnp.nan])
    for side in ("left", "right"):
        np.testing.assert_array_equal(
            jaxops15.searchsorted(a, -a, side), np.searchsorted(a, -a, side)
        )


@pytest.mark.parametrize("m", [0, 1, 2, 7, 1000])
def test_searchsorted_at_any_length_and_with_a_sorter(rng, m):
    a, v = rng.integers(0, 50, m, "int32"), rng.uniform(-1, 51, 600).astype("float32")
    found = jaxops15.searchsorted(a, v, sorter=np.argsort(a) if m else None)
    np.testing.assert_array_equal(found, np.searchsorted(np.sort(a), v))
    assert jaxops15.searchsorted(np.sort(a), 99) == m


def test_under_vmap_a_shared_array_is_not_copied(rng):
    a, v = (
        np.sort(rng.normal(size=10_000)).astype("float32"),
        rng.uniform(size=3000).astype("float32"),
    )
    for function in (jaxops15.searchsorted, jaxops15.quantile):
        mapped = jax.jit(jax.vmap(function, (None, 0))).lower(a, v).compile()
        assert mapped.memory_analysis().temp_size_in_bytes < 1e6
        np.testing.assert_allclose(mapped(a, v), function(a, v), 1e-6, 1e-7)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("axis", [0, 1])
def test_sharded_arrays(rng, kind, axis):
    def run(a):
        gradient = jax.grad(lambda a: jaxops15.quantile(a, jnp.array([0.2, 0.5]), axis).sum())(a)
        weighted = jaxops15.nanquantile(a, 0.3, axis, method="inverted_cdf", weights=abs(a))
        found = jaxops15.searchsorted(jnp.arange(3), a)
        return jaxops15.nanmedian(a, axis), gradient, weighted, found

    a = rng.normal(size=(8, 12)).astype("float32")
    expected = run(a)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (getattr(jax.sharding.AxisType, kind),))):
        assert_trees_close(jax.jit(run)(jax.device_put(a, jax.P("a"))), expected, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: jaxops15.quantile(a, 50), "Divide a percentile by 100"),
        (lambda a: jaxops15.nanquantile(a, 50, weights=a), "Divide a percentile by 100"),
        (lambda a: jaxops15.quantile(a, a), "a vector of them"),
        (lambda a: jaxops15.quantile(a, 0.5, method="hazen"), "method must be one of"),
        (lambda a: jaxops15.median(a[:0]), "empty sequence"),
        (lambda a: jaxops15.median(a, 2), "does not fit"),
        (lambda a: jaxops15.median(a, overwrite_input=True), "cannot be changed"),
        (lambda a: jaxops15.searchsorted(a, 1), "a must be a vector"),
        (lambda a: jaxops15.searchsorted(a[0], 1, sorter=np.arange(1, 3)), "out of range"),
        (lambda a: jaxops15.quantile(a, 0.5, weights=a), "weights need method"),
        (lambda a: jaxops15.quantile(a, 0.5, method="inverted_cdf", weights=-a), "negative"),
        (lambda a: jaxops15.quantile(a, 0.5, method="inverted_cdf", weights=a[0]), "a's shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones((2, 2)))
