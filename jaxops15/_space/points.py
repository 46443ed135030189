"""The points of a search, on their way from an array, a Tree or an Index to the kernels."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxops15._pairs import choice, shapes
from jaxops15._pairs.boxes.cells import Cell
from jaxops15._pairs.boxes.lattice import Boxes, Flags
from jaxops15._pairs.rounded import Rounded
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import kernels

# The letters of each array's core dimensions.
_CORES = {"points": "md", "present": "m", "segments": "m", "inside": "md", "wraps": "md"}
_NODES = kernels.NODES.split(",")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """An array is None where it is not needed, or not yet made.

    Attributes:
        present: The user's mask.
        lattice: The user's. Until there are nodes, it is the box in any form.
        inside: The points' images in the cell.
        wraps: The shifts that were taken off to get there, in the user's basis.
        rounded: An index's bytes.
        periodic: Empty without a box.
        has_boxes: Whether each segment has its own.
        sheared: Whether the cell may be another than the user's.
        doubted: Whether the points may have been changed since the nodes were made.
        are_free: Whether the nodes were there before the program, and are not doubted.
        unmasked: Whether all points are known to be present.
        metric: The only one that may be used, if they are an index's.
    """

    points: Any
    present: Any
    lattice: Any = None
    cell: Cell | None = None
    inside: Any = None
    wraps: Any = None
    nodes: Any = None
    segments: Any = None
    rounded: Rounded | None = None
    periodic: Flags = dataclasses.field(default=(), metadata={"static": True})
    has_boxes: bool = dataclasses.field(default=False, metadata={"static": True})
    sheared: bool = dataclasses.field(default=False, metadata={"static": True})
    doubted: bool = dataclasses.field(default=False, metadata={"static": True})
    are_free: bool = dataclasses.field(default=False, metadata={"static": True})
    unmasked: bool = dataclasses.field(default=False, metadata={"static": True})
    metric: str | None = dataclasses.field(default=None, metadata={"static": True})

    def but(self, **changes: Any) -> "Points":
        return dataclasses.replace(self, **changes)

    @property
    def boxes(self) -> Boxes:
        return Boxes(self.lattice, self.periodic, self.has_boxes)

    @property
    def findable(self) -> Array:
        """Those that are neither masked nor padding."""
        return choice.unpadded(self.present, self.segments)

    def positions(self, dtype: Any) -> Array:
        """In the cell, without a gradient."""
        return jax.lax.stop_gradient(self.inside if self.periodic else self.points.astype(dtype))

    def map(self, function: Callable[[Sequence[str], Array], Any]) -> "Points":
        """`function(core, array)` of each array, once there are nodes."""

        def mapped(core: str, a: Any) -> Any:
            return None if a is None else function(core, a)

        return self.but(
            **{name: mapped(core, getattr(self, name)) for name, core in _CORES.items()},
            lattice=mapped("gcd" if self.has_boxes else "cd", self.lattice),
            cell=self.cell and Cell(*(mapped("gcd", a) for a in self.cell)),
            nodes=tuple(map(mapped, _NODES, self.nodes)),
        )

    def aligned(self, spec: Spec, named: dict[str, tuple[str, Array]]) -> tuple["Points", dict]:
        """These and other arrays, with the same batch rank and the same splits."""
        own: dict[str, Any] = {}
        self.map(lambda core, a: own.setdefault("points" + "'" * len(own), (core, a)))
        arrays = shapes.aligned(spec, named | own)
        rest = map(arrays.pop, own)
        return self.map(lambda *_: next(rest)), arrays
