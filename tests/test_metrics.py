"""Each metric and its parameter: SciPy's values, our bounds, derivatives and odd rows."""

import functools
import math

import exact
import formulas
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial.distance as scipy_distance
from formulas import BOOLEAN, CONTINUOUS, COUNTING, WEIGHTED
from plugins.sharing import expected_of, once
from probes import along, assert_trees_close, kernels_in, loss_of

import jaxops15
from jaxops15._pairs.catalog import NAMES

# A metric, and the parameter that it is given.
CASES = [(m, "") for m in CONTINUOUS if m not in ("mahalanobis", "seuclidean")]
CASES += [*((m, "w") for m in WEIGHTED), ("mahalanobis", "VI"), ("seuclidean", "V")]
each_case = pytest.mark.parametrize(("metric", "parameter"), CASES)


def options_of(metric, parameter, value):
    options = {"metric": metric, **({parameter: value} if parameter else {})}
    return options | ({"p": 2.5} if metric == "minkowski" else {})


def sample(metric, parameter, rng, n=7, m=19, d=21, dtype="float32"):
    """x, y and the parameter's value."""
    x, y = rng.normal(size=(n, d)), rng.normal(size=(m, d))
    if metric == "jensenshannon":
        x, y = np.exp(x), np.exp(y)
    value = rng.uniform(0.2, 3, d)
    if parameter == "VI":
        value = np.linalg.inv(np.cov(rng.normal(size=(d, 4 * d)))) + np.triu(np.ones(d), 1) / d**2
    return [jnp.asarray(a, dtype) for a in (x, y, value)]


def assert_within_bound(actual, x, y, **options):
    """The bounds of docs/metrics.md."""
    metric = options["metric"]

    def distances(*args, **options):
        return once(lambda: formulas.widened(formulas.cdist)(*args, **options))

    expected = distances(x, y, **options)
    scale = expected
    if metric == "dot":
        scale = -distances(abs(x), abs(y), **options)
    elif metric in ("cosine", "correlation"):
        scale = expected + 0.1 * np.sqrt(expected) + 1e-8
    elif metric == "jensenshannon":  # The bound on its square, through the root.
        scale = expected / 2 + 0.05
    elif metric == "mahalanobis":
        centre = np.median(np.asarray(y, np.float64), 0, keepdims=True)
        scale = expected + 0.03 * (
            distances(x, centre, **options) + distances(centre, y, **options)
        )
    return exact.assert_within(actual, expected, 1e-5, scale)


def test_the_names_are_scipys_and_dot():
    assert sorted([*CONTINUOUS, *COUNTING]) == NAMES
    assert all(hasattr(scipy_distance, name) for name in set(NAMES) - {"dot"})
    assert len(NAMES) == 20


@each_case
@pytest.mark.cases(reference=math.inf)
def test_values_are_scipys(metric, parameter, backend, rng):
    x, y, value = sample(metric, parameter, rng)
    options = options_of(metric, parameter, np.asarray(value))
    expected = (
        -formulas.product(x, y.T) if metric == "dot" else scipy_distance.cdist(x, y, **options)
    )
    assert_trees_close(jaxops15.cdist(x, y, **options), np.float32(expected), 2e-6)


@each_case
@pytest.mark.arithmetic
@pytest.mark.halved
def test_bounds_for_close_far_tiny_huge_and_equal_rows(metric, parameter, wide_dtype, native, rng):
    x, y, value = sample(metric, parameter, rng, 13, 37, 150, wide_dtype)
    options = options_of(metric, parameter, value)
    is_scale_free = metric in ("braycurtis", "canberra", "correlation", "cosine", "jensenshannon")
    extreme = 1e36 if is_scale_free else 1e10 if metric in ("dot", "sqeuclidean") else 1e30
    y = y.at[:13].set(
        x * (1 + jnp.logspace(-6, -1, 13, dtype=x.dtype)[:, None] * y[:13].clip(-1, 1))
    )
    y = y.at[-13:].set(x).at[13:20].set(3 * x[:7])
    for factor, offset in (1, 0), (1, 1000), (extreme, 0), (1 / min(extreme, 1e28), 0):
        a, b = x * factor + offset, y * factor + offset
        result = jaxops15.cdist(a, b, **options)
        print(f"{assert_within_bound(result, a, b, **options):.0%} of the bound")
        if metric != "dot":
            np.testing.assert_array_equal(np.diagonal(result[:, -13:]), 0)


