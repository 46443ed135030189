"""The kernels of kernel sums and of their derivatives.

Their operands end in a `sum_reference.Sum`. Attributes name arrays by the letters of
`sum_reference.LETTERS`: `moving` has those whose tangents are given, and `wrt` those whose
gradients stand side by side in the result. An operand that a call does not read is a placeholder.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import mesh_axes
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import POINTS, Call, Fold, Merging, Signature
from jaxops15._pairs import scratch, sum_reference
from jaxops15._pairs.reducers import logsumexp

_PAIRS = "nd,md,n,m,nx,mc"
_SUM = f"{_PAIRS},nc,ns,ud"
_TANGENTS = "nd,md,n,m,mc,ud"


def _sizes(sizes: dict) -> dict:
    widths = sum_reference.widths(sizes.get("wrt", ""), sizes["d"], sizes["c"])
    return {"s": 2, "r": sum(widths)}


def _merged(first: list[Array], second: list[Array], call: Call, _: Any) -> list[Array]:
    """The sums and the totals for the points of both."""
    reduction = dict(call.attributes)["reduction"]
    if reduction == "sum":
        return [first[0] + second[0], first[1]]
    shifts, weights = zip(*(jnp.split(own[1], 2, -1) for own in (first, second)), strict=True)
    shift = jnp.maximum(*shifts)
    one, other = (
        a * logsumexp.rescaling(own, shift) for a, own in zip(weights, shifts, strict=True)
    )
    total = one + other
    if reduction == "mean":
        divisor = jnp.where(total == 0, 1, total)
        result = first[0] * (one / divisor) + second[0] * (other / divisor)
    else:  # The reference's totals do not show a query's NaN.
        is_nan = jnp.isnan(first[0]) | jnp.isnan(second[0])
        result = jnp.where(is_nan, jnp.nan, logsumexp.log_total(shift, total))
    return [result, jnp.concatenate([shift, total], -1)]


class _Derivative(Kernel):
    """Given the totals for all the points, its results for each device's points add up."""

    def reference(self, *operands: Array, call: Call) -> Array:
        """It leaves the totals unread and finds them again, for which it needs all the points."""
        if dict(call.attributes)["reduction"] == "sum":
            return super().reference(*operands, call=call)
        arrays = [*map(jnp.asarray, operands)]
        whole = (
            mesh_axes.gathered(a, [i for i, label in enumerate(labels) if label == POINTS])
            for a, labels in zip(arrays, self.signature.operand_labels(arrays), strict=True)
        )
        wanted = self._result_types(*map(jax.typeof, arrays), call=call)
        return mesh_axes.placed_like(super().reference(*whole, call=call), wanted)


def _signature(
    first: str, rest: str, results: str, values: int | None = None, merge: Any = None
) -> Signature:
    """A batch of values joins their columns, and one of queries their rows."""
    x = len(first.split(",")) if first else 0
    folds = (
        Fold("c", x + 5 if values is None else values, unaffected="s"),
        Fold("n", x, unless="spans"),
    )
    text = f"{first}{',' * bool(first)}{rest}->{results}"
    merging = Merging(indices="nx", merge=merge)
    return Signature(
        text, splittable="n", derived=_sizes, folds=folds, announces="exclusions", merging=merging
    )


# The second result has each query's shift and total weight, which only derivatives read.
sums = Kernel(
    "kernel_sum_v2",
    _signature("", f"{_PAIRS},ud", "nc,ns", merge=_merged),
    sum_reference.sums,
    scratch.for_kernel_sum,
)

# From a cotangent: by side, and for the values alone, which is the transposed product.
gradients = {
    side: _Derivative(
        name,
        _signature("nc", _SUM, result, values=0 if side == "v" else None),
        sum_reference.gradient,
        functools.partial(scratch.for_kernel_gradient, side == "x"),
    )
    for side, name, result in (
        ("x", "kernel_sum_vjp_x_v2", "nr"),
        ("y", "kernel_sum_vjp_y_v2", "mr"),
        ("v", "kernel_sum_vjp_v", "mc"),
    )
}

# On a GPU, the rest are their references, which work on blocks of native distances.
tangent = _Derivative(
    "kernel_sum_jvp", _signature(_TANGENTS, _SUM, "nc"), sum_reference.tangent, cpu=True
)

# A gradient's tangent. It takes the tangents of the cotangent and of the arguments; then those of
# the sums and of the totals' logarithms, which follow from them; and then the cotangent.
curvatures = {
    side: _Derivative(
        f"kernel_sum_hvp_{side}",
        _signature(f"nc,{_TANGENTS},nc,nu,nc", _SUM, result),
        sum_reference.curvature,
        cpu=True,
    )
    for side, result in (("x", "nr"), ("y", "mr"))
}
curvatures["v"] = curvatures["y"]

# A tangent's tangent, along the first set of tangents, which the attribute `outer` names.
second_tangent = _Derivative(
    "kernel_sum_jvp_jvp",
    _signature(f"{_TANGENTS},{_TANGENTS}", _SUM, "nc"),
    sum_reference.second_tangent,
)
