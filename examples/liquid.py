"""Melts a Lennard-Jones crystal, with forces from `jax.grad` and no neighbour list.

python examples/liquid.py [--cells 10] [--frames 100] [--picture liquid.png]
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from tqdm import trange

import jaxops15

DENSITY, TEMPERATURE, CUTOFF = 0.8442, 1.8, 2.5
STEP, STEPS_PER_FRAME = 0.004, 100
BINS = np.linspace(0, 4, 81)


def lennard_jones(r: Array) -> Array:
    return 4 * (r**-12 - r**-6)


def pair_energy(displacement: Array, *_: None) -> Array:
    """Half of it, since each pair counts twice. It and its force are shifted to 0 at the cutoff."""
    r = jnp.linalg.norm(displacement)
    value, slope = jax.value_and_grad(lennard_jones)(CUTOFF)
    return (lennard_jones(r) - value - slope * (r - CUTOFF)) / 2


def potential(x: Array, box: float) -> Array:
    return jaxops15.radius_reduce(pair_energy, x, x, CUTOFF, exclude_self=True, box=box).sum()


@jax.jit
def advance(x: Array, v: Array, box: float) -> tuple[Array, Array, Array]:
    """One frame of Verlet's steps, and then the potential and the kinetic energy of an atom."""

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        x, v = state
        x += STEP / 2 * v
        v -= STEP * jax.grad(potential)(x, box)
        return (x + STEP / 2 * v, v), None

    (x, v), _ = jax.lax.scan(step, (x, v), length=STEPS_PER_FRAME)
    return x, v, jnp.stack([potential(x, box), (v * v).sum() / 2]) / len(x)


@jax.jit
def pair_distribution(x: Array, box: float) -> Array:
    """How much more often than in a gas two atoms are at each distance."""
    counts = jaxops15.pair_histogram(x, x, BINS, exclude_self=True, box=box)
    return counts / (len(x) * DENSITY * np.diff(4 / 3 * np.pi * BINS**3))


def crystal(cells: int) -> tuple[Array, float]:
    """Face-centred and cubic."""
    corners = np.indices((cells,) * 3).reshape(3, -1).T
    sites = (corners[:, None] + np.r_[np.zeros((1, 3)), (1 - np.eye(3)) / 2]).reshape(-1, 3)
    box = (len(sites) / DENSITY) ** (1 / 3)
    return jnp.asarray(sites * box / cells), box


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", type=int, default=10, help="along each side, of four atoms each")
    parser.add_argument("--frames", type=int, default=100, help=f"of {STEPS_PER_FRAME} steps")
    parser.add_argument("--picture", default="liquid.png")
    options = parser.parse_args()

    x, box = crystal(options.cells)
    v = TEMPERATURE**0.5 * jax.random.normal(jax.random.key(0), x.shape)
    history, distributions, seconds = [], [], []
    for frame in (progress := trange(options.frames, desc=f"{len(x)} atoms")):
        start = time.perf_counter()
        x, v, energies = jax.block_until_ready(advance(x, v, box))
        seconds.append(time.perf_counter() - start)
        history.append(energies)
        progress.set_postfix(energy=f"{energies.sum():.4f}", refresh=False)
        if 2 * frame >= options.frames - 1:
            distributions.append(pair_distribution(x, box))

    energies, distribution = np.array(history), np.mean(distributions, 0)
    distances, totals = (BINS[1:] + BINS[:-1]) / 2, energies.sum(1)
    print(f"{len(x) * STEPS_PER_FRAME / np.median(seconds) / 1e6:.1f} million atom-steps a second")
    steps = STEPS_PER_FRAME * options.frames
    print(f"over {steps:,} steps, the energy per atom varied by {np.ptp(totals):.1e}")
    print(f"the pair distribution peaks at {distances[distribution.argmax()]:.2f}")
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    times = STEP * STEPS_PER_FRAME * np.arange(1, options.frames + 1)
    left.plot(times, np.c_[energies, totals], label=["potential", "kinetic", "total"])
    left.set(xlabel="time", ylabel="energy per atom")
    left.legend(frameon=False)
    right.plot(distances, distribution)
    right.set(xlabel="distance", ylabel="pair distribution")
    figure.savefig(options.picture, dpi=100)
    print(f"saved {options.picture}")


if __name__ == "__main__":
    main()
