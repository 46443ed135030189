"""kernel_logsumexp and kernel_matmul."""

import functools

import exact
import formulas
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plugins.sharing import expected_of, jit_once
from probes import along, assert_trees_close

import jaxops15
from jaxops15._core.native import instruction_set

INF, NAN = np.inf, np.nan


def logsumexp(x, y, log_weights, scale, v, w=None, **options):
    return jaxops15.kernel_logsumexp(x, y, log_weights, scale=scale, w=w, **options)


def matmul(x, y, log_weights, scale, v, w=None, **options):
    return jaxops15.kernel_matmul(x, y, v, log_weights=log_weights, scale=scale, w=w, **options)


def plain(function, x, y, log_weights, scale, v, w=1, **options):
    if function is logsumexp:
        return formulas.logsumexp(x, y, log_weights, scale, w=w, **options)
    return formulas.matmul(x, y, log_weights, scale, v, w=w, **options)


def sample(rng, n=9, m=21, d=5, c=3, weighted=False, dtype="float32"):
    x, y = (rng.normal(size=(rows, d)) / np.sqrt(d) for rows in (n, m))
    arrays = x, y, rng.normal(size=m), 0.8, rng.normal(size=(m, c)), rng.uniform(0.2, 2, d)
    return [jnp.asarray(a, dtype) for a in arrays[: 5 + weighted]]


@functools.cache
def value_and_gradients(function, is_plain=False, **options):
    call = (
        functools.partial(plain, function, **options)
        if is_plain
        else functools.partial(function, **options)
    )

    def run(args):
        value, pullback = jax.vjp(call, *args)
        g = jnp.cos(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape)
        dx, dy, dlog_weights, dscale, *rest = pullback(g)
        # The terms of dscale cancel, so it is judged beside others of their size.
        return value, (dx, dy, jnp.append(dlog_weights, dscale), *rest)

    return jax.jit(run)


def assert_as_in_float64(function, args, tolerance=1e-5, **options):
    actual = value_and_gradients(function, **options)(args)
    with jax.enable_x64():
        expected = value_and_gradients(function, True, **options)([*map(np.float64, args)])
    assert_trees_close(
        actual, jax.tree.map(lambda a: np.asarray(a, args[0].dtype), expected), tolerance
    )


CASES = [
    *(
        (logsumexp, {"metric": m})
        for m in ("euclidean", "sqeuclidean", "cityblock", "cosine", "dot")
    ),
    (matmul, {"metric": "sqeuclidean"}),
    (matmul, {"metric": "dot", "normalize": True}),
    (matmul, {"metric": "euclidean", "kernel": "matern32"}),
    (matmul, {"metric": "cityblock", "kernel": "matern52"}),
    (matmul, {"metric": "euclidean", "kernel": "matern52", "normalize": True}),
]
REDUCTIONS = [CASES[0], CASES[5], CASES[-1]]


def each(cases):
    ids = ["-".join([f.__name__, *map(str, options.values())]) for f, options in cases]
    return pytest.mark.parametrize(("function", "options"), cases, ids=ids)


@each(CASES)
@pytest.mark.cases(reference=7)
@pytest.mark.halved
def test_values_and_gradients(function, options, backend, rng):
    assert_as_in_float64(function, sample(rng), **options)


@each([*CASES[:4], CASES[-1]])
@pytest.mark.halved
def test_weights_of_features(function, options, backend, rng):
    assert_as_in_float64(function, sample(rng, weighted=True), **options)


@each(REDUCTIONS)
@pytest.mark.arithmetic
@pytest.mark.parametrize(
    "shape", [(1, 3000, 3, 1), (1500, 2, 2, 2), (150, 260, 19, 21), (70, 110, 140, 5)], ids=str
)
@pytest.mark.halved
def test_shapes_across_the_edges_of_tiles(function, options, shape, native, rng):
    assert_as_in_float64(function, sample(rng, *shape), **options)


@each([CASES[6]])
@pytest.mark.arithmetic
def test_products_of_long_rows_over_several_chunks(function, options, native, rng):
    """Features and channels both fill product tiles and leave a rest."""
    assert_as_in_float64(function, sample(rng, 200, 210, 135, 7), **options)


