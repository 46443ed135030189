"""radius_components."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plugins.sharing import jit_once, once
from probes import kernels_in
from scenes import scene, traced
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from space import assert_equal, on_a_grid

from jaxops15 import build_tree, radius_components, radius_pairs


def labels_of(i, j, m):
    groups = connected_components(coo_array((np.ones(len(i)), (i, j)), (m, m)), directed=False)[1]
    return np.unique(groups, return_index=True)[1][groups]


def by_list(x, radius, **options):
    return labels_of(*radius_pairs(x, radius, **options)[:2], len(x))


@pytest.mark.parametrize(
    ("features", "d", "radius"),
    [
        ("", 2, 0.15),
        ("box where", 3, 0.13),
        ("boxes radii spheres", 3, 0.25),
        ("boxes alone", 3, 0.13),
        ("radii", 3, 0.5),
        ("spheres", 5, 0.4),
        ("segments where", 9, 0.35),
        ("radii", 9, 0.35),
    ],
)
@pytest.mark.halved
@pytest.mark.cases(emulated=3)
def test_labels(backend, rng, features, d, radius):
    given = scene(rng, f"mutual {features}", d=d, radius=radius)
    m, found = len(given.points), traced(lambda _, *args, **o: radius_components(*args, **o), given)
    present = (given.ids[1] >= 0) & given.options.get("where", True)
    i, j = once(lambda: given.edges(True))[0][:, :2].T
    expected = np.where(present, labels_of(i[present[i]], j[present[i]], m), m)
    assert 3 < len(set(expected)) < 0.8 * m
    assert_equal(found, expected)


@pytest.mark.parametrize("d", [1, 2, 4])
@pytest.mark.arithmetic
@pytest.mark.cases(emulated=1)
def test_many_tasks_share_one_forest(native, wide_dtype, rng, d):
    """The radius is about that at which one group begins to span the box."""
    m = 1000 if "cuda" in native else 30_000
    x, radius = (
        jnp.asarray(rng.uniform(size=(m, d)), wide_dtype),
        {1: 6, 2: 1.19, 4: 0.8}[d] / m ** (1 / d),
    )
    expected = once(lambda: by_list(x, radius, box=1.0), m)
    assert_equal(radius_components(x, radius, box=1.0), expected)


@pytest.mark.parametrize("order", ["shuffled", "ascending", "descending"])
@pytest.mark.parametrize("d", [1, 9])
@pytest.mark.halved
def test_a_chain_with_one_gap(platform, rng, order, d):
    m = 200_000 if d == 1 and platform.startswith(("avx", "base")) else 1700
    steps = {
        "shuffled": rng.permutation(m),
        "ascending": np.arange(m),
        "descending": np.arange(m)[::-1],
    }[order]
    is_far = steps >= m // 3
    x = np.pad(np.float32(steps + is_far)[:, None], ((0, 0), (0, d - 1)))
    assert_equal(radius_components(x, 1), np.where(is_far, is_far.argmax(), is_far.argmin()))


def test_ties_at_the_radius_and_spheres_that_touch(backend, dtype, rng):
    x = jnp.asarray(on_a_grid(rng, 150, 2), dtype)
    radii = jnp.asarray(rng.integers(0, 3, 150) / 32, dtype)

    def both(f, x, radii):
        return f(x, 1 / 16), f(x, radii, point_radius=radii)

    found = jit_once(lambda *args: both(radius_components, *args))(x, radii)
    distances, own = (
        np.linalg.norm(np.float64(x)[:, None] - np.float64(x), axis=-1),
        np.float64(radii),
    )
    assert_equal(
        found,
        tuple(labels_of(*np.nonzero(distances <= r), 150) for r in (1 / 16, own[:, None] + own)),
    )


@pytest.mark.parametrize("d", [2, 9])
def test_a_point_that_is_not_finite_is_alone(platform, d):
    x = np.pad(
        np.float32([[np.nan], [0], [np.inf], [1], [np.inf], [np.nan], [2]]), ((0, 0), (0, d - 1))
    )
    assert_equal(radius_components(x, 1.0), [0, 1, 2, 1, 4, 5, 1])
    assert_equal(radius_components(x, 1.0, where=np.arange(7) != 3), [0, 1, 2, 7, 4, 5, 6])


@pytest.mark.parametrize("d", [3, 9])
@pytest.mark.halved
def test_batches_of_points_and_of_radii(platform, rng, d):
    x, radii = np.float32(rng.uniform(size=(3, 60, d))), np.float32([0.05, 0.07, 0.08]) * d
    distances = np.linalg.norm(x[:, :, None] - x[:, None], axis=-1)

    def results(x):
        return radius_components(x, radii[1]), jax.vmap(radius_components, (None, 0))(x[0], radii)

    near = distances <= radii[1], distances[0] <= radii[:, None, None]
    assert_equal(
        jit_once(results)(x), tuple([labels_of(*np.nonzero(a), 60) for a in own] for own in near)
    )


def test_a_tree_serves_too(rng):
    x, options = (
        np.float32(rng.uniform(size=(500, 4))),
        {"box": 1.0, "segment_ids": np.arange(500) % 2},
    )
    tree = build_tree(x, **options)
    assert kernels_in(lambda r: radius_components(tree, r), 0.2) == ["radius_components"]
    assert_equal(jax.jit(radius_components)(tree, 0.2), by_list(x, 0.2, **options))


@pytest.mark.parametrize("d", [2, 9])
def test_empty_dimensions_and_bad_radii(d):
    assert radius_components(jnp.ones((0, d)), 1.0).shape == (0,)
    assert radius_components(jnp.ones((0, 4, d)), 1.0).shape == (0, 4)
    x, mask = jnp.ones((3, d)), jnp.array([True, True, False])
    with pytest.raises(ValueError, match="radius_components: radius must not be negative"):
        radius_components(x, -1.0)
    labels = jax.jit(lambda radius: radius_components(x, radius, where=mask))
    assert_equal((labels(-1.0), labels(jnp.array([1, jnp.nan, 1]))), ([-1, -1, 3],) * 2)
    assert_equal(labels(jnp.array([1, 1, jnp.nan])), [0, 0, 3])
