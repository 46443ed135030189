"""radius_neighbors and radius_pairs."""

import math

import ase.build
import ase.neighborlist
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import kernels_in
from scipy.spatial import KDTree, distance
from space import SKEWED, assert_equal, edges, on_a_grid

from jaxops15 import build_tree, knn, radius_neighbors, radius_pairs, radius_reduce

BOXES = {
    "none": (None, True, 0.5),
    "cube": (1.0, True, 0.5),
    "skewed and smaller than the radius": (SKEWED, True, 1.25),
    "slab": (SKEWED * [[1], [0], [1]], (True, False, True), 1.0),
}


def as_edges(pairs):
    i, j, shifts, count = map(np.asarray, pairs)
    return np.column_stack([i, j, shifts])[:count]


def test_the_kernels_run(native):
    x, tree = jnp.ones((9, 2)), ["columns", "tree"] * ("cuda" not in native)
    assert kernels_in(lambda x: radius_neighbors(x, x, 1.0, 3), x) == [*tree, "tree_neighbours"]
    assert {"tree_neighbours", "tree_pairs"} <= {*kernels_in(lambda x: radius_pairs(x, 1.0, 3), x)}


@pytest.mark.parametrize("name", BOXES)
@pytest.mark.parametrize("k", [6, 300])
@pytest.mark.halved
def test_neighbours_are_every_image_within_the_radius_nearest_first(backend, rng, name, k):
    box, periodic, radius = BOXES[name]
    x = on_a_grid(rng, 21, 3, low=-1, high=1)
    rows, lengths = edges(x, x, radius, box, periodic, exclude_self=True)
    found = radius_neighbors(x, x, radius, k, box=box, periodic=periodic, exclude_self=True)
    distances, indices, shifts, counts = map(np.asarray, found)
    assert_equal(counts, np.bincount(rows[:, 0], minlength=21))
    for i, count in enumerate(np.minimum(counts, k)):
        order = np.argsort(lengths[rows[:, 0] == i], kind="stable")[:k]
        assert_equal(
            np.column_stack([indices[i], shifts[i]])[:count], rows[rows[:, 0] == i][order, 1:]
        )
        np.testing.assert_allclose(distances[i, :count], lengths[rows[:, 0] == i][order], 2e-7)
        assert_equal((distances[i, count:], indices[i, count:], shifts[i, count:]), (np.inf, 21, 0))


