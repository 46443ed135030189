"""Quantiles and searchsorted against NumPy and exact arithmetic, where jax.numpy is wrong."""

import bisect
import itertools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops15
from jaxops15._rows import places

PERCENTS = np.arange(101)


def exact_place(method, q, n):
    """In the sorted order, for a fraction q."""
    place = q * (n - 1)
    return {
        "linear": place,
        "lower": math.floor(place),
        "higher": math.ceil(place),
        "midpoint": Fraction(math.floor(place) + math.ceil(place), 2),
        "nearest": round(place),
        "inverted_cdf": max(math.ceil(q * n) - 1, 0),
    }[method]


@pytest.mark.parametrize("method", places.METHODS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_places_are_exact_at_any_length(method, dtype):
    """Decimals take any count, and a multiple of 1 / 42 takes those on which it is an element."""
    decimals = [Fraction(k, 100) for k in range(101)] + [1 - Fraction(1, 10**k) for k in (3, 4, 6)]
    cases = [
        *itertools.product(decimals, [1, 2, 4, 100, 101, 10**6, 2**24 + 2, 2**31 - 1]),
        *((Fraction(k, 42), n + (method != "inverted_cdf")) for k in range(43) for n in (42, 4200)),
        *itertools.product([Fraction(k, 2**24) for k in (1, 12345679)], [1000, 2**20]),
    ]
    with jax.enable_x64(dtype == "float64"):
        q, n = (jnp.array([kind(case[i]) for case in cases]) for i, kind in enumerate((float, int)))
        place = jax.device_get(jax.jit(places.place_of, static_argnums=(0, 3))(method, q, n, dtype))
    for (share, count), low, high, rest, weight in zip(cases, *place, strict=True):
        found = max(int(low), 0) + Fraction(float(weight)) * (int(high) - int(low))
        assert abs(found - exact_place(method, share, count)) <= np.finfo(dtype).eps, (share, count)
        assert abs(rest + weight - 1) <= np.finfo(dtype).eps


@pytest.mark.parametrize("method", places.METHODS)
def test_every_percentile_of_0_to_100_however_q_arrives(method):
    a, q = jnp.arange(101.0), np.float32(PERCENTS / 100)
    expected = [float(exact_place(method, Fraction(k, 100), 101)) for k in range(101)]
    np.testing.assert_array_equal(jaxops15.quantile(a, q, method=method), expected)
    closed = jax.jit(lambda: jaxops15.nanquantile(a, 0.53, method=method))
    assert closed() == expected[53]


@pytest.mark.parametrize("method", places.METHODS)
def test_methods_agree_with_numpy(rng, method):
    a = rng.normal(size=(3, 4, 9)).astype("float32")
    a[0, :3, 0] = a[1, 0, 1:] = np.nan
    q = np.concatenate([np.arange(17) / 16, np.float32(rng.uniform(size=20))])
    options = {"axis": (2, 1), "method": method, "keepdims": True}
    expected = np.nanquantile(np.float64(a), q, **options)
    np.testing.assert_allclose(jaxops15.nanquantile(a, q, **options), expected, 1e-6, 2e-7)


ENDS = [(1000.1, 1000.101), (0.7, 0.70000005), (-1000, -1e-3), (-3e38, 3.2e38), (-1, 1e-9)]
ENDS += [(2e-38, 3e-38), (1e-3, 3e38), (-0.70000005, -0.7)]


def test_a_quantile_is_accurate_stays_between_its_ends_and_never_falls(rng):
    a = np.float32([*ENDS, *np.sort(rng.normal(size=(20, 2)))])
    hundredths = np.float32(PERCENTS / 100)
    near = [np.nextafter(hundredths, np.float32(end)) for end in (0, 1)]
    q = np.sort(np.concatenate([hundredths, *near, np.float32(rng.uniform(size=999))]))
    q = q[(q == 0) | (q > 1e-30)]
    found = np.float64(jaxops15.quantile(a, q, 1))
    assert (np.diff(found, axis=0) >= 0).all()
    np.testing.assert_array_equal(found[[0, -1]], a.T)

    share = np.where(np.isin(q, hundredths), np.round(np.float64(q), 2), q)[:, None]
    low, high = np.float64(a.T)
    terms = low * (1 - share), high * share
    rounding_of_q = np.where(np.isin(q, hundredths), 0, np.spacing(q) / 2)[:, None] * (high - low)
    bound = 2.0**-22 * (abs(terms[0]) + abs(terms[1])) + rounding_of_q
    assert (abs(found - sum(terms)) <= bound).all()


def test_infinite_ends():
    a = jnp.array([-jnp.inf, 1, 2, jnp.inf, jnp.inf])
    found = jaxops15.quantile(a, jnp.arange(9) / 8)
    np.testing.assert_array_equal(found, [-np.inf, -np.inf, 1, 1.5, 2, *[np.inf] * 4])


def test_q_has_a_derivative_on_an_element_too():
    slopes = jax.vmap(jax.grad(lambda q: jaxops15.quantile(jnp.arange(101.0), q)))
    np.testing.assert_array_equal(slopes(jnp.array([0, 0.5, 0.505, 1])), 100)


@pytest.mark.parametrize("kind", ["whole", "equal", "random", "huge", "shared"])
def test_weights_agree_with_numpy(rng, kind):
    a = rng.normal(size=(20, 3, 5)).astype("float32")
    a[:2, 0] = np.nan
    weights = {
        "whole": rng.integers(0, 4, a.shape),
        "equal": np.full(a.shape, 0.01),
        "random": rng.uniform(size=a.shape) ** 30,
        "huge": rng.uniform(size=a.shape) * 1e38,
        "shared": rng.integers(0, 4, (5, 20)),
    }[kind].astype("float32")
    options = {"axis": (2, 0), "method": "inverted_cdf"}
    found = jaxops15.nanquantile(a, PERCENTS / 100, weights=weights, **options)
    full = np.broadcast_to(weights.T[:, None], a.shape) if kind == "shared" else weights
    for row in range(3):
        values, counts = a[:, row].ravel(), full[:, row].ravel()
        kept = ~np.isnan(values) & (counts > 0)
        order = np.argsort(values[kept])
        sums = list(itertools.accumulate(Fraction(float(w)) for w in counts[kept][order]))
        ranks = [bisect.bisect_left(sums, sums[-1] * Fraction(k, 100)) for k in range(101)]
        np.testing.assert_array_equal(found[:, row], values[kept][order][ranks])
    expected = np.quantile(a, 0.375, weights=np.float64(weights), **options)
    np.testing.assert_array_equal(jaxops15.quantile(a, 0.375, weights=weights, **options), expected)


def test_weights_that_cannot_be_used_give_nan():
    weights = jnp.array([[1, 2], [0, 0], [-1, 2], [jnp.inf, 1], [jnp.nan, 1]])
    options = {"axis": 1, "method": "inverted_cdf"}
    found = jax.jit(lambda w: jaxops15.quantile(jnp.ones((5, 2)), 0.5, weights=w, **options))
    np.testing.assert_array_equal(found(weights), [1, *[np.nan] * 4])


def awkward(dtype):
    """Sorted values at and beside the limits of every dtype."""
    limits = [sign * 2**k + step for k in (0, 7, 8, 11, 24, 31, 32, 53, 63, 64) for sign, step in
              itertools.product((-1, 1), (-3, -1, 0, 1, 3))]  # fmt: skip
    if jnp.issubdtype(dtype, jnp.floating):
        with np.errstate(over="ignore"):
            values = np.array([*map(float, limits), 0.1, -0.5, 99.5, np.inf, -np.inf]).astype(dtype)
        return np.append(np.sort(np.float64(values)), np.nan).astype(dtype)
    least, most = (0, 1) if dtype == "bool" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return np.array(sorted(k for k in limits if least <= k <= most), dtype)


@pytest.mark.parametrize(
    "dtypes",
    [
        ("uint8", "int32", "uint32", "float32"),
        ("int64", "uint64", "float32", "float64"),
        ("bool", "int8", "bfloat16", "float16"),
        ("int32", "bfloat16", "float32"),
    ],
)
@pytest.mark.halved
def test_searchsorted_compares_any_two_dtypes_exactly(dtypes):
    def keys(array):  # Python compares integers and floats exactly.
        return [(x != x, x if x == x else 0) for x in array.tolist()]

    sides = {"left": bisect.bisect_left, "right": bisect.bisect_right}
    pairs = list(itertools.permutations(map(awkward, dtypes), 2))
    with jax.enable_x64("int64" in dtypes):
        search = jax.jit(lambda ps: [[jaxops15.searchsorted(*p, s) for s in sides] for p in ps])
        results = jax.device_get(search(pairs))
    for (a, v), found in zip(pairs, results, strict=True):
        expected = [[place(keys(a), key) for key in keys(v)] for place in sides.values()]
        np.testing.assert_array_equal(found, expected, f"{v.dtype} in {a.dtype}")


def test_searchsorted_of_python_numbers():
    assert jaxops15.searchsorted(np.uint8([10, 100, 200]), 300) == 3
    assert jaxops15.searchsorted(np.uint32([1, 5, 3e9, 4e9]), 3_000_000_001) == 3
    assert jaxops15.searchsorted(jnp.bfloat16([256, 258]), 257.0) == 1


def test_a_traced_sorter_that_is_out_of_range_marks_the_result():
    search = jax.jit(lambda sorter: jaxops15.searchsorted(jnp.arange(3), 1, sorter=sorter))
    assert [search(jnp.array([0, 1, last])) for last in (2, 3)] == [1, -1]
