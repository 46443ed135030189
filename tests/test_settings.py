"""Every function behaves like `jax.numpy`'s, wherever the call is made."""

import contextlib
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from plugins.sharing import once
from probes import assert_trees_close, kernels_in, scalar
from processes import run_code
from random_functions import folding_jit, gathered
from table import DISTANCES, EVERYTHING, FORMULAS, MAIN, ROWS, SPACE, each, named
from test_export import as_cpu_program
from test_sharding import check, make_mesh, value_and_gradients

import jaxops15


@each(EVERYTHING)
@pytest.mark.halved
def test_arguments_may_be_closed_over_or_gathered_from_constants(op, rng):
    first, *rest = args = op.arguments(rng)

    def closure(first):
        return op.function(first, *rest)

    def forms(first):
        constants = [*map(gathered, args)]
        passed = [jax.checkpoint(closure)(first), op.function(first, *constants[1:])]
        return [*passed, op.function(*constants)]

    assert_trees_close(folding_jit(forms)(first), [op.function(*args)] * 3)


def test_the_hamming_metric_of_gathered_constants(rng):
    x, y = np.float32(rng.integers(0, 3, (2, 9, 5)))
    found = folding_jit(lambda: jaxops15.cdist(gathered(x), gathered(y), metric="hamming"))()
    np.testing.assert_allclose(found, (x[:, None] != y).mean(-1), 1e-6)


SORTING = "knn", "pdist", "squareform", "sort", "argsort", "sort_key_val", "top_k", "cumsum"
SORTING += ("mahalanobis", "median", "nanmedian", "quantile", "nanquantile", "searchsorted")
SORTING += tuple(op.name for op in SPACE)


def combined(function, args):
    """Calls the function from that of a scatter."""
    shapes = [a.shape for a in args]

    def update(element):
        return function(*(0.9 * element * wave(shape, element) for shape in shapes)).sum()

    return lambda element: jnp.full(3, element).at[jnp.array([0, 2])].apply(update)[2]


def wave(shape, like):
    """Distinct values from 0.5 to 1. The function of a scatter may close over no array."""
    steps = jax.lax.iota(like.dtype, int(np.prod(shape))).reshape(shape)
    return 0.75 + jnp.sin(steps * steps) / 4


@each([op for op in EVERYTHING if op.has_reference])
@pytest.mark.halved
def test_a_scatter_s_function_gives_the_value_or_an_error(op, rng):
    args = op.arguments(rng)
    reduction = jax.jit(combined(op.function, args))
    if op.name in SORTING:
        with pytest.raises(ValueError, match=r"sorts, scans or scatters.*associative_scan"):
            reduction(jnp.float32(1))
        return
    expected = op.function(*(0.9 * wave(a.shape, a) for a in args)).sum()
    np.testing.assert_allclose(reduction(jnp.float32(1)), expected, 1e-4)
    jax.export.export(reduction, platforms=["cuda"])(jnp.float32(1))  # It refuses our custom calls.


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (jaxops15.atanh, jnp.arctanh),
        (jaxops15.reciprocal, jnp.reciprocal),
        (lambda x: jaxops15.addcmul(x, x, 2), lambda x: 3 * x),
        (lambda x: jaxops15.binary_cross_entropy_with_logits(x, 0), jax.nn.softplus),
        (jax.grad(jaxops15.atanh), jax.grad(jnp.arctanh)),
    ],
    ids=["atanh", "reciprocal", "addcmul", "bce", "gradient"],
)
def test_scatters_and_reductions_take_scalar_calls(ours, plain):
    def uses(f, x):
        f = jax.jit(f)  # JAX lowers it once, and first where a custom call would do.
        return (
            f(x[0]),
            x.at[jnp.array([0, 2])].apply(f),
            jax.lax.reduce(x[:1], 0.125, lambda a, b: f(a + b), [0]),
            jax.lax.reduce_window(x, 0.125, lambda a, b: f(a + b), (1,), (1,), "VALID"),
            f(x.sum()[None][0] / 2) + jax.vmap(f)(x),
        )

    x = jnp.array([0.1, 0.2, 0.3])
    assert_trees_close(jax.jit(uses, static_argnums=0)(ours, x), uses(plain, x))
    assert kernels_in(lambda x: uses(ours, x), x)


