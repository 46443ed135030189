"""The right answers, in NumPy's extended precision, and the contract's bounds around them."""

import jax.numpy as jnp
import numpy as np


def wide(a):
    return np.asarray(a).astype(np.float64).astype(np.longdouble)


def assert_within(actual, expected, bound, scale=None):
    """`bound` is float32's, relative to `scale`, which by default is the expected value.

    float64 gets it in proportion. A half type gets one rounding on top of it. Returns the largest
    share of the bound that an error takes.
    """
    assert actual.shape == np.shape(expected)
    info = jnp.finfo(actual.dtype)
    expected = np.asarray(expected, np.longdouble)
    allowed = bound * np.abs(expected if scale is None else scale)
    if info.bits == 64:
        allowed = allowed * 2.0**-29
    if info.bits == 16:
        allowed = allowed + float(info.eps) / 2 * np.maximum(np.abs(expected), float(info.tiny))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(wide(actual)[~finite], expected[~finite])
    with np.errstate(all="ignore"):
        error = np.abs(wide(actual) - expected)
        worst = np.max(error / allowed, where=finite & (error != 0), initial=0)
    assert worst <= 1, f"the error is {worst} times the bound"
    return worst


def softplus(x):
    return np.logaddexp(0, x)


def bce(x, y, weight=1, pos_weight=1):
    x, y, weight, pos_weight = map(wide, (x, y, weight, pos_weight))
    return weight * (pos_weight * y * softplus(-x) + (1 - y) * softplus(x))


def differences(x, y):
    return wide(x)[..., :, None, :] - wide(y)[..., None, :, :]


def cdist(x, y, p=2.0, metric=None):
    sizes = np.abs(differences(x, y))
    if metric == "sqeuclidean":
        return (sizes**2).sum(-1)
    if p == 0:
        return (sizes != 0).sum(-1).astype(np.longdouble)
    largest = sizes.max(-1, initial=0)
    if p == np.inf:
        return largest
    ratios = sizes / np.where(largest == 0, 1, largest)[..., None]
    return largest * power(ratios, p).sum(-1) ** (1 / np.longdouble(p))


def power(base, p):
    """Extended precision has a slow `pow`."""
    if p in range(6):
        return np.prod([base] * int(p), axis=0) if p else np.ones_like(base)
    with np.errstate(divide="ignore"):
        return np.exp(np.log(base) * np.longdouble(p))


def slopes(x, y, p=2.0, metric=None):
    """[..., i, j, k]: the derivative of distance (i, j) for x[..., i, k]."""
    delta = differences(x, y)
    if metric == "sqeuclidean":
        return 2 * delta
    if p == 0:
        return np.zeros_like(delta)
    if p == np.inf:  # Ties are judged on differences that are rounded to the compute type.
        sizes = np.abs(delta.astype(np.float64 if x.dtype == np.float64 else np.float32))
        ties = sizes == sizes.max(-1, keepdims=True, initial=0)
        return np.sign(delta) * ties / np.maximum(ties.sum(-1, keepdims=True), 1)
    distance = cdist(x, y, p)[..., None]
    ratios = np.where(delta == 0, 1, np.abs(delta) / np.where(distance == 0, 1, distance))
    return np.sign(delta) * power(ratios, np.longdouble(p) - 1)


def unbroadcast(a, shape):
    a = a.sum(tuple(range(a.ndim - len(shape))))
    return a.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def distance_bound(p=2.0, metric=None):
    return 1e-5 / min(p or 1, 1)


def gradient_bound(p=2.0, metric=None):
    return 1e-5 * (p / 25 if 25 < p < np.inf else 1)


def assert_cdist_gradients(dx, dy, x, y, g, **metric):
    """Each row is held to the bound times the summed lengths of its terms."""
    terms = wide(g)[..., None] * slopes(x, y, **metric)
    lengths = np.sqrt((terms**2).sum(-1, keepdims=True))
    for actual, sign, other in ((dx, 1, -2), (dy, -1, -3)):
        scale = unbroadcast(lengths.sum(other), (*actual.shape[:-1], 1))
        expected = sign * unbroadcast(terms.sum(other), actual.shape)
        assert_within(actual, expected, gradient_bound(**metric), scale)


def assert_cdist_tangent(actual, x, y, tx, ty, **metric):
    slope = slopes(x, y, **metric)
    terms = [slope * wide(tx)[..., :, None, :], -slope * wide(ty)[..., None, :, :]]
    scale = sum(np.abs(t).sum(-1) for t in terms)
    assert_within(actual, sum(terms).sum(-1), gradient_bound(**metric), scale)
