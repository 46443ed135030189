"""Boxes that are far larger than the data, and boxes that are sheared."""

import fractions
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plugins.sharing import jit_once, once
from probes import assert_trees_close, kernels_in
from space import SKEWED, assert_equal, distances_to_images, edges, on_a_grid, over_edges

from jaxops15 import build_tree, knn, radius_neighbors, radius_pairs, radius_reduce
from jaxops15._pairs.boxes import cells

# Other bases of a lattice. In neither do shifts keep their order.
CHAIN = np.array([[1, 0, 0], [8, 1, 0], [0, 8, 1]])
IN_A_PLANE = np.array([[-3, 0, 2], [0, 1, 0], [-5, 0, 3]])


@jax.jit
def everything(x, radius, box):
    def total(x):
        pulls = radius_reduce(lambda r, *_: r @ r, x, x, radius, box=box)
        listed = radius_neighbors(x, x, radius, 2, box=box, exclude_self=True)
        return pulls.sum() + listed.distances.sum(), (pulls, listed)

    pairs = radius_pairs(x, radius, len(x) ** 2, box=box)
    return knn(x, x, 2, box=box), pairs, jax.grad(total, has_aux=True)(x)


def test_a_box_far_larger_than_the_data_changes_nothing(rng):
    x = rng.uniform(-0.5, 0.5, (6, 3)).astype("float32")
    x[:2] = [[0.37, 0, 0], [-0.37, 0, 0]]
    expected = everything(x, 2.0, None)
    for box in (np.eye(3), SKEWED, CHAIN):
        for length in (16, 1e6, 1e8, 1e30):
            found = everything(x, 2.0, np.float32(length * box))
            assert_equal(found[:2], expected[:2])
            assert_trees_close(found[2], expected[2], 3e-7)


def test_the_error_scales_with_the_coordinates(backend, rng):
    """Close pairs at every scale, and on both sides of the origin."""
    queries = np.float32(np.geomspace(1e-3, 1e6, 64) * (-1) ** np.arange(64))[:, None]
    points = queries * np.float32(1 + 2**-10)
    distances, indices = knn(queries, points, 1, box=3e6)
    assert_equal(indices[:, 0], np.arange(64))
    errors = abs(distances - abs(np.float64(points) - queries))
    assert (errors <= 6 * 2**-24 * abs(queries)).all()
    assert not errors[queries > -7e5].any()


def test_points_in_the_users_cell_keep_their_bits(rng):
    x = np.float32(rng.uniform(0.001, 0.999, (50, 3)) @ SKEWED)
    assert_equal(build_tree(x, box=SKEWED)._inside, x)


def test_the_nearest_in_a_sheared_cubic_lattice(rng):
    x = on_a_grid(rng, 20, 3, low=-9, high=9)
    for metric in ("euclidean", "cityblock"):
        assert_equal(knn(x, x, 3, box=4 * CHAIN, metric=metric), knn(x, x, 3, box=4, metric=metric))


def edges_in(basis, x, radius, periodic):
    """As `edges` in the box `basis @ SKEWED`, which has too many images to try."""
    rows, lengths = edges(x, x, radius, SKEWED, periodic, exclude_self=True)
    rows[:, 2:] = rows[:, 2:] @ np.linalg.inv(basis).round()
    order = np.lexsort(rows.T[::-1])
    return rows[order], lengths[order]


@pytest.mark.parametrize(
    ("basis", "periodic"), [(CHAIN, True), (IN_A_PLANE, (True, False, True))], ids=["bulk", "slab"]
)
@pytest.mark.halved
def test_shifts_and_their_order_are_in_the_users_basis(backend, rng, basis, periodic):
    """Each pair has several images, many of which tie, and the capacities cut through them."""
    x, radius = on_a_grid(rng, 5, 3, low=-1, high=1), 1.25
    rows, lengths = once(lambda: edges_in(basis, x, radius, periodic))
    half = rows[[(i, 0, 0, 0) < (j, *shift) for i, j, *shift in rows]]
    cut = 1 + np.flatnonzero((half[1:, :2] == half[:-1, :2]).all(1))[-1]

    def search(x, box):
        tree = build_tree(x, box=box, periodic=periodic)
        pairs = radius_pairs(tree, radius, int(cut), half=True, overflow="truncate")
        return pairs, radius_neighbors(x, tree, radius, 5, exclude_self=True)

    pairs, listed = jit_once(search)(x, np.float32(basis @ SKEWED))
    assert_equal((np.column_stack(pairs[:3]), pairs.count), (half[:cut], len(half)))
    assert_equal(listed.counts, np.bincount(rows[:, 0]))
    for i, count in enumerate(np.minimum(listed.counts, 5)):
        own = rows[:, 0] == i
        nearest = rows[own][np.argsort(lengths[own], kind="stable")[:count], 1:]
        assert_equal(np.column_stack([listed.indices[i], listed.shifts[i]])[:count], nearest)


