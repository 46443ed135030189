"""Sums over a kernel of the distances, in memory that is linear in the number of rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops15._core import arguments, entry
from jaxops15._pairs import choice, operands, segments, shapes, sum_derivatives, sum_kernels
from jaxops15._pairs.choice import Choice, SegmentIds
from jaxops15._pairs.formulas import metrics as users
from jaxops15._pairs.formulas.kernel_sums import KernelSum
from jaxops15._pairs.spec import Metric, Spec, read_spec
from jaxops15._pairs.sum_reference import STRETCHES

_METRICS = "euclidean", "sqeuclidean", "cityblock", "cosine", "dot"
# Metrics of which a Matérn kernel is no covariance, and what to use instead.
_NOT_LENGTHS = {
    "sqeuclidean": 'metric="euclidean" with scale = 1 / l',
    "cosine": 'metric="euclidean" on rows of norm 1',
    "dot": 'metric="euclidean"',
}
# It is recognised by its identity and never passed to jit, which would copy it to the device.
_DEFAULT_SCALE = float("1")


@entry.public
def kernel_logsumexp(
    x: ArrayLike,
    y: ArrayLike,
    log_weights: ArrayLike | None = None,
    *,
    scale: ArrayLike = _DEFAULT_SCALE,
    query_scale: ArrayLike | None = None,
    where: ArrayLike | None = None,
    exclude_self: bool = False,
    exclude: ArrayLike | None = None,
    segment_ids: SegmentIds | None = None,
    metric: Metric | None = None,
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
        query_scale: Shape (..., n): a further factor of the scale, for each row of `x`.
        where: Boolean, (..., m): the points that count.
        exclude_self: Leaves out the pairs (i, i), as in `knn`. It needs n = m.
        exclude: As in `knn`, and so is `segment_ids`. A query that is padding has no points.
        metric: Required: "euclidean", "sqeuclidean", "cityblock", "cosine" or "dot". The RBF kernel
            of length scale l is "sqeuclidean" with `scale = 1 / (2 * l**2)`. Or a JAX function of
            two rows, as in `cdist`.
        w: The features' weights (..., d), as in `cdist`. None of these metrics takes `V` or `VI`.
        dtype: Of the result, as in `cdist`.

    Returns:
        An array of shape (..., n).

    >>> x, y = jnp.array([[0.0]]), jnp.array([[30.0]])
    >>> jaxops15.kernel_logsumexp(x, y, scale=100.0, metric="euclidean")
    Array([-3000.], dtype=float32)
    """
    spec, w = _read_spec("kernel_logsumexp", metric, dtype, w, V, VI, x=x, y=y)
    shapes.warn_of_pair_masks(spec.function, x, y, where=where, log_weights=log_weights)
    others = _given(scale, query_scale=query_scale, log_weights=log_weights)
    chosen = choice.read(
        spec,
        shapes.count_of(y),
        where=where,
        exclude_self=exclude_self,
        exclude=exclude,
        segment_ids=segment_ids,
    )
    return _sum(spec, "exp", "logsumexp", w, x, y, chosen, others)


