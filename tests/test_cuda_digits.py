"""The five core operators and their gradients, as the digits example calls them on its data."""

import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paths import gpu
from probes import assert_trees_close
from sklearn.datasets import load_digits

pytestmark = pytest.mark.arithmetic

digits = pytest.importorskip("examples.digits")


def plain_cdist(x, y):
    squares = ((x[:, None] - y) ** 2).sum(-1)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def plain_bce(x, y, pos_weight):
    return (pos_weight * y * jax.nn.softplus(-x) + (1 - y) * jax.nn.softplus(x)).mean()


PLAIN = types.SimpleNamespace(
    atanh=jnp.arctanh,
    reciprocal=jnp.reciprocal,
    addcmul=lambda a, b, c: a + b * c,
    binary_cross_entropy_with_logits=plain_bce,
    cdist=plain_cdist,
)
# For each operator, the functor or reduction of its kernel, and that of its gradient's.
KERNELS = [
    *(
        rf"Map<\S*::{op}{grad}\b"
        for op in ("Atanh", "Reciprocal", "Addcmul")
        for grad in ("", "Grad")
    ),
    r"Map<\S*::BceMean\b",
    r"Map<\S*::BceGradInput\b",
    r"(Tile|Teams)<\S*::Euclidean<",
    r"Gradient(Tile|Runs)<\S*::Euclidean<",
]


def logits_loss_and_gradients(model, images, labels):
    loss, gradients = jax.value_and_grad(digits.loss, (0, 1))(model, images, labels)
    return digits.logits(model, images), loss, gradients


def test_the_model_and_its_gradients_are_as_in_float64(cuda):
    pixels, labels = load_digits(return_X_y=True)
    images = np.float32(pixels)
    with gpu():
        model = digits.initial_model(images, labels)
        cuda.module.take_launches()
        actual = jax.block_until_ready(jax.jit(logits_loss_and_gradients)(model, images, labels))
    launched = "\n".join(name for name, *_ in cuda.module.take_launches())
    assert [kernel for kernel in KERNELS if not re.search(kernel, launched)] == []

    with jax.enable_x64(), mock.patch.object(digits, "jaxops15", PLAIN):
        wide = jax.tree.map(np.float64, model)
        expected = jax.jit(lambda *args: logits_loss_and_gradients(*args))(wide, pixels, labels)
    assert cuda.module.take_launches() == []
    assert_trees_close(actual, jax.tree.map(np.float32, expected), 1e-5)
