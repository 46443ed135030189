"""pair_histogram."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plugins.sharing import expected_of, jit_once, once
from probes import against, along, assert_trees_close, kernels_in
from scenes import SEGMENTS, scene, traced
from space import assert_equal, on_a_grid

from jaxops15 import build_tree, cdist, pair_histogram

EDGES = np.float32([0, 0.1, 0.13, 0.3, 0.45])


def of_matrix(distances, edges, weights=None):
    """In float64, which holds every distance and edge."""
    return np.histogram(np.float64(distances), np.float64(edges), weights=weights)[0]


def cells_of(given, exclude_self):
    """For each pair of a scene: i, j, and its place among all segments' bins."""
    rows, distances = given.edges(exclude_self)
    i, j = rows[:, :2].T
    return i, j, given.ids[0][i] * (len(EDGES) - 1) + np.digitize(distances, EDGES[1:-1])


def in_scene(given, exclude_self, **more):
    count = SEGMENTS if "segment_ids" in given.options else None

    def call(x, y, _, **options):
        return pair_histogram(
            x, y, EDGES, exclude_self=exclude_self, num_segments=count, **options, **more
        )

    return call


SCENES = [
    ("boxes exclude", 3, False),
    ("mutual boxes", 3, True),
    ("mutual box", 3, False),
    ("mutual where box exclude", 3, True),
    ("segments where", 1, False),
    ("mutual segments", 9, True),
    ("segments where exclude", 9, False),
]


@pytest.mark.parametrize(("features", "d", "exclude_self"), SCENES)
@pytest.mark.halved
@pytest.mark.cases(emulated=3)
def test_counts(backend, rng, features, d, exclude_self):
    given = scene(rng, features, d=d, radius=EDGES[-1])
    found = traced(in_scene(given, exclude_self), given)
    expected = np.bincount(once(lambda: cells_of(given, exclude_self))[2], minlength=found.size)
    assert expected.sum() > 50
    assert_equal(found.ravel(), expected)


@pytest.mark.parametrize(("features", "d", "exclude_self"), [SCENES[i] for i in (0, 1, 6)])
@pytest.mark.halved
@pytest.mark.cases(emulated=1, reference=1)
def test_weights_and_their_derivatives(backend, rng, features, d, exclude_self):
    given = scene(rng, features, d=d, radius=EDGES[-1])
    weights = [np.float32(rng.normal(size=len(a))) for a in (given.queries, given.points)]
    i, j, cells = once(lambda: cells_of(given, exclude_self))

    def ours(w, v):
        call = in_scene(given, exclude_self, weights=(w, v))
        return call(given.queries, given.points, None, **given.options).ravel()

    def plain(w, v):
        return jax.ops.segment_sum(w[i] * v[j], cells, SEGMENTS * (len(EDGES) - 1))

    def results(f, weights):
        def own(weights):
            return f(weights[0], weights[0 if "mutual" in features else 1])

        def loss(weights):
            return jnp.sin(own(weights) / 8).sum()

        return (
            own(weights),
            along(own)(weights),
            jax.grad(loss)(weights),
            jax.grad(against(loss))(weights),
        )

    expected = expected_of(lambda w: results(plain, w), weights)
    assert_trees_close(jit_once(lambda w: results(ours, w))(weights), expected)


@pytest.mark.parametrize("d", [3, 9])
@pytest.mark.halved
@pytest.mark.cases(emulated=2)
def test_a_pair_is_in_the_bin_of_the_distance_that_cdist_returns(backend, dtype, rng, d):
    x, y = (jnp.asarray(rng.uniform(size=(rows, d)), dtype) for rows in (60, 70))
    distances = np.asarray(cdist(x, y))
    edges = np.unique(distances)
    edges = np.sort(rng.choice(edges, 40, replace=False))
    assert_equal(jit_once(pair_histogram)(x, y, edges), of_matrix(distances, edges).astype(dtype))


