"""Whatever vmap shares is neither copied nor worked on again, as the compiled calls show."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import assert_trees_close
from processes import run_code

import jaxops15

BATCH, N, M, D = 6, 7, 50, 5


def calls(function, *args):
    """The name and the operands' shapes of each of our custom calls."""
    text = jax.jit(function).lower(*args).compile().as_text()
    pattern = r'target="(?:jaxops15|emulated)_(\w+)_v\d+", operand_layout_constraints=\{(.*?\})\}'
    return [
        (name, [tuple(map(int, re.findall(r"\d+", s))) for s in re.findall(r"\[(.*?)\]", operands)])
        for name, operands in re.findall(pattern, text)
    ]


def assert_no_batch(function, *args, kernels):
    """These kernels are called, and each on one batch."""
    found = [(name, shapes) for name, shapes in calls(function, *args) if name != "sum"]
    assert {name for name, _ in found} == set(kernels)
    for name, shapes in found:
        rank = max(map(len, shapes)) - 2
        assert all(np.prod(shape[:rank]) == 1 for shape in shapes), (name, shapes)


def one_by_one(function, batch):
    return jax.tree.map(lambda *a: jnp.stack(a), *map(jax.jit(function), batch))


@pytest.fixture
def data(rng):
    shapes = {"x": (N, D), "y": (M, D), "queries": (BATCH, N, D), "vectors": (BATCH, M)}
    return {k: jnp.asarray(rng.normal(size=shape), "float32") for k, shape in shapes.items()}


def product(x, y, v, **options):
    return jaxops15.kernel_matmul(x, y, v, metric="sqeuclidean", **options)


@pytest.mark.parametrize("normalize", [False, True])
def test_a_batch_of_vectors_becomes_columns(normalize, data, native_platform):
    x, y, vectors = data["x"], data["y"], data["vectors"]
    times = functools.partial(product, x, y, normalize=normalize)

    def transposed(v):
        return jax.linear_transpose(times, v)(v[:N])[0]

    def tangent(v):
        return jax.jvp(times, [v], [v * v])[1]

    for function, kernels in [
        (times, ["kernel_sum"]),
        (tangent, ["kernel_sum"]),
        (transposed, ["kernel_sum_vjp_v", *["kernel_sum"] * normalize]),
    ]:
        assert_no_batch(jax.vmap(function), vectors, kernels=kernels)
        assert_trees_close(jax.vmap(function)(vectors), one_by_one(function, vectors))


def test_so_it_does_inside_a_solver(data):
    def solve(b):
        return jax.scipy.sparse.linalg.cg(lambda v: product(data["y"], data["y"], v) + v, b)[0]

    assert_no_batch(jax.vmap(solve), data["vectors"], kernels=["kernel_sum"])


@pytest.mark.parametrize("normalize", [False, True])
def test_so_it_does_in_the_gradient_of_the_whole_batch(normalize, data, native_platform):
    def gradients(mapped, *args):
        def loss(x, y, scale, vectors):
            times = functools.partial(product, x, y, scale=scale, normalize=normalize)
            return jnp.sin(jax.vmap(times)(vectors) if mapped else times(vectors.T)).sum()

        return jax.grad(loss, (0, 1, 2, 3))(*args)

    args = data["x"], data["y"], 0.3, data["vectors"]
    kernels = "kernel_sum", "kernel_sum_vjp_x", "kernel_sum_vjp_y", "kernel_sum_vjp_v"
    assert_no_batch(functools.partial(gradients, True), *args, kernels=kernels)
    assert_trees_close(gradients(True, *args), gradients(False, *args))


def density(y, x):
    return jaxops15.kernel_logsumexp(x, y, metric="sqeuclidean").sum()


OF_QUERIES = {
    "cdist": (lambda y, x: jaxops15.cdist(x, y), ["cdist"]),
    "cdist, exchanged": (jaxops15.cdist, ["cdist"]),
    "cdist's gradient": (
        jax.grad(lambda y, x: jaxops15.cdist(x, y).sum(), 1),
        ["cdist", "cdist_vjp_x1"],
    ),
    "knn": (lambda y, x: jaxops15.knn(x, y, 3, where=y[:, 0] > 0), ["knn"]),
    "kernel_matmul": (lambda y, x: product(x, y, y, scale=x[0, 0] ** 2), ["kernel_sum"]),
    "a sum's gradient": (jax.grad(density, 1), ["kernel_sum", "kernel_sum_vjp_x"]),
}


