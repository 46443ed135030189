"""No matrix product runs at the default precision, which is TF32 on a GPU. This needs no GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from formulas import BOOLEAN, WEIGHTED
from table import DISTANCES, PUBLIC

import jaxops15
from jaxops15._pairs.catalog import NAMES

ROWS, WEIGHTS = (8, 3), (3,)


def with_metric(function, metric, parameter=None):
    def call(x, *value):
        return function(x, metric=metric, **({parameter: value[0]} if value else {}))

    return call, ROWS, *{None: [], "VI": [(3, 3)]}.get(parameter, [WEIGHTS])


# A function, and the shapes of its arguments.
CASES = {
    **{op.name: (op.function, *op.shapes()) for op in PUBLIC + DISTANCES},
    **{
        name: with_metric(jaxops15.pdist, name, "w" if name in [*WEIGHTED, *BOOLEAN] else None)
        for name in NAMES
    },
    "hamming": with_metric(jaxops15.pdist, "hamming", "w"),
    "V": with_metric(lambda x, **k: jaxops15.knn(x, x, 2, **k), "seuclidean", "V"),
    "VI": with_metric(lambda x, **k: jaxops15.knn(x, x, 2, **k), "mahalanobis", "VI"),
    "kernel_matmul-dot": with_metric(lambda x, **k: jaxops15.kernel_matmul(x, x, x, **k), "dot"),
    "to a matrix": (jaxops15.squareform, (6,)),
}


def total(tree):
    return sum(jnp.sin(a).sum() for a in jax.tree.leaves(tree))


def forward(f):
    return lambda args: total(jax.jvp(f, [args], [args]))


def reverse(f):
    return lambda args: total(jax.value_and_grad(f)(args))


def careless_products(function, *shapes):
    """In the function, and in its first and second derivatives in every order of the modes."""

    def derivatives(*args):
        firsts = [mode(lambda args: total(function(*args))) for mode in (forward, reverse)]
        return [mode(first)(args) for first in firsts for mode in (forward, reverse)]

    lower = jax.export.export(
        jax.jit(derivatives), platforms=["cuda"], disabled_checks=jaxops15.export_checks()
    )
    text = lower(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)).mlir_module()
    products = re.findall(r"stablehlo\.(?:dot|convolution|einsum).*", text)
    return [line for line in products if line.count("HIGHEST") < 2]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.halved
def test_no_product_has_the_default_precision(name):
    assert careless_products(*CASES[name]) == []


def test_one_in_a_rule_of_jax_would_be_found():
    assert careless_products(functools.partial(jnp.linalg.qr, mode="r"), ROWS)
