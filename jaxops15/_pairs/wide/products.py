"""A matrix of pairs times columns, by the kernels of `cdist` and of its gradient.

The sum of `weights[j, i] * of_x[i, c] * of_y[j, c]` is linear in each of its three arrays. So its
derivative for one, which is a product of the other two, has such products as its own derivatives.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import autodiff, compat, folding, maps
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Fold, Signature
from jaxops15._pairs import kernels
from jaxops15._pairs.scan import scan

_CORES = {"weights": "mn", "of_x": "nc", "of_y": "mc"}


def multiply(weights: Array, columns: Array, is_cotangent: bool) -> Array:
    """(..., n, c), from (..., m, n) and (..., m, c).

    A weight of zero adds nothing, even against NaN. Nor does a zero among a cotangent's columns.
    """
    call = Call(weights.dtype).with_attributes(is_cotangent=is_cotangent)
    return _KERNELS["of_x"](weights, columns, call=call)


def _others(wanted: str) -> list[str]:
    return [name for name in _CORES if name != wanted]


def _product(wanted: str, a: Array, b: Array, *, sum_axes: tuple, is_cotangent: bool) -> Array:
    signature, call = _KERNELS[wanted].signature, Call(a.dtype, sum_axes=sum_axes)

    def unfolded(a: Array, b: Array, call: Call) -> Array:
        fast = _by_kernels(wanted, a, b, call)
        if not is_cotangent:
            return fast
        watched = [a, b] if wanted == "weights" else [fast]  # Whichever are the smaller.
        is_finite = jnp.stack([jnp.isfinite(array).all() for array in watched]).all()
        return jax.lax.cond(is_finite, lambda: fast, lambda: _term_by_term(wanted, a, b, call))

    if fold := folding.find(signature, [a, b], call, 0):
        return folding.apply(unfolded, signature, call, *fold, a, b)
    return unfolded(a, b, call)


def _by_kernels(wanted: str, a: Array, b: Array, call: Call) -> Array:
    """The "dot" metric is minus a product, and its gradient does not read its own side."""
    call = call.with_attributes(metric="dot", p=2.0)
    if wanted == "weights":
        each = kernels.distances(b, -a, call=call.but(sum_axes=()))
        return maps.SUM(each, call=Call(a.dtype, sum_axes=call.sum_axes)) if call.sum_axes else each
    own = jnp.zeros(
        (*(1,) * (a.ndim - 2), a.shape[-1 if wanted == "of_x" else -2], b.shape[-1]), a.dtype
    )
    if wanted == "of_x":
        return -kernels.grad_x2(a, b, own, a, call=call)
    return kernels.grad_x1(a, own, -b, a, call=call)


def _term_by_term(wanted: str, a: Array, b: Array, call: Call) -> Array:
    """Here a zero in either factor silences the other."""
    given = dict(zip(_others(wanted), (a, b), strict=True))
    axis = {"weights": -1, "of_x": -3, "of_y": -2}[wanted]

    def step(of_y: Array, of_x: Array, *weights: Array) -> Array:
        first, second = {
            "weights": (of_y, of_x),
            "of_x": (of_y, *weights),
            "of_y": (of_x, *weights),
        }[wanted]
        terms = jnp.where((first == 0) | (second == 0), 0, first * second)
        return terms.sum((*call.sum_axes, axis), keepdims=True)

    sides = [given.get("of_y", a[..., :1]), given.get("of_x", a[..., :1, :].mT)]
    more = [] if wanted == "weights" else [a[..., None]]
    return scan(step, *sides, *more, add=wanted == "of_y", width=b.shape[-1]).squeeze(axis)


def _jvp(wanted: str, primals: Sequence[Array], tangents: Sequence[Any], call: Call) -> Any:
    kernel, (a, b) = _KERNELS[wanted], primals
    result, changed = kernel(a, b, call=call), [(tangents[0], b), (a, tangents[1])]
    terms = [
        kernel(*both, call=call)
        for both, t in zip(changed, tangents, strict=True)
        if autodiff.is_moving(t)
    ]
    return result, autodiff.total(terms, result)


def _transpose(wanted: str, g: Any, *operands: Any, call: Call) -> list[Array | None]:
    given = dict(zip(_others(wanted), operands, strict=True))
    (linear,) = (name for name, a in given.items() if compat.is_undefined_primal(a))
    if isinstance(g, compat.Zero):
        return [None, None]
    kernel, type_ = _KERNELS[linear], given[linear].aval
    known = [(given | {wanted: g})[name] for name in _others(linear)]
    found = autodiff.cotangent(kernel, type_, *known, call=call.with_attributes(is_cotangent=True))
    return [
        autodiff.summed_to(maps.SUM, type_, found) if name == linear else None for name in given
    ]


def _kernel(wanted: str) -> Kernel:
    text = f"{','.join(_CORES[name] for name in _others(wanted))}->{_CORES[wanted]}"
    signature = Signature(text, folds=[Fold("c", 1)])
    kernel = Kernel(f"product_for_{wanted}", signature, functools.partial(_product, wanted))
    kernel.set_jvp(functools.partial(_jvp, wanted))
    kernel.set_transpose(functools.partial(_transpose, wanted))
    return kernel


_KERNELS = {wanted: _kernel(wanted) for wanted in _CORES}
