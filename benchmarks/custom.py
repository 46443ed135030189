"""The rows for users' own kernels."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

import jaxops15
from benchmarks.case import OURS, Case, Contender, Limit, worst

_STEPS, _SIDE = 200, 1024

_escape = jaxops15.elementwise(
    ["cx", "cy"],
    f"""
    T x = 0, y = 0;
    int steps = 0;
    for (; steps < {_STEPS} && x * x + y * y <= 4; ++steps) {{
      T next = x * x - y * y + cx;
      y = 2 * x * y + cy, x = next;
    }}
    return steps;
    """,
    name="mandelbrot",
)
_muladd = jaxops15.elementwise(["a", "b", "c"], "return a + b * c;", name="muladd")
_soft = jaxops15.elementwise(["x"], "return x > 30 ? x : log1p(exp(x));", name="soft")
_gelu_by_erf = jaxops15.elementwise(
    ["x"], "return 0.5 * x * (1 + erf(x * 0.7071067811865476));", name="gelu"
)


def _plain_escape(cx: Array, cy: Array) -> Array:
    def going(state: tuple[Array, ...]) -> Array:
        x, y, steps = state
        return (steps < _STEPS) & (x * x + y * y <= 4)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, y, steps = state
        return x * x - y * y + cx, 2 * x * y + cy, steps + 1

    start: tuple[Array, ...] = jnp.zeros_like(cx), jnp.zeros_like(cx), jnp.int32(0)
    return jax.lax.while_loop(going, advance, start)[2]


def _mandelbrot(label: str, shuffled: bool, target: float | None) -> Case:
    """In an image, neighbours often take equally many steps, which helps a CPU's vectors."""

    def inputs() -> list[np.ndarray]:
        grid = np.meshgrid(np.linspace(-2, 1, _SIDE), np.linspace(-1.5, 1.5, _SIDE))
        points = np.reshape(grid, (2, -1)).astype(np.float32)
        return list(np.random.default_rng(0).permutation(points, 1) if shuffled else points)

    def error(cx: np.ndarray, cy: np.ndarray) -> Callable[[Any], float]:
        """The share of counts that differ. The boundary is chaotic, so the worst says nothing."""
        c, counts, inside = cx + 1j * cy.astype(np.float64), np.zeros(cx.size), np.arange(cx.size)
        z = np.zeros_like(c)
        for _ in range(_STEPS):
            counts[inside] += 1
            z = z * z + c[inside]
            inside, z = inside[abs(z) <= 2], z[abs(z) <= 2]
        return lambda result: float(np.mean(np.asarray(result) != counts))

    contenders = {
        OURS: Contender("jax", _escape),
        "JAX while_loop": Contender("jax", jax.jit(jax.vmap(_plain_escape))),
    }
    return Case(f"own kernel: Mandelbrot 2^20, {label}", inputs, contenders, error, target=target)


def _formula(
    label: str,
    power: int,
    arity: int,
    functions: dict[str, Any],
    exact: Callable[..., np.ndarray],
    target: float | None = None,
) -> Case:
    def inputs() -> list[np.ndarray]:
        return list(np.random.default_rng(0).random((arity, 2**power), np.float32))

    def error(*arrays: np.ndarray) -> Callable[[Any], float]:
        expected = exact(*(a.astype(np.float64) for a in arrays))
        return lambda result: worst(result, expected)

    contenders = {name: Contender("jax", jax.jit(f)) for name, f in functions.items()}
    limit = Limit(2 * (arity + 1) * 2**power)
    return Case(f"own kernel: {label} 2^{power}", inputs, contenders, error, limit, target)


def _lennard_jones() -> Case:
    ours = jaxops15.elementwise(
        ["r", "sigma", "depth"],
        "T s = pow(sigma / r, 6); return 4 * depth * s * (s - 1);",
        name="lj",
    )

    def plain(r: Any, sigma: Any, depth: Any) -> Any:
        return 4 * depth * ((sigma / r) ** 12 - (sigma / r) ** 6)

    def inputs() -> list[np.ndarray]:
        return list(1 + np.random.default_rng(0).random((4, 2**21), np.float32))

    def error(
        r: np.ndarray, sigma: np.ndarray, _: np.ndarray, g: np.ndarray
    ) -> Callable[[Any], float]:
        expected = plain(np.float64(r), sigma, g)
        return lambda gradients: worst(gradients[2], expected, np.abs(expected).max())

    def gradients(f: Callable[..., Any]) -> Contender:
        return Contender("jax", jax.jit(lambda *arrays: jax.vjp(f, *arrays[:3])[1](arrays[3])))

    contenders = {OURS: gradients(ours), "JAX": gradients(plain)}
    return Case(
        "own kernel: three gradients of Lennard-Jones 2^21", inputs, contenders, error, target=1
    )


def _gelu(power: int, with_gradient: bool) -> Case:
    def inputs() -> list[np.ndarray]:
        return list(np.random.default_rng(0).standard_normal((1 + with_gradient, 2**power), "f"))

    def error(x: np.ndarray, g: Any = None) -> Callable[[Any], float]:
        """Relative to the factor outside 1 + erf, since that sum cancels for a negative x."""
        wide = x.astype(np.float64)
        share = special.ndtr(wide)
        if not with_gradient:
            return lambda value: worst(value, wide * share, np.abs(wide))
        slope = share + wide * np.exp(-(wide**2) / 2) / np.sqrt(2 * np.pi)
        return lambda both: worst(both[1], g * slope, np.abs(g))

    def contender(f: Callable[..., Any]) -> Contender:
        def both(x: Array, g: Array) -> tuple[Array, Array]:
            value, pullback = jax.vjp(f, x)
            return value, *pullback(g)

        return Contender("jax", jax.jit(both if with_gradient else f))

    contenders = {
        OURS: contender(_gelu_by_erf),
        "JAX": contender(lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))),
    }
    label = "GELU by erf" + ", value and gradient" * with_gradient
    return Case(f"own kernel: {label} 2^{power}", inputs, contenders, error, target=0.9)


def cases(gpu: bool) -> Iterator[Case]:
    yield _mandelbrot("an image", False, 5)
    yield _mandelbrot("shuffled", True, None)
    products = {OURS: _muladd, "addcmul": jaxops15.addcmul}
    for power in (26,) if gpu else (24, 20):
        yield _formula("a + b * c", power, 3, products, lambda a, b, c: a + b * c, 1 / 1.2)
    softs = {OURS: _soft, "JAX": jax.nn.softplus}
    yield _formula("softplus", 26 if gpu else 20, 1, softs, lambda x: np.logaddexp(0, x))
    for with_gradient in (False, True):
        yield _gelu(26 if gpu else 22, with_gradient)
    yield _lennard_jones()
