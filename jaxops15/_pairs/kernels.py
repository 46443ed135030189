"""The kernels of distances. x1 is (n, d) and x2 is (m, d).

All take the attributes `metric` and `p`. Those that measure may have one more operand, the
features' weights (1, d).
"""

import functools
from typing import Any

from jax import Array

from jaxops15._core import autodiff
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Fold, Signature
from jaxops15._pairs import merging, reference, scratch, triangles


def _folds(x1: int) -> list[Fold]:
    """A batch of either side joins its rows. `x1` is that operand's position."""
    return [Fold("n", x1), Fold("m", x1 + 1)]


def _backward(side: int, rows: str) -> tuple[Kernel, Kernel]:
    """The gradient for one side, from (cotangent, x1, x2, distances), and its transpose."""
    vjp = Kernel(
        f"cdist_vjp_x{side + 1}",
        Signature(f"nm,nd,md,nm->{rows}d", splittable="nm", folds=_folds(1)),
        functools.partial(reference.vjp, side),
        functools.partial(scratch.for_vjp, side),
    )
    jvp = Kernel(
        f"cdist_jvp_x{side + 1}",
        Signature(f"{rows}d,nd,md,nm->nm", splittable="nm", folds=_folds(1)),
        functools.partial(reference.jvp, side),
        functools.partial(scratch.for_jvp, side),
    )
    autodiff.define_transposes(vjp, jvp)
    return vjp, jvp


def _condensed_reference(*operands: Array, **call: Any) -> Array:
    return triangles.above_diagonal(reference.distances(*operands, **call))


distances = Kernel(
    "cdist",
    Signature("nd,md,ud->nm", splittable="nm", folds=_folds(0)),
    reference.distances,
    scratch.for_distances,
)
# For x1 and for x2.
gradients, tangents = zip(_backward(0, "n"), _backward(1, "m"), strict=True)
grad_x1, grad_x2 = gradients

# For n = m = 1. Its bits depend on the two rows alone, whatever the batch.
paired = Kernel("paired", Signature("nd,md,ud->nm"), reference.paired, scratch.none)


def euclidean(dtype: Any) -> Call:
    return Call(dtype).with_attributes(metric="euclidean", p=2.0)


def apart(a: Array, b: Array) -> Array:
    """The Euclidean distances of the matching rows of two matrices."""
    return paired(a[:, None], b[:, None], call=euclidean(a.dtype))[:, 0, 0]


# The pairs i < j.
condensed = Kernel(
    "pdist",
    Signature("nd,nd,ud->t", derived=triangles.pair_count),
    _condensed_reference,
    scratch.for_condensed,
)

# From (queries, points, which points there are, and `segments.as_operand`, by which
# a query leaves out one point).
neighbours = Kernel(
    "knn",
    Signature(
        "nd,md,m,nx,ud->nk,nk",
        splittable="n",
        indices=(1,),
        folds=[Fold("n", 0, unless="spans")],
        announces="exclusions",
        merging=merging.NEAREST,
    ),
    reference.neighbours,
    scratch.for_neighbours,
)
