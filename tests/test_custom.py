"""Users' own kernels: values, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import using
from paths import traced
from probes import assert_trees_close, kernels_in

from jaxops15 import elementwise
from jaxops15._custom.definition import define
from jaxops15._custom.program import Program
from jaxops15._jit import cpu_compiler

soft = elementwise(
    ["x", "beta"], "T z = beta * x; return (z > 30 ? z : log1p(exp(z))) / beta;", name="soft"
)
muladd = elementwise(["a", "b", "c"], "return a + b * c;")

ESCAPE = """
    T x = 0, y = 0;
    int steps = 0;
    for (; steps < 60 && x * x + y * y <= 4; ++steps) {
      T next = x * x - y * y + cx;
      y = 2 * x * y + cy, x = next;
    }
    return {steps, x};
"""
escape = elementwise(["cx", "cy"], ESCAPE, outputs=2)


def plain_soft(x, beta):
    return jnp.logaddexp(0, beta * x) / beta


def plain_escape(cx, cy):
    x, y, steps = (np.zeros(np.broadcast_shapes(cx.shape, cy.shape), cx.dtype) for _ in range(3))
    for _ in range(60):
        going = x * x + y * y <= 4
        x, y = np.where(going, x * x - y * y + cx, x), np.where(going, 2 * x * y + cy, y)
        steps += going
    return steps, x


def test_a_branchy_formula(native, rng):
    x = jnp.asarray(rng.normal(0, 30, 1003), "float32")
    assert kernels_in(soft, x, 2.0) == ["elementwise"]
    expected = np.logaddexp(0, 2 * np.float64(x)) / 2
    np.testing.assert_allclose(soft(x, 2.0), expected, rtol=3e-7, atol=1e-37)


@pytest.mark.arithmetic
def test_a_loop_whose_length_depends_on_the_data_is_exact(native, wide_dtype):
    cx, cy = np.linspace(-2, 1, 301, dtype=wide_dtype), np.linspace(-1, 1, 9, dtype=wide_dtype)
    np.testing.assert_array_equal(escape(cx, cy[:, None]), plain_escape(cx, cy[:, None]))


@pytest.mark.parametrize("half", [jnp.float16, jnp.bfloat16])
@pytest.mark.arithmetic
def test_half_types_round_each_output_once(half, native):
    cx, cy = np.linspace(-2, 1, 1501).astype(half), np.array(0.25, half)
    for ours, exact in zip(
        escape(cx, cy), plain_escape(np.float32(cx), np.float32(cy)), strict=True
    ):
        np.testing.assert_array_equal(np.asarray(ours), exact.astype(half), strict=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(), (), ()],
        [(70_001,), (), (70_001,)],
        [(37, 1), (53,), (37, 53)],
        [(3, 1, 1500), (1, 5, 1), (3, 5, 1)],
        [(0, 4), (4,), ()],
    ],
    ids=str,
)
def test_broadcasting(shapes, native, rng):
    a, b, c = (np.float32(rng.normal(size=shape)) for shape in shapes)
    np.testing.assert_array_equal(np.asarray(muladd(a, b, c)), a + b * c, strict=True)


def test_promotion_is_that_of_jax_numpy():
    half, integers = jnp.ones(2, "float16"), jnp.arange(2)
    for args in [
        (half, 2.0, 3),
        (half, integers, True),
        (half, jnp.ones(2, "bfloat16"), 1),
        (1.0, 2, 3),
    ]:
        expected = jnp.add(args[0], jnp.multiply(*args[1:]))
        assert jax.typeof(muladd(*args)) == jax.typeof(expected)
        np.testing.assert_array_equal(muladd(*args), expected)
    assert muladd(integers, integers, integers).dtype == "float32"
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert muladd(half, 400.0, 0.125).tolist() == [51, 51]


@pytest.mark.parametrize("name", ["baseline", "cuda-emulated", "cuda"])
@pytest.mark.arithmetic
def test_the_most_arguments_and_outputs(name, rng):
    names = [f"x{i}" for i in range(16)]
    outputs = ", ".join(f"x{i} * x{i + 8} + index" for i in range(8))
    wide = elementwise(names, f"return {{{outputs}}};", outputs=8, indexed=True)
    args = [np.float32(rng.normal(size=[(3, 1), (5,), (3, 5)][i % 3])) for i in range(16)]
    index = np.arange(15, dtype="float32").reshape(3, 5)
    with using(name):
        results = wide(*args)
        mixed = jax.jacfwd(jax.grad(lambda a, b: wide(*args[:7], a, *args[8:15], b)[7].sum()), 1)
        assert mixed(2.0, 3.0) == 15
    np.testing.assert_array_equal(results, [args[i] * args[i + 8] + index for i in range(8)])


def test_a_loop_sees_only_the_elements_that_exist(native):
    """It would never end on the zeros that pad a vector."""
    doublings = elementwise(["x"], "T n = 0; while (x < 100) x *= 2, n++; return n;")
    assert doublings(jnp.array([1.0, 50.0, 100.0, 7.0, 0.5])).tolist() == [7, 1, 0, 4, 8]


TANGLE = """
    T total = 0, weights[3] = {x, 2, -x};
    for (int i = 0; i < int(min(abs(y), 5)); ++i) {
      total += weights[i % 3] * sqrt(abs(x) + i) + floor(y) + tanh(x) + (x > i) + fma(x, y, 1);
      if (isinf(x) || (signbit(x) && int(x) % 2)) break;
      if (total) total /= copysign(max(total, 2), y) + round(x) * 0.01 + atan(x) * 0.1;
      total += erf(y) * sin(y > 2 ? x * 1e15 : x);
    }
    return isnan(total) ? -1 : total;
