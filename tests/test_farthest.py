"""farthest_points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plugins.sharing import jit_once, once
from probes import kernels_in
from scenes import SEGMENTS, scene, traced
from space import assert_equal, on_a_grid

from jaxops15 import build_tree, cdist, farthest_points


def greedy(distances, k, start=0, among=None):
    """From a matrix. `among` says which points there are."""
    m = len(distances)
    gaps, chosen = np.where(np.ones(m, bool) if among is None else among, np.inf, -1), []
    while len(chosen) < k and gaps.max() >= 0:
        chosen.append(gaps.argmax() if chosen or gaps[start] < 0 else start)
        gaps = np.minimum(gaps, np.where(gaps < 0, -1, distances[chosen[-1]]))
        gaps[chosen[-1]] = -1
    return chosen + [m] * (k - len(chosen))


def exact_distances(x, box=None):
    ends = np.float64(x)[:, None] - np.float64(x)
    return np.linalg.norm(ends if box is None else ends - box * np.round(ends / box), axis=-1)


@pytest.mark.parametrize(
    ("features", "d"),
    [("", 3), ("box where", 3), ("boxes", 3), ("segments where", 2), ("segments", 9), ("where", 9)],
)
@pytest.mark.halved
@pytest.mark.cases(emulated=3)
def test_samples(backend, rng, features, d):
    given = scene(rng, f"mutual {features}", d=d)
    count = SEGMENTS if "segment_ids" in given.options else None
    found = traced(lambda x, *_, **o: farthest_points(x, 20, num_segments=count, **o), given)
    distances, present = once(given.nearest), given.options.get("where", True)
    expected = [
        greedy(distances, 20, among=present & (given.ids[1] == s)) for s in range(count or 1)
    ]
    assert_equal(found, expected if count else expected[0])


@pytest.mark.parametrize(("d", "box"), [(1, None), (2, 1.0), (3, None), (9, None)])
@pytest.mark.halved
@pytest.mark.cases(emulated=2)
def test_ties_go_to_the_lower_index_and_no_index_repeats(backend, dtype, rng, d, box):
    x = on_a_grid(rng, 200, d)[rng.integers(200, size=300)]
    found = jit_once(lambda x: farthest_points(x, 303, start=7, box=box))(jnp.asarray(x, dtype))
    assert_equal(found, once(lambda: greedy(exact_distances(x, box), 303, 7)))


@pytest.mark.parametrize("d", [2, 3, 8])
@pytest.mark.arithmetic
@pytest.mark.cases(emulated=1)
def test_skipping_nodes_changes_nothing(native, wide_dtype, rng, d):
    """Among clusters, and in segments that begin anywhere in the tree."""
    m, k = (400, 20) if "cuda" in native else (6000, 400)
    x = rng.normal(size=(9, d))[rng.integers(9, size=m)] + rng.normal(
        size=(m, d)
    ) * 10 ** rng.uniform(-3, 0, (m, 1))
    x, ids = jnp.asarray(x, wide_dtype), rng.choice(3, m, p=[0.1, 0.8, 0.1])
    distances = np.asarray(cdist(x, x))
    found = farthest_points(x, k, segment_ids=ids)
    assert_equal(found, [greedy(distances, k, among=ids == s) for s in range(3)])


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**-62, 2.0**100])
@pytest.mark.arithmetic
@pytest.mark.cases(emulated=1, reference=1)
def test_squares_may_leave_the_range(backend, rng, scale):
    x = on_a_grid(rng, 400, 3)
    assert_equal(farthest_points(x * scale, 60), greedy(exact_distances(x), 60))


@pytest.mark.parametrize("d", [1, 9])
def test_infinity_comes_first_and_nan_last(backend, d):
    x = np.float32([[0], [np.nan], [1], [np.inf], [0], [np.nan], [np.inf], [-np.inf], [5]])
    sample = jit_once(lambda x, start: farthest_points(x, 10, start=start))
    x = np.pad(x, ((0, 0), (0, d - 1)))
    assert_equal(sample(x, 0), [0, 3, 6, 7, 8, 2, 4, 1, 5, 9])
    assert_equal(sample(x, 5), [5, 0, 3, 6, 7, 8, 2, 4, 1, 9])


@pytest.mark.parametrize("d", [1, 9])
def test_the_start_counts_a_segment_s_rows_and_passes_over_masked_ones(platform, d):
    x, ids = jnp.zeros((8, d)), np.array([1, 0, 1, -1, 1, 0, 3, 1])
    mask = np.arange(8) % 3 != 1

    def firsts(start, **options):
        return farthest_points(x, 1, start=start, **options)[..., 0]

    assert_equal(firsts(2, segment_ids=ids), [1, 4, 8, 6])
    assert_equal(
        firsts([[0, 1, 0, 0], [1, 2, 5, 7]], segment_ids=ids, where=mask),
        [[5, 2, 8, 6], [5, 0, 8, 6]],
    )
    assert_equal(firsts([1, 3, 7], where=mask), [2, 3, 0])
    assert_equal(jax.jit(firsts)(jnp.array([-1, 7, 8])), [-1, 7, -1])


@pytest.mark.parametrize("d", [3, 9])
@pytest.mark.halved
def test_batches_and_gradients_through_the_samples(platform, rng, d):
    x, starts = np.float32(rng.normal(size=(3, 40, d))), np.array([5, 0, 9])

    def total(x, start):
        chosen = farthest_points(x, 6, start=start)
        return x[chosen].sum(), chosen

    gradient, found = jit_once(jax.vmap(jax.grad(total, has_aux=True)))(x, starts)
    assert_equal(found, [greedy(exact_distances(a), 6, s) for a, s in zip(x, starts, strict=True)])
    assert_equal(gradient.sum((1, 2)), [6 * d] * 3)


def test_a_tree_serves_unless_it_is_stale(rng):
    x = np.float32(rng.uniform(size=(200, 3)))
    tree, sample = build_tree(x, box=1.0), jax.jit(lambda tree: farthest_points(tree, 30))
    assert "tree" not in kernels_in(lambda start: farthest_points(tree, 30, start=start), 0)
    assert "farthest_points" in kernels_in(sample, tree)
    assert_equal(sample(tree), greedy(exact_distances(x, 1), 30))
    moved = jax.tree.map(lambda a: a**2 if a is tree.points else a, tree)
    assert_equal(sample(moved), greedy(exact_distances(x**2, 1), 30))


@pytest.mark.parametrize("d", [0, 2, 9])
def test_empty_dimensions(d):
    assert_equal(farthest_points(jnp.ones((0, d)), 2), [0, 0])
    assert_equal(farthest_points(jnp.ones((0, d)), 2, where=jnp.ones(0, bool)), [0, 0])
    assert_equal(farthest_points(jnp.ones((2, d)), 3, start=1), [1, 0, 2])
    assert farthest_points(jnp.ones((3, d)), 0).shape == (0,)
    assert farthest_points(jnp.ones((0, 3, d)), 2).shape == (0, 2)
    assert farthest_points(jnp.ones((3, d)), 2, segment_ids=np.full(3, -1)).shape == (0, 2)


@pytest.mark.parametrize(
    ("k", "options", "message"),
    [
        (-1, {}, "k must not be negative"),
        (1.5, {}, "k must be an integer"),
        (1, {"start": 4}, "start is 4, which is no index of the 4 points"),
        (1, {"start": -1}, "start is -1"),
        (1, {"start": 0.0}, "start must be an index"),
        (1, {"start": [0, 1], "segment_ids": np.arange(4)}, "one for each of the 4 segments"),
        (1, {"segment_ids": (np.arange(4), np.arange(4))}, "must be one array"),
    ],
)
def test_errors(k, options, message):
    with pytest.raises((ValueError, TypeError), match=f"farthest_points: .*{message}"):
        farthest_points(np.zeros((4, 2), "float32"), k, **options)


def test_a_traced_box_that_is_bad_spoils_its_segment():
    x, ids = jnp.eye(2)[jnp.array([0, 1, 0, 1])], np.array([0, 0, 1, 1])
    sample = jax.jit(lambda box: farthest_points(x, 2, segment_ids=ids, box=box))
    assert_equal(sample(jnp.stack([jnp.ones((2, 2)), 3 * jnp.eye(2)])), [[-1, -1], [2, 3]])
