"""How much scratch the pairwise CUDA kernels would like. Sizes may be symbolic.

A kernel that gets less takes a slower way, so these formulas decide speed and never accuracy.
"""

import math
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import min_dim
from jax.export import is_symbolic_dim

from jaxops15._core import native
from jaxops15._core.arguments import compute_dtype
from jaxops15._core.signature import Call

# What the kernels' own code decides; src/cuda/sizes.h explains each.
_SIZES = types.SimpleNamespace(**native.cpu.cuda_sizes)
_TILE = _SIZES.tensor_side

# Work is cut into parts, each of which leaves a partial result, only while it is too little to fill
# a GPU. This many values, or slots of neighbours' lists, are enough for any.
_MOST_PARTIAL_VALUES = 1 << 24
_MOST_PARTIAL_SLOTS = 1 << 21
# With fewer bounds than a search's queries need, those take their turn in bands.
_MOST_BOUNDS = 1 << 25
# A gradient gets room for a part per this many rows of its other side.
_PART_ROWS = 32
# An expansion and its notes are at most this many arrays, each of which is aligned.
_ARRAYS = 8


def for_distances(operands: Sequence[Any], call: Call) -> Any:
    x, y, *_ = operands
    parts = native.cpu.state_widths[_metric(call)] * _feature_parts(operands, call)
    if len(operands) > 2 or not _has_tensor_kernels(call):
        return parts
    tiles = _batches(operands) * _ceil_div(x.shape[-2], _TILE) * _ceil_div(y.shape[-2], _TILE)
    return parts + _expansion(x, y, notes=tiles)


def for_neighbours(operands: Sequence[Any], call: Call) -> Any:
    x, y, _, _, *weights = operands
    n, m, k = x.shape[-2], y.shape[-2], dict(call.attributes)["k"]
    batches = _batches(operands)
    # Each part has its own lists, of distances and of indices.
    slots = _at_most(_MOST_PARTIAL_SLOTS, batches * n * k * _ceil_div(m, _SIZES.small_tile_side))
    lists = (compute_dtype(call.dtype).itemsize + 8) * slots
    if weights or not _has_tensor_kernels(call):
        return lists
    groups = _ceil_div(m, _TILE) * _TILE // _SIZES.bounded_points
    bounds = batches * _ceil_div(n, _TILE) * _TILE * groups
    used = _at_most(1, m // (max(k, 1) * _SIZES.bounded_points * _SIZES.least_groups_per_neighbour))
    return lists + used * _expansion(x, y, notes=4 * _at_most(_MOST_BOUNDS, bounds))


def for_kernel_sum(operands: Sequence[Any], call: Call) -> Any:
    x, y, _, _, _, values, *_ = operands
    # A row has its channels, its shift and its total.
    return _sum_parts(x.shape[-2] * (values.shape[-1] + 2), y, operands, call)


def for_kernel_gradient(of_x: bool, operands: Sequence[Any], call: Call) -> Any:
    g, x, y, *_ = operands
    own, other = (x, y) if of_x else (y, x)
    return _sum_parts(own.shape[-2] * (x.shape[-1] + 1 + g.shape[-1]), other, operands, call)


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


def for_block(operands: Sequence[Any], call: Call) -> Any:
    """A state for each piece of a block, and each column. It has three words at most."""
    state, *_, rows = operands
    pieces = rows.shape[-1] // _SIZES.piece_pairs + 1
    return (
        3 * call.dtype.itemsize * pieces * state.shape[-1] * math.prod(state.shape[:-2])
        + _SIZES.alignment
    )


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


def _batches(operands: Sequence[Any]) -> Any:
    """The first operand is a matrix."""
    shapes = [a.shape[: operands[0].ndim - 2] for a in operands]
    dimensions = zip(*shapes, strict=True)
    return math.prod(next((size for size in sizes if size != 1), 1) for sizes in dimensions)


def _sum_parts(values: Any, other: Any, operands: Sequence[Any], call: Call) -> Any:
    """Bytes for the parts of a kernel sum or of its gradient, which has `values` per batch."""
    rows = _SIZES.small_tile_side * _SIZES.least_part_chunks
    parts = _batches(operands) * _ceil_div(other.shape[-2], rows)
    return compute_dtype(call.dtype).itemsize * _at_most(_MOST_PARTIAL_VALUES, parts * values)


def _feature_parts(operands: Sequence[Any], call: Call) -> Any:
    x, y, *_ = operands
    pairs = _batches(operands) * x.shape[-2] * y.shape[-2]
    return _partials(pairs * (x.shape[-1] // _SIZES.least_part_features), (x, y), call)


def _partials(values: Any, operands: Sequence[Any], call: Call) -> Any:
    """Bytes for that many partial results, but for no more than the operands have elements."""
    most = min_dim(sum(math.prod(a.shape) for a in operands), _MOST_PARTIAL_VALUES)
    return compute_dtype(call.dtype).itemsize * _at_most(most, values)


def _expansion(x: Any, y: Any, notes: Any) -> Any:
    """Bytes for every row as two float16 halves, the origins and the `notes`, if of any use."""
    d, x_rows, y_rows = x.shape[-1], math.prod(x.shape[:-1]), math.prod(y.shape[:-1])
    row = 4 * _SIZES.chunk_features * _ceil_div(d, _SIZES.chunk_features) + _SIZES.row_summary_bytes
    size = (x_rows + y_rows + _TILE) * row + 4 * d * math.prod(y.shape[:-2]) + notes
    used = _at_most(
        1,
        x_rows // _SIZES.fewest_queries,
        y.shape[-2] // _SIZES.fewest_queries,
        d // _SIZES.least_tensor_features,
    )
    return used * (size + _ARRAYS * _SIZES.alignment)
