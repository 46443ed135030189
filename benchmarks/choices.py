"""The rows for segments, radii that differ, and exclusions. Most compare two calls of ours."""

import functools
import importlib
import importlib.util
import itertools
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc

import jaxops15
from benchmarks.case import OURS, Case, Contender, worst

Function = Callable[..., Any]

_CUTOFF, _STRUCTURES, _MOST_ATOMS = 5.0, 1000, 400


@functools.cache
def _structures() -> list[Any]:
    """Molecules, dimers and repeated crystals from ASE's collections, in turn."""
    collections, rng = importlib.import_module("ase.collections"), np.random.default_rng(0)
    kinds = [
        [a for a in getattr(collections, name) if len(a) > 1] for name in ("g2", "s22", "dcdft")
    ]
    found: list[Any] = []
    while len(found) < _STRUCTURES:
        kind = kinds[len(found) % len(kinds)]
        atoms = kind[rng.integers(len(kind))].copy()
        atoms = atoms.repeat(rng.integers(1, 6, 3)) if atoms.pbc.all() else atoms
        atoms.rattle(0.02, rng=rng)
        found += [atoms] * (len(atoms) <= _MOST_ATOMS)
    return found


def _stacked() -> list[np.ndarray]:
    structures = _structures()
    ids = np.repeat(np.arange(len(structures), dtype=np.int32), [*map(len, structures)])
    x = np.concatenate([a.positions for a in structures])
    box, periodic = (np.stack([getattr(a, name) for a in structures]) for name in ("cell", "pbc"))
    return [x.astype(np.float32), ids, box.astype(np.float32), periodic]


def _lists() -> Case:
    def ours(room: int | None, x: Any, ids: Any, box: Any, periodic: Any) -> Any:
        return jaxops15.radius_pairs(x, _CUTOFF, room, box=box, periodic=periodic, segment_ids=ids)

    compiled = functools.cache(
        lambda: jax.jit(functools.partial(ours, len(ours(None, *_stacked()).i)))
    )

    def by_vesin(*_: Any) -> list[Any]:
        search = importlib.import_module("vesin").NeighborList(cutoff=_CUTOFF, full_list=True)
        return [search.compute(a.positions, a.cell[:], a.pbc, "ijS") for a in _structures()]

    def error(_: Any, ids: np.ndarray, *cells: Any) -> Callable[[Any], float]:
        """The share of rows (i, j, shift) that only one of a list and ASE's has."""
        search = importlib.import_module("ase.neighborlist").neighbor_list

        def rows(found: Any) -> np.ndarray:
            if isinstance(found, jaxops15.RadiusPairs):
                return np.column_stack(found[:3])
            starts = np.searchsorted(ids, np.arange(len(found)))
            both = zip(found, starts, strict=True)
            return np.concatenate([np.column_stack([i + s, j + s, S]) for (i, j, S), s in both])

        def keys(found: Any) -> np.ndarray:
            return rows(found).astype(np.int64) @ 2 ** np.array([42, 21, 14, 7, 0])

        expected = keys([search("ijS", atoms, _CUTOFF) for atoms in _structures()])
        return lambda found: len(np.setxor1d(keys(found), expected)) / len(expected)

    contenders = {OURS: Contender("jax", lambda *arrays: compiled()(*arrays))}
    contenders |= (
        {"vesin": Contender("numpy", by_vesin)} if importlib.util.find_spec("vesin") else {}
    )
    name = f"radius_pairs by segments, {_STRUCTURES} structures of 2 to {_MOST_ATOMS} atoms"
    return Case(name, _stacked, contenders, error, target=3)


def _clouds(name: str, call: Function, d: int, sizes: np.ndarray) -> Case:
    """`call(x, **options)` has a row for each point."""
    ids = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    starts = np.cumsum(sizes)[:-1]

    def inputs() -> list[np.ndarray]:
        x = np.random.default_rng(0).standard_normal((len(ids), d), np.float32)
        return [x, ids, *np.split(x, starts)]

    alone, together = jax.jit(call), jax.jit(lambda x, ids: call(x, segment_ids=ids))

    def error(_: Any, ids: Any, *clouds: np.ndarray) -> Callable[[Any], float]:
        with jax.enable_x64():
            expected = np.asarray(alone(np.float64(clouds[0])))
        scale = np.abs(expected).max()
        return lambda found: worst(found[0][: sizes[0]], expected, scale)

    contenders = {
        OURS: Contender("jax", lambda x, ids, *_: [together(x, ids)]),
        "separately": Contender("jax", lambda x, ids, *clouds: [*map(alone, clouds)]),
    }
    kind, target = (f"{len(sizes)} ragged clouds", 1.3) if starts.size else ("one cloud", 1.1)
    return Case(
        f"{name} by segments, {kind}, {len(ids)} x {d}",
        inputs,
        contenders,
        error,
        target=1 / target,
    )


def _nearest(x: Array, **options: Any) -> Array:
    return jaxops15.knn(x, x, 16, **options).distances


def _density(x: Array, **options: Any) -> Array:
    return jaxops15.kernel_logsumexp(x, x, scale=1 / x.shape[1], metric="sqeuclidean", **options)


def _density_gradient(x: Array, **options: Any) -> Array:
    return jax.grad(lambda x: _density(x, **options).sum())(x)


def _smoothing(x: Array, radii: dict[str, Any]) -> Array:
    def weight(r: Array, *_: Any) -> Array:
        return 1 / (1 + r @ r)

    def total(x: Array) -> Array:
        return jaxops15.radius_reduce(weight, x, x, exclude_self=True, **radii).sum()

    return jax.grad(total)(x)