def test_derivatives_for_a_batch_of_boxes_are_in_the_users_basis(rng):
    x = rng.uniform(-1, 1, (6, 3)).astype("float32")
    bases = np.stack([CHAIN, np.eye(3, dtype=int)])

    def bump(r, *_):
        return jnp.exp(-(r @ r)) + r[0] * r[1]

    def ours(x, box):
        listed = radius_neighbors(x, x, 1.1, 64, exclude_self=True, box=box)
        lengths = jnp.where(listed.indices < 6, listed.distances, 0)
        return lengths.sum() + radius_reduce(bump, x, x, 1.1, exclude_self=True, box=box).sum()

    def plain(found, x, box):
        return over_edges(lambda r, *_: bump(r) + jnp.linalg.norm(r), found, x, x, box).sum()

    found = jax.jit(jax.vmap(jax.grad(ours, (0, 1)), (None, 0)))(x, np.float32(bases @ SKEWED))
    rows, _ = edges(x, x, 1.1, SKEWED, exclude_self=True)
    forces, stress = jax.jit(jax.grad(functools.partial(plain, rows), (0, 1)))(x, SKEWED)
    for b, basis in enumerate(bases):
        expected = forces, np.float32(np.linalg.inv(basis).T @ stress)
        assert_trees_close(jax.tree.map(lambda a, b=b: a[b], found), expected)


@pytest.mark.parametrize("periodic", [(True,) * 8, (False, True, True, False, True)], ids=len)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.cases(emulated=0, reference=1)
def test_a_reduced_basis_is_short_and_loses_no_digit(platform, rng, periodic, dtype):
    d, rows = len(periodic), np.flatnonzero(periodic)
    bases = np.tile(np.eye(d), (12, 1, 1))
    for basis in bases[1:]:
        for _ in range(d + 2):
            i, j = rng.choice(rows, 2, replace=False)
            basis[i] += rng.integers(-3, 4) * basis[j]
    turned = np.linalg.qr(rng.normal(size=(12, d, d)))[0] * rng.uniform(1, 3, (12, d, 1))
    scales = np.geomspace(1e-15, 1e25, 12)[:, None, None]
    boxes = (bases @ turned * scales * np.array(periodic)[:, None]).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        vectors, basis, inverse = jax.device_get(
            jax.jit(cells.reduced, static_argnums=1)(boxes, periodic)
        )

    assert_equal((vectors[0], basis @ inverse - np.eye(d)), (boxes[0], 0))
    exact = basis.astype(object) @ np.vectorize(fractions.Fraction)(np.float64(boxes))
    sizes = abs(vectors).max(-1, keepdims=True)
    assert (abs(vectors - np.float64(exact)) <= np.finfo(dtype).eps * sizes).all()
    units = (vectors / scales)[:, rows] / np.linalg.norm((vectors / scales)[:, rows], axis=-1)[
        ..., None
    ]
    assert (np.linalg.det(units @ units.mT) > 1.5**-2).all()


def test_the_nearest_in_8_sheared_dimensions(rng):
    x, chain = on_a_grid(rng, 30, 8, low=-2, high=2), np.eye(8) + 3 * np.eye(8, k=-1)
    assert_equal(knn(x, x, 3, box=chain), knn(x, x, 3, box=1))


@pytest.mark.parametrize("box", [np.eye(2), [[1, 0], [0.5, 0.875]]], ids=["square", "hexagonal"])
def test_no_image_is_missed_between_the_ends_of_the_overhang(rng, box):
    x = np.float32(rng.choice([-17 / 64, -1 / 4, -1 / 64, 0, 1 / 2, 63 / 64], (40, 2)) @ box)
    every, _ = distances_to_images(x, x, box)
    np.testing.assert_allclose(knn(x, x, 40, box=box).distances, np.sort(every.min(-1)), 2e-7)
    for radius in np.arange(0.01, 2, 1 / 32):
        counts = radius_neighbors(x, x, radius, 0, box=box).counts
        assert_equal(counts, (every <= radius).sum((1, 2)))


def test_a_box_that_is_known_to_be_good_is_not_reduced():
    x = jnp.ones((4, 3))
    assert "reduce_basis" not in kernels_in(lambda x: knn(x, x, 1, box=SKEWED), x)
    assert "reduce_basis" not in str(jax.make_jaxpr(lambda box: knn(x, x, 1, box=box))(x[0]))


def test_a_shift_that_int32_cannot_hold_is_never_reported():
    box = np.float32([[1, 0], [5000, 1]])
    x = np.float32([[0, 0], [0.25, 1000], [0, 500_000]])
    found = radius_neighbors(x[:1], x, 0.5, 3, box=box)
    assert_equal(found[1:], ([[0, 1, 3]], [[[0, 0], [5_000_000, -1000], [0, 0]]], [2]))
