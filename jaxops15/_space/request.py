"""What a search is asked, as it is read before tracing."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxops15._core import arguments, entry
from jaxops15._pairs import choice, radii
from jaxops15._pairs.boxes import cells, nearest
from jaxops15._pairs.choice import Choice
from jaxops15._pairs.spec import Spec
from jaxops15._space import index
from jaxops15._space import tree as trees
from jaxops15._space.points import Points
from jaxops15._space.tree import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """The points' mask and segments are the tree's, and not the choice's.

    Attributes:
        mutual: Whether the queries are the points, with the same mask and segments.
    """

    queries: Any
    tree: Points
    choice: Choice
    mutual: bool = dataclasses.field(metadata={"static": True})

    def but(self, **changes: Any) -> "Request":
        return dataclasses.replace(self, **changes)

    @property
    def whole_choice(self) -> Choice:
        """With the points' mask and segments."""
        return self.choice.but(where=self.tree.present, point_segments=self.tree.segments)


def read_points(
    function: str, queries: Any, points: Any, box: Any, periodic: Any, where: Any, segment_ids: Any
) -> tuple[Any, Points, Any]:
    """The queries, the points, and the queries' segments. Queries of None are the points."""
    of_queries, of_points = choice.read_segments(function, segment_ids)
    is_tree = isinstance(points, Tree)
    if is_tree and points._segments is not None and of_queries is of_points and queries is not None:
        of_points = None
    if isinstance(points, index.Index):
        tree = index.read(function, points, box is not None or where is not None, of_points)
    else:
        tree = trees.read(function, points, box, periodic, where, of_points)
    if queries is None or (queries is points and not is_tree):
        queries = tree.points
    queries = entry.from_host(function, "queries", queries, True)
    if of_queries is None and tree.segments is not None:
        if queries is not tree.points:
            raise ValueError(f"{function}: this tree has segments. Pass the queries' segment_ids.")
        of_queries = tree.segments
    if tree.has_boxes:
        for ids in {id(a): a for a in (of_queries, tree.segments)}.values():
            _require_boxes(function, ids, tree.lattice.shape[-3])
    return queries, tree, of_queries


def read_cloud(
    spec: Spec, points: Any, box: Any, periodic: Any, where: Any, segment_ids: Any, **given: Any
) -> Request:
    """Of points that are their own queries. `given` is for `choice.read`."""
    name = spec.function
    queries, tree, ids = read_points(name, None, points, box, periodic, where, segment_ids)
    if ids is not tree.segments:
        raise TypeError(f"{name}: segment_ids must be one array, since the pairs are of one set.")
    return read(spec, queries, tree, ids, tree.present, **given)


def _require_boxes(function: str, ids: Any, boxes: Any) -> None:
    is_known = arguments.is_at_hand(ids) and not jax.export.is_symbolic_dim(boxes)
    if is_known and (most := jax.device_get(ids).max(initial=0)) >= boxes:
        raise ValueError(
            f"{function}: segment_ids holds {most}, but there are only {boxes} boxes. Give "
            "padding a negative id."
        )


def read(
    spec: Spec, queries: Any, tree: Points, segments: Any, query_where: Any, **given: Any
) -> Request:
    """Of what `read_points` gives, and what `choice.read` takes."""
    if tree.metric not in (None, spec.metric):
        raise ValueError(
            f"{spec.function}: this index was built for metric={tree.metric!r}, but the call "
            f"measures by {spec.metric!r}. Build one for that metric, or search index.points."
        )
    ids = None if segments is None else (segments, tree.segments)
    m = tree.points.shape[-2]
    chosen = choice.read(
        spec, m, where=tree.present, query_where=query_where, segment_ids=ids, **given
    )
    has_same_mask = query_where is tree.present or (query_where is None and tree.unmasked)
    mutual = queries is tree.points and has_same_mask and segments is tree.segments
    return Request(queries, tree, chosen.but(where=None, point_segments=None), mutual)


def takes_tree(spec: Spec, parameter: Any, tree: Points, required: bool = False) -> bool:
    """Whether a tree can serve. A box requires that too."""
    if required or tree.periodic:
        nearest.require_metric(spec, parameter)
        return True
    return (
        spec.metric in nearest.METRICS
        and parameter is None
        and nearest.serves(tree.points.shape[-1])
    )


def require_few_images(spec: Spec, request: Request) -> None:
    """As far as the host can tell."""
    tree, chosen = request.tree, request.choice
    if not tree.periodic or chosen.radius is None:
        return cells.require_few_images(spec, tree.boxes, None)
    sides = [(chosen.radius, chosen.query_where, chosen.query_segments)]
    if chosen.point_radius is not None:
        sides.append((chosen.point_radius, tree.present, tree.segments))
    # Of several boxes, each has at least the least radius, and a shared one has the greatest.
    known = (radii.of_used_rows(*side) for side in sides)
    extreme = np.min if tree.has_boxes else np.max
    lengths = [float(extreme(a)) for a in known if a is not None and a.size]
    if lengths:
        cells.require_few_images(spec, tree.boxes, sum(lengths))