@pytest.mark.arithmetic
def test_a_query_without_a_cotangent_spoils_no_product(native, rng):
    x, y, *_ = sample(rng, 70, 70, 13)
    g = jnp.ones(70).at[3].set(0)

    @jax.jit
    def gradient(x):
        return jax.vjp(lambda y: jaxops15.kernel_logsumexp(x, y, metric="dot"), y)[1](g)

    assert_trees_close(gradient(x.at[3].set(NAN)), gradient(x), 1e-6)


@each(REDUCTIONS)
def test_every_dtype_meets_the_bound(function, options, dtype, native, rng):
    x, y, log_weights, scale, v = args = sample(rng, 20, 300, dtype=dtype)
    result, expected = (
        function(*args, **options),
        formulas.widened(plain)(function, *args, **options),
    )
    assert result.dtype == dtype
    sizes = formulas.widened(plain)(function, x, y, log_weights, scale, abs(v), **options)
    exact.assert_within(result, expected, 2e-6, np.maximum(abs(sizes), function is logsumexp))


@each(REDUCTIONS)
def test_float64_gradients(function, options, native, rng):
    with jax.enable_x64():
        assert_as_in_float64(
            function, sample(rng, 20, 150, weighted=True, dtype="float64"), 1e-13, **options
        )


@pytest.mark.arithmetic
def test_long_and_sorted_sums_do_not_drift(native):
    y = np.float32(np.linspace(3, 0, 200_000))[:, None]
    x, args = np.zeros((1, 1), "float32"), (np.zeros(len(y), "float32"), np.float32(1), y)
    for function, options in REDUCTIONS:
        expected = formulas.widened(plain)(function, x, y, *args, **options)
        exact.assert_within(function(x, y, *args, **options), expected, 5e-7)


@each(REDUCTIONS)
@pytest.mark.arithmetic
def test_a_late_point_may_outweigh_all_before_it(function, options, native, rng):
    args = sample(rng, 20, 1000)
    args[2] = (0 * args[2]).at[700].set(6).at[900].set(-INF)
    assert_as_in_float64(function, args, **options)


@each(REDUCTIONS)
@pytest.mark.halved
def test_each_argument_may_have_batch_dimensions(function, options, platform, rng):
    x, y, log_weights, _, v = sample(rng)
    args = [
        jnp.stack([x, 2 * x, -x])[:, None],
        y,
        jnp.stack([log_weights, -log_weights]),
        jnp.array([[0.5], [1], [2]]),
        v,
    ]

    def mapped(x, y, log_weights, scale, v):
        return plain(function, x, y, log_weights[:, None], scale[..., None, None], v, **options)

    results = (
        jax.jit(jax.value_and_grad(lambda a, f=f: jnp.sin(f(*a)).sum()))(args)
        for f in (functools.partial(function, **options), mapped)
    )
    assert_trees_close(*results)


def test_a_vector_of_values_gives_a_vector(rng):
    x, y, _, _, v = sample(rng)
    product = functools.partial(jaxops15.kernel_matmul, x[None], y, metric="cityblock")
    np.testing.assert_array_equal(product(v[:, 0]), product(v[:, :1])[..., 0], strict=True)
    assert product(v[:, :0]).shape == (1, 9, 0)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "dot"])
@pytest.mark.halved
def test_weights_sum_to_one_at_a_huge_scale(metric, backend, rng):
    x, y, log_weights, _, v = sample(rng, 70, 300, 20)
    y = y.at[150:].set(y[:150])  # Each maximum is attained twice.
    args = [x, y, 0 * log_weights, jnp.float32(3e6), v]
    weights = jax.grad(lambda w: logsumexp(x, y, w, 3e6, v, metric=metric).sum())(args[2])
    nearest = np.argmin(formulas.cdist(np.float64(x), np.float64(y[:150]), metric=metric), 1)
    np.testing.assert_array_equal(weights, np.tile(np.bincount(nearest, minlength=150), 2) / 2)

    args[2] = args[2].at[150:].set(-INF)
    mean, (*flat, _) = value_and_gradients(matmul, metric=metric, normalize=True)(args)
    np.testing.assert_array_equal(mean, v[nearest])
    for gradient in flat:
        np.testing.assert_array_equal(gradient, 0)


