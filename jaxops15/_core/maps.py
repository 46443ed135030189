"""Elementwise kernels, which may also sum over some of their dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import autodiff, mesh_axes
from jaxops15._core.arguments import compute_dtype, rounded
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature

# On CUDA, a long sum is shared among blocks, each of which leaves a float64 in scratch. These are
# enough blocks to fill a GPU with columns as well, and few enough terms to keep each one busy.
_MOST_PARTIAL_SUMS = 1 << 18
_TERMS_PER_PARTIAL_SUM = 64


def map_kernel(
    name: str,
    arity: int,
    formula: Callable[..., Array],
    *,
    mean: bool = False,
    kind: type[Kernel] = Kernel,
) -> Kernel:
    """A kernel for the functor `name`, which computes `formula` of `arity` operands.

    A mean takes one more operand, the count by which each sum is divided.
    """
    signature = Signature("," * (arity + mean - 1) + "->")

    def reference(*operands: Array, sum_axes: tuple[int, ...]) -> Array:
        total = formula(*jnp.broadcast_arrays(*operands)[:arity]).sum(sum_axes, keepdims=True)
        return total / operands[-1] if mean else total

    return kind(name, signature, reference, cuda_scratch=map_scratch)


def map_scratch(operands: Sequence[Any], call: Call) -> Any:
    """The bytes that a map would like on CUDA."""
    sizes = Signature("," * (len(operands) - 1) + "->").sizes(operands)
    terms = math.prod(sizes.values()) if call.sum_axes else 0
    return 8 * jax.core.min_dim(terms // _TERMS_PER_PARTIAL_SUM, _MOST_PARTIAL_SUMS)


def derivative_kernel(
    name: str, arity: int, formula: Callable[..., Array], *, kind: type[Kernel] = Kernel
) -> Kernel:
    """A map that is linear in its first operand. Being diagonal, it is its own transpose."""
    kernel = map_kernel(name, arity, formula, kind=kind)

    def transpose(wanted: Any, *operands: Array, call: Call) -> Array:
        sizes = kernel.signature.sizes(operands)
        shape = tuple(1 if sizes[i] == 1 else size for i, size in enumerate(wanted.shape))
        if shape == wanted.shape:
            return autodiff.cotangent(kernel, wanted, *operands, call=call)
        narrow = mesh_axes.narrowed(wanted, shape).update(dtype=compute_dtype(wanted.dtype))
        like = jnp.zeros(wanted.shape, bool, out_sharding=mesh_axes.explicit_sharding(wanted))
        result = autodiff.cotangent(kernel, narrow, *operands, call=call)
        return _BROADCAST(result, like, call=Call(wanted.dtype, wanted.weak_type))

    autodiff.define_linear(kernel, transpose)
    return kernel


def define_partials(kernel: Kernel, partials: Callable[..., Sequence[tuple | None]]) -> None:
    """Gives a map its `custom_vjp` rule.

    `partials(g, *operands)` has an entry per operand: a derivative kernel followed by its operands,
    or None if there is no gradient. XLA never sees the kernels whose results are not wanted.
    """

    def fwd(call: Call, *operands: Array) -> tuple[Array, Sequence[Array]]:
        return kernel(*operands, call=call), operands

    def bwd(call: Call, operands: Sequence[Array], g: Array) -> tuple[Array | None, ...]:
        return tuple(
            autodiff.cotangent(partial[0], jax.typeof(operand), *partial[1:], call=call)
            if partial
            else None
            for operand, partial in zip(operands, partials(g, *operands), strict=True)
        )

    autodiff.define_gradient(kernel, fwd, bwd)


class _Sum(Kernel):
    def __call__(self, *operands: Array, call: Call) -> Array:
        if call.sum_axes:
            return super().__call__(*operands, call=call)
        return rounded(jnp.asarray(operands[0]), call.dtype)  # The kernel would only copy.


SUM = derivative_kernel("sum", 1, lambda x: x, kind=_Sum)

# Broadcasts to the shape of a second operand, which is never read. Unlike JAX's own broadcast it
# transposes to SUM, so a gradient that is turned into a tangent and back stays native.
_BROADCAST = Kernel(
    "broadcast", Signature(",->"), lambda x, like, sum_axes: jnp.broadcast_arrays(x, like)[0]
)
autodiff.define_linear(
    _BROADCAST, lambda wanted, g, _, call: autodiff.cotangent(SUM, wanted, g, call=call)
)