@pytest.mark.parametrize("name", OF_QUERIES)
@pytest.mark.parametrize("rows", [1, N])
@pytest.mark.halved
def test_a_batch_of_queries_becomes_rows(name, rows, data, native_platform):
    function, kernels = OF_QUERIES[name]
    y, queries = data["y"], data["queries"][:, :rows]
    mapped = jax.jit(jax.vmap(function, (None, 0)))
    assert_no_batch(mapped, y, queries, kernels=kernels)
    assert_trees_close(mapped(y, queries), one_by_one(functools.partial(function, y), queries))


def test_an_outer_batch_is_folded_past_one_that_is_not_shared(data, rng):
    y = jnp.asarray(rng.normal(size=(N, M, D)), "float32")
    queries = data["queries"][:, :, None]
    (_, shapes), *_ = calls(functools.partial(jaxops15.knn, k=2), queries, y)
    assert shapes[:2] == [(1, N, BATCH, D), (1, N, M, D)]
    assert_trees_close(
        jaxops15.knn(queries, y, 2), one_by_one(lambda x: jaxops15.knn(x, y, 2), queries)
    )


SUM_ARGUMENTS = {
    "x": (M, D),
    "y": (M, D),
    "v": (M, 3),
    "scale": (),
    "query_scale": (M,),
    "log_weights": (M,),
    "w": (D,),
}


@pytest.mark.parametrize("batched", [*SUM_ARGUMENTS, "where"])
@pytest.mark.halved
def test_no_shared_argument_of_a_sum_is_copied(batched, rng):
    arrays = {k: jnp.asarray(rng.uniform(0.5, 1, s), "float32") for k, s in SUM_ARGUMENTS.items()}
    arrays["where"] = jnp.asarray(rng.uniform(size=M), "float32")
    arrays[batched] = jnp.stack([arrays[batched] * (1 + i / 9) for i in range(BATCH)])

    def one(a):
        return product(**a | {"where": a["where"] > 0.5}, normalize=True, exclude_self=True)

    def loss(arrays):
        return jnp.sin(
            jax.vmap(one, [{k: 0 if k == batched else None for k in arrays}])(arrays)
        ).sum()

    found = calls(jax.grad(loss), arrays)
    for name, shapes in found:
        if name.startswith("kernel_sum"):
            x, y, _, _, _, v = shapes[name != "kernel_sum" :][:6]
            for argument, shape in (("x", x), ("y", y), ("v", v)):
                once = np.prod(SUM_ARGUMENTS[argument])
                assert np.prod(shape) <= once * (BATCH if argument == batched else 1), (
                    name,
                    shapes,
                )
    assert len(found) >= 3

    def unmapped(arrays):
        each = (one(arrays | {batched: a}) for a in arrays[batched])
        return sum(jnp.sin(a).sum() for a in each)

    results = (jax.jit(jax.grad(f))(arrays) for f in (loss, unmapped))
    assert_trees_close(*(jnp.concatenate([a.ravel() for a in r.values()]) for r in results))


@pytest.mark.arithmetic
def test_shared_points_are_sieved_once():
    """The batch cannot be folded, since each of its members has a mask of its own."""
    source = """
        import resource, jax, jaxops15, numpy as np
        rng = np.random.default_rng(0)
        x, y = (rng.random(s, "float32") for s in [(64, 48, 64), (50_000, 64)])
        masks = rng.random((64, 50_000)) < 0.9
        search = jax.jit(lambda x, y, masks: jaxops15.knn(x, y, 1, where=masks))
        first = jax.block_until_ready(search(x[:1], y, masks[:1]))
        compiled = search.lower(x, y, masks).compile()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert (compiled(x, y, masks).indices[:1] == first.indices).all()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run_code(source)) < 100_000  # A copy per batch would take 440 MB.
