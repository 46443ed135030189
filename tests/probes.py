"""Ways to transform a function, and to look at the outcome."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def scalar(function):
    """A loss whose second derivative involves both of the function's."""
    return lambda *args: jnp.sin(function(*args)).sum()


def loss_of(f):
    return lambda args: scalar(f)(*args)


def direction(args):
    return jax.tree.map(jnp.cos, args)


def along(f):
    """The derivative along a fixed direction, in forward mode."""
    return lambda args: jax.jvp(f, [args], [lax.stop_gradient(direction(args))])[1]


def against(f):
    """The same in reverse mode."""

    def derivative(args):
        dot = functools.partial(jnp.vdot, precision="highest")
        products = jax.tree.map(dot, jax.grad(f)(args), lax.stop_gradient(direction(args)))
        return sum(jax.tree.leaves(products))

    return derivative


def kernels_in(function, *args):
    text = jax.jit(function).lower(*args).compile().as_text()
    return sorted(re.findall(r'custom_call_target="(?:jaxops15|emulated)_(\w+)_v\d+"', text))


def assert_trees_close(actual, expected, tolerance=2e-5):
    """To within `tolerance` of each array's largest element."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        assert np.isfinite(e).all()
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * np.max(np.abs(e), initial=0))
