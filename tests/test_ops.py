"""Values, dtypes, gradients, vmap and errors, for each row of the table."""

import functools
import math

import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial.distance
from probes import assert_trees_close, kernels_in
from table import (
    DISTANCES,
    EVERY_KERNEL,
    FORMULAS,
    MAIN,
    OPS,
    ROWS,
    SPACE,
    bce,
    each,
    targets_of,
    with_derivatives,
)

import jaxops15
from jaxops15._core.kernel import KERNELS
from jaxops15._core.native import CUSTOM, FORMULA, cpu, target


@functools.cache
def pulled_back(function):
    return jax.jit(lambda args, g: jax.vjp(function, *args)[1](g))


@each(OPS)
def test_values(op, dtype, native, rng):
    args = op.arguments(rng, dtype)
    result = op.function(*args)
    assert result.dtype == dtype
    exact.assert_within(result, op.exact(*args), op.bound)


@each(OPS)
@pytest.mark.cases(reference=math.inf)
def test_values_on_every_platform(op, backend, rng):
    args = op.arguments(rng)
    assert_trees_close(op.function(*args), op.exact(*args).astype("float32"), 1e-6)


@each(OPS)
@pytest.mark.cases(emulated=34, reference=17)
def test_gradients(op, dtype, backend, rng):
    args = op.arguments(rng, dtype)
    g = jnp.asarray(rng.uniform(0.5, 1, np.shape(op.exact(*args))), dtype)
    gradients = pulled_back(op.function)(args, g)
    if op.name.startswith("cdist"):
        return exact.assert_cdist_gradients(*gradients, *args, g, **op.function.keywords)
    with jax.enable_x64():
        wide = jax.tree.map(lambda a: np.asarray(a, np.float64), (args, g))
        expected = jax.tree.map(np.asarray, pulled_back(op.plain)(*wide))
    for gradient, e in zip(gradients, expected, strict=True):
        assert gradient.dtype == dtype
        exact.assert_within(gradient, e, 2e-6, np.abs(e).max())


@each(OPS)
@pytest.mark.cases(emulated=5)
@pytest.mark.halved
def test_the_kernels_run_and_only_those_asked_for(op, platform, rng):
    args = op.arguments(rng)
    if platform == "reference":
        assert kernels_in(op.function, *args) == []
        return
    assert kernels_in(op.function, *args) == [op.kernels[0]]
    for i in op.argnums:
        found = kernels_in(jax.grad(lambda *a: op.function(*a).sum(), i), *args)
        assert [k for k in found if k != "cdist"] == [op.kernels[1 + i]]


@each(DISTANCES)
@pytest.mark.halved
def test_the_kernels_of_distances_run(op, platform, rng):
    everything = jax.value_and_grad(lambda *a: op.function(*a).sum(), op.argnums)
    found = kernels_in(everything, *op.arguments(rng))
    assert set(found) == (set() if platform == "reference" else set(op.kernels))


@each(ROWS + FORMULAS + SPACE)
@pytest.mark.halved
def test_values_and_gradients_are_those_of_plain_jax(op, rng):
    args = op.arguments(rng)
    assert_trees_close(*(jax.jit(with_derivatives(f, 1))(*args) for f in (op.function, op.plain)))


def test_the_table_and_the_modules_have_every_kernel():
    reached = set().union(*(targets_of(op.name) for op in EVERY_KERNEL))
    assert reached == {target(name) for name in [*KERNELS, CUSTOM, FORMULA]}
    assert set(KERNELS) <= set(cpu.handlers)


def test_the_instruction_set_is_the_one_that_was_asked_for(native):
    a = np.float32(1 + 2**-12)
    fused = jaxops15.addcmul(-(a * a), a, a) != 0
    assert fused == (native != "baseline" or "avx2" not in jaxops15.info().instruction_sets)


@each(MAIN)
@pytest.mark.halved
def test_jit_grad_and_vmap_nest_in_any_order(op, platform, rng):
    args = op.arguments(rng, batch=(3,))

    def orders(f):
        def total(*args):
            return f(*args).sum()

        def batch_total(*args):
            return jax.vmap(jax.jit(total))(*args).sum()

        return (
            jax.vmap(f)(*args),
            jax.vmap(jax.grad(total, op.argnums))(*args),
            jax.grad(batch_total, op.argnums)(*args),
        )

    assert_trees_close(jax.jit(lambda: orders(op.function))(), jax.jit(lambda: orders(op.plain))())


@each(MAIN)
def test_numpy_arrays_in_any_memory_order(op, rng):
    args = op.arguments(rng)
    strided = [np.repeat(np.asarray(a)[..., None], 2, -1).copy("F")[..., 0] for a in args]
    np.testing.assert_array_equal(op.function(*strided), op.function(*args))


@each(OPS)
@pytest.mark.halved
def test_empty_batches(op, platform, rng):
    args = op.arguments(rng)
    axes = (0, *[None] * (len(args) - 1))
    args = (args[0][None][:0], *args[1:])
    batched = jax.vmap(op.function, axes)
    result, gradients = jax.jit(
        lambda *a: (batched(*a), jax.grad(lambda *a: batched(*a).sum(), op.argnums)(*a))
    )(*args)
    assert len(result) == 0
    for gradient, a in zip(gradients, args, strict=True):
        np.testing.assert_array_equal(gradient, np.zeros_like(a), strict=True)


SAMPLES = [
    True,
    1,
    0.5,
    *(np.ones((1, 1), t) for t in ("bool", "int8", "int32", "uint32", "int64")),
]
SAMPLES += [np.ones((1, 1), jnp.dtype(t)) for t in ("float16", "bfloat16", "float32", "float64")]