@pytest.mark.parametrize("metric", ["cosine", "correlation", "jensenshannon", "mahalanobis"])
@pytest.mark.parametrize("d", [3, 1100])
@pytest.mark.halved
def test_equal_rows_give_zero_in_arrays_of_any_two_shapes(metric, d, native, rng):
    d = min(d, 70) if metric == "mahalanobis" else d
    y = rng.uniform(1, 2, (90, d)).astype("float32")
    np.testing.assert_array_equal(jaxops15.cdist(y[77:78], y, metric=metric)[0, 77], 0)


@pytest.mark.parametrize("metric", ["canberra", "cosine", "hamming", "jaccard", "seuclidean"])
def test_half_types_round_once(metric, native, rng):
    x, y = (jnp.asarray(rng.integers(-3, 4, (n, 40)) * 1.1, "bfloat16") for n in (5, 9))
    result = jaxops15.cdist(x, y, metric=metric)
    assert result.dtype == "bfloat16"
    exact.assert_within(result, scipy_distance.cdist(np.float64(x), np.float64(y), metric), 1e-5)


@functools.cache
def derivatives_of(function, metric, parameter, order):
    def call(x, y, value):
        return function(x, y, **options_of(metric, parameter, value))

    if order == 2:
        return jax.jit(along(jax.grad(loss_of(call))))
    return jax.jit(lambda args: (jax.grad(loss_of(call))(args), along(lambda a: call(*a))(args)))


@each_case
@pytest.mark.cases(reference=math.inf)
@pytest.mark.halved
def test_first_derivatives_in_both_modes(metric, parameter, backend, rng):
    args = sample(metric, parameter, rng)
    actual = derivatives_of(jaxops15.cdist, metric, parameter, 1)(args)
    with jax.enable_x64():
        expected = expected_of(
            derivatives_of(formulas.cdist, metric, parameter, 1), [*map(np.float64, args)]
        )
    assert_trees_close(
        actual, jax.tree.map(np.float32, expected), 1e-4 if metric == "sqeuclidean" else 2e-5
    )


@each_case
@pytest.mark.halved
def test_second_derivatives(metric, parameter, rng):
    with jax.enable_x64():
        args = sample(metric, parameter, rng, 3, 4, 5, "float64")
        both = (
            derivatives_of(f, metric, parameter, 2)(args) for f in (jaxops15.cdist, formulas.cdist)
        )
        assert_trees_close(*both, 1e-9)


@functools.cache
def masked_gradients(metric, parameter):
    def loss(x, y, value):
        return jaxops15.cdist(x, y, **options_of(metric, parameter, value))[:4, :5].sum()

    return jax.jit(jax.grad(loss, (0, 1, 2)))


@each_case
@pytest.mark.cases(reference=6)
@pytest.mark.halved
def test_masked_rows_of_nan_infinity_and_zero_add_nothing(metric, parameter, backend, rng):
    x, y, value = sample(metric, parameter, rng)
    if (metric, backend) != ("mahalanobis", "reference"):  # XLA's products depend on the shapes.
        y = y.at[0].set(x[0])  # A coincident pair.
    expected = masked_gradients(metric, parameter)(x, y, value)
    padding = np.array([[np.nan], [np.inf], [0]])
    padded = x.at[4:].set(padding), y.at[5:8].set(padding)
    assert_trees_close(masked_gradients(metric, parameter)(*padded, value), expected)


def test_the_derivatives_for_weights_are_native(rng):
    gradient = masked_gradients("euclidean", "w")
    assert kernels_in(gradient, *sample("", "w", rng)) == [
        "cdist",
        "cdist_vjp_x1",
        "cdist_vjp_x1",
        "cdist_vjp_x2",
        "sum",
    ]


@pytest.mark.parametrize("metric", ["euclidean", "minkowski", "cosine"])
def test_a_weight_of_zero_has_a_finite_gradient(metric, backend, rng):
    x, y, w = sample(metric, "w", rng)
    args = [x, y, w.at[:3].set(0)]
    actual, expected = (
        derivatives_of(f, metric, "w", 1)(args) for f in (jaxops15.cdist, formulas.cdist)
    )
    assert_trees_close(actual, expected)


def test_a_feature_without_weight_does_not_overflow_a_high_power(backend):
    def distance(x):
        return jaxops15.cdist(x, jnp.zeros((1, 2)), 50, w=np.array([0, 1]))[0, 0]

    value, gradient = jax.value_and_grad(distance)(jnp.array([[1e6, 2]]))
    np.testing.assert_allclose([value, *gradient[0]], [2, 0, 1], 1e-5)


