"""Points as the CPU's sieve takes them, after src/cpu/pairs/sieve/rounding.h."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core import arguments, mesh_axes
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Merging, Signature
from jaxops15._pairs import gradients, kernels, rows, shapes

METRICS = "euclidean", "sqeuclidean", "cosine", "dot"

# The sieve serves rows of so many features.
_FEATURES = range(16, (1 << 16) + 1)
# The centre is the median of this many rows.
_SAMPLE = 81

_RUN_WORDS, _GREATEST_BYTE, _LONGEST_HALF_RUN, _LEAST_NORM = 16, 127, 253, 2.0**-50


class Rounded(NamedTuple):
    """A row, less the centre, is a scale times its bytes, plus a remainder.

    Attributes:
        centre: (..., 1, d).
        words: (..., m, ceil(d / 4)), each of four bytes.
        summaries: (..., m, 3): the scale, the norm without the remainder, and a bound on that.
    """

    centre: Array
    words: Array
    summaries: Array

    def suits(self, points: Any) -> bool:
        """Whether these could be theirs, to judge by the types."""
        *_, m, d = np.shape(points)
        types = (np.float32, 1, d), (np.int32, m, _words_of(d)), (np.float32, m, 3)
        return serves(d) and [(a.dtype, *a.shape[-2:]) for a in self] == [*types]


def serves(d: Any) -> bool:
    return not jax.export.is_symbolic_dim(d) and d in _FEATURES


def _words_of(d: Any) -> Any:
    return (d + 3) // 4


def of(points: Array, present: Array, metric: str) -> Rounded:
    """Of float32 or half rows (..., m, d), and their mask of the same batch rank."""

    def take(points: Array, present: Array, places: Array) -> Array:
        taken, is_present = (
            jnp.take_along_axis(a, places[..., None], -2, mode="fill", fill_value=fill)
            for a, fill in ((points, 0), (present[..., None], True))
        )
        return jnp.where(is_present, taken.astype(jnp.float32), jnp.nan)

    points, m = jax.lax.stop_gradient(points), points.shape[-2]
    places = jnp.arange(_SAMPLE) * ((m + _SAMPLE - 1) // _SAMPLE) % m
    given = points, present, arguments.with_rank(places, present.ndim)
    sample = mesh_axes.per_batch(
        take, "md,m,s->sd", *given, merging=Merging(indices="s"), dtype=np.dtype(np.float32)
    )
    sample = rows.unit(sample, None) if metric == "cosine" else sample
    finite = jnp.where(jnp.isfinite(sample), sample, jnp.nan)
    centre = jnp.nan_to_num(jnp.nanmedian(finite, -2, keepdims=True))
    call = Call(np.dtype(np.float32)).with_attributes(metric=metric)
    return Rounded(centre, *rounding(points, centre, call=call))


def _rounding(points: Array, centre: Array, *, metric: str, sum_axes: tuple) -> list[Array]:
    d, to_unit = points.shape[-1], metric == "cosine"
    count = _words_of(d)
    centred = (rows.unit(points, None) if to_unit else points) - centre

    def padded(a: Array, more: int) -> Array:
        return jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, more)])

    def norm(a: Array) -> Array:
        return jnp.sqrt((a * a).sum((-2, -1), keepdims=True))

    quarters = padded(centred, 4 * count - d).reshape(*centred.shape[:-1], 4, count)
    runs = -(-count // _RUN_WORDS)
    squares = padded(quarters**2, runs * _RUN_WORDS - count)
    half_runs = squares.reshape(*centred.shape[:-1], 2, 2, runs, _RUN_WORDS).sum((-3, -1))
    scale = jnp.maximum(
        jnp.abs(quarters).max((-2, -1), keepdims=True) / _GREATEST_BYTE,
        jnp.sqrt(half_runs.max((-2, -1), keepdims=True)) / _LONGEST_HALF_RUN,
    )
    scale = scale * (1 + 2.0**-12) + _LEAST_NORM * 2.0**-10
    whole = jnp.round(quarters / scale)
    length = norm(whole) * scale
    slack = (length + to_unit) * (2.0**-15 + d * 2.0**-26) + _LEAST_NORM
    moved = norm(quarters - whole * scale) * 1.01 + slack
    summaries = jnp.concatenate([scale, length, moved], -1)[..., 0, :]
    unknown = jnp.expand_dims(jnp.array([0, 0, jnp.inf], jnp.float32), range(summaries.ndim - 1))
    shifted = (whole + 128).astype(jnp.int32)
    words = functools.reduce(operator.or_, (shifted[..., i, :] << 8 * i for i in range(4)))
    return [words, jnp.where((length + moved)[..., 0] < 1 / _LEAST_NORM, summaries, unknown)]


rounding = Kernel(
    "rounded_rows",
    Signature(
        "md,ud->mw,ms",
        splittable="m",
        int32=(0,),
        derived=lambda sizes: {"w": _words_of(sizes["d"]), "s": 3},
    ),
    _rounding,
    cpu=True,
)


def _neighbours_of_raw(
    x1: Array,
    x2: Array,
    present: Array,
    excluded: Array,
    *index: Array,
    sum_axes: tuple,
    **given: Any,
) -> Any:
    """Elsewhere there is no sieve, and the points of the cosine distance are copied."""
    call = Call(x1.dtype, x64=excluded.dtype == jnp.int64, attributes=tuple(given.items()))
    x2 = rows.unit(x2, None) if given["metric"] == "cosine" else x2
    found = kernels.neighbours(x1, x2, present, excluded, call=call)
    batch = shapes.batch_of(x1.ndim - 2, found, index)
    return [jnp.broadcast_to(a, (*batch, *a.shape[-2:])) for a in found]


# As `kernels.neighbours`, without weights. The points of the cosine distance are not yet of norm 1,
# and a `Rounded` of the points may follow.
neighbours_of_raw = Kernel(
    "knn_of_raw",
    kernels.neighbours.signature.taking("nd", "md", "m", "nx", "ud", "mw", "ms"),
    _neighbours_of_raw,
    cpu=True,
)
gradients.define_for_neighbours(neighbours_of_raw, raw=True)
