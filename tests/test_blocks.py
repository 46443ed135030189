"""Formulas that XLA evaluates on blocks of pairs: networks, and whatever is not compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pairwise import REDUCTIONS, dense, gaussian, in_float64, pull, rows
from plugins.sharing import expected_of, once
from probes import against, along, assert_trees_close, kernels_in
from processes import run_code
from space import SKEWED, assert_equal, edges, on_a_grid, over_edges
from test_export import as_cpu_program
from test_radius_reduce import SEGMENTS

import jaxops15
from jaxops15 import cdist, knn, pair_reduce, radius_neighbors, radius_reduce
from jaxops15._pairs.blocks import near
from jaxops15._pairs.formulas import cost

BOX = SKEWED.astype("float32")


@pytest.fixture
def small_blocks(by_blocks, monkeypatch):
    """Small problems take many tiles, and many stretches of several blocks each."""
    monkeypatch.setattr(cost, "block_size", lambda *_: 24)
    monkeypatch.setattr(near, "_STRETCHES", dict.fromkeys(near._STRETCHES, 72))


def network(weights):
    def f(r, a, b):
        hidden = jnp.tanh(jnp.concatenate([r, b - a]) @ weights[0] + weights[1])
        return hidden @ weights[2] / jnp.linalg.norm(r) ** 0.5

    return f


def weights_of(rng, width=6, outputs=17):
    return [a / 3 for a in rows(rng, (5, width), width, (width, outputs))]


def to_second_order(f, args, reverse=True):
    def loss(args):
        return jnp.sin(f(*args) / 4).sum()

    second = jax.grad(against(loss))(args) if reverse else along(jax.grad(loss))(args)
    return f(*args), jax.grad(loss)(args), second


def test_a_network_gets_blocks_and_a_small_function_steps(native_platform):
    x, h = jnp.ones((9, 3)), jnp.ones((9, 64))

    def energy(w, x):
        message = lambda r, _, b: jnp.tanh(r @ w[:3]) @ w * b[: len(w)]  # noqa: E731
        return radius_reduce(message, x, x, 1.0, None, h, box=3.0).sum()

    wide, narrow = (kernels_in(jax.grad(energy, (0, 1)), jnp.ones((n, n)), x) for n in (64, 3))
    assert {"tree_stretch", "block_sum"} <= {*wide} - {"pair_formula"} == {*wide}
    assert {"pair_formula"} <= {*narrow} - {"tree_stretch"} == {*narrow}


@pytest.mark.parametrize("reduce", SEGMENTS)
@pytest.mark.cases(emulated=3, reference=1)
@pytest.mark.halved
def test_a_network_within_a_radius_to_second_order(platform, small_blocks, rng, reduce):
    args = [weights_of(rng), *rows(rng, (13, 3), (13, 2)), BOX]
    found, _ = edges(args[1], args[1], 0.9, BOX, exclude_self=True, reach=9)

    def ours(weights, x, h, box):
        return radius_reduce(network(weights), x, x, 0.9, h, h, reduce, exclude_self=True, box=box)

    def plain(weights, x, h, box):
        return over_edges(network(weights), found, x, x, box, h, h, SEGMENTS[reduce])

    both = [functools.partial(to_second_order, f, reverse=reduce == "sum") for f in (ours, plain)]
    with jax.default_matmul_precision("highest"):
        assert_trees_close(jax.jit(both[0])(args), in_float64(both[1], args), 1e-4)


@pytest.mark.parametrize("reduce", ["sum", "logsumexp", "max"])
@pytest.mark.halved
def test_a_network_over_all_pairs_to_second_order(small_blocks, rng, reduce):
    args = [weights_of(rng), *rows(rng, (7, 5), (11, 5))]

    def of(reducing, weights, x, y):
        f = network(weights)
        return reducing(lambda a, b: f(b[:3] - a[:3], a[3:], b[3:]), x, y, reduce)

    both = [
        functools.partial(to_second_order, functools.partial(of, f)) for f in (pair_reduce, dense)
    ]
    assert_trees_close(jax.jit(both[0])(args), in_float64(both[1], args), 1e-4)


@pytest.mark.parametrize("box", [None, 0.5])
@pytest.mark.every_lowering
def test_every_pair_comes_once_wherever_a_stretch_ends(backend, small_blocks, rng, box):
    """Some queries have more pairs than a stretch holds, and long runs of them have none."""
    points = on_a_grid(rng, 150, 2)
    queries = np.concatenate([on_a_grid(rng, 9, 2), on_a_grid(rng, 70, 2, low=9, high=10)])
    asked = np.arange(79) < (79 if box is None else 5)
    found, _ = once(lambda: edges(queries, points, 0.6, box, reach=4))
    found = found[asked[found[:, 0]]]

    def f(r, _, j):
        return 1, j * j, r

    labels = None, np.arange(150, dtype="int32")
    expected = once(lambda: over_edges(f, found, queries, points, np.eye(2) * (box or 0), *labels))
    assert expected[0].max() > near._STRETCHES["cpu"]
    assert_equal(
        radius_reduce(f, queries, points, 0.6, *labels, box=box, query_where=asked), expected
    )


@pytest.mark.cases(reference=1)
def test_ties_nan_and_nothing_as_in_the_steps(platform, small_blocks, wide_dtype, rng):
    queries, points = (on_a_grid(rng, n, 2).astype(wide_dtype) for n in (30, 20))
    listed = radius_neighbors(queries, points, 0.125**2, 1, box=1.0, metric="sqeuclidean")
    for reduce, expected in (("min", listed.distances), ("argmin", listed.indices)):
        found = radius_reduce(lambda r, *_: r @ r, queries, points, 0.125, reduce=reduce, box=1.0)
        assert_equal(found, expected[:, 0])

    x = np.array([1, -1, np.nan], wide_dtype)
    y = np.array([np.nan, 2, 5, 2, 5, *[np.nan] * 40, 1e3], wide_dtype)
    for reduce in REDUCTIONS:
        origins = (np.zeros((len(a), 1), wide_dtype) for a in (x, y))
        found = radius_reduce(lambda _, a, b: a * b, *origins, 1.0, x, y, reduce)
        assert_equal(pair_reduce(jnp.multiply, x, y, reduce), found)
        least = {"argmin": [1, 45, 0], "argmax": [45, 1, 0], "min": [2, -1e3, np.nan]}
        assert_equal(found, (least | {"max": [1e3, -2, np.nan]}).get(reduce, [np.nan] * 3))


def test_integers_are_summed_and_ordered(platform, small_blocks, rng):
    x, labels = on_a_grid(rng, 20, 2), rng.integers(-99, 99, 20, "int32")
    found, _ = edges(x, x, 0.3, None)
    for reduce, segments in ("sum", jax.ops.segment_sum), ("max", jax.ops.segment_max):
        expected = segments(labels[found[:, 1]], found[:, 0], 20)
        assert_equal(radius_reduce(lambda r, _, b: b, x, x, 0.3, None, labels, reduce), expected)


def test_a_metric_is_stored_and_ranked_across_tiles(small_blocks, rng):
    x, y, w = rows(rng, (2, 9, 3), (31, 3), (3, 7))

    def results(cdist, knn, x, y, w):
        def metric(a, b):
            return jnp.tanh((a - b) @ w).sum()

        return cdist(x, y, metric=metric), knn(x, y, 9, metric=metric)[0]

    def plain_cdist(x, y, metric):
        return jnp.vectorize(metric, signature="(d),(d)->()")(x[..., None, :], y)

    def plain_knn(x, y, k, metric):
        return [plain_cdist(x, y, metric).sort()[..., :k]]

    def summary(*ways):
        f = functools.partial(results, *ways)
        loss = lambda *a: sum(jnp.sin(found).sum() for found in f(*a))  # noqa: E731
        return lambda *a: (f(*a), jax.grad(loss, (0, 1, 2))(*a))

    assert_trees_close(
        jax.jit(summary(cdist, knn))(x, y, w), in_float64(summary(plain_cdist, plain_knn), x, y, w)
    )


@pytest.mark.parametrize("within", [False, True])
@pytest.mark.cases(emulated=2, reference=0)
@pytest.mark.halved
def test_pairs_that_are_left_out_spoil_no_weight(platform, small_blocks, rng, within):
    """The diagonal is singular, masked rows hold NaN, and so do rows that no cotangent asks for."""
    weights, x, h = weights_of(rng), *rows(rng, (12, 3), (12, 2))
    present, asked = np.arange(12) % 5 != 2, np.arange(12) % 4 != 0

    def forces_and_training(own, other, weights, x):
        def energy(weights, x):
            f, options = network(weights), {"where": present, "exclude_self": True}
            if within:
                found = radius_reduce(f, x, x, 9.0, own, other, **options)
            else:
                on_rows = lambda a, b: f(b[0] - a[0], a[1], b[1])  # noqa: E731
                found = pair_reduce(on_rows, (x, own), (x, other), **options)
            return jnp.sin(jnp.where(asked[:, None], found, 0)).sum()

        first = jax.grad(energy, (0, 1))
        return first(weights, x), jax.grad(lambda w: (first(w, x)[1] ** 2).sum())(weights)

    run = jax.jit(forces_and_training)
    spoilt = (np.where(mask[:, None], h, np.nan) for mask in (asked, present))
    assert_trees_close(run(*spoilt, weights, x), run(h, h, weights, x))
    assert np.isnan(run(np.where(present[:, None], h, np.nan), h, weights, x)[0][0][2]).all()


@pytest.mark.parametrize("axes", [(None, 0, 0), (0, None, None), (None, None, 0), (0, 0, None)])
@pytest.mark.parametrize("within", [False, True])
@pytest.mark.cases(emulated=1, reference=0)
@pytest.mark.halved
def test_vmap_inside_and_outside_a_gradient(platform, small_blocks, rng, axes, within):
    def loss(weights, x, h):
        f = network(weights)
        if within:
            found = radius_reduce(f, x, x, 1.1, h, h, box=2 + x[0, 0] / 9, exclude_self=True)
        else:
            found = pair_reduce(
                lambda a, b: f(b[0] - a[0], a[1], b[1]), (x, h), (x, h), exclude_self=True
            )
        return jnp.sin(found / 4).sum()

    members = [(weights_of(rng), *rows(rng, (7, 3), (7, 2))) for _ in range(3)]
    members = [[own[i] if axes[i] == 0 else members[0][i] for i in range(3)] for own in members]
    stacked = jax.tree.map(lambda *a: np.stack(a), *members)
    args = [stacked[i] if axes[i] == 0 else members[0][i] for i in range(3)]
    gradient = jax.grad(loss, (0, 1, 2))
    each = jax.tree.map(lambda *a: np.stack(a), *(jax.jit(gradient)(*own) for own in members))
    assert_trees_close(jax.jit(jax.vmap(gradient, axes))(*args), each)
    summed = tuple(
        jax.tree.map(lambda a, i=i: a if axes[i] == 0 else a.sum(0), each[i]) for i in range(3)
    )
    outside = jax.grad(lambda *a: jax.vmap(loss, axes)(*a).sum(), (0, 1, 2))
    assert_trees_close(jax.jit(outside)(*args), summed)


def near_and_all(weights, x, h):
    def loss(weights, x, h):
        f = network(weights)
        within = radius_reduce(f, x, x, 1.5, h, h, "max", box=2.0, exclude_self=True)
        on_rows = lambda a, b: f(b[0] - a[0], a[1], b[1])  # noqa: E731
        everything = pair_reduce(on_rows, (x, h), (x, h), exclude_self=True)
        return jnp.sin(within + everything).sum(), everything

    return jax.value_and_grad(loss, (0, 1, 2), has_aux=True)(weights, x, h)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.halved
def test_sharded_rows(small_blocks, rng, kind):
    weights, x, h = weights_of(rng), *rows(rng, (12, 3), (12, 2))
    expected = jax.jit(near_and_all)(weights, x, h)
    axis_type = getattr(jax.sharding.AxisType, kind.replace("Manual", "Explicit"))
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (axis_type,))):
        if kind == "Manual":  # Each device has a whole system.

            def local(x, h):
                (_, everything), (_, *for_rows) = near_and_all(weights, x, h)
                return everything, *for_rows

            split = (jax.device_put(np.tile(a, (4, 1)), jax.P("a")) for a in (x, h))
            found = jax.jit(jax.shard_map(local, out_specs=jax.P("a")))(*split)
            return assert_trees_close(
                tuple(np.asarray(a)[-12:] for a in found), (expected[0][1], *expected[1][1:])
            )
        found = jax.jit(near_and_all)(weights, *jax.device_put((x, h), jax.P("a")))
    assert_trees_close(found, expected)
    assert found[0][1].addressable_shards[0].data.shape[0] == 3


def test_one_exported_program_serves_every_size_and_platform(small_blocks, rng):
    args = weights_of(rng), *rows(rng, (12, 3), (12, 2))
    types = jax.export.symbolic_args_specs(args, ("...", "n, _", "n, _"))
    options = {"disabled_checks": jaxops15.export_checks(), "platforms": ["cpu", "tpu"]}
    program = jax.export.export(jax.jit(near_and_all), **options)(*types)
    smaller = args[0], args[1][:9], args[2][:9]
    for runnable in program, as_cpu_program(program, "tpu"):
        assert_trees_close(runnable.call(*smaller), jax.jit(near_and_all)(*smaller))


@pytest.mark.cases(reference=1)
def test_the_error_does_not_grow_with_the_number_of_pairs(platform, by_blocks):
    m = 3000 if platform in ("cuda-emulated", "reference") else 300_000
    points, tenth = np.zeros((m, 1), "float32"), np.float32(0.1)
    terms = np.full(m, tenth)
    within = radius_reduce(lambda r, _, b: b, points[:2], points, 1.0, None, terms)
    logits = radius_reduce(lambda r, _, b: b, points[:2], points, 1.0, None, terms, "logsumexp")
    everything = pair_reduce(lambda a, b: b, terms[:2], terms)
    np.testing.assert_allclose([within, everything], m * np.float64(tenth), 2e-6)
    np.testing.assert_allclose(logits, np.log(m) + tenth, 2e-7)


def test_half_weights_get_their_gradient_rounded_once(small_blocks, rng):
    x, w = rows(rng, (40, 3), (3, 8))

    def loss(reducing, w):
        return reducing(lambda a, b: jnp.tanh((a * b) @ w), x, x).sum()

    w = jnp.asarray(w, jnp.bfloat16)
    expected = jax.grad(functools.partial(loss, dense))(w.astype("float32"))
    assert_trees_close(
        jax.grad(functools.partial(loss, pair_reduce))(w).astype("float32"), expected, 1e-2
    )


def test_a_function_that_cannot_be_compiled_keeps_the_search(native_platform, rng):
    def f(r, *_):
        return jnp.sort(jnp.tile(r, 99) ** 2)[1]  # It is large, and so gets no warning.

    x = on_a_grid(rng, 20, 3)
    energy = lambda x: radius_reduce(f, x, x, 0.5).sum()  # noqa: E731
    assert "tree_stretch" in kernels_in(jax.grad(energy), x)
    found, _ = edges(x, x, 0.5, None)
    assert_trees_close(energy(x), expected_of(lambda x: over_edges(f, found, x, x, BOX).sum(), x))


def test_a_singular_diagonal_over_all_pairs(small_blocks, rng):
    (x,) = rows(rng, (13, 3))
    f = lambda a, b: pull(a, b) * gaussian(a, b)  # noqa: E731
    ours = jax.grad(lambda x: (pair_reduce(f, x, x, exclude_self=True) ** 2).sum())
    i, j = np.nonzero(~np.eye(13, dtype=bool))
    plain = jax.grad(lambda x: (jax.ops.segment_sum(jax.vmap(f)(x[i], x[j]), i, 13) ** 2).sum())
    assert_trees_close(ours(x), in_float64(plain, x))


@pytest.mark.parametrize(("reduce", "within"), [("max", True), ("sum", True), ("sum", False)])
def test_temporaries_do_not_grow_with_the_pairs(reduce, within):
    """PointNet++'s first layer, on 8 clouds of 4,096 points."""

    def layer(weights, x):
        def f(r, *_):
            return jax.nn.relu(jax.nn.relu(r @ weights[0]) @ weights[1]) @ weights[2]

        if within:
            return radius_reduce(f, x, x, 9.0, reduce=reduce)
        return pair_reduce(lambda a, b: f(b - a), x, x, reduce)

    def step(weights, x, cotangent):
        result, pullback = jax.vjp(jax.vmap(layer, (None, 0)), weights, x)
        return result, pullback(cotangent)

    shapes = [(3, 64), (64, 64), (64, 128)], (8, 4096, 3), (8, 4096, 128)
    types = jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s, "float32"),
        shapes,
        is_leaf=lambda s: isinstance(s[0], int),
    )
    assert jax.jit(step).lower(*types).compile().memory_analysis().temp_size_in_bytes < 64 << 20


@pytest.mark.arithmetic
def test_the_same_bits_on_any_number_of_threads():
    source = """
        import os, sys
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
        import hashlib, jax, jax.numpy as jnp, numpy as np, jaxops15
        rng = np.random.default_rng(0)
        x, w, table = (rng.random(s, "float32") for s in ((3000, 3), (64, 64), 999))
        def loss(x, w, table):
            network = lambda r, *_: jnp.tanh(r @ w[:3]) @ w
            looked_up = lambda r, *_: jnp.interp(r @ r, jnp.linspace(0, 0.03, 999), table)
            found = (jaxops15.radius_reduce(f, x, x, 0.15) for f in (network, looked_up))
            return sum(map(jnp.sum, map(jnp.sin, found)))
        for a in jax.jit(jax.grad(loss, (0, 1, 2)))(x, w, table):
            print(hashlib.sha256(np.asarray(a)).hexdigest())
    """
    assert run_code(source, 1) == run_code(source, 64)
