"""Which pairs of a row of x and a row of y count.

All arrays have equally many batch dimensions, ahead of those that are named here. A formula sees
the same record with one row of each side, and asks it whether they count.
"""

import dataclasses
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments
from jaxops15._pairs.choice import Choice
from jaxops15._pairs.formulas.formula import Role
from jaxops15._pairs.tree import images
from jaxops15._pairs.tree.search import Search

_X, _Y, _SHIFT, _SEARCH = ({"role": role} for role in (Role.X, Role.Y, Role.SHIFT, Role.SEARCH))
_OF_BOX = {"role": None}  # It is that of the Near's `box_role`.
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Segments:
    """(n) and (m): a pair counts only if its rows have the same."""

    x: Array = field(metadata=_X)
    y: Array = field(metadata=_Y)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Exclusions:
    """Pairs that do not count.

    Attributes:
        indices: (n, k): of the rows of y that each row of x leaves out, or -1.
        images: (n, k): in a box, the number of the one image that it leaves out of each.
        labels: (m): each row's own index.
    """

    indices: Array = field(metadata=_X)
    images: Array | None = field(metadata=_X)
    labels: Array = field(metadata=_Y)

    @staticmethod
    def of(indices: Array, m: Any, images: Array | None = None) -> "Exclusions":
        labels = _indices(m, indices.ndim - 2, m)
        return Exclusions(indices.astype(labels.dtype), images, labels)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Near:
    """Only the pairs within a radius count, each periodic image apart.

    Attributes:
        queries: (n, d), in the cell. Those that are masked are NaN, and so are such `points`. Both,
            and the `lattice`, have the derivatives of the displacements.
        shift: (d). Zeros, which stand for the shift of each pair's image.
        strides: (d). A shift times these is its image's number, and that of no shift is 0.
        own_images: (n): the number of the image of point i that is query i, unless all are 0.
        radius: (1). It is the queries', unless they have `radii` (n).
        point_radii: (m), if they have any.
        boxes: (g, d, d): the lattices as the search takes them, and `reaches` (g, d) likewise.
        nodes: Of the points' tree, if the caller brought one.
        has_boxes: Whether each segment has its own. Then each query has a `lattice` and `strides`.
        has_free_nodes: Whether the program spends nothing on those.
        has_one_side: Whether queries and points are one array.
        mutual: Whether moreover the search finds the pair (i, j) just if it finds (j, i).
    """

    queries: Array = field(metadata=_X)
    points: Array = field(metadata=_Y)
    shift: Array = field(metadata=_SHIFT)
    strides: Array = field(metadata=_OF_BOX)
    own_images: Array | None = field(metadata=_X)
    radius: Array = field(metadata=_SEARCH)
    radii: Array | None = field(metadata=_X)
    point_radii: Array | None = field(metadata=_Y)
    segments: Segments | None
    lattice: Array = field(metadata=_OF_BOX)
    boxes: Array = field(metadata=_SEARCH)
    reaches: Array = field(metadata=_SEARCH)
    nodes: tuple[Array, ...] = field(metadata=_SEARCH)
    has_free_nodes: bool = field(default=False, metadata=_STATIC)
    has_boxes: bool = field(default=False, metadata=_STATIC)
    periodic: bool = field(default=False, metadata=_STATIC)
    has_one_side: bool = field(default=False, metadata=_STATIC)
    mutual: bool = field(default=False, metadata=_STATIC)

    def displacement(self) -> Array:
        """Of one pair."""
        if not self.periodic:
            return self.points - self.queries
        return images.displacement(self.queries, self.points, self.shift, self.lattice)

    def image_number(self) -> Array:
        """Of one pair."""
        return (self.shift * self.strides).sum()

    @property
    def box_role(self) -> Role:
        return Role.X if self.has_boxes else Role.SHARED

    @property
    def varied_side(self) -> Role | None:
        """The only one whose rows have radii of their own. A search is fastest from there."""
        if (self.radii is None) == (self.point_radii is None):
            return None
        return Role.Y if self.radii is None else Role.X

    def search(self) -> Search:
        return Search.of(
            self.queries,
            self.points,
            radii=self.radius if self.radii is None else self.radii,
            point_radii=self.point_radii,
            query_segments=self.segments and self.segments.x,
            point_segments=self.segments and self.segments.y,
            lattice=self.boxes,
            reaches=self.reaches,
            nodes=self.nodes,
            has_free_nodes=self.has_free_nodes,
            mutual=self.has_one_side,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    """Without `near`, all pairs of rows that are not masked.

    Attributes:
        x_indices: (n). They are operands, since a device may have only some of the rows.
        x_mask: (n): the rows that count, unless all do.
        segments: Without `near`. Both sides are sorted by them.
        exclude_self: Leaves out the pairs (i, i).
        by_columns: Whether a matrix of pairs is best kept with its columns contiguous.
    """

    x_indices: Array = field(metadata=_X)
    y_indices: Array = field(metadata=_Y)
    x_mask: Array | None = field(default=None, metadata=_X)
    y_mask: Array | None = field(default=None, metadata=_Y)
    near: Near | None = None
    segments: Segments | None = None
    exclusions: Exclusions | None = None
    exclude_self: bool = field(default=False, metadata=_STATIC)
    by_columns: bool = field(default=False, metadata=_STATIC)

    @staticmethod
    def of(n: Any, m: Any, rank: int = 0, **fields: Any) -> "Pairs":
        """Of n and m rows, with `rank` batch dimensions."""
        x_indices = _indices(n, rank, m)
        return Pairs(x_indices, x_indices if n == m else _indices(m, rank, n), **fields)

    @staticmethod
    def chosen(choice: Choice, n: Any, m: Any, rank: int = 0) -> "Pairs":
        """Among all, of rows that are sorted by segment."""
        ids, exclude = (choice.query_segments, choice.point_segments), choice.exclude
        return Pairs.of(
            n,
            m,
            rank,
            x_mask=choice.query_where,
            y_mask=choice.where,
            segments=None if ids[0] is None else Segments(*ids),
            exclusions=None if exclude is None else Exclusions.of(exclude, m),
            exclude_self=choice.exclude_self,
        )

    @property
    def rank(self) -> int:
        return self.x_indices.ndim - 1

    @property
    def sizes(self) -> dict[str, Any]:
        return {"n": self.x_indices.shape[-1], "m": self.y_indices.shape[-1]}

    def counts(self) -> Any:
        """Of one pair that the traversal has found."""
        counts: Any = True
        if self.exclude_self:
            counts = self.x_indices != self.y_indices
        if self.exclude_self and (near := self.near) and near.periodic:
            own = 0 if near.own_images is None else near.own_images
            counts |= near.image_number() != own
        if self.segments:
            counts &= self.segments.x == self.segments.y
        if exclusions := self.exclusions:
            differ = exclusions.indices != exclusions.labels
            if self.near and exclusions.images is not None:
                differ |= exclusions.images != self.near.image_number()
            counts &= differ.all()
        for mask in (self.x_mask, self.y_mask):
            counts = counts if mask is None else counts & mask
        return counts


def _indices(size: Any, rank: int, other_size: Any) -> Array:
    fits = all(jax.export.is_symbolic_dim(a) or a < 2**31 for a in (size, other_size))
    return arguments.with_rank(jnp.arange(size, dtype=jnp.int32 if fits else int), rank + 1)


def roles_of(record: Any) -> list[Role]:
    """Of its leaves."""
    roles: list[Role] = []
    for own in dataclasses.fields(record):
        if dataclasses.is_dataclass(value := getattr(record, own.name)):
            roles += roles_of(value)
        elif "role" in own.metadata:
            roles += [own.metadata["role"] or record.box_role] * len(jax.tree.leaves(value))
    return roles
