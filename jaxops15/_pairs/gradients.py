"""The `custom_vjp` rules of the kernels of distances."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, autodiff, maps, mesh_axes
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Merging
from jaxops15._pairs import kernels, scaling, triangles
from jaxops15._pairs.metrics import METRICS
from jaxops15._pairs.rows import unit


def _fwd(kernel: Kernel, call: Call, *operands: Array) -> tuple[Array, tuple]:
    # The gradient compares differences with the distance, so it needs the unrounded one.
    distances = kernel(*operands, call=call.unrounded())
    return arguments.rounded(distances, call.dtype), (operands, distances)


def _bwd(kernel: Kernel, call: Call, residuals: tuple, g: Array) -> tuple[Array | None, ...]:
    (x1, x2, *weights), distances = residuals
    metric = dict(call.attributes)["metric"]
    if METRICS[metric].slope is None:  # A count depends smoothly on its weights alone.
        return (
            None,
            None,
            *jax.vjp(lambda w: kernel.reference(x1, x2, w, call=call), *weights)[1](g),
        )

    if metric == "seuclidean" and weights:
        operands, pullback = jax.vjp(_in_own_units, x1, x2, *weights)
        euclidean = call.with_attributes(metric="euclidean")
        return pullback(_bwd(kernel, euclidean, (operands, distances), g))

    g = _shared_out(kernel, call, g, x1, x2, *weights)
    if not weights:
        call = call.with_attributes(own_distances=True)  # They show which pairs are close.
        return tuple(
            autodiff.cotangent(side, jax.typeof(x), g, x1, x2, distances, call=call)
            for side, x in ((kernels.grad_x1, x1), (kernels.grad_x2, x2))
        )

    (w,) = weights
    # Without a weight, a difference may be so far beyond the distance that its power overflows.
    rows = [jnp.where(w == 0, 0, x) if metric == "minkowski" else x for x in (x1, x2)]

    def through_weights(side: Kernel, x: Array) -> Array:
        scaled, pullback = jax.vjp(lambda x: x.astype(w.dtype) * w, x)
        return pullback(
            autodiff.cotangent(side, jax.typeof(scaled), g, *rows, distances, call=call)
        )[0]

    for_weights = call.with_attributes(metric=f"{metric}_weights")
    return (
        through_weights(kernels.grad_x1, x1),
        through_weights(kernels.grad_x2, x2),
        weights_cotangent(kernels.grad_x1, x1, w, (g, x1, x2, distances), for_weights),
    )


def _in_own_units(x1: Array, x2: Array, roots: Array) -> tuple[Array, Array, Array]:
    """Rows and Euclidean weights near 1 that have the same distances, from the weights' roots."""
    factor = scaling.unit_factor(roots)
    return x1.astype(roots.dtype) / factor, x2.astype(roots.dtype) / factor, (roots * factor) ** 2


def _shared_out(kernel: Kernel, call: Call, g: Array, x1: Array, x2: Array, *w: Array) -> Array:
    """Divides the cotangent by what the metric's slope leaves out."""

    def measure(metric: str, *operands: Array) -> Array:
        return kernel(*operands, call=call.unrounded().with_attributes(metric=metric))

    match dict(call.attributes)["metric"]:
        case "chebyshev":  # The features that attain the maximum share its gradient.
            divisor = measure("chebyshev_ties", *jax.lax.stop_gradient((x1, x2)))
        case "braycurtis":
            total = measure("cityblock", x1, -x2, *w)
            divisor = jnp.where(total > 0, total, jnp.inf)
        case _:
            return g
    return g.astype(divisor.dtype) / divisor


def weights_cotangent(
    kernel: Kernel, rows: Array, w: Array, operands: Sequence[Array], call: Call
) -> Array:
    """Adds up the shares of a kernel that gives one for each of the `rows`."""
    shares = autodiff.cotangent(kernel, jax.typeof(rows.astype(w.dtype) * w), *operands, call=call)
    return autodiff.cotangent(maps.SUM, jax.typeof(w), shares, call=Call(w.dtype))