@pytest.mark.parametrize("shape", [(2, 3, 8), (1, 50, 64), (50, 3, 200)])
def test_so_it_is_where_cdist_has_few_rows(rng, shape):
    x, y = (np.float32(rng.uniform(size=(rows, shape[2]))) for rows in shape[:2])
    edges = np.unique(cdist(x, y))
    assert_equal(pair_histogram(x, y, edges), of_matrix(cdist(x, y), edges))


@pytest.mark.parametrize(
    "edges",
    [
        [-1, 0, 0.5, 1],
        [-2, -1],
        [-1, 0],
        [0.5, 0.75, np.inf],
        [-np.inf, 1e-30, 1e-3, 1e30],
        np.arange(3),
        np.linspace(0, 1, 3001),
        np.geomspace(1e-6, 0.9, 300),
    ],
    ids=lambda edges: f"{len(edges)} to {edges[-1]}",
)
@pytest.mark.cases(emulated=1, reference=1)
@pytest.mark.arithmetic
def test_any_edges_with_ties_and_duplicates(backend, rng, edges):
    x, edges = on_a_grid(rng, 400, 2), np.asarray(edges)
    distances = np.float32(np.linalg.norm(np.float64(x)[:, None] - x, axis=-1))
    assert_equal(pair_histogram(x, x, edges), of_matrix(distances, np.float32(edges)))


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**-62, 2.0**100])
@pytest.mark.arithmetic
@pytest.mark.cases(emulated=1, reference=1)
def test_squares_may_leave_the_range(backend, rng, scale):
    x, edges = on_a_grid(rng, 200, 3), np.float32([0, 0.1, 0.25, 0.7])
    assert_equal(pair_histogram(x * scale, x * scale, edges * scale), pair_histogram(x, x, edges))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.arithmetic
def test_clusters_that_fill_many_tasks(native_platform, wide_dtype, rng, weighted):
    m = 300 if "cuda" in native_platform else 2500
    x = rng.uniform(size=(5, 3))[rng.integers(5, size=m)] + rng.normal(0, 0.03, (m, 3))
    x, w = (jnp.asarray(a, wide_dtype) for a in (x, rng.uniform(1, 2, m)))
    edges = np.geomspace(1e-3, 0.4, 12, dtype=wide_dtype)
    found = pair_histogram(x, x, edges, weights=(w, w) if weighted else None)
    products = np.outer(np.longdouble(w), w) if weighted else np.ones((m, m))
    bins = np.digitize(cdist(x, x), edges) - 1
    expected = [products[bins == b].sum() for b in range(len(edges) - 1)]
    np.testing.assert_allclose(found, np.float64(expected), 4 * weighted * np.finfo(wide_dtype).eps)


def test_wider_edges_and_weights_do_not_change_the_distances(platform, rng):
    x = np.float32(rng.uniform(size=(60, 3)))
    distances = np.float64(cdist(x, x))
    edges = np.sort(distances[0, :12]) * (1 + np.resize([1e-12, -1e-12, 0], 12))
    with jax.enable_x64():
        counts, sums = (
            pair_histogram(x, x, edges, weights=w) for w in (None, (None, np.full(60, 0.1)))
        )
    assert (counts.dtype, sums.dtype) == ("float32", "float64")
    assert_equal(counts, of_matrix(distances, edges))
    np.testing.assert_allclose(sums, 0.1 * np.float64(counts), 1e-15)


@pytest.mark.parametrize("d", [1, 9])
def test_counts_are_rounded_once(d):
    """Adding ones in float32 stops at 2^24. Rounded to that first, this count would be a tie."""
    n, m = 4101, 4107
    count = 2**24 + 2**16 + 1
    x, y = jnp.zeros((n, d), "bfloat16"), jnp.ones((m, d), "bfloat16")
    exclude = np.where(np.arange(n) < n * m - count, 0, -1)[:, None]
    assert 0 < n * m - count < n
    assert float(pair_histogram(x, y, [0, 4], exclude=exclude)[0]) == 2**24 + 2**17
    assert float(pair_histogram(np.float32(x), y, [0, 4])[0]) == np.float32(n * m)


