"""Runs a formula's native code: packs its operands into words, and unpacks its results."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core import compat, lowering, maps, native
from jaxops15._core.bits import bitcast
from jaxops15._core.kernel import LoweredKernel
from jaxops15._core.signature import Call, Fold, Result, Signature
from jaxops15._jit import backends
from jaxops15._jit.translation import Place, Translation
from jaxops15._pairs import segments
from jaxops15._pairs.formulas.formula import Role, is_real
from jaxops15._pairs.formulas.pairs import Near, Pairs
from jaxops15._pairs.formulas.reduction import Reduction, State
from jaxops15._pairs.tree import kernels as trees
from jaxops15._pairs.tree.search import Search


class Code(NamedTuple):
    """Steps, the side whose rows they have in their lanes, and their arguments' roles."""

    translation: Translation
    own: Role
    roles: Sequence[Role]
    is_cuda: bool


def inputs(own: Role) -> dict[Role, str]:
    """Which of the steps' inputs holds the arguments of each role."""
    shared = dict.fromkeys((Role.SHARED, Role.WEIGHTS), "parameter")
    return {own: "own", own.mirrored: "other", Role.PAIR: "pair", Role.SHIFT: "shift"} | shared


def reduce(
    code: Code, reduction: Reduction, values: Sequence[int], pairs: Pairs, operands: Sequence[Array]
) -> list[State]:
    """The results of some values, each with its elements in one last dimension.

    They may have batch dimensions and rows that are still to be summed over.
    """
    program, places = code.translation.program, code.translation.places
    real = np.dtype(np.float64 if program.float64 else np.float32)

    def summed_by_all(*wanted: Place) -> tuple[int, ...]:
        axes = [reduction.summed[i] for i, p in zip(values, places, strict=True) if p in wanted]
        # Where there is nothing to keep, the result is as small as it can be.
        common = frozenset.intersection(*axes) if axes else range(-pairs.rank, 0)
        return tuple(sorted(common))

    k, reals = getattr(reduction.reducer, "k", 1), max(program.for_own[0], 1)
    attributes = {"digest": program.digest, "steps": program.text, "k": k, "r": reals * k}
    attributes["s"] = max(program.for_own[1], 1) if program.reducer == "sum" else reals * k
    given, by_columns = _packed(code, pairs, operands, real), False
    if pairs.near:
        search = _seen_from(code.own, pairs.near, real)
        points = search.sorted_for("cuda" if code.is_cuda else "cpu")
        given += points.operands
        if program.has_other_results:  # Each task must know which points it may reach.
            is_alike = search.mutual and search.point_radii.shape[-1] == 1
            given.append(points.space.order if is_alike else search.queries_in_order())
        attributes["z"] = reals * program.columns[-1]
        if by_columns := points.columns is not None:
            attributes |= {"by_columns": True, "mutual": search.mutual}
        if program.mutual:
            attributes["diagonal"] = not pairs.exclude_self
    adds = program.reducer == "sum" and not pairs.near
    varying: set[int] = set()
    if ids := pairs.segments:
        given.append(segments.spans(*((ids.x, ids.y) if code.own is Role.X else (ids.y, ids.x))))
        attributes["spans"] = True
        varying = {i - pairs.rank for i, n in enumerate(given[-1].shape[:-2]) if n != 1}
    if shared := program.deposited + program.totals:
        attributes |= {"e": shared, "table_axes": summed_by_all(Place.DEPOSITS, Place.TOTALS)}
    if program.has_other_results:
        attributes |= {"v": max(program.for_other[0], 1), "i": max(program.for_other[1], 1)}
        attributes["other_axes"] = summed_by_all(Place.OTHER) * adds
    axes = tuple(pairs.rank + i for i in summed_by_all(Place.OWN) if i not in varying) * adds
    form = _Form(
        program.reducer,
        own="n" if pairs.near else code.own.rows,  # A search's queries are its n rows.
        within=bool(pairs.near),
        by_columns=by_columns,
        has_spans=bool(pairs.segments),
        has_shared=bool(shared),
        has_other=program.has_other_results,
        mutual=program.mutual,
    )
    call = Call(real, sum_axes=axes, attributes=tuple(attributes.items()))
    found = jax.tree.leaves(_kernel(form)(*given, call=call))

    if program.reducer == "store":
        if reduction.formula.destinations[values[0]] is Role.Y:
            return [(maps.SUM(found[0], call=Call(real, sum_axes=(pairs.rank + 1,))),)]
        return [((found[0].mT if code.own is Role.X else found[0])[..., None],)]
    if pairs.near and program.reducer == "smallest":
        shifts = found.pop().reshape(*found[0].shape, -1)
        strides = pairs.near.strides.astype(jnp.int32)[..., None, :]
        strides = strides if pairs.near.has_boxes else strides[..., None, :]
        found += [(shifts * strides).sum(-1, jnp.int32)] * pairs.near.periodic
    return _unpacked(code.translation, [reduction.formula.values[i] for i in values], k, found)


