"""Users' own kernels: the derivatives that dual numbers give them."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from conftest import using
from probes import against, along, assert_trees_close, kernels_in, loss_of, scalar
from test_custom import muladd, plain_soft, soft

from examples.kepler import eccentric_anomaly
from jaxops15 import elementwise

polar = elementwise(["r", "angle"], "return {r * cos(angle), r * r * sin(angle)};", outputs=2)


@pytest.mark.parametrize("shape", [(), (40, 1), (700,), (40, 700)], ids=str)
def test_the_kernel_sums_the_gradient_of_a_broadcast_argument(shape, native, rng):
    args = np.float32(rng.normal(size=(40, 700))), np.float32(rng.uniform(1, 2, shape))
    ours, plain = (jax.jit(jax.grad(scalar(f), (0, 1))) for f in (soft, plain_soft))
    assert_trees_close(ours(*args), plain(*args))


def test_a_gradient_builds_nothing_of_the_full_size():
    def pullback(x, beta, g):
        return jax.vjp(lambda beta: soft(x, beta), beta)[1](g)

    args = jnp.ones((500, 400)), jnp.ones(400), jnp.ones((500, 400))
    assert kernels_in(pullback, *args) == ["elementwise"]
    assert jax.jit(pullback).lower(*args).compile().memory_analysis().temp_size_in_bytes < 10_000


@pytest.mark.parametrize("outer", [along, against])
@pytest.mark.parametrize("inner", [along, against])
def test_second_derivatives_in_every_mode(outer, inner, rng):
    def ours(x, beta):
        return sum(polar(soft(x, beta), beta))

    def plain(x, beta):
        r = plain_soft(x, beta)
        return r * jnp.cos(beta) + r * r * jnp.sin(beta)

    args = np.float32(rng.normal(size=(3, 5))), np.float32(rng.uniform(1, 2, 5))
    actual, expected = (jax.jit(outer(inner(loss_of(f))))(args) for f in (ours, plain))
    assert_trees_close(actual, expected)


def test_a_hessian_under_vmap(native, rng):
    x = np.float32(rng.normal(size=(3, 4)))
    ours, plain = (
        jax.jit(jax.vmap(jax.hessian(scalar(f), (0, 1)), (1, None))) for f in (soft, plain_soft)
    )
    assert_trees_close(ours(x, np.float32(2)), plain(x, np.float32(2)))


def test_a_third_derivative_is_refused():
    with pytest.raises(ValueError, match=r"soft has first and second .* no third.*custom_jvp"):
        jax.grad(jax.grad(jax.grad(soft)))(1.0, 2.0)


def test_the_kernel_itself_is_not_transposed():
    with pytest.raises(TypeError, match="soft is not known to be linear"):
        jax.linear_transpose(lambda x: soft(x, 2.0), 1.0)(jnp.float32(1))


def test_custom_jvp_gives_any_order():
    sine = jax.custom_jvp(elementwise(["x"], "return sin(x);"))
    sine.defjvps(lambda t, _, x: t * sine(x + np.pi / 2))
    np.testing.assert_allclose(jax.grad(jax.grad(jax.grad(sine)))(1.0), -np.cos(1), rtol=1e-6)


def test_half_types_round_a_tangent_once():
    a, b, one = (jnp.float16(x) for x in (1 + 2**-10, 1 + 2**-10, 1))
    _, tangent = jax.jvp(muladd, (one, one, b), (-one - 2**-9, a, 0 * one))
    assert (tangent.dtype, tangent) == (jnp.float16, 2.0**-20)
    assert jax.grad(muladd, 1)(one, a, b).dtype == jnp.float16


# Each is a function of x and y, with its exact counterpart and a point in its domain.
UNARY = ["exp", "expm1", "log", "log10", "log1p", "sqrt", "cbrt", "erf", "erfc"]
UNARY += ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "atanh"]
FUNCTIONS = [
    *((f"{name}(x)", lambda x, y, name=name: getattr(mp, name)(x), 0.3) for name in UNARY),
    ("exp2(x)", lambda x, y: 2**x, 0.3),
    ("log2(x)", lambda x, y: mp.log(x, 2), 0.3),
    ("acosh(x)", lambda x, y: mp.acosh(x), 1.3),
    ("tanh(x)", lambda x, y: mp.tanh(x), 15),
    ("atanh(x)", lambda x, y: mp.atanh(x), 1e-6),
    ("asinh(x)", lambda x, y: mp.asinh(x), -1e10),
    *(("lgamma(x)", lambda x, y: mp.log(abs(mp.gamma(x))), x) for x in (0.3, -2.3, 40)),
    ("tgamma(x)", lambda x, y: mp.gamma(x), 4.3),
    ("pow(x, -5) + pow(y, 0) * pow(x, 6u)", lambda x, y: x**-5 + x**6, 0.3),
    ("pow(x, y)", lambda x, y: x**y, 0.3),
    ("pow(x, 3) * pow(2, y)", lambda x, y: x**3 * 2**y, -0.3),
    ("atan2(x, y)", mp.atan2, -0.3),
    ("hypot(x, y)", mp.hypot, -0.3),
    ("x / y", lambda x, y: x / y, 0.3),
    ("fmod(x, y)", lambda x, y: x - 3 * y, 6.3),
    ("remainder(x, y)", lambda x, y: x - 4 * y, 6.3),
    ("fma(x, y, x)", lambda x, y: x * y + x, 0.3),
    ("abs(x) * copysign(y, x)", lambda x, y: x * y, -0.3),
    ("min(x, y) + 2 * max(x, y)", lambda x, y: x + 2 * y, 0.3),
    ("fmin(x, NAN) * fmax(NAN, y)", lambda x, y: x * y, 0.3),
    ("x * (floor(x) + ceil(x) + trunc(x) + round(x) + rint(x))", lambda x, y: 11 * x, 2.3),
    ("x * stop_gradient(y)", lambda x, y: x * 1.75, 0.3),
]
CASES = "".join(f"case {i}: return {text};\n" for i, (text, *_) in enumerate(FUNCTIONS))
EVERY_FUNCTION = ["x", "y", "which"], f"switch (int(which)) {{\n{CASES}}}\nreturn NAN;"


def derivatives(f):
    """The value, the gradient and the Hessian for two arguments, as one row per element."""

    def row(*args):
        parts = f(*args), jax.grad(f, (0, 1))(*args), jax.hessian(f, (0, 1))(*args)
        return jnp.stack(jax.tree.leaves(parts))

    return jax.jit(jax.vmap(row))


@pytest.mark.arithmetic
def test_every_maths_function(wide_dtype):
    x = np.array([x for *_, x in FUNCTIONS], wide_dtype)
    ours = derivatives(elementwise(*EVERY_FUNCTION))(x, np.full_like(x, 1.75), np.arange(len(x)))
    orders = [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (1, 1), (0, 2)]
    for (text, exact, _), at, row in zip(FUNCTIONS, x.tolist(), ours, strict=True):
        with mp.workdps(60):
            expected = [float(mp.diff(exact, (at, 1.75), order)) for order in orders]
        tolerance = 16 * np.finfo(wide_dtype).eps
        np.testing.assert_allclose(row, expected, rtol=tolerance, atol=1e-40, err_msg=text)


# A formula, a value of c at which one of its own slopes is not finite, and d/dx and d²/dx² at 2.
STILL = [
    ("x * x + sqrt(c)", 0, 4, 2),
    ("x * x + log(c)", 0, 4, 2),
    ("x * x + 1 / c", 0, 4, 2),
    ("x * x + c * c", np.inf, 4, 2),
    ("x * x + exp(c)", 1000, 4, 2),
    ("x * x + acos(c)", np.nan, 4, 2),
    ("x * x * asin(c) / asin(1)", 1, 4, 2),
    ("pow(-x, c)", 3, -12, -12),
    ("pow(x - 2, c)", 0, 0, 0),
    ("pow(x - 2, c)", 1, 1, 0),
    ("pow(x - 2, c)", 2, 0, 2),
    ("pow(c, x)", 0, 0, 0),
    ("sqrt(c * x)", 0, 0, 0),
    ("x / c", np.inf, 0, 0),
    ("x * c", np.inf, np.inf, 0),
    ("hypot(x, c)", np.inf, 0, 0),
    ("atan2(x, c)", np.inf, 0, 0),
]


@pytest.mark.parametrize("name", ["baseline", "cuda-emulated", "cuda"])
@pytest.mark.arithmetic
def test_an_argument_that_is_not_differentiated_makes_no_nan(name):
    cases = "".join(f"if (which == {i}) return {row[0]};\n" for i, row in enumerate(STILL))
    f = elementwise(["x", "c", "which"], cases + "return NAN;")
    _, c, first, second = (list(column) for column in zip(*STILL, strict=True))
    with using(name):
        # The other derivatives are taken as well, so c has tangents, which are zero.
        ours = derivatives(f)(jnp.full(len(c), 2.0), jnp.array(c), jnp.arange(len(c)))
    np.testing.assert_allclose(ours[:, [1, 3]].T, [first, second], rtol=1e-6, equal_nan=False)


def test_a_zero_cotangent_silences_nan_and_a_small_one_keeps_the_range():
    inverse = elementwise(["x"], "return 1 / x;")
    _, pullback = jax.vjp(inverse, jnp.array([np.nan, 0, 1e-20, np.nan]))
    (gradient,) = pullback(jnp.array([0, 0, 1e-10, 1]))
    np.testing.assert_allclose(gradient, [0, 0, -1e30, np.nan], rtol=1e-6)


@pytest.mark.parametrize("eccentricity", [0, 0.4, 0.95])
def test_keplers_equation_has_the_implicit_derivatives(eccentricity):
    with jax.enable_x64():
        mean = np.linspace(-3, 3, 41)
        e = np.full_like(mean, eccentricity)
        angle, *ours = derivatives(eccentric_anomaly)(mean, e).T
    s, c, k = np.sin(angle), np.cos(angle), 1 / (1 - e * np.cos(angle))
    np.testing.assert_allclose(np.asarray(angle) - e * s, mean, atol=1e-15)
    mixed = c * k**2 - e * s**2 * k**3
    exact = k, s * k, -e * s * k**3, mixed, mixed, s * (c * k**2 + mixed)
    np.testing.assert_allclose(ours, exact, rtol=1e-11, atol=1e-13)
