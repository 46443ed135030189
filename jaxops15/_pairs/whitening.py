"""The statistics of the seuclidean and Mahalanobis metrics. Arrays have equal ranks."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import mesh_axes
from jaxops15._core.signature import Merging
from jaxops15._pairs.scaling import unit_factor

# The rows whose median is the centre. More find it better, and cost a pass over a mask each.
_SAMPLE = 15
# How fast the diagonal of a matrix that has no Cholesky factor is raised. More takes fewer trials,
# and may overshoot by as much.
_GROWTH = 16.0


def _stacked(*observations: Array) -> Array:
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in observations))
    return jnp.concatenate([jnp.broadcast_to(x, batch + x.shape[-2:]) for x in observations], -2)


def _centred(*observations: Array) -> Array:
    x = _stacked(*observations)
    x -= jax.lax.stop_gradient(x.mean(-2, keepdims=True))
    return x - x.mean(-2, keepdims=True)  # What the first mean was off by.


def peaks(*observations: Array) -> Array:
    """Each feature's largest magnitude, (..., d)."""
    return jnp.abs(jax.lax.stop_gradient(_stacked(*observations))).max(-2, initial=0)


def variances(*observations: Array) -> Array:
    """Shape (..., d)."""
    x = _centred(*observations)
    return (x * x).sum(-2) / (x.shape[-2] - 1)


def axes_of_data(*observations: Array) -> Array:
    """A with A' A the inverse of the covariance. Forming that would square its condition number."""
    x = _centred(*observations)
    return _whitener(x / jnp.sqrt(jnp.asarray(x.shape[-2] - 1, x.dtype))).mT


@jax.custom_jvp
def _whitener(x: Array) -> Array:
    """The upper triangular W for which x W has orthonormal columns.

    A column that earlier ones determine gets zeros. That keeps all distances within the rows' span.
    """
    n, d = (jnp.asarray(size, x.dtype) for size in x.shape[-2:])
    # Rows of zeros change nothing, and show that a symbolic shape is tall.
    root = jnp.linalg.qr(jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, x.shape[-1]), (0, 0)]), mode="r")
    lengths = jnp.linalg.norm(root, axis=-2, keepdims=True)
    # Well above what the factorisation's roundings leave of a dependent column.
    noise = jnp.finfo(x.dtype).eps * (16 + 4 * jnp.sqrt(d) + jnp.sqrt(n))
    noise *= jnp.where(lengths == 0, 1, lengths)

    def share_of_noise(whitener: Array) -> Array:
        return ((noise.mT * whitener) ** 2).sum(-2, keepdims=True)

    def with_ridge(root: Array, ridge: Array) -> Array:
        stacked = jnp.concatenate([_identity(root) * ridge, root], -2)
        return _inverse(jnp.linalg.qr(stacked, mode="r"))

    def of_independent_columns() -> Array:
        # Without the ridge, roundings would pass for a direction, and hide a later column's own.
        dependent = share_of_noise(with_ridge(root, noise)) > 0.5
        kept = with_ridge(jnp.where(dependent, 0, root), dependent.astype(x.dtype))
        return jnp.where(dependent | dependent.mT, 0, kept)

    whitener = _inverse(root)
    return jax.lax.cond(
        (share_of_noise(whitener) < 1).all(), lambda: whitener, of_independent_columns
    )


@_whitener.defjvp
def _whitener_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """JAX's rule for QR multiplies at the default precision, which is TF32 on a GPU."""
    times = functools.partial(jnp.matmul, precision="highest")
    (x,), (dx,) = primals, tangents
    whitener = _whitener(x)
    change = times(times(x, whitener).mT, times(dx, whitener))
    return whitener, -times(whitener, jnp.triu(change) + jnp.triu(change.mT, 1))


def _inverse(upper: Array) -> Array:
    return jax.lax.linalg.triangular_solve(upper, jnp.zeros_like(upper) + _identity(upper))


