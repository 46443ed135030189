"""What a user's function reads from outside, and what it may not do."""

import gc
import logging
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import io_callback
from pairwise import dense, gaussian, rows
from probes import assert_trees_close, kernels_in
from random_functions import folding_jit

import jaxops15
from jaxops15 import pair_reduce

X, Y = np.float32([[0.5], [1]]), np.float32([[0.25], [2], [3]])
# Each takes a function of one number.
CALLERS = {
    "pair_reduce": lambda g: pair_reduce(lambda a, b: g(a @ b), X, Y),
    "radius_reduce": lambda g: jaxops15.radius_reduce(lambda d, *_: g(d @ d), X, Y, 1.2),
    "cdist": lambda g: jaxops15.cdist(X, Y, metric=lambda a, b: g(a @ b)),
    "kernel_matmul": lambda g: jaxops15.kernel_matmul(X, Y, Y, kernel=g, metric="sqeuclidean"),
}


def test_constants_keep_their_order_under_jit(platform):
    y = jnp.array([[0.0, 1, 10], [0, 2, 20], [0, 3, 30]])

    def both(x):
        columns = y[:, np.array([1, 2])]
        return pair_reduce(lambda a, b: a * b[1:], x, y), pair_reduce(jnp.multiply, x, columns)

    np.testing.assert_array_equal(folding_jit(both)(jnp.ones((1, 1))), [[[6, 60]]] * 2)


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, a):
        return self.scale * a


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.halved
def test_a_function_is_read_anew_at_each_call(caller):
    call, g = CALLERS[caller], Scaled(1.0)
    unit = call(g)
    for g.scale in (3.3, 4.4, 2, jnp.float32(5)):
        assert_trees_close(call(g), g.scale * unit)

    def loss(scale):
        g.scale = scale
        return call(g).sum()

    assert_trees_close(jax.grad(loss)(1.5), unit.sum())


def test_indices_and_rules_are_read_anew_too(rng):
    x, y = rows(rng, (4, 3), (5, 3))
    column, slope = np.array([0]), [2.0]
    identity = jax.custom_jvp(lambda a: a)
    identity.defjvp(lambda a, t: (a[0], slope[0] * t[0]))

    def f(a, b):
        return identity(a[column] * b[0])

    for column[0], slope[0] in ((0, 2.0), (2, 2.0), (2, 3.0)):
        gradient = jax.grad(lambda x: pair_reduce(f, x, y).sum())(x)
        expected = np.zeros_like(x)
        expected[:, column] = slope[0] * y[:, 0].sum()
        assert_trees_close(gradient, expected)


def test_a_new_function_of_the_same_form_compiles_nothing_and_is_not_kept(caplog):
    def call(width):
        weights = jnp.full(1, width)

        def f(a, b):
            return jax.nn.relu(gaussian(a / width, b * weights))

        pair_reduce(f, X, Y)
        return weakref.ref(f), weakref.ref(weights)

    call(0.3)
    with jax.log_compiles(True), caplog.at_level(logging.WARNING):
        references = call(0.7)
    assert "Compiling" not in caplog.text
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def forces_loss(reducing, activation_of):
    """Of a weight, as in training on forces."""

    def loss(weight):
        def energy(x):
            activation = activation_of(weight)
            return reducing(lambda a, b: activation(weight * (a - b)).sum(), x, Y).sum()

        return energy(X) + (jax.grad(energy)(X) ** 2).sum()

    return loss


def with_vjp(_):
    wave = jax.custom_vjp(jnp.sin)
    wave.defvjp(lambda a: (wave(a), a), lambda a, g: (2 * jnp.cos(a) * g,))
    return wave


def test_a_gradient_of_a_gradient_through_a_custom_vjp(platform):
    ours, plain = (jax.jit(jax.grad(forces_loss(r, with_vjp))) for r in (pair_reduce, dense))
    assert_trees_close(ours(0.7), plain(0.7))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
@pytest.mark.halved
def test_a_rule_may_close_over_a_tracer(kind):
    def gradient(slope):
        def f(a, b):
            identity = getattr(jax, f"custom_{kind}")(lambda c: c)
            if kind == "jvp":
                identity.defjvp(lambda c, t: (c[0], slope * t[0]))
            else:
                identity.defvjp(lambda c: (c, None), lambda _, g: (slope * g,))
            return identity(a @ b)

        return jax.grad(lambda x: pair_reduce(f, x, Y).sum())(X)

    found = jax.jit(jax.vmap(gradient))(jnp.array([2.0, 3.0]))
    np.testing.assert_allclose(found[..., 0], np.outer([2, 3], [Y.sum()] * 2))


def test_the_index_of_a_named_axis():
    def call(x):
        return pair_reduce(lambda a, b: a @ b * lax.axis_index("i") + lax.psum(1, "i"), x, Y)

    expected = np.arange(4)[:, None] * X[:, 0] * Y.sum() + 12
    mapped = jax.vmap(call, axis_name="i")
    assert kernels_in(mapped, np.stack([X] * 4)) == ["pair_formula"]
    np.testing.assert_allclose(mapped(np.stack([X] * 4)), expected)
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(call, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    np.testing.assert_allclose(jax.jit(sharded)(np.tile(X, (4, 1))), expected.ravel())


@pytest.mark.filterwarnings("ignore:.*it uses complex")
def test_the_gradient_for_a_complex_number():
    def loss(reducing, z):
        return reducing(lambda a, b: abs(jnp.exp(z * (a @ b)) + 1), X, Y).sum()

    ours, plain = (
        jax.jit(jax.grad(loss, 1), static_argnums=0)(r, 0.2 + 1j) for r in (pair_reduce, dense)
    )
    assert_trees_close(ours, plain)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda a: a, "it must take two arguments"),
        (lambda a, b: jax.debug.print("{}", a, ordered=True) or a, "without ordered=True"),
        (lambda a, b: io_callback(abs, a, a, ordered=True), "pairs have no order"),
        (lambda a, b: a * 1j, "real and imaginary parts"),
    ],
)
def test_what_cannot_work_names_the_remedy(f, message):
    with pytest.raises(TypeError, match=message):
        pair_reduce(f, X, Y)


def test_a_ref_names_the_remedy():
    reference = jax.new_ref(jnp.ones(1))
    with pytest.raises(TypeError, match=r"uses a Ref from outside.*Read it beforehand"):
        pair_reduce(lambda a, b: jax.ref.set(reference, ..., a * b) or a, X, Y)


def test_a_collective_of_the_pair_names_the_remedy():
    def call(x):
        return pair_reduce(lambda a, b: lax.psum(a * b, "i"), x, Y)

    with pytest.raises(TypeError, match="apply the collective to the result"):
        jax.vmap(call, axis_name="i")(X[None])


def test_a_flax_module_must_have_its_variables():
    linen = pytest.importorskip("flax.linen", reason="Flax is no dependency of the tests")

    class Model(linen.Module):
        is_prepared: bool

        @linen.compact
        def __call__(self):
            layer = linen.Dense(2)
            if self.is_prepared:
                layer(jnp.zeros(1))
            return [r(lambda a, b: layer(a - b), X, Y) for r in (pair_reduce, dense)]

    with pytest.raises(TypeError, match="Call the module once beforehand"):
        Model(False).init(jax.random.key(0))
    assert_trees_close(*Model(True).init_with_output(jax.random.key(0))[0])
