"""Differentiation, control flow and batching, against the same formulas in plain JAX."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from plugins.sharing import expected_of, jit_once
from probes import against, along, assert_trees_close, direction, kernels_in, loss_of, scalar
from table import MAIN, MAIN_DISTANCES, OPS, each, named

import jaxops15


def agree(op, transform, args, tolerance=2e-5):
    """`transform(f)` is a function of the tuple of arguments."""
    actual = jit_once(transform(op.function))(args)
    assert_trees_close(actual, expected_of(transform(op.plain), args), tolerance)


@each(OPS + named("knn", "kernel_matmul", "pdist", "paired_distances"))
@pytest.mark.cases(emulated=8, reference=4)
@pytest.mark.halved
def test_forward_mode(op, backend, rng):
    agree(op, lambda f: along(lambda args: f(*args)), op.arguments(rng))


@each(MAIN + MAIN_DISTANCES)
@pytest.mark.halved
def test_jacobians_and_linearize(op, rng):
    def jacobians(f):
        def run(args):
            _, linear = jax.linearize(f, *args)
            pulled = jax.linear_transpose(linear, *args)(f(*args))
            both = [jacobian(f, op.argnums)(*args) for jacobian in (jax.jacfwd, jax.jacrev)]
            return both, linear(*direction(args)), pulled

        return run

    agree(op, jacobians, op.arguments(rng))


@each(OPS + MAIN_DISTANCES + named("pdist"))
@pytest.mark.halved
def test_hessian_vector_products_in_every_order_of_the_modes(op, rng):
    def products(f):
        loss = loss_of(f)
        orders = along(jax.grad(loss)), jax.grad(along(loss)), jax.grad(against(loss))
        return lambda args: [order(args) for order in (*orders, along(along(loss)))]

    with jax.enable_x64():
        agree(op, products, op.arguments(rng, "float64"), 1e-9)


@each(MAIN)
@pytest.mark.halved
def test_hessians_and_third_derivatives(op, rng):
    def derivatives(f):
        loss = loss_of(f)
        return lambda args: (jax.hessian(loss)(args), jax.grad(along(against(loss)))(args))

    agree(op, derivatives, op.arguments(rng), 1e-4)


def in_scan(f):
    def step(args, scale):
        return jax.tree.map(lambda a: a * scale, args), f(args)

    return lambda args: lax.scan(step, args, jnp.array([0.9, 0.8]))[1].sum()


def in_cond(f):
    return lambda args: lax.cond(args[0].sum() < 1e9, f, lambda args: args[0].sum(), args)


@each(MAIN)
@pytest.mark.parametrize("wrap", [in_scan, in_cond, jax.checkpoint])
@pytest.mark.halved
def test_derivatives_through_and_inside_control_flow(op, wrap, rng):
    def derivatives(f):
        loss = loss_of(f)
        through = jax.grad(wrap(loss)), along(wrap(loss)), along(jax.grad(wrap(loss)))
        inside = jax.grad(wrap(along(loss))), along(wrap(against(loss)))
        return lambda args: [derivative(args) for derivative in (*through, *inside)]

    agree(op, derivatives, op.arguments(rng), 1e-4)


@each(MAIN_DISTANCES)
def test_second_derivatives_through_a_scan(op, rng):
    agree(op, lambda f: along(jax.grad(in_scan(loss_of(f)))), op.arguments(rng), 1e-4)


@each(MAIN)
def test_forward_mode_through_a_while_loop(op, rng):
    def looped(f):
        def run(args):
            def step(state):
                return state[0] + 1, state[1] * 0.5 + loss_of(f)(args)

            return lax.while_loop(lambda state: state[0] < 3, step, (0, 0.0))[1]

        return along(run)

    agree(op, looped, op.arguments(rng))


@each(MAIN + named("knn", "kernel_matmul", "pdist"))
@pytest.mark.halved
@pytest.mark.every_lowering
def test_any_in_axes_nested_and_partial(op, platform, rng):
    # The first argument is batched by the outer map, on its last axis, and the last argument by the
    # inner one. With a single argument, both maps are over that.
    args = list(op.arguments(rng))
    outer, inner = [None] * len(args), [None] * len(args)
    args[-1] = jnp.stack([args[-1] * scale for scale in (1, 0.9, 0.8)])
    args[0] = jnp.stack([args[0], 0.7 * args[0]], -1)
    outer[0], inner[-1] = -1, 0

    def mapped(f):
        def over_both(f):
            return jax.vmap(jax.vmap(f, tuple(inner)), tuple(outer))

        def run(args):
            per_example = over_both(jax.grad(scalar(f), op.argnums))(*args)
            shared = jax.grad(scalar(over_both(f)), op.argnums)(*args)
            return over_both(f)(*args), per_example, shared, along(lambda a: over_both(f)(*a))(args)

        return run

    agree(op, mapped, tuple(args))


def test_a_cotangent_that_is_shared_among_batches_is_transposed(rng):
    (op,) = named("cdist")
    x, y = op.arguments(rng, batch=(3,))

    def transposed(f):
        def pull(g):
            return jax.vmap(lambda x, y: jax.vjp(f, x, y)[1](g))(x, y)

        return lambda g: jax.grad(lambda g: sum((d**2).sum() for d in pull(g)))(g)

    agree(op, transposed, jnp.ones((8, 12)).cumsum(0))


@each(named("atanh", "reciprocal", "addcmul", "bce-none", "cdist"))
def test_an_unbatched_operand_is_not_copied_nor_its_gradient_built_per_batch(op, rng):
    batch = 1009  # No other dimension has this size.
    first, *rest = op.arguments(rng)
    first = jax.ShapeDtypeStruct((batch, *first.shape), first.dtype)
    mapped = jax.vmap(op.function, (0, *[None] * len(rest)))
    result = jax.eval_shape(mapped, first, *rest)

    def step(g, *args):
        value, pullback = jax.vjp(mapped, *args)
        return value, pullback(g)

    text = jax.jit(step).lower(result, first, *rest).compile().as_text()
    batched = {tuple(map(int, s.split(","))) for s in re.findall(rf"f32\[({batch}[\d,]*)\]", text)}
    assert {np.prod(shape) for shape in batched} == {first.size, result.size}
    assert "broadcast(" not in re.sub(r".*constant.*", "", text)
    assert " reduce(" not in text


def test_the_forward_mode_of_cdist_is_native(rng):
    x, y = named("cdist")[0].arguments(rng)
    tangent = along(lambda args: jaxops15.cdist(*args))
    assert kernels_in(tangent, (x, y)) == ["cdist", "cdist_jvp_x1", "cdist_jvp_x2"]
    assert kernels_in(along(lambda y: jaxops15.cdist(x, y)), y) == ["cdist", "cdist_jvp_x2"]


@pytest.mark.parametrize("p", [2, 3, np.inf])
@pytest.mark.parametrize(
    "product",
    [lambda f: along(jax.grad(f)), lambda f: jax.grad(along(f)), lambda f: jax.grad(against(f))],
    ids=["forward-over-reverse", "reverse-over-forward", "reverse-over-reverse"],
)
def test_a_hessian_vector_product_takes_under_a_gibibyte(product, p):
    x = jax.ShapeDtypeStruct((4096, 128), "float32")
    loss = loss_of(functools.partial(jaxops15.cdist, p=p))
    compiled = jax.jit(product(loss)).lower((x, x)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30
