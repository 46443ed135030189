"""A call for each family of kernels, with its formula and the bound of docs/accuracy.md."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops15
from jaxops15._check import space
from jaxops15._check.comparison import Family
from jaxops15._check.samples import (
    COMPARED_ROWS,
    Formula,
    matrix,
    nearest_images,
    norm,
    on_a_grid,
    some,
)

# These rows reach the tensor cores of up to 512 multiprocessors, and the few those of two.
ROWS, FEW_ROWS, _FEATURES = 2048, 128, 128


def all_families(rows: int = ROWS) -> Iterator[Family]:
    pairs = _distances, _slopes, _neighbours, space.families, _kernel_sums
    for group in (_maps, *pairs, _rows, _users, _formulas):
        yield from group(np.random.default_rng(0), rows)


def _points(rng: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Gaussian ones, and two tight clusters, in which products of float32 cancel."""
    spread = rng.standard_normal((2, rows, _FEATURES), np.float32)
    return spread, spread[0, rng.integers(2, size=(2, rows))] + spread / 100


def _maps(rng: np.random.Generator, rows: int) -> Iterator[Family]:
    x, y = rng.uniform(0.01, 0.99, (2, rows, 131)).astype(np.float32)
    yield Family("atanh", 2**-22, [x], jaxops15.atanh, np.arctanh)
    yield Family("reciprocal", 2**-24, [x], jaxops15.reciprocal, np.reciprocal)
    yield Family(
        "addcmul, broadcast",
        2**-23,
        [x, y[0], y[:, :1]],
        jaxops15.addcmul,
        lambda a, b, c: a + b * c,
    )

    def losses(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, (1 - 2 * y) * x)

    bce, logits = jaxops15.binary_cross_entropy_with_logits, [40 * x - 20, y.round()]
    yield Family("BCE, mean", 2e-6, logits, bce, lambda x, y: losses(x, y).mean())
    yield Family(
        "BCE, means of columns",
        2e-6,
        logits,
        functools.partial(bce, axis=0),
        lambda x, y: losses(x, y).mean(0),
    )
    yield Family(
        "BCE, gradient",
        1e-6,
        logits,
        jax.grad(functools.partial(bce, reduction="sum")),
        lambda x, y: (1 - 2 * y) / (1 + np.exp((2 * y - 1) * x)),
    )


