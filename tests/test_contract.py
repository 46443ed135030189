"""Cases that trip other libraries. Each stands for its kind."""

import functools

import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from plugins.sharing import expected_of, jit_once
from table import bce

from jaxops15 import addcmul, atanh, cdist, reciprocal

pytestmark = pytest.mark.usefixtures("backend")
ORIGIN = np.zeros((1, 2), "float32")
METRICS = [*({"p": p} for p in (0.5, 1, 1.5, 2, 3, 7, inf)), {"metric": "sqeuclidean"}]
each_metric = pytest.mark.parametrize("metric", METRICS, ids=lambda m: str(*m.values()))


def floats(values, dtype="float32"):
    return jnp.asarray(np.array(values), dtype)


def gradient(x, y, **metric):
    return jax.grad(lambda x: cdist(x, floats(y), **metric).sum())(floats(x))


def temporaries(function, *shapes):
    args = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def test_a_row_is_at_distance_zero_from_itself():
    x = floats(3 * np.sin(np.arange(480)).reshape(30, 16))
    assert_array_equal(np.diag(cdist(x, x)), 0)


def test_close_points_and_distant_ones(rng):
    x = floats(rng.normal(size=(30, 128)))
    y = x + floats(1e-3 / 128**0.5 * rng.normal(size=x.shape))
    exact.assert_within(cdist(x, y), exact.cdist(x, y), 1e-5)
    x, y = floats(1000 + rng.normal(size=(2, 30, 3)))
    exact.assert_within(cdist(x, y), exact.cdist(x, y), 1e-5)


def test_nothing_overflows_or_underflows_on_the_way():
    assert_allclose(cdist(floats([[3e20, 4e20], [3e-25, 4e-25]]), ORIGIN), [[5e20], [5e-25]], 1e-6)
    assert_allclose(cdist(floats([[10, 20], [0.01, 0.02]]), ORIGIN, 50), [[20], [0.02]], 1e-6)
    assert_array_equal(cdist(floats([[300, 400]], "float16"), ORIGIN.astype("float16")), [[500]])


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, 7, inf])
def test_nan_spreads_to_its_own_pairs_alone(p):
    result = cdist(floats([[nan, 1], [1, nan], [1, 0]]), ORIGIN, p)
    assert_array_equal(result, [[nan], [nan], [1]])


@each_metric
def test_an_infinite_coordinate_is_infinitely_far(metric):
    assert_array_equal(cdist(floats([[inf, 0]]), np.ones((26, 2)), **metric), np.full((1, 26), inf))


def test_gradients_at_kinks():
    assert_allclose(gradient([[1, 2]], [[1, 2], [4, 6]]), [[-0.6, -0.8]], 1e-6)
    assert_allclose(gradient([[1, 2]], [[1, 6]], p=0.5), [[0, -1]], 1e-6)
    assert_array_equal(gradient([[1, 2]], [[1, 6]], p=1), [[0, -1]])
    assert_array_equal(gradient([[2, 2]], ORIGIN, p=inf), [[0.5, 0.5]])


def test_hessians():
    def distance(x):
        return cdist(x[None], ORIGIN)[0, 0]

    x = floats([3, 4])
    assert_allclose(jax.hessian(distance)(x), [[0.128, -0.096], [-0.096, 0.072]], 1e-5)
    assert_allclose(jax.hessian(distance)(x * 1e20) * 1e20, jax.hessian(distance)(x), 1e-5)
    hessian = jax.hessian(lambda x: (distance(x) - 5) ** 2)(x)
    assert_allclose(hessian, [[0.72, 0.96], [0.96, 1.28]], 1e-5)


def test_only_sqeuclidean_is_smooth_at_a_coincident_pair():
    x = floats([[0, 0]])
    assert_array_equal(jax.hessian(lambda x: (cdist(x, ORIGIN) ** 2).sum())(x), 0)
    smooth = jax.hessian(lambda x: cdist(x, ORIGIN, metric="sqeuclidean").sum())(x)
    assert_array_equal(smooth.reshape(2, 2), 2 * np.eye(2))


