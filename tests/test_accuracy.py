"""The accuracy promises, over whole ranges and on data that is chosen to break them."""

import functools

import exact
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from plugins.sharing import once
from table import bce

from jaxops15 import addcmul, atanh, cdist, reciprocal

pytestmark = [pytest.mark.arithmetic, pytest.mark.usefixtures("native")]


def between(low, high, count, dtype, rng):
    """Numbers that are spread evenly over the bit patterns, and so over the exponents."""
    bits = np.array([low, high], dtype).view(f"i{np.dtype(dtype).itemsize}")
    return rng.integers(*bits, count, dtype=bits.dtype).view(dtype)


def test_atanh_is_within_two_ulp(wide_dtype, rng):
    info = np.finfo(wide_dtype)
    x = np.concatenate(
        [
            between(info.tiny, 1, 20_000, wide_dtype, rng),
            rng.uniform(-1, 1, 60_000).astype(wide_dtype),
            1 - between(info.epsneg, 0.5, 20_000, wide_dtype, rng),
        ]
    )
    expected = np.arctanh(exact.wide(x))
    ulps = np.abs(exact.wide(atanh(x)) - expected) / np.spacing(np.abs(expected).astype(wide_dtype))
    assert ulps.max() <= 2


def test_float64_against_mpmath():
    x = np.array([1e-200, 1e-8, 0.3, 1 / 3, 0.6, 1 - 2.0**-53])
    logits = np.array([-700, -40, -1e-3, 0, 2, 30, 690])
    with jax.enable_x64(), mpmath.workdps(50):
        for value, actual in zip(x, np.asarray(atanh(x)), strict=True):
            assert abs(actual - mpmath.atanh(value)) <= 2 * np.spacing(actual)
        for value, actual in zip(logits, np.asarray(bce(logits, 1, reduction="none")), strict=True):
            assert abs(actual / mpmath.log1p(mpmath.exp(-value)) - 1) <= 1e-6 * 2.0**-29


def test_reciprocal_is_correctly_rounded(wide_dtype, rng):
    tiny = np.finfo(wide_dtype).tiny
    x = between(tiny, 1 / tiny, 50_000, wide_dtype, rng)
    np.testing.assert_array_equal(reciprocal(x), 1 / x, strict=True)


@pytest.mark.parametrize("half", [jnp.float16, jnp.bfloat16])
def test_every_half_is_read_exactly_and_written_with_one_rounding(half):
    x = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        x = x[~(np.abs(x.astype("float32")) < 2.0**-120) | (x == 0)]  # Those may flush.
        for value in (1.0, 1.5, 0.7):  # 1.5 makes ties.
            expected = (x.astype("float32") * np.float32(value)).astype(half)
            np.testing.assert_array_equal(
                exact.wide(addcmul(0, x, 1, value=value)), exact.wide(expected)
            )


def test_bce_and_its_gradient_are_relatively_accurate_in_the_tails(wide_dtype, rng):
    limit = -np.log(np.finfo(wide_dtype).tiny) - 1
    sizes = [
        rng.uniform(0, limit, 15_000),
        rng.uniform(0, 4, 15_000),
        10 ** rng.uniform(-30, 0, 999),
    ]
    x = (np.concatenate(sizes) * rng.choice([-1, 1], 30_999)).astype(wide_dtype)
    y = rng.random(x.shape) < 0.5
    loss, pullback = jax.vjp(lambda x: bce(x, y, reduction="none"), x)
    exact.assert_within(loss, exact.bce(x, y), 1e-6)
    sign = np.where(y, -1, 1)
    exact.assert_within(
        *pullback(np.ones_like(x)), sign / (1 + np.exp(-sign * exact.wide(x))), 1e-6
    )


def test_a_large_weight_recovers_a_loss_that_would_underflow():
    x, w = np.array([90, 100, 150], "float32"), np.float32(1e30)
    exact.assert_within(bce(x, 1, w, reduction="none"), exact.bce(x, 1, w), 1e-6)
    slopes = jax.grad(lambda x: bce(x, 1, w, reduction="sum"))(x)
    exact.assert_within(slopes, -exact.bce(x, 1, w), 1e-6)


@pytest.mark.parametrize(
    ("logit", "dtype"), [(3e38, "float32"), (-86, "float32"), (900, "float16")]
)
def test_a_mean_is_in_range_even_if_its_sum_or_its_scaled_terms_are_not(logit, dtype):
    x = np.full(70_000, logit, dtype)
    exact.assert_within(bce(x, 0), exact.bce(x[0], 0), 2e-6)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((600_001,), None),
        ((150_000, 3), 0),
        ((3, 150_000), 1),
        ((300, 1100), 0),
        ((70, 9, 500), (0, 2)),
    ],
)
def test_long_sums_of_equal_terms_do_not_drift(shape, axis, wide_dtype):
    x = np.full(shape, 0.1, wide_dtype)
    loss = bce(x, 0, axis=axis)
    exact.assert_within(loss, np.full(loss.shape, exact.bce(x.flat[0], 0)), 2e-6)