@pytest.mark.parametrize("name", BOXES)
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.cases(emulated=4)
@pytest.mark.halved
def test_pairs_are_in_order_and_cut_at_the_capacity(backend, rng, name, half):
    box, periodic, radius = BOXES[name]
    x = on_a_grid(rng, 21, 3, low=-1, high=1)
    rows, _ = edges(x, x, radius, box, periodic, exclude_self=True)
    rows = rows[[not half or (i, 0, 0, 0) < (j, *shift) for i, j, *shift in rows]]
    for k in (len(rows) + 3, len(rows) // 3):
        found = radius_pairs(
            x, radius, k, overflow="truncate", half=half, box=box, periodic=periodic
        )
        assert found.count == len(rows)
        assert_equal(as_edges(found), rows[:k])
        assert_equal([a[len(rows) :] for a in found[:3]], (21, 21, 0))


def structures():
    slab = ase.build.fcc111("Pt", (2, 3, 3), vacuum=6.0)
    slab.rattle(0.3, seed=1)
    far = ase.build.bulk("Mg").repeat(2)
    far.positions += np.random.default_rng(0).integers(-9, 9, (len(far), 3)) @ far.cell
    return {
        "silicon": ase.build.bulk("Si"),
        "salt": ase.build.bulk("NaCl", "rocksalt", 5.64).repeat((3, 1, 2)),
        "unwrapped magnesium": far,
        "slab": slab,
        "graphene": ase.build.graphene(),
        "nanotube": ase.build.nanotube(4, 2),
        "benzene": ase.build.molecule("C6H6"),
    }


@pytest.mark.parametrize("name", structures())
def test_crystals_and_slabs_agree_with_ase(wide_dtype, name):
    atoms = structures()[name]
    expected = np.column_stack(ase.neighborlist.neighbor_list("ijS", atoms, 6.1))
    found = radius_pairs(atoms.positions, 6.1, 4000, box=atoms.cell, periodic=atoms.pbc)
    assert_equal(as_edges(found), np.unique(expected, axis=0))


@pytest.mark.parametrize("p", [1, 2, np.inf])
@pytest.mark.parametrize("box", [None, 1.0])
@pytest.mark.arithmetic
def test_counts_agree_with_scipy(rng, p, box):
    with jax.enable_x64(True):
        queries, points = rng.uniform(size=(3000, 3)), rng.uniform(size=(20_000, 3))
        expected = KDTree(points, boxsize=box).query_ball_point(
            queries, 0.06, p, return_length=True
        )
        found = radius_neighbors(queries, build_tree(points, box=box), 0.06, 0, p=p)
        assert found.shifts.shape == (3000, 0, 3)
        assert_equal(found.counts, expected)


@pytest.mark.arithmetic
def test_a_long_list_agrees_with_scipy(rng):
    with jax.enable_x64(True):
        x = rng.uniform(size=(20_000, 2))
        expected = KDTree(x).query_pairs(0.02, output_type="ndarray")
        found = radius_pairs(x, 0.02, len(expected), half=True)
        assert_equal(as_edges(found)[:, :2], np.unique(expected, axis=0))


@pytest.mark.parametrize(
    "metric", ["euclidean", "cosine", "canberra", lambda a, b: jnp.sqrt(((a - b) ** 2).sum())]
)
@pytest.mark.halved
def test_any_metric_goes_by_brute_force(platform, rng, metric):
    x, where = rng.normal(size=(30, 12)).astype("float32"), np.arange(30) % 4 > 0
    every = distance.cdist(x, x, "euclidean" if callable(metric) else metric)
    radius = float(np.quantile(every, 0.2)) * 1.0001
    near = (every <= radius) & where & ~np.eye(30, dtype=bool) & where[::-1, None]
    options = {"metric": metric, "where": where, "query_where": where[::-1], "exclude_self": True}
    for k in (0, 3, 33):
        found = radius_neighbors(x, x, radius, k, **options)
        assert_equal(found.counts, near.sum(1))
        ranked = np.pad(np.sort(np.where(near, every, np.inf)), [(0, 0), (0, 3)], "maximum")
        np.testing.assert_allclose(found.distances, ranked[:, :k], 1e-5)
        assert_equal(found.indices == 30, np.isinf(ranked[:, :k]))


@pytest.mark.parametrize("box", [None, 1.0])
@pytest.mark.every_lowering
@pytest.mark.halved
def test_masked_and_spoilt_points_disturb_no_other(platform, rng, box):
    x, where = on_a_grid(rng, 40, 2), np.arange(40) != 7
    x[3, 0], x[11, 1], x[20] = np.nan, np.inf, 1e30
    good = np.setdiff1d(np.arange(40), [3, 7, 11, 20])
    rows, _ = edges(x[good], x[good], 0.25, box, exclude_self=True)
    rows[:, :2] = good[rows[:, :2]]
    assert_equal(as_edges(radius_pairs(x, 0.25, 999, box=box, where=where)), rows)

    def total(x):
        options = {"box": box, "where": where, "query_where": where, "exclude_self": True}
        found = radius_neighbors(x, x, 0.25, 20, **options)
        return jnp.where(found.indices < 40, found.distances, 0).sum(), found.counts

    gradient, counts = jax.grad(total, has_aux=True)(x)
    assert_equal(counts, np.bincount(rows[:, 0], minlength=40))
    assert np.isfinite(gradient).all()


def test_the_radius_itself_counts(backend):
    ladder = np.float32([[0, 0], [3, 4], [6, 8]])
    assert_equal(radius_neighbors(ladder, ladder, 5, 0).counts, [2, 3, 2])
    assert_equal(radius_neighbors(ladder, ladder, np.nextafter(np.float32(5), 0), 0).counts, 1)
    x = np.float32([[0], [0], [3e38], [-3e38]])
    assert_equal(radius_neighbors(x, x, 0, 0).counts, [2, 2, 1, 1])
    assert_equal(radius_neighbors(x, x, np.inf, 0).counts, 4)


@pytest.mark.parametrize(("n", "m"), [(0, 4), (4, 0)])
def test_empty_arrays(platform, n, m):
    queries, points = jnp.ones((n, 2)), jnp.ones((m, 2))
    found = radius_neighbors(queries, points, 1.0, 2, box=3.0)
    assert_equal(
        found, (np.full((n, 2), np.inf), np.zeros((n, 2)), np.zeros((n, 2, 2)), np.zeros(n))
    )
    assert_equal(radius_reduce(lambda r, *_: 1.0, queries, points, 1.0, box=3.0), np.zeros(n))
    assert_equal(radius_pairs(jnp.ones((0, 2)), 1.0, 2, box=3.0), (0, 0, 0, 0))


@pytest.mark.arithmetic
def test_the_count_of_pairs_does_not_wrap_around():
    found = radius_pairs(jnp.zeros((46_400, 1)), 1.0, 2, overflow="truncate")
    assert_equal(found, ([0, 0], [1, 2], 0, 2**31 - 1))


@jax.jit
def traced(x, radius, box):
    def energy(x):
        return radius_reduce(lambda r, *_: r @ r, x, x, radius, box=box).sum()

    listed = radius_neighbors(x, x, radius, 2, box=box)
    marks = listed.counts, radius_pairs(x, radius, 4, box=box).count
    return marks, (listed.distances, *jax.value_and_grad(energy)(x)), knn(x, x, 2, box=box)[0]


@pytest.mark.parametrize(
    ("radius", "box"), [(-1, 1), (np.nan, 1), (0.5, 0), (0.5, np.nan), (1e9, 1), (np.inf, 1)]
)
@pytest.mark.cases(emulated=math.inf, reference=math.inf)
@pytest.mark.halved
def test_what_is_an_error_when_concrete_has_a_marked_result_when_traced(platform, rng, radius, box):
    x = on_a_grid(rng, 9, 2)
    with pytest.raises(ValueError, match=r"negative or NaN|singular|1048576 periodic images"):
        radius_pairs(x, radius, 4, box=box)

    marks, numbers, nearest = traced(x, np.float32(radius), np.float32(box))
    assert_equal((marks, numbers), (-1, -1, np.nan, np.nan, np.nan))
    assert_equal(np.isnan(nearest), box != 1)


def test_bad_arguments_are_named():
    x = jnp.ones((4, 2))
    with pytest.raises(ValueError, match="radius must be one real number"):
        radius_neighbors(x, x, 1j, 1)
    with pytest.raises(ValueError, match="max_pairs must not be negative"):
        radius_pairs(x, 1.0, -1)
    with pytest.raises(ValueError, match="overflow must be one of 'error', 'truncate'"):
        radius_pairs(x, 1.0, 1, overflow="drop")
    with pytest.raises(TypeError, match="max_pairs is needed under jit"):
        jax.jit(lambda: radius_pairs(x, 1.0))()
    with pytest.raises(TypeError, match="radius_pairs: where must be boolean"):
        radius_pairs(x, 1.0, 1, where=x[:, 0])
    with pytest.raises(TypeError, match="max_neighbors must be an integer that is known"):
        jax.jit(lambda k: radius_neighbors(x, x, 1.0, k))(2)
    with pytest.raises(ValueError, match="as many queries as points"):
        radius_neighbors(x[:2], x, 1.0, 1, exclude_self=True)
    with pytest.raises(ValueError, match="y must have a row for each of the 4 points"):
        radius_reduce(lambda r, a, b: b, x, x, 1.0, y=x[:3])
