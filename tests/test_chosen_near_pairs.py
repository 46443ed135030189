"""Segments, radii for each row and exclusions, in the searches that a tree or columns serve."""

import dataclasses

import ase.build
import ase.collections
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ase.neighborlist import natural_cutoffs, neighbor_list
from plugins.sharing import expected_of, jit_once, once
from probes import assert_trees_close
from scenes import PERIODIC, scene, traced
from space import assert_equal

from jaxops15 import (
    build_tree,
    knn,
    pair_displacements,
    radius_neighbors,
    radius_pairs,
    radius_reduce,
)

EVERYTHING = "boxes radii spheres exclude"


def as_rows(pairs):
    return np.column_stack(pairs[:3])[: pairs.count]


def assert_lists(found, given, exclude_self=False):
    rows, distances = once(lambda: given.edges(exclude_self))
    (n, k), m = found.indices.shape, len(given.points)
    assert len(rows) > n / 4
    assert_equal(found.counts, np.bincount(rows[:, 0], minlength=n))
    for i in range(n):
        own = rows[:, 0] == i
        expected, listed = np.sort(distances[own])[:k], found.indices[i] < m
        np.testing.assert_allclose(found.distances[i][listed], expected, rtol=1e-5, atol=2e-6)
        actual = np.column_stack([found.indices[i], found.shifts[i]])[listed]
        assert {*map(tuple, actual.tolist())} <= {*map(tuple, rows[own, 1:].tolist())}


@pytest.mark.parametrize(
    "features",
    [EVERYTHING, "segments where", "box radii exclude", "spheres", "segments radii", "boxes alone"],
)
@pytest.mark.halved
@pytest.mark.cases(emulated=3)
def test_neighbours_within_a_radius(backend, rng, features):
    given = scene(rng, features)
    found = traced(lambda *args, **options: radius_neighbors(*args, 6, **options), given)
    assert_lists(jax.device_get(found), given)


@pytest.mark.parametrize(
    ("features", "half"),
    [(EVERYTHING, False), ("boxes exclude", True), ("boxes alone radii exclude", False)],
)
@pytest.mark.halved
@pytest.mark.cases(emulated=2, reference=1)
def test_lists_of_pairs(backend, rng, features, half):
    given = scene(rng, f"mutual {features}", radius=0.7)
    rows, _ = once(lambda: given.edges(True))
    if half:
        rows = rows[[(j, *shift) > (i, 0, 0, 0) for i, j, *shift in rows]]
    found = traced(lambda _, x, r, **o: radius_pairs(x, r, len(rows) + 3, half=half, **o), given)
    assert_equal((as_rows(found), found.i[-3:]), (rows, len(given.points)))


@pytest.mark.parametrize("features", ["boxes exclude", "mutual segments exclude", "segments where"])
@pytest.mark.halved
@pytest.mark.cases(reference=1)
def test_the_nearest_in_a_tree(backend, rng, features):
    given, own = scene(rng, features), "mutual" in features
    found = traced(lambda x, y, _, **o: knn(x, y, 4, method="tree", exclude_self=own, **o), given)
    distances = once(lambda: given.nearest(own))
    expected = np.sort(distances)[:, :4]
    np.testing.assert_allclose(found.distances, expected, rtol=1e-5, atol=2e-6)
    indices = np.argsort(distances, kind="stable")[:, :4]
    assert_equal(found.indices, np.where(expected < np.inf, indices, len(given.points)))


def test_a_point_with_nan_comes_last_in_its_own_segment(backend):
    x = np.float32([[0], [np.nan], [5], [np.nan], [1], [7]] * 3)
    ids = np.array([0, 1, 1, 0, 0, 2] + [3] * 12)
    found = jit_once(lambda x: knn(x, x, 4, segment_ids=ids, method="tree"))(x)
    expected = [[0, 4, 18, 3], [2, 18, 18, 1], [5, 18, 18, 18]]
    assert_equal(np.asarray(found.indices)[[0, 2, 5]], expected)


def wave(r, _, charge):
    return charge * jnp.sin(r @ r + r[0])


def derivatives(reduce):
    """The values, the gradients, and a gradient's gradient, as training on forces takes it."""

    def results(*args):
        gradient = jax.grad(lambda args: jnp.sin(reduce(*args)).sum())
        squares = jax.grad(lambda args: sum((g**2).sum() for g in jax.tree.leaves(gradient(args))))
        return reduce(*args), gradient(args), squares(args)

    return results


