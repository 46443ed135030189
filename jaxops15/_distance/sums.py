"""Sums over a kernel of the distances, in memory that is linear in the number of rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops15._core import arguments, mesh_axes
from jaxops15._distance import operands, sum_kernels
from jaxops15._distance.operands import Spec
from jaxops15._distance.sum_reference import STRETCHES

_METRICS = "euclidean", "sqeuclidean", "cityblock", "cosine", "dot"


def kernel_logsumexp(
    x: ArrayLike,
    y: ArrayLike,
    log_weights: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    metric: str | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """`logsumexp(log_weights - scale * cdist(x, y), axis=-1)`, without the matrix.

    This is a step of Sinkhorn's algorithm, and the logarithm of a kernel density. Every array but
    `where` is differentiable, and gradients take no more memory than the arguments do.

    A point that is masked, or whose log-weight is -inf, adds nothing, even if it holds NaN. With no
    point left, the result is -inf and its gradient is zero.

    Args:
        x: Shape (..., n, d).
        y: Shape (..., m, d).
        log_weights: Shape (..., m). By default, zeros.
        scale: A scalar, or an array that broadcasts to the batch shape. It may be traced.
        where: Boolean, (..., m): the points that count.
        metric: Required: "euclidean", "sqeuclidean", "cityblock", "cosine" or "dot". The RBF kernel
            of length scale l is "sqeuclidean" with `scale = 1 / (2 * l**2)`.
        w: The features' weights (..., d), as in `cdist`. None of these metrics takes `V` or `VI`.
        dtype: Of the result, as in `cdist`.

    Returns:
        An array of shape (..., n).

    >>> x, y = jnp.array([[0.0]]), jnp.array([[30.0]])
    >>> jaxops15.kernel_logsumexp(x, y, scale=100.0, metric="euclidean")
    Array([-3000.], dtype=float32)
    """
    spec, w = _split("kernel_logsumexp", metric, dtype, w, V, VI)
    return _sum(spec, "exp", "logsumexp", w, x, y, None, scale, log_weights, where)


def kernel_matmul(
    x: ArrayLike,
    y: ArrayLike,
    v: ArrayLike,
    *,
    scale: ArrayLike = 1.0,
    kernel: str = "exp",
    log_weights: ArrayLike | None = None,
    normalize: bool = False,
    where: ArrayLike | None = None,
    metric: str | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """`(kernel(scale * cdist(x, y)) * exp(log_weights)) @ v`, without the matrix.

    The arguments that `kernel_logsumexp` has mean the same here.

    Args:
        v: Shape (m,), or (..., m, c).
        kernel: A function of r: "exp" is exp(-r), "matern32" is (1 + √3 r) exp(-√3 r), and
            "matern52" is (1 + √5 r + 5 r² / 3) exp(-√5 r). These two are smooth at r = 0.
        normalize: Divides each row of weights by its sum, however small that is. A row without
            points gives 0.

    Returns:
        An array of shape (..., n), or (..., n, c).

    >>> x, y, v = jnp.array([[0.9]]), jnp.array([[0.0], [1.0]]), jnp.array([10.0, 20.0])
    >>> jaxops15.kernel_matmul(x, y, v, scale=1e6, normalize=True, metric="sqeuclidean")
    Array([20.], dtype=float32)
    """
    spec, w = _split("kernel_matmul", metric, dtype, w, V, VI)
    arguments.require_choice("kernel_matmul", "kernel", kernel, STRETCHES)
    return _sum(spec, kernel, "mean" if normalize else "sum", w, x, y, v, scale, log_weights, where)


def _split(function: str, metric: Any, dtype: Any, *parameters: Any) -> tuple[Spec, Any]:
    if metric is None:
        raise ValueError(
            f"{function}: metric is required, since libraries disagree on the default. Use one of "
            f'{", ".join(_METRICS)}; the RBF kernel is "sqeuclidean" with scale = 1 / (2 l²).'
        )
    arguments.require_choice(function, "metric", metric, _METRICS)
    return operands.split(function, metric, 2.0, dtype, *parameters)


@jax.jit(static_argnums=(0, 1, 2))
def _sum(
    spec: Spec,
    kernel: str,
    reduction: str,
    w: Any,
    x: Any,
    y: Any,
    v: Any,
    scale: Any,
    log_weights: Any,
    where: Any,
) -> Array:
    function = spec.function
    rows = operands.as_rows(spec, x=x, y=y)
    # Each has a row for every point: (..., m, columns).
    columns = {
        name: operands.per_row(function, name, value, "y", rows["y"])[..., None]
        for name, value in arguments.given(log_weights=log_weights, where=where).items()
    }
    if reduction != "logsumexp":
        columns["v"] = _as_values(function, v, rows["y"])
    batches = {name: a.shape[:-2] for name, a in columns.items()}
    masks = {"where": columns.pop("where")} if where is not None else {}
    arguments.require_boolean(function, masks)
    numbers = columns | arguments.as_arrays(function, scale=scale)
    arguments.require_real(function, numbers)
    x, y, weights, call, dtype = operands.prepare(
        spec, rows, w, batches=batches, promoted=[*numbers.values()]
    )
    scale = numbers["scale"]
    batch = jnp.broadcast_shapes(*batches.values(), *(a.shape[:-2] for a in (x, y, *weights)))
    _check_scale(function, scale, batch)
    if "v" in columns and columns["v"].shape[-1] == 0:
        return jnp.zeros((*batch, x.shape[-2], 0), dtype)

    call = call.unrounded().with_attributes(kernel=kernel, reduction=reduction)
    side_by_side = functools.partial(_side_by_side, call.dtype, x.ndim)
    queries = side_by_side(x, scale.astype(call.dtype)[..., None, None] * STRETCHES[kernel])
    log_weights = columns.pop("log_weights", jnp.zeros((1, 1))).astype(call.dtype)
    present = arguments.with_rank(log_weights != -jnp.inf, x.ndim)
    for mask in masks.values():
        present &= arguments.with_rank(mask, x.ndim)
    absent = side_by_side(
        jnp.zeros((1, y.shape[-1])),
        jnp.full((1, 1), -jnp.inf),
        *(jnp.zeros((1, a.shape[-1])) for a in columns.values()),
    )
    points = jnp.where(present, side_by_side(y, log_weights, *columns.values()), absent)

    result, _ = sum_kernels.sums(queries, points, *weights, call=call)
    is_matrix = reduction != "logsumexp" and jnp.ndim(v) > 1
    return arguments.rounded(result if is_matrix else result[..., 0], dtype)


def _side_by_side(dtype: Any, rank: int, *blocks: Array) -> Array:
    """Joins the last dimensions of arrays whose other dimensions broadcast."""
    parts = [mesh_axes.gathered(arguments.with_rank(a.astype(dtype), rank)) for a in blocks]
    # Unlike broadcast_to, a select also settles which mesh axes the rows are split along.
    rows = functools.reduce(jnp.logical_or, (a.any(-1, keepdims=True) for a in parts)) | True
    return jnp.concatenate([jnp.where(rows, a, 0) for a in parts], -1)


def _as_values(function: str, v: Any, y: Array) -> Array:
    (values,) = arguments.as_arrays(function, v=v).values()
    matrix, m = values[:, None] if values.ndim == 1 else values, y.shape[-2]
    if matrix.shape[-2:-1] != (m,):
        raise ValueError(
            f"{function}: v must have shape ({m},) or (..., {m}, columns), with a row for each row "
            f"of y {y.shape}, not {values.shape}. For a batch of vectors, pass v[..., None]."
        )
    return matrix


def _check_scale(function: str, scale: Array, batch: tuple) -> None:
    sizes = zip(scale.shape[::-1], batch[::-1], strict=False)
    if scale.ndim > len(batch) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"{function}: scale has shape {scale.shape}, which does not broadcast to the batch "
            f"shape {batch}. Weigh single features with w=, and use vmap for several scales."
        )
