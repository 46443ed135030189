"""cdist, pdist and paired_distances in a periodic box."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plugins.sharing import jit_once
from probes import assert_trees_close
from space import SKEWED, assert_equal, distances_to_images

from jaxops15 import cdist, knn, paired_distances, pdist, squareform

SHEARED = np.array([[1, 0, 0], [2, 1, 0], [0, 1, 1]]) @ SKEWED


@pytest.mark.parametrize(
    ("box", "periodic", "p"),
    [
        (np.array([1, 2, 0.5]), [True, False, True], 1),
        (SKEWED, True, np.inf),
        (SKEWED, [True, True, False], 2),
        (SHEARED, True, 2),
    ],
)
@pytest.mark.halved
def test_each_distance_is_to_the_nearest_image(platform, rng, box, periodic, p):
    x, y = (rng.uniform(-0.5, 1, (rows, 3)).astype("float32") for rows in (9, 14))
    options = {"box": np.float32(box), "periodic": periodic}

    def everything(x, y):
        matrices = cdist(x, y, p, **options), squareform(pdist(y, p, **options))
        return *matrices, paired_distances(x, y[:9], p, **options)

    def exact(x, y):
        return (
            distances_to_images(x, y, SKEWED if box is SHEARED else box, periodic, 6, p)[0]
            .min(-1)
            .astype("float32")
        )

    expected = exact(x, y), exact(y, y), np.diag(exact(x, y))
    assert_trees_close(jit_once(everything)(x, y), expected)


def test_it_agrees_with_knn_to_the_bit_and_in_its_derivatives(rng):
    x, y = (rng.uniform(-2, 2, (rows, 3)).astype("float32") for rows in (9, 14))

    def by_matrix(x, y, box):
        return cdist(x, y, box=box).sort()

    def by_search(x, y, box):
        return knn(x, y, 14, box=box).distances

    assert_equal(by_matrix(x, y, 1.5), by_search(x, y, 1.5))
    ours, expected = (
        jax.jit(jax.grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1, 2)))(
            x, y, np.float32(SHEARED)
        )
        for f in (by_matrix, by_search)
    )
    assert_trees_close(ours, expected, 1e-4)


def test_boxes_may_be_mapped_and_a_bad_one_gives_nan():
    x = np.float32([[0, 0], [3, 4]])
    boxes, periodic = np.float32([[4, 4], [4, 0], [4, 0]]), np.array([[1, 1], [1, 0], [1, 1]], bool)
    found = jax.vmap(lambda box, own: pdist(x, 1, box=box, periodic=own))(boxes, periodic)
    assert_equal(found, [[1], [5], [np.nan]])
    assert_equal(jax.grad(lambda x: cdist(x, x, box=3.0)[0, 0])(x), 0)


def test_what_a_box_cannot_do_is_named():
    x = np.ones((2, 9))
    with pytest.raises(ValueError, match="cdist: trees and boxes are for 1 to 8 dimensions"):
        cdist(x, x, box=1.0)
    with pytest.raises(ValueError, match="pdist: a tree or a box needs one of the metrics"):
        pdist(x[:, :3], "cosine", box=1.0)
