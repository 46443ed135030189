"""The statistics of the seuclidean and Mahalanobis metrics. Arrays have equal ranks."""

import jax
import jax.numpy as jnp
from jax import Array

# The rows whose median is the centre. More find it better, and cost a pass over a mask each.
_SAMPLE = 15


def _stacked(*observations: Array) -> Array:
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in observations))
    return jnp.concatenate([jnp.broadcast_to(x, batch + x.shape[-2:]) for x in observations], -2)


def _centred(*observations: Array) -> Array:
    x = _stacked(*observations)
    x -= jax.lax.stop_gradient(x.mean(-2, keepdims=True))
    return x - x.mean(-2, keepdims=True)  # What the first mean was off by.


def variances(*observations: Array) -> Array:
    """Shape (..., d)."""
    x = _centred(*observations)
    return (x * x).sum(-2) / (x.shape[-2] - 1)


def axes_of_data(*observations: Array) -> Array:
    """A with A' A the inverse of the covariance. Forming that would square its condition number."""
    x = _centred(*observations)
    x /= jnp.sqrt(jnp.asarray(x.shape[-2] - 1, x.dtype))
    # Rows of zeros change nothing, and show that a symbolic shape is tall.
    root = jnp.linalg.qr(jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, x.shape[-1]), (0, 0)]), mode="r")
    return jax.lax.linalg.triangular_solve(root, jnp.zeros_like(root) + _identity(root)).mT


def axes_of_matrix(inverse_covariance: Array) -> Array:
    """A with A' A the symmetric part of a positive semi-definite matrix; NaN for any other."""
    matrix = inverse_covariance
    identity, info = _identity(matrix), jnp.finfo(matrix.dtype)
    # A singular matrix has a Cholesky factor once its diagonal is raised by its roundings.
    frozen = jax.lax.stop_gradient(matrix)
    singular = jnp.isnan(jnp.linalg.cholesky(frozen)).any((-2, -1), keepdims=True)
    raised = identity * (frozen * info.eps * (matrix.shape[-1] + 2) + info.tiny / info.eps)
    return jnp.linalg.cholesky(matrix + jnp.where(singular, raised, 0)).mT


def _identity(like: Array) -> Array:
    return jnp.expand_dims(jnp.eye(like.shape[-1], dtype=like.dtype), range(like.ndim - 2))


def centre(x: Array, mask: Array) -> Array:
    """A point (..., d) amid the finite rows that `mask` (..., m) has, which no outlier moves."""
    x = jnp.where(jnp.isfinite(x) & mask[..., None], jax.lax.stop_gradient(x), jnp.nan)
    if x.shape[-2] in (0, 1):
        return jnp.nansum(x, -2)
    ranks = jnp.isfinite(x).all(-1).cumsum(-1, x.dtype)[..., None]
    fractions = jnp.expand_dims(
        jnp.arange(0.5, _SAMPLE, dtype=x.dtype) / _SAMPLE, range(x.ndim - 1)
    )
    chosen = (ranks <= ranks[..., -1:, :] * fractions).sum(-2)
    sample = jnp.take_along_axis(x, chosen[..., None], -2, mode="clip")
    return jnp.nan_to_num(jnp.sort(sample, -2)[..., _SAMPLE // 2, :])
