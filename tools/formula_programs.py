"""The calls that the saved programs of users' formulas make: every step, and every reducer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops15


def _reals(a: Array, b: Array) -> list[Array]:
    r, s = a[0] * b[0], a[1] - b[1]
    unary: list[Callable[..., Array]] = [
        *(lax.exp, lax.exp2, lax.expm1, lax.logistic, lax.log, lax.log1p, lax.erf, lax.erfc),
        *(lax.sin, lax.cos, lax.tan, lax.asin, lax.acos, lax.atan, lax.sqrt, lax.rsqrt, lax.cbrt),
        *(lax.sinh, lax.cosh, lax.tanh, lax.asinh, lax.atanh, lambda r: lax.acosh(2 + r)),
    ]
    pieces: list[Callable[..., Array]] = [lax.floor, lax.ceil, lax.round, jnp.round, lax.sign, abs]
    binary = lax.pow, lax.atan2, lax.max, lax.min, lambda r, s: lax.rem(s, r) - s / r
    return [*(f(r) for f in unary), *(f(9 * s) for f in pieces), *(f(r, s) for f in binary), -a @ b]


def _integers(a: Array, b: Array) -> list[Array]:
    i, j = lax.bitcast_convert_type(a[0], jnp.int32) % 99 - 50, (9 * b[0]).astype(jnp.int32)
    shifts = i << j, i >> j, lax.shift_right_logical(i, j + 9)
    p, q = (i < j) & (a[0] < b[0]) | (i == j) ^ (a[1] <= b[1]), ~(i <= 2 * j) | (a[0] == b[0])
    truth = jnp.where(i != j, p, q) & (a[1] != b[0])
    again = lax.bitcast_convert_type(j + (127 << 23), jnp.float32)
    return [i * j, i // j, i & j, i | j, i ^ j, *shifts, truth, jnp.where(q, again, i)]


def _all_steps(a: Array, b: Array) -> list[Array]:
    return _reals(a, b) + _integers(a, b)


# It is less than half of the box, so that each pair has one image within it at most.
_RADIUS, _BOX = 0.4, 0.9


def everything(
    reducing: Callable[..., Any],
    cdist: Callable[..., Array],
    near: Callable[..., Array],
    x: Array,
    y: Array,
) -> Array:
    def loss(x: Array) -> Array:
        return (cdist(x, y, metric=lambda a, b: (a * b).sum()) ** 2).sum()

    found = [reducing(jnp.multiply, x, y, how) for how in ("logsumexp", "min", "argmin")]
    found += [*reducing(_all_steps, x, y, "sum"), jax.grad(loss)(x)]
    for how in ("sum", "logsumexp", "min"):
        found += jax.value_and_grad(lambda y, how=how: near(x, y, how).sum())(y)
    return jnp.concatenate([a.ravel().astype(jnp.float32) for a in found])


def ours(x: Array, y: Array) -> Array:
    def near(x: Array, y: Array, how: Any) -> Array:
        return jaxops15.radius_reduce(lambda r, *_: r @ r, x, y, _RADIUS, reduce=how, box=_BOX)

    return everything(jaxops15.pair_reduce, jaxops15.cdist, near, x, y)


def plain(x: Array, y: Array) -> Array:
    def cdist(x: Array, y: Array, metric: Callable[..., Any]) -> Any:
        return jax.vmap(jax.vmap(metric, (None, 0)), (0, None))(x, y)

    def reducing(f: Callable[..., Any], x: Array, y: Array, how: str) -> Any:
        reduce = jax.nn.logsumexp if how == "logsumexp" else getattr(jnp, how)
        return jax.tree.map(lambda a: reduce(a, 1), cdist(x, y, f))

    def near(x: Array, y: Array, how: str) -> Array:
        ends = y - x[:, None]
        squares = ((ends - _BOX * jnp.round(ends / _BOX)) ** 2).sum(-1)
        absent = {"sum": 0, "logsumexp": -jnp.inf, "min": jnp.inf}[how]
        reduce = jax.nn.logsumexp if how == "logsumexp" else getattr(jnp, how)
        return reduce(jnp.where(squares <= _RADIUS**2, squares, absent), 1)

    return everything(reducing, cdist, near, x, y)


def with_a_table(reducing: Callable[..., Array], x: Array, y: Array) -> Array:
    def loss(table: Array) -> Array:
        return (reducing(lambda a, b: table[(20 * a @ b).astype(int)] * b[0], x, y) ** 2).sum()

    return jnp.append(*jax.value_and_grad(loss)(jnp.cos(jnp.arange(40.0))))


def _dense(f: Callable[..., Array], x: Array, y: Array) -> Array:
    return jax.vmap(jax.vmap(f, (None, 0)), (0, None))(x, y).sum(1)


def _lopsided(a: Array, b: Array) -> Array:
    return a[0] * jnp.exp(-((a - b) ** 2).sum()) + b[1]


def both_sides(
    reducing: Callable[..., Array], near: Callable[..., Array], x: Array, y: Array
) -> Array:
    """Steps with values for both rows of a pair, and for all pairs."""

    def loss(x: Array, y: Array, box: Array) -> Array:
        sums = reducing(_lopsided, x, y), reducing(_lopsided, y, y), near(y, box)
        return sum((jnp.sin(a).sum() for a in sums), jnp.float32(0))

    found = jax.value_and_grad(loss, (0, 1, 2))(x, y, jnp.float32(_BOX))
    return jnp.concatenate([a.ravel() for a in jax.tree.leaves(found)])


def _our_springs(y: Array, box: Array) -> Array:
    return jaxops15.radius_reduce(lambda r, *_: r @ r + r[0], y, y, _RADIUS, box=box)


def _plain_springs(y: Array, box: Array) -> Array:
    ends = y - y[:, None]
    ends -= box * jnp.round(ends / box)
    squares = (ends**2).sum(-1)
    return (squares + ends[..., 0]).sum(1, where=squares <= _RADIUS**2)


def _choices(x: Array, y: Array) -> dict[str, Any]:
    ids = jnp.arange(x.shape[0]) % 2, jnp.arange(y.shape[0]) % 2
    return {"segment_ids": ids, "exclude": jnp.zeros((x.shape[0], 1), int)}


def chosen(x: Array, y: Array) -> Array:
    """Calls with the operands for segments and for radii."""
    near = jaxops15.radius_reduce(
        lambda r, *_: r @ r, x, y, x[:, 0], point_radius=y[:, 0], **_choices(x, y)
    )
    return near + jaxops15.pair_reduce(_lopsided, x, y, **_choices(x, y))


def plain_chosen(x: Array, y: Array) -> Array:
    (ids, point_ids), squares = _choices(x, y)["segment_ids"], ((y - x[:, None]) ** 2).sum(-1)
    values = jnp.where(squares <= (x[:, :1] + y[:, 0]) ** 2, squares, 0)
    values += jax.vmap(jax.vmap(_lopsided, (None, 0)), (0, None))(x, y)
    return values.sum(1, where=(ids[:, None] == point_ids) & (jnp.arange(len(y)) > 0))


# Ours and plain JAX, for each format of the steps, and for what has been added to it.
BY_SUFFIX: dict[str, list[Callable[..., Array]]] = {
    "": [ours, plain],
    "_format2": [functools.partial(with_a_table, f) for f in (jaxops15.pair_reduce, _dense)],
    "_both_sides": [
        functools.partial(both_sides, jaxops15.pair_reduce, _our_springs),
        functools.partial(both_sides, _dense, _plain_springs),
    ],
    "_choices": [chosen, plain_chosen],
}
