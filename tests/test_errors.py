"""A wrong call raises while tracing, and names its cause."""

import jax
import numpy as np
import pytest
from table import bce

import jaxops15

# A wrong call, the exception, and what its message must say.
M, V = np.ones((2, 3), "float32"), np.ones(3, "float32")
ERRORS = [
    (lambda: jaxops15.atanh([0.5]), TypeError, "x must be an array.*list.*jnp.asarray"),
    (lambda: jaxops15.reciprocal(None), TypeError, "x must be an array.*NoneType"),
    (lambda: jaxops15.atanh(jax.random.key(0)), TypeError, "x must hold numbers, not key"),
    (
        lambda: jaxops15.addcmul(M, V, M.T),
        ValueError,
        r"input's shape \(2, 3\) and tensor2's \(3, 2\).*dimension -1 has sizes 3 and 2.*Make",
    ),
    (lambda: jaxops15.addcmul(1, V, 1, value=V[:2]), ValueError, r"value's shape \(2,\)"),
    (lambda: bce(V[:, None], V), ValueError, r"target has shape \(3,\).*\(3, 1\).*Reshape"),
    (lambda: bce(M, V), ValueError, r"target has shape \(3,\).*broadcast_to"),
    (lambda: bce(V, V, M), ValueError, r"weight has shape \(2, 3\).*input's shape \(3,\)"),
    (lambda: bce(M, M, pos_weight=V[:2]), ValueError, r"pos_weight has shape \(2,\)"),
    (lambda: bce(M, M, where=M.T > 0), ValueError, r"where has shape \(3, 2\)"),
    (lambda: bce(M, M, where=M), TypeError, "where must be boolean, not float32.*mask != 0"),
    (lambda: bce(M, M, reduction="avg"), ValueError, "reduction.*'mean', 'sum', 'none'.*'avg'"),
    (lambda: bce(M, M, reduction=None), ValueError, "reduction must be one of"),
    (lambda: bce(M, M, axis=2), ValueError, r"axis=\(2,\).*rank 2.*from -2 to 1"),
    (lambda: bce(M, M, axis=(0, -2)), ValueError, "at most once"),
    (lambda: bce(M, M, axis=0.5), TypeError, "axis must be None, an integer.*0.5"),
    (lambda: bce(M, M, axis=0, reduction="none"), ValueError, "axis=0 needs reduction"),
    (lambda: bce(M * 1j, M), TypeError, "input must be real, not complex64"),
    (lambda: bce(M, M, dtype="int32"), TypeError, "dtype must be a floating type.*int32"),
    (lambda: jaxops15.cdist(V, M), ValueError, r"x1 must have shape.*\(3,\).*reshape"),
    (lambda: jaxops15.cdist(M, 1.0), ValueError, r"x2 must have shape.*\(\)"),
    (lambda: jaxops15.cdist(M, M.T), ValueError, r"x1 \(2, 3\) and x2 \(3, 2\).*are 3 and 2"),
    (
        lambda: jaxops15.cdist(np.stack([M] * 2), np.stack([M] * 3)),
        ValueError,
        r"x1's batch shape \(2,\) and x2's \(3,\)",
    ),
    (lambda: jaxops15.cdist(M, M, -1), ValueError, "p must be.*0 to infinity, not -1"),
    (lambda: jaxops15.cdist(M, M, np.nan), ValueError, "p must be.*not nan"),
    (lambda: jaxops15.cdist(M, M, "dice", metric="yule"), TypeError, "two metrics, 'dice'.*'yule'"),
    (lambda: jaxops15.pdist("cosine"), TypeError, "^pdist: x must be an array.*str"),
    (lambda: jax.jit(jaxops15.cdist)(M, M, 2.0), TypeError, "p must be.*static_argnames"),
    (lambda: jaxops15.cdist(M, M, metric="l2"), ValueError, "metric 'l2'.*chebyshev, cityblock"),
    (lambda: jaxops15.cdist(M, M, 3, metric="cityblock"), ValueError, "p=3.0 contradicts"),
    (lambda: jaxops15.cdist(M, M * 1j), TypeError, "x2 must be real, not complex64"),
    (lambda: jaxops15.cdist(M, M, dtype=bool), TypeError, "dtype must be a floating type"),
    (lambda: jaxops15.pdist(M, metric="l2"), ValueError, "pdist: unknown.*braycurtis.*dot.*yule"),
    (lambda: jaxops15.cdist(M, M, 1, metric="cosine"), ValueError, "p=1.0 contradicts.*'cosine'"),
    (lambda: jaxops15.cdist(M, M, V=V), ValueError, "p=2.0 does not take V, but w.*for seuclidean"),
    (lambda: jaxops15.cdist(M, M, metric="dot", w=V), ValueError, "'dot' does not take w.*yule"),
    (lambda: jaxops15.cdist(M, M, 0, w=V), ValueError, "p=0.0 does not take w.*hamming"),
    (lambda: jaxops15.cdist(M, M, w=-V), ValueError, "w must not be negative, but holds -1"),
    (lambda: jaxops15.cdist(M, M, w=V[:2]), ValueError, r"w must have shape \(..., 3\).*\(2,\)"),
    (lambda: jaxops15.cdist(M, M, w=V * 1j), TypeError, "w must be real"),
    (lambda: jaxops15.pdist(M, metric="mahalanobis", VI=V), ValueError, r"VI must.*\(..., 3, 3\)"),
    (lambda: jaxops15.pdist(M, metric="mahalanobis"), ValueError, "2 rows.*singular.*4 rows"),
    (
        lambda: jaxops15.cdist(np.int32(M), np.uint32(M), metric="hamming"),
        TypeError,
        "both int32 and uint32.*Convert",
    ),
    (lambda: jaxops15.paired_distances(M, M, metric="seuclidean"), ValueError, "needs V.*Only"),
    (lambda: jaxops15.paired_distances(M, M.T @ M), ValueError, r"x1's leading shape \(2,\)"),
    (lambda: jaxops15.squareform(np.ones(4)), ValueError, "3 rows have 3, and 4 have 6"),
    (lambda: jaxops15.squareform(M, "tovector"), ValueError, r"\(..., n, n\), not \(2, 3\)"),
    (lambda: jaxops15.squareform(V, "matrix"), ValueError, "force must be one of 'tomatrix'"),
    (lambda: jaxops15.knn(M, M, 3), ValueError, "k=3 is out of range.*number of points, 2"),
    (lambda: jaxops15.knn(M, M, -1), ValueError, "k=-1 is out of range"),
    (lambda: jax.jit(jaxops15.knn)(M, M, 1), TypeError, "k must be an integer.*static_argnames"),
    (lambda: jaxops15.knn(M, M[:1], 1, exclude_self=True), ValueError, "exclude_self.*2 and 1"),
    (lambda: jaxops15.knn(M, M, 1, where=V > 0), ValueError, r"where must.*\(..., 2\).*points"),
    (lambda: jaxops15.knn(M, M, 1, query_where=V[:2]), TypeError, "query_where must be boolean"),
    (lambda: jaxops15.knn(M, M, 1, metric="mahalanobis"), ValueError, "needs VI"),
    (lambda: jaxops15.kernel_logsumexp(M, M), ValueError, "metric is required.*RBF"),
    (lambda: jaxops15.kernel_logsumexp(M, M, metric="yule"), ValueError, "one of.*'dot'.*'yule'"),
    (lambda: jaxops15.kernel_logsumexp(M, M, V, metric="dot"), ValueError, "log_weights must have"),
    (
        lambda: jaxops15.kernel_logsumexp(M, M, scale=V, metric="dot"),
        ValueError,
        r"scale has shape \(3,\).*batch shape \(\)",
    ),
    (lambda: jaxops15.kernel_matmul(M, M, V, metric="dot"), ValueError, r"v must have.*\(2,\)"),
    (
        lambda: jaxops15.kernel_matmul(M, M, M, kernel="rbf", metric="dot"),
        ValueError,
        "kernel must be one of 'exp', 'matern32', 'matern52'",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), ERRORS, ids=[e[2][:32] for e in ERRORS])
def test_errors_are_raised_while_tracing(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)
