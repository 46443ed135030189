"""The kernels of pair histograms.

The sum over the pairs of `for_queries[i] * for_points[j] * table[segment, bin]` is linear in each
of those three factors. A tally is its gradient for one of them, which the attribute `onto` names,
so a histogram is the one for the table. Every derivative of a tally is then a tally.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import autodiff, compat, mesh_axes
from jaxops15._core.bits import bitcast
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature
from jaxops15._pairs import within
from jaxops15._pairs.blocks import adding
from jaxops15._pairs.reducers.sums import SUM
from jaxops15._pairs.segments import joined, spans
from jaxops15._pairs.tree import kernels, reference
from jaxops15._pairs.tree import search as searches
from jaxops15._pairs.tree.search import Search
from jaxops15._space.found import AmongAll, Found, InSpace, Source


class Factors(NamedTuple):
    """(n, 1), (m, 1) and (segments, bins). The one that a tally is onto only gives a shape.

    A tally onto "counts" is one onto the bins that takes all weights for 1.
    """

    queries: Any
    points: Any
    bins: Any


def _result_size(sizes: dict) -> dict:
    shapes = {"queries": (sizes["n"], 1), "points": (sizes["m"], 1)}
    return dict(zip("rc", shapes.get(sizes["onto"], (sizes["s"], sizes["b"])), strict=True))


def _by_blocks(
    source: Source, ids: Array, rest: Sequence[Array], onto: str, mirrored: bool
) -> list[Array]:
    """What a handler makes of the operands after its geometry. `ids` are the queries' segments."""
    ids, limits, omitted, for_queries, for_points, table = map(source.flat, (ids, *rest))
    segments, bins = table.shape[-2:]
    sizes = _result_size({"n": source.n, "m": source.m, "s": segments, "b": bins, "onto": onto})
    size = sizes["r"] * sizes["c"]
    total = math.prod(source.batch) * size
    if not jax.export.is_symbolic_dim(total) and total >= 2**31:
        raise ValueError(f"pair_histogram: a result would have {total} elements. Work on pieces.")

    def visit(found: Found, state: tuple) -> tuple:
        segment, own = found.take(ids, found.x), _bin_of(found, limits)
        counts = found.counts & (own >= 0) & (own < bins) & (segment < segments)
        omitter, other = (found.y, found.x) if mirrored else (found.x, found.y)
        indices, numbers = jnp.unstack(found.take(omitted, omitter), axis=-1)
        counts &= ((indices != other[..., None]) | (numbers != found.images[..., None])).all(-1)
        weights = found.take(for_points, found.y)
        if onto == "queries":
            rows, factors = found.x, found.take(table, segment, own)
            counts &= factors != 0
        else:
            rows, factors = segment * bins + own, found.take(for_queries, found.x)
        rows = jnp.where(counts, found.batch * jnp.asarray(size, jnp.int32) + rows, adding.NO_ROW)
        values = jnp.broadcast_to(factors * weights, rows.shape)
        return adding.add(SUM, state, values.ravel(), rows.ravel(), [], "cuda")

    state = SUM.of_total(jnp.zeros((total, 1), table.dtype))
    state = source.fold(visit, state) if segments else state
    return [a.reshape(*source.batch, sizes["r"], sizes["c"]) for a in state]


def _bin_of(found: Found, limits: Array) -> Array:
    """By bisection. It is -1 below the first, and their number beyond the last."""
    count = limits.shape[-1]
    below = jnp.zeros_like(found.distances, jnp.int32)
    for step in (1 << bit for bit in reversed(range(count.bit_length()))):
        below += step * (found.take(limits, below + (step - 1)) < found.distances).astype(jnp.int32)
    return jnp.minimum(below, count) - 1


