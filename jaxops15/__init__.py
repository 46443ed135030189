"""Exact, fast CPU and CUDA kernels for JAX."""

import pkgutil

# In a checkout, this folder hides the installed package, which has the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxops15._core import native as _native
from jaxops15._core.kernel import export_checks
from jaxops15._custom.elementwise import elementwise
from jaxops15._elementwise import addcmul, atanh, reciprocal
from jaxops15._info import Info, info
from jaxops15._losses import binary_cross_entropy_with_logits
from jaxops15._pairs.cdist import cdist, paired_distances, pdist
from jaxops15._pairs.formulas.reduce import pair_reduce
from jaxops15._pairs.neighbours import Neighbors
from jaxops15._pairs.sums import kernel_logsumexp, kernel_matmul
from jaxops15._pairs.triangles import squareform
from jaxops15._rows.ranks import median, nanmedian, nanquantile, quantile
from jaxops15._rows.scans import cumsum, mean_var
from jaxops15._rows.searching import searchsorted
from jaxops15._rows.selection import argmax, argmin, top_k
from jaxops15._rows.sorting import argsort, sort, sort_key_val
from jaxops15._space.components import radius_components
from jaxops15._space.displacements import pair_displacements
from jaxops15._space.farthest import farthest_points
from jaxops15._space.histogram import pair_histogram
from jaxops15._space.index import Index, build_index
from jaxops15._space.knn import knn
from jaxops15._space.pairs import RadiusPairs, radius_pairs
from jaxops15._space.radius import RadiusNeighbors, radius_neighbors
from jaxops15._space.reduce import radius_reduce
from jaxops15._space.tree import Tree, build_tree

__version__: str = _native.cpu.version

__all__ = [
    "Index",
    "Info",
    "Neighbors",
    "RadiusNeighbors",
    "RadiusPairs",
    "Tree",
    "addcmul",
    "argmax",
    "argmin",
    "argsort",
    "atanh",
    "binary_cross_entropy_with_logits",
    "build_index",
    "build_tree",
    "cdist",
    "cumsum",
    "elementwise",
    "export_checks",
    "farthest_points",
    "info",
    "kernel_logsumexp",
    "kernel_matmul",
    "knn",
    "mean_var",
    "median",
    "nanmedian",
    "nanquantile",
    "pair_displacements",
    "pair_histogram",
    "pair_reduce",
    "paired_distances",
    "pdist",
    "quantile",
    "radius_components",
    "radius_neighbors",
    "radius_pairs",
    "radius_reduce",
    "reciprocal",
    "searchsorted",
    "sort",
    "sort_key_val",
    "squareform",
    "top_k",
]
