"""Which pairs a call asks for: masks, segments, exclusions and radii."""

import dataclasses
from collections.abc import Mapping
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, entry
from jaxops15._pairs import radii, shapes
from jaxops15._pairs.spec import Spec

SegmentIds = ArrayLike | tuple[ArrayLike, ArrayLike]

# Segments are int32, and this stands for all ids from it on.
_TOO_LARGE = 2**31 - 1
_STATIC = {"static": True}


def _array(name: str, core: str) -> dict[str, str]:
    """The name that errors give it, and its core dimensions."""
    return {"name": name, "core": core}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """An array is None if the call has none.

    Once it is `checked`, all arrays have the same batch rank, the masks leave out the padding, and
    a radius for all rows has one row.

    Attributes:
        exclude: Once checked, its padding is -1.
        spoilt: The queries for which a traced value is bad.
        has_one_mask: Whether the two masks are one array, which `jit` would hide. Likewise for the
            segments and the radii.
    """

    where: Any = field(default=None, metadata=_array("where", "m"))
    query_where: Any = field(default=None, metadata=_array("query_where", "n"))
    point_segments: Any = field(default=None, metadata=_array("the points' segment_ids", "m"))
    query_segments: Any = field(default=None, metadata=_array("the queries' segment_ids", "n"))
    exclude: Any = field(default=None, metadata=_array("exclude", "nx"))
    radius: Any = field(default=None, metadata=_array("radius", "n"))
    point_radius: Any = field(default=None, metadata=_array("point_radius", "m"))
    spoilt: Any = field(default=None, metadata=_array("the queries", "n"))
    exclude_self: bool = field(default=False, metadata=_STATIC)
    has_one_mask: bool = field(default=False, metadata=_STATIC)
    has_one_segmentation: bool = field(default=False, metadata=_STATIC)
    has_one_radius: bool = field(default=False, metadata=_STATIC)

    def but(self, **changes: Any) -> "Choice":
        return dataclasses.replace(self, **changes)

    def named(self) -> dict[str, tuple[str, Array]]:
        """Its arrays, as `shapes.aligned` takes them."""
        present = (f for f in _ARRAYS if getattr(self, f.name) is not None)
        return {f.metadata["name"]: (f.metadata["core"], getattr(self, f.name)) for f in present}

    def taken_from(self, arrays: dict[str, Array]) -> "Choice":
        """With the arrays of those names, which it removes."""
        own = self.but(**{f.name: arrays.pop(f.metadata["name"], None) for f in _ARRAYS})
        if self.has_one_segmentation and _are_alike(own.query_segments, own.point_segments):
            own = own.but(query_segments=own.point_segments)
        if self.has_one_mask and _are_alike(own.query_where, own.where):
            own = own.but(query_where=own.where)
        return own

    def checked(self, spec: Spec, rows: Mapping[str, Any]) -> "Choice":
        """`rows` has the queries and the points, by name."""
        function, sides = spec.function, dict(zip("nm", rows.items(), strict=True))
        n, m = (a.shape[-2] for a in rows.values())
        shapes.require_square(function, self.exclude_self, n, m)
        named = {}
        for name, (core, value) in self.named().items():
            if name == "exclude":
                value = _exclusions(function, value, n)
            elif name.endswith("radius") and not np.ndim(value):
                value = jnp.asarray(value)[None]
            else:
                value = shapes.per_row(function, name, value, *sides[core])
            if name.endswith("where"):
                arguments.require_boolean(function, {name: value})
            named[name] = core, as_segments(value) if name.endswith("ids") else value
        return self.taken_from(shapes.aligned(spec, named))._settled(spec, m) if named else self

    def _settled(self, spec: Spec, m: Any) -> "Choice":
        asked, exclude, faults = unpadded(self.query_where, self.query_segments), None, []
        if self.query_segments is not None:
            faults.append(self.query_segments == _TOO_LARGE)
        if self.exclude is not None:
            indices, last = _widened(self.exclude), jnp.asarray(m, int)
            faults.append(((indices < -1) | (indices > last)).any(-1))
            exclude = jnp.where((indices >= 0) & (indices < last), indices, -1)
        if self.radius is not None and self.radius.shape[-1] != 1:
            faults.append(~radii.allows(self.radius, spec.metric))
        spoilt = jnp.stack(jnp.broadcast_arrays(*faults)).any(0) if faults else None
        return self.but(
            where=unpadded(self.where, self.point_segments),
            query_where=asked,
            exclude=exclude,
            spoilt=spoilt if spoilt is None or asked is None else spoilt & asked,
            has_one_mask=self.has_one_mask and self.has_one_segmentation,
        )

    def radii(self, spec: Spec, result: np.dtype, compute: np.dtype) -> tuple[Array, Array]:
        """The queries' radii, and the points'. Those that are bad are NaN.

        So are the radii of queries that are not asked, while those of masked points are 0.
        """
        radius, of_points = jax.lax.stop_gradient((self.radius, self.point_radius))
        if of_points is None:
            of_queries = radii.widened(radius, result, compute)
            of_points = jnp.zeros((1,) * radius.ndim, compute)
        else:
            of_queries, of_points = radius.astype(compute), of_points.astype(compute)
            of_points = jnp.where(radii.allows(of_points, spec.metric), of_points, jnp.nan)
        of_queries = jnp.where(radii.allows(radius, spec.metric), of_queries, jnp.nan)
        if self.query_where is not None and radius.shape[-1] != 1:
            of_queries = jnp.where(self.query_where, of_queries, jnp.nan)
        if self.where is not None and of_points.shape[-1] != 1:
            of_points = jnp.where(self.where, of_points, 0)
        return of_queries, of_points

    @property
    def is_symmetric(self) -> bool:
        """Once checked, for one set of rows: whether (i, j) and (j, i) have the same radius."""
        given = jax.tree.leaves((self.radius, self.point_radius))
        return self.has_one_radius or all(a.shape[-1] == 1 for a in given)

    @staticmethod
    def has_bad_radius(of_queries: Array, of_points: Array) -> Array:
        """(..., 1): whether one of those matters to all queries."""
        is_bad = jnp.isnan(of_points).any(-1, keepdims=True)
        return is_bad | jnp.isnan(of_queries) if of_queries.shape[-1] == 1 else is_bad