@entry.public
def kernel_matmul(
    x: ArrayLike,
    y: ArrayLike,
    v: ArrayLike,
    *,
    scale: ArrayLike = _DEFAULT_SCALE,
    query_scale: ArrayLike | None = None,
    kernel: str | Callable[[Array], ArrayLike] = "exp",
    log_weights: ArrayLike | None = None,
    normalize: bool = False,
    where: ArrayLike | None = None,
    exclude_self: bool = False,
    exclude: ArrayLike | None = None,
    segment_ids: SegmentIds | None = None,
    metric: Metric | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """`(kernel(scale * cdist(x, y)) * exp(log_weights)) @ v`, without the matrix.

    The arguments that `kernel_logsumexp` has mean the same here. The result is linear in `v`, so
    `jax.linear_transpose` and the solvers of `jax.scipy.sparse.linalg` take it.

    Args:
        v: Shape (m,), or (..., m, c).
        kernel: A function of r: "exp" is exp(-r), "matern32" is (1 + √3 r) exp(-√3 r), and
            "matern52" is (1 + √5 r + 5 r² / 3) exp(-√5 r). These two are smooth at r = 0.
            Or any JAX function of the scalar r, which is compiled as for `pair_reduce`.
        normalize: Divides each row of weights by its sum, however small that is. A row without
            points gives 0.

    Returns:
        An array of shape (..., n), or (..., n, c).

    >>> x, y, v = jnp.array([[0.9]]), jnp.array([[0.0], [1.0]]), jnp.array([10.0, 20.0])
    >>> jaxops15.kernel_matmul(x, y, v, scale=1e6, normalize=True, metric="sqeuclidean")
    Array([20.], dtype=float32)
    """
    spec, w = _read_spec("kernel_matmul", metric, dtype, w, V, VI, x=x, y=y)
    own = {}
    if callable(kernel):
        given = [
            a
            for a in (x, y, v, w, scale, query_scale, log_weights)
            if a is not None and not callable(a)
        ]
        wide = any(jnp.result_type(a) == jnp.float64 and not jax.typeof(a).weak_type for a in given)
        r = jax.ShapeDtypeStruct((), jnp.float64 if wide or dtype == jnp.float64 else jnp.float32)
        own, kernel = (
            {"kernel": users.Traced.of_scalar("kernel_matmul", "kernel", kernel, r)},
            "exp",
        )
    arguments.require_choice("kernel_matmul", "kernel", kernel, STRETCHES)
    shapes.warn_of_pair_masks(spec.function, x, y, where=where, log_weights=log_weights)
    if kernel != "exp" and metric in _NOT_LENGTHS:
        entry.warn(
            f"kernel_matmul: kernel={kernel!r} is a function of a length, and with "
            f"metric={metric!r} its matrix is not positive definite. Use {_NOT_LENGTHS[metric]}."
        )
    others = _given(scale, query_scale=query_scale, log_weights=log_weights)
    chosen = choice.read(
        spec,
        shapes.count_of(y),
        where=where,
        exclude_self=exclude_self,
        exclude=exclude,
        segment_ids=segment_ids,
    )
    reduction = "mean" if normalize else "sum"
    return _sum(spec, kernel, reduction, w, x, y, chosen, others | own | {"v": v})


def _given(scale: Any, **others: Any) -> dict[str, Any]:
    return arguments.given(**others) | ({} if scale is _DEFAULT_SCALE else {"scale": scale})


def _read_spec(
    function: str, metric: Any, dtype: Any, *parameters: Any, **rows: Any
) -> tuple[Spec, Any]:
    """With the features' weights, or with the user's metric in their place."""
    if callable(metric):
        return users.metric(function, 2.0, metric, dtype, *parameters, **rows)
    if metric is None:
        raise ValueError(
            f"{function}: metric is required, since libraries disagree on the default. Use one of "
            f'{", ".join(_METRICS)}; the RBF kernel is "sqeuclidean" with scale = 1 / (2 l²).'
        )
    arguments.require_choice(function, "metric", metric, _METRICS)
    return read_spec(function, metric, 2.0, dtype, *parameters)


@jax.jit(static_argnums=(0, 1, 2))
def _sum(
    spec: Spec, kernel: str, reduction: str, w: Any, x: Any, y: Any, chosen: Choice, given: dict
) -> Array:
    function = spec.function
    rows = shapes.as_rows(spec, x=x, y=y)
    chosen = chosen.checked(spec, rows)
    metric, w = (w, None) if isinstance(w, users.Traced) else (spec.metric, w)
    others = _checked(function, rows, w, chosen, {"scale": 1.0} | given)
    if isinstance(metric, users.Traced):
        x, y, weights, call, dtype, arrays = users.prepare(spec, metric, rows, others)
    else:
        x, y, weights, call, dtype, arrays = operands.prepare(spec, rows, w, others)
    if "v" in arrays and arrays["v"].shape[-1] == 0:
        batch = jnp.broadcast_shapes(
            *(a.shape[: x.ndim - 2] for a in (x, y, *weights, *arrays.values()))
        )
        return jnp.zeros((*batch, x.shape[-2], 0), dtype)

    call = call.unrounded().with_attributes(kernel=kernel, reduction=reduction)
    chosen = chosen.taken_from(arrays)
    arrays = {name: a.astype(call.dtype) for name, a in arrays.items()}
    if isinstance(metric, str):
        x, y = x.astype(call.dtype), y.astype(call.dtype)
    with jax.enable_x64(call.needs_x64):
        scales = arrays["scale"][..., None] * STRETCHES[kernel] * arrays.get("query_scale", 1)
    log_weights = arrays.get("log_weights", sum_derivatives.placeholder(scales[..., None], 1))
    log_weights = jnp.where(True if chosen.where is None else chosen.where, log_weights, -jnp.inf)
    v = arrays.get("v", sum_derivatives.placeholder(scales[..., None]))
    if (asked := chosen.query_where) is not None:  # Padding may hold NaN.
        x, scales = jnp.where(asked[..., None], x, 0), jnp.where(asked, scales, 0)

    order = segments.BySegment(chosen)
    x, scales = map(order.queries, (x, scales))
    y, log_weights, v = map(order.points, (y, log_weights, v))
    if "kernel" in given or isinstance(metric, users.Traced):
        functions = given.get("kernel", kernel), metric
        own = KernelSum(
            *functions, order.choice, x, y, scales, log_weights, next(iter(weights), None)
        )
        result = (
            own.logsumexp() if reduction == "logsumexp" else own.product(v, reduction == "mean")
        )
    else:
        excluded, attributes = segments.as_operand(order.choice, x.shape[-2], x.ndim - 2)
        call = call.with_attributes(**attributes)
        result, _ = sum_kernels.sums(x, y, scales, log_weights, excluded, v, *weights, call=call)
    result = order.unsorted(result)
    if chosen.spoilt is not None:  # Also where such a query has no points. The result stays linear.
        result *= jnp.where(chosen.spoilt, jnp.nan, 1).astype(result.dtype)[..., None]
    is_matrix = "v" in given and jnp.ndim(given["v"]) > 1
    return arguments.rounded(result if is_matrix else result.squeeze(-1), dtype)


def _checked(
    function: str, rows: dict[str, Array], w: Any, chosen: Choice, given: dict
) -> dict[str, tuple]:
    """The arguments besides the rows, each after the letters of its core dimensions."""
    others = {
        name: (core, shapes.per_row(function, name, given[name], side, rows[side]))
        for name, core, side in (
            ("query_scale", "n", "x"),
            ("log_weights", "m", "y"),
        )
        if name in given
    }
    if "v" in given:
        others["v"] = "mc", _as_values(function, given["v"], rows["y"])
    arguments.require_real(function, {name: a for name, (_, a) in others.items()})
    others |= chosen.named()
    batches = {name: a.shape[:-2] for name, a in rows.items()}
    batches["w"] = () if w is None else jnp.shape(w)[:-1]
    batches |= {name: a.shape[: -len(core)] for name, (core, a) in others.items()}
    arguments.require_broadcastable(function, "batch shape", batches)
    (scale,) = arguments.as_arrays(function, scale=given["scale"]).values()
    _check_scale(function, scale, jnp.broadcast_shapes(*batches.values()))
    arguments.require_real(function, {"scale": scale})
    return others | {"scale": ("", scale)}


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
            f"shape {batch}. Weigh single features with w=, give each row of x a scale with "
            "query_scale=, and use vmap for several scales."
        )