def _unpacked(
    translation: Translation, values: Sequence[Any], k: int, found: Sequence[Array]
) -> list[State]:
    """A sum has the own rows' reals and integers, perhaps shared sums, and the other rows' two."""
    program, results = translation.program, []
    used = collections.Counter({(Place.TOTALS, 2): program.deposited})
    for value, place in zip(values, translation.places, strict=True):
        sources = [*range(len(found))]
        if program.reducer == "sum":
            first = {Place.OWN: 0, Place.OTHER: len(found) - 2}.get(place, 2)
            sources = [first + (not is_real(value))]
        used.update({(place, source): value.size * k for source in sources})
        ends = ((found[s], used[place, s] - value.size * k, used[place, s]) for s in sources)
        results.append(tuple(jax.lax.slice_in_dim(*end, axis=-1) for end in ends))
    return results


def _packed(code: Code, pairs: Pairs, operands: Sequence[Array], real: np.dtype) -> list[Array]:
    """The own rows, the other rows, the parameters and the pairs."""
    translation, names = code.translation, inputs(code.own)
    rank, word = pairs.rank, translation.constants.dtype

    def read(name: str, rows: Sequence[Any]) -> list[Array]:
        """The columns that the steps read of each argument."""
        parts, first = [], 0
        for a in (
            a for a, role in zip(operands, code.roles, strict=True) if names.get(role) == name
        ):
            size = math.prod(a.shape[rank + len(rows) :])
            if own := [i - first for i in translation.columns[name] if first <= i < first + size]:
                flat = a.reshape(*a.shape[:rank], *rows, size)
                parts.append(flat if len(own) == size else flat[..., np.array(own)])
            first += size
        return parts

    def as_words(a: Array) -> Array:
        return bitcast(a.astype(real if is_real(a) else f"int{8 * real.itemsize}"), word)

    def joined(parts: Sequence[Array], rows: Sequence[Any]) -> Array:
        parts = parts or [jnp.zeros((*(1,) * rank, *rows, 1), word)]
        leading = jnp.broadcast_shapes(*(a.shape[:-1] for a in parts))
        return jnp.concatenate([jnp.broadcast_to(a, (*leading, a.shape[-1])) for a in parts], -1)

    def of_side(role: Role) -> Array:
        rows = [pairs.sizes[role.rows]]
        return joined([*map(as_words, read(names[role], rows))], rows)

    shared = [*map(as_words, read("parameter", []))]
    shared += [jnp.asarray(translation.constants).reshape(*(1,) * rank, -1)] * bool(
        len(translation.constants)
    )
    for table in translation.tables:
        own = operands[table] if isinstance(table, int) else jnp.expand_dims(table, range(rank))
        shared.append(as_words(own.reshape(*own.shape[:rank], math.prod(own.shape[rank:]))))
    # Matrices hold a real for each pair, and need no copy. They lie as (columns, other, own).
    matrices = jnp.zeros((1,) * (rank + 3), word)
    stored = [a for a, role in zip(operands, code.roles, strict=True) if role is Role.PAIR]
    if planes := [stored[i] for i in translation.columns["pair"]]:
        planes = [(a.mT if code.own is Role.X else a).astype(real)[..., None, :, :] for a in planes]
        matrices = jnp.concatenate(jnp.broadcast_arrays(*planes), -3)
    rows = [own_rows := of_side(code.own)]
    rows.append(own_rows if translation.program.mutual else of_side(code.own.mirrored))
    parameters = joined(shared, [])[..., None, :]
    # A batch that the code reads nothing of still counts, or repeats.
    seen = jnp.broadcast_shapes(*(a.shape[:rank] for a in (*rows, parameters, matrices)))
    whole = jnp.broadcast_shapes(*(a.shape[:rank] for a in operands))
    unread = [n if size == 1 else 1 for n, size in zip(whole, seen, strict=True)]
    batch = jnp.broadcast_shapes(parameters.shape[:rank], (*unread,))
    return [*rows, jnp.broadcast_to(parameters, (*batch, *parameters.shape[rank:])), matrices]