_ARRAYS = [f for f in dataclasses.fields(Choice) if "core" in f.metadata]
NAMES = frozenset(f.metadata["name"] for f in _ARRAYS)


def _are_alike(*arrays: Array | None) -> bool:
    """A mesh may have split only one of two equal arrays."""
    return all(a is not None for a in arrays) and len({*map(jax.typeof, arrays)}) == 1


def read(
    spec: Spec,
    points: Any,
    *,
    where: Any = None,
    query_where: Any = None,
    segment_ids: Any = None,
    exclude: Any = None,
    exclude_self: bool = False,
    **given_radii: Any,
) -> Choice:
    """Checks what can be checked before tracing. `points` is their number."""
    function = spec.function
    query_segments, point_segments = read_segments(function, segment_ids)
    choice = Choice(
        where=entry.from_host(function, "where", where),
        query_where=entry.from_host(function, "query_where", query_where, True),
        point_segments=point_segments,
        query_segments=query_segments,
        exclude=_read_exclusions(function, exclude, points),
        exclude_self=bool(exclude_self),
        has_one_mask=where is query_where,
        has_one_segmentation=query_segments is point_segments,
    )
    if not given_radii:
        return choice
    radius, point_radius = given_radii["radius"], given_radii["point_radius"]
    choice = choice.but(
        radius=radii.read(spec, "radius", radius, choice.query_where, query_segments),
        has_one_radius=radius is point_radius,
    )
    if point_radius is None:
        return choice
    own = radii.read(spec, "point_radius", point_radius, choice.where, point_segments)
    return choice.but(point_radius=own)


