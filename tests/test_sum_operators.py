"""Kernel sums as operators: linear in the values, with every derivative, and leaving pairs out."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.sparse import linalg
from plugins.sharing import expected_of, jit_once
from probes import against, along, assert_trees_close, kernels_in
from test_kernel_sums import CASES, REDUCTIONS, each, logsumexp, matmul, plain, sample

import jaxops15

NAMES = "x", "y", "log_weights", "scale", "v", "w"


def in_float64(function, args):
    with jax.enable_x64():
        results = expected_of(function, jax.tree.map(np.float64, args))
        return jax.tree.map(lambda a: np.asarray(a, "float32"), results)


def of_some(function, args, chosen):
    """As a function of the chosen arguments alone, so that the others have no tangents."""

    def partial(some):
        given = dict(zip(chosen, some, strict=True))
        return function(*(given.get(i, jnp.asarray(a, some[0].dtype)) for i, a in enumerate(args)))

    return partial, [args[i] for i in chosen]


def loss(function):
    return lambda args: jnp.sin(function(args)).sum()


def joined(function):
    """Small parts are judged beside the others, since their terms may cancel."""
    return lambda args: jnp.concatenate([a.ravel() for a in jax.tree.leaves(function(args))])


ORDERS = {
    "forward": along,
    "forward over reverse": lambda f: along(jax.grad(loss(f))),
    "reverse over reverse": lambda f: jax.grad(against(loss(f))),
    "reverse over forward": lambda f: jax.grad(along(loss(f))),
}


def assert_derivative(order, function, options, args, chosen):
    ours, some = of_some(functools.partial(function, **options), args, chosen)
    reference, _ = of_some(functools.partial(plain, function, **options), args, chosen)
    derivative = jit_once(joined(ORDERS[order](ours)))
    assert_trees_close(derivative(some), in_float64(joined(ORDERS[order](reference)), some))
    return derivative, some


@each(CASES)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.halved
def test_derivatives_for_all_arguments_are_native(function, options, order, rng):
    args = sample(rng, weighted=options["metric"] != "dot")
    derivative, some = assert_derivative(order, function, options, args, range(len(args)))
    if options["metric"] != "cosine":  # Its rows are normalised by other kernels.
        assert not any(k.startswith("cdist") for k in kernels_in(derivative, some))


@each(REDUCTIONS)
@pytest.mark.parametrize("order", ["forward", "forward over reverse", "reverse over reverse"])
@pytest.mark.cases(emulated=3, reference=3)
@pytest.mark.halved
def test_derivatives_on_each_back_end(function, options, order, backend, rng):
    assert_derivative(order, function, options, sample(rng, 11, 23), range(5))


@each(REDUCTIONS)
@pytest.mark.parametrize("index", range(6), ids=NAMES)
@pytest.mark.halved
def test_derivatives_for_one_argument(function, options, index, rng):
    if (function, NAMES[index]) == (logsumexp, "v"):
        return
    for order in ("forward over reverse", "reverse over reverse"):
        assert_derivative(order, function, options, sample(rng, weighted=True), [index])


@each(REDUCTIONS)
@pytest.mark.arithmetic
@pytest.mark.parametrize("shape", [(2, 2500, 3, 1), (2100, 3, 2, 2), (70, 210, 131, 5)], ids=str)
@pytest.mark.halved
def test_derivatives_across_the_edges_of_tiles(function, options, shape, rng):
    args = sample(rng, *shape, weighted=True)
    assert_derivative("forward over reverse", function, options, args, range(6))


@each(REDUCTIONS[::2])
@pytest.mark.halved
def test_third_derivatives_and_forward_over_forward(function, options, rng):
    args = sample(rng, 4, 6, 2, 2)

    def derivatives(f):
        return joined(lambda a: (along(along(f))(a), along(along(jax.grad(loss(f))))(a)))

    ours, reference = (
        derivatives(lambda a, f=f: f(*a, **options))
        for f in (function, functools.partial(plain, function))
    )
    assert_trees_close(jax.jit(ours)(args), in_float64(reference, args))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kernel": "matern52", "metric": "euclidean"}, -10 / 3),
        ({"kernel": "matern32", "metric": "euclidean"}, -6),
        ({"metric": "sqeuclidean"}, -4),
        ({"metric": "cityblock"}, -2),
    ],
    ids=str,
)
@pytest.mark.parametrize("d", [2, 5])
@pytest.mark.cases(emulated=4, reference=4)
@pytest.mark.halved
def test_a_weight_of_zero_has_a_slope_where_the_distance_is_zero(options, expected, d, backend):
    x, y, w = jnp.zeros((1, d)), 2 * jnp.eye(1, d, 1), jnp.ones(d).at[1].set(0)

    def value(w):
        return jaxops15.kernel_matmul(x, y, jnp.ones(1), w=w, **options)[0]

    for derivative in (jax.grad, jax.jacfwd):
        np.testing.assert_allclose(derivative(value)(w), expected * np.eye(d)[1], 1e-6)


def test_the_second_derivatives_there():
    """Matérn 5/2 is 1 - u / 6 + u² / 24 + ..., where u = 5 scale² w delta²."""

    def value(a):
        x, y = jnp.zeros((1, 1)), a[2].reshape(1, 1)
        options = {"kernel": "matern52", "metric": "euclidean"}
        return jaxops15.kernel_matmul(x, y, jnp.ones(1), w=a[:1], scale=a[1], **options)[0]

    def series(a):
        u = 5 * a[0] * (a[1] * a[2]) ** 2
        return 1 - u / 6 + u * u / 24

    at = jnp.array([0, 0.7, 2])
    assert_trees_close(jax.hessian(value)(at), jax.hessian(series)(at))


@pytest.mark.parametrize("normalize", [False, True])
def test_the_product_is_transposed_and_transposed_back(normalize, backend, rng):
    x, y, log_weights, scale, v = sample(rng)
    options = {"metric": "euclidean", "kernel": "matern32", "normalize": normalize}
    product = functools.partial(matmul, x, y, log_weights, scale, **options)
    matrix = np.asarray(plain(matmul, x, y, log_weights, scale, jnp.eye(len(y)), **options))
    g = jnp.cos(product(v))

    def transposed(g):
        return jax.linear_transpose(product, v)(g)[0]

    assert_trees_close(jax.jit(transposed)(g), matrix.T @ np.asarray(g))
    assert_trees_close(jax.jit(jax.linear_transpose(transposed, g))(v)[0], product(v))


def test_only_the_values_can_be_transposed(rng):
    x, y, *_ = sample(rng)
    function = functools.partial(jaxops15.kernel_logsumexp, y=y, metric="dot")
    with pytest.raises(TypeError, match="linear only in kernel_matmul's v"):
        jax.linear_transpose(function, x)(function(x))


@pytest.mark.parametrize(
    ("solver", "normalize"),
    [(linalg.cg, False), *itertools.product([linalg.gmres, linalg.bicgstab], [False, True])],
    ids=lambda a: getattr(a, "__name__", str(a)),
)
@pytest.mark.halved
def test_solvers_take_the_product_and_are_differentiable(solver, normalize, rng):
    x, _, _, scale, _ = sample(rng, 30, 30)
    b, options = jnp.sin(jnp.arange(30.0)), {"metric": "sqeuclidean", "normalize": normalize}

    def ours(x, scale):
        return solver(lambda v: matmul(x, x, None, scale, v, **options) + 2 * v, b, tol=1e-7)[0]

    def dense(x, scale):
        matrix = plain(matmul, x, x, 0, scale, jnp.eye(30), **options)
        return jnp.linalg.solve(matrix + 2 * jnp.eye(30), b)

    results = (
        jax.jit(joined(jax.value_and_grad(lambda a, f=f: (f(*a) ** 2).sum())))([x, scale])
        for f in (ours, dense)
    )
    assert_trees_close(*results, 1e-4)


@each(REDUCTIONS)
@pytest.mark.parametrize("shape", [(9, 9, 2, 2), (300, 300, 5, 5)], ids=str)
@pytest.mark.cases(emulated=3)
@pytest.mark.halved
def test_each_query_may_have_a_scale_and_leave_itself_out(function, options, shape, backend, rng):
    x, _, log_weights, scale, v = sample(rng, *shape)
    args = [x, log_weights, scale, v, jnp.asarray(rng.uniform(0.5, 2, len(x)), "float32")]
    others = ~np.eye(len(x), dtype=bool)

    def ours(args):
        x, b, scale, v, scales = args
        return function(x, x, b, scale, v, query_scale=scales, exclude_self=True, **options)

    def reference(args):
        x, b, scale, v, scales = args

        def one(query, factor, mask):
            points, masked = jnp.where(mask[:, None], x, 9), jnp.where(mask, b, -jnp.inf)
            return plain(function, query[None], points, masked, scale * factor, v, **options)[0]

        return jax.vmap(one)(x, scales, others)

    def results(f):
        return lambda a: (f(a), joined(jax.grad(loss(f)))(a), along(f)(a))

    assert_trees_close(jit_once(results(ours))(args), in_float64(results(reference), args))


@pytest.mark.parametrize(("scale", "expected"), [(1e4, -9e4), (0, 0), (-2, 18)])
def test_a_point_that_is_left_out_leaves_no_trace(scale, expected, backend):
    x = jnp.array([[0.0], [3.0]])
    options = {"scale": scale, "exclude_self": True, "metric": "sqeuclidean"}
    np.testing.assert_array_equal(jaxops15.kernel_logsumexp(x, x, **options), [expected] * 2)
    assert jaxops15.kernel_logsumexp(x[:1], x[:1], **options) == -np.inf


@pytest.mark.arithmetic
@pytest.mark.parametrize("exponent", [-100, -60, 60, 100])
@each([CASES[0], CASES[2], *CASES[-3:]])
@pytest.mark.cases(emulated=5)
@pytest.mark.halved
def test_no_intermediate_leaves_the_range(function, options, exponent, backend, rng):
    """Lengths in other units, with the scale to match, change no result."""
    x, y, log_weights, scale, v = sample(rng, d=int(rng.choice([3, 5])) + (exponent > 0) * 2)

    def results(unit):
        def scaled(args):
            x, y, scale = args
            return function(x * unit, y * unit, log_weights, scale / unit, v, **options)

        args = [x, y, scale]
        return scaled(args), joined(jax.grad(loss(scaled)))(args), along(scaled)(args)

    run = jit_once(results)
    assert_trees_close(run(np.float32(2.0**exponent)), run(np.float32(1)))