def assert_reduces(given, rng, reduce="sum", plain_reduce=jax.ops.segment_sum, order=derivatives):
    own = given.queries is given.points

    def ours(queries, points, box, y):
        options = given.options | {"box": box, "exclude_self": own}
        return radius_reduce(
            wave, points if own else queries, points, given.radius, None, y, reduce, **options
        )

    def plain(queries, points, box, y):
        return given.over_edges(wave, points if own else queries, points, box, y, own, plain_reduce)

    y = rng.uniform(0.05, 0.1, len(given.points)).astype("float32")
    args = given.queries, given.points, given.options.get("box"), y
    assert_trees_close(jit_once(order(ours))(*args), expected_of(order(plain), *args), 2e-4)


@pytest.mark.parametrize(
    "features", [EVERYTHING, f"mutual {EVERYTHING}", "mutual boxes alone radii exclude"]
)
@pytest.mark.halved
def test_sums_and_their_derivatives(platform, rng, features):
    assert_reduces(scene(rng, features, 30, 40), rng)


def with_gradient(reduce):
    def total(*args):
        values = reduce(*args)
        values = jnp.where(jnp.isinf(values), 9, values)
        return values.sum(), values

    return lambda *args: jax.grad(lambda args: total(*args), has_aux=True)(args)


@pytest.mark.cases(emulated=1)
def test_sums_by_blocks(native_platform, by_blocks, rng):
    assert_reduces(scene(rng, f"mutual {EVERYTHING}", m=40), rng, order=with_gradient)


def test_the_least_has_the_gradient_of_its_image(native_platform, rng):
    assert_reduces(
        scene(rng, "mutual boxes exclude", m=40), rng, "min", jax.ops.segment_min, with_gradient
    )


@pytest.mark.parametrize("features", ["segments", "radii", "spheres", "segments radii spheres"])
@pytest.mark.halved
def test_many_tiles_add_to_the_same_points(rng, features):
    """Each task must claim all that its radii reach. Sums of integers in floats are exact."""
    given = scene(rng, f"mutual {features}", m=20_000, radius=0.05)
    x, radius = given.points, given.radius
    if "radii" in features:
        radius[::1000] = 0.5

    def total(y):
        return radius_reduce(lambda r, _, b: b, x, x, radius, None, y, **given.options).sum()

    j = radius_pairs(x, radius, **given.options).j
    is_point = ~np.isnan(x[:, 0])
    assert_equal(
        jax.grad(total)(np.ones(len(x), "float32")), np.bincount(j, minlength=len(x)) + is_point
    )


def test_an_excluded_pair_adds_nothing_where_f_is_infinite(platform):
    x, exclude = np.float32([[0, 0], [0, 0], [0, 0.5]]), np.array([[1], [0], [-1]])

    def energy(x, box):
        def repel(r, *_):
            return 1 / (r @ r)

        return radius_reduce(repel, x, x, 1.25, box=box, exclude_self=True, exclude=exclude).sum()

    value, (forces, stress) = jit_once(jax.value_and_grad(energy, (0, 1)))(x, np.float32([1, 9]))
    # Atoms 0 and 1 still meet two images of each other, and each atom two of itself.
    assert_trees_close(value, np.float32(4 + 6 + 4 * (4 + 2 / 1.25)))
    assert np.isfinite(forces).all()
    assert_trees_close(stress, np.float32([-2 * (4 + 6) - 16 / 1.25**2, 0]))


def test_both_ends_exclude_the_same_of_two_nearest_images():
    x, box = np.float32([[0, 0], [0.5, 0.5]]), np.float32([[1, 0], [0.5, 1]])
    full = radius_pairs(x, 1.0, box=box)
    rows = {*map(tuple, as_rows(radius_pairs(x, 1.0, box=box, exclude=np.array([[1], [0]]))))}
    assert len(rows) == full.count - 2
    assert rows == {(j, i, -a, -b) for i, j, a, b in rows}


def test_a_batch_of_structures_has_ase_s_list():
    structures = [
        *(ase.collections.g2[name] for name in ("H2", "C6H6", "CH3CH2OH")),
        *(ase.collections.dcdft[name] for name in ("Si", "Mn", "Hg", "S")),
        ase.build.fcc111("Al", (2, 2, 3)),
        ase.build.nanotube(4, 0),
    ]
    ids = np.repeat(np.arange(len(structures)), [len(atoms) for atoms in structures])
    x = np.concatenate([atoms.positions for atoms in structures])
    radii = [natural_cutoffs(atoms, 1.9) for atoms in structures]
    rows, ends = [], []
    for atoms, own, first in zip(structures, radii, np.searchsorted(ids, range(9)), strict=True):
        i, j, shifts, displacements = neighbor_list("ijSD", atoms, own)
        rows.append(np.column_stack([i + first, j + first, shifts]))
        ends.append(displacements)
    rows, radii = np.concatenate(rows), np.concatenate(radii)
    order = np.lexsort(rows.T[::-1])

    box, periodic = np.stack([a.cell for a in structures]), np.stack([a.pbc for a in structures])
    with jax.enable_x64():
        found = radius_pairs(
            x, radii, point_radius=radii, box=box, periodic=periodic, segment_ids=ids
        )
        displacements = pair_displacements(x, found, box=box, segment_ids=ids)
    assert_equal(as_rows(found), rows[order])
    np.testing.assert_allclose(displacements, np.concatenate(ends)[order], atol=1e-12)