def test_a_single_term_is_itself(backend):
    x, y = np.zeros((1, 1)), np.array([[30.0]])
    assert jaxops15.kernel_logsumexp(x, y, scale=100, metric="euclidean") == -3000
    assert jaxops15.kernel_logsumexp(x, y, np.array([3e30]), metric="dot") == np.float32(3e30)


@each([*REDUCTIONS, CASES[3]])
@pytest.mark.cases(emulated=2, reference=1)
@pytest.mark.halved
def test_absent_points_and_masked_queries_add_nothing(function, options, backend, rng):
    x, y, log_weights, scale, v = clean = sample(rng)
    junk = np.array([[NAN], [INF], [0]])
    padded = [
        x.at[6:].set(junk),
        y.at[15:].set(np.tile(junk, (2, 1))),
        log_weights.at[15:18].set(-INF).at[18].set(NAN),
        scale,
        v.at[15:].set(NAN),
    ]

    def masked(args):
        return function(*args, where=np.arange(21) < 18, **options)[:6].sum()

    def cut(args):
        x, y, log_weights, scale, v = args
        return plain(function, x[:6], y[:15], log_weights[:15], scale, v[:15], **options).sum()

    def results(f):
        return lambda a: (jax.value_and_grad(f)(a), along(jax.grad(f))(a))

    assert_trees_close(jit_once(results(masked))(padded), expected_of(results(cut), clean))


@each(REDUCTIONS)
@pytest.mark.parametrize("m", [0, 3])
@pytest.mark.halved
def test_without_points_there_is_no_gradient(function, options, m, backend, rng):
    args = sample(rng, m=m)
    args[0], args[2] = args[0].at[0].set(NAN), jnp.full(m, -INF)
    value, gradients = value_and_gradients(function, **options)(args)
    np.testing.assert_array_equal(value, -INF if function is logsumexp else 0)
    for gradient in gradients:
        np.testing.assert_array_equal(gradient, 0)


@each(REDUCTIONS)
def test_nan_spreads_to_its_own_row_and_infinite_distances_add_nothing(
    function, options, backend, rng
):
    x, y, *rest = sample(rng)
    run = value_and_gradients(function, **options)
    expected = run([x, y, rest[0].at[4].set(-INF), *rest[1:]])
    assert_trees_close(run([x, y.at[4].set(INF), *rest]), expected)
    value, (dx, *_) = run([x.at[2, 0].set(NAN), y, *rest])
    for result in value, dx:
        np.testing.assert_array_equal(np.isnan(result).reshape(9, -1).any(1), np.arange(9) == 2)


@pytest.mark.parametrize(("kernel", "curvature"), [("matern32", -3), ("matern52", -5 / 3)])
@pytest.mark.halved
def test_matern_kernels_are_smooth_at_coincident_points(kernel, curvature, backend):
    def value(x):
        return jaxops15.kernel_matmul(
            x[None], jnp.zeros((1, 2)), jnp.ones(1), scale=2, kernel=kernel, metric="euclidean"
        )[0]

    for offset in (0, 1e-7):
        x = jnp.full(2, offset, "float32")
        np.testing.assert_allclose(jax.grad(value)(x), 4 * curvature * x, 1e-5)
        np.testing.assert_allclose(jax.hessian(value)(x), 4 * curvature * np.eye(2), 1e-5, 1e-4)


@each([CASES[0], CASES[-1]])
def test_derivatives_of_200_000_points_take_under_a_gibibyte(function, options, platform):
    shapes = (200_000, 16), (200_000, 16), (200_000,), (), (200_000, 4)
    args = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    gradient = jax.grad(lambda args: function(*args, **options).sum())
    for derivative in [gradient] + [along(gradient)] * (platform == instruction_set):
        assert (
            jax.jit(derivative).lower(args).compile().memory_analysis().temp_size_in_bytes < 2**30
        )
