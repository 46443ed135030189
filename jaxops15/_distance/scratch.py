"""How much scratch the pairwise CUDA kernels would like. Sizes may be symbolic.

A kernel that gets less takes a slower way, so these formulas decide speed and never accuracy.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import min_dim
from jax.export import is_symbolic_dim

from jaxops15._core.arguments import compute_dtype
from jaxops15._core.signature import Call

# Work is cut into parts, each of which leaves a partial result, only while it is too little to fill
# a GPU. This many values are enough for any.
_MOST_PARTIAL_VALUES = 1 << 24
# The least that a part takes: features of a pair, and rows of a gradient's other side.
_PART_FEATURES = 512
_PART_ROWS = 32
_PART_SUM_ROWS = 256
# The same bound for the slots of neighbours' lists, of which a part has at least one tile's points.
_MOST_PARTIAL_SLOTS = 1 << 21
_LEAST_TILE = 64

# The most sums in a pair's state, for the metrics that have several.
_BOOLEAN = "hamming", "rogerstanimoto", "jaccard", "dice", "sokalsneath", "russellrao", "yule"
_STATE_WIDTHS = {"chebyshev_ties": 2, "braycurtis": 2} | {
    prefix + name: 4 for name in _BOOLEAN for prefix in ("", "packed_")
}

# These follow src/cuda/tensor.h and src/cuda/expansion.h.
_LEAST_TENSOR_FEATURES = 16
_LEAST_TENSOR_ROWS = 32
_TILE = 128
_CHUNK_FEATURES = 32
_BYTES_PER_ROW = 16
_ALIGNMENT_BYTES = 128

# These follow src/cuda/tensor_neighbours.cu: the points that share a bound, and the least points
# per neighbour. With fewer bounds than the queries need, those take their turn in bands.
_GROUP = 16
_FILTERED_POINTS = 512
_MOST_BOUNDS = 1 << 25


def for_distances(operands: Sequence[Any], call: Call) -> Any:
    x, y, *_ = operands
    parts = _STATE_WIDTHS.get(_metric(call), 1) * _feature_parts(operands, call)
    if len(operands) > 2 or not _has_tensor_kernels(call):
        return parts
    tiles = _batches(operands) * _ceil_div(x.shape[-2], _TILE) * _ceil_div(y.shape[-2], _TILE)
    return parts + _expansion(x, y, notes=tiles)


def for_neighbours(operands: Sequence[Any], call: Call) -> Any:
    x, y, _, _, *weights = operands
    n, m, k = x.shape[-2], y.shape[-2], dict(call.attributes)["k"]
    batches = _batches((x, y, *weights), *operands[2:4])
    # Each part has its own lists, of distances and of indices.
    slots = _at_most(_MOST_PARTIAL_SLOTS, batches * n * k * _ceil_div(m, _LEAST_TILE))
    lists = (compute_dtype(call.dtype).itemsize + 8) * slots
    if weights or not _has_tensor_kernels(call):
        return lists
    bounds = batches * _ceil_div(n, _TILE) * _ceil_div(m, _TILE) * _TILE * _TILE // _GROUP
    used = _at_most(1, m // (max(k, 1) * _FILTERED_POINTS))
    return lists + used * _expansion(x, y, notes=4 * _at_most(_MOST_BOUNDS, bounds))


def for_kernel_sum(operands: Sequence[Any], call: Call) -> Any:
    x, y, *_ = operands
    # A row has its channels, its shift and its total.
    return _sum_parts(x.shape[-2] * (y.shape[-1] - x.shape[-1] + 3), y, operands, call)


def for_kernel_vjp(side: int, operands: Sequence[Any], call: Call) -> Any:
    _, x, y, *_ = operands
    own, other = (y, x) if side == 1 else (x, y)
    return _sum_parts(own.shape[-2] * own.shape[-1], other, operands, call)


def for_vjp(side: int, operands: Sequence[Any], call: Call) -> Any:
    _, x, y, _ = operands
    own, other = (y, x) if side else (x, y)
    parts = _batches(operands) * _ceil_div(other.shape[-2], _PART_ROWS)
    size = _partials(parts * own.shape[-2] * own.shape[-1], operands, call)
    if not _has_tensor_kernels(call):
        return size
    # There is a flag for each block of each part, and a block has hundreds of values.
    return size + _expansion(x, y, notes=size // 256)


def for_jvp(side: int, operands: Sequence[Any], call: Call) -> Any:
    return _feature_parts(operands[1:3], call)


def none(operands: Sequence[Any], call: Call) -> int:
    return 0


for_condensed = for_distances


def _metric(call: Call) -> str:
    return dict(call.attributes)["metric"]


def _has_tensor_kernels(call: Call) -> bool:
    return _metric(call) in ("euclidean", "sqeuclidean", "cosine") and call.dtype != np.float64


def _ceil_div(size: Any, step: int) -> Any:
    return (size + step - 1) // step


def _at_most(limit: Any, *sizes: Any) -> Any:
    """The least of them, ignoring symbolic `sizes`: JAX takes seconds to compare such quotients."""
    known = [size for size in sizes if not is_symbolic_dim(size)]
    return min_dim(limit, min(known)) if known else limit


def _batches(matrices: Sequence[Any], *vectors: Any) -> Any:
    shapes = [a.shape[:-2] for a in matrices] + [a.shape[:-1] for a in vectors]
    dimensions = zip(*shapes, strict=True)
    return math.prod(next((size for size in sizes if size != 1), 1) for sizes in dimensions)


def _sum_parts(values: Any, other: Any, operands: Sequence[Any], call: Call) -> Any:
    """Bytes for the parts of a kernel sum or of its gradient, which has `values` per batch."""
    parts = _batches(operands) * _ceil_div(other.shape[-2], _PART_SUM_ROWS)
    return compute_dtype(call.dtype).itemsize * _at_most(_MOST_PARTIAL_VALUES, parts * values)


def _feature_parts(operands: Sequence[Any], call: Call) -> Any:
    x, y, *_ = operands
    pairs = _batches(operands) * x.shape[-2] * y.shape[-2]
    return _partials(pairs * (x.shape[-1] // _PART_FEATURES), (x, y), call)


def _partials(values: Any, operands: Sequence[Any], call: Call) -> Any:
    """Bytes for that many partial results, but for no more than the operands have elements."""
    most = min_dim(sum(math.prod(a.shape) for a in operands), _MOST_PARTIAL_VALUES)
    return compute_dtype(call.dtype).itemsize * _at_most(most, values)


def _expansion(x: Any, y: Any, notes: Any) -> Any:
    """Bytes for every row as two float16 halves, the origins and the `notes`, if of any use."""
    d, x_rows, y_rows = x.shape[-1], math.prod(x.shape[:-1]), math.prod(y.shape[:-1])
    row = 4 * _CHUNK_FEATURES * _ceil_div(d, _CHUNK_FEATURES) + _BYTES_PER_ROW
    size = (x_rows + y_rows + _TILE) * row + 4 * d * math.prod(y.shape[:-2]) + notes
    used = _at_most(
        1,
        x_rows // _LEAST_TENSOR_ROWS,
        y.shape[-2] // _LEAST_TENSOR_ROWS,
        d // _LEAST_TENSOR_FEATURES,
    )
    return used * (size + _ALIGNMENT_BYTES)