def awkward(kind, rng, dtype):
    """Two sets of rows."""
    info = np.finfo(dtype)
    x, y = rng.normal(size=(19, 37)), rng.normal(size=(23, 37))
    match kind:
        case "near duplicates":
            y[:19] = x * (1 + 16 * info.eps * rng.normal(size=x.shape))
        case "duplicates":
            x, y = (rng.integers(0, 2, (3, 37))[rng.integers(0, 3, n)] for n in (19, 23))
        case "offset":
            x, y = x + 1000, y + 1000
        case "huge" | "tiny":
            scale = info.max**0.75 if kind == "huge" else info.tiny**0.75
            x, y = x * scale, y * scale
        case "every scale":
            x, y = (a * info.max ** rng.uniform(-0.7, 0.7, (len(a), 1)) for a in (x, y))
        case "tiny among duplicates":
            x, y = np.zeros_like(x), np.zeros_like(y)
            x[:, 0] = y[:, 0] = 1
            y[::5, 7] = info.tiny**0.9
    return x.astype(dtype), y.astype(dtype)


@functools.cache
def derivatives(**metric):
    def run(x, y, g, tx, ty):
        f = functools.partial(cdist, **metric)
        distances, pullback = jax.vjp(f, x, y)
        return distances, pullback(g), jax.jvp(f, (x, y), (tx, ty))[1]

    return jax.jit(run)


def check_cdist(x, y, g, rng, **metric):
    tx, ty = (rng.normal(size=a.shape).astype(a.dtype) for a in (x, y))
    distances, gradients, tangent = derivatives(**metric)(x, y, g, tx, ty)
    expected = once(lambda: exact.cdist(x, y, **metric))
    exact.assert_within(distances, expected, exact.distance_bound(**metric))
    exact.assert_cdist_gradients(*gradients, x, y, g, **metric)
    exact.assert_cdist_tangent(tangent, x, y, tx, ty, **metric)


KINDS = [
    "near duplicates",
    "duplicates",
    "offset",
    "huge",
    "tiny",
    "every scale",
    "tiny among duplicates",
]


@pytest.mark.parametrize("p", [0.5, 1, 1.1, 2, 3, 4, 5, 2.5, 25, 300, np.inf])
@pytest.mark.halved
def test_cdist_and_its_derivatives_on_awkward_data(p, wide_dtype, rng):
    for kind in KINDS:
        x, y = awkward(kind, rng, wide_dtype)
        check_cdist(x, y, rng.normal(size=(19, 23)).astype(wide_dtype), rng, p=p)


@pytest.mark.parametrize("p", [1, 2, 3, 2.5])
@pytest.mark.parametrize(
    ("data", "cotangent"), [(1e-25, 1e30), (1e25, 1e-30), (1e25, 1e30), (1e-25, 1e-30)]
)
def test_cdist_gradients_at_any_scale_of_data_and_cotangent(data, cotangent, p, rng):
    x, y = (data * a for a in awkward("plain", rng, "float32"))
    check_cdist(x, y, cotangent * rng.uniform(1, 2, (19, 23)).astype("float32"), rng, p=p)


def test_squared_distances_whose_terms_underflow():
    x, y = np.full((20, 4000), 1e-20, "float32"), np.zeros((20, 4000), "float32")
    exact.assert_within(
        cdist(x, y, metric="sqeuclidean"), exact.cdist(x, y, metric="sqeuclidean"), 1e-5
    )


def test_extreme_orders():
    x, y = np.array([[3, 0.5], [0, 7], [0, 0]], "float32"), np.zeros((1, 2), "float32")
    for p in (1e6, 1e12, 1e300):
        np.testing.assert_allclose(cdist(x, y, p), [[3], [7], [0]], 1e-6)
    exact.assert_within(cdist(x, y, 0.02), exact.cdist(x, y, 0.02), 1e-5 / 0.02)
    np.testing.assert_array_equal(cdist(x, y, 1e-300)[::2], [[np.inf], [0]])


@pytest.mark.parametrize("p", [1, 2, np.inf])
@pytest.mark.parametrize(
    ("n", "m", "d"), [(1, 2, 100_000), (7, 17, 9000), (2, 40_000, 3), (40_000, 1, 3)]
)
@pytest.mark.halved
def test_long_sums_in_cdist_do_not_drift(n, m, d, p, wide_dtype, rng):
    x, y = np.full((n, d), 0.1, wide_dtype), np.zeros((m, d), wide_dtype)
    x[:, 0] = 30  # One large term, beside which a plain sum loses the others.
    distances, pullback = jax.vjp(lambda x, y: cdist(x, y, p), x, y)
    exact.assert_within(distances, np.full((n, m), exact.cdist(x[:1], y[:1], p)), 1e-5)
    slope = exact.slopes(x[:1], y[:1], p)[0] * exact.wide(wide_dtype.type(0.1))
    dx, dy = pullback(np.full((n, m), 0.1, wide_dtype))
    exact.assert_within(dx, np.broadcast_to(m * slope, x.shape), 1e-5)
    exact.assert_within(dy, np.broadcast_to(-n * slope, y.shape), 1e-5)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, np.inf])
def test_cdist_of_a_set_with_itself_is_symmetric(p, native, rng):
    x = rng.normal(size=(70, 150)).astype("float32")
    x[:9] *= 1e-30
    distances = np.asarray(cdist(x, x, p))
    np.testing.assert_array_equal(np.diag(distances), 0)
    on_tensor_cores = p == 2 and native.startswith("cuda")
    np.testing.assert_allclose(distances, distances.T, rtol=2e-5 if on_tensor_cores else 0)
