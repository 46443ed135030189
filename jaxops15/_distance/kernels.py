"""The pairwise kernels. x1 is (n, d) and x2 is (m, d); all take the attributes `metric` and `p`."""

import functools

from jaxops15._core import autodiff
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Signature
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
    autodiff.define_linear(vjp, jvp, transpose_sums=False)
    autodiff.define_linear(jvp, vjp)
    return vjp


distances = Kernel(
    "cdist", Signature("nd,md->nm", splittable="nm"), reference.distances, scratch.for_distances
)
grad_x1 = _backward(0, "n")
grad_x2 = _backward(1, "m")
