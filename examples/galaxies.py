"""Measures the correlation function of a clustered cloud, and finds its friends-of-friends groups.

The points are the stops of random walks whose steps have a power law, which is Mandelbrot's model
of galaxies. Its correlation function is known to fall as r to the power DIMENSION - 3.

    python examples/galaxies.py [--points 200000] [--picture galaxies.png]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import jaxops15

DIMENSION, SHORTEST_STEP, WALKS = 1.2, 2e-4, 20
EDGES = np.geomspace(1e-3, 0.05, 15)
LINKING, LEAST_GROUP = 0.2, 20  # In mean spacings, and in points.


def random_walks(count: int) -> Array:
    """In a periodic box of length 1."""
    rng, shape = np.random.default_rng(0), (WALKS, count // WALKS)
    steps = rng.normal(size=(*shape, 3))
    lengths = SHORTEST_STEP * (1 + rng.pareto(DIMENSION, shape))
    steps *= (lengths / np.linalg.norm(steps, axis=-1))[..., None]
    return jnp.asarray((rng.random((WALKS, 1, 3)) + steps.cumsum(1)).reshape(-1, 3) % 1)


@jax.jit
def correlation(x: Array) -> Array:
    """How many more pairs there are at each distance than among uniform points, as a share."""
    pairs = jaxops15.pair_histogram(x, x, EDGES, exclude_self=True, box=1.0)
    return pairs / (len(x) * (len(x) - 1.0) * np.diff(4 / 3 * np.pi * EDGES**3)) - 1


@jax.jit
def groups(x: Array) -> tuple[Array, Array]:
    """Each point's label, and the size of the group that has each label."""
    labels = jaxops15.radius_components(x, LINKING / len(x) ** (1 / 3), box=1.0)
    return labels, jnp.bincount(labels, length=len(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=int, default=200_000)
    parser.add_argument("--picture", default="galaxies.png")
    options = parser.parse_args()

    x = random_walks(options.points)
    x, excess, (labels, sizes) = jax.device_get((x, correlation(x), groups(x)))
    distances = np.sqrt(EDGES[1:] * EDGES[:-1])
    slope = np.polyfit(np.log(distances), np.log(excess), 1)[0]
    print(f"the correlation falls as r^{slope:.2f}, and in theory as r^{DIMENSION - 3:.2f}")
    large = np.sort(sizes[sizes >= LEAST_GROUP])
    print(f"{len(large)} groups have {LEAST_GROUP} points or more, and the largest has {large[-1]}")

    figure = Figure(figsize=(12, 4), layout="constrained")
    cloud, left, right = figure.subplots(1, 3)
    is_shown, is_grouped = x[:, 2] < 0.3, sizes[labels] >= LEAST_GROUP
    cloud.scatter(*x[is_shown & ~is_grouped, :2].T, 1, "lightgray", linewidths=0)
    members = is_shown & is_grouped
    cloud.scatter(*x[members, :2].T, 1, labels[members] % 10, cmap="tab10", linewidths=0)
    cloud.set(aspect="equal", title="Groups in a slab of the box")
    left.loglog(distances, excess, "o", label="measured")
    theory = distances ** (DIMENSION - 3)
    left.loglog(distances, theory * np.median(excess / theory), label="the slope in theory")
    left.set(xlabel="distance", title="Correlation function")
    left.legend(frameon=False)
    right.loglog(large, np.arange(len(large), 0, -1))
    right.set(xlabel="points", title="Groups of at least this size")
    figure.savefig(options.picture, dpi=100)
    print(f"saved {options.picture}")


if __name__ == "__main__":
    main()
