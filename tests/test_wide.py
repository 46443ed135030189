"""Users' functions with long rows or many columns, and as the metric of a kernel sum."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pairwise import all_pairs, dense, gaussian, in_float64, rows
from probes import against, along, assert_trees_close, kernels_in

from jaxops15 import cdist, kernel_logsumexp, kernel_matmul, knn, pair_reduce
from jaxops15._pairs.wide import strips

D = 40


@pytest.fixture(autouse=True)
def short_strips(monkeypatch):
    """Eleven rows take two loops, one within the other, and some padding."""
    monkeypatch.setattr(strips, "_STRIPS", dict.fromkeys(strips._STRIPS, (1, 3)))
    monkeypatch.setattr(strips, "_MOST_ROUNDS", 2)


def derivatives(f, order=1):
    def loss(args):
        return sum(jnp.sin(a).sum() for a in jax.tree.leaves(f(*args)))

    def found(*args):
        second = [jax.grad(against(loss))(args)] if order > 1 else []
        return f(*args), jax.grad(loss)(args), along(lambda a: f(*a))(args), *second

    return found


# Each takes a vector that all pairs share, and two rows.
LONG_ROWS = {
    "squares": lambda w, a, b: jnp.exp(-((a - b) ** 2).sum() / D / w[0] ** 2),
    "a norm": lambda w, a, b: w[0] / (1 + jnp.linalg.norm(b - a)),
    "a product with itself": lambda w, a, b: jnp.cos((r := (a - b) / w[0]) @ r / D),
    "a length for each feature": lambda w, a, b: jnp.log1p(jnp.square((a - b) / w).mean()),
    "weights of both signs": lambda w, a, b: jnp.tanh((w * (a - b) ** 2).mean() / 4),
    "a cosine": lambda w, a, b: (a * w) @ b / jnp.linalg.norm(a * w) / jnp.linalg.norm(b),
    "parts of rows": lambda w, a, b: (
        b[-1] * jnp.exp(-((a[:33] - b[1:34]) ** 2).mean()),
        a @ b / D,
    ),
    "attention": lambda w, a, b: jnp.exp(a @ b / D) * jnp.tanh(b * w),
}


def long_rows(rng):
    w = rng.uniform(0.7, 2, D) * np.where(np.arange(D) % 3 == 1, -1, 1)
    return [w.astype("float32"), *rows(rng, (11, D), (7, D))]


@pytest.mark.parametrize("name", LONG_ROWS)
@pytest.mark.cases(emulated=2, reference=1)
@pytest.mark.halved
def test_long_rows_are_measured_by_cdist(platform, rng, name):
    def of(reducing):
        return lambda w, x, y: reducing(functools.partial(LONG_ROWS[name], w), x, y)

    args, order = long_rows(rng), 1 + (name in ("squares", "attention"))
    expected = in_float64(derivatives(of(dense), order), *args)
    assert_trees_close(jax.jit(derivatives(of(pair_reduce), order))(*args), expected, 5e-5)
    assert ("cdist" in kernels_in(of(pair_reduce), *args)) == (platform != "reference")


@pytest.mark.parametrize("reduce", ["logsumexp", "min", "cdist", "knn"])
@pytest.mark.halved
def test_long_rows_with_every_reducer(rng, reduce):
    def ours(w, x, y):
        f = functools.partial(LONG_ROWS["a norm"], w)
        if reduce in ("cdist", "knn"):
            return cdist(x, y, metric=f) if reduce == "cdist" else knn(x, y, 3, metric=f)[0]
        return pair_reduce(f, x, y, reduce)

    def plain(w, x, y):
        matrix = all_pairs(functools.partial(LONG_ROWS["a norm"], w), x, y)
        ways = {"cdist": matrix, "knn": matrix.sort()[:, :3], "min": matrix.min(1)}
        return ways.get(reduce, jax.nn.logsumexp(matrix, 1))

    args = long_rows(rng)
    assert "cdist" in kernels_in(ours, *args)
    assert_trees_close(jax.jit(derivatives(ours))(*args), in_float64(derivatives(plain), *args))


def test_long_rows_keep_the_digits_of_their_differences(rng):
    """They are far from the origin, and their scale is beyond the root of the greatest float."""
    x, y = (1e25 * (a + 300) for a in rows(rng, (200, 64), (200, 64)))

    def f(a, b):
        return (((a - b) / np.float32(1e25)) ** 2).sum()

    np.testing.assert_allclose(
        cdist(x, y, metric=f), in_float64(functools.partial(all_pairs, f), x, y), 1e-6
    )


def times_columns(reducing, length, x, y, v):
    return reducing(lambda a, b: gaussian(a / length, b[0] / length) * b[1], x, (y, v))


def by_vmap(reducing, length, x, y, v):
    return jax.vmap(functools.partial(times_columns, reducing, length, x, y), 1, 1)(v)


def by_kernel_matmul(_, length, x, y, v):
    return kernel_matmul(
        x, y, v, kernel=lambda r: jnp.exp(-r), scale=length**-2, metric="sqeuclidean"
    )


def transposed_twice(reducing, length, x, y, v):
    def product(column):
        return times_columns(reducing, length, x, y, column)

    back = jax.linear_transpose(product, v[:, 0])
    forth = jax.linear_transpose(lambda g: back(g)[0], x[:, 0])
    return jax.vmap(forth, 1, 1)(v)[0]


@pytest.mark.parametrize("way", [times_columns, by_vmap, by_kernel_matmul, transposed_twice])
@pytest.mark.cases(emulated=2, reference=1)
@pytest.mark.halved
def test_many_columns_are_a_matrix_product(platform, rng, way):
    args = np.float32(1.5), *rows(rng, (11, 3), (7, 3), (7, 17))
    ours, order = functools.partial(way, pair_reduce), 1 + (way is by_vmap)
    expected = in_float64(derivatives(functools.partial(times_columns, dense), order), *args)
    assert_trees_close(jax.jit(derivatives(ours, order))(*args), expected, 5e-5)
    if platform != "reference":
        assert kernels_in(ours, *args) == ["cdist_vjp_x2", "pair_formula"]


@pytest.mark.parametrize("d", [3, D])
@pytest.mark.cases(emulated=1, reference=0)
@pytest.mark.halved
def test_what_is_masked_or_not_asked_for_spoils_nothing(platform, rng, d):
    x, y, v, w = rows(rng, (11, d), (11, d), (11, 20), d)
    present, asked = np.arange(11) % 4 != 1, np.arange(11) % 5 != 0

    @jax.jit
    def run(x, y, v, w):
        def product(x, y, v, w):
            def f(a, b):
                return b[1] * b[1][0] / jnp.linalg.norm(a * w - b[0] * w)

            return pair_reduce(f, x, (y, v), where=present, exclude_self=True)

        result, pullback = jax.vjp(product, x, y, v, w)
        seeds = asked[:, None] * jnp.ones((11, 20))
        return result[asked], pullback(seeds)

    y[::2] = x[::2]
    spoilt = (
        np.where(mask[:, None], a, np.nan) for a, mask in ((x, asked), (y, present), (v, present))
    )
    assert_trees_close(run(*spoilt, w), run(x, y, v, w))


def test_each_member_of_a_batch_has_its_own_silence(rng):
    x, y, v = rows(rng, (11, 3), (7, 3), (7, 5))
    product = functools.partial(times_columns, pair_reduce, 1.0)
    expected = all_pairs(gaussian, x, y)[1:]
    padded = np.where(np.arange(11)[:, None] == 0, np.nan, x)
    jacobian = jax.jacrev(functools.partial(product, padded, y))(v[:, 0])
    assert np.isnan(jacobian[0]).all()
    assert_trees_close(jacobian[1:], expected)

    def loss(x, v):
        return by_vmap(pair_reduce, 1.0, x, y, v)[:, 1:].sum()

    assert_trees_close(
        jax.grad(loss)(x, np.where(np.arange(5) == 0, np.nan, v)), jax.grad(loss)(x, v)
    )


def test_a_solver_takes_many_columns(rng):
    x, b = rows(rng, (11, 3), (11, 16))

    def solution(reducing, length):
        covariance = lambda v: times_columns(reducing, length, x, x, v) + v  # noqa: E731
        solve = lambda b: jax.scipy.sparse.linalg.cg(covariance, b, tol=1e-7)[0]  # noqa: E731
        return (solve(b) * jax.vmap(solve, 1, 1)(b)).sum()

    both = [
        jax.jit(jax.value_and_grad(functools.partial(solution, f))) for f in (pair_reduce, dense)
    ]
    assert_trees_close(both[0](1.5), both[1](1.5), 1e-4)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.halved
def test_sharded_rows(rng, kind):
    w, x, y = rows(rng, D, (24, D), (8, D))
    f = derivatives(lambda w, x, y: pair_reduce(functools.partial(LONG_ROWS["attention"], w), x, y))
    expected = jax.jit(f)(w, x, y)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (getattr(jax.sharding.AxisType, kind),))):
        assert_trees_close(jax.jit(f)(w, jax.device_put(x, jax.P("a")), y), expected)


def test_memory_is_linear(monkeypatch):
    monkeypatch.undo()
    f = jax.grad(lambda *a: (times_columns(pair_reduce, 2.0, *a) ** 2).sum(), (0, 1, 2))
    types = [jax.ShapeDtypeStruct((50_000, width), "float32") for width in (128, 128, 48)]
    assert (
        jax.jit(f).lower(*types).compile().memory_analysis().temp_size_in_bytes < 500e6
    )  # Of 10 GB.


def hyperbolic(curvature):
    return lambda a, b: jnp.arccosh(2 + curvature * ((a - b) ** 2).sum())


@pytest.mark.parametrize(
    ("kernel", "normalize"),
    [("logsumexp", False), ("exp", True), ("matern52", False), (lambda r: 1 / (1 + r * r), True)],
)
@pytest.mark.cases(emulated=1, reference=1)
@pytest.mark.halved
def test_a_kernel_sum_takes_a_function_as_its_metric(platform, rng, kernel, normalize):
    *args, log_weights = rows(rng, (2, 9, 3), (9, 3), (9, 2), 9)
    # Under `normalize` the terms of a scalar's gradient cancel, so it is no measure of its own
    # error. In one array with the log-weights, it is held to the size of such terms.
    args.append(np.float32([0.7, 1.3, *log_weights]))
    where = np.arange(9) != 4

    def ours(x, y, v, parameters):
        (curvature, scale), log_weights = parameters[:2], parameters[2:]
        options = {"metric": hyperbolic(curvature), "log_weights": log_weights, "scale": scale}
        options |= {"where": where, "exclude_self": True}
        if kernel == "logsumexp":
            return kernel_logsumexp(x, y, **options)
        return kernel_matmul(x, y, v, kernel=kernel, normalize=normalize, **options)

    def plain(x, y, v, parameters):
        (curvature, scale), log_weights = parameters[:2], parameters[2:]
        r = scale * jax.vmap(lambda x: all_pairs(hyperbolic(curvature), x, y))(x)
        matern = (1 + 5**0.5 * r + 5 * r * r / 3) * jnp.exp(-(5**0.5) * r)
        values = kernel(r) if callable(kernel) else matern if kernel == "matern52" else jnp.exp(-r)
        weights = values * jnp.exp(log_weights) * (where & ~np.eye(9, dtype=bool))
        totals = weights.sum(-1, keepdims=True)
        return jnp.log(totals[..., 0]) if kernel == "logsumexp" else weights @ v / totals**normalize

    assert_trees_close(jax.jit(derivatives(ours))(*args), in_float64(derivatives(plain), *args))


def test_a_users_metric_is_normalized_however_small_the_weights():
    x, y, v = np.float32([[0.9]]), np.float32([[0], [1]]), np.float32([10, 20])
    options = {"scale": 1e6, "metric": lambda a, b: abs(a - b).sum()}
    assert kernel_matmul(x, y, v, normalize=True, **options) == 20
    np.testing.assert_allclose(kernel_logsumexp(x, y, **options), -1e5, 1e-6)
    assert kernel_matmul(x, y, v, normalize=True, where=v < 0, **options) == 0
    assert kernel_logsumexp(x, y, where=v < 0, **options) == -np.inf


def test_a_users_metric_takes_rows_of_integers_and_no_weights():
    x, differ = np.array([[1, 2, 3], [1, 2, 4]], "int8"), lambda a, b: (a != b).sum()
    found = kernel_matmul(x, x, np.ones(2, "float16"), metric=differ)
    assert_trees_close(found, np.full(2, 1 + np.exp(-1), "float16"), 1e-3)
    with pytest.raises(ValueError, match="kernel_logsumexp: a function as the metric takes no w"):
        kernel_logsumexp(x, x, metric=differ, w=np.ones(3))