def _radii(name: str, draw: Function, sides: tuple[str, ...], peer: str) -> Case:
    """Against equal radii with about as many pairs, whose time is scaled to exactly as many.

    Those are given in the same way, or as "one number".
    """
    count, side = 64_000, 40

    def inputs() -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        x, radii = rng.uniform(0, side, (count, 3)), draw(rng.uniform(size=count))
        sums = np.sum([rng.permutation(radii) for _ in sides], 0)
        return [np.float32(x), np.float32(radii * (50 / (4.2 * (sums**3).mean())) ** (1 / 3))]

    def options(radii: Any) -> dict[str, Any]:
        return {"radius": 0.0} | dict.fromkeys(sides, radii)

    @functools.cache
    def equal_time() -> Function:
        x, radii = inputs()
        equal = {"radius": (50 / 4.2) ** (1 / 3)}
        if peer != "one number":
            equal = options(jnp.full(count, equal["radius"] / len(sides), jnp.float32))
        ours, theirs = (
            jaxops15.radius_pairs(x, max_pairs=0, **a).count for a in (options(radii), equal)
        )
        run, on_device = jax.jit(lambda x: _smoothing(x, equal)), jnp.asarray(x)
        seconds = timeit.Timer(lambda: run(on_device).block_until_ready()).timeit
        return lambda: seconds(5) / 5 * float(ours / theirs)

    def error(x: np.ndarray, radii: np.ndarray) -> Callable[[Any], float]:
        i, j, *_ = map(np.asarray, jaxops15.radius_pairs(x, **options(radii)))
        r = np.float64(x[j]) - x[i]
        slopes, expected = 2 * r / (1 + (r * r).sum(1, keepdims=True)) ** 2, np.zeros(x.shape)
        np.add.at(expected, np.r_[i, j], np.r_[slopes, -slopes])
        return lambda found: worst(found, expected, np.abs(expected).max())

    contenders = {
        OURS: Contender("jax", jax.jit(lambda x, radii: _smoothing(x, options(radii)))),
        peer: Contender("clock", lambda *_: equal_time()()),
    }
    name = f"radius_reduce's gradient, {count} points, {name}, as {' and '.join(sides)}, {peer}"
    return Case(name, inputs, contenders, error, target=0.5)


def _water() -> Case:
    """In Å, with 300 neighbours for each atom. Its peer has the bonded pairs too."""
    side, spacing, cutoff = 20, 3.104, 9.0
    atoms = np.arange(3 * side**3)
    exclude = (atoms // 3 * 3)[:, None] + (atoms[:, None] + [1, 2]) % 3
    rows = np.float32([[-0.8476, 1], [0.4238, 0], [0.4238, 0]])[atoms % 3]

    def inputs() -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        oxygens = (
            np.indices((side,) * 3).reshape(3, -1).T + rng.uniform(0.4, 0.6, (side**3, 3))
        ) * spacing
        turns = np.linalg.qr(rng.standard_normal((side**3, 3, 3))).Q
        x = oxygens[:, None] + np.array([[0, 0, 0], [1, 0, 0], [-0.333, 0.943, 0]]) @ turns
        return [np.float32(x.reshape(-1, 3)), rows, exclude.astype(np.int32)]

    def energy(r: Array, a: Array, b: Array) -> Array:
        distance, sixth = jnp.sqrt(r @ r), (10.02 / (r @ r)) ** 3
        return 166 * a[0] * b[0] * erfc(0.35 * distance) / distance + 0.31 * a[1] * b[1] * sixth * (
            sixth - 1
        )

    @jax.jit
    def forces(x: Array, rows: Array, exclude: Array | None) -> Array:
        def total(x: Array) -> Array:
            options: dict[str, Any] = {
                "exclude_self": True,
                "exclude": exclude,
                "box": side * spacing,
            }
            return jaxops15.radius_reduce(energy, x, x, cutoff, rows, rows, **options).sum()

        return -jax.grad(total)(x)

    def error(x: np.ndarray, *_: Any) -> Callable[[Any], float]:
        with jax.enable_x64():
            expected = np.asarray(forces(np.float64(x), np.float64(rows), exclude))
        return lambda found: worst(found, expected, np.abs(expected).max())

    def without(*arrays: Any) -> float:
        x, rows, _ = jax.device_put(arrays)
        return timeit.timeit(lambda: forces(x, rows, None).block_until_ready(), number=2) / 2

    contenders = {OURS: Contender("jax", forces), "no exclusions": Contender("clock", without)}
    return Case(
        f"radius_reduce with exclusions, forces on {len(atoms)} atoms of water",
        inputs,
        contenders,
        error,
        target=1 / 1.15,
    )


def cases(gpu: bool) -> Iterator[Case]:
    if importlib.util.find_spec("ase"):
        yield _lists()
    ragged = np.random.default_rng(0).integers(200, 4000, 64)
    calls = {
        "knn": _nearest,
        "kernel_logsumexp": _density,
        "kernel_logsumexp's gradient": _density_gradient,
    }
    for name, call in calls.items():
        for d in (3, 64)[: 1 if call is _density_gradient else 2]:
            yield _clouds(name, call, d, ragged)
            yield _clouds(
                name, call, d, np.array([100_000 if (call, d) == (_nearest, 3) else 8192])
            )
    spreads = {
        "radii over a factor of 30": lambda u: 30**u,
        "one radius in 1000 is 30 times the rest": lambda u: np.where(u < 1e-3, 30, 1.0),
    }
    all_sides = ("radius",), ("point_radius",), ("radius", "point_radius")
    for (name, draw), sides, peer in itertools.product(
        spreads.items(), all_sides, ("equal radii", "one number")
    ):
        yield _radii(name, draw, sides, peer)
    yield _water()
