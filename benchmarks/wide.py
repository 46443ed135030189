"""The rows for users' functions with many columns or long rows."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops15
from benchmarks.case import OURS, Case, Contender, worst

Function = Callable[..., Any]

# The rows of the results that are compared with float64.
_COMPARED = 16


def _kernel(a: Any, b: Any) -> Any:
    return 1 / (1 + ((a - b) ** 2).sum(-1) / a.shape[-1])


def _by_pair_reduce(x: Array, y: Array, v: Array) -> Array:
    return jaxops15.pair_reduce(lambda a, b: _kernel(a, b[0]) * b[1], x, (y, v))


def _by_kernel_matmul(x: Array, y: Array, v: Array) -> Array:
    options: dict[str, Any] = {"scale": 1 / x.shape[-1], "metric": "sqeuclidean"}
    return jaxops15.kernel_matmul(x, y, v, kernel=lambda r: 1 / (1 + r), **options)


def _by_the_matrix(x: Array, y: Array, v: Array) -> Array:
    return jnp.matmul(jaxops15.cdist(x, y, metric=_kernel), v, precision="highest")


def _value(product: Function, *arrays: Array) -> list[Array]:
    return [product(*arrays)]


def _gradients(product: Function, x: Array, y: Array, v: Array) -> list[Array]:
    """For a cotangent that is known beforehand."""
    return [*jax.vjp(product, x, y, v)[1](jnp.cos(v))][::-1]


def _case(
    name: str,
    rows: int,
    d: int,
    columns: int,
    ours: Function,
    peer: tuple[str, Function],
    target: float,
) -> Case:
    def inputs() -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal((rows, width), np.float32) for width in (d, d, columns)]

    def error(*arrays: np.ndarray) -> Callable[[Any], float]:
        x, y, v = (a.astype(np.float64) for a in arrays)

        def product(own: np.ndarray, other: np.ndarray, v: np.ndarray) -> np.ndarray:
            return np.stack([_kernel(row, other) @ v for row in own[:_COMPARED]])

        value, gradient_for_v = product(x, y, v), product(y, x, np.cos(v))

        def of(found: Any) -> float:
            expected = value if len(found) == 1 else gradient_for_v
            return worst(found[0][:_COMPARED], expected, np.abs(expected).max())

        return of

    contenders = {
        OURS: Contender("jax", jax.jit(ours)),
        peer[0]: Contender("jax", jax.jit(peer[1])),
    }
    return Case(
        f"a user's kernel, {rows} x {rows} x {d}, {name}", inputs, contenders, error, target=target
    )


def cases(gpu: bool) -> Iterator[Case]:
    ways = {"pair_reduce": _by_pair_reduce, "kernel_matmul": _by_kernel_matmul}
    ways["vmap"] = jax.vmap(_by_pair_reduce, (None, None, 1), 1)
    for columns in (16, 48, 64):
        for way, product in ways.items():
            for use, label in (_value, ""), (_gradients, ", gradients"):
                both = (functools.partial(use, f) for f in (product, _by_the_matrix))
                name = f"{columns} columns by {way}{label}"
                yield _case(name, 8192, 3, columns, next(both), ("cdist, then @", next(both)), 1)
    for rows, d in (4096, 128), (2048, 768), (1024, 5000):
        for way in "pair_reduce", "kernel_matmul":
            value, gradients = (functools.partial(use, ways[way]) for use in (_value, _gradients))
            yield _case(
                f"gradients by {way}", rows, d, 1, gradients, ("the value alone", value), 0.2
            )
