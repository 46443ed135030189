"""Points that explicit mesh axes split: no device gets them all, and the results are the same."""

import math
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import using
from jax import P
from probes import along, assert_trees_close, direction, loss_of
from processes import run_together
from test_sharding import check, make_mesh, value_and_gradients

import jaxops15

N, M, D = 8, 404, 6
BOTH = P(("a", "b"))
# How the queries are split, and how the points.
LAYOUTS = {
    "ring": (BOTH, BOTH),
    "points alone": (P(), P(("b", "a"))),
    "rings of tiles": (P("b"), BOTH),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
EXCLUDE = np.random.default_rng(0).integers(-1, M + 1, (N, 3))


def arguments(rng, d=D):
    """The queries, the points, and a number for each point."""
    return [np.float32(rng.normal(size=shape) / d**0.5) for shape in ((N, d), (M, d), (M,))]


def split(function, args, layout):
    """Compares with one device, and gives the compiled program, which has no array of all points.

    Nor has it one of three quarters of them, as what a loop saves of the other devices' would be.
    """
    queries, points = LAYOUTS[layout]
    mesh = make_mesh("explicit", "explicit")
    _, text = check(function, args, [queries, points, points], mesh, gathers=True)
    shapes = [[*map(int, shape.split(","))] for shape in re.findall(r"f32\[([\d,]+)\]", text)]
    assert not any(M in shape for shape in shapes)
    assert max(map(math.prod, shapes)) < args[1].size * 3 // 4
    return text


def on_mesh(function, args, specs, mesh):
    with jax.default_device(None), jax.set_mesh(mesh):
        return jax.device_get(jax.jit(function)(*map(jax.device_put, args, specs)))


def squared(a, b):
    return ((a - b) ** 2).sum()


def reduced(reduce):
    def function(x, y, b):
        def f(a, point):
            return squared(a, point[0]) * x.var() + point[1]

        return jaxops15.pair_reduce(f, x, (y, b), reduce, where=b > -0.5, exclude=EXCLUDE)

    return function


FUNCTIONS = {
    "knn": lambda x, y, b: jaxops15.knn(x, y, 3, where=b > 0, exclude=EXCLUDE, metric="cosine")[0],
    "kernel_logsumexp": lambda x, y, b: jaxops15.kernel_logsumexp(
        x, y, b, scale=x.var(), exclude=EXCLUDE, metric="euclidean"
    ),
    "kernel_matmul": lambda x, y, b: jaxops15.kernel_matmul(
        x, y, b / 20, where=b > -0.5, exclude=EXCLUDE, metric="cityblock"
    ),
    "mean": lambda x, y, b: jaxops15.kernel_matmul(
        x, y, b, log_weights=b, kernel="matern32", normalize=True, metric="euclidean"
    ),
    "sum": lambda x, y, b: reduced("sum")(x, y, b) / M,
    "logsumexp": reduced("logsumexp"),
    "min": reduced("min"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("layout", ["ring", "rings of tiles"])
@pytest.mark.halved
def test_a_device_holds_only_its_share_in_the_gradient_too(name, layout, rng):
    text = split(value_and_gradients(FUNCTIONS[name]), arguments(rng), layout)
    assert "collective-permute" in text
    assert "all-gather" not in text


@pytest.mark.parametrize("layout", ["ring", "points alone"])
def test_an_index_stays_split(layout, rng):
    def search(x, y, b):
        return jaxops15.knn(x, jaxops15.build_index(y, metric="cosine", where=b > 0), 3).distances

    args = arguments(rng, 20)
    assert "all-gather" not in split(value_and_gradients(search), args, layout)


@pytest.mark.parametrize("name", ["knn", "mean"])
@pytest.mark.halved
def test_sides_that_different_axes_split(name, rng):
    function, specs = value_and_gradients(FUNCTIONS[name]), [P("a"), P("b"), P("b")]
    _, text = check(
        function, arguments(rng), specs, make_mesh("explicit", "explicit"), gathers=True
    )
    assert "all-gather" not in text


@pytest.mark.parametrize("name", ["knn", "kernel_logsumexp", "mean", "min"])
@pytest.mark.halved
def test_forward_mode_and_second_derivatives(name, rng):
    def derivatives(*args):
        f = FUNCTIONS[name]
        return jax.jvp(f, args, direction(args)), along(jax.grad(loss_of(f)))(args)

    split(derivatives, arguments(rng), "ring")


@pytest.mark.parametrize("name", ["knn", "mean", "sum"])
@pytest.mark.halved
def test_under_vmap(name, rng):
    def mapped(x, y, b):
        return jax.vmap(FUNCTIONS[name], (0, None, 0))(jnp.stack([x, 2 * x]), y, jnp.stack([b, -b]))

    split(value_and_gradients(mapped), arguments(rng), "ring")


@pytest.mark.parametrize("reduce", ["logsumexp", "max"])
@pytest.mark.halved
def test_by_blocks(reduce, by_blocks, rng):
    text = split(value_and_gradients(reduced(reduce)), arguments(rng), "ring")
    assert "pair_formula" not in text


@pytest.mark.parametrize("reduce", ["sum", "min"])
@pytest.mark.halved
def test_a_wide_formula_keeps_its_stages(reduce, rng):
    def function(x, y, _):
        return jaxops15.pair_reduce(lambda a, b: jnp.exp(-squared(a, b)) / 50, x, y, reduce)

    text = split(value_and_gradients(function), arguments(rng, 64), "rings of tiles")
    assert "cdist_vjp_x2" in text


def test_the_transpose_of_a_wide_product_returns_to_the_points(rng):
    def function(x, y, b):
        def product(v):
            return jaxops15.pair_reduce(lambda a, p: jnp.exp(-squared(a, p[0])) * p[1], x, (y, v))

        transposed = jax.linear_transpose(product, b)
        return jax.vmap(transposed)(x[:, :4].T)[0]

    assert "_cdist_v" in split(function, arguments(rng, 64), "ring")


def test_the_centre_of_mahalanobis_is_found_without_gathering(rng):
    def function(x, y, b):
        inverse = np.eye(32, dtype="float32")
        return jaxops15.knn(x, y + 100, 2, where=b > 0, metric="mahalanobis", VI=inverse)

    args, mesh = arguments(rng, 32), make_mesh("explicit", "explicit")
    found, text = check(function, args, [P(("b", "a"))] * 3, mesh, gathers=True)
    np.testing.assert_array_equal(found[0], jax.jit(function)(*args)[0])
    assert not re.search(rf"f32\[{M}\b", text)


def awkward_points(rng):
    """Many ties, NaN on two devices, and one device whose points are all masked."""
    y, present = np.float32(rng.integers(0, 2, (12, 2))), np.ones(12, bool)
    y[[1, 10]], present[[0, 3, 4, 5]] = np.nan, False
    return y, present


@each_layout
@pytest.mark.parametrize("devices", [4, 3])
@pytest.mark.halved
def test_ties_nan_and_missing_neighbours_are_as_on_one_device(layout, devices, rng):
    def everything(x, y, present):
        chosen = {"where": present, "exclude_self": True}
        return (
            jaxops15.knn(x, y, 12, **chosen),
            jaxops15.knn(x, y, 2, metric="hamming"),
            jaxops15.knn(x, y, 9, metric=squared, **chosen),
            jaxops15.pair_reduce(squared, x, y, "argmin", **chosen),
            jaxops15.pair_reduce(lambda a, b: (a == b).all(), x, y, "argmax", **chosen),
            jaxops15.pair_reduce(squared, x, y, "argmin", where=present & False),
        )

    y, present = awkward_points(rng)
    shape, kinds = {4: (2, 2), 3: (1, 3)}[devices], (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.make_mesh(shape, ("a", "b"), kinds, devices=jax.devices("cpu")[:devices])
    queries, points = LAYOUTS[layout]
    actual = on_mesh(everything, (y, y, present), (queries, points, points), mesh)
    jax.tree.map(np.testing.assert_array_equal, actual, jax.jit(everything)(y, y, present))


@pytest.mark.parametrize("lowering", [jaxops15.info().instruction_set, "reference"])
def test_sums_with_nan_without_points_and_at_a_large_scale(lowering, rng):
    def everything(x, y, present):
        def sums(where):
            given = {"scale": 3e6, "where": where, "exclude_self": True, "metric": "sqeuclidean"}
            return (
                jaxops15.kernel_logsumexp(x, y, **given),
                jaxops15.kernel_matmul(x, y, y[:, 0], normalize=True, **given),
            )

        finite = present & ~jnp.isnan(y[:, 0])
        return jax.vmap(sums)(jnp.stack([finite, present, present & False]))

    y, present = awkward_points(rng)
    with using(lowering):
        actual = on_mesh(everything, (y, y, present), [P("a")] * 3, make_mesh("explicit"))
        expected = jax.jit(everything)(y, y, present)
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, e, rtol=1e-6)


def test_a_softmax_over_several_devices_adds_up_to_one_at_any_scale():
    def softmax(x, y, b):
        def total(b):
            return jaxops15.kernel_logsumexp(x, y, b, scale=3e6, metric="sqeuclidean").mean()

        return jax.grad(total)(b)

    args = np.full((4, 1), 0.3, "f"), np.float32([[1], [2], [3], [1]]), np.zeros(4, "f")
    actual = on_mesh(softmax, args, [P("a")] * 3, make_mesh("explicit"))
    np.testing.assert_array_equal(actual, [0.5, 0, 0, 0.5])


@pytest.mark.parametrize("name", ["knn", "kernel_matmul", "mean"])
@pytest.mark.parametrize("lowering", ["cuda-emulated", "reference"])
@pytest.mark.every_lowering
def test_other_platforms(name, lowering, rng):
    function, mesh = value_and_gradients(FUNCTIONS[name]), make_mesh("explicit")
    with using(lowering):
        _, text = check(function, arguments(rng), [P("a")] * 3, mesh, gathers=True)
    # The reference of a normalised sum's gradient finds the totals again, from all the points.
    assert ("all-gather" in text) == ((name, lowering) == ("mean", "reference"))


def test_the_gradient_of_half_rows_is_rounded_once(rng):
    gradients = jax.grad(lambda x, y: jaxops15.knn(x, y, 16, dtype="float32")[0].sum(), (0, 1))
    args = [np.float16(rng.normal(size=(16, 3))) for _ in range(2)]
    actual = on_mesh(gradients, args, [P("a")] * 2, make_mesh("explicit"))
    for a, exact in zip(actual, jax.jit(gradients)(*map(np.float32, args)), strict=True):
        np.testing.assert_allclose(a, exact, rtol=2**-11, atol=1e-5)


def test_no_neighbours_and_no_queries(rng):
    def empty(x, y):
        return jaxops15.knn(x, y, 0).indices, jaxops15.knn(x[:0], y, 2).indices

    found = on_mesh(empty, arguments(rng)[:2], [P("a")] * 2, make_mesh("explicit"))
    assert [a.shape for a in found] == [(N, 0), (0, 2)]


def test_segments_gather_and_stay_right(rng):
    ids = rng.integers(-1, 3, N), rng.integers(-1, 3, M)

    def function(x, y, b):
        nearest = jaxops15.knn(x, y, 2, segment_ids=ids, method="brute").indices
        sums = jaxops15.kernel_matmul(x, y, b, segment_ids=ids, metric="euclidean")
        return nearest, sums

    args = arguments(rng)
    actual = on_mesh(function, args, [P("a")] * 3, make_mesh("explicit"))
    assert_trees_close(actual, jax.device_get(jax.jit(function)(*args)))


def test_two_processes():
    outputs = run_together(2, "tests/split_points_process.py", XLA_FLAGS=os.environ["XLA_FLAGS"])
    assert all(f"process {i} of 2 agrees" in output for i, output in enumerate(outputs))
