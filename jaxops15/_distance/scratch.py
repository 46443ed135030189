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

# These follow src/cuda/tensor.h and src/cuda/expansion.h.
_LEAST_TENSOR_FEATURES = 16
_LEAST_TENSOR_ROWS = 32
_TILE = 128
_CHUNK_FEATURES = 32
_BYTES_PER_ROW = 16
_ALIGNMENT_BYTES = 128


def for_distances(operands: Sequence[Any], call: Call) -> Any:
    x, y, *_ = operands
    parts = _feature_parts(x, y, call)
    if _metric(call) == "chebyshev_ties":  # Its state is two values.
        return 2 * parts
    if not _has_tensor_kernels(call):
        return parts
    tiles = _batches(operands) * _ceil_div(x.shape[-2], _TILE) * _ceil_div(y.shape[-2], _TILE)
    return parts + _expansion(x, y, flags=tiles)


def for_vjp(side: int, operands: Sequence[Any], call: Call) -> Any:
    _, x, y, _ = operands
    own, other = (y, x) if side else (x, y)
    parts = _batches(operands) * _ceil_div(other.shape[-2], _PART_ROWS)
    size = _partials(parts * own.shape[-2] * own.shape[-1], operands, call)
    if not _has_tensor_kernels(call):
        return size
    # There is a flag for each block of each part, and a block has hundreds of values.
    return size + _expansion(x, y, flags=size // 256)


def for_jvp(side: int, operands: Sequence[Any], call: Call) -> Any:
    _, x, y, _ = operands
    return _feature_parts(x, y, call)


def none(operands: Sequence[Any], call: Call) -> int:
    return 0


for_condensed = for_neighbours = for_kernel_sum = none


def for_kernel_vjp(side: int, operands: Sequence[Any], call: Call) -> Any:
    return 0


def _metric(call: Call) -> str:
    return dict(call.attributes)["metric"]


def _has_tensor_kernels(call: Call) -> bool:
    return _metric(call) in ("euclidean", "sqeuclidean") and call.dtype != np.float64


def _ceil_div(size: Any, step: int) -> Any:
    return (size + step - 1) // step


def _at_most(limit: Any, *sizes: Any) -> Any:
    """The least of them, ignoring symbolic `sizes`: JAX takes seconds to compare such quotients."""
    known = [size for size in sizes if not is_symbolic_dim(size)]
    return min_dim(limit, min(known)) if known else limit


def _batches(operands: Sequence[Any]) -> Any:
    dimensions = zip(*(a.shape[:-2] for a in operands), strict=True)
    return math.prod(next((size for size in sizes if size != 1), 1) for sizes in dimensions)


def _feature_parts(x: Any, y: Any, call: Call) -> Any:
    pairs = _batches((x, y)) * x.shape[-2] * y.shape[-2]
    return _partials(pairs * (x.shape[-1] // _PART_FEATURES), (x, y), call)


def _partials(values: Any, operands: Sequence[Any], call: Call) -> Any:
    """Bytes for that many partial results, but for no more than the operands have elements."""
    most = min_dim(sum(math.prod(a.shape) for a in operands), _MOST_PARTIAL_VALUES)
    return compute_dtype(call.dtype).itemsize * _at_most(most, values)


def _expansion(x: Any, y: Any, flags: Any) -> Any:
    """Bytes for every row as two float16 halves, the origins and the flags, if they are of use."""
    d, x_rows, y_rows = x.shape[-1], math.prod(x.shape[:-1]), math.prod(y.shape[:-1])
    row = 4 * _CHUNK_FEATURES * _ceil_div(d, _CHUNK_FEATURES) + _BYTES_PER_ROW
    size = (x_rows + y_rows + _TILE) * row + 4 * d * math.prod(y.shape[:-2]) + flags
    used = _at_most(
        1,
        x_rows // _LEAST_TENSOR_ROWS,
        y.shape[-2] // _LEAST_TENSOR_ROWS,
        d // _LEAST_TENSOR_FEATURES,
    )
    return used * (size + _ALIGNMENT_BYTES)
