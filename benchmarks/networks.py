"""The rows for networks and tables over near pairs.

Ours includes the search. The peer is plain JAX on a list of the pairs that is ready beforehand.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial import KDTree

import jaxops15
from benchmarks.case import OURS, Case, Contender, worst

Function = Callable[..., Any]
# It is given f(displacement, x's row, y's row), the positions, the rows and "sum" or "max".
Reduce = Callable[[Function, Array, Any, str], Array]

_DENSITY, _CUTOFF = 0.8442, 2.5
LIST = "JAX, list ready"


class _Model(NamedTuple):
    """`loss(reduce, weights, positions, rows)`, the shapes of its weights, and its rows' width."""

    loss: Function
    shapes: Sequence[tuple[int, ...]]
    channels: int = 1


def _points(clouds: int, atoms: int) -> np.ndarray:
    """They have 54 others within the cutoff, and fewer near a face."""
    side = (atoms / _DENSITY) ** (1 / 3)
    places = np.random.default_rng(0).uniform(0, side, (clouds, atoms, 3))
    return (np.round(places * 1024) / 1024).astype(np.float32)  # No rounding decides about a pair.


@functools.cache
def _edges(clouds: int, atoms: int) -> np.ndarray:
    """Rows (i, j) in order, among the points of all clouds."""
    halves = [
        KDTree(x).query_pairs(_CUTOFF, output_type="ndarray") + number * atoms
        for number, x in enumerate(_points(clouds, atoms))
    ]
    pairs = np.concatenate([*halves, *(half[:, ::-1] for half in halves)])
    return pairs[np.lexsort(pairs.T[::-1])].astype(np.int32)


def _searching(f: Function, x: Array, rows: Any, how: Any) -> Array:
    def of_cloud(x: Array, rows: Any) -> Array:
        return jaxops15.radius_reduce(f, x, x, _CUTOFF, rows, rows, how, exclude_self=True)

    return jax.vmap(of_cloud)(x, rows)


def _from_list(edges: Any, f: Function, x: Array, rows: Any, how: str) -> Array:
    (i, j), flat, rows = edges.T, x.reshape(-1, 3), rows.reshape(-1, rows.shape[-1])
    values = jax.vmap(f)(flat[j] - flat[i], rows[i], rows[j])
    segments = jax.ops.segment_sum if how == "sum" else jax.ops.segment_max
    found = segments(values, i, len(flat), indices_are_sorted=True)
    return found.reshape(*x.shape[:2], *found.shape[1:])


def _layers(widths: Sequence[int], how: str) -> _Model:
    def loss(reduce: Reduce, weights: Sequence[Array], x: Array, rows: Array) -> Array:
        def message(r: Array, *_: Array) -> Array:
            return functools.reduce(lambda h, w: jax.nn.relu(h) @ w, weights[1:], r @ weights[0])

        return (jnp.maximum(reduce(message, x, rows, how), -9) ** 2).mean()

    return _Model(loss, [*zip([3, *widths], widths, strict=False)])


def _schnet_energy(reduce: Reduce, weights: Sequence[Array], x: Array, h: Array) -> Array:
    for first, second, mixing in zip(weights[::3], weights[1::3], weights[2::3], strict=True):

        def message(r: Array, _: Array, other: Array, w: Any = (first, second)) -> Array:
            length = jnp.linalg.norm(r)
            basis = jnp.exp(-4 * (length - jnp.linspace(0, _CUTOFF, len(w[0]))) ** 2)
            return (
                jax.nn.silu(basis @ w[0]) @ w[1] * other * jnp.cos(length * (np.pi / 2 / _CUTOFF))
            )

        h = h + jax.nn.silu(reduce(message, x, h, "sum") @ mixing / 16)
    return (h**2).mean()


def _on_forces(reduce: Reduce, weights: Sequence[Array], x: Array, h: Array) -> Array:
    energy, forces = jax.value_and_grad(_schnet_energy, 2)(reduce, weights, x, h)
    return energy**2 + (forces**2).sum()


