"""The rows for atanh, reciprocal, addcmul and binary cross-entropy."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
from jax import Array

import jaxops15
from benchmarks.case import OURS, Case, Contender, Limit, worst

_bce = jaxops15.binary_cross_entropy_with_logits


def _torch_bce(x: Any, y: Any) -> Any:
    import torch

    return torch.nn.functional.binary_cross_entropy_with_logits(x, y)


def _torch_bce_gradient(x: Any, y: Any) -> Any:
    x = x.detach().requires_grad_()
    (loss := _torch_bce(x, y)).backward()
    return loss, x.grad


def _optax_bce(x: Array, y: Array) -> Array:
    return optax.sigmoid_binary_cross_entropy(x, y).mean()


def _exact_bce(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, (1 - 2 * y) * x).mean()


def _exact_bce_gradient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    sign = 1 - 2 * y
    return sign * scipy.special.expit(sign * x) / x.size


def _fractions(rng: np.random.Generator, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    return [0.01 + 0.98 * rng.random(shape, np.float32) for shape in shapes]


def _logits(rng: np.random.Generator, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    return [4 * rng.standard_normal(shapes[0], np.float32), rng.random(shapes[1]) < 0.5]


def _sum_of_product(a: Any, b: Any, c: Any) -> Any:
    return a + 0.5 * b * c


def _chain(x: Any) -> Any:
    return 1 / (1 + 0.5 * x * (1 / (1 + 0.5 * x * x)))


def _our_chain(x: Array) -> Array:
    inner = jaxops15.reciprocal(jaxops15.addcmul(1, x, x, value=0.5))
    return jaxops15.reciprocal(jaxops15.addcmul(1, x, inner, value=0.5))


# Each op in jaxops15, plain JAX, PyTorch and float64 NumPy. Then its inputs, and how many arrays of
# the full size it writes.
_OPS: dict[str, tuple[Any, ...]] = {
    "atanh": (jaxops15.atanh, jnp.arctanh, lambda x: x.atanh(), np.arctanh, _fractions, 1),
    "reciprocal": (
        jaxops15.reciprocal,
        jnp.reciprocal,
        lambda x: x.reciprocal(),
        np.reciprocal,
        _fractions,
        1,
    ),
    "addcmul": (
        lambda *args: jaxops15.addcmul(*args, value=0.5),
        _sum_of_product,
        lambda a, b, c: a.addcmul(b, c, value=0.5),
        _sum_of_product,
        _fractions,
        1,
    ),
    "mean BCE": (_bce, _optax_bce, _torch_bce, _exact_bce, _logits, 0),
    "mean BCE + gradient": (
        jax.value_and_grad(_bce),
        jax.value_and_grad(_optax_bce),
        _torch_bce_gradient,
        _exact_bce_gradient,
        _logits,
        1,
    ),
    "chain of four ops": (_our_chain, _chain, _chain, _chain, _fractions, 1),
}


def _case(
    op: str,
    label: str,
    shapes: Sequence[tuple[int, ...]],
    target: float | None = None,
    dtype: str = "float32",
) -> Case:
    ours, plain, in_torch, exact, draw, written = _OPS[op]

    def inputs() -> list[np.ndarray]:
        return [a.astype(jnp.dtype(dtype)) for a in draw(np.random.default_rng(0), shapes)]

    def error(*arrays: np.ndarray) -> Callable[[Any], float]:
        expected = exact(*(a.astype(np.float64) for a in arrays))
        return lambda result: worst(jax.tree.leaves(result)[-1], expected)

    moved = sum(map(math.prod, shapes)) + written * math.prod(np.broadcast_shapes(*shapes))
    contenders = {
        OURS: Contender("jax", jax.jit(ours)),
        "JAX": Contender("jax", jax.jit(plain)),
        "PyTorch": Contender("torch", in_torch),
    }
    limit = Limit(moved * jnp.dtype(dtype).itemsize // 2)
    return Case(f"{op} {label}", inputs, contenders, error, limit, target)


def _eager(name: str, ours: Callable[[Array], Array], exact: Callable[..., np.ndarray]) -> Case:
    """The cost of a call outside `jit`, beside that of `jnp.arctanh` on the same small array."""
    x = np.linspace(0.1, 0.9, 16, dtype=np.float32).reshape(4, 4)
    contenders = {OURS: Contender("jax", ours), "jnp.arctanh": Contender("jax", jnp.arctanh)}

    def error(x: np.ndarray) -> Callable[[Any], float]:
        answers = exact(x.astype(np.float64)), np.arctanh(x.astype(np.float64))
        return lambda result: min(worst(result, answer) for answer in answers)

    return Case(f"eager {name} 4 x 4", lambda: [x], contenders, error, target=0.5)


def cases(gpu: bool) -> Iterator[Case]:
    arities = {"atanh": 1, "reciprocal": 1, "addcmul": 3, "mean BCE": 2, "mean BCE + gradient": 2}
    on_cpu = {24: (3, 2, 2, 2, 5), 20: (1.5, 0.9, 0.9, None, 2)}
    for power, targets in ({26: (None,) * 5} if gpu else on_cpu).items():
        for (op, arity), target in zip(arities.items(), targets, strict=True):
            yield _case(op, f"2^{power}", [(2**power,)] * arity, target)

    power = 26 if gpu else 24
    size = 2**power
    for dtype in ("float16", "bfloat16", "float64"):
        yield _case("atanh", f"2^{power}, {dtype}", [(size,)], dtype=dtype)
    for columns in (4096, 3):
        rows = size // columns
        shapes = [(rows, columns), (rows, 1), (columns,)]
        yield _case("addcmul", f"{rows} x {columns}, a column by a row", shapes)
    for bits in (20, power):
        yield _case("chain of four ops", f"2^{bits}", [(2**bits,)])

    yield _eager("atanh", jaxops15.atanh, np.arctanh)
    yield _eager("reciprocal", jaxops15.reciprocal, np.reciprocal)
    yield _eager("addcmul", lambda x: jaxops15.addcmul(x, x, x), lambda x: x + x * x)
    yield _eager("BCE", lambda x: _bce(x, x), lambda x: (np.logaddexp(0, x) - x * x).mean())
    yield _eager(
        "cdist", lambda x: jaxops15.cdist(x, x), lambda x: np.linalg.norm(x[:, None] - x, axis=-1)
    )
