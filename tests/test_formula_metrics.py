"""A user's function as the metric of the distance functions, or as kernel_matmul's kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pairwise import all_pairs, in_float64, rows
from plugins.sharing import once
from probes import against, along, assert_trees_close, kernels_in, loss_of
from scipy.spatial import distance

import jaxops15


def haversine(a, b):
    half = jnp.sin((a - b) / 2) ** 2
    return 2 * jnp.arcsin(jnp.sqrt(half[0] + jnp.cos(a[0]) * jnp.cos(b[0]) * half[1]))


def lopsided(weights):
    return lambda a, b: (weights * jnp.logaddexp(a, 2 * b)).sum()


def test_distances_are_scipys(platform, rng):
    x, y = (np.float32(rng.uniform(-1, 1, (n, 2))) for n in (9, 70))
    assert_trees_close(
        (jaxops15.cdist(x, y, metric=haversine), jaxops15.pdist(x, metric=lopsided(1.0))),
        (np.float32(distance.cdist(x, y, haversine)), np.float32(distance.pdist(x, lopsided(1.0)))),
    )
    assert kernels_in(lambda x, y: jaxops15.cdist(x, y, haversine), x, y) == ["pair_formula"] * (
        platform != "reference"
    )


def plain_cdist(x, y, metric):
    return jnp.vectorize(functools.partial(all_pairs, metric), signature="(n,d),(m,d)->(n,m)")(x, y)


FUNCTIONS = {
    "cdist": (jaxops15.cdist, plain_cdist),
    "pdist": (
        lambda x, y, metric: jaxops15.pdist(x, metric=metric),
        lambda x, y, metric: plain_cdist(x, x, metric)[..., *np.triu_indices(x.shape[-2], 1)],
    ),
    "paired_distances": (
        lambda x, y, metric: jaxops15.paired_distances(x, y[:1], metric=metric),
        lambda x, y, metric: plain_cdist(x, y, metric)[..., 0],
    ),
    "knn": (
        lambda x, y, metric: jaxops15.knn(x, y, 3, metric=metric).distances,
        lambda x, y, metric: -jax.lax.top_k(-plain_cdist(x, y, metric), 3)[0],
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.halved
def test_batches_and_derivatives(name, platform, rng):
    args = rows(rng, (2, 5, 3), (19, 3), (3,))

    def summary(function):
        loss = loss_of(lambda x, y, w: function(x, y, metric=lopsided(w)))
        second = [along(against(loss))] * (name == "cdist")
        return lambda *a: [f(a) for f in (jax.value_and_grad(loss), along(loss), *second)]

    ours, plain = map(summary, FUNCTIONS[name])
    assert_trees_close(jax.jit(ours)(*args), in_float64(plain, *args))


@pytest.mark.parametrize("k", [0, 1, 40])
def test_neighbours_follow_the_rules_of_knn(k, platform, rng):
    x = np.float32(rng.integers(4, size=(2, 45, 2)))
    x[:, 7] = np.nan
    masks = {"where": rng.uniform(size=45) < 0.8, "query_where": rng.uniform(size=(2, 45)) < 0.9}
    ours, built_in = (
        jaxops15.knn(x, x, k, metric=metric, exclude_self=True, **masks)
        for metric in (lambda a, b: abs(a - b).sum(), "cityblock")
    )
    jax.tree.map(np.testing.assert_array_equal, ours, built_in)


def test_a_metric_gets_integers_as_they_are():
    words = np.array([[2**30 + 1], [2**30]])
    found = jaxops15.cdist(words, words, metric=lambda a, b: (a != b).sum())
    assert_trees_close(found, np.float32([[0, 1], [1, 0]]), 0)
    assert jaxops15.cdist(words, words, metric=jnp.vdot, dtype="bfloat16").dtype == jnp.bfloat16


def matern32(r):
    return (1 + 3**0.5 * r) * jnp.exp(-(3**0.5) * r)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.cases(emulated=1)
@pytest.mark.halved
def test_a_kernel_takes_every_option_of_the_built_in_ones(normalize, platform, rng):
    x, v, b, s = rows(rng, (2, 11, 3), (11, 2), (11,), (11,))
    args, where = (x, v, b, 1 + s * s, np.float32([1, 2, 0.5]), np.float32(0.6)), np.arange(11) != 4

    def summary(kernel):
        def f(x, v, b, s, w, scale):
            options = {"log_weights": b, "query_scale": s, "w": w, "scale": scale, "where": where}
            options |= {"metric": "euclidean", "normalize": normalize, "exclude_self": True}
            return jaxops15.kernel_matmul(x, x, v, kernel=kernel, **options)

        return (
            f(*args),
            jax.grad(loss_of(f))(args),
            jax.linear_transpose(lambda v: f(x, v, *args[2:]), v)(x[..., :2]),
        )

    assert_trees_close(
        jax.jit(lambda: summary(matern32))(), once(jax.jit(lambda: summary("matern32")))
    )


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cityblock", "cosine", "dot"])
@pytest.mark.halved
def test_a_kernel_of_every_metric(metric, rng):
    x, v = rows(rng, (11, 3), (11,))

    def summary(kernel):
        f = functools.partial(jaxops15.kernel_matmul, kernel=kernel, metric=metric, scale=0.5)
        return jax.value_and_grad(lambda x: jnp.sin(f(x, x, v)).sum())(x)

    assert_trees_close(summary(lambda r: jnp.exp(-r)), summary("exp"))


def test_a_query_that_leaves_out_the_heaviest_point_keeps_the_others():
    x, v = jnp.array([[0.0], [1.0]]), jnp.array([3.0, 5.0])

    def mean(log_weights):
        options = {"log_weights": log_weights, "normalize": True, "exclude_self": True}
        return jaxops15.kernel_matmul(
            x, x, v, kernel=lambda r: 1 / (1 + r), metric="cityblock", **options
        )

    log_weights = jnp.array([0.0, -200.0])
    np.testing.assert_allclose(mean(log_weights), [5, 3], rtol=1e-6)
    np.testing.assert_allclose(jax.jacrev(mean)(log_weights), 0, atol=1e-6)


def test_a_kernel_closes_over_its_parameters(wide_dtype, rng):
    x, v = rows(rng, (11, 3), (11,), dtype=wide_dtype)

    def ours(alpha):
        return jaxops15.kernel_matmul(
            x, x, v, kernel=lambda r: (1 + r) ** -alpha, metric="sqeuclidean"
        )

    def plain(alpha):
        return (1 + ((x[:, None] - x) ** 2).sum(-1)) ** -alpha @ v

    found = (jax.jvp(f, [1.3], [1.0]) for f in (ours, plain))
    assert_trees_close(*found, 20 * jnp.finfo(wide_dtype).eps)


X = np.ones((4, 2), "float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxops15.cdist(X, X, metric=jnp.add), r"cdist: metric must return one scalar"),
        (lambda: jaxops15.cdist(X, X, 1, metric=jnp.dot), "takes no p"),
        (lambda: jaxops15.knn(X, X, 1, metric=jnp.dot, w=X[0]), "knn: .* takes no w"),
        (lambda: jaxops15.cdist(X, X.T, metric=jnp.dot), "cdist: .*x1.*x2"),
        (lambda: jaxops15.knn(X, X, 5, metric=jnp.dot), "knn: k"),
        (
            lambda: jaxops15.kernel_matmul(X, X, X, kernel=lambda r: (r, r), metric="dot"),
            "kernel must return one scalar",
        ),
    ],
)
def test_a_wrong_call_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