def test_a_user_s_kernel_says_that_it_cannot_be_a_reduction_s_function():
    double = jaxops15.elementwise(["x"], "return 2 * x;", name="double")
    with pytest.raises(ValueError, match=r"double is C\+\+ code.*scatter.*x.at\[i\].set"):
        jnp.ones(3).at[jnp.array([0, 2])].apply(double)


def in_float64(function):
    def scoped(*args):
        with jax.enable_x64(True):
            return function(*(a.astype("float64") for a in args)).astype("float32")

    return scoped


@each(EVERYTHING)
@pytest.mark.halved
def test_x64_may_be_set_inside_a_jitted_function(op, rng):
    args, function = op.arguments(rng), in_float64(op.function)

    def exported(platform):
        options = {"platforms": [platform], "disabled_checks": jaxops15.export_checks()}
        return jax.export.export(jax.jit(function), **options)(*args)

    exported("cuda")
    if op.has_reference:
        assert_trees_close(as_cpu_program(exported("tpu"), "tpu").call(*args), op.function(*args))
    for kind in ("auto", "explicit"):
        specs = [P("a"), *[P()] * (len(args) - 1)] if args[0].ndim > 1 else [P()] * len(args)
        check(function, args, specs, make_mesh(kind), gathers=True)


def test_x64_may_be_unset_inside_a_jitted_function(rng):
    def nearest(x):
        with jax.enable_x64(False):
            return jaxops15.knn(x, x, 2).indices, jaxops15.argmax(x, 1)

    with jax.enable_x64(True):
        x = jnp.asarray(rng.normal(size=(8, 3)), "float32")
        indices, _ = check(nearest, [x], [P("a")], make_mesh("explicit"), gathers=True)
    assert [a.dtype for a in indices] == ["int32"] * 2


@contextlib.contextmanager
def explicit_x64():
    before = jax.config.jax_explicit_x64_dtypes
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    try:
        yield
    finally:
        jax.config.update("jax_explicit_x64_dtypes", before)


@each(EVERYTHING)
@pytest.mark.halved
def test_explicit_float64_stays_float64_without_x64(op, rng):
    with jax.enable_x64(True):
        args = op.arguments(rng, "float64")
        expected = jax.device_get(jax.jit(op.function)(*args))
    with explicit_x64():
        assert_trees_close(jax.device_get(jax.jit(op.function)(*args)), expected, 1e-15)


def with_users_functions(x, y):
    def metric(a, b):
        return jaxops15.reciprocal(0.3 + (a - b) @ (a - b))

    options = {"kernel": lambda r: 1 / (0.3 + r), "metric": "sqeuclidean"}
    return (
        jaxops15.cdist(x, y, metric=metric).sum(1)
        + jaxops15.kernel_matmul(x, y, y[:, 0], **options)
        + jaxops15.pair_reduce(metric, x, y, "logsumexp")
        + jaxops15.radius_reduce(lambda r, *_: metric(r, 0), x, y, 0.875, box=1.875)
        + jaxops15.pair_reduce(metric, x, y, "max")
    )


def test_users_functions_keep_explicit_float64_in_their_gradients_too(platform, rng):
    with jax.enable_x64(True):
        x, y = named("pair_reduce")[0].arguments(rng, "float64")
    both = jax.value_and_grad(scalar(with_users_functions))
    with explicit_x64():
        actual = jax.device_get(jax.jit(both)(x, y))
    with jax.enable_x64(True):
        assert_trees_close(actual, once(lambda: jax.device_get(jax.jit(both)(x, y))), 1e-13)