def test_no_sum_of_one_side_s_weights_overflows(platform):
    x, weights = np.zeros((9, 3), "float32"), np.float32([[2.0**-100], [2.0**127]]).repeat(9, 1)
    assert_equal(pair_histogram(x, x, [0, 1], weights=(*weights,)), [81 * 2.0**27])


def test_every_image_counts_but_a_point_s_own(platform):
    x = jnp.array([[0.25]])
    assert_equal(pair_histogram(x, x, [0, 0.5, 2.5], box=1.0, exclude_self=True), [0, 4])
    # The image that is left out is 3 away, and the one that coincides is another.
    assert_equal(pair_histogram(x, x + 3, [0, 0.5, 3.5], box=1.0, exclude_self=True), [1, 5])


@pytest.mark.parametrize("d", [2, 9])
def test_nan_reaches_only_what_depends_on_it(platform, d):
    x = np.pad(np.float32([[0], [1], [3], [np.nan], [9]]), ((0, 0), (0, d - 1)))
    w, mask = np.float32([1, 2, np.nan, 1, np.nan]), np.arange(5) < 4

    def histogram(w):
        return pair_histogram(
            x, x, [0.5, 1.5, 2.5, 99], weights=(w, w), where=mask, query_where=mask
        )

    assert_equal(histogram(w), [4, np.nan, np.nan])
    assert_equal(jax.grad(lambda w: histogram(w)[0])(w), [4, 2, 0, 0, 0])


@pytest.mark.parametrize("d", [3, 9])
@pytest.mark.halved
def test_any_argument_may_have_a_batch(platform, rng, d):
    x, y = np.float32(rng.uniform(size=(2, 3, 20, d)) / d**0.5)
    w, edges = np.float32(rng.normal(size=(3, 20))), np.float32([EDGES, EDGES * 2, EDGES + 0.1])

    def ours(x, y, w, edges):
        return pair_histogram(x, y, edges, weights=(w, None))

    def plain(x, y, w, edges):
        distances = jnp.linalg.norm(x[:, None] - y, axis=-1)
        return jnp.histogram(distances, edges, weights=w[:, None] + 0 * distances)[0]

    def results(f):
        def loss(w):
            return (jax.vmap(f, (0, None, None, 0))(x, y[0], w, edges) ** 2).sum()

        return jax.grad(loss)(w[0]), jax.vmap(f, (None, None, 0, None))(x[0], y[0], w, EDGES)

    expected = expected_of(lambda: results(plain))
    assert_trees_close(jit_once(lambda: results(ours))(), expected)
    assert_trees_close(ours(x[0], y[0], w, EDGES), expected[1])


def test_a_tree_and_its_segments(rng):
    x, ids = np.float32(rng.uniform(size=(300, 3))), rng.integers(3, size=300)
    tree = build_tree(x, box=1.0, segment_ids=ids)
    expected = np.stack(
        [pair_histogram(x[ids == s], x[ids == s], EDGES, box=1.0) for s in range(3)]
    )
    assert_equal(pair_histogram(tree.points, tree, EDGES), expected)

    @jax.jit
    def few(tree):
        return pair_histogram(x[:5], tree, EDGES, segment_ids=ids[:5], num_segments=2)

    halved = jax.tree.map(lambda a: a / 2 if a is tree.points else a, tree)
    options = {"segment_ids": (ids[:5], ids), "box": 1.0}
    assert_equal(few(halved), pair_histogram(x[:5], x / 2, EDGES, **options)[:2])


