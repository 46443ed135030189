"""Arrays as people have them, and calls that are valid but seldom meant."""

import functools
import pathlib
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from probes import assert_trees_close
from table import PUBLIC, each, named

import jaxops15

POINTS = np.array([[0, 0], [3, 4], [1, 7]], "float32")
DOUBLE = jaxops15.elementwise(["x"], "return 2 * x;")

each_argument = pytest.mark.parametrize(
    ("op", "position"),
    [
        pytest.param(op, i, id=f"{op.name}-{name}")
        for op in PUBLIC + named("correlation")
        for i, name in enumerate(op.ranges)
    ],
)


@pytest.fixture
def converting(op, position, rng):
    """Calls the op with a function of one of its arguments in that argument's place."""
    args = jax.device_get(op.arguments(rng))
    op.call(*args)  # From here on, jit's cache answers for these shapes.
    return lambda convert: op.call(*args[:position], convert(args[position]), *args[position + 1 :])


def in_pandas(a):
    return [np.asarray, pandas.Series, pandas.DataFrame][a.ndim](a)


@each_argument
@pytest.mark.halved
def test_other_kinds_of_array_give_the_same(converting):
    for convert in (lambda a: a.astype(">f4"), in_pandas, np.ma.masked_invalid):
        jax.tree.map(np.testing.assert_array_equal, converting(convert), converting(np.asarray))


@each(PUBLIC)
def test_all_arguments_may_be_big_endian(op, rng):
    args = op.arguments(rng)
    assert_trees_close(op.call(*(np.array(a, ">f4") for a in args)), op.call(*args), 0)


@each_argument
def test_a_mask_is_never_ignored(converting):
    with pytest.raises(TypeError, match=r"is a masked array.*where="):
        converting(lambda a: np.ma.masked_equal(a, a.max()))


@each_argument
def test_integers_never_wrap_around(converting):
    with pytest.raises(ValueError, match=r"holds 1700000000007.*int32.*jax_enable_x64"):
        converting(lambda a: np.full(a.shape, 1_700_000_000_007))


def test_integers_that_fit_need_no_x64_and_others_are_right_with_it():
    np.testing.assert_array_equal(jaxops15.argsort(np.array([2**31 - 1, -(2**31)])), [1, 0])
    times = np.array([1.700e12, 1.702e12, 1.704e12], "int64")
    with jax.enable_x64():
        np.testing.assert_array_equal(jaxops15.argsort(times), [0, 1, 2])


def test_a_frame_with_text_is_refused():
    with pytest.raises(
        TypeError, match=r"^pdist: x must hold numbers, not object.*numeric columns"
    ):
        jaxops15.pdist(pandas.DataFrame({"name": ["a", "b"], "size": [1, 2]}))


def test_differences_of_large_int32_are_exact_with_x64(backend):
    x = np.int32(1_700_000_000) + np.array([[0], [3], [60]], "int32")
    with jax.enable_x64():
        results = {
            (3, 60, 57): jaxops15.pdist(x),
            (0, 3, 60): jaxops15.cdist(x[:1], x, 1)[0],
            (60, 57, 0): jaxops15.paired_distances(x, x[2]),
            (3, 3, 57): jaxops15.knn(x, x, 1, exclude_self=True).distances[:, 0],
            (-60, -57, 0): jaxops15.kernel_logsumexp(x, x[2:], metric="euclidean"),
            (762,): jaxops15.mean_var(x, 0)[1],
        }
    for expected, result in results.items():
        np.testing.assert_array_equal(result, np.float32(expected))
    assert results[3, 60, 57].dtype == "float32"


@pytest.mark.parametrize(
    "function",
    [jaxops15.pdist, functools.partial(jaxops15.cdist, POINTS + 1)],
    ids=["pdist", "cdist"],
)
def test_a_metric_may_stand_where_scipy_has_it(function):
    x = POINTS + 2
    np.testing.assert_array_equal(function(x, "cosine"), function(x, metric="cosine"))


def test_a_jitted_function_keeps_its_methods():
    assert "jaxops15_atanh_v1" in jaxops15.atanh.lower(POINTS).as_text()
    assert DOUBLE.eval_shape(POINTS).shape == POINTS.shape


@pytest.mark.parametrize("kernel", ["matern32", "matern52"])
@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine", "dot"])
def test_a_matern_kernel_of_no_length_warns(kernel, metric):
    x, v = POINTS[1:] / 8, np.ones(2, "float32")
    with pytest.warns(UserWarning, match='not positive definite.*metric="euclidean"') as caught:
        result = jaxops15.kernel_matmul(x, x, v, kernel=kernel, metric=metric)
    assert caught[0].filename == __file__
    r = np.sqrt(3 if kernel == "matern32" else 5) * jaxops15.cdist(x, x, metric=metric)
    heights = 1 + r + r * r / 3 * (kernel == "matern52")
    np.testing.assert_allclose(result, (heights * np.exp(-r)).sum(1), 1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, mask: jaxops15.knn(x, POINTS, 1, where=mask).distances[..., 0],
        lambda x, mask: jaxops15.kernel_logsumexp(x, POINTS, where=mask, metric="dot"),
        lambda x, mask: jaxops15.kernel_logsumexp(x, POINTS, jnp.log(1.0 * mask), metric="dot"),
        lambda x, mask: jaxops15.kernel_matmul(x, POINTS, POINTS[:, 0], where=mask, metric="dot"),
    ],
    ids=["knn", "kernel_logsumexp", "log_weights", "kernel_matmul"],
)
def test_a_mask_of_pairs_warns_and_is_still_a_batch(call):
    mask = ~np.eye(3, dtype=bool)
    with pytest.warns(UserWarning, match="read as a batch of 3.*exclude_self=True") as caught:
        result = call(POINTS, mask)
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(result, call(POINTS[None], mask), strict=True)
    assert result.shape == (3, 3)


def test_the_version():
    project = tomllib.loads((pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text())
    assert jaxops15.__version__ == jaxops15.info().version == project["project"]["version"]
