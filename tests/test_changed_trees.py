"""A tree whose leaves have been changed searches the points that it now has."""

import dataclasses
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import assert_trees_close, kernels_in
from space import SKEWED, assert_equal, on_a_grid

from jaxops15 import build_tree, knn, radius_neighbors, radius_pairs, radius_reduce

SHEARED = np.float32([[1, 0, 0], [3, 1, 0], [0, -2, 1]] @ SKEWED)
WHERE = np.arange(40) % 7 > 0


def with_points(tree, points):
    """As `equinox.tree_at` or an optimiser would, past `dataclasses.replace`."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([points, *leaves[1:]])


def floats_mapped(function, tree):
    return jax.tree.map(lambda a: function(a) if a.dtype == "float32" else a, tree)


def nearest(queries, tree):
    return knn(queries, tree, 3)


@pytest.mark.parametrize("box", [None, SHEARED], ids=np.ndim)
def test_new_points_are_searched(rng, box):
    old, new = on_a_grid(rng, 2, 40, 3, low=-1)
    tree, traced = build_tree(old, box=box, where=WHERE), jax.jit(nearest)
    one_moved = np.where(np.arange(40)[:, None] == 5, new, old)
    for points in (new, one_moved, old):
        expected = nearest(new, build_tree(points, box=box, where=WHERE))
        assert_equal(nearest(new, dataclasses.replace(tree, points=points)), expected)
        assert_equal(nearest(new, with_points(tree, jnp.asarray(points))), expected)
        assert_equal(traced(new, with_points(tree, points)), expected)


@pytest.mark.parametrize("box", [None, SHEARED], ids=np.ndim)
def test_a_tree_may_be_mapped_by_any_function(rng, box):
    x = on_a_grid(rng, 40, 3, low=-1)
    tree, traced = build_tree(x, box=box, where=WHERE), jax.jit(nearest)
    for function in (operator.neg, lambda a: 2 * a, lambda a: a + 0.25, lambda a: a * abs(a)):
        changed = floats_mapped(function, jax.device_get(tree))
        fresh = build_tree(function(x), box=None if box is None else function(box), where=WHERE)
        assert_equal(traced(x, changed), nearest(x, fresh))


@pytest.mark.parametrize(
    "change",
    [with_points, lambda t, x: dataclasses.replace(t, points=x)],
    ids=["leaves", "replace"],
)
def test_every_function_and_its_gradient_under_vmap(platform, rng, change):
    old, new = on_a_grid(rng, 2, 40, 3, low=-1)

    def run(make, points):
        def total(points):
            tree = make(points)
            listed = radius_neighbors(new, tree, 0.5, 3)
            pulls = radius_reduce(lambda r, *_: r @ r, new, tree, 0.5)
            lists = nearest(new, tree), listed, radius_pairs(tree, 0.25, 300)
            return pulls.sum() + lists[0].distances.sum(), lists

        return jax.jit(jax.vmap(jax.grad(total, has_aux=True)))(points)

    tree, both = build_tree(old, box=SHEARED, where=WHERE), np.stack([old, new])
    found = run(lambda x: change(tree, x), both)
    expected = run(lambda x: build_tree(x, box=SHEARED, where=WHERE), both)
    assert_equal(found[1], expected[1])
    assert_trees_close(found[0], expected[0])


def test_few_queries_notice_a_change_to_a_large_tree(rng):
    x = rng.uniform(size=(50_000, 3)).astype("float32")
    tree, one_moved = build_tree(x), jnp.asarray(x).at[77].set(9)
    for changed in (with_points(tree, one_moved), dataclasses.replace(tree, points=one_moved)):
        assert nearest(one_moved[77:78], changed).indices[0, 0] == 77
    assert_equal(jax.jit(nearest)(x[:1], with_points(tree, 1 - x)), nearest(x[:1], 1 - x))


def test_new_points_may_have_another_shape_or_dtype(rng):
    x = on_a_grid(rng, 40, 3)
    tree = build_tree(x, box=1.0)
    for points in (x[:9], np.stack([x, -x]), x.astype("float16")):
        expected = knn(x, points, 3, box=1.0)
        assert_equal(nearest(x, dataclasses.replace(tree, points=points)), expected)
        assert_equal(nearest(x, with_points(tree, points)), expected)


def test_what_cannot_be_mended_is_named(rng):
    x = on_a_grid(rng, 40, 3)
    tree = build_tree(x, where=WHERE)
    with pytest.raises(TypeError, match=r"knn: .* use dataclasses.replace"):
        nearest(x, jax.tree.map(lambda a: 2 * np.asarray(a), tree))
    with pytest.raises(ValueError, match=r"shape \(9, 3\).* Call build_tree"):
        dataclasses.replace(tree, points=x[:9])


def test_a_tree_from_build_tree_is_not_checked_and_a_tree_of_axes_is_not_built(rng):
    x = on_a_grid(rng, 40, 3)
    tree = build_tree(x, where=WHERE)
    assert kernels_in(lambda x: nearest(x, tree), x) == ["tree_neighbours"]
    assert dataclasses.replace(jax.tree.map(lambda _: None, tree), points=0).points == 0