def test_displacements_are_safe_in_the_padding(rng):
    given = scene(rng, "mutual boxes")
    x, box, ids = given.points, given.options["box"], given.options["segment_ids"]
    pairs = radius_pairs(x, given.radius, len(given.edges(True)[0]) + 9, **given.options)

    def repel(r, *_):
        return 1 / jnp.linalg.norm(r)

    def listed(x, box):
        ends = pair_displacements(x, pairs, box=box, segment_ids=ids)
        return jax.ops.segment_sum(jax.vmap(repel)(ends), pairs.i, len(x)).sum()

    def plain(x, box):
        return given.over_edges(repel, x, x, box, x, True).sum()

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(x, box) for f in (listed, plain))
    assert_trees_close(found, expected, 1e-4)
    assert_equal(np.isnan(pair_displacements(x, pairs)).any(1), pairs.shifts.any(1))


def test_periodic_may_be_traced_under_vmap(platform, rng):
    given = scene(rng, "mutual boxes", m=12)
    x, boxes = np.nan_to_num(given.points), given.options["box"]

    def count(box, periodic):
        return radius_neighbors(x, x, 0.6, 0, box=box, periodic=periodic).counts

    alone = [
        dataclasses.replace(given, queries=x, points=x, radius=0.6, options={"box": b})
        for b in boxes
    ]
    expected = [np.bincount(own.edges()[0][:, 0]) for own in alone]
    assert_equal(jit_once(jax.vmap(count))(boxes, PERIODIC), np.stack(expected))


def test_a_tree_keeps_its_segments(native_platform, rng):
    given = scene(rng, "boxes radii")
    ids, point_ids = given.ids
    tree = build_tree(given.points, segment_ids=point_ids, **given.without("segment_ids"))

    def search(tree):
        return radius_neighbors(given.queries, tree, given.radius, 6, segment_ids=ids)

    assert_lists(jax.device_get(jit_once(search)(tree)), given)
    other = np.where(point_ids < 0, -1, point_ids % 2)
    changed = dataclasses.replace(given, options=given.options | {"segment_ids": (ids, other)})
    stale = jax.tree.map(lambda a: other if a is tree._segments else a, tree)
    assert_lists(jax.device_get(jit_once(search)(stale)), changed)
    with pytest.raises(ValueError, match="Pass the queries' segment_ids"):
        knn(given.queries, tree, 1)


def test_a_bad_box_spoils_only_its_own_segment(native_platform, rng):
    given = scene(rng, "mutual boxes", m=40)
    x, ids, good = given.points, given.ids[0], given.options["box"]

    def everything(box, ids):
        options = {"periodic": PERIODIC, "segment_ids": ids}

        def energies(x, box):
            own = radius_reduce(lambda r, *_: r @ r, x, x, 0.5, box=box, **options)
            return own.sum(), own

        (forces, stress), own = jax.grad(energies, (0, 1), has_aux=True)(x, box)
        counts = radius_neighbors(x, x, 0.5, 0, box=box, **options).counts
        nearest = jnp.minimum(knn(x, x, 2, box=box, **options).distances, 9)
        return (
            (own, forces, nearest),
            counts,
            stress,
            radius_pairs(x, 0.5, 0, box=box, **options).count,
        )

    run, bad = jit_once(everything), good.copy()
    bad[3, 1] = 0
    expected = jax.device_get(run(good, ids))
    for box, own_ids in ((bad, ids), (good, np.where(ids == 3, 5, ids))):
        values, counts, stress, count = jax.device_get(run(box, own_ids))
        assert all(np.isnan(a[ids == 3]).all() for a in values)
        assert_trees_close([a[ids != 3] for a in values], [a[ids != 3] for a in expected[0]])
        assert_equal((counts, count), (np.where(ids == 3, -1, expected[1]), -1))
        assert_trees_close(stress[:3], expected[2][:3])
    assert np.isnan(run(bad, ids)[2][3]).all()
