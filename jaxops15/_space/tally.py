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
from jaxops15._pairs.deferred import Deferred
from jaxops15._pairs.reducers.sums import SUM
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
    source: Source, factors: Factors, limits: Array, ids: Array, onto: str, platform: str | None
) -> list[Array]:
    """The totals, and what rounding has taken from them. `ids` are the queries' segments."""
    segments, bins = factors.bins.shape[-2:]
    sizes = _result_size({"n": source.n, "m": source.m, "s": segments, "b": bins, "onto": onto})
    size, dtype = sizes["r"] * sizes["c"], factors.bins.dtype
    total = math.prod(source.batch) * size
    if not jax.export.is_symbolic_dim(total) and total >= 2**31:
        raise ValueError(f"pair_histogram: a result would have {total} elements. Work on pieces.")
    factors, limits, ids = jax.tree.map(source.flat, (factors, limits, ids))

    def visit(found: Found, state: tuple) -> tuple:
        segment, own = found.take(ids, found.x), _bin_of(found, limits)
        counts = found.counts & (own >= 0) & (own < bins) & (segment < segments)
        of_query = found.take(factors.queries[..., 0], found.x)
        of_point = found.take(factors.points[..., 0], found.y)
        if onto in Factors._fields[:2]:
            rows, other = (found.x, of_point) if onto == "queries" else (found.y, of_query)
            entry = found.take(factors.bins, segment, own)
            values, counts = entry * other, counts & (entry != 0)
        else:
            rows, values = segment * bins + own, of_query * of_point
        rows = jnp.where(counts, found.batch * jnp.asarray(size, jnp.int32) + rows, adding.NO_ROW)
        values = jnp.broadcast_to(values, rows.shape)
        return adding.add(SUM, state, values.ravel(), rows.ravel(), [], platform)

    state = SUM.of_total(jnp.zeros((total, 1), dtype))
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


def _handled(
    *operands: Array, onto: str, measured: str, points_omit: bool, **_: Any
) -> list[Array]:
    *geometry, for_queries, for_points, table = operands
    space, (limits, omitted) = reference.Space.ahead_of(_as_measured(geometry, measured))
    factors = Factors(for_queries[..., None], for_points[..., None], table)
    with compat.off_the_mesh():
        source = InSpace.of(space, limits, *factors, omitted=omitted, points_omit=points_omit)
        return _by_blocks(source, factors, limits, space.query_segments, onto, "cuda")


# As in src/problems/histogram.h. With `once`, the two sides and their weights are the same.
_NATIVE = Kernel(
    "pair_histogram",
    Signature(f"{kernels.SPACE},e,oxt,n,m,sb->rc,rc", derived=_result_size, announces="limits"),
    _handled,
    cpu=True,
)


def _in_space(
    factors: Factors,
    limits: Array,
    omitted: Array,
    *leaves: Array,
    onto: str,
    once: bool,
    platform: Any,
) -> list[Array]:
    search, call = Search.of_leaves(leaves), Call(factors.bins.dtype)
    weights = [factors.queries[..., 0], factors.points[..., 0]]
    call = call.with_attributes(onto=onto, once=once, measured=limits.dtype.name, points_omit=False)
    if onto == "points":
        search, weights = search.mirrored(), weights[::-1]
        call = call.with_attributes(onto="queries", points_omit=True)
    return search.by_tree().search(_NATIVE, limits, omitted, *weights, factors.bins, call=call)


def _among_all(
    factors: Factors,
    limits: Array,
    ids: Array,
    *operands: Array,
    onto: str,
    once: bool,
    platform: Any,
    **options: Any,
) -> list[Array]:
    """With `once`, it meets each pair once, and so each row must leave out itself."""
    with compat.off_the_mesh():
        source = AmongAll.of(
            within.Operands(*operands), limits, ids, *factors, half=once, **options
        )
        return [a * (1 + once) for a in _by_blocks(source, factors, limits, ids, onto, platform)]


class _Tally(Deferred):
    """From the factors, the limits of the bins, and what says which pairs there are.

    With the attribute `to_odd`, a further rounding of its result is as if it were the only one.
    """

    def __init__(self, name: str, cores: str, add_up: Callable[..., list[Array]]) -> None:
        signature = Signature(f"nv,mv,sb,e,{cores}->rc", derived=_result_size)
        super().__init__(name, signature, self._rounded)
        self._add_up = add_up
        self.set_jvp(self._jvp)
        self.set_transpose(self._transpose)

    def _rounded(
        self,
        *operands: Array,
        sum_axes: tuple,
        measured: str,
        to_odd: bool,
        platform: Any = None,
        **options: Any,
    ) -> Array:
        geometry = _as_measured(operands[3:], measured)
        total, rest = self._add_up(Factors(*operands[:3]), *geometry, platform=platform, **options)
        if not to_odd:
            return total
        bits = bitcast(total, f"int{8 * total.itemsize}")
        outwards = (jnp.sign(rest) * jnp.sign(total)).astype(bits.dtype)
        return bitcast(jnp.where(bits % 2 == 0, bits + outwards, bits), total.dtype)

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


# Its last operands are what each query omits, and the leaves of a Search.
in_space = _Tally("tally_in_space", f"nxt,{','.join(searches.CORES)}", _in_space)
# And these are the queries' segments, and those of a search by brute force.
among_all = _Tally("tally_among_all", f"n,{within.CORES}", _among_all)
