"""Segments, exclusions and radii where all pairs are measured: many dimensions, and kernel sums."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plugins.sharing import expected_of, jit_once, once
from probes import assert_trees_close
from scenes import scene
from space import assert_equal
from test_chosen_near_pairs import as_rows, assert_lists, assert_reduces, traced, with_gradient

from jaxops15 import (
    export_checks,
    kernel_logsumexp,
    kernel_matmul,
    knn,
    pair_displacements,
    pair_reduce,
    radius_neighbors,
    radius_pairs,
    radius_reduce,
)

WIDE = {"d": 12, "radius": 2.4}


def euclidean(a, b):
    return jnp.sqrt(((a - b) ** 2).sum())


@pytest.mark.parametrize(
    ("features", "n", "metric"),
    [
        ("segments exclude", 300, None),
        ("mutual segments where", 400, None),
        ("segments", 3, None),
        ("segments exclude", 40, euclidean),
    ],
)
@pytest.mark.halved
def test_the_nearest(backend, rng, features, n, metric):
    given, own = scene(rng, features, n, 400, **WIDE), "mutual" in features
    found = traced(lambda x, y, _, **o: knn(x, y, 5, exclude_self=own, metric=metric, **o), given)
    distances = once(lambda: given.nearest(own))
    expected = np.sort(distances)[:, :5]
    np.testing.assert_allclose(found.distances, expected, rtol=1e-5)
    assert_equal(found.indices, np.where(expected < np.inf, np.argsort(distances)[:, :5], 400))


def test_the_sieve_keeps_to_each_segment(rng):
    x, y = (rng.normal(size=(rows, 32)).astype("float32") for rows in (200, 9000))
    ids, point_ids = rng.integers(0, 3, 200), rng.integers(0, 3, 9000)
    found = knn(x, y, 2, segment_ids=(ids, point_ids))
    for own in range(3):
        expected = knn(x, y, 2, where=point_ids == own)
        assert_equal(
            *(tuple(np.asarray(a)[ids == own] for a in both) for both in (found, expected))
        )


def test_many_exclusions(rng):
    x = rng.normal(size=(90, 2)).astype("float32")
    all_of_them = knn(x, x, 45).indices
    assert_equal(knn(x, x, 5, exclude=all_of_them[:, 39::-1]).indices, all_of_them[:, 40:])


@pytest.mark.parametrize(
    ("features", "metric"),
    [
        ("segments radii exclude", None),
        ("segments radii spheres exclude", None),
        ("spheres where", euclidean),
    ],
)
@pytest.mark.halved
def test_neighbours_within_a_radius(platform, rng, features, metric):
    given = scene(rng, features, 300, 400, **WIDE)
    found = traced(lambda *args, **o: radius_neighbors(*args, 6, metric=metric, **o), given)
    assert_lists(jax.device_get(found), given)


@pytest.mark.parametrize(
    ("features", "half"), [("segments radii spheres exclude", False), ("exclude", True)]
)
@pytest.mark.halved
def test_lists_of_pairs(native_platform, rng, features, half):
    given = scene(rng, f"mutual {features}", m=900, **WIDE)
    rows, _ = once(lambda: given.edges(True))
    rows = rows[rows[:, 0] < rows[:, 1]] if half else rows
    options = {"half": half, "overflow": "truncate"}
    found = traced(lambda _, x, r, **o: radius_pairs(x, r, len(rows) - 5, **options, **o), given)
    assert_equal((as_rows(found), found.count), (rows[:-5], len(rows)))


def test_sums_within_a_radius(platform, rng):
    given = scene(rng, "segments radii spheres exclude", 30, 40, **WIDE)
    assert_reduces(given, rng, order=with_gradient)


def weights_of(given, x, y, b, exclude_self):
    counts = np.isfinite(given.nearest(exclude_self))
    x, y = (jnp.where(jnp.isnan(a), 0, a) for a in (x, y))
    return jnp.where(counts, jnp.exp(b - ((x[:, None] - y) ** 2).sum(-1)), 0)


def to_second_order(function):
    def results(*args):
        gradient = jax.grad(lambda args: jnp.sin(function(*args)).sum())
        direction = jax.tree.map(lambda a: jnp.cos(jnp.arange(a.size)).reshape(a.shape), args)
        return function(*args), jax.jvp(gradient, [args], [direction])

    return results


@pytest.mark.parametrize(
    ("features", "kernel", "normalize"),
    [
        ("segments exclude", "exp", True),
        ("mutual segments", "exp", False),
        ("exclude where", "exp", False),
        ("segments exclude", lambda r: jnp.exp(-r), True),
    ],
)
@pytest.mark.halved
@pytest.mark.cases(emulated=3)
def test_kernel_sums(platform, rng, features, kernel, normalize):
    given, own = scene(rng, features, 150, 330), "mutual" in features
    options = given.options | {"exclude_self": own, "kernel": kernel, "normalize": normalize}

    def ours(x, y, b, v):
        return kernel_matmul(x, y, v, log_weights=b, metric="sqeuclidean", **options)

    def plain(x, y, b, v):
        weights = weights_of(given, x, y, b, own)
        totals = weights.sum(1, keepdims=True)
        return (weights / jnp.where(normalize & (totals > 0), totals, 1)) @ v

    b, v = rng.normal(-3, 1, 330).astype("float32"), rng.normal(size=(330, 2)).astype("float32")
    args = given.queries, given.points, b, v
    assert_trees_close(
        jit_once(to_second_order(ours))(*args), expected_of(to_second_order(plain), *args), 1e-4
    )


def test_nan_stays_in_its_segment(backend, rng):
    x, v, ids = (
        rng.normal(size=(40, 3)).astype("float32"),
        np.ones(40, "float32"),
        np.arange(40) % 3,
    )
    x[0], v[1] = np.nan, np.nan
    sums = jit_once(lambda x, v: kernel_matmul(x, x, v, metric="euclidean", segment_ids=ids))(x, v)
    assert_equal(np.isnan(sums), ids < 2)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0)])
@pytest.mark.halved
def test_any_argument_may_have_the_batch(native_platform, rng, axes):
    x, y = rng.normal(size=(3, 20, 2)).astype("float32"), rng.normal(size=(50, 2)).astype("float32")
    batches = x, rng.integers(0, 3, (3, 20)), rng.integers(0, 3, (3, 50))
    args = [a if axis == 0 else a[0] for a, axis in zip(batches, axes, strict=True)]

    def ours(y, x, *ids):
        found = kernel_logsumexp(x, y, metric="sqeuclidean", segment_ids=ids)
        found += pair_reduce(lambda a, b: a @ b, x, y, segment_ids=ids)
        return found + knn(x, y, 1, segment_ids=ids, method="brute").distances[:, 0]

    def plain(y, x, ids, point_ids):
        counts, squares = ids[:, None] == point_ids, ((x[:, None] - y) ** 2).sum(-1)
        found = jax.nn.logsumexp(-squares, 1, where=counts) + (x @ y.T).sum(1, where=counts)
        return found + jnp.sqrt(jnp.where(counts, squares, 99).min(1))

    def loss(f):
        return jax.value_and_grad(
            lambda y, *rest: jnp.sin(jax.vmap(f, (None, *axes))(y, *rest)).sum()
        )

    assert_trees_close(jit_once(loss(ours))(y, *args), expected_of(loss(plain), y, *args), 1e-4)


@pytest.mark.parametrize("features", ["mutual segments exclude", "segments where"])
@pytest.mark.halved
def test_pair_reduce(platform, rng, features):
    given, own = scene(rng, features, 300, 700), "mutual" in features
    counts = once(lambda: np.isfinite(given.nearest(own)))

    def bell(a, b):
        return a[0] * jnp.exp(-((a - b) ** 2).sum()) / 64

    def ours(x, y, reduce="sum"):
        return pair_reduce(bell, y if own else x, y, reduce, exclude_self=own, **given.options)

    def values(x, y):
        x, y = (jnp.where(jnp.isnan(a), 0, a) for a in (y if own else x, y))
        return jax.vmap(jax.vmap(bell, (None, 0)), (0, None))(x, y)

    def plain(x, y):
        return values(x, y).sum(1, where=counts)

    args = given.queries, given.points
    assert_trees_close(
        jit_once(with_gradient(ours))(*args), expected_of(with_gradient(plain), *args), 1e-4
    )
    least = np.where(counts, expected_of(values, *args), np.inf).argmin(1)
    assert_equal(
        jit_once(lambda *a: ours(*a, "argmin"))(*args), np.where(counts.any(1), least, 700)
    )


def test_exclude_self_with_ids_that_differ(rng):
    x, ids = rng.normal(size=(30, 9)).astype("float32"), [*rng.integers(0, 2, (2, 30))]
    counts = (ids[0][:, None] == ids[1]) & ~np.eye(30, dtype=bool)
    found = radius_neighbors(x, x, np.inf, 0, segment_ids=ids, exclude_self=True)
    assert_equal(found.counts, counts.sum(1))


def assert_same(actual, expected):
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, 1e-5, 1e-5), actual, expected)


def test_one_program_serves_every_size(rng):
    def everything(x, wide, radii, ids, exclude):
        options = {"segment_ids": ids, "exclude": exclude}
        return (
            radius_neighbors(x, x, radii, 2, point_radius=radii, box=1.5, **options),
            radius_pairs(wide, radii + 1, 50, overflow="truncate", **options),
            knn(wide, wide, 2, **options),
            kernel_logsumexp(x, x, metric="euclidean", **options),
        )

    given = scene(rng, "mutual segments radii exclude", m=37)
    args = given.points, np.tile(given.points, 3), given.radius, *given.options.values()
    args = jax.device_put(args)
    specs = jax.export.symbolic_args_specs(args, ("m, _", "m, _", "m", "m", "m, _"))
    program = jax.export.export(jax.jit(everything), disabled_checks=export_checks())(*specs)
    assert_same(program.call(*args), jax.jit(everything)(*args))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
@pytest.mark.halved
def test_the_rows_may_be_split_among_devices(rng, kind):
    given = scene(rng, "mutual boxes radii exclude", m=48)
    cell = {name: given.options[name] for name in ("box", "periodic")}

    def everything(x, radii, ids, exclude):
        options = {"segment_ids": ids, "exclude": exclude}

        def total(x):
            near = radius_reduce(
                lambda r, *_: r @ r, x, x, radii, point_radius=radii, **cell, **options
            )
            nearest = knn(x, x, 1, **cell, **options).distances[:, 0]
            sums = kernel_matmul(x, x, radii, metric="sqeuclidean", **options)
            return (
                near + jnp.minimum(nearest, 9) + sums + pair_reduce(jnp.vdot, x, x, **options)
            ).sum()

        wide = jnp.concatenate([x] * 3, 1)
        pairs = radius_pairs(x, radii, 200, **cell, **options)
        ends = pair_displacements(x, pairs, box=cell["box"], segment_ids=ids)
        return jax.value_and_grad(total)(x), radius_neighbors(wide, wide, radii, 2, **options), ends

    args = given.points, given.radius, given.ids[0], given.options["exclude"]
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        found = jax.device_get(jax.jit(everything)(*jax.device_put(args, jax.P("a"))))
    assert_same(found, jax.jit(everything)(*args))