"""


@pytest.mark.parametrize("name", ["baseline", "avx2", "avx512"])
@pytest.mark.arithmetic
def test_vectors_give_the_bits_of_one_element_at_a_time(name, rng):
    x, y = np.float32(rng.normal(0, 3, (2, 2001)).round(1))
    x[::50], x[7::50], y[9::50] = np.nan, np.inf, -np.inf
    together, alone = (elementwise(["x", "y"], TANGLE, indexed=i) for i in (False, True))
    with using(name):
        ours, expected = (jax.device_get(jax.jvp(f, (x, y), (y, y))) for f in (together, alone))
    np.testing.assert_array_equal(ours, expected)
    assert len(np.unique(ours[0])) > 1000

    # The first text is the one that ran, since it compiles.
    for indexed in (False, True):
        text = Program(define(["x", "y"], TANGLE, "", 1, indexed, "f"), 1, False).texts("cpu")[0]
        assert ("Vec<" in text) != indexed
        assert indexed or cpu_compiler.for_cpu(name).compile(text)


def test_a_preamble_has_helpers_of_any_style():
    preamble = """
        #include <limits>
        #define HALF 0.5
        constexpr T kTwo = 2;
        T square(T x) { return x * x; }
        template <class T> T cube(T x) { return x * square(x); }
        void split(T x, T& whole, T* rest) { whole = floor(x), *rest = x - whole; }
        double root(int n) { return sqrt(n); }
        const double kTable[] = {1, 2, 3};
    """
    source = """
        T whole, rest;
        split(x, whole, &rest);
        T entries = sizeof(kTable) / sizeof(kTable[0]);
        return kTwo * cube(rest) * HALF + root(4) * entries * whole
            + std::numeric_limits<T>::epsilon() / epsilon;
    """
    f = elementwise(["x"], source, preamble=preamble)
    assert jax.value_and_grad(f)(1.5) == (7.125, 0.75)


def test_literals_have_the_precision_of_the_arguments(wide_dtype):
    x = np.linspace(0, 1, 100, dtype=wide_dtype)
    np.testing.assert_array_equal(elementwise(["x"], "return 0.1 * x + 0.3;")(x), 0.1 * x + 0.3)


def test_a_source_that_needs_built_in_floats_runs_but_has_no_derivative():
    sinc = elementwise(["x"], "double y = x;\nreturn std::sin(y) / y;", preamble="#include <cmath>")
    np.testing.assert_allclose(sinc(2.0), np.sin(2) / 2, rtol=1e-7)
    with pytest.raises(ValueError, match=r"(?s)its derivative.*1 \| double y = x;.*custom_jvp"):
        jax.grad(sinc)(2.0)

    size = elementwise(["x"], "for (int i = 0; i < 2; ++i) x *= sizeof(T); return x;")
    assert size(1.0) == 16
    with pytest.raises(ValueError, match="a source with `sizeof` has no derivatives"):
        jax.grad(size)(1.0)


def test_arguments_by_name():
    f = elementwise(["function", "lambda", "gamma"], "return function - lambda * gamma;")
    assert f(7, gamma=2, **{"lambda": 3}) == 1


def test_control_flow_and_modes():
    def run(f, x):
        def step(carry, row):
            return jax.lax.cond(row[0] > 0, f, lambda a, _: a, carry + row, 1.5), None

        return jax.lax.scan(jax.checkpoint(step), x[0], x)[0].sum()

    x = jnp.sin(jnp.arange(12.0)).reshape(4, 3)
    ours, plain = (jax.jit(jax.value_and_grad(run, 1), static_argnums=0) for _ in range(2))
    assert_trees_close(ours(soft, x), plain(plain_soft, x))
    assert jax.eval_shape(escape, x, 1.0)[1].shape == x.shape
    with jax.disable_jit():
        assert_trees_close(soft(x, 2.0), plain_soft(x, 2.0))


def test_cuda_runs_the_built_in_kernels_around_the_source(cuda):
    assert traced(muladd, jnp.ones(999), 1.0, 2.0)[1] == ["FlatMap"]
    assert traced(muladd, jnp.ones((9, 1)), jnp.ones(7), 2.0)[1] == ["StridedMap"]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (["x y"], {}, ValueError, "'x y' is not a C.. identifier. Use ASCII"),
        (["2x"], {}, ValueError, "not a C.. identifier"),
        (["β"], {}, ValueError, "not a C.. identifier"),
        ([3], {}, ValueError, "not a C.. identifier"),
        (["int"], {}, ValueError, "'int' already has a meaning"),
        (["T"], {}, ValueError, "'T' already has a meaning"),
        (["index"], {"indexed": True}, ValueError, "'index' already has a meaning"),
        (["x", "x"], {}, ValueError, "two arguments are named 'x'"),
        ([], {}, ValueError, "from 1 to 16 arguments, not 0"),
        ([f"x{i}" for i in range(17)], {}, ValueError, "not 17"),
        ("xy", {}, TypeError, "a list of names"),
        (["x"], {"outputs": 0}, ValueError, "from 1 to 8"),
        (["x"], {"outputs": ["a", "b"]}, TypeError, "the number of results"),
        (["x"], {"preamble": None}, TypeError, "preamble must be a string"),
        (["x"], {"indexed": "no"}, TypeError, "True or False"),
        (["x"], {"name": "a\nb"}, ValueError, "one printable line"),
    ],
)
def test_a_wrong_definition(arguments, options, error, message):
    with pytest.raises(error, match=message):
        elementwise(arguments, "return 0;", **options)


def test_a_wrong_call():
    with pytest.raises(TypeError, match=r"soft takes the arguments \(x, beta\), but got 1 by"):
        soft(1.0)
    with pytest.raises(TypeError, match="2 by position and x by name"):
        soft(1.0, 2.0, x=3.0)
    with pytest.raises(TypeError, match="soft: argument beta must be real"):
        soft(1.0, 1j)
    with pytest.raises(TypeError, match="soft: x must be an array"):
        soft([1.0], 1.0)
    with pytest.raises(ValueError, match="dimension -1 has sizes 2 and 3"):
        soft(jnp.ones(2), jnp.ones(3))
