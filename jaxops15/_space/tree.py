"""build_tree, and the points of a search in whichever form they are given."""

import dataclasses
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
from jaxops15._jit.steps import MOST_AXES
from jaxops15._pairs import operands, shapes
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import columns, kernels, reference
from jaxops15._space import cells, lattice, staleness
from jaxops15._space.cells import Cell
from jaxops15._space.lattice import Box, Periodic
from jaxops15._space.points import Points

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    """What `build_tree` returns. It is a pytree of arrays, whose batch dimensions come first.

    `dataclasses.replace(tree, points=new)` builds a tree of the new points, with the same box and
    mask.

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
    _periodic: tuple[bool, ...]

    # The same, once its leaves are known to agree. It is lost when the pytree is taken apart.
    _checked = None  # type: Points | None

    def __post_init__(self) -> None:
        """Only `dataclasses.replace` comes here. It may also be making a tree of axes or types."""
        if hasattr(self.points, "__array__") and isinstance(self._present, Array | np.ndarray):
            vars(self).update(vars(_tree_of(_checked(_unsorted("Tree", self)))))


_LEAVES = tuple(field.name for field in dataclasses.fields(Tree))[:-1]


def _assembled(static: tuple, leaves: Iterable[Any]) -> Tree:
    tree = object.__new__(Tree)
    vars(tree).update(zip(_LEAVES, leaves, strict=True), _periodic=static[0])
    return tree


def _tree_of(given: Points) -> Tree:
    leaves = given.points, given.present, given.lattice, given.inside, given.wraps, given.nodes
    tree = _assembled((given.periodic,), leaves)
    vars(tree)["_checked"] = given
    return tree


jax.tree_util.register_pytree_with_keys(
    Tree,
    lambda tree: (
        [(jax.tree_util.GetAttrKey(k), vars(tree)[k]) for k in _LEAVES],
        (tree._periodic,),
    ),
    _assembled,
    lambda tree: ([vars(tree)[k] for k in _LEAVES], (tree._periodic,)),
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
) -> Tree:
    """A k-d tree, which `knn` and the radius functions take in place of `points`.

    They sort the points themselves, so this pays only where the same points are searched again. The
    tree keeps the box and the mask, and derivatives pass through it to `points` and `box`.

    Args:
        points: Shape (..., m, d), with d from 1 to 8.
        box: A length, d lengths, or a (d, d) matrix whose rows are the lattice vectors. Points may
            lie outside it.
        periodic: Whether the box repeats, for all axes or for each.
        where: Boolean, (..., m): the points that may be found. The others may hold NaN.

    >>> tree = jaxops15.build_tree(jnp.array([[1.0], [4.0], [9.0]]), box=10.0)
    >>> jaxops15.knn(jnp.array([[0.25]]), tree, 2)
    Neighbors(distances=Array([[0.75, 1.25]], dtype=float32), indices=Array([[0, 2]], dtype=int32))
    """
    return _tree_of(_checked(read("build_tree", points, box, periodic, where)))


def _checked(given: Points) -> Points:
    """Built, and with what a search can make use of knowing before it is traced."""
    found = _build_tree(given)
    points = given.points
    # A search sees that its queries are these points only if they are still the same object.
    is_same = isinstance(points, Array) and jax.typeof(points) == jax.typeof(found.points)
    return found.but(
        points=points if is_same else found.points,
        are_free=arguments.is_at_hand(found.nodes[0]),
        unmasked=given.unmasked,
    )


@jax.jit
def _build_tree(given: Points) -> Points:
    spec = Spec("build_tree", "euclidean", 2.0, None)
    call = operands.result_type(spec, [given.points], 1)[0].unrounded()
    return refreshed(built(spec, given, call))


def read(function: str, points: Any, box: Any, periodic: Periodic, where: Any) -> Points:
    """Checks what can be checked before tracing."""
    if isinstance(points, Tree):
        if box is not None or where is not None or periodic is not True:
            raise ValueError(
                f"{function}: a tree brings its own box, periodic and where. "
                "Pass them to build_tree."
            )
        return points._checked or _reassembled(function, points)
    points = entry.from_host(function, "points", points, True)
    where = entry.from_host(function, "where", where)
    if np.ndim(points) < 2:
        shapes.as_rows(Spec(function, "euclidean", 2.0, None), points=points)
    if box is None and periodic is True:
        return Points(points, where, unmasked=where is None)
    box, flags = lattice.read(function, box, periodic, np.shape(points)[-1])
    flags = () if box is None else flags
    sheared = cells.may_be_sheared(box, flags)
    return Points(points, where, box, periodic=flags, sheared=sheared, unmasked=where is None)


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
    if present.shape[-1] != m or (tree._periodic and np.shape(tree._lattice)[-2:] != (d, d)):
        raise ValueError(
            f"{function}: this tree's points were changed to shape {rows.shape}, which its mask "
            "or its box does not fit. Call build_tree for them."
        )
    sheared = cells.may_be_sheared(tree._lattice, tree._periodic)
    return Points(
        points, present, tree._lattice, periodic=tree._periodic, sheared=sheared, unmasked=unmasked
    )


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


def serves(d: Any) -> bool:
    return not jax.export.is_symbolic_dim(d) and 1 <= d <= MOST_AXES


def built(spec: Spec, given: Points, call: Call, sort: bool = True) -> Points:
    """With a cell, and with nodes of the call's dtype, which may yet be doubted.

    Without `sort`, they make a search measure every pair.
    """
    if given.nodes and given.nodes[0].dtype == call.dtype and sort:
        return _with_cell(given, given.lattice) if given.periodic and not given.cell else given
    return _sorted(_validated(spec, given, call), call.dtype, sort)


def for_radius(spec: Spec, given: Points, call: Call, queries: Any) -> Points:
    """Likewise, but with nodes only if they were given: lowering sorts the points as it sees fit.

    They stay doubted only for few queries. For many, nothing else depends on their check.
    """
    if not (given.nodes and given.nodes[0].dtype == call.dtype):
        return _placed(_validated(spec, given, call), call.dtype).but(nodes=())
    tree = built(spec, given, call)
    if not tree.doubted or columns.are_few(queries, tree.points.shape[-2]):
        return tree
    return _placed(tree, call.dtype).but(nodes=refreshed(tree).nodes, doubted=False)


def _validated(spec: Spec, given: Points, call: Call) -> Points:
    (points,) = shapes.as_rows(spec, points=given.points).values()
    *_, m, d = points.shape
    if not serves(d):
        raise ValueError(
            f"{spec.function}: trees and boxes are for 1 to {MOST_AXES} dimensions, not "
            f"{d}. knn and radius_neighbors take more by brute force, as does pair_reduce."
        )
    if not jax.export.is_symbolic_dim(m) and m >= reference.NO_INDEX:
        raise ValueError(f"{spec.function}: a tree holds fewer than 2^31 - 1 points, not {m}.")
    present = jnp.ones(m, bool)
    if given.present is not None:
        present = shapes.per_row(spec.function, "where", given.present, "points", points)
        arguments.require_boolean(spec.function, {"where": present})
    both = shapes.aligned(spec, {"points": ("md", points), "where": ("m", present)})
    points = mesh_axes.gathered(both["points"], (-2, -1))
    present = mesh_axes.gathered(both["where"])

    unsorted = Points(points, present, periodic=given.periodic, sheared=given.sheared)
    if given.periodic:
        vectors = mesh_axes.whole(jnp.asarray(given.lattice)).astype(call.dtype)
        vectors = lattice.of_box(vectors, given.periodic)
        unsorted = _with_cell(unsorted, arguments.with_rank(vectors, points.ndim))
    return unsorted


def _with_cell(given: Points, vectors: Array) -> Points:
    cell = cells.reduced(vectors, given.periodic) if given.sheared else Cell(vectors)
    return given.but(lattice=vectors, cell=cell)


def _placed(given: Points, dtype: np.dtype) -> Points:
    if not given.cell:
        return given
    points = jax.lax.stop_gradient(given.points).astype(dtype)
    inside, wraps = cells.wrap(points, given.cell, given.periodic)
    return given.but(inside=inside, wraps=wraps)


def _sorted(given: Points, dtype: np.dtype, sort: bool = True) -> Points:
    given = _placed(given, dtype)
    both = given.positions(dtype), given.present
    nodes = kernels.tree(*both, call=Call(dtype)) if sort else _flat(*both)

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