def test_explicit_float64_keeps_its_gradients_and_jax_s_indices(rng):
    gradient = jax.grad(scalar(lambda x: jaxops15.cdist(x, x[::-1], metric="cosine")))
    with jax.enable_x64(True):
        x = jnp.asarray(rng.normal(size=(6, 3)) * 1e100)
        expected = jax.device_get(gradient(x))
    with explicit_x64():
        assert_trees_close(jax.device_get(gradient(x)), expected, 1e-14)
        assert jaxops15.knn(x, x, 1).indices.dtype == jnp.argsort(x).dtype == "int32"


@each(MAIN + DISTANCES)
def test_nothing_is_transferred_for_device_arrays(op, rng):
    args = op.arguments(rng)
    if op.name == "mahalanobis":  # Its row of the table computes with a Python scalar.
        args, op = args[:2], MAIN[-1]
    with jax.transfer_guard("disallow"):
        op.function(*args)


def test_no_default_is_transferred():
    x = jnp.ones((2, 2))
    with jax.transfer_guard("disallow"):
        jaxops15.addcmul(x, x, x)
        jaxops15.kernel_logsumexp(x, x, metric="dot")
        jaxops15.kernel_matmul(x, x, x, metric="dot")
        jaxops15.binary_cross_entropy_with_logits(x, x)
        jaxops15.knn(x, x, 1, exclude_self=True)


@each(ROWS + FORMULAS + SPACE)
def test_nothing_is_transferred_under_jit(op, rng):
    args = op.arguments(rng)
    with jax.transfer_guard("disallow"):
        jax.jit(op.function)(*args)


def test_functions_are_pickled_by_name():
    for name in jaxops15.__all__:
        for dumps in (pickle.dumps, cloudpickle.dumps):
            assert pickle.loads(dumps(getattr(jaxops15, name))) is getattr(jaxops15, name)


def test_a_closure_runs_in_another_process(tmp_path, rng):
    def function(x, atanh=jaxops15.atanh, cdist=jaxops15.cdist):
        return cdist(atanh(x), x)

    x = rng.uniform(size=(3, 2)).astype("float32")
    (tmp_path / "job").write_bytes(cloudpickle.dumps((jax.jit(function), x)))
    source = "import pickle, sys; f, x = pickle.load(open(sys.argv[1], 'rb')); print(f(x).tolist())"
    assert run_code(source, tmp_path / "job").strip() == str(function(x).tolist())


def with_metric(metric, name="w"):
    return lambda x, y, w: jaxops15.cdist(x, y, metric=metric, **{name: w})


def summed(**options):
    return lambda x, y, w: jaxops15.kernel_matmul(x, y, y, w=w, **options)


CLAIMS = {
    **{m: with_metric(m) for m in ("euclidean", "cosine", "correlation", "chebyshev", "jaccard")},
    "hamming": lambda x, y, w: with_metric("hamming")(x.round(), y.round(), w),
    "seuclidean": with_metric("seuclidean", "V"),
    "mahalanobis": lambda x, y, w: with_metric("mahalanobis", "VI")(x, y, w[..., None] * np.eye(8)),
    "pdist": lambda x, y, w: jaxops15.pdist(x, metric="cosine", w=w),
    "paired": lambda x, y, w: jaxops15.paired_distances(x, y, metric="cosine", w=w),
    "knn, query_where": lambda x, y, w: jaxops15.knn(x, y, 2, query_where=w > 0).distances,
    "knn, where": lambda x, y, w: jaxops15.knn(x, y, 2, where=w > 0.3, metric="cosine").distances,
    "kernel_matmul": summed(metric="cosine"),
    "kernel_logsumexp": lambda x, y, w: jaxops15.kernel_logsumexp(
        x, y, w, scale=w[:, 0], where=w > 0.3, metric="sqeuclidean"
    ),
}


@pytest.mark.parametrize("name", CLAIMS)
@pytest.mark.halved
def test_a_batch_and_the_rows_may_claim_one_mesh_axis(name, rng):
    args = [jnp.asarray(rng.uniform(0.1, 2, s), "float32") for s in [(8, 8), (8, 8), (4, 8)]]
    function = value_and_gradients(CLAIMS[name])
    check(function, args, [P("a")] * 3, make_mesh("explicit"), gathers=True)