def test_each_batch_has_its_own_parameter(backend, rng):
    x, y, _ = sample("", "", rng)
    w = jnp.asarray(rng.uniform(0, 1, (3, 21)), "float32")

    def results(f, w):
        return jax.value_and_grad(lambda *a: (f(*a[:2], w=a[2]) ** 3).mean(), (0, 1, 2))(x, y, w)

    def plain(x, y, w):
        return formulas.cdist(x, y, w=w[:, None, None])

    assert_trees_close(results(jaxops15.cdist, w), results(plain, w))


def test_a_small_angle_has_its_cosine_distance(backend):
    result = jaxops15.cdist(
        np.array([[1.0, 0]]), np.array([[1, 1e-4], [0, 3], [-2, 0]]), metric="cosine"
    )
    np.testing.assert_allclose(result[0, 0], 5e-9, 1e-5)
    np.testing.assert_array_equal(result[0, 1:], [1, 2])


@pytest.mark.parametrize(
    "metric", ["braycurtis", "canberra", "correlation", "cosine", "jensenshannon"]
)
@pytest.mark.cases(reference=math.inf)
def test_a_zero_row_affects_only_its_own_pairs(metric, backend):
    x = np.array([[0, 0, 0], [1, 0, 2], [3, 1, 1]], "float32")
    result = jaxops15.cdist(x, x, metric=metric)
    np.testing.assert_allclose(
        result[1:, 1:], scipy_distance.cdist(x[1:], x[1:], metric), 1e-6, 1e-15
    )
    own = {"braycurtis": [0, 1, 1], "canberra": [0, 2, 3]}.get(metric, [np.nan] * 3)
    np.testing.assert_array_equal([result[0], result[:, 0]], [own, own])


def test_rows_that_have_no_distance_give_nan():
    x = np.array([[0.1] * 7, [-1, *[2] * 6]], "float32")
    assert np.isnan(jaxops15.cdist(x, x, metric="correlation")[0]).all()
    assert np.isnan(jaxops15.cdist(x, x, metric="jensenshannon")[1]).all()
    assert np.isnan(jaxops15.cdist(x, x, metric="mahalanobis", VI=-np.eye(7))).all()
    for metric in ("chebyshev", "cityblock", "jaccard", "minkowski"):
        assert np.isnan(
            jax.jit(lambda w, m=metric: jaxops15.cdist(x, x, metric=m, w=w))(x[1])
        ).all()


def test_a_probability_of_zero_has_a_finite_gradient(backend):
    def distance(logits):
        return jaxops15.cdist(jax.nn.softmax(logits), np.ones((1, 3)), metric="jensenshannon")[0, 0]

    value, gradient = jax.value_and_grad(distance)(jnp.array([[0, 1, -200.0]]))
    assert_trees_close((value, gradient), jax.value_and_grad(distance)(jnp.array([[0, 1, -40.0]])))


@pytest.mark.parametrize("metric", [*COUNTING, "braycurtis", "correlation", "cosine"])
@pytest.mark.halved
def test_masked_pairs_of_zero_rows_or_weights_add_nothing_for_the_weights(metric):
    x, w = jnp.array([[1.0, 1, 0, 0], [0, 1, 1, 0], [0] * 4, [0] * 4]), jnp.arange(1.0, 5)

    def first(x, w):
        return (
            jaxops15.cdist(x, x, metric=metric, w=w)[0, 0, 1]
            + jaxops15.pdist(x, metric=metric, w=w)[0, 0]
        )

    expected = jax.jit(jax.grad(first, 1))(x[:2], w[None])
    for jacobian in (jax.jacrev, jax.jacfwd):
        actual = jax.jit(jacobian(first, 1))(x, jnp.stack([w, 0 * w]))
        assert_trees_close(actual, jnp.concatenate([expected, 0 * expected]))


