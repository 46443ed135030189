"""The pairwise kernels. x1 is (n, d) and x2 is (m, d); all take the attributes `metric` and `p`."""

import functools
from typing import Any

from jax import Array

from jaxops15._core import autodiff, mesh_axes
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature
from jaxops15._distance import reference, scratch


def _backward(side: int, rows: str) -> Kernel:
    """The gradient for one side, from (cotangent, x1, x2, distances), and its transpose."""
    vjp = Kernel(
        f"cdist_vjp_x{side + 1}",
        Signature(f"nm,nd,md,nm->{rows}d", splittable="nm"),
        functools.partial(reference.vjp, side),
        functools.partial(scratch.for_vjp, side),
    )
    jvp = Kernel(
        f"cdist_jvp_x{side + 1}",
        Signature(f"{rows}d,nd,md,nm->nm", splittable="nm"),
        functools.partial(reference.jvp, side),
        functools.partial(scratch.for_jvp, side),
    )

    def push(wanted: Any, *operands: Array, call: Call) -> Array:
        # Distances are never summed over batches natively; only a shared cotangent asks for it.
        per_batch = jvp(*operands, call=Call(wanted.dtype, wanted.weak_type, (), call.attributes))
        if axes := autodiff.broadcast_axes(jvp, wanted, operands):
            per_batch = per_batch.sum(axes, keepdims=True)
        return mesh_axes.placed_like(per_batch, wanted)

    autodiff.define_linear(vjp, push)
    autodiff.define_linear(jvp, functools.partial(autodiff.cotangent, vjp))
    return vjp


distances = Kernel(
    "cdist", Signature("nd,md->nm", splittable="nm"), reference.distances, scratch.for_distances
)
grad_x1 = _backward(0, "n")
grad_x2 = _backward(1, "m")