@pytest.mark.parametrize("d", [2, 9])
def test_empty_dimensions(d):
    x, none = jnp.ones((4, d)), jnp.ones((0, d))
    for queries, points in (x, none), (none, x), (none, none):
        assert_equal(pair_histogram(queries, points, EDGES), np.zeros(4))
    assert pair_histogram(jnp.ones((0, 4, d)), x, EDGES).shape == (0, 4)
    assert pair_histogram(x, x, EDGES, segment_ids=np.full(4, -1)).shape == (0, 4)
    gradient = jax.grad(lambda w: pair_histogram(x, none, EDGES, weights=(w, None)).sum())
    assert_equal(gradient(jnp.ones(4)), np.zeros(4))


def test_the_kernel_runs_and_positions_have_no_gradient():
    def total(x, w):
        return pair_histogram(x, x, EDGES, weights=(w, w)).sum()

    x, w = jnp.eye(3) / 4, jnp.ones(3)
    assert set(kernels_in(jax.grad(total, 1), x, w)) == {"pair_histogram", "tree"}
    assert_equal(jax.grad(total)(x, w), np.zeros((3, 3)))


X = np.zeros((4, 2), "float32")


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        ([0, 2, 1], {}, r"must increase.*edges\[1\] is 2 and edges\[2\] is 1"),
        ([0, 1, 1], {}, "must increase"),
        ([1, 1 + 1e-12], {}, "must increase, but as float32"),
        (np.float32([0, 1e-40]), {}, "must increase"),
        ([0, np.nan], {}, "must increase"),
        (10, {}, "a real vector.*linspace"),
        ([1.0], {}, "at least 2"),
        ([0, 1], {"weights": X[:, 0]}, r"a pair.*\(w, w\)"),
        ([0, 1], {"weights": (X[:3, 0], None)}, r"the queries' weights must have shape \(..., 4\)"),
        ([0, 1], {"weights": (None, X[:, 0] + 1j)}, "the points' weights must be real"),
        ([0, 1], {"weights": (np.ones((2, 4)), np.ones((3, 4)))}, "do not broadcast"),
        ([0, 1], {"num_segments": 2}, "needs segment_ids"),
        ([0, 1], {"num_segments": -1, "segment_ids": np.arange(4)}, "num_segments must be from 0"),
        ([0, np.inf], {"box": 1.0}, "periodic images"),
    ],
)
def test_errors(edges, options, message):
    with pytest.raises((ValueError, TypeError), match=f"pair_histogram: .*{message}"):
        pair_histogram(X, X, edges, **options)


@pytest.mark.parametrize("d", [2, 9])
def test_traced_values_that_are_bad_give_nan(d):
    x, ids = jnp.zeros((4, d)), jnp.array([0, 0, 1, 1])
    assert np.isnan(jax.jit(pair_histogram)(x, x, jnp.array([0.0, 2, 1]))).all()
    with pytest.raises(TypeError, match="num_segments is needed"):
        jax.jit(lambda ids: pair_histogram(x, x, [0, 1], segment_ids=ids))(ids)

    @jax.jit
    def by_segment(options):
        return pair_histogram(x, x, [0, 1], segment_ids=ids, **options)

    assert_equal(by_segment({"exclude": jnp.array([[0], [-1], [9], [-1]])}), [[3], [np.nan]])

    @jax.jit
    def gradient(options):
        def total(w):
            given = {"weights": (w, w), "segment_ids": ids, "edges": jnp.arange(2)} | options
            return pair_histogram(x, x, **given).sum()

        return jax.grad(total)(jnp.ones(4))

    assert_equal(gradient({"exclude": jnp.array([[-1], [-1], [9], [-1]])}), [4, 4, np.nan, np.nan])
    assert np.isnan(gradient({"edges": jnp.zeros(2)})).all()
    if d == 2:
        assert_equal(
            by_segment({"box": jnp.stack([jnp.ones((2, 2)), 3 * jnp.eye(2)])}), [[np.nan], [4]]
        )