@pytest.mark.parametrize("p", [1, 2, inf])
def test_the_gradient_for_a_length_scale(p, rng):
    x = rng.normal(size=(12, 3)).astype("float32")
    scales = np.array([0.7, 1.3, 0.9])

    def total(scales):
        return np.exp(-exact.cdist(x / scales, x / scales, p)).sum()

    expected = [(total(scales + h) - total(scales - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    slopes = jax.grad(lambda s: jnp.exp(-cdist(x / s, x / s, p)).sum())
    # The trap is a multiply-add that LLVM fuses, so here it must optimise.
    actual = jax.jit(slopes, compiler_options={"xla_backend_optimization_level": 3})(floats(scales))
    assert_allclose(actual, np.array(expected, float), 1e-5)


def test_the_bfloat16_gradient_at_infinity_is_the_float32_one_rounded(rng):
    x, y = floats(rng.normal(size=(2, 20, 7)), "bfloat16")
    half = jax.grad(lambda x: cdist(x, y, inf).sum())(x)
    assert_array_equal(half, gradient(x, y, p=inf).astype("bfloat16"), strict=True)


def test_gradients_take_memory_of_the_order_of_the_result():
    def batched(x, y):
        return jax.vmap(cdist, (0, None))(x, y).sum()

    both = functools.partial(jax.grad, argnums=(0, 1))
    assert temporaries(both(batched), (256, 4, 128), (8192, 128)) <= 6 * 4 * 1024 * 8192
    plain = both(lambda x, y: cdist(x, y).sum())
    assert temporaries(plain, (1024, 128), (1024, 128)) <= 8 * 4 * 1024 * 1024


@each_metric
@pytest.mark.cases(emulated=2)
@pytest.mark.halved
def test_empty_dimensions(metric):
    assert_array_equal(cdist(np.ones((2, 0)), np.ones((3, 0)), **metric), np.zeros((2, 3)))
    for x, y in (((0, 3), (4, 3)), ((4, 3), (0, 3)), ((2, 0), (3, 0))):
        dx, dy = jax.grad(lambda *a: cdist(*a, **metric).sum(), (0, 1))(jnp.ones(x), jnp.ones(y))
        assert_array_equal(dx, jnp.zeros(x), strict=True)
        assert_array_equal(dy, jnp.zeros(y), strict=True)


@functools.cache
def derivatives_under_a_mask(**metric):
    def loss(x, y, mask):
        return jnp.where(mask, cdist(x, y, **metric), 0).sum()

    def squared_gradient(*args):
        return sum((g**2).sum() for g in jax.grad(loss, (0, 1))(*args))

    def derivatives(x, y, mask):
        first = jax.grad(functools.partial(loss, mask=mask), (0, 1))
        tangents = jnp.ones_like(x).cumsum(1), -jnp.ones_like(y)
        return jax.jvp(first, (x, y), tangents), jax.grad(squared_gradient, (0, 1))(x, y, mask)

    return jax.jit(derivatives)


@each_metric
@pytest.mark.halved
def test_a_pair_with_a_zero_cotangent_adds_nothing_to_any_derivative(metric, rng):
    x, y = rng.normal(size=(5, 4)).astype("float32"), rng.normal(size=(6, 4)).astype("float32")
    mask = (np.arange(5) < 3)[:, None] & (np.arange(6) < 4)
    derivatives = derivatives_under_a_mask(**metric)
    expected = derivatives(x, y, mask)
    x, y = x.copy(), y.copy()
    x[3], x[4, 1], y[4], y[5, 2] = nan, inf, -inf, nan
    for a, e in zip(*map(jax.tree.leaves, (derivatives(x, y, mask), expected)), strict=True):
        assert_allclose(a, e, rtol=1e-4, atol=1e-5, equal_nan=False)
        assert_array_equal(a[-2:], 0)


@each_metric
def test_an_unmasked_nan_reaches_the_gradient(metric):
    result = gradient([[nan, 1], [1, 2]], ORIGIN, **metric)
    assert np.isnan(result[0, 0])
    assert np.isfinite(result[1]).all()


@each_metric
@pytest.mark.halved
def test_a_coincident_pair_silences_an_infinite_cotangent(metric):
    x = floats([[1, 2], [4, 7]])
    _, pullback = jax.vjp(lambda x: cdist(x, x, **metric), x)
    assert_allclose(
        *pullback(floats([[inf, 1], [1, inf]])), *pullback(floats([[0, 1], [1, 0]])), 1e-6
    )


def test_bce_at_infinite_logits():
    loss = bce(floats([-inf, inf, -inf, inf, inf]), floats([0, 1, 1, 0, 0.25]), reduction="none")
    assert_array_equal(loss, [0, 0, inf, inf, inf])
    slopes = jax.grad(functools.partial(bce, reduction="sum"))(
        floats([-inf, inf] * 2), floats([0, 1, 1, 0])
    )
    assert_array_equal(slopes, [0, 0, -1, 1])


def test_bce_in_the_tails_and_at_zero():
    for x, y, sign in ((20.0, 1.0, -1), (-20.0, 0.0, 1)):
        assert_allclose(jax.value_and_grad(bce)(x, y), [2.0611536e-9, sign * 2.0611536e-9], 1e-6)
        assert_allclose(jax.hessian(bce)(x, y), 2.0611536e-9, 1e-6)
    assert_allclose([jax.grad(bce)(0.0, y) for y in (0.0, 1.0)], [0.5, -0.5], 1e-6)
    assert_allclose(jax.hessian(bce)(0.0, 1.0), 0.25, 1e-6)


def test_bce_gradients_for_the_weights():
    slopes = jax.grad(lambda w, pos: bce(1.0, 0.5, w, pos_weight=pos), (0, 1))(1.0, 1.0)
    assert_allclose(slopes, [0.8132617, 0.1566308], 1e-6)


def test_bce_of_nothing():
    nothing = np.ones((0, 3), "float32")
    assert np.isnan(bce(nothing, nothing))
    assert bce(nothing, nothing, reduction="sum") == 0
    assert_array_equal(bce(nothing, nothing, axis=0), [nan] * 3)
    assert_array_equal(
        bce(floats([[1], [0]]), 1, axis=1, where=np.array([[False], [False]])), [nan] * 2
    )


@pytest.mark.parametrize(
    ("reduction", "axis"), [("mean", None), ("mean", 1), ("sum", 0), ("none", None)]
)
@pytest.mark.halved
def test_a_masked_element_adds_nothing_even_if_it_is_nan(reduction, axis, rng):
    mask = np.array([[1, 0, 1, 1], [0, 0, 1, 1], [1, 1, 1, 0]], bool)
    clean = floats(rng.uniform(0.1, 0.9, (4, 3, 4)))

    def ours(a):
        return bce(*a[:3], pos_weight=a[3], reduction=reduction, axis=axis, where=mask)

    def plain(a):
        x, y, w, pos = a
        loss = w * (pos * y * jax.nn.softplus(-x) + (1 - y) * jax.nn.softplus(x))
        return (
            loss * mask if reduction == "none" else getattr(jnp, reduction)(loss, axis, where=mask)
        )

    def derivatives(f):
        return lambda a: (f(a), *jax.jvp(jax.grad(lambda a: f(a).sum()), [a], [clean]))

    padded = jnp.where(mask, clean, nan)
    both = jit_once(derivatives(ours))(padded), expected_of(derivatives(plain), clean)
    for a, e in zip(*both, strict=True):
        assert_allclose(a, e, rtol=1e-5, atol=1e-6, equal_nan=False)


def test_a_broadcast_mask_is_counted_in_full():
    x = floats([[0, nan, 0]] * 4)
    assert_allclose(bce(x, 1, where=np.array([True, False, True])), np.log(2), 1e-6)


def test_atanh_at_its_edges():
    result = atanh(floats([1e-20, -0.0, 1, -1, 2, -inf, nan]))
    assert_array_equal(result, floats([1e-20, -0.0, inf, -inf, nan, nan, nan]))
    assert np.signbit(result[1])


def test_the_gradient_of_reciprocal_does_not_square():
    assert_allclose(jax.jit(jax.grad(lambda x: 1e-10 * reciprocal(x)))(1e-20), -1e30, 1e-6)
    assert_allclose(jax.jit(jax.grad(lambda x: 1e30 * reciprocal(x)))(1e25), -1e-20, 1e-6)


def test_addcmul_promotes_and_rounds_once():
    assert addcmul(1, 3, 1, value=0.5) == 2.5
    assert addcmul(*floats([0, 400, 400], "float16"), value=0.125) == 20000
