"""The families of trees, radii, boxes and segments."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops15
from jaxops15._check.comparison import Family
from jaxops15._check.samples import COMPARED_ROWS, matrix, nearest_images, on_a_grid, some


def families(rng: np.random.Generator, rows: int) -> Iterator[Family]:
    x = [on_a_grid(rng, rows)]
    yield Family(
        "knn by a tree, in a box",
        1e-6,
        x,
        lambda x: some(jaxops15.knn(x, x, 9, box=1.0).distances),
        lambda x: np.sort(matrix(x, x, nearest_images))[:, :9],
    )

    yield Family(
        "radius_neighbors, by a tree that is kept",
        0,
        x,
        lambda x: some(
            jaxops15.radius_neighbors(x, jaxops15.build_tree(x, box=1.0), 0.2, 0).counts
        ),
        lambda x: (matrix(x, x, nearest_images) <= 0.2).sum(1),
    )

    def listed(x: Array) -> Array:
        i, j, _, _ = jaxops15.radius_pairs(x, 0.2, rows * rows // 16, box=1.0)
        return some(jnp.zeros(rows + 1, jnp.int32).at[i].add(j)[:-1] + jnp.arange(rows))

    yield Family(
        "radius_pairs",
        0,
        x,
        listed,
        lambda x: (matrix(x, x, nearest_images) <= 0.2) @ np.arange(rows),
    )

    edges = np.float32([0, 0.05, 0.125, 0.2])
    yield Family(
        "pair_histogram",
        0,
        x,
        lambda x: jaxops15.pair_histogram(some(x), x, edges, box=1.0),
        lambda x: np.histogram(matrix(x, x, nearest_images), edges)[0],
    )

    # Points are connected just if they are in the same one of 8 cubes.
    yield Family(
        "radius_components",
        0,
        x,
        lambda x: some(jaxops15.radius_components(x + 8 * jnp.round(x), 1.0)),
        lambda x: (matrix(x.round(), x.round()) == 0).argmax(1),
    )

    def exactly_farthest(x: np.ndarray) -> np.ndarray:
        gaps, chosen = np.full(rows, np.inf), [0]
        while len(chosen) < COMPARED_ROWS:
            gaps = np.minimum(gaps, nearest_images(x[chosen[-1]], x))
            chosen.append(int(gaps.argmax()))
        return np.array(chosen)

    yield Family(
        "farthest_points",
        0,
        x,
        lambda x: jaxops15.farthest_points(x, COMPARED_ROWS, box=1.0),
        exactly_farthest,
    )

    ids = np.arange(rows, dtype=np.int32) % 3
    radii, boxes = np.float32(0.101 + 0.0251 * (np.arange(rows) % 4)), np.float32([np.eye(3)] * 3)

    def by_segments(x: Array) -> Array:
        options: dict[str, Any] = {"box": boxes, "segment_ids": ids}
        pairs = jaxops15.radius_pairs(x, radii, rows * rows // 16, point_radius=radii, **options)
        squares = (jaxops15.pair_displacements(x, pairs, **options) ** 2).sum(1)
        return some(jax.ops.segment_sum(squares, pairs.i, rows))

    def exactly_by_segments(x: np.ndarray) -> np.ndarray:
        distances = matrix(x, x, nearest_images)
        near = (some(ids)[:, None] == ids) & (distances <= some(radii)[:, None] + radii)
        return (distances**2).sum(1, where=near)

    yield Family(
        "pair_displacements, of segments and radii", 1e-6, x, by_segments, exactly_by_segments
    )