def _knots(count: int) -> _Model:
    def loss(reduce: Reduce, weights: Sequence[Array], x: Array, rows: Array) -> Array:
        def energy(r: Array, *_: Array) -> Array:
            place = jnp.linalg.norm(r) * ((count - 1) / _CUTOFF)
            knot = jnp.minimum(place.astype(jnp.int32), count - 2)
            low, high = weights[0][knot], weights[0][knot + 1]
            return low + (place - knot) * (high - low)

        return reduce(energy, x, rows, "sum").sum()

    return _Model(loss, [(count,)])


def _species(count: int) -> _Model:
    def loss(reduce: Reduce, weights: Sequence[Array], x: Array, rows: Array) -> Array:
        def energy(r: Array, a: Array, b: Array) -> Array:
            return weights[0][a[0], b[0]] * jnp.exp(-(r @ r))

        return reduce(energy, x, (abs(rows) * 1e4).astype(jnp.int32) % count, "sum").sum()

    return _Model(loss, [(count, count)])


def _sorting(reduce: Reduce, weights: Sequence[Array], x: Array, rows: Array) -> Array:
    return reduce(lambda r, *_: jnp.sort(r * r) @ weights[0], x, rows, "sum").sum()


def _case(name: str, model: _Model, clouds: int, atoms: int, target: float | None) -> Case:
    def inputs() -> list[np.ndarray]:
        rng = np.random.default_rng(1)
        weights = [rng.normal(0, shape[0] ** -0.5, shape) for shape in model.shapes]
        rows = rng.normal(size=(clouds, atoms, model.channels))
        floats = (a.astype(np.float32) for a in (rows, *weights))
        return [_edges(clouds, atoms), _points(clouds, atoms), *floats]

    def step(reduce: Reduce, x: Array, rows: Array, *weights: Array) -> Any:
        return jax.value_and_grad(model.loss, (1, 2))(reduce, weights, x, rows)

    def listed(edges: Array, *arrays: Array) -> Any:
        return step(functools.partial(_from_list, edges), *arrays)

    def error(edges: np.ndarray, *arrays: np.ndarray) -> Callable[[Any], float]:
        x, rows, *weights = arrays
        with jax.enable_x64():  # The rows may decide species, and so must keep their rounding.
            wide = [np.float64(a) for a in weights], np.float64(x), rows
            expected = np.asarray(
                jax.jit(model.loss, static_argnums=0)(functools.partial(_from_list, edges), *wide)
            )
        return lambda found: worst(found[0], expected)

    contenders = {
        OURS: Contender("jax", jax.jit(lambda _, *arrays: step(_searching, *arrays))),
        LIST: Contender("jax", jax.jit(listed)),
    }
    size = f"{clouds} x {atoms}" if clouds > 1 else atoms
    return Case(
        f"radius_reduce + gradients, {name}, {size} points",
        inputs,
        contenders,
        error,
        target=target,
    )


def cases(gpu: bool) -> Iterator[Case]:
    block = [(20, 64), (64, 64), (64, 64)]
    yield _case("PointNet++'s layer", _layers([64, 64, 128], "max"), 8, 4096, 1.5)
    yield _case("PointNet++'s layer summed", _layers([64, 64, 128], "sum"), 1, 4096, 1.5)
    yield _case("SchNet", _Model(_schnet_energy, block, 64), 1, 4096, 1.5)
    yield _case("SchNet on forces", _Model(_on_forces, block * 2, 64), 1, 2000, 1)
    yield _case("SchNet on forces", _Model(_on_forces, block * 2, 64), 16, 20, 1)
    yield _case("100 x 100 species", _species(100), 1, 20_000, 1.5)
    yield _case("a sort", _Model(_sorting, [(3,)]), 1, 4000, 0.5)
    for count in (4, 16, 17, 64, 1024, 10**4, 10**5):
        yield _case(f"a table of {count} knots", _knots(count), 1, 2000, 1.5)
    for width in (1, 2, 4, 8, 12, 16, 24, 32, 64, 128, 256, 512):
        yield _case(f"two layers of width {width}", _layers([width] * 2, "sum"), 1, 2000, None)
