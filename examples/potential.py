"""Trains a message-passing potential on molecules and crystals in one batch, and runs dynamics.

python examples/potential.py [--steps 1000] [--picture potential.png]

The labels are from a classical many-body potential for copper and gold, with the parameters of
Cleri and Rosato, Phys. Rev. B 48, 22 (1993). Lengths are in Å and energies in eV.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure
from tqdm import trange

import jaxops15

CUTOFF, RADIAL, WIDTH, LAYERS = 4.5, 12, 16, 2
STRUCTURES, ATOMS = 8, 256  # A batch has room for so many.
MASSES, TIME_STEP = np.array([63.5, 197.0]), 0.3  # The second is about 3 fs.
# For each species: the repulsion's strength and decay, the attraction's, and the bond's length.
GUPTA = np.array([[0.0855, 10.960, 1.224, 2.278, 2.556], [0.2061, 10.229, 1.790, 4.036, 2.884]])


class Atoms(NamedTuple):
    """Any number of structures. A molecule's box is zero, and padding is in segment -1."""

    positions: Any
    species: Any
    segments: Any
    box: Any
    periodic: Any

    def reduce(self, f: Callable[..., Any], x: Any, y: Any) -> Any:
        """For each atom, the sum of `f` over its neighbours in its own structure."""
        cells = {"segment_ids": self.segments, "box": self.box, "periodic": self.periodic}
        at = self.positions
        return jaxops15.radius_reduce(f, at, at, CUTOFF, x, y, exclude_self=True, **cells)


Potential = Callable[[Atoms], Array]  # It gives each atom's energy.


def fading(r: Array) -> Array:
    return (1 - (r / CUTOFF) ** 4) ** 2


def classical(atoms: Atoms) -> Array:
    def bond(displacement: Array, own: Array, other: Array) -> tuple[Array, Array]:
        r, (a, p, xi, q, length) = jnp.linalg.norm(displacement), (own + other) / 2
        strain = r / length - 1
        return a * jnp.exp(-p * strain) * fading(r), xi**2 * jnp.exp(-2 * q * strain) * fading(r)

    parameters = jnp.asarray(GUPTA)[atoms.species]
    repulsion, density = atoms.reduce(bond, parameters, parameters)
    return repulsion - jnp.sqrt(density + 1e-6)


def network(weights: dict, atoms: Atoms) -> Array:
    def message(filters: Array, displacement: Array, _: None, features: Array) -> Array:
        r = jnp.linalg.norm(displacement)
        basis = jnp.exp(-6 * (r - jnp.linspace(1.8, CUTOFF, RADIAL)) ** 2)
        return features * (basis @ filters) * fading(r)

    features = weights["species"][atoms.species]
    for filters, inner, outer in weights["layers"]:
        received = atoms.reduce(functools.partial(message, filters), None, features)
        features += jax.nn.silu(jnp.concatenate([features, received], 1) @ inner) @ outer
    return features @ weights["energy"]


def initial_weights(rng: np.random.Generator) -> dict:
    def dense(*shape: int) -> np.ndarray:
        return np.float32(rng.normal(size=shape) / (2 * shape[0]) ** 0.5)

    shapes = (RADIAL, WIDTH), (2 * WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH)
    layers = [[dense(*shape) for shape in shapes] for _ in range(LAYERS)]
    return {"species": dense(2, WIDTH), "layers": layers, "energy": dense(WIDTH)}


@functools.partial(jax.jit, static_argnums=0)
def label(potential: Potential, atoms: Atoms) -> tuple[Array, Array]:
    return energies_and_forces(potential, atoms)


def energies_and_forces(potential: Potential, atoms: Atoms) -> tuple[Array, Array]:
    """Of each structure, and on each atom."""

    def total(positions: Array) -> tuple[Array, Array]:
        each = potential(atoms._replace(positions=positions))
        energies = jax.ops.segment_sum(each, atoms.segments, STRUCTURES)
        return energies.sum(), energies

    gradient, energies = jax.grad(total, has_aux=True)(atoms.positions)
    return energies, -gradient


