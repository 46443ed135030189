"""The rows for users' functions over pairs, beside plain JAX and KeOps."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops15
from benchmarks.case import OURS, Case, Contender, worst

_ROWS = 8192
# The rows of the results that are compared with float64.
_COMPARED = 64

Function = Callable[..., Any]


def _square(v: Array) -> Array:
    return (v * v).sum()


def _gravity(x: Array, y: Array) -> Array:
    r = y[:3] - x
    return y[3] * r * jax.lax.rsqrt(_square(r) + 0.01) ** 3


def _student(x: Array, y: Array) -> Array:
    return (x - y) / (1 + _square(x - y)) ** 2


def _quasi_periodic(x: Array, y: Array) -> Array:
    t = x[0] - y[0]
    return jnp.exp(-2 * jnp.sin(3 * t) ** 2 - t * t / 8) * y[1:]


def _varifold(x: Array, y: Array) -> Array:
    return jnp.exp(-_square(x[:3] - y[:3])) * (x[3:] * y[3:6]).sum() ** 2 * y[6:]


def _stein(x: Array, y: Array) -> Array:
    r = x - y[:8]
    return jnp.exp(-_square(r) / 8) * (y[8:] + r / 4)


class _Formula(NamedTuple):
    name: str
    function: Function
    columns: tuple[int, int, int]  # Of x, of y and of the result.
    keops: str


FORMULAS = [
    _Formula(
        "gravity",
        _gravity,
        (3, 4, 3),
        "Elem(y,3)*(Extract(y,0,3)-x)*Pow(Rsqrt(SqDist(x,Extract(y,0,3))+IntInv(100)),3)",
    ),
    _Formula("t-SNE's repulsion", _student, (2, 2, 2), "(x-y)/Square(1+SqDist(x,y))"),
    _Formula(
        "quasi-periodic kernel",
        _quasi_periodic,
        (1, 2, 1),
        "Exp(-2*Square(Sin(3*(x-Elem(y,0))))-Square(x-Elem(y,0))/8)*Elem(y,1)",
    ),
    _Formula(
        "varifold",
        _varifold,
        (6, 7, 1),
        "Exp(-SqDist(Extract(x,0,3),Extract(y,0,3)))"
        "*Square(Extract(x,3,3)|Extract(y,3,3))*Elem(y,6)",
    ),
    _Formula(
        "Stein gradient",
        _stein,
        (8, 16, 8),
        "Exp(-SqDist(x,Extract(y,0,8))/8)*(Extract(y,8,8)+(x-Extract(y,0,8))/4)",
    ),
]


def _by_rows(f: Function, x: Array, y: Array) -> Array:
    row = jax.checkpoint(lambda a: jax.vmap(f, (None, 0))(a, y).sum(0))
    return jax.lax.map(row, x, batch_size=32)


def _by_columns(f: Function, x: Array, y: Array) -> Array:
    """With the rows of x along the vectors."""
    column = functools.partial(jax.vmap(f, (1, None), 1), x.T)
    step = jax.checkpoint(lambda total, b: (total + column(b), None))
    return jax.lax.scan(step, jnp.zeros_like(column(y[0])), y)[0].T


def _at_once(f: Function, x: Array, y: Array) -> Array:
    return jax.vmap(jax.vmap(f, (None, 0)), (0, None))(x, y).sum(1)


def _value(total: Function, x: Array, y: Array, g: Array) -> tuple[Array, ...]:
    return (total(x, y),)


def _gradients(total: Function, x: Array, y: Array, g: Array) -> tuple[Array, ...]:
    return jax.vjp(total, x, y)[1](g)


def _everything(total: Function, x: Array, y: Array, g: Array) -> tuple[Array, ...]:
    value, pull = jax.vjp(total, x, y)
    return value, *pull(g)


def _keops(formula: _Formula, use: Function) -> Function:
    """Its gradients are the reductions that its PyTorch binding runs."""
    sums = [(formula.keops, 1)]
    if use is _gradients:
        sums = [(f"Grad({formula.keops},x,g)", 1), (f"Grad({formula.keops},y,g)", 0)]
    arguments = [
        f"{k}({n})" for k, n in zip(("x=Vi", "y=Vj", "g=Vi"), formula.columns, strict=True)
    ]

    @functools.cache
    def compiled() -> list[Function]:
        from pykeops.numpy import Genred

        return [Genred(text, arguments, axis=axis) for text, axis in sums]

    return lambda *arrays: [reduction(*arrays) for reduction in compiled()]


def _case(name: str, formula: _Formula, use: Function, peers: dict[str, Contender]) -> Case:
    def inputs() -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal((_ROWS, n), np.float32) for n in formula.columns]

    def error(*arrays: np.ndarray) -> Callable[[Any], float]:
        x, y, g = (a.astype(np.float64) for a in arrays)
        with jax.enable_x64():
            total = functools.partial(_at_once, formula.function)
            expected = np.asarray(use(total, x[:_COMPARED], y, g[:_COMPARED])[0])
        return lambda found: worst(found[0][:_COMPARED], expected, np.abs(expected).max())

    ours = _contender(use, jaxops15.pair_reduce, formula)
    return Case(f"pair_reduce {_ROWS} x {_ROWS}, {name}", inputs, {OURS: ours, **peers}, error)


def _contender(use: Function, way: Function, formula: _Formula) -> Contender:
    total = functools.partial(way, formula.function)
    return Contender("jax", jax.jit(functools.partial(use, total)))


def _rbf() -> Case:
    formula = _Formula("", lambda x, y: jnp.exp(-_square(x - y[:3]) / 2) * y[3:], (3, 4, 1), "")

    def built_in(x: Array, y: Array, g: Array) -> tuple[Array]:
        return (jaxops15.kernel_matmul(x, y[:, :3], y[:, 3:], scale=0.5, metric="sqeuclidean"),)

    return _case("RBF", formula, _value, {"kernel_matmul": Contender("jax", jax.jit(built_in))})


def _energy() -> Case:
    """The peer gets the bodies twice, and so cannot know that the two sides are the same."""

    def potential(a: Any, b: Any) -> Array:
        return -a[1] * b[1] * jax.lax.rsqrt(_square(a[0] - b[0]) + 0.01)

    def energy(x: Any, y: Any) -> Array:
        return jaxops15.pair_reduce(potential, x, y).sum()

    def inputs() -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal((_ROWS, 3), np.float32), rng.random(_ROWS, np.float32)] * 2

    def error(*arrays: np.ndarray) -> Callable[[Any], float]:
        with jax.enable_x64():
            bodies: Any = [*map(jnp.float64, arrays[:2])]
            expected = np.asarray(_by_rows(potential, bodies, bodies).sum())
        return lambda found: worst(found[0], expected)

    ours = jax.jit(jax.value_and_grad(lambda x, masses, *_: energy((x, masses), (x, masses))))
    peer = Contender("jax", jax.jit(lambda *arrays: [energy(arrays[:2], arrays[2:])]))
    contenders = {OURS: Contender("jax", ours), "the value, of all ordered pairs": peer}
    name = f"pair_reduce {_ROWS} x {_ROWS}, gravitational energy and forces"
    return Case(name, inputs, contenders, error, target=0.5)


def cases(gpu: bool) -> Iterator[Case]:
    for formula in FORMULAS:
        for use, label in ((_value, formula.name), (_gradients, f"{formula.name}, both gradients")):
            ways = {"JAX by rows": _by_rows, "JAX by columns": _by_columns}
            ways |= {"JAX at once": _at_once} if use is _value else {}
            peers = {name: _contender(use, way, formula) for name, way in ways.items()}
            if importlib.util.find_spec("pykeops"):
                peers["KeOps"] = Contender("numpy", _keops(formula, use))
            yield _case(label, formula, use, peers)
        alone = {"the value alone": _contender(_value, jaxops15.pair_reduce, formula)}
        yield _case(f"{formula.name}, value and gradients", formula, _everything, alone)
    yield _energy()
    yield _rbf()
