"""Reduces a lattice's basis to short vectors that are nearly orthogonal, in JAX or in NumPy.

This is the algorithm of Lenstra, Lenstra and Lovász, as in src/ops/space/reduction.h.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops15._core import compat

# Of the angle between a vector and those before it. A flatter cell counts as singular, since
# float32 could not place a point in it.
LEAST_SQUARED_SINE = 2.0**-26
# A cell's defect is the product of its vectors' lengths over its volume. Up to this one, the user's
# cell is kept, so that the points in it keep their bits. The primitive cell of fcc has 1.41.
MOST_DEFECT = 1.5
# Each is a little slack, so that rounding cannot make two steps undo each other.
_MOST_OVERLAP, _LEAST_GAIN = 0.51, 0.99
# A vector is taken off another by powers of two, whose products are exact.
_MULTIPLES = 2 ** np.arange(22, dtype=np.int32)
# Where either would be passed, the basis stays as it then is.
_MOST_COEFFICIENT, _MOST_STEPS = 2**24, 4096


@np.errstate(all="ignore")
def reduce(given: Any, *, periodic: int, sum_axes: tuple = ()) -> tuple[Any, Any, Any]:
    """Of lattices (..., d, d): the vectors `basis @ given`, the basis, and its inverse modulo 2^32.

    Bit c of `periodic` says whether row c is a lattice vector, unless it is zero. A singular
     basis is kept.
    """
    flags = (periodic >> np.arange(given.shape[-1])) % 2 == 1
    one, xp = functools.partial(_of_one, periodic=flags), given.__array_namespace__()
    with compat.off_the_mesh():
        return xp.vectorize(one, signature="(d,d)->(d,d),(d,d),(d,d)")(given)


class _State(NamedTuple):
    """The vectors are `high + low`, since a short one is the difference of long ones."""

    high: Any
    low: Any
    basis: Any
    inverse: Any  # Transposed.
    steps: Any
    going: Any


def _of_one(given: Any, periodic: np.ndarray) -> tuple[Any, Any, Any]:
    xp = given.__array_namespace__()
    step = functools.partial(_step, (given != 0).any(-1) & periodic)
    # Inside shard_map, all of the state must vary over the mesh as the box does.
    zeros = xp.zeros_like(given, np.int32)
    identity = zeros + np.eye(len(given), dtype=np.int32)
    state = _State(given, xp.zeros_like(given), identity, identity, zeros[0, 0], zeros[0, 0] == 0)
    if xp is np:
        while state.going:
            state = step(state)
    else:
        state = jax.lax.while_loop(lambda state: state.going, step, state)
    return state.high, state.basis, state.inverse.T


def _step(periodic: Any, state: _State) -> _State:
    """Mends the first vector that overlaps an earlier one, or that should come ahead of one."""
    xp, rows = state.high.__array_namespace__(), np.arange(len(periodic), dtype=np.int32)
    before = xp.where(periodic[None] & (rows[None] < rows[:, None]), rows[None], 0).max(-1)
    vectors = state.high / abs(state.high).max()
    overlaps, heights = _orthogonalised(vectors, periodic)

    sines = xp.where(periodic, heights / (vectors * vectors).sum(-1), 1)  # Squared.
    regular = (heights > LEAST_SQUARED_SINE * abs(vectors).max(-1) ** 2) | ~periodic
    wanted = (state.steps > 0) | (regular.all() & (sines.prod() < MOST_DEFECT**-2))

    long = abs(overlaps) > _MOST_OVERLAP
    late = heights < (_LEAST_GAIN - overlaps[rows, before] ** 2) * heights[before]
    faulty = long.any(-1) | (late & periodic & (periodic.cumsum() > 1))
    own = faulty.argmax().astype(np.int32)
    shortens = long[own].any()
    other = xp.where(shortens, (long[own] * rows).max(), before[own])
    overlap = overlaps[own, other]
    times = xp.asarray(_MULTIPLES)[abs(_MULTIPLES.astype(overlap.dtype) - abs(overlap)).argmin()]
    fits = abs(state.basis[own]).max() < _MOST_COEFFICIENT
    fits &= abs(state.basis[other]).max() <= _MOST_COEFFICIENT // times
    going = wanted & faulty.any() & (fits | ~shortens) & (state.steps < _MOST_STEPS)

    times = xp.where(going & shortens, xp.where(overlap < 0, -times, times), 0)
    at_own, at_other = (xp.where(rows == row, times, 0)[:, None] for row in (own, other))
    factor = at_own.astype(vectors.dtype)
    high, error = _two_sum(state.high, -factor * state.high[other][None])
    mended = (
        *_two_sum(high, error + (state.low - factor * state.low[other][None])),
        state.basis - at_own * state.basis[other][None],
        state.inverse + at_other * state.inverse[own][None],
    )
    swapped = going & ~shortens & ((rows == own) | (rows == other))
    order = xp.where(swapped, own + other - rows, rows)
    return _State._make([*(a[order] for a in mended), state.steps + 1, going])


def _orthogonalised(vectors: Any, periodic: Any) -> tuple[Any, Any]:
    """By Gram and Schmidt: [k, j] is how many of the j-th orthogonal vector are in vector k, for
    j < k. Also the squared lengths of those."""
    xp, rows = vectors.__array_namespace__(), np.arange(len(periodic))
    overlaps = xp.zeros_like(vectors)
    for j in range(len(periodic) - 1):
        products = (vectors * vectors[j : j + 1]).sum(-1, keepdims=True)
        along = xp.where((rows[:, None] > j) & periodic[j], products / products[j, 0], 0)
        vectors = vectors - along * vectors[j : j + 1]
        overlaps = xp.where(rows[None] == j, along, overlaps)
    return overlaps, (vectors * vectors).sum(-1)


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """Knuth's: the rounded sum, and exactly what it lacks."""
    total = a + b
    of_b = total - a
    return total, (a - (total - of_b)) + (b - of_b)
