"""pair_reduce under JAX's transformations, and inside its solvers."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.sparse import linalg
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from pairwise import dense, gaussian, in_float64, rows
from plugins.sharing import expected_of
from probes import against, along, assert_trees_close, kernels_in, loss_of

from jaxops15 import pair_reduce


def model(reducing, reduce="sum"):
    def function(x, y, width):
        return reducing(lambda a, b: jnp.exp(-((a - b) ** 2).sum() / width) * b, x, y, reduce)

    return function


@pytest.fixture
def args(rng):
    return *rows(rng, (8, 2), (12, 2)), np.float32(1.7)


def assert_same(transform, args, reduce="sum", tolerance=2e-5):
    ours, plain = (transform(model(reducing, reduce)) for reducing in (pair_reduce, dense))
    assert_trees_close(jax.jit(ours)(*args), in_float64(plain, *args), tolerance)
    return ours


@pytest.mark.parametrize("reduce", ["sum", "logsumexp", "max"])
@pytest.mark.cases(emulated=math.inf, reference=math.inf)
@pytest.mark.every_lowering
def test_first_derivatives_are_native(reduce, platform, args):
    def both(f):
        return lambda *args: (jax.grad(loss_of(f))(args), along(lambda a: f(*a))(args))

    ours = assert_same(both, args, reduce)
    assert set(kernels_in(ours, *args)) - {"sum"} == {"pair_formula"} or platform == "reference"


@pytest.mark.parametrize("reduce", ["sum", "logsumexp", "min"])
@pytest.mark.parametrize("modes", [(along, against), (against, along), (against, against)])
@pytest.mark.halved
def test_second_derivatives(modes, reduce, args):
    assert_same(lambda f: lambda *a: modes[0](modes[1](loss_of(f)))(a), args, reduce, 1e-4)


def test_a_third_derivative(args):
    assert_same(lambda f: lambda *a: against(along(against(loss_of(f))))(a), args, "sum", 1e-4)


def test_a_hessian(platform, args):
    assert_same(lambda f: jax.hessian(lambda x, *rest: jnp.sin(f(x, *rest)).sum()), args)


def test_a_gradient_of_both_sides_takes_one_pass(args):
    loss = jax.value_and_grad(loss_of(model(pair_reduce)))
    assert kernels_in(loss, args).count("pair_formula") == 2
    assert kernels_in(jax.grad(lambda *a: model(pair_reduce)(*a).sum()), *args) == ["pair_formula"]


@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, None), (None, None, 0), (1, 0, 0)])
@pytest.mark.parametrize("reduce", ["sum", "logsumexp", "max"])
@pytest.mark.halved
def test_vmap_outside_and_inside_grad(axes, reduce, platform, args):
    stacked = [
        a if axis is None else np.stack([a, a * 0.9, a + 0.2], axis)
        for a, axis in zip(args, axes, strict=True)
    ]

    def both(f):
        inside = jax.vmap(lambda *a: jax.grad(loss_of(f))(a), axes)
        return lambda *a: (jax.value_and_grad(loss_of(jax.vmap(f, axes)))(a), inside(*a))

    with jax.enable_x64(True):
        stacked = [np.float64(a) for a in stacked]
        ours, plain = (both(model(reducing, reduce)) for reducing in (pair_reduce, dense))
        assert_trees_close(jax.jit(ours)(*stacked), expected_of(plain, *stacked), 1e-12)


def test_a_batch_that_f_does_not_read(platform, args):
    def spread(reducing):
        def f(x, y):
            return jax.vmap(lambda y: reducing(lambda a, b: a * a, x, y))(jnp.stack([y, y]))

        return f(*args[:2]), jax.grad(lambda x, y: jnp.sin(f(x, y)).sum(), (0, 1))(*args[:2])

    assert_trees_close(spread(pair_reduce), spread(dense))


def test_memory_is_linear_whatever_vmap_shares():
    def loss(x, y):
        return jax.vmap(lambda x: pair_reduce(gaussian, x, y, "logsumexp"))(x).sum()

    x, y = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(500, 20, 3), (100_000, 3)])
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(x, y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * y.size * 4


def test_in_a_scan_with_a_checkpoint(platform, args):
    def flow(f):
        def final(x, y, width):
            step = jax.checkpoint(lambda x, _: (x + 0.1 * f(x, y, width), None))
            return jax.lax.scan(step, x, length=3)[0]

        return lambda *a: jax.value_and_grad(loss_of(final))(a)

    assert_same(flow, args)


@pytest.mark.parametrize("solver", [linalg.cg, linalg.gmres, linalg.bicgstab])
@pytest.mark.halved
def test_in_a_solver(solver, rng):
    x, b = rows(rng, (12, 2), (12,))

    def fit(reducing, x, width):
        def operator(v):
            return v + reducing(lambda a, b: gaussian(a, b[0]) ** width * b[1], x, (x, v))

        return solver(operator, b, tol=1e-7)[0] @ b

    ours, plain = (
        jax.jit(jax.value_and_grad(functools.partial(fit, reducing), (0, 1)))(x, 0.8)
        for reducing in (pair_reduce, dense)
    )
    assert_trees_close(ours, plain, 1e-4)


def test_a_sum_transposes_in_whatever_it_is_linear_in(platform, rng):
    x, y, v, g = rows(rng, (8, 2), (12, 2), (12,), (8,))

    def transposes(reducing):
        def f(v, c):
            return reducing(lambda a, b: gaussian(a, b[0]) * b[1] + a[0] * c, x, (y, v))

        def plain(y):
            return reducing(lambda a, b: (a * b).sum(), x, y)

        once = jax.linear_transpose(f, v, g[0])
        twice = jax.linear_transpose(once, g)((v, g[0]))
        return once(g), twice, jax.linear_transpose(plain, y)(g)

    assert_trees_close(transposes(pair_reduce), transposes(dense))
    with pytest.raises(TypeError, match="only a sum"):
        jax.linear_transpose(lambda y: pair_reduce(gaussian, x, y, "min"), y)(g)


def test_what_depends_on_no_row_may_be_anything(args):
    def summary(reducing):
        def loss(x, y):
            def f(a, b):
                inverse = jnp.linalg.inv(jnp.cov(y.T) + jnp.eye(2))
                return (a - b) @ inverse @ (a - b) / reducing(gaussian, y, y).mean()

            return reducing(f, x, y).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(*args[:2])

    assert_trees_close(summary(pair_reduce), summary(dense))


@pytest.fixture
def on_cpu(platform):
    if platform == "cuda":
        pytest.skip("the mesh has CPU devices")
    return platform


@pytest.mark.parametrize("reduce", ["sum", "logsumexp", "min"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.halved
@pytest.mark.every_lowering
def test_the_rows_of_x_stay_on_their_devices(kind, reduce, on_cpu, args):
    mesh = jax.make_mesh((4,), ("rows",), (kind,))
    ours = model(pair_reduce, reduce)
    f = jax.jit(lambda *a: (ours(*a), jax.grad(loss_of(ours))(a)))
    expected = f(*args)
    with jax.set_mesh(mesh):
        x = jax.device_put(args[0], NamedSharding(mesh, P("rows")))
        found = f(x, *args[1:])
        text = f.lower(x, *args[1:]).compile().as_text()
    assert_trees_close(found, expected)
    assert found[0].sharding.is_equivalent_to(x.sharding, 2)
    assert "all-gather" not in text or on_cpu == "reference"


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.halved
def test_rows_of_both_sides_may_be_split(reduce, args):
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Explicit,))
    x = args[0]

    def f(x):
        return jnp.sin(pair_reduce(gaussian, x, x, reduce, exclude_self=True)).sum()

    expected = jax.value_and_grad(f)(x)
    with jax.set_mesh(mesh):
        found = jax.jit(jax.value_and_grad(f))(jax.device_put(x, P("rows")))
    assert_trees_close(found, expected)


@pytest.mark.parametrize("reduce", ["sum", "logsumexp", "min"])
@pytest.mark.cases(emulated=1)
@pytest.mark.halved
def test_inside_shard_map(reduce, on_cpu, args):
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,))

    def f(x, y, width):  # What it closes over differs from device to device.
        return model(pair_reduce, reduce)(x, y, width + jnp.cos(x).mean())

    def by_parts(x, *rest):
        return jnp.concatenate([f(part, *rest) for part in jnp.split(x, 4)])

    split = jax.shard_map(f, mesh=mesh, in_specs=(P("rows"), P(), P()), out_specs=P("rows"))
    found, expected = (jax.jit(jax.value_and_grad(loss_of(g)))(args) for g in (split, by_parts))
    assert_trees_close(found, expected)