@pytest.mark.parametrize("metric", COUNTING)
@pytest.mark.parametrize("weighted", [False, True], ids=["packed", "weighted"])
@pytest.mark.cases(reference=12)
@pytest.mark.halved
def test_counting_metrics_are_scipys(metric, weighted, wide_dtype, backend, rng):
    x, y = (rng.random((n, 131)) < rng.random((n, 1)) for n in (9, 21))
    x[:2] = y[:2] = [[False], [True]]
    y[2] = x[2]
    options = {"w": rng.uniform(0, 1, 131).astype(wide_dtype) ** 9} if weighted else {}
    result = jaxops15.cdist(x, y, metric=metric, dtype=wide_dtype, **options)
    expected = scipy_distance.cdist(x, y, metric, **options)
    if weighted:  # SciPy itself subtracts counts.
        np.testing.assert_allclose(result, expected, 50 * np.finfo(wide_dtype).eps, 1e-14)
    else:
        np.testing.assert_allclose(result, expected, 2 * np.finfo(wide_dtype).eps)


@pytest.mark.parametrize("metric", COUNTING)
def test_unweighted_booleans_are_packed(metric):
    x = jax.ShapeDtypeStruct((7, 128), bool)
    text = jax.jit(functools.partial(jaxops15.cdist, metric=metric)).lower(x, x).as_text()
    assert f'metric = "packed_{metric}"' in text
    assert "(tensor<7x4xui32>, tensor<7x4xui32>" in text


@pytest.mark.parametrize("w", [None, np.array([0, 2, 1, 1.0])], ids=["plain", "weighted"])
@pytest.mark.halved
def test_nan_is_true_and_unequal_to_itself(w, backend):
    x = np.array([[0, -0.0, 0, 0], [np.nan, 0, 1, np.nan], [2, 0, 0.5, np.inf], [0, 1, 1, np.inf]])
    for metric in ("hamming", "jaccard"):
        np.testing.assert_allclose(
            jaxops15.cdist(x, x, metric=metric, w=w), scipy_distance.cdist(x, x, metric, w=w), 1e-6
        )
    np.testing.assert_allclose(jaxops15.pdist(x[[1, 1]], metric="hamming"), [0.5])
    for metric in BOOLEAN:
        np.testing.assert_array_equal(
            jaxops15.cdist(x, x, metric=metric, w=w),
            jaxops15.cdist(x != 0, x != 0, metric=metric, w=w),
        )


@pytest.mark.parametrize("kind", ["int32", "uint32", "int64"])
def test_integers_are_compared_before_any_cast(kind, backend):
    with jax.enable_x64(kind == "int64"):
        top = np.iinfo(kind).max
        x = np.array([[top, top, 1, 0], [top - 1, top, 1, 0]], kind)
        np.testing.assert_array_equal(jaxops15.pdist(x, metric="hamming", dtype="float32"), [0.25])
        np.testing.assert_array_equal(
            jaxops15.pdist(x, metric="hamming", w=np.array([3, 2, 2, 1])), [0.375]
        )
        np.testing.assert_array_equal(jaxops15.cdist(x, x, 0), [[0, 1], [1, 0]])


@pytest.mark.parametrize(
    "function",
    [
        jaxops15.cdist,
        lambda x, y, **k: jaxops15.pdist(x, **k),
        lambda x, y, **k: jaxops15.knn(x, y, 1, **k)[0],
    ],
    ids=["cdist", "pdist", "knn"],
)
@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.halved
def test_counts_are_differentiable_in_their_weights(function, metric):
    x, y = jnp.array([[1.0, 0, 1], [1, 1, 0]]), jnp.array([[1.0, 1, 0]])

    def first(x, w):
        return function(x, y, metric=metric, w=w).ravel()[0]

    w = jnp.array([1.0, 2, 5])  # The distance is (w1 + w2) / (w0 + w1 + w2).
    for jacobian in (jax.jacrev, jax.jacfwd):
        dx, dw = jacobian(first, (0, 1))(x, w)
        np.testing.assert_array_equal(dx, 0)
        np.testing.assert_allclose(dw, np.array([-7, 1, 1]) / 64, 1e-5)


@pytest.mark.parametrize("metric", NAMES)
@pytest.mark.halved
def test_empty_dimensions_and_strict_promotion(metric):
    x = jnp.arange(1.0, 13).reshape(6, 2) ** 2
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):

        def results(x):
            shapes = [(x[None, :0], x), (x, x[:0]), (x[:, :0], x[:, :0])]
            return [jaxops15.cdist(a, b, metric=metric) for a, b in shapes]

        values, pullback = jax.jit(lambda x: jax.vjp(results, x))(x)
    assert [v.shape for v in values] == [(1, 0, 6), (6, 0), (6, 6)]
    np.testing.assert_array_equal(pullback(jax.tree.map(jnp.ones_like, values))[0], 0)
