"""The CPU's search within a radius, on enough points to have many columns and tiles.

Coordinates are multiples of 1/16, so every distance is exact, and many pairs lie at the radius.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plugins.sharing import once
from processes import run_code
from scipy.spatial import KDTree
from space import SKEWED, all_shifts, as_matrix, assert_equal, on_a_grid

from jaxops15 import build_tree, radius_neighbors, radius_pairs, radius_reduce
from jaxops15._core.signature import Call
from jaxops15._pairs.tree import kernels, search

pytestmark = pytest.mark.arithmetic

COUNT, MOST_PAIRS = 1728, 1 << 19


@pytest.fixture
def cpu(native):
    if "cuda" in native:
        pytest.skip("a GPU searches a tree")


def lattice(rng, d=3):
    """With rows on both faces of a box that is one step shorter than it."""
    side = round(COUNT ** (1 / d))
    sites = np.indices((side + 1,) * d).reshape(d, -1).T
    return rng.permutation(sites)[:COUNT].astype("float32")


def clusters(rng):
    centres = rng.integers(-4000, 4000, (6, 3)).astype("float32")
    return centres[np.arange(COUNT) % 6] + on_a_grid(rng, COUNT, 3, high=6)


def with_outliers(rng):
    return np.concatenate([[[2**18, 0, 1], [2**18, 1, 1], [3, -(2**17), 3]], lattice(rng)[3:]])


def with_duplicates(rng):
    return lattice(rng)[np.r_[np.zeros(300, int), 300:COUNT]]


# The points, the radius, the box, which of its vectors are periodic, and whether columns serve.
LAYOUTS = {
    "lattice": (lattice, 3, None, False, True),
    "cube": (lattice, 2, 12, True, True),
    "slab": (lattice, 2, 12, (True, False, True), True),
    "skewed": (
        lambda rng: on_a_grid(rng, COUNT, 3, low=-8, high=16),
        27 / 16,
        16 * SKEWED,
        True,
        True,
    ),
    "thinner than the radius": (
        lambda rng: lattice(rng) * [4, 4, 1 / 16],
        2,
        [48, 48, 1.5],
        True,
        True,
    ),
    "flat": (lambda rng: lattice(rng) * [1, 0, 1], 1, None, False, True),
    "outliers": (with_outliers, 2, None, False, True),
    "duplicates": (with_duplicates, 2, None, False, True),
    "clusters": (clusters, 1.25, None, False, False),
    "plane": (functools.partial(lattice, d=2), 5, 42, True, True),
    "line": (functools.partial(lattice, d=1), 9, COUNT, True, True),
}


def near_pairs(queries, points, radius, box, periodic):
    """Rows (i, j, *shift) in order, and their displacements. NaN is near nothing."""
    d = points.shape[1]
    shifts = all_shifts(d, periodic, 4)
    offsets = shifts @ as_matrix(0 if box is None else box, d)
    images = (np.float64(points)[:, None] + offsets).reshape(-1, d)
    low, high = np.nanmin(queries, 0) - radius, np.nanmax(queries, 0) + radius
    (kept,) = np.nonzero(((images >= low) & (images <= high)).all(1))
    found = KDTree(images[kept]).query_ball_point(np.nan_to_num(queries, nan=1e9), 1.01 * radius)
    i = np.repeat(np.arange(len(queries)), [*map(len, found)])
    image = kept[np.concatenate([sorted(own) for own in found]).astype(int)]
    r = images[image] - queries[i]
    near = (r * r).sum(1) <= radius**2
    return np.column_stack([i, image // len(shifts), shifts[image % len(shifts)]])[near], r[near]


def fingerprint(r, own, other):
    """It is not symmetric, and its sums are exact."""
    return 1, other, (own % 3 + 1) * r


def fingerprints(rows, r, n):
    i, j = rows[:, :2].T
    vectors = [np.bincount(i, (i % 3 + 1) * column, n) for column in r.T]
    return np.bincount(i, minlength=n), np.bincount(i, j, n), np.stack(vectors, 1)


def without_self(rows, r):
    others = (rows[:, 0] != rows[:, 1]) | rows[:, 2:].any(1)
    return rows[others], r[others]


def serves(points, radius):
    call = Call(points.dtype).with_attributes(real_words=points.itemsize // 4)
    return bool(search.sort(points, np.full(1, radius, points.dtype), call=call)[0])


@jax.jit(static_argnums=(3,))
def searches(x, radius, box, periodic):
    space = {} if box is None else {"box": box, "periodic": periodic}
    ids = jnp.arange(len(x), dtype=jnp.int32)
    return (
        radius_pairs(x, radius, MOST_PAIRS, **space),
        radius_neighbors(x, x, radius, 5, exclude_self=True, **space),
        radius_reduce(fingerprint, x, x, radius, ids, ids, exclude_self=True, **space),
    )


def assert_found(found, rows, r, n):
    pairs, neighbours, sums = jax.device_get(found)
    assert pairs.count == len(rows)
    assert_equal(np.column_stack(pairs[:3])[: len(rows)], rows)
    assert_equal(sums, fingerprints(rows, r, n))

    counts = np.bincount(rows[:, 0], minlength=n)
    nearest = np.lexsort([(r * r).sum(1), rows[:, 0]])  # It is stable, as ties need.
    listed = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts) < 5
    exist = neighbours.indices < n
    assert_equal(neighbours.counts, counts)
    assert_equal(
        np.c_[neighbours.indices[exist], neighbours.shifts[exist]], rows[nearest][listed, 1:]
    )
    assert_equal(
        neighbours.distances[exist],
        np.linalg.norm(r[nearest][listed], axis=1).astype(neighbours.distances.dtype),
    )


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.halved
def test_every_function_finds_the_pairs_of_brute_force(cpu, rng, name):
    make, radius, box, periodic, by_columns = LAYOUTS[name]
    x = make(rng).astype("float32")
    assert serves(x, radius) == by_columns
    rows, r = once(lambda: without_self(*near_pairs(x, x, radius, box, periodic)))
    assert ((r * r).sum(1) == radius**2).any()
    matrix = None if box is None else np.float32(as_matrix(box, x.shape[1]))
    assert_found(searches(x, np.float32(radius), matrix, periodic), rows, r, COUNT)


def test_float64_tells_apart_what_float32_cannot(cpu, rng):
    x = lattice(rng) + rng.integers(2, size=(COUNT, 3)) * 2.0**-30
    rows, r = once(lambda: without_self(*near_pairs(x, x, 2 + 2.0**-31, 12, True)))
    with jax.enable_x64():
        pairs, _, sums = searches(x, 2 + 2.0**-31, 12.0, True)
    assert_equal(np.column_stack(pairs[:3])[: pairs.count], rows)
    assert_equal(sums, fingerprints(rows, r, COUNT))


@pytest.mark.parametrize("name", ["cube", "clusters"])
def test_other_queries_masks_and_nan(cpu, rng, name):
    make, radius, box, periodic, _ = LAYOUTS[name]
    points = make(rng)
    queries = points[:1000] + on_a_grid(rng, 1000, 3, low=-2, high=2).round()
    points[::17, 1], points[5] = np.nan, np.inf
    where, asked = rng.random(COUNT) < 0.8, rng.random(1000) < 0.8
    shown = (np.where(m[:, None], a, np.nan) for a, m in ((queries, asked), (points, where)))
    rows, r = once(lambda: near_pairs(*shown, radius, box, periodic))
    masks = {"box": box, "where": where, "query_where": asked}
    ids = (np.arange(n, dtype="int32") for n in (1000, COUNT))
    found = radius_reduce(fingerprint, queries, points, radius, *ids, **masks)
    assert_equal(found, fingerprints(rows, r, 1000))
    assert_equal(radius_neighbors(queries, points, radius, 0, **masks).counts, found[0])


@pytest.mark.parametrize("name", ["cube", "clusters"])
def test_extremes_over_many_tiles(cpu, rng, name):
    make, radius, box, periodic, _ = LAYOUTS[name]
    x = make(rng)
    rows, r = once(lambda: without_self(*near_pairs(x, x, radius, box, periodic)))
    values, i = 9 * r[:, 0] - (r * r).sum(1), rows[:, 0]
    reduced = functools.partial(
        radius_reduce, lambda r, *_: 9 * r[0] - r @ r, x, x, radius, exclude_self=True, box=box
    )
    order = np.lexsort([values, i])
    found, first = np.unique(i[order], return_index=True)
    assert_equal(np.asarray(reduced(reduce="argmin"))[found], rows[order[first], 1])
    expected = np.log(np.bincount(i, np.exp(values))[found])
    np.testing.assert_allclose(np.asarray(reduced(reduce="logsumexp"))[found], expected, atol=4e-6)


def test_a_radius_that_takes_in_everything(cpu, rng):
    x, ids = on_a_grid(rng, 700, 3), np.arange(700, dtype="int32")
    rows, r = once(lambda: near_pairs(x, x, 2, None, False))
    assert_equal(radius_reduce(fingerprint, x, x, 2, ids, ids), fingerprints(rows, r, 700))


@pytest.mark.parametrize("make", [clusters, with_outliers])
def test_memory_does_not_depend_on_the_empty_space(rng, make):
    """XLA's share is static, so the handlers' own is what could grow."""
    source = """
        import re, sys, jax, jaxops15, numpy as np
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        count = jax.jit(lambda x: jaxops15.radius_neighbors(x, x, 0.25, 0).counts)
        x = np.float32(np.array(sys.argv[1:], float).reshape(-1, 3))
        count(x % 8).block_until_ready()
        before = peak()
        count(x).block_until_ready()
        print(peak() - before)
    """
    assert int(run_code(source, *make(rng).ravel())) < 8000


@pytest.mark.parametrize("mutual", [False, True])
def test_any_array_in_the_place_of_columns_does_no_harm(cpu, rng, mutual):
    x, radius, call = lattice(rng), np.float32([2]), Call(np.dtype("float32"))
    words = np.array(search.sort(x, radius, call=call.with_attributes(real_words=1)))
    call = call.with_attributes(metric="euclidean", half=False, s=0, k=3, search="within")

    @jax.jit
    def indices(words):
        spoilt = search.Sorted(search.Search.of(x, x, radii=radius).by_tree().space, words, mutual)
        return spoilt.search(kernels.neighbours, *kernels.leaving_out(0), call=call)[1]

    for begin, end in [(1, 8), (8, 34), (64, 4000), (64, len(words))] * 3:
        spoilt = words.copy()
        spoilt[begin:end] = rng.integers(-(2**31), 2**31, end - begin) >> rng.integers(
            32, size=end - begin
        )
        assert indices(spoilt).shape == (COUNT, 3)


def test_a_tree_gives_the_same_bits_by_the_same_way(rng):
    x = lattice(rng) + rng.random((COUNT, 3), "float32")

    def forces(search):
        def energy(x):
            return radius_reduce(lambda r, *_: jnp.exp(-r @ r), x, **search(x), radius=2).sum()

        return jax.jit(jax.grad(energy))(x)

    expected = forces(lambda x: {"points": x, "box": 12})
    assert_equal(forces(lambda x: {"points": build_tree(x, box=12)}), expected)