def _condensed_bwd(call: Call, residuals: tuple, g: Array) -> tuple[Array | None, ...]:
    """The second operand repeats the first. On the whole square, one side meets every pair."""
    (x, same, *weights), distances = residuals
    if METRICS[dict(call.attributes)["metric"]].slope:
        same = x
    g, distances = (triangles.to_square(a, x.shape[-2]) for a in (g, distances))
    dx, _, *dw = _bwd(kernels.distances, call, ((x, same, *weights), distances), g)
    return dx, None, *(jnp.divide(twice, 2) for twice in dw if twice is not None)


def to_neighbours(
    call: Call,
    indices: Array,
    x1: Array,
    x2: Array,
    *weights: Array,
    moves: Array | None = None,
    to_unit: bool = False,
) -> Array:
    """The distances to the rows `indices` of x2, which are perhaps moved or brought to norm 1.

    It is 0 to a missing one.
    """

    def gathered(indices: Array, x1: Array, x2: Array, *more: Array) -> Array:
        points = jnp.pad(x2, [(0, 0)] * (x2.ndim - 2) + [(0, 1), (0, 0)])
        excess = indices.size - math.prod(x2.shape[:-1])
        is_early = to_unit and (jax.export.is_symbolic_dim(excess) or excess > 0)
        points = unit(points, None) if is_early else points  # Whichever are fewer are normalised.
        rows = jnp.take_along_axis(points[..., None, :, :], indices[..., None], -2, mode="clip")
        rows = unit(rows, None) if to_unit and not is_early else rows
        operands = (
            x1[..., None, None, :],
            (rows if moves is None else rows + more[0])[..., None, :],
            *(w[..., None, None, :] for w in more[: len(weights)]),
        )
        distances = kernels.paired(*operands, call=call)[..., 0, 0]
        return jnp.where(indices < x2.shape[-2], distances, 0)

    # Rows of a half type would round their gradient's sum at every step.
    x1, x2 = (
        a.astype(call.dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a for a in (x1, x2)
    )
    core, more = ("ud", weights) if moves is None else ("nkd", [moves])
    # A device gives 0 for the points that it lacks, so the results add up.
    return mesh_axes.per_batch(
        gathered,
        f"nk,nd,md,{core}->nk",
        *(indices, x1, x2, *more),
        splittable="n",
        merging=Merging(indices="nk"),
        dtype=call.dtype,
    )


def define_for_neighbours(kernel: Kernel, raw: bool = False) -> None:
    """`raw` is for `rounded.neighbours_of_raw`."""

    def fwd(call: Call, *operands: Array) -> tuple[list[Array], tuple]:
        found = kernel(*operands, call=call)
        return found, (operands, found[1])

    def bwd(call: Call, residuals: tuple, g: Array) -> tuple[Array | None, ...]:
        (x1, x2, _, _, *rest), indices = residuals
        weights, to_unit = [] if raw else rest, raw and dict(call.attributes)["metric"] == "cosine"
        pairs = call.without("k", "spans")
        distances = functools.partial(to_neighbours, pairs, indices, to_unit=to_unit)
        dx1, dx2, *dw = jax.vjp(distances, x1, x2, *weights)[1](g)
        dx1, dx2 = (None if d.dtype == jax.dtypes.float0 else d for d in (dx1, dx2))
        return dx1, dx2, None, None, *([None] * len(rest) if raw else dw)

    autodiff.define_gradient(kernel, fwd, bwd)


for _kernel in (kernels.distances, kernels.paired):
    autodiff.define_gradient(_kernel, *(functools.partial(f, _kernel) for f in (_fwd, _bwd)))
autodiff.define_gradient(
    kernels.condensed, functools.partial(_fwd, kernels.condensed), _condensed_bwd
)
define_for_neighbours(kernels.neighbours)