def structure(rng: np.random.Generator, directions: int) -> Atoms:
    """A shaken piece of an alloy that repeats in so many directions."""
    gold, cells = rng.uniform(), rng.integers(1, 3, 3) if directions else np.full(3, 2)
    corners = np.indices([*cells]).reshape(3, -1).T
    sites = (corners[:, None] + np.r_[np.zeros((1, 3)), (1 - np.eye(3)) / 2]).reshape(-1, 3)
    if not directions:
        sites = sites[np.linalg.norm(sites - 0.6, axis=1).argsort()[: rng.integers(2, 25)]]
    axes = (3.55 + 0.5 * gold) * (np.eye(3) + rng.normal(0, 0.02, (3, 3)))
    positions = sites @ axes + rng.normal(0, rng.uniform(0.03, 0.1), sites.shape)
    periodic, species = np.arange(3) < directions, np.int32(rng.uniform(size=len(sites)) < gold)
    return Atoms(positions, species, None, (cells * periodic)[:, None] * axes, periodic)


def batch(structures: Sequence[Atoms]) -> Atoms:
    positions, species, _, boxes, periodic = zip(*structures, strict=True)
    segments = np.repeat(np.arange(len(structures)), [len(own) for own in species])
    room = ATOMS - len(segments)
    return Atoms(
        np.pad(np.concatenate(positions), [(0, room), (0, 0)]).astype(np.float32),
        np.pad(np.concatenate(species), (0, room)),
        np.pad(segments, (0, room), constant_values=-1),
        np.stack(boxes).astype(np.float32),
        np.stack(periodic),
    )


def mixed_batch(rng: np.random.Generator) -> Atoms:
    return batch([structure(rng, directions) for directions in (0, 0, 0, 1, 2, 3, 3, 3)])


def train(rng: np.random.Generator, steps: int) -> dict:
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.adam(optax.cosine_decay_schedule(0.02, steps))
    )

    def loss(weights: dict, atoms: Atoms) -> Array:
        predicted = energies_and_forces(functools.partial(network, weights), atoms)
        energies, forces = map(jnp.subtract, predicted, energies_and_forces(classical, atoms))
        sizes = jax.ops.segment_sum(jnp.ones(ATOMS), atoms.segments, STRUCTURES)
        return ((energies / sizes) ** 2).mean() + (forces**2).sum() / sizes.sum()

    @jax.jit
    def step(weights: dict, state: Any, atoms: Atoms) -> tuple[dict, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(weights, atoms)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value

    weights = initial_weights(rng)
    state = optimizer.init(weights)
    for _ in (progress := trange(steps, desc="training")):
        weights, state, value = step(weights, state, mixed_batch(rng))
        progress.set_postfix(loss=f"{value:.4f}", refresh=False)
    return weights


@functools.partial(jax.jit, static_argnums=0)
def dynamics(potential: Potential, atoms: Atoms) -> Array:
    """From rest, by Verlet's steps: the potential and the kinetic energy of all the structures."""
    masses = jnp.asarray(MASSES)[atoms.species, None]

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        x, v = state
        energies, forces = energies_and_forces(potential, atoms._replace(positions=x))
        kick = TIME_STEP / 2 * forces / masses
        kinetic = (masses * (v + kick) ** 2).sum() / 2
        return (x + TIME_STEP * (v + 2 * kick), v + 2 * kick), jnp.stack([energies.sum(), kinetic])

    return jax.lax.scan(step, (atoms.positions, jnp.zeros((ATOMS, 3))), length=400)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000, help=f"of {STRUCTURES} structures")
    parser.add_argument("--picture", default="potential.png")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    learnt = functools.partial(network, train(rng, options.steps))
    unseen = [mixed_batch(rng) for _ in range(8)]
    true, predicted = (
        np.concatenate([np.asarray(label(f, atoms)[1])[atoms.segments >= 0] for atoms in unseen])
        for f in (classical, learnt)
    )
    print(f"unseen forces of {true.std():.3f} eV/Å are off by {(predicted - true).std():.3f}")
    energies = np.asarray(dynamics(learnt, unseen[0])) / (unseen[0].segments >= 0).sum()
    energies[:, 0] -= energies[0, 0]
    totals = energies.sum(1)
    print(
        f"in {len(totals)} steps of dynamics, the energy per atom varied by {np.ptp(totals):.1e} eV"
    )

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.axline((0, 0), slope=1, color="0.7", zorder=0)
    left.scatter(true, predicted, s=3)
    left.set(xlabel="true force, eV/Å", ylabel="predicted force, eV/Å")
    right.plot(np.c_[energies, totals], label=["potential", "kinetic", "total"])
    right.set(xlabel="step", ylabel="energy per atom, eV")
    right.legend(frameon=False, ncols=3)
    figure.savefig(options.picture, dpi=100)
    print(f"saved {options.picture}")


if __name__ == "__main__":
    main()