@jax.custom_jvp
def axes_of_matrix(inverse_covariance: Array) -> Array:
    """A with A' A the symmetric part of a matrix; NaN if that is truly indefinite."""
    return jnp.where(_ignored(inverse_covariance).mT, 0, _factor(inverse_covariance))


@axes_of_matrix.defjvp
def _axes_of_matrix_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """An ignored feature keeps a minute axis here, since one of zero would carry no derivative."""
    return jax.jvp(_factor, primals, tangents)


def _ignored(matrix: Array) -> Array:
    """The features (..., 1, d) that have only zeros."""
    return (matrix == -matrix.mT).all(-2, keepdims=True)


def _factor(matrix: Array) -> Array:
    """The upper Cholesky factor, once the diagonal is raised about as little as will give one.

    Trial 0 raises nothing. Trial 1 raises each entry by its own roundings, which suits a singular
    matrix of any scaling. Later ones add a growing share of the largest entry, which is the kind of
    error that a pseudo-inverse has.
    """
    frozen, info = jax.lax.stop_gradient(matrix), jnp.finfo(matrix.dtype)
    identity, ignored = _identity(matrix), _ignored(frozen)
    diagonal = jnp.where(identity == 1, frozen, 0).max(-2, keepdims=True, initial=0)
    largest = diagonal.max(-1, keepdims=True, initial=0)
    roundings = info.eps * jnp.asarray(matrix.shape[-1] + 2, matrix.dtype)

    def share(trial: Array) -> Array:
        return jnp.where(trial > 1, jnp.minimum(info.eps**2 * _GROWTH**trial, roundings), 0)

    def attempt(matrix: Array, trial: Array) -> Array:
        floor = largest * share(trial)
        sizes = jnp.where(ignored, info.tiny / info.eps, jnp.maximum(diagonal, floor))
        scale = unit_factor(jnp.sqrt(sizes))
        raised = (
            jnp.where(trial > 0, roundings, 0) * (sizes * scale * scale) + floor * scale * scale
        )
        scaled = matrix * (scale * scale.mT) + identity * jnp.where(ignored, 1, raised)
        return jnp.linalg.cholesky(scaled).mT / scale

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        trial = jnp.where(state[1], state[0] + 1, state[0])
        failed = jnp.isnan(attempt(frozen, trial)).any((-2, -1), keepdims=True)
        return trial, failed & (share(trial) < roundings)

    start = jnp.full_like(largest, -1), jnp.ones_like(largest, bool)
    trial, _ = jax.lax.while_loop(lambda state: state[1].any(), advance, start)
    return attempt(matrix, trial)


def _identity(like: Array) -> Array:
    return jnp.expand_dims(jnp.eye(like.shape[-1], dtype=like.dtype), range(like.ndim - 2))


def centre(x: Array, mask: Array) -> Array:
    """A point (..., d) amid the finite rows that `mask` (..., m) has, which no outlier moves."""
    x = jnp.where(jnp.isfinite(x) & mask[..., None], jax.lax.stop_gradient(x), jnp.nan)
    if x.shape[-2] in (0, 1):
        return jnp.nansum(x, -2)
    ranks = mesh_axes.cumsum(jnp.isfinite(x).all(-1).astype(x.dtype))[..., None]
    fractions = jnp.expand_dims(
        jnp.arange(0.5, _SAMPLE, dtype=x.dtype) / _SAMPLE, range(x.ndim - 1)
    )
    chosen = (ranks <= ranks.max(-2, keepdims=True) * fractions).sum(-2)
    chosen = jnp.minimum(chosen, jnp.asarray(x.shape[-2] - 1, chosen.dtype))

    def take(rows: Array, places: Array) -> Array:
        return jnp.take_along_axis(rows, places[..., None], -2, mode="fill", fill_value=0)

    sample = mesh_axes.per_batch(take, "md,s->sd", x, chosen, merging=Merging(indices="s"))
    return jnp.nan_to_num(jnp.sort(sample, -2)[..., _SAMPLE // 2, :])
