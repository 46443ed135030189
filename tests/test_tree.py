"""knn by way of a tree, and in periodic boxes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import assert_trees_close, kernels_in
from scipy.spatial import KDTree
from space import SKEWED, assert_equal, distances_to_images, on_a_grid

import jaxops15
from jaxops15 import build_tree, knn
from jaxops15._core.signature import Call
from jaxops15._pairs.tree import kernels

ORDERS = {"euclidean": 2, "cityblock": 1, "chebyshev": np.inf}


def assert_as_brute_force(queries, points, k, **options):
    found = knn(queries, points, k, method="tree", **options)
    assert_equal(found, knn(queries, points, k, method="brute", **options))
    return found


def test_each_method_runs_its_own_kernels(platform):
    x = jnp.ones((40, 3))
    ran = {m: kernels_in(functools.partial(knn, k=2, method=m), x, x) for m in ("tree", "brute")}
    if platform == "reference":
        assert ran == {"tree": [], "brute": []}
    else:
        assert ran["brute"] == ["knn"]
        assert ran["tree"] == ["tree"] * ("cuda" not in platform) + ["tree_neighbours"]


def test_auto_takes_a_tree_where_it_pays_even_for_single_queries_under_vmap():
    def ran(n, m, d, function=knn):
        rows = (jax.ShapeDtypeStruct((size, d), "float32") for size in (n, m))
        return kernels_in(lambda a, b: function(a, b, 4), *rows)

    def singly(queries, points, k):
        return jax.vmap(lambda query: knn(query[None], points, k))(queries)

    assert ran(9999, 9999, 3) == ran(9999, 9999, 3, singly) == ["tree", "tree_neighbours"]
    assert ran(1, 9999, 3) == ran(9999, 20, 3) == ran(9999, 9999, 9) == ["knn"]


def test_auto_by_a_tree_has_the_results_and_gradients_of_brute_force(rng):
    x = rng.normal(size=(2, 3000, 2)).astype("float32")

    def run(method, x):
        found, pullback = jax.vjp(lambda x: knn(x, x[0], 3, method=method).distances, x)
        return found, pullback(found), knn(x, x[0], 3, method=method).indices

    assert "tree" in kernels_in(functools.partial(run, "auto"), x)
    assert_equal(run("auto", x), run("brute", x))


@pytest.mark.parametrize(("m", "k"), [(1, 1), (7, 7), (9, 2), (130, 1), (300, 17), (300, 150)])
@pytest.mark.halved
def test_ties_go_as_in_brute_force(backend, rng, m, k):
    assert_as_brute_force(on_a_grid(rng, 37, 2), on_a_grid(rng, m, 2), k)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock", "chebyshev"])
@pytest.mark.parametrize("d", [1, 3, 8])
@pytest.mark.cases(emulated=12)
@pytest.mark.halved
def test_every_metric_has_the_bits_of_brute_force(native, wide_dtype, rng, metric, d):
    queries, points = (rng.normal(size=(n, d)).astype(wide_dtype) for n in (45, 200))
    assert_as_brute_force(queries, points, 5, metric=metric)


def awkward(rng, m):
    uniform = rng.uniform(size=(m, 3)).astype("float32")
    spoilt = uniform.copy()
    spoilt[::7, 1], spoilt[3::11, 0], spoilt[5::13, 2] = np.nan, np.inf, -np.inf
    return {
        "duplicates": np.ones_like(uniform),
        "line": uniform[:, :1] * np.float32([1, 2, 3]),
        "sorted": np.sort(uniform, 0),
        "outlier": np.where(np.arange(m)[:, None] == 9, np.float32(1e30), uniform),
        "tiny": uniform * np.float32(1e-25),
        "huge": uniform * np.float32(1e30),
        "barely tiny": uniform * np.float32(2e-15),
        "barely huge": uniform * np.float32(5e19),
        "two scales": np.where(np.arange(m)[:, None] % 2, uniform, uniform * np.float32(1e-22)),
        "not finite": spoilt,
        "half infinite": np.where(np.arange(m)[:, None] % 2, uniform, np.float32(np.inf)),
        "all NaN": uniform * np.nan,
    }


@pytest.mark.parametrize("k", [4, 190])
@pytest.mark.cases(emulated=1)
@pytest.mark.halved
def test_awkward_data_give_what_brute_force_does(native, rng, k):
    for x in awkward(rng, 200).values():
        assert_as_brute_force(x, x, k, exclude_self=True, where=np.arange(200) % 5 > 0)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "chebyshev"])
@pytest.mark.cases(emulated=2)
@pytest.mark.halved
def test_ties_out_of_range_go_as_in_brute_force(native, wide_dtype, rng, metric):
    limits = np.finfo(wide_dtype)
    least_trusted, overflows = np.sqrt([limits.tiny / limits.eps, limits.max])
    grid = on_a_grid(rng, 240, 3, low=-1).astype(wide_dtype)
    queries, points = grid[:40], grid[40:]

    def spoilt(rows, values):
        odd = rng.choice(values, rows.shape).astype(wide_dtype)
        return np.where(rng.uniform(size=rows.shape) < 0.4, odd, rows)

    far = overflows * np.array([-300, 0.4, 700])
    scales = [least_trusted / 3e6, least_trusted * 7, overflows * 3, overflows * 3e6]
    for pair in (
        *((queries * s, points * s) for s in np.array(scales, wide_dtype)),
        (spoilt(queries, far), points),
        (spoilt(queries, far), spoilt(points, far)),
        (spoilt(queries, [np.inf, -np.inf, np.nan]), spoilt(points, [np.inf, -np.inf])),
    ):
        assert_as_brute_force(*pair, 5, metric=metric)


def test_masks_leave_missing_neighbours(backend, rng):
    x = on_a_grid(rng, 30, 2)
    where, asked = np.arange(30) < 3, np.arange(30) % 2 == 0
    x[2] = x[20] = np.nan
    found = assert_as_brute_force(x, x, 4, where=where, query_where=asked, exclude_self=True)
    assert_equal(found.indices[0], [1, 30, 30, 2])


@pytest.mark.arithmetic
def test_a_large_tree_agrees_with_scipy(rng):
    points = rng.normal(size=(60_000, 3)).astype("float32") ** 3
    for queries in (points, rng.normal(size=(5000, 3)).astype("float32")):
        distances, indices = knn(queries, build_tree(points), 6)
        expected = KDTree(points).query(queries, 6)
        np.testing.assert_allclose(distances, expected[0], rtol=1e-6)
        assert (indices == expected[1]).mean() > 0.9999  # Rounding makes a few ties.


@pytest.mark.parametrize("m", [1, 8, 9, 64, 100, 5000])
@pytest.mark.halved
def test_xla_builds_the_same_boxes(rng, m):
    points, present = rng.normal(size=(m, 3)).astype("float32"), np.arange(m) % 9 != 4
    points[1::17, 0] = np.nan
    given = jnp.asarray(points), jnp.asarray(present), jnp.zeros(1, "int32")
    call = Call(points.dtype)
    native, plain = kernels.tree(*given, call=call), kernels.tree.reference(*given, call=call)
    assert_equal(native[2:], tuple(plain[2:]))


@pytest.mark.parametrize("method", ["tree", "brute"])
@pytest.mark.halved
def test_a_box_agrees_with_scipy(platform, rng, method):
    box = np.float32([1, 2, 0.5])
    queries, points = (rng.uniform(size=(n, 3)).astype("float32") * box for n in (40, 150))
    expected = KDTree(points, boxsize=box).query(queries, 70)
    distances, indices = knn(queries, points, 70, box=box, method=method)
    np.testing.assert_allclose(distances, expected[0], rtol=1e-5)
    assert_equal(indices, expected[1])


@pytest.mark.parametrize(
    ("metric", "periodic"), [*((name, True) for name in ORDERS), ("euclidean", (True, True, False))]
)
@pytest.mark.halved
def test_each_point_counts_once_by_its_nearest_image(platform, rng, metric, periodic):
    box = np.add(SKEWED, [[0, 0, 0], [2, 0, 0], [0, 0, 0]])  # The same lattice, in a worse cell.
    queries, points = (on_a_grid(rng, n, 3, low=-1, high=1) for n in (10, 24))
    every, _ = distances_to_images(queries, points, SKEWED, periodic, order=ORDERS[metric])
    nearest = every.min(-1)
    distances, indices = knn(queries, points, 20, box=box, periodic=periodic, metric=metric)
    assert_equal(indices, np.argsort(nearest, kind="stable")[:, :20])
    np.testing.assert_allclose(distances, np.sort(nearest)[:, :20], rtol=2e-7)


def test_a_point_that_a_box_cannot_place_counts_as_nan(backend):
    x = np.float32([[0.125], [1e30], [0.875], [np.inf], [-1000.5]])
    distances, indices = knn(x[:1], x, 5, box=1.0)
    assert_equal((distances, indices), ([[0, 0.25, 0.375, np.nan, np.nan]], [[0, 2, 4, 1, 3]]))
    distances, indices = knn(x[3:4], x, 5, box=1.0)
    assert_equal((distances, indices), (np.full((1, 5), np.nan), [[0, 1, 2, 3, 4]]))


@pytest.mark.every_lowering
def test_a_tree_keeps_its_box_and_mask_and_passes_derivatives(platform, rng):
    queries, points = (rng.normal(size=(n, 3)).astype("float32") for n in (9, 40))
    where = np.arange(40) % 3 > 0

    def by_tree(queries, points, box):
        return knn(queries, build_tree(points, box=box, where=where), 3).distances

    def plainly(queries, points, box):
        ends = points[where] - queries[:, None]
        return jnp.linalg.norm(ends - box * jnp.round(ends / box), axis=-1).sort()[:, :3]

    def derivatives(f):
        first = jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1, 2))
        args = queries, points, np.float32([1, 1.5, 2])
        return jax.jit(lambda: jax.jvp(first, args, jax.tree.map(jnp.cos, args)))()

    assert_trees_close(derivatives(by_tree), derivatives(plainly), 1e-4)


def test_a_tree_serves_any_metric_method_and_precision(rng):
    x = rng.normal(size=(50, 2)).astype("float32")
    tree = build_tree(x)
    assert_equal(knn(x, tree, 3, metric="cosine"), knn(x, x, 3, metric="cosine"))
    assert_equal(knn(x, tree, 3, method="brute"), knn(x, tree, 3))
    assert_as_brute_force(x.astype("bfloat16"), x.astype("bfloat16"), 3)
    assert_as_brute_force(np.int8(9 * x), np.int8(5 * x), 3)
    with jax.enable_x64(True):
        assert_equal(knn(np.float64(x) / 3, tree, 3), knn(np.float64(x) / 3, x, 3))


@pytest.mark.parametrize(("n", "m", "k"), [(0, 5, 2), (5, 0, 0), (5, 5, 0)])
def test_empty_arrays(platform, n, m, k):
    found = knn(jnp.ones((n, 2)), jnp.ones((m, 2)), k, box=2.0)
    assert found.distances.shape == found.indices.shape == (n, k)


@pytest.mark.parametrize("box", [None, 2.0])
@pytest.mark.cases(emulated=0)
def test_stray_queries_take_the_lowest_indices_that_they_may(native, rng, box):
    points = rng.uniform(size=(2000, 2)).astype("float32")
    points[:3, 0], points[5:9] = np.inf, np.nan
    queries = np.repeat(np.float32([[np.inf, 0], [0, -np.inf], [np.nan, 0], [0, 0]]), 500, 0)
    for first in (0, 20, 1990):
        options = {"where": np.arange(2000) >= first, "exclude_self": True, "box": box}
        found, expected = (knn(queries, points, 3, method=m, **options) for m in ("tree", "brute"))
        assert_equal(found, expected)


def test_a_damaged_tree_reads_nothing_outside_its_arrays(native, rng):
    x = rng.normal(size=(100, 2)).astype("float32")

    def damage(a):
        return rng.integers(-(2**31), 2**31, a.shape, "int32") if a.dtype == "int32" else a

    tree = build_tree(x)
    assert_equal(knn(x[:9], jax.tree.map(damage, tree), 2), knn(x[:9], x, 2))
    vars(tree)["_checked"] = jax.tree.map(damage, tree._checked)  # So that it reaches the kernel.
    assert_equal(knn(x[:9], tree, 2).indices, 100)


X = np.ones((5, 3), "float32")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "kd"}, "method must be one of"),
        ({"method": "tree", "metric": "cosine"}, "needs one of the metrics"),
        ({"box": 1.0, "w": X[0]}, "without w"),
        ({"box": 0.0}, "singular"),
        ({"box": [1, -1, 1]}, "singular"),
        ({"box": [1, np.inf, 1]}, "singular"),
        ({"box": X[:3]}, "singular"),
        ({"box": X}, r"a \(3, 3\) matrix"),
        ({"box": 1.0, "periodic": [True, False]}, "a bool or 3 of them"),
        ({"box": SKEWED, "periodic": [True, True, False], "p": 1}, "needs a Euclidean metric"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        knn(X, X, 1, **options)


def test_what_a_tree_cannot_do_is_named():
    with pytest.raises(ValueError, match="1 to 8 dimensions, not 9"):
        build_tree(np.ones((4, 9)))
    with pytest.raises(ValueError, match="Pass them to build_tree"):
        knn(X, build_tree(X), 1, box=2.0)
    assert isinstance(build_tree(X), jaxops15.Tree)
