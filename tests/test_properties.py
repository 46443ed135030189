"""Seeded searches over shapes, broadcasting and the edges of vectors, blocks and tiles."""

import functools
import math

import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from table import bce

from jaxops15 import addcmul, cdist

pytestmark = [pytest.mark.arithmetic, pytest.mark.usefixtures("native")]

DTYPES = st.sampled_from(["float32", "float32", "float64", "float16", "bfloat16"])
EDGES = [0, 1, 2, 3, 5, 6, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 128, 129, 193, 257, 1025]


@st.composite
def broadcasts(draw, count, sizes, rank, most):
    """A shape, and `count` shapes that broadcast to it."""
    full = draw(st.lists(sizes, max_size=rank).filter(lambda s: math.prod(s) <= most))
    masks = st.lists(st.booleans(), min_size=len(full), max_size=len(full))
    parts = [
        [n if keep else 1 for n, keep in zip(full, draw(masks), strict=True)] for _ in range(count)
    ]
    return tuple(full), *(tuple(p[draw(st.integers(0, len(p))) // 2 :]) for p in parts)


def uniform(shapes, dtype, low=0.5, high=1.0):
    rng = np.random.default_rng(0)
    return [rng.uniform(low, high, shape).astype(jnp.dtype(dtype)) for shape in shapes]


@jax.jit
def addcmul_and_gradients(args, g):
    result, pullback = jax.vjp(lambda a, b, c, v: addcmul(a, b, c, value=v), *args)
    return result, pullback(g)


@given(broadcasts(4, st.sampled_from(EDGES[1:] + [1, 2, 3] * 6 + [0]), 6, 40_000), DTYPES)
@example(((2,) * 12, (2, 1) * 6, (1, 2) * 6, (2, 2, 1) * 4, ()), "float32")
@example(((70, 1100), (70, 1), (1100,), (70, 1100), ()), "float32")
@example(((9000, 3), (9000, 1), (3,), (9000, 3), (1, 1)), "bfloat16")
def test_broadcasting_and_its_gradients(shapes, dtype):
    full, *shapes = shapes
    full = np.broadcast_shapes(*shapes)
    *args, g = uniform([*shapes, full], dtype)
    with jax.enable_x64(dtype == "float64"):
        result, gradients = addcmul_and_gradients(args, g)
    a, b, c, v, g = map(exact.wide, (*args, g))
    exact.assert_within(result, a + v * b * c, 2e-7)
    for gradient, terms in zip(gradients, (g, g * v * c, g * v * b, g * b * c), strict=True):
        exact.assert_within(gradient, exact.unbroadcast(terms, gradient.shape), 2e-6)


@given(broadcasts(3, st.sampled_from(EDGES + [2, 3] * 6), 4, 40_000), DTYPES, st.data())
def test_means_over_any_axes_under_any_mask(shapes, dtype, data):
    full, weight, pos_weight, where = shapes
    axis = tuple(i for i in range(len(full)) if data.draw(st.booleans()))
    x, y, weight, pos_weight = uniform([full, full, weight, pos_weight], dtype)
    mask = uniform([where], "float32")[0] > 0.6
    with jax.enable_x64(dtype == "float64"):
        loss = bce(x, y, weight, pos_weight=pos_weight, axis=axis, where=mask)
    mask = np.broadcast_to(mask, full)
    with np.errstate(invalid="ignore"):
        expected = (exact.bce(x, y, weight, pos_weight) * mask).sum(axis) / mask.sum(axis)
    exact.assert_within(loss, expected, 2e-6)


@functools.partial(jax.jit, static_argnames=("p", "metric"))
def cdist_and_derivatives(x, y, g, tx, ty, **metric):
    distances, pullback = jax.vjp(functools.partial(cdist, **metric), x, y)
    unrounded = functools.partial(cdist, **metric, dtype=jnp.promote_types(x.dtype, "float32"))
    return distances, pullback(g), jax.jvp(unrounded, (x, y), (tx, ty))[1]


METRICS = st.sampled_from(
    [{"p": p} for p in (2, 2, 2, 0, 1, 3, 2.5, np.inf)] + [{"metric": "sqeuclidean"}]
)
SIZES = st.sampled_from([*EDGES[1:], 0])


@given(broadcasts(2, st.integers(1, 3), 2, 9), SIZES, SIZES, SIZES, METRICS, DTYPES)
@example(((), (), ()), 199, 259, 5, {"p": 2}, "float32")
@example(((), (), ()), 25, 67, 260, {"p": np.inf}, "float64")
@example(((), (), ()), 51, 3, 1100, {"p": np.inf}, "float32")
@example(((), (), ()), 4, 131, 131, {"p": 2}, "float16")
@example(((), (), ()), 3, 2100, 2, {"p": 1}, "float16")
@example(((3,), (3,), ()), 7, 9, 4200, {"p": 2}, "bfloat16")
@example(((2, 3), (2, 1), (3,)), 5, 700, 17, {"p": 3}, "float32")
def test_cdist_at_the_edges_of_its_tiles(batches, n, m, d, metric, dtype):
    _, x_batch, y_batch = batches
    batch = np.broadcast_shapes(x_batch, y_batch)
    assume(math.prod(batch) * max(n, 16) * max(m, 16) * d <= 4_000_000 and n * m * d <= 450_000)
    shapes = [(*x_batch, n, d), (*y_batch, m, d)]
    x, y, tx, ty, g = uniform([*shapes, *shapes, (*batch, n, m)], dtype, -1)
    with jax.enable_x64(dtype == "float64"):
        distances, gradients, tangent = cdist_and_derivatives(x, y, g, tx, ty, **metric)
    exact.assert_within(distances, exact.cdist(x, y, **metric), 1e-5)
    exact.assert_cdist_gradients(*gradients, x, y, g, **metric)
    exact.assert_cdist_tangent(tangent, x, y, tx, ty, **metric)
