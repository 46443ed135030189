"""The kernels of kernel sums, and their `custom_vjp` rule.

Queries are (n, e): the features and then the scale. Points are (m, f): the features, the log-weight
and then the values. So a derivative has two sides, as cdist's has, and a third for the weights.
"""

import functools

import jax
from jax import Array

from jaxops15._core import autodiff
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature
from jaxops15._distance import gradients, scratch, sum_reference


def _result_sizes(sizes: dict) -> dict:
    return {"c": 1 if sizes["reduction"] == "logsumexp" else sizes["f"] - sizes["e"], "s": 2}


# The second result has each row's shift and total weight, which only the gradient reads.
sums = Kernel(
    "kernel_sum",
    Signature("ne,mf,ud->nc,ns", splittable="n", derived=_result_sizes),
    sum_reference.sums,
    scratch.for_kernel_sum,
)


def _backward(side: int, name: str, own: str) -> Kernel:
    vjp = Kernel(
        f"kernel_sum_vjp_{name}",
        Signature(f"nc,ne,mf,nc,ns,ud->{own}", splittable="n"),
        functools.partial(sum_reference.vjp, side),
        functools.partial(scratch.for_kernel_vjp, side),
    )
    jvp = Kernel(
        f"kernel_sum_jvp_{name}",
        Signature(f"{own},ne,mf,nc,ns,ud->nc", splittable="n"),
        functools.partial(sum_reference.jvp, side),
    )
    autodiff.define_transposes(vjp, jvp)
    return vjp


_grad_queries = _backward(0, "x", "ne")
_grad_points = _backward(1, "y", "mf")
_grad_weights = _backward(2, "w", "nd")


def _fwd(call: Call, *operands: Array) -> tuple[list[Array], tuple]:
    results = sums(*operands, call=call)
    return results, (operands, jax.lax.stop_gradient(results))


def _bwd(call: Call, residuals: tuple, g: Array) -> tuple[Array, ...]:
    (queries, points, *weights), results = residuals
    operands = g, queries, points, *results, *weights
    return (
        autodiff.cotangent(_grad_queries, jax.typeof(queries), *operands, call=call),
        autodiff.cotangent(_grad_points, jax.typeof(points), *operands, call=call),
        *(
            gradients.weights_cotangent(_grad_weights, queries[..., :-1], w, operands, call)
            for w in weights
        ),
    )


autodiff.define_gradient(sums, _fwd, _bwd)
