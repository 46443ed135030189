"""The distance between every row of one matrix and every row of another."""

import functools

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops15._core import arguments, autodiff
from jaxops15._core.signature import Call
from jaxops15._distance import kernels, metrics


def cdist(
    x1: ArrayLike,
    x2: ArrayLike,
    p: float = 2.0,
    *,
    metric: str | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Distances between all pairs of rows. Like `torch.cdist` and `scipy.spatial.distance.cdist`.

    Every distance is within 1e-5 of the exact one in float32, however close the rows and however
    far from the origin, and equal rows give exactly 0.

    A pair whose cotangent is zero adds nothing to the gradient, even if its rows hold NaN. Nor does
    a coincident pair add to any derivative where the distance has a kink. So the Hessian of
    `cdist(...) ** 2` misses such pairs; `metric="sqeuclidean"` is smooth there.

    Args:
        x1: Shape (..., n, d).
        x2: Shape (..., m, d). The batch dimensions broadcast with `x1`'s.
        p: The order of the norm, a static number from 0 to infinity. 0 counts unequal features.
        metric: "euclidean", "sqeuclidean", "cityblock", "chebyshev", or "minkowski", the default,
            which is the only one to use `p`.
        dtype: Of the result. float32 keeps the distances of half-precision inputs unrounded.

    Returns:
        An array of shape (..., n, m).

    >>> jaxops15.cdist(jnp.array([[0.0, 0.0], [3.0, 4.0]]), jnp.array([[3.0, 4.0]]))
    Array([[5.],
           [0.]], dtype=float32)
    """
    return _cdist(x1, x2, *metrics.resolve("cdist", metric, p), dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _cdist(x1: ArrayLike, x2: ArrayLike, metric: str, p: float, dtype: DTypeLike | None) -> Array:
    arrays = arguments.as_arrays("cdist", x1=x1, x2=x2)
    _check(arrays)
    dtype, weak = arguments.result_type("cdist", *arrays.values(), dtype=dtype)
    call = Call(
        arguments.kernel_dtype(dtype, *arrays.values()),
        weak,
        attributes=(("metric", metric), ("p", p)),
    )
    operands = arguments.as_operands(call.dtype, *arrays.values())
    if metrics.METRICS[metric].slope is None:
        operands = jax.lax.stop_gradient(operands)
    return arguments.rounded(kernels.distances(*operands, call=call), dtype)


def _check(arrays: dict[str, Array]) -> None:
    arguments.require_real("cdist", arrays)
    for name, a in arrays.items():
        if a.ndim < 2:
            raise ValueError(
                f"cdist: {name} must have shape (..., rows, features), not {a.shape}. "
                f"Use {name}.reshape(1, -1) for one point, or (-1, 1) for points on a line."
            )
    x1, x2 = arrays.values()
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(
            f"cdist: x1 {x1.shape} and x2 {x2.shape} must have equally many features, but their "
            f"last dimensions are {x1.shape[-1]} and {x2.shape[-1]}. Points are rows: transpose an "
            "array that has them as columns."
        )
    batches = {name: a.shape[:-2] for name, a in arrays.items()}
    arguments.require_broadcastable("cdist", "batch shape", batches)


def _fwd(call: Call, x1: Array, x2: Array) -> tuple[Array, tuple]:
    # The gradient compares differences with the distance, so it needs the unrounded one.
    unrounded = call.unrounded()
    distances = kernels.distances(x1, x2, call=unrounded)
    ties = None
    if ("metric", "chebyshev") in call.attributes:
        counting = unrounded.but(attributes=(("metric", "chebyshev_ties"), *call.attributes[1:]))
        ties = kernels.distances(*jax.lax.stop_gradient((x1, x2)), call=counting)
    return arguments.rounded(distances, call.dtype), (x1, x2, distances, ties)


def _bwd(call: Call, residuals: tuple, g: Array) -> tuple[Array, Array]:
    x1, x2, distances, ties = residuals
    if ties is not None:  # The features that attain the maximum share its gradient.
        g = g.astype(ties.dtype) / ties
    return (
        autodiff.cotangent(kernels.grad_x1, jax.typeof(x1), g, x1, x2, distances, call=call),
        autodiff.cotangent(kernels.grad_x2, jax.typeof(x2), g, x1, x2, distances, call=call),
    )


autodiff.define_gradient(kernels.distances, _fwd, _bwd)
