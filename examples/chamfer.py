"""Fits a batch of point clouds to outlines of different sizes, by Chamfer distance.

The clouds are padded to one length with NaN. Masks keep that out of the search and the gradient.

    python examples/chamfer.py [--steps 300] [--picture chamfer.png]
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure
from tqdm import trange

import jaxops15

OPTIMIZER = optax.adam(0.02)


class Clouds(NamedTuple):
    points: Array  # (clouds, most points, 2)
    is_real: Array  # (clouds, most points)


def padded(clouds: list[np.ndarray]) -> Clouds:
    points = np.full((len(clouds), max(map(len, clouds)), 2), np.nan)
    for row, cloud in zip(points, clouds, strict=True):
        row[: len(cloud)] = cloud
    return Clouds(jnp.asarray(points), jnp.isfinite(points[..., 0]))


def outline(petals: int, count: int) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    radii = 1 + 0.35 * np.cos(petals * angles)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], -1)


def mean_gap(a: Clouds, b: Clouds) -> Array:
    """For each pair of clouds, the mean squared distance from a point of `a` to `b`."""
    nearest = jaxops15.knn(
        a.points, b.points, 1, query_where=a.is_real, where=b.is_real, metric="sqeuclidean"
    )
    return nearest.distances[..., 0].mean(-1, where=a.is_real)


@jax.jit
def step(fit: Clouds, state: optax.OptState, goal: Clouds) -> tuple[Clouds, optax.OptState, Array]:
    def loss(points: Array) -> tuple[Array, Array]:
        moved = fit._replace(points=points)
        chamfer = mean_gap(moved, goal) + mean_gap(goal, moved)
        return chamfer.sum(), chamfer

    gradient, chamfer = jax.grad(loss, has_aux=True)(fit.points)
    update, state = OPTIMIZER.update(gradient, state)
    return fit._replace(points=fit.points + update), state, chamfer


def draw(start: Clouds, fit: Clouds, goal: Clouds, losses: np.ndarray, path: str) -> None:
    figure = Figure(figsize=(15, 3.4), layout="constrained")
    curve, *panels = figure.subplots(1, 1 + len(goal.points))
    curve.semilogy(losses)
    curve.set(xlabel="step", ylabel="Chamfer distance")
    for i, panel in enumerate(panels):
        panel.plot(*goal.points[i].T, color="black", linewidth=0.5)
        panel.scatter(*start.points[i].T, 2, "lightgrey")
        panel.scatter(*fit.points[i].T, 5, f"C{i}")
        title = f"{fit.is_real[i].sum()} points onto {goal.is_real[i].sum()}"
        panel.set(title=title, aspect="equal", xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--picture", default="chamfer.png")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    goal = padded([outline(petals, 150 * petals) for petals in (2, 3, 5, 8)])
    fit = start = padded([0.6 * rng.normal(size=(count, 2)) for count in (400, 500, 700, 1000)])
    state, losses = OPTIMIZER.init(fit.points), []
    for _ in (progress := trange(options.steps, desc="fitting")):
        fit, state, chamfer = step(fit, state, goal)
        losses.append(np.asarray(chamfer))
        progress.set_postfix(chamfer=f"{losses[-1].mean():.5f}", refresh=False)

    print(f"mean Chamfer distance: from {losses[0].mean():.5f} to {losses[-1].mean():.5f}")
    draw(start, fit, goal, np.array(losses), options.picture)
    print(f"saved {options.picture}")


if __name__ == "__main__":
    main()
