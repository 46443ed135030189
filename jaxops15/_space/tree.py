"""build_tree, and the points of a search in whichever form they are given."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, entry, mesh_axes
from jaxops15._core.signature import Call
from jaxops15._pairs import choice, operands, shapes
from jaxops15._pairs.boxes import cells, lattice, nearest
from jaxops15._pairs.boxes.lattice import Box, Flags, Periodic
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import kernels, reference
from jaxops15._pairs.tree.search import are_few
from jaxops15._space import staleness
from jaxops15._space.points import Points

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    """What `build_tree` returns. It is a pytree of arrays, whose batch dimensions come first.

    `dataclasses.replace(tree, points=new)` builds a tree of the new points, with the same box,
    mask and segments.

    Attributes:
        points: As they were given. The other fields are private.
    """

    # Saved programs depend on these. Each is as in Points.
    points: Array
    _present: Any
    _lattice: Any
    _inside: Any
    _wraps: Any
    _nodes: Any
    _segments: Any
    _periodic: Flags

    # The same, once its leaves are known to agree. It is lost when the pytree is taken apart.
    _checked = None  # type: Points | None

    def __post_init__(self) -> None:
        """Only `dataclasses.replace` comes here. It may also be making a tree of axes or types."""
        if hasattr(self.points, "__array__") and isinstance(self._present, Array | np.ndarray):
            vars(self).update(vars(_tree_of(_checked(_unsorted("Tree", self)))))


_LEAVES = tuple(field.name for field in dataclasses.fields(Tree))[:-1]


def _assembled(static: tuple, leaves: Iterable[Any]) -> Tree:
    tree = object.__new__(Tree)
    vars(tree).update(itertools.zip_longest(_LEAVES, leaves), _periodic=static[0])
    return tree


def _children(tree: Tree) -> dict[str, Any]:
    """Without segments it has no child for them, as in the programs of earlier releases."""
    return {k: vars(tree)[k] for k in _LEAVES[: None if tree._segments is not None else -1]}


def _tree_of(given: Points) -> Tree:
    leaves = given.points, given.present, given.lattice, given.inside, given.wraps, given.nodes
    tree = _assembled((given.periodic,), (*leaves, given.segments))
    vars(tree)["_checked"] = given
    return tree


jax.tree_util.register_pytree_with_keys(
    Tree,
    lambda tree: (
        [(jax.tree_util.GetAttrKey(k), a) for k, a in _children(tree).items()],
        (tree._periodic,),
    ),
    _assembled,
    lambda tree: ([*_children(tree).values()], (tree._periodic,)),
)
jax.export.register_pytree_node_serialization(
    Tree,
    serialized_name="jaxops15.Tree",
    serialize_auxdata=lambda static: json.dumps(static[0]).encode(),
    deserialize_auxdata=lambda text: (tuple(json.loads(text)),),
)


def build_tree(
    points: ArrayLike,
    *,
    box: Box | None = None,
    periodic: Periodic = True,
    where: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> Tree:
    """A k-d tree, which `knn` and the radius functions take in place of `points`.

    They sort the points themselves, so this pays only where the same points are searched again. The
    tree keeps the box, the mask and the segments, and derivatives pass through it to `points` and
    `box`.

    Args:
        points: Shape (..., m, d), with d from 1 to 8.
        box: A length, d lengths, or a (d, d) matrix whose rows are the lattice vectors. Points may
            lie outside it. With segments it may be (S, d, d), with a box for each.
        periodic: Whether the box repeats, for all vectors or for each; with segments, also (S, d).
            It may be traced. A vector that does not repeat may be zero.
        where: Boolean, (..., m): the points that may be found. The others may hold NaN.
        segment_ids: Integers (..., m), as in `knn`. A search then takes those of its queries.

    >>> tree = jaxops15.build_tree(jnp.array([[1.0], [4.0], [9.0]]), box=10.0)
    >>> jaxops15.knn(jnp.array([[0.25]]), tree, 2)
    Neighbors(distances=Array([[0.75, 1.25]], dtype=float32), indices=Array([[0, 2]], dtype=int32))
    """
    ids, of_points = choice.read_segments("build_tree", segment_ids)
    if ids is not of_points:
        raise TypeError(
            "build_tree: segment_ids must be one array, for the points. Pass those of the queries "
            "to the search."
        )
    return _tree_of(_checked(read("build_tree", points, box, periodic, where, ids)))


def _checked(given: Points) -> Points:
    """Built, and with what a search can make use of knowing before it is traced."""
    found = _build_tree(given)

    def kept(old: Any, new: Any) -> Any:
        """A search sees that its queries are the points only while they are the same object."""
        return old if isinstance(old, Array) and jax.typeof(old) == jax.typeof(new) else new

    return found.but(
        points=kept(given.points, found.points),
        segments=kept(given.segments, found.segments),
        are_free=arguments.is_at_hand(found.nodes[0]),
        unmasked=given.unmasked,
    )


@jax.jit
def _build_tree(given: Points) -> Points:
    spec = Spec("build_tree", "euclidean", 2.0, None)
    call = operands.result_type(spec, [given.points], 1)[0].unrounded()
    return refreshed(built(spec, given, call))


def read(
    function: str, points: Any, box: Any, periodic: Periodic, where: Any, segments: Any = None
) -> Points:
    """Checks what can be checked before tracing. `segments` replace those of a tree."""
    if isinstance(points, Tree):
        if box is not None or where is not None or periodic is not True:
            raise ValueError(
                f"{function}: a tree brings its own box, periodic and where. "
                "Pass them to build_tree."
            )
        given = points._checked or _reassembled(function, points)
        if segments is None or segments is given.segments:
            return given
        given = given.but(segments=segments, nodes=None, cell=None, inside=None, wraps=None)
        return given.but(doubted=False, are_free=False)
    points = entry.from_host(function, "points", points, True)
    where = entry.from_host(function, "where", where)
    if np.ndim(points) < 2:
        shapes.as_rows(Spec(function, "euclidean", 2.0, None), points=points)
    boxes = lattice.read(function, box, periodic, np.shape(points)[-1], segments is not None)
    return _with_boxes(Points(points, where, segments=segments, unmasked=where is None), boxes)


def _with_boxes(given: Points, boxes: lattice.Boxes) -> Points:
    if not boxes.periodic:
        return given
    given = given.but(lattice=boxes.vectors, periodic=boxes.periodic, has_boxes=boxes.per_segment)
    return given.but(sheared=cells.may_be_sheared(boxes))


def _unsorted(function: str, tree: Tree) -> Points:
    """What a tree is built from, of one in which anything may have been changed."""
    points, present = entry.from_host(function, "points", tree.points), tree._present
    (rows,) = shapes.as_rows(Spec(function, "euclidean", 2.0, None), points=points).values()
    *_, m, d = rows.shape
    if getattr(present, "dtype", None) != np.bool_ or not present.ndim:
        raise TypeError(
            f"{function}: this tree's mask is no longer a boolean array, as after jax.tree.map "
            "over all its leaves. To move the points, use dataclasses.replace(tree, points=...)."
        )
    unmasked = arguments.is_at_hand(present) and bool(np.asarray(present).all())
    if present.shape[-1] != m and unmasked:
        present = np.ones((*present.shape[:-1], m), bool)
    counts = {m, present.shape[-1], *np.shape(tree._segments)[-1:]}
    if len(counts) > 1 or (tree._periodic and np.shape(tree._lattice)[-2:] != (d, d)):
        raise ValueError(
            f"{function}: this tree's points were changed to shape {rows.shape}, which its mask, "
            "its segments or its box does not fit. Call build_tree for them."
        )
    per_segment = tree._segments is not None and np.ndim(tree._lattice) == present.ndim + 2
    boxes = lattice.Boxes(tree._lattice, tree._periodic, per_segment)
    return _with_boxes(Points(points, present, segments=tree._segments, unmasked=unmasked), boxes)


def _reassembled(function: str, tree: Tree) -> Points:
    """A tree that was put together from leaves: by jit or vmap, or by jax.tree.map."""
    unsorted = _unsorted(function, tree)
    given = unsorted.but(inside=tree._inside, wraps=tree._wraps, nodes=tree._nodes, doubted=True)
    given = given if staleness.has_a_trees_types(given) else unsorted
    # Arrays that cannot change are checked in full, and once.
    if all(isinstance(a, Array) and arguments.is_at_hand(a) for a in jax.tree.leaves(tree)):
        checked = _checked(given)
        if checked.are_free:
            vars(tree)["_checked"] = given = checked
    return given


def built(spec: Spec, given: Points, call: Call, sort: bool = True) -> Points:
    """With a cell, and with nodes of the call's dtype, which may yet be doubted.

    Without `sort`, they make a search measure every pair.
    """
    if given.nodes and given.nodes[0].dtype == call.dtype and sort:
        if given.periodic and not given.cell:
            return given.but(cell=cells.of_lattice(given.boxes, given.sheared))
        return given
    return _sorted(_validated(spec, given, call), call.dtype, sort or given.segments is not None)


def for_radius(spec: Spec, given: Points, call: Call, queries: Any) -> Points:
    """Likewise, but with nodes only if they were given: lowering sorts the points as it sees fit.

    They stay doubted only for few queries. For many, nothing else depends on their check.
    """
    if not (given.nodes and given.nodes[0].dtype == call.dtype):
        return _placed(_validated(spec, given, call), call.dtype).but(nodes=())
    tree = built(spec, given, call)
    if not tree.doubted or are_few(queries, tree.points.shape[-2]):
        return tree
    return _placed(tree, call.dtype).but(nodes=refreshed(tree).nodes, doubted=False)


def _validated(spec: Spec, given: Points, call: Call) -> Points:
    (points,) = shapes.as_rows(spec, points=given.points).values()
    *_, m, d = points.shape
    nearest.require_dimensions(spec.function, d)
    if not jax.export.is_symbolic_dim(m) and m >= reference.NO_INDEX:
        raise ValueError(f"{spec.function}: a tree holds fewer than 2^31 - 1 points, not {m}.")
    present = jnp.ones(m, bool)
    if given.present is not None:
        present = shapes.per_row(spec.function, "where", given.present, "points", points)
        arguments.require_boolean(spec.function, {"where": present})
    named = {"points": ("md", points), "where": ("m", present)}
    if given.segments is not None:
        ids = shapes.per_row(spec.function, "segment_ids", given.segments, "points", points)
        named["segment_ids"] = "m", choice.as_segments(ids)
    arrays = shapes.aligned(spec, named)
    points = mesh_axes.gathered(arrays.pop("points"), (-2, -1))
    arrays = {name: mesh_axes.gathered(a) for name, a in arrays.items()}

    unsorted = Points(
        points, arrays["where"], segments=arrays.get("segment_ids"), periodic=given.periodic
    )
    if not given.periodic:
        return unsorted
    vectors, cell = cells.of_boxes(given.boxes, given.sheared, call.dtype, points.ndim - 2)
    return unsorted.but(
        lattice=vectors, cell=cell, has_boxes=given.has_boxes, sheared=given.sheared
    )


def _placed(given: Points, dtype: np.dtype) -> Points:
    if not given.cell:
        return given
    points = jax.lax.stop_gradient(given.points).astype(dtype)
    inside, wraps = cells.wrap(
        points, given.cell, given.periodic, given.segments if given.has_boxes else None
    )
    return given.but(inside=inside, wraps=wraps)


def _sorted(given: Points, dtype: np.dtype, sort: bool = True) -> Points:
    given = _placed(given, dtype)
    both = given.positions(dtype), given.findable
    ids = kernels.one_segment(both[0]) if given.segments is None else given.segments
    nodes = kernels.tree(*both, ids, call=Call(dtype)) if sort else _flat(*both)

    # All of a Tree's leaves have the whole batch, so that vmap can take it apart.
    def full(core: Sequence[str], a: Array) -> Array:
        like = jax.lax.slice(nodes[1], (0,) * nodes[1].ndim, (*nodes[1].shape[:-1], 0)).any(-1)
        return jnp.where(like.reshape(*like.shape, *(1,) * len(core)), a, a)

    result = given.but(nodes=(*nodes,), cell=None, doubted=False)
    return result.map(full).but(cell=given.cell)


def _flat(rows: Array, present: Array) -> list[Array]:
    """Nodes in the points' own order, with boxes that hold everything."""
    *_, m, d = rows.shape
    rows = jnp.where(present[..., None], rows, jnp.nan)
    places = arguments.with_rank(jnp.arange(m, dtype=jnp.int32), present.ndim)
    order = jnp.where(present, places, ~places) + jnp.zeros_like(rows[..., 0], jnp.int32)
    shape = *rows.shape[:-2], reference.leaves_of(m)
    boxes = jnp.broadcast_to(jnp.array([[-jnp.inf], [jnp.inf]] * 2, rows.dtype), (*shape, 4, d))
    return [rows, order, boxes, jnp.zeros((*shape, 2), jnp.int32)]


def searching(given: Points, search: Callable[[Points], _T], queries: Any = None) -> _T:
    """`search` of built points, which are sorted again if they are doubted and turn out stale.

    With a number of queries, the check takes no longer than a search for so many.
    """
    if not given.doubted:
        return search(given)
    return jax.lax.cond(
        staleness.is_stale(jax.lax.stop_gradient(given), queries),
        lambda: search(_sorted(given, given.nodes[0].dtype)),
        lambda: search(given),
    )


def refreshed(given: Points) -> Points:
    """Built points that are not doubted."""
    if not given.doubted:
        return given
    inside, wraps, nodes = searching(
        jax.lax.stop_gradient(given), lambda found: (found.inside, found.wraps, found.nodes)
    )
    return given.but(inside=inside, wraps=wraps, nodes=nodes, doubted=False)
