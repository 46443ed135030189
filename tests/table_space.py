"""The rows of table.py for trees, indexes, radii and boxes."""

import functools

import formulas
import jax
import jax.numpy as jnp
import numpy as np
from table_row import Op, in_one, positive

import jaxops15
from jaxops15._core.mesh_axes import whole

# Without x64, JAX rounds a Python number to float32, so those of the table are exact in it.
BOX, NEAREST, PAIRS_PER_POINT = 1.875, 4, 32


def shear(xp=jnp):
    """BOX times this is the same lattice. The function of a scatter may close over no array."""
    return xp.eye(3) + 2 * xp.eye(3, k=-1)


def radius_among(points):
    """It takes in about 30 of many points, and never two images of one."""
    return float(np.float32(BOX * min((7 / len(points)) ** (1 / 3), 0.49)))


def nearest_images(x, y):
    """The displacements, their shifts, and whether they are within the radius."""
    ends = y - x[:, None]
    shifts = -jnp.round(ends / BOX)
    ends += shifts * BOX
    return ends, shifts, (ends**2).sum(-1) <= radius_among(y) ** 2


def plain_nearest(x, y):
    return jnp.linalg.norm(nearest_images(x, y)[0], axis=-1).sort()[:, :NEAREST]


def neighbours(x, y):
    found = jaxops15.radius_neighbors(x, y, radius_among(y), NEAREST, box=BOX * shear())
    return jnp.where(found.indices < len(y), found.distances, 0), found.counts


def plain_neighbours(x, y):
    distances = plain_nearest(x, y)
    return jnp.where(distances <= radius_among(y), distances, 0), nearest_images(x, y)[2].sum(1)


def plain_pairs(x):
    _, shifts, near = nearest_images(x, x)
    shifts = (shifts[..., None] * np.linalg.inv(shear(np)).round()[None, None]).sum(-2)
    near &= ~np.eye(len(x), dtype=bool)
    i, j = jnp.nonzero(near, size=PAIRS_PER_POINT * len(x), fill_value=len(x))
    return i, j, shifts.at[i, j].get(mode="fill", fill_value=0), near.sum()


def displacements(x):
    pairs = jaxops15.radius_pairs(x, radius_among(x), PAIRS_PER_POINT * len(x), box=BOX)
    return jaxops15.pair_displacements(x, pairs, box=BOX)


def plain_displacements(x):
    return nearest_images(x, x)[0].at[plain_pairs(x)[:2]].get(mode="fill", fill_value=1)


def spring(r, *_):
    return (r * r).sum(-1)


def plain_springs(x, y):
    ends, _, near = nearest_images(x, y)
    return spring(ends).sum(1, where=near)


def layer(r, *_):
    """It is too large to be compiled."""
    angles = jnp.arange(64, dtype=r.dtype)
    return jnp.tanh(jnp.sin(r @ r + angles) @ jnp.cos(angles[:, None] * angles[None]) / 8).mean()


def by_blocks(x, y):
    """Each reducer has a target, but their derivatives are all sums."""

    def reduced(way, x, y):
        return jaxops15.radius_reduce(layer, x, y, radius_among(y), reduce=way, box=BOX)

    logsumexp, most = (reduced(way, *jax.lax.stop_gradient((x, y))) for way in ("logsumexp", "max"))
    return reduced("sum", x, y) + jnp.exp(logsumexp) + jnp.maximum(most, -1)


def plain_blocks(x, y):
    ends, _, near = nearest_images(x, y)
    values = jax.vmap(jax.vmap(layer))(ends)
    others = jnp.exp(values).sum(1, where=near) + values.max(1, where=near, initial=-1)
    return values.sum(1, where=near) + jax.lax.stop_gradient(others)


def chosen(x, y):
    """Two segments with two bases of one lattice, a radius for each row, and an exclusion."""
    rows, columns = jnp.arange(len(x)), jnp.arange(len(y))
    options = {"segment_ids": (rows % 2, columns % 2), "exclude": rows[:, None] % len(y)}
    radii = ((1 + own % 3).astype(x.dtype) * (radius_among(y) / 8) for own in (rows, columns))
    return options, dict(zip(("radius", "point_radius"), radii, strict=True))


def choices(x, y):
    """It has every target's operands for them."""
    options, radii = chosen(x, y)
    box = BOX * jnp.stack([jnp.eye(3), shear()]).astype(x.dtype)
    own = {"segment_ids": options["segment_ids"][0], "box": box}
    results = (
        jaxops15.radius_reduce(layer, x, y, box=box, **radii, **options),
        jaxops15.radius_pairs(x, radius_among(x), PAIRS_PER_POINT * len(x), **own).j,
        jaxops15.knn(x, y, 1, method="brute", **options).distances,
        jaxops15.kernel_matmul(x, y, y, metric="euclidean", **options),
        jaxops15.kernel_matmul(*jax.lax.stop_gradient((x, y)), y, metric="euclidean", **options),
    )
    return tuple(map(whole, results))  # As a list of pairs is, so that they can be joined.


