"""radius_pairs."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, mesh_axes
from jaxops15._core.signature import Call
from jaxops15._pairs.boxes.lattice import Box, Periodic
from jaxops15._pairs.choice import Choice
from jaxops15._pairs.neighbours import BruteForce
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import kernels
from jaxops15._pairs.tree.search import Search
from jaxops15._pairs.within import Within
from jaxops15._rows.scans import cumsum
from jaxops15._space import capacity
from jaxops15._space import request as requests
from jaxops15._space import space as spaces
from jaxops15._space.index import Index
from jaxops15._space.radius import no_shifts
from jaxops15._space.request import Request
from jaxops15._space.tree import Tree

_SPEC = Spec("radius_pairs", "euclidean", 2.0, None)


class RadiusPairs(NamedTuple):
    """What `radius_pairs` returns, ordered by i, then by j, and then by shift.

    Attributes:
        i: Shape (..., max_pairs). Padding is m.
        j: Likewise.
        shifts: Shape (..., max_pairs, d), int32: how many of each lattice vector to add to point j.
        count: Shape (...): how many pairs there are, listed or not.
    """

    i: Array
    j: Array
    shifts: Array
    count: Array  # type: ignore[assignment]


jax.export.register_namedtuple_serialization(RadiusPairs, serialized_name="jaxops15.RadiusPairs")


def radius_pairs(
    points: ArrayLike | Tree | Index,
    radius: ArrayLike,
    max_pairs: int | None = None,
    *,
    overflow: Literal["error", "truncate"] = "error",
    half: bool = False,
    point_radius: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    box: Box | None = None,
    periodic: Periodic = True,
    where: ArrayLike | None = None,
) -> RadiusPairs:
    """All pairs of points at a Euclidean distance of at most `radius`, as a list of edges.

    Like ASE's `neighbor_list("ijS", ...)`, with static shapes. Every periodic image counts, except
    a point's own unshifted one. `pair_displacements` gives the pairs' displacements.

    The count stops at the greatest index. A traced radius or box that cannot be used makes it -1.
    The pairs of other segments are then still listed.

    Args:
        points: Shape (..., m, d), or what `build_tree` or `build_index` made of them.
        radius: One number, or (..., m) with one for each i. It may be traced.
        max_pairs: The length of the list, a static integer. 0 only counts. Outside `jit` and `vmap`
            it may be left out, and is then the greatest count.
        overflow: What happens if there are more pairs. "error" names the capacity that is needed:
            in a ValueError, or if the count is traced, when the program runs, for which a GPU waits
            for the count. "truncate" lists the first pairs.
        half: Lists only the pairs with i < j, or with i = j and a first nonzero shift above 0.
        point_radius: As in `radius_neighbors`, and so are `exclude` and `segment_ids`.
        box: As in `build_tree`, and so are `periodic` and `where`.

    >>> x = jnp.array([[0.0], [1.0], [5.0]])
    >>> i, j, shifts, count = jaxops15.radius_pairs(x, 1.5, 3, half=True, box=6.5)
    >>> i.tolist(), j.tolist(), shifts.ravel().tolist(), int(count)
    ([0, 0, 3], [1, 2, 3], [0, -1, 0], 2)
    """
    name = _SPEC.function
    k = None if max_pairs is None else capacity.read(name, "max_pairs", max_pairs)
    arguments.require_choice(name, "overflow", overflow, ("error", "truncate"))
    options = {"point_radius": point_radius, "exclude_self": True, "exclude": exclude}
    request = requests.read_cloud(
        _SPEC, points, box, periodic, where, segment_ids, radius=radius, **options
    )
    if requests.takes_tree(_SPEC, None, request.tree):
        requests.require_few_images(_SPEC, request)
        counted = _count_in_space(bool(half), request)
    else:
        counted = _count_all(bool(half), request.tree.points, request.whole_choice)
    totals = counted.totals
    if k is None:
        return _list_pairs(_room_for(totals), False, counted)
    checks = overflow == "error" and k > 0
    if checks and arguments.is_at_hand(totals):
        capacity.require(np.asarray(totals).max(initial=0), k)
        checks = False
    return _list_pairs(k, checks, counted)


def _room_for(counts: Array) -> int:
    if not arguments.is_at_hand(counts):
        raise TypeError(
            "radius_pairs: max_pairs is needed under jit, vmap and scan, where the number of pairs "
            "is not known while tracing. Call it outside them for the count, and add some room."
        )
    if (needed := int(np.asarray(counts).max(initial=0))) == np.iinfo(counts.dtype).max:
        raise ValueError(
            f"radius_pairs: there are at least {needed} pairs, which is the most that "
            f"{counts.dtype} can count. Check the radius, or set jax_enable_x64."
        )
    return needed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _InSpace:
    """The operands of `kernels.pairs`, but for the offsets."""

    call: Call = dataclasses.field(metadata={"static": True})
    search: Search
    left_out: list[Array]
    for_shifts: tuple[Array, ...]

    def pairs(self, offsets: Array, k: int) -> tuple[Array, ...]:
        rest = *self.left_out, offsets, *self.for_shifts
        i, j, shifts = self.search(kernels.pairs, *rest, call=self.call.with_attributes(k=k))
        return i, j, shifts if self.for_shifts else no_shifts(i, self.search.points.shape[-1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _AmongAll:
    """A search by brute force."""

    half: bool = dataclasses.field(metadata={"static": True})
    points: Array
    choice: Choice

    @property
    def within(self) -> Within:
        return Within(BruteForce(_SPEC, None, self.points, self.points, self.choice))

    def pairs(self, offsets: Array, k: int) -> tuple[Array, ...]:
        i, j = self.within.pairs(offsets[..., :-1], k, self.half)
        return i, j, no_shifts(i, self.points.shape[-1])


class _Counted(NamedTuple):
    """A search whose pairs have been counted.

    Attributes:
        offsets: (..., m + 1): where each point's pairs begin, and their end.
        usable: (...): whether the totals are those of all the points.
    """

    search: _InSpace | _AmongAll
    offsets: Array
    totals: Array
    usable: Array

    @staticmethod
    def of(search: _InSpace | _AmongAll, counts: Array, usable: Array) -> "_Counted":
        padding = [(0, 0)] * (counts.ndim - 1) + [(1, 0)]
        offsets = cumsum(jnp.pad(mesh_axes.gathered(counts), padding), -1)
        offsets = jnp.where(cumsum(offsets < 0, -1) > 0, jnp.iinfo(offsets.dtype).max, offsets)
        return _Counted(search, offsets, offsets[..., -1], usable.all(-1))


@jax.jit(static_argnums=0)
def _count_in_space(half: bool, request: Request) -> _Counted:
    space = spaces.prepare(_SPEC, request)
    own = _InSpace(
        space.call.with_attributes(half=half), space.search, space.left_out, space.for_shifts
    )
    call = own.call.with_attributes(k=0, search="within")
    counts = own.search(kernels.neighbours, *own.left_out, *own.for_shifts, call=call)[3]
    return _Counted.of(own, counts, space.usable)


@jax.jit(static_argnums=0)
def _count_all(half: bool, points: Array, choice: Choice) -> _Counted:
    own = _AmongAll(half, points, choice)
    within = own.within
    return _Counted.of(own, within.counts(half), ~within.is_bad)


@jax.jit(static_argnums=(0, 1))
def _list_pairs(k: int, checks: bool, counted: _Counted) -> RadiusPairs:
    offsets, counts = counted.offsets, jnp.where(counted.usable, counted.totals, -1)
    if checks:
        # The list and the count each depend on the check, so that using either keeps it. Where it
        # cannot raise, every pair goes beyond the end of the list.
        fits = capacity.fits(counted.totals, k)
        offsets = jnp.where(fits, offsets, jnp.iinfo(offsets.dtype).max)
        counts = jnp.where(fits, counts, -1)
    i, j, shifts = counted.search.pairs(offsets, k)
    return RadiusPairs(i, j, shifts, counts)