def _distances(rng: np.random.Generator, rows: int) -> Iterator[Family]:
    def cdist(
        label: str, points: Any, formula: Formula = norm, bound: float = 1e-5, **options: Any
    ) -> Family:
        return Family(
            f"cdist, {label}",
            bound,
            list(points),
            lambda x, y: some(jaxops15.cdist(x, y, **options)),
            functools.partial(matrix, formula=formula),
        )

    def cosine(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 1 - y @ x / norm(x, 0 * x) / norm(y, 0 * x)

    spread, clusters = _points(rng, rows)
    x, y = spread
    w = np.linspace(0.5, 2, _FEATURES, dtype=np.float32)
    yield cdist("Gaussian points", spread)
    yield cdist("tight clusters", clusters)
    yield cdist("points with themselves", [x, x])
    yield cdist("3 features near 1000", 1000 + spread[..., :3])
    yield cdist("bfloat16", spread.astype(jnp.bfloat16), bound=2**-8 + 1e-5)
    yield cdist("float64", spread.astype(np.float64), bound=1e-5 * 2**-29)
    for p in (1, 2.5, np.inf):
        yield cdist(f"p = {p}", spread, functools.partial(norm, p=p), p=p)
    yield cdist("weighted", spread, lambda x, y: np.sqrt((x - y) ** 2 @ w), w=w)
    yield cdist("cosine", spread, cosine, 1.1e-5, metric="cosine")
    yield cdist(
        "canberra", spread, lambda x, y: (abs(x - y) / (abs(x) + abs(y))).sum(-1), metric="canberra"
    )
    yield cdist(
        "jaccard",
        spread > 0,
        lambda x, y: abs(x - y).sum(-1) / np.maximum(x, y).sum(-1),
        metric="jaccard",
    )
    yield Family("paired_distances", 1e-5, [x, y], jaxops15.paired_distances, norm)
    yield Family(
        "pdist and squareform",
        1e-5,
        [x],
        lambda x: some(jaxops15.squareform(jaxops15.pdist(x))),
        lambda x: matrix(x, x),
    )


def _pulls(
    weights: np.ndarray, x: np.ndarray, y: np.ndarray, slope: Formula
) -> tuple[np.ndarray, np.ndarray]:
    """Some rows of the gradient for x, and the summed lengths of each row's terms."""
    terms = [w[:, None] * slope(row, y) for w, row in zip(weights, some(x), strict=True)]
    return np.sum(terms, 1), np.linalg.norm(terms, axis=2, keepdims=True).sum(1)


def _direction(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x - y) / norm(x, y)[:, None]


def _slopes(rng: np.random.Generator, rows: int) -> Iterator[Family]:
    def gradients(label: str, points: np.ndarray, g: np.ndarray, p: float = 2) -> Family:
        slope = _direction if p == 2 else lambda x, y: np.sign(x - y)

        def ours(x: Array, y: Array, g: Array) -> Array:
            dx, dy = jax.vjp(functools.partial(jaxops15.cdist, p=p), x, y)[1](g)
            return jnp.concatenate([some(dx), some(dy)])

        def exact(x: np.ndarray, y: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, ...]:
            sides = _pulls(some(g), x, y, slope), _pulls(some(g.T), y, x, slope)
            return tuple(map(np.concatenate, zip(*sides, strict=True)))

        return Family(f"cdist's gradients, {label}", 1e-5, [*points, g], ours, exact)

    spread, clusters = _points(rng, rows)
    g = rng.standard_normal((rows, rows), np.float32)
    yield gradients("Gaussian points", spread, g)
    # As after a narrow kernel, only the pairs within a cluster count.
    sides = clusters @ (spread[0, 0] - spread[0, 1]) > 0
    yield gradients("tight clusters", clusters, g * (sides[0, :, None] == sides[1]))
    yield gradients("p = 1", spread, g, 1)
    yield gradients("4 rows", spread[:, :4], g[:4, :4])

    def tangent(x: Array, y: Array, t: Array) -> Array:
        return some(jax.jvp(lambda x: jaxops15.cdist(x, y), [x], [t])[1])

    def exact_tangent(x: np.ndarray, y: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        terms = matrix(x, y, _direction) * some(t)[:, None]
        return terms.sum(-1), np.abs(terms).sum(-1)

    yield Family("cdist's tangent", 1e-5, [*spread, spread[0, ::-1]], tangent, exact_tangent)


def _neighbours(rng: np.random.Generator, rows: int) -> Iterator[Family]:
    def knn(label: str, x: np.ndarray, y: np.ndarray, k: int) -> Family:
        def ours(x: Array, y: Array) -> Array:
            """The distances, and those that the indices have. Near ties may fall either way."""
            distances, indices = map(some, jaxops15.knn(x, y, k))
            return jnp.stack([distances, jnp.linalg.norm(some(x)[:, None] - y[indices], axis=-1)])

        return Family(
            f"knn, {label}", 1e-5, [x, y], ours, lambda x, y: np.sort(matrix(x, y))[:, :k]
        )

    y = rng.standard_normal((8 * rows, _FEATURES), np.float32)
    x = rng.standard_normal((rows, _FEATURES), np.float32)
    yield knn("128 features", x, y, 2)  # Tensor cores need 512 points per neighbour.
    yield knn("3 features", x[:COMPARED_ROWS, :3], y[:, :3], 9)
    yield Family(
        "knn, cosine, through build_index",
        1e-5,
        [x, y],
        lambda x, y: some(jaxops15.knn(x, jaxops15.build_index(y, metric="cosine"), 2).distances),
        lambda x, y: (
            np.sort(matrix(*(a / np.linalg.norm(a, axis=1)[:, None] for a in (x, y))))[:, :2] ** 2
            / 2
        ),
    )


def _kernel_sums(rng: np.random.Generator, rows: int) -> Iterator[Family]:
    """No logit exceeds 1, so a term errs by 1e-5 at most and the sums add 2e-6."""

    def factors(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.exp(-(matrix(x, y) ** 2) / x.shape[1])

    def matmul(x: Array, y: Array) -> Array:
        return some(jaxops15.kernel_matmul(x, y, y, scale=1 / x.shape[1], metric="sqeuclidean"))

    def total(x: Array, y: Array) -> Array:
        return jaxops15.kernel_logsumexp(x, y, scale=1 / x.shape[1], metric="sqeuclidean").sum()

    def exact_gradient(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = factors(x, y) / factors(x, y).sum(1, keepdims=True)
        return _pulls(weights, x, y, lambda x, y: 2 * (y - x) / len(x))

    # With few queries, a GPU cuts the points into parts.
    for n, m, d in ((COMPARED_ROWS, 16 * rows, 3), (rows, rows, 32)):
        points = [rng.random((count, d), np.float32) for count in (n, m)]
        yield Family(
            f"kernel_matmul, {d} features", 1.2e-5, points, matmul, lambda x, y: factors(x, y) @ y
        )
        # A weight is the quotient of a term and a sum.
        yield Family(
            f"kernel_logsumexp's gradient, {d} features",
            2.4e-5,
            points,
            lambda x, y: some(jax.grad(total)(x, y)),
            exact_gradient,
        )


def _rows(rng: np.random.Generator, rows: int) -> Iterator[Family]:
    x = [rng.uniform(1, 2, (8, 4 * rows)).astype(np.float32)]
    yield Family("sort", 0, x, jaxops15.sort, np.sort)
    yield Family("argsort", 0, x, jaxops15.argsort, functools.partial(np.argsort, stable=True))
    yield Family("top_k", 0, x, lambda x: jaxops15.top_k(x, 9)[0], lambda x: -np.sort(-x)[:, :9])
    yield Family(
        "sort_key_val", 0, x, lambda x: jaxops15.sort_key_val(-x, x)[1], lambda x: -np.sort(-x)
    )

    def like_numpy(name: str, bound: float, **options: Any) -> Family:
        functions = (
            functools.partial(getattr(module, name), **options) for module in (jaxops15, np)
        )
        return Family(name, bound, x, *functions)

    for name in ("median", "nanmedian"):
        yield like_numpy(name, 2**-24, axis=1)
    for name in ("quantile", "nanquantile"):
        yield like_numpy(name, 0, q=0.25, axis=1, method="lower")
    for name in ("argmax", "argmin"):
        yield like_numpy(name, 0, axis=1)
    yield like_numpy("cumsum", 1e-6 + 2**-24, axis=1)
    yield Family("searchsorted", 0, [np.sort(x[0][0]), *x], jaxops15.searchsorted, np.searchsorted)
    yield Family(
        "mean_var",
        1e-6 + 2**-24,
        x,
        lambda x: jnp.stack(jaxops15.mean_var(x, 1)),
        lambda x: np.stack([x.mean(1), x.var(1)]),
    )


def _users(rng: np.random.Generator, rows: int) -> Iterator[Family]:
    bell = jaxops15.elementwise(["x"], "return exp(-x * x);", name="bell")

    def ours(x: Array) -> Array:
        return jnp.stack(jax.jvp(bell, [x], [jnp.ones_like(x)]))

    x = rng.uniform(0.1, 1, 99 * rows).astype(np.float32)
    yield Family(
        "elementwise, and its derivative",
        1e-6,
        [x],
        ours,
        lambda x: np.exp(-x * x) * [x**0, -2 * x],
    )


def _formulas(rng: np.random.Generator, rows: int) -> Iterator[Family]:
    """There is a kernel for each reducer."""

    def bell(a: Any, b: Any) -> Any:
        return 1 / (1 + ((a - b) ** 2).sum(-1))

    def ours(x: Array, y: Array) -> Array:
        found = [jaxops15.pair_reduce(bell, x, y, how) for how in ("sum", "logsumexp", "max")]
        return some(jnp.stack([*found, jaxops15.cdist(x, y, metric=bell)[:, -1]], 1))

    def exact(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        values = matrix(x, y, bell)
        found = values.sum(1), np.log(np.exp(values).sum(1)), values.max(1), values[:, -1]
        return np.stack(found, 1)

    yield Family("pair_reduce", 3e-6, [*rng.random((2, rows, 3), np.float32)], ours, exact)

    def near(x: Array) -> Array:
        def value(r: Array, *_: Any) -> Array:
            return bell(r, 0)

        ways: list[Any] = ["sum", "logsumexp", "min"]
        found = [jaxops15.radius_reduce(value, x, x, 0.2, reduce=how, box=1.0) for how in ways]
        return some(jnp.stack(found, 1))

    def exactly_near(x: np.ndarray) -> np.ndarray:
        distances = matrix(x, x, nearest_images)
        values, within = 1 / (1 + distances**2), distances <= 0.2
        sums = values.sum(1, where=within), np.log(np.exp(values).sum(1, where=within))
        return np.stack([*sums, values.min(1, where=within, initial=1)], 1)

    yield Family("radius_reduce", 3e-6, [on_a_grid(rng, rows)], near, exactly_near)

    # A network is evaluated by XLA on blocks, and a table is looked up.
    weights, table = rng.standard_normal((64, 64), np.float32) / 8, rng.random(999, np.float32)

    def layer(square: Any, xp: Any) -> Any:
        hidden = xp.sin(square[..., None] * xp.arange(64, dtype=square.dtype))
        return xp.tanh((hidden[..., None] * weights).sum(-2)).mean(-1) + 1

    def large(x: Array) -> Array:
        def total(f: Any, how: Any = "sum") -> Array:
            return jaxops15.radius_reduce(
                lambda r, *_: f((r * r).sum()), x, x, 0.2, reduce=how, box=1.0
            )

        def looked_up(table: Array) -> Array:
            return total(lambda square: table[(square * 2**14).astype(int)])

        found = [
            total(functools.partial(layer, xp=jnp), how) for how in ("sum", "logsumexp", "min")
        ]
        values, pullback = jax.vjp(looked_up, jnp.asarray(table))
        counted = jnp.vdot(pullback(jnp.ones_like(values))[0], table, precision="highest")
        return some(jnp.stack([*found, values, jnp.full_like(values, counted / values.sum())], 1))

    def exactly_large(x: np.ndarray) -> np.ndarray:
        squares = matrix(x, x, nearest_images) ** 2
        within = squares <= 0.2**2
        values = np.ones_like(squares)
        values[within] = layer(squares[within], np)
        looked_up = table.astype(x.dtype)[
            np.where(within, np.round(squares * 2**20) / 64, 0).astype(int)
        ]
        sums = values.sum(1, where=within), np.log(np.exp(values).sum(1, where=within))
        least = values.min(1, where=within, initial=2)
        return np.stack([*sums, least, looked_up.sum(1, where=within), np.ones_like(least)], 1)

    yield Family(
        "radius_reduce, networks and tables", 3e-6, [on_a_grid(rng, rows)], large, exactly_large
    )