def _seen_from(own: Role, near: Near, real: np.dtype) -> Search:
    """The own rows are the queries."""
    search = near.search() if own is Role.X else near.search().mirrored()
    return jax.tree.map(lambda a: a.astype(real) if is_real(a) else a, search)


class _Form(NamedTuple):
    """Which operands and results a call has."""

    reducer: str
    own: str
    within: bool
    by_columns: bool
    has_spans: bool
    has_shared: bool
    has_other: bool
    mutual: bool


class _WordsSignature(Signature):
    def __init__(self, form: _Form) -> None:
        own, other = form.own, "m" if form.own == "n" else "n"
        operands = f"{own}a,{other}b,up,q{other}{own}"
        if form.within:
            operands += f",{trees.SPACE}" + ",w" * form.by_columns + ",n" * form.has_other
        operands += f",{own}t" * form.has_spans
        has_shifts = form.within and form.reducer == "smallest"
        results = other + own if form.reducer == "store" else f"{own}r,{own}s"
        results += ",nz" * has_shifts + ",e" * form.has_shared + ",mv,mi" * form.has_other
        adds = form.reducer in ("sum", "store") and not form.within
        folds = not (form.has_shared or form.has_other or form.mutual or form.has_spans)
        super().__init__(
            f"{operands}->{results}",
            splittable=own if form.has_spans else "nm" if adds else "n",
            folds=[Fold(own, 0), Fold(other, 1)][: 1 + adds] * folds,
            int32=(2,) * has_shifts,
            announces="limits" * form.within,
        )
        self._form = form

    def result_types(self, operands: Sequence[Any], call: Call) -> list[Result]:
        form, attributes = self._form, dict(call.attributes)
        results = super().result_types(operands, call)
        whole = super().result_types(operands, call.but(sum_axes=()))

        def summed(i: int, axes: Sequence[int]) -> Result:
            rank = self.batch_rank(operands)
            shape = (1 if k - rank in axes else n for k, n in enumerate(whole[i].shape))
            return whole[i]._replace(shape=(*shape,))

        integer = np.dtype(f"int{8 * call.dtype.itemsize}")
        second = {"sum": integer, "smallest": call.index_dtype}.get(form.reducer, call.dtype)
        results[1:2] = [result._replace(dtype=second) for result in results[1:2]]
        if form.has_shared:
            results[2] = summed(2, attributes["table_axes"])
        if form.has_other:
            reals, integers = (summed(i, attributes["other_axes"]) for i in (-2, -1))
            results[-2:] = reals, integers._replace(dtype=integer)
        return results


class _WordsKernel(LoweredKernel):
    """Exists only while its formula is lowered, and only for a platform that can run it."""

    def __init__(self, form: _Form) -> None:
        super().__init__(native.FORMULA, _WordsSignature(form))
        for platform in ("cpu", "cuda"):
            compat.set_lowering(self.primitive, functools.partial(self._lower, platform), platform)

    def _lower(self, platform: str, ctx: Any, *operands: Any, **params: Any) -> Any:
        backend = backends.of_lowering(ctx, platform)
        target = (backend.target if backend else native.target)(native.FORMULA)
        scratch = (lambda *_: 0) if backends.kind_of(ctx, platform) == "cuda" else None
        return lowering.lower_native(self, target, scratch, ctx, *operands, **params)


_kernel = functools.cache(_WordsKernel)