def _as_measured(operands: Sequence[Array], dtype: str) -> list[Array]:
    """A reference gets all real operands in the type of its sums, which may be wider."""
    return [a.astype(dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a for a in operands]


def _of_space(*operands: Array, onto: str, measured: str, mirrored: bool, **_: Any) -> list[Array]:
    given, rest = reference.Space.ahead_of(operands)
    space = reference.Space(*_as_measured(given, measured))
    with compat.off_the_mesh():
        return _by_blocks(InSpace.of(space, *rest), space.query_segments, rest, onto, mirrored)


def _of_all(*operands: Array, onto: str, measured: str, mirrored: bool, **_: Any) -> list[Array]:
    (queries, points, ids, point_ids), rest = _as_measured(operands[:4], measured), operands[4:]
    radius = rest[0][..., -1:].astype(measured)
    has_spans = ids.shape[-1] != 1  # Otherwise a mask says which points are of the one segment.
    with compat.off_the_mesh():
        point_ids = jnp.broadcast_to(point_ids, (*point_ids.shape[:-1], points.shape[-2]))
        excluded, present = jnp.full_like(ids[..., None], -1), point_ids >= 0
        if has_spans:
            excluded = joined(excluded, spans(ids, point_ids))
        else:
            present &= point_ids == ids
        given = within.Operands(queries, points, present, radius, jnp.zeros_like(radius), excluded)
        source = AmongAll.of(given, *rest, metric="euclidean", p=2.0, spans=has_spans)
        return _by_blocks(source, ids, rest, onto, mirrored)


# As in src/problems/histogram.h. With `once`, the two sides and their weights are the same.
_OF_BINS = "e,oxt,n,m,sb->rc,rc"
_BY_TREE = Kernel(
    "pair_histogram",
    Signature(f"{kernels.SPACE},{_OF_BINS}", derived=_result_size, announces="limits"),
    _of_space,
    cpu=True,
)
_DENSE = Kernel(
    "dense_histogram", Signature(f"nd,md,n,m,{_OF_BINS}", derived=_result_size), _of_all, cpu=True
)


def _by_tree(leaves: Sequence[Array], mirrored: bool, *rest: Array, call: Call) -> list[Array]:
    search = Search.of_leaves(leaves)
    return (search.mirrored() if mirrored else search).by_tree().search(_BY_TREE, *rest, call=call)


def _densely(sides: Sequence[Array], mirrored: bool, *rest: Array, call: Call) -> list[Array]:
    queries, points, ids, point_ids = sides
    return _DENSE(*((points, queries, point_ids, ids) if mirrored else sides), *rest, call=call)


class _Tally(Kernel):
    """From the factors, the limits of the bins, what each query omits, and the rows.

    With the attribute `to_odd`, a further rounding of its result is as if it were the only one.
    """

    def __init__(self, name: str, rows: str, add_up: Callable[..., list[Array]]) -> None:
        signature = Signature(f"nv,mv,sb,e,nxt,{rows}->rc", derived=_result_size)
        super().__init__(name, signature, self._by_handler)
        self._add_up = add_up
        self.set_jvp(self._jvp)
        self.set_transpose(self._transpose)

    def _by_handler(
        self, *operands: Array, sum_axes: tuple, onto: str, measured: str, once: bool, to_odd: bool
    ) -> Array:
        """A tally onto the points is one onto the queries of the mirrored search."""
        factors, mirrored = Factors(*operands[:3]), onto == "points"
        limits, omitted, *rows = _as_measured(operands[3:], measured)
        weights = [factors.queries[..., 0], factors.points[..., 0]][:: -1 if mirrored else 1]
        call = Call(factors.bins.dtype).with_attributes(
            onto="queries" if mirrored else onto, measured=measured, once=once, mirrored=mirrored
        )
        total, rest = self._add_up(
            rows, mirrored, limits, omitted, *weights, factors.bins, call=call
        )
        return _to_odd(total, rest) if to_odd else total

    def _jvp(
        self, primals: Sequence[Array], tangents: Sequence[Any], call: Call
    ) -> tuple[Array, Any]:
        result, onto = self(*primals, call=call), dict(call.attributes)["onto"]
        terms = [
            self(
                *primals[:i], tangents[i], *primals[i + 1 :], call=call.with_attributes(once=False)
            )
            for i, name in enumerate(Factors._fields)
            if name != onto and autodiff.is_moving(tangents[i])
        ]
        return result, autodiff.total(terms, result)

    def _transpose(self, cotangent: Any, *operands: Any, call: Call) -> list[Array | None]:
        results: list[Array | None] = [None] * len(operands)
        if isinstance(cotangent, compat.Zero):
            return results
        linear = next(i for i, a in enumerate(operands) if compat.is_undefined_primal(a))
        wanted, given = operands[linear].aval, [*operands]
        given[linear] = jnp.zeros((*(1,) * (wanted.ndim - 2), *wanted.shape[-2:]), wanted.dtype)
        given[Factors._fields.index(dict(call.attributes)["onto"])] = cotangent
        found = self(*given, call=call.with_attributes(onto=Factors._fields[linear]))
        found = found.sum(autodiff.broadcast_axes(self, wanted, given), keepdims=True)
        results[linear] = mesh_axes.placed_like(found, wanted)
        return results


def _to_odd(total: Array, rest: Array) -> Array:
    """Of the two numbers around their sum, the one whose last bit is set."""
    bits = bitcast(total, f"int{8 * total.itemsize}")
    outwards = (jnp.sign(rest) * jnp.sign(total)).astype(bits.dtype)
    return bitcast(jnp.where(bits % 2 == 0, bits + outwards, bits), total.dtype)


# Its rows are the leaves of a Search.
in_space = _Tally("tally_in_space", ",".join(searches.CORES), _by_tree)
# And these are the queries, the points, and their sorted segments. Masked rows are NaN.
among_all = _Tally("tally_among_all", "nd,md,n,m", _densely)
