"""Random calls with segments, radii and exclusions, and which pairs they mean, in NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from plugins.sharing import jit_once
from space import all_shifts

SEGMENTS = 5
# Of a molecule, a wire, a slab and two crystals.
PERIODIC = np.array([[0, 0, 0], [0, 0, 1], [1, 1, 0], [1, 1, 1], [1, 1, 1]], bool)


@dataclasses.dataclass(frozen=True)
class Scene:
    """`options` are the keywords of a search, and `queries` is `points` if they are one array."""

    queries: np.ndarray
    points: np.ndarray
    radius: np.ndarray
    options: dict

    def without(self, *names):
        return {k: a for k, a in self.options.items() if k not in names}

    @property
    def ids(self):
        ids = self.options.get("segment_ids")
        if ids is None:
            return np.zeros(len(self.queries), int), np.zeros(len(self.points), int)
        return ids if isinstance(ids, tuple) else (ids, ids)

    def lattices(self, box):
        """Each query's."""
        d, xp = self.points.shape[1], np if box is None else box.__array_namespace__()
        if box is None:
            return np.zeros((len(self.queries), d, d))
        vectors = xp.where(np.asarray(self.options.get("periodic", [True]))[..., None], box, 0)
        return xp.broadcast_to(vectors, (SEGMENTS, d, d))[np.maximum(self.ids[0], 0) % SEGMENTS]

    @functools.cached_property
    def images(self):
        """The distances (n, m, images), with inf for pairs that do not count, and the shifts."""
        (n, d), m, box = self.queries.shape, len(self.points), self.options.get("box")
        shifts, vectors = all_shifts(d, box is not None, 5), np.float64(self.lattices(box))
        ends = np.float64(self.points)[:, None] - self.queries[:, None, None]
        distances = np.linalg.norm(ends + (shifts @ vectors)[:, None], axis=-1)
        exists = (vectors.any(-1)[:, None] | (shifts == 0)).all(-1)
        meets = (self.ids[0][:, None] == self.ids[1]) & (self.ids[1] >= 0)
        meets &= self.options.get("where", True)
        distances = np.where(meets[..., None] & exists[:, None], distances, np.inf)
        return distances.reshape(n, m, -1), shifts

    @property
    def excluded(self):
        """(n, m)."""
        exclude = self.options.get("exclude", np.full((len(self.queries), 1), -1))
        return (exclude[:, :, None] == np.arange(len(self.points))).any(1)

    def nearest(self, exclude_self=False):
        """The distances (n, m) to the nearest images."""
        own = np.eye(*self.excluded.shape, dtype=bool) & exclude_self
        return np.where(self.excluded | own, np.inf, self.images[0].min(-1))

    def edges(self, exclude_self=False):
        """Rows (i, j, *shift) in ascending order, and their distances."""
        distances, shifts = self.images
        radii = np.reshape(self.radius, (-1, 1)) + self.options.get("point_radius", 0)
        near = distances <= radii[..., None]
        near &= ~(self.excluded[..., None] & (distances == distances.min(-1, keepdims=True)))
        near &= ~(np.eye(*near.shape[:2], dtype=bool)[..., None] & ~shifts.any(-1) & exclude_self)
        i, j, image = np.nonzero(near)
        return np.column_stack([i, j, shifts[image]]), distances[near]

    def over_edges(self, f, queries, points, box, y, exclude_self, reduce=jax.ops.segment_sum):
        """radius_reduce in plain JAX."""
        rows, _ = self.edges(exclude_self)
        i, j = rows[:, :2].T
        offsets = (rows[:, 2:, None] * jnp.asarray(self.lattices(box))[i]).sum(1)
        values = jax.vmap(f, (0, None, 0))(points[j] - queries[i] + offsets, None, y[j])
        return reduce(values, i, len(queries))


def scene(rng, features, n=70, m=90, d=3, radius=0.45):
    """`features` are words. Padding and masked points hold NaN, and "alone" has one segment."""
    features = features.split()
    n = m if "mutual" in features else n

    def side(rows):
        ids = rng.choice(np.arange(-1, SEGMENTS), rows, p=[0.1, 0.45, 0.02, 0.13, 0.2, 0.1])
        ids = np.where((ids >= 0) & ("alone" in features), SEGMENTS - 1, ids)
        positions = rng.uniform(-0.4, 1.3, (rows, d)).astype("float32")
        positions[:, 2:] /= 8 if d > 8 else 1  # So that some pairs are near.
        if "segments" in features or "boxes" in features:
            positions[ids < 0] = np.nan
        return positions, ids, np.float32(radius * 30 ** -(rng.uniform(size=rows) ** 2))

    points, point_ids, point_radii = side(m)
    queries, ids, radii = (points, point_ids, point_radii) if "mutual" in features else side(n)
    options = {}
    if "segments" in features or "boxes" in features:
        options["segment_ids"] = ids if "mutual" in features else (ids, point_ids)
    if "box" in features or "boxes" in features:
        boxes = np.float32(np.eye(d) * 0.8 + rng.uniform(-0.15, 0.15, (SEGMENTS, d, d)))
        boxes[-1, 1] += boxes[-1, 0]
        boxes[~PERIODIC] = 0
        options |= (
            {"box": boxes, "periodic": PERIODIC} if "boxes" in features else {"box": boxes[-1]}
        )
    if "spheres" in features:
        options["point_radius"] = point_radii
    if "where" in features:
        options["where"] = rng.uniform(size=m) < 0.8
        points[~options["where"]] += 0 if "mutual" in features else np.nan
    found = Scene(queries, points, radii if "radii" in features else np.float32(radius), options)
    if "exclude" in features:
        exclude = np.argsort(found.nearest(), axis=1)[:, rng.integers(0, 4, 3)]
        exclude[::5, 0], exclude[::7, 1] = -1, m
        found = dataclasses.replace(found, options=options | {"exclude": exclude})
    return found


def traced(call, given):
    """`call(queries, points, radius, **options)`, in which equal arrays are still one object."""
    leaves, layout = jax.tree.flatten((given.queries, given.points, given.radius, given.options))
    arrays = {id(a): a for a in leaves}
    places = [[*arrays].index(id(a)) for a in leaves]

    def function(*own):
        *args, options = jax.tree.unflatten(layout, [own[i] for i in places])
        return call(*args, **options)

    return jit_once(function)(*arrays.values())
