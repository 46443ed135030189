"""Exact, fast CPU and CUDA kernels for JAX."""

import pkgutil

# In a checkout, this folder hides the installed package, which has the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxops15._core.kernel import export_checks
from jaxops15._custom.elementwise import elementwise
from jaxops15._distance.cdist import cdist, paired_distances, pdist
from jaxops15._distance.knn import Neighbors, knn
from jaxops15._distance.sums import kernel_logsumexp, kernel_matmul
from jaxops15._distance.triangles import squareform
from jaxops15._elementwise import addcmul, atanh, reciprocal
from jaxops15._info import Info, info
from jaxops15._losses import binary_cross_entropy_with_logits
from jaxops15._rows.scans import cumsum, mean_var
from jaxops15._rows.selection import argmax, argmin, top_k
from jaxops15._rows.sorting import argsort, sort, sort_key_val

__all__ = [
    "Info",
    "Neighbors",
    "addcmul",
    "argmax",
    "argmin",
    "argsort",
    "atanh",
    "binary_cross_entropy_with_logits",
    "cdist",
    "cumsum",
    "elementwise",
    "export_checks",
    "info",
    "kernel_logsumexp",
    "kernel_matmul",
    "knn",
    "mean_var",
    "paired_distances",
    "pdist",
    "reciprocal",
    "sort",
    "sort_key_val",
    "squareform",
    "top_k",
]