def read_segments(function: str, segment_ids: Any) -> tuple[Any, Any]:
    """The queries' and the points'. They are one object if they were given as one."""
    if isinstance(segment_ids, tuple | list) and len(segment_ids) == 2:
        first, second = segment_ids
        if np.ndim(first) and np.ndim(second):
            own = _read_ids(function, first)
            return own, own if first is second else _read_ids(function, second)
    return (None if segment_ids is None else _read_ids(function, segment_ids),) * 2


def count_segments(function: str, num_segments: Any, *ids: Any) -> int | None:
    """For a result that has a row for each, as in `jax.ops.segment_sum`. None without segments."""
    if ids[0] is None:
        if num_segments is not None:
            raise ValueError(f"{function}: num_segments needs segment_ids.")
        return None
    if num_segments is None:
        if not all(map(arguments.is_at_hand, ids)):
            raise TypeError(
                f"{function}: num_segments is needed where segment_ids are traced, as under jit, "
                "since the result has a row for each segment."
            )
        return max([0, *(int(a.max()) + 1 for a in jax.device_get(ids) if a.size)])
    count = arguments.static_integer(function, "num_segments", num_segments)
    if not 0 <= count < _TOO_LARGE:
        raise ValueError(f"{function}: num_segments must be from 0 to 2^31 - 2, not {count}.")
    return count


def _read_ids(function: str, ids: Any) -> Any:
    ids = _read_integers(function, "segment_ids", ids)
    may_exceed = jnp.iinfo(ids.dtype).max > _TOO_LARGE and arguments.is_at_hand(ids)
    if may_exceed and (most := jax.device_get(ids).max(initial=0)) >= _TOO_LARGE:
        raise ValueError(
            f"{function}: segment_ids must be below 2^31 - 1, but one is {most}. Number the "
            "segments with jnp.unique(ids, return_inverse=True)."
        )
    return ids


def _read_integers(function: str, name: str, value: Any) -> Any:
    value = entry.from_host(function, name, value)
    if not np.ndim(value):
        raise ValueError(f"{function}: {name} must be an array with rows, not {value!r}.")
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(
            f"{function}: {name} must hold integers, not {value.dtype}. Convert it with astype."
        )
    return value


def _read_exclusions(function: str, exclude: Any, m: Any) -> Any:
    if exclude is None:
        return None
    exclude = _read_integers(function, "exclude", exclude)
    if arguments.is_at_hand(exclude) and exclude.size and not jax.export.is_symbolic_dim(m):
        indices = jax.device_get(exclude)
        for index in (int(indices.min()), int(indices.max())):
            if not -1 <= index <= m:
                raise ValueError(
                    f"{function}: exclude holds {index}, which is no index of the {m} points. Pad "
                    f"its rows with -1 or {m}."
                )
    return exclude


def _exclusions(function: str, exclude: Any, n: Any) -> Array:
    (array,) = arguments.as_arrays(function, exclude=exclude).values()
    if array.shape[-2:-1] != (n,):
        raise ValueError(
            f"{function}: exclude must have shape (..., {n}, k), with a row of indices for each "
            f"query, not {array.shape}. For one index each, pass exclude[..., None]."
        )
    return array if array.shape[-1] != 0 else jnp.full((n, 1), -1)


def _widened(integers: Array) -> Array:
    """In a signed type that holds every index, without wrapping around."""
    if integers.dtype.kind == "u" and integers.itemsize >= 4:
        most = np.array(jnp.iinfo(f"int{8 * integers.itemsize}").max, integers.dtype)
        integers = jnp.minimum(integers, most)
    return integers.astype(int)


def as_segments(ids: Array) -> Array:
    return ids if ids.dtype == np.int32 else _widened(ids).clip(-1, _TOO_LARGE).astype(jnp.int32)


def unpadded(mask: Array | None, segments: Array | None) -> Any:
    """The mask, less the rows whose segments are negative."""
    if segments is None:
        return mask
    return segments >= 0 if mask is None else mask & (segments >= 0)
