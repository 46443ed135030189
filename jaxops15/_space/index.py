"""build_index, and what a search makes of an Index."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, entry
from jaxops15._pairs import operands, rounded, shapes
from jaxops15._pairs.rounded import Rounded
from jaxops15._pairs.spec import Spec
from jaxops15._space.points import Points


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """What `build_index` returns. It is a pytree of arrays, whose batch dimensions come first.

    `dataclasses.replace(index, points=new)` builds an index of the new points, with the same mask.

    Attributes:
        points: As they were given.
        metric: The name of the one that it serves. The other fields are private.
    """

    # Saved programs depend on these.
    points: Array
    _present: Any  # None without a mask.
    _rounded: Any  # The arrays of a Rounded, or none where the sieve does not serve.
    metric: str

    # The same, once its leaves are known to agree. It is lost when the pytree is taken apart.
    _checked = None  # type: Points | None

    def __post_init__(self) -> None:
        """Only `dataclasses.replace` comes here. It may also be making a tree of axes or types."""
        if hasattr(self.points, "__array__"):
            vars(self).update(vars(_built("Index", self.points, self._present, self.metric)))


_LEAVES = tuple(field.name for field in dataclasses.fields(Index))[:-1]


def _assembled(static: tuple[str], leaves: Iterable[Any]) -> Index:
    index = object.__new__(Index)
    vars(index).update(zip(_LEAVES, leaves, strict=True), metric=static[0])
    return index


jax.tree_util.register_pytree_with_keys(
    Index,
    lambda index: (
        [(jax.tree_util.GetAttrKey(k), vars(index)[k]) for k in _LEAVES],
        (index.metric,),
    ),
    _assembled,
)
jax.export.register_pytree_node_serialization(
    Index,
    serialized_name="jaxops15.Index",
    serialize_auxdata=lambda static: static[0].encode(),
    deserialize_auxdata=lambda text: (text.decode(),),
)


def build_index(
    points: ArrayLike, *, metric: str = "euclidean", where: ArrayLike | None = None
) -> Index:
    """Embeddings that are ready to be searched. `knn` and the radius functions take it as `points`.

    Beside the points, it keeps each feature rounded to a byte. On a CPU, a search reads those, and
    then only the few points that they cannot rule out. Its results are exactly those without an
    index. This pays where the same points meet a few queries at a time. Derivatives pass through
    it to `points`.

    Args:
        points: Shape (..., m, d).
        metric: "euclidean", "sqeuclidean", "cosine" or "dot". It is the default of a search, and
            any other is an error.
        where: Boolean, (..., m): the points that may be found. The others may hold NaN.

    >>> index = jaxops15.build_index(jnp.eye(3, 32), metric="cosine")
    >>> jaxops15.knn(5 * jnp.eye(1, 32, 2), index, 2)
    Neighbors(distances=Array([[0., 1.]], dtype=float32), indices=Array([[2, 0]], dtype=int32))
    """
    return _built("build_index", points, where, metric)


def _built(function: str, points: Any, where: Any, metric: str) -> Index:
    arguments.require_choice(function, "metric", metric, rounded.METRICS)
    points = entry.from_host(function, "points", points, True)
    where = entry.from_host(function, "where", where)
    spec = Spec(function, metric, 2.0, None)
    (points,) = shapes.as_rows(spec, points=points).values()
    present, arrays = _round(spec, points, where)
    if present is not None and present.shape != points.shape[:-1]:
        # All leaves have the whole batch, so that vmap can take it apart.
        points = jnp.broadcast_to(points, (*present.shape, points.shape[-1]))
    index = _assembled((metric,), (points, present, arrays))
    vars(index)["_checked"] = _points_of(index, points)
    return index


@jax.jit(static_argnums=0)
def _round(spec: Spec, points: Array, where: Any) -> tuple[Array | None, tuple[Array, ...]]:
    present = jnp.ones(points.shape[-2], bool) if where is None else where
    present = shapes.per_row(spec.function, "where", present, "points", points)
    arguments.require_boolean(spec.function, {"where": present})
    arrays = shapes.aligned(spec, {"points": ("md", points), "where": ("m", present)})
    points, present = arrays.values()
    mask = None if where is None else present & jnp.ones_like(points[..., :0].sum(-1), bool)
    dtype = operands.result_type(spec, [points], 1)[0].unrounded().dtype
    if dtype != np.float32 or not rounded.serves(points.shape[-1]) or 0 in points.shape:
        return mask, ()
    (points,) = arguments.as_operands(dtype, points)
    return mask, (*rounded.of(points, present, spec.metric),)


def _points_of(index: Index, points: Any) -> Points:
    arrays = Rounded(*index._rounded) if index._rounded else None
    return Points(
        points,
        index._present,
        rounded=arrays if arrays and arrays.suits(points) else None,
        unmasked=index._present is None,
        metric=index.metric,
    )


def read(function: str, index: Index, has_options: bool, segments: Any) -> Points:
    """`has_options` says whether the call gave a box or a mask."""
    if has_options:
        raise ValueError(
            f"{function}: an index brings its own where, and has no box. Pass where to "
            "build_index, or search index.points."
        )
    return (index._checked or _reassembled(function, index)).but(segments=segments)


def _reassembled(function: str, index: Index) -> Points:
    """An index that was put together from leaves: by jit or vmap, or by jax.tree.map.

    Points at hand are rounded again, which need be done only once if they cannot change. Of traced
    ones, the kernel compares a sample.
    """
    leaves = jax.tree.leaves(index)
    if all(map(arguments.is_at_hand, leaves)):
        with jax.core.eval_context():
            again = _built(function, index.points, index._present, index.metric)
        if all(isinstance(a, Array) for a in leaves):
            vars(index)["_checked"] = again._checked
        return _points_of(again, again.points)
    points = entry.from_host(function, "points", index.points)
    shapes.as_rows(Spec(function, index.metric, 2.0, None), points=points)
    given = _points_of(index, points)
    # Bytes that were there before the trace cannot be those of points that it has made.
    return given.but(rounded=None) if any(map(arguments.is_at_hand, index._rounded)) else given
