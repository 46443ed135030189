"""How much scratch the pairwise CUDA kernels would like. Sizes may be symbolic.

A kernel that gets less takes a slower way, so these formulas decide speed and never results' accuracy.
"""

import math
from collections.abc import Sequence
from typing import Any

from jax.core import min_dim

from jaxops15._core.arguments import compute_dtype
from jaxops15._core.signature import Call

# Work is cut into parts, each of which leaves a partial result, only while it is too little to fill
# a GPU. This many values are enough for any.
_MOST_PARTIAL_VALUES = 1 << 23
# The least that a part takes: features of a pair, and rows of a gradient's other side.
_PART_FEATURES = 512
_PART_ROWS = 32


def for_distances(operands: Sequence[Any], call: Call) -> Any:
    x, y = operands
    # Counting ties takes two values per pair.
    values = 2 if ("metric", "chebyshev_ties") in call.attributes else 1
    return values * _feature_parts(x, y, call)


def for_vjp(side: int, operands: Sequence[Any], call: Call) -> Any:
    _, x, y, _ = operands
    own, other = (y, x) if side else (x, y)
    batches = _batches(operands)
    terms = batches * own.shape[-2] * own.shape[-1] * (other.shape[-2] + _PART_ROWS - 1)
    return _partials(terms // _PART_ROWS, operands, call)


def for_jvp(side: int, operands: Sequence[Any], call: Call) -> Any:
    _, x, y, _ = operands
    return _feature_parts(x, y, call)


def _batches(operands: Sequence[Any]) -> Any:
    dimensions = zip(*(a.shape[:-2] for a in operands), strict=True)
    return math.prod(next((size for size in sizes if size != 1), 1) for sizes in dimensions)


def _feature_parts(x: Any, y: Any, call: Call) -> Any:
    pairs = _batches((x, y)) * x.shape[-2] * y.shape[-2]
    return _partials(pairs * (x.shape[-1] // _PART_FEATURES), (x, y), call)


def _partials(values: Any, operands: Sequence[Any], call: Call) -> Any:
    """Bytes for that many partial results, but for no more than the operands have elements."""
    most = min_dim(sum(math.prod(a.shape) for a in operands), _MOST_PARTIAL_VALUES)
    return compute_dtype(call.dtype).itemsize * min_dim(values, most)
