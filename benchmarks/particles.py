"""The rows for a liquid in a periodic box. Our time always includes the search."""

import functools
import importlib
import importlib.util
import shutil
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc
from scipy.spatial import KDTree

import jaxops15
from benchmarks import engines
from benchmarks.case import OURS, Case, Contender, worst
from benchmarks.engines import CUTOFF

Function = Callable[..., Any]
# It is given f(displacement, i's row, j's row), the positions and their rows, and sums for each.
Reduce = Callable[[Function, Array, Any], Array]

# 40^3 atoms, with 58 of them within the cutoff of each.
_SIDE, _DENSITY = 40, 0.8442


def _length(side: int) -> float:
    return side / _DENSITY ** (1 / 3)


@functools.cache
def _liquid(side: int) -> list[np.ndarray]:
    """Its atoms are in no order."""
    rng = np.random.default_rng(0)
    sites = np.indices((side,) * 3).reshape(3, -1).T + 0.5 + rng.uniform(-0.1, 0.1, (side**3, 3))
    return [rng.permutation(sites * _length(side) / side).astype(np.float32)]


def _halves(x: np.ndarray, side: int, radius: float = CUTOFF) -> np.ndarray:
    return KDTree(x, boxsize=_length(side)).query_pairs(radius, output_type="ndarray")


@functools.cache
def _edges(side: int) -> np.ndarray:
    """Rows (i, j), in order."""
    halves = _halves(_liquid(side)[0], side)
    pairs = np.concatenate([halves, halves[:, ::-1]])
    return pairs[np.argsort(pairs[:, 0], kind="stable")].astype(np.int32)


def _searching(box: Any, f: Function, x: Array, rows: Any) -> Array:
    return jaxops15.radius_reduce(f, x, x, CUTOFF, rows, rows, exclude_self=True, box=box)


def _from_list(side: int, edges: Any, f: Function, x: Array, rows: Any) -> Array:
    (i, j), length = edges.T, _length(side)
    r = x[j] - x[i]
    sides = (jax.tree.map(lambda a, ends=ends: a[ends], rows) for ends in (i, j))
    values = jax.vmap(f)(r - length * jnp.round(r / length), *sides)
    return jax.ops.segment_sum(values, i, len(x), indices_are_sorted=True)


def _lennard_jones(r: Array, *_: Any) -> Array:
    sixth = (1 / (r * r).sum()) ** 3
    return 2 * sixth * (sixth - 1)


def _forces(reduce: Reduce, x: Array) -> Array:
    return -jax.grad(lambda x: reduce(_lennard_jones, x, None).sum())(x)


def _ionic_forces(reduce: Reduce, x: Array) -> Array:
    """Two species, with a table of their sizes and strengths, and damped Coulomb forces."""
    sizes, strengths = jnp.array([[1, 0.8], [0.8, 0.88]]), jnp.array([[1, 1.5], [1.5, 0.5]])

    def energy(r: Array, a: Any, b: Any) -> Array:
        kinds, distance = (a[0], b[0]), jnp.sqrt(r @ r)
        sixth = (sizes[kinds] ** 2 / (r @ r)) ** 3
        coulomb = a[1] * b[1] * erfc(0.8 * distance) / distance
        return 2 * strengths[kinds] * sixth * (sixth - 1) + coulomb / 2

    species = jnp.arange(len(x)) % 2
    return -jax.grad(lambda x: reduce(energy, x, (species, 1.0 - 2 * species)).sum())(x)


def _fluid_forces(reduce: Reduce, x: Array) -> Array:
    """Smoothed particle hydrodynamics: densities, and then pressure and viscosity."""

    def weight(r: Array, *_: Any) -> Array:
        q = jnp.sqrt(r @ r) / CUTOFF
        return (1 - q) ** 4 * (1 + 4 * q)

    def force(r: Array, *rows: Any) -> Array:
        velocities, densities, pressures = zip(*rows, strict=True)
        approach = jnp.minimum((velocities[1] - velocities[0]) @ r, 0) / (r @ r + 0.01)
        slope = -20 * (1 - jnp.sqrt(r @ r) / CUTOFF) ** 3 / CUTOFF**2
        return (sum(pressures) - 0.1 * approach / sum(densities)) * slope * r

    density = 1 + reduce(weight, x, None)
    return reduce(force, x, (x[::-1] / 40, density, (density - 1) / density**2))


def _error(side: int, model: Function) -> Function:
    def against_float64(x: np.ndarray) -> Callable[[Any], float]:
        with jax.enable_x64():
            listed = functools.partial(_from_list, side, _edges(side))
            expected = np.asarray(model(listed, jnp.float64(x)))
        # Rounding decides about a few pairs at the cutoff.
        inner, outer = (np.bincount(_halves(x, side, CUTOFF + e).ravel()) for e in (-1e-4, 1e-4))
        sure = inner == outer
        return lambda found: worst(found[sure], expected[sure], np.abs(expected).max())

    return against_float64