def plain_choices(x, y):
    options, radii = chosen(x, y)
    (ids, point_ids), ends = options["segment_ids"], nearest_images(x, y)[0]
    counts = (ids[:, None] == point_ids) & (options["exclude"] != jnp.arange(len(y)))
    near = jnp.linalg.norm(ends, axis=-1) <= radii["radius"][:, None] + radii["point_radius"]
    pairs = nearest_images(x, x)[2] & (ids[:, None] == ids) & ~np.eye(len(x), dtype=bool)
    squares = spring(y - x[:, None])
    weights = jnp.where(counts, jnp.exp(-jnp.sqrt(squares)), 0)
    return (
        jax.vmap(jax.vmap(layer))(ends).sum(1, where=counts & near),
        jnp.nonzero(pairs, size=PAIRS_PER_POINT * len(x), fill_value=len(x))[1],
        jnp.sqrt(jnp.where(counts, squares, np.inf).min(1)),
        jnp.matmul(weights, y, precision="highest"),
        jnp.matmul(jax.lax.stop_gradient(weights), y, precision="highest"),
    )


def edges_among(points):
    return jnp.arange(4) * (radius_among(points) / 4) + radius_among(points) / 4


def histogram(x, y, w, v):
    """Per query, since the tests take its sine."""
    return jaxops15.pair_histogram(x, y, edges_among(y), weights=(w, v), box=BOX) / len(x)


def dense_histogram(x, y, w, v):
    """With too many dimensions for a tree."""
    x, y = (jnp.pad(a, ((0, 0), (0, 6))) for a in (x, y))
    return jaxops15.pair_histogram(x, y, edges_among(y), weights=(w, v)) / len(x)


def plain_histogram(x, y, w, v, periodic=True):
    ends = nearest_images(x, y)[0] if periodic else y - x[:, None]
    distances = jnp.linalg.norm(jax.lax.stop_gradient(ends), axis=-1)
    return jnp.histogram(distances, edges_among(y), weights=jnp.outer(w, v))[0] / len(x)


def plain_components(x):
    near = spring(nearest_images(x, x)[0]) <= (0.75 * radius_among(x)) ** 2
    labels = jnp.arange(len(x))
    for _ in range(len(x)):
        labels = jnp.where(near, labels, len(x)).min(1)
    return labels


def plain_farthest(x):
    squares, chosen = spring(nearest_images(x, x)[0]), [0]
    for _ in range(NEAREST - 1):
        chosen.append(squares[jnp.array(chosen)].min(0).argmax())
    return jnp.array(chosen)


def by_index(x, y):
    return jaxops15.knn(x, jaxops15.build_index(y, metric="cosine"), 3).distances


def plain_by_index(x, y):
    return (
        formulas.nearest(*(a / jnp.linalg.norm(a, axis=-1, keepdims=True) for a in (x, y)), 3) ** 2
        / 2
    )


SPACE = [
    Op("build_index", by_index, positive(queries="nk", points="mk"), plain_by_index),
    Op(
        "build_tree",
        lambda x, y: jaxops15.knn(x, jaxops15.build_tree(y, box=BOX), NEAREST).distances,
        positive(queries="n3", points="m3"),
        plain_nearest,
    ),
    Op(
        "radius_neighbors",
        neighbours,
        positive(queries="n3", points="m3"),
        in_one(plain_neighbours),
        joins=True,
    ),
    Op(
        "radius_pairs",
        lambda x: jaxops15.radius_pairs(
            x, radius_among(x), PAIRS_PER_POINT * len(x), box=BOX * shear()
        ),
        positive(points="n3"),
        in_one(plain_pairs),
        joins=True,
    ),
    Op("pair_displacements", displacements, positive(points="n3"), plain_displacements),
    Op(
        "radius_reduce",
        lambda x, y: jaxops15.radius_reduce(spring, x, y, radius_among(y), box=BOX),
        positive(queries="n3", points="m3"),
        plain_springs,
    ),
    Op("radius_reduce by blocks", by_blocks, positive(queries="n3", points="m3"), plain_blocks),
    Op(
        "pair_histogram",
        histogram,
        positive(queries="n3", points="m3", for_queries="n", for_points="m"),
        plain_histogram,
    ),
    Op(
        "pair_histogram of all pairs",
        dense_histogram,
        positive(queries="n3", points="m3", for_queries="n", for_points="m"),
        functools.partial(plain_histogram, periodic=False),
    ),
    Op(
        "radius_components",
        lambda x: jaxops15.radius_components(x, 0.75 * radius_among(x), box=BOX),
        positive(points="n3"),
        in_one(plain_components),
        joins=True,
    ),
    Op(
        "farthest_points",
        lambda x: jaxops15.farthest_points(x, NEAREST, box=BOX),
        positive(points="n3"),
        in_one(plain_farthest),
        joins=True,
    ),
    Op("choices", choices, positive(queries="n3", points="m3"), in_one(plain_choices), joins=True),
]