@pytest.mark.parametrize("x64", [False, True])
def test_promotion_and_weak_types_are_those_of_jax_numpy(x64):
    def check(ours, theirs, *args):
        a, b = jax.eval_shape(ours, *args), jax.eval_shape(theirs, *args)
        assert (a.dtype, a.weak_type) == (b.dtype, b.weak_type), args

    def matrix(a):
        return jnp.reshape(a, (1, 1))

    with jax.enable_x64(x64):
        for a in [*SAMPLES, 1j, np.ones(1, jnp.float8_e4m3fn)]:
            check(jaxops15.atanh, jnp.arctanh, a)
            check(jaxops15.reciprocal, jnp.reciprocal, a)
        for a in SAMPLES:
            for b in SAMPLES:
                check(lambda a, b: jaxops15.addcmul(a, b, b), lambda a, b: a + 1 * b * b, a, b)
                check(
                    lambda a, b: jaxops15.cdist(matrix(a), matrix(b)),
                    lambda a, b: jnp.sqrt(a + b),
                    a,
                    b,
                )
                check(lambda a, b: bce(matrix(a), 1, b), lambda a, b: jnp.sqrt(a + b), a, b)


def test_mixed_dtypes_round_once_and_gradients_keep_each_dtype(native, rng):
    a, b, c = (jnp.asarray(rng.uniform(1, 2, 50), t) for t in ("float16", "bfloat16", "float32"))
    result, pullback = jax.vjp(jaxops15.addcmul, a, b, c)
    exact.assert_within(result, exact.wide(a) + exact.wide(b) * exact.wide(c), 2.0**-23)
    for gradient, operand, expected in zip(pullback(c), (a, b, c), (c, c * c, c * b), strict=True):
        np.testing.assert_array_equal(gradient, expected.astype(operand.dtype), strict=True)


def test_scalars_and_integers_are_not_rounded_to_a_half_type(backend):
    x = jnp.full(3, 1000, "float16")
    np.testing.assert_array_equal(jaxops15.addcmul(0, x, x, value=1e-9), np.float16(1e-3))
    np.testing.assert_array_equal(jaxops15.addcmul(0, 1 / x, jnp.full(3, 128_000)), np.float16(128))


def test_complex_and_integer_operands():
    z = jnp.array([0.5 + 0.25j, 2j])
    np.testing.assert_allclose(jaxops15.atanh(z), np.arctanh(np.asarray(z)), rtol=1e-6)
    np.testing.assert_allclose(jaxops15.reciprocal(z), [1.6 - 0.8j, -0.5j], rtol=1e-6)
    np.testing.assert_allclose(jaxops15.addcmul(1, z, 2, value=1j), [0.5 + 1j, -3])
    large = jaxops15.addcmul(jnp.array([1]), 2**15 + 1, 2**14 + 1, value=2)
    np.testing.assert_array_equal(large, np.array([1 + 2 * (2**15 + 1) * (2**14 + 1)], "int32"))
    np.testing.assert_array_equal(jaxops15.cdist(np.array([[3, 4]]), np.zeros((1, 2), bool)), [[5]])


def test_a_new_value_compiles_nothing():
    x = jnp.ones(7)
    jaxops15.addcmul(x, x, x, value=0.5)
    with jax.no_tracing():
        np.testing.assert_array_equal(jaxops15.addcmul(x, x, x, value=2.5), np.full(7, 3.5))


@pytest.mark.parametrize(
    "metric", ["euclidean", "sqeuclidean", "cityblock", "chebyshev", "minkowski"]
)
@pytest.mark.cases(reference=math.inf)
def test_metrics_are_scipys(metric, backend, rng):
    x, y = rng.normal(size=(2, 9, 6)).astype("float32")
    order = {"p": 2.5} if metric == "minkowski" else {}
    expected = scipy.spatial.distance.cdist(x, y, metric, **order)
    exact.assert_within(jaxops15.cdist(x, y, metric=metric, **order), expected, 1e-5)


def test_p_zero_counts_unequal_features_and_has_no_gradient(backend):
    x, y = jnp.array([[1, 2, 1.5e-38, np.inf]]), jnp.array([[1, 3, 1.2e-38, np.inf], [0, 0, 0, 0]])
    np.testing.assert_array_equal(jaxops15.cdist(x, y, 0), [[2, 4]])
    np.testing.assert_array_equal(jax.grad(lambda x: jaxops15.cdist(x, y, 0).sum())(x), [[0] * 4])


def test_dtype_keeps_a_half_precision_result_unrounded(backend, rng):
    x = jnp.asarray(rng.uniform(0, 1, (6, 40)), "bfloat16")
    distances, loss = jaxops15.cdist(x, x[:4], dtype="float32"), bce(x, x, dtype=jnp.float32)
    assert distances.dtype == loss.dtype == np.float32
    exact.assert_within(distances, exact.cdist(x, x[:4]), 1e-5)
    exact.assert_within(loss, exact.bce(x, x).mean(), 2e-6)
    assert jax.grad(lambda x: bce(x, 1, dtype="float32"))(x).dtype == x.dtype


@pytest.mark.parametrize(("given", "wanted"), [("float64", "float16"), ("float32", "float64")])
def test_dtype_computes_in_the_wider_type(given, wanted, backend):
    with jax.enable_x64():
        x = (1000 + np.array([[0.0, 0.001], [0.003, 0.005]])).astype(given)
        result = jaxops15.cdist(x, x, dtype=wanted)
        assert result.dtype == wanted
        exact.assert_within(result, exact.cdist(x, x), 1e-5)