def _ours(side: int, model: Function = _forces) -> Function:
    return jax.jit(functools.partial(model, functools.partial(_searching, _length(side))))


def _case(
    name: str,
    peers: dict[str, Contender],
    target: float | None = None,
    side: int = _SIDE,
    model: Function = _forces,
    ours: Function | None = None,
) -> Case:
    return Case(
        f"radius_reduce, {side**3} atoms, {name}",
        functools.partial(_liquid, side),
        {OURS: Contender("jax", ours or _ours(side, model)), **peers},
        _error(side, model),
        target=target,
    )


def _against_a_list(name: str, model: Function) -> Case:
    run = jax.jit(lambda edges, x: model(functools.partial(_from_list, _SIDE, edges), x))
    edges = functools.cache(lambda: jnp.asarray(_edges(_SIDE)))
    peer = Contender("jax", lambda x: run(edges(), x))
    return _case(name, {"JAX, list ready": peer}, model=model)


def _against_jax_md() -> Case:
    @functools.cache
    def ready() -> Function:
        md, length = importlib.import_module("jax_md"), _length(_SIDE)
        search, energy = md.energy.lennard_jones_neighbor_list(
            md.space.periodic(length)[0],
            length,
            r_onset=CUTOFF - 1e-4,
            r_cutoff=CUTOFF,
            dr_threshold=0,
        )
        listed = search.allocate(jnp.asarray(_liquid(_SIDE)[0]))
        return functools.partial(jax.jit(md.quantity.force(energy)), neighbor=listed)

    peer = Contender("jax", lambda x: ready()(x))
    return _case("forces against jax-md", {"jax-md, list ready": peer}, 5)


def _with_stress() -> Case:
    @jax.jit
    def everything(x: Array) -> Any:
        box = _length(_SIDE) * jnp.eye(3)
        both = jax.value_and_grad(
            lambda x, box: _searching(box, _lennard_jones, x, None).sum(), (0, 1)
        )
        energy, (of_x, of_box) = both(x, box)
        virial = (x[:, :, None] * of_x[:, None]).sum(0) + box.T @ of_box
        return -of_x, energy, virial / _length(_SIDE) ** 3

    peers = {"the forces alone": Contender("jax", _ours(_SIDE))}
    return _case("energy, forces and stress", peers, 0.5, ours=lambda x: everything(x)[0])


def _per_atom(side: int) -> Case:
    usual = functools.cache(lambda: (_ours(_SIDE), jnp.asarray(_liquid(_SIDE)[0])))

    def scaled(_: np.ndarray) -> float:
        forces, x = usual()
        seconds = timeit.repeat(lambda: forces(x).block_until_ready(), number=1, repeat=5)
        return np.median(seconds) * (side / _SIDE) ** 3

    peers = {f"at the rate of {_SIDE**3}": Contender("clock", scaled)}
    return _case("forces", peers, 1 / 1.5, side)


def _list() -> Case:
    length = _length(_SIDE)

    def ours(x: Array) -> Any:
        found = jaxops15.radius_pairs(x, CUTOFF, 58 * len(x), box=length)
        return found.count, found

    def vesin(x: np.ndarray) -> Any:
        found = calculator().compute(np.float64(x), np.eye(3) * length, True, "ijS", copy=False)
        return len(found[0]), found

    @functools.cache
    def calculator() -> Any:
        return importlib.import_module("vesin").NeighborList(cutoff=CUTOFF, full_list=True)

    def error(_: np.ndarray) -> Callable[[Any], float]:
        return lambda found: worst(found[0], np.array(len(_edges(_SIDE))))

    contenders = {OURS: Contender("jax", jax.jit(ours))}
    contenders["SciPy, half a list"] = Contender("numpy", lambda x: [2 * len(_halves(x, _SIDE))])
    if importlib.util.find_spec("vesin"):
        contenders["vesin"] = Contender("numpy", vesin)
    name = f"radius_pairs, {_SIDE**3} atoms"
    return Case(name, functools.partial(_liquid, _SIDE), contenders, error, target=4)


def cases(gpu: bool) -> Iterator[Case]:
    programs = ("GROMACS", "gmx", engines.gromacs, 1 / 1.3), ("LAMMPS", "lmp", engines.lammps, None)
    for name, command, step, target in programs:
        if shutil.which(command) and not gpu:
            peer = Contender("clock", functools.partial(step, length=_length(_SIDE)))
            yield _case(f"forces against {name}", {f"{name}, a step": peer}, target)
    if importlib.util.find_spec("jax_md"):
        yield _against_jax_md()
    yield _against_a_list("forces", _forces)
    yield _with_stress()
    yield _against_a_list("two species with damped Coulomb", _ionic_forces)
    yield _against_a_list("SPH", _fluid_forces)
    yield from map(_per_atom, (10, 100))
    yield _list()
