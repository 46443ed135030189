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
from jaxops15._pairs.formulas.formula import Role
from jaxops15._pairs.tree import images

_X, _Y, _SHARED, _SHIFT, _SEARCH = (
    {"role": role} for role in (Role.X, Role.Y, Role.SHARED, Role.SHIFT, Role.SEARCH)
)
_STATIC = {"static": True}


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
        nodes: Of the points' tree, if the caller brought one.
        has_free_nodes: Whether the program spends nothing on those.
        mutual: Whether queries and points are one array, so that the pair (i, j) counts just if
            (j, i) does.
    """

    queries: Array = field(metadata=_X)
    points: Array = field(metadata=_Y)
    shift: Array = field(metadata=_SHIFT)
    strides: Array = field(metadata=_SHARED)
    own_images: Array | None = field(metadata=_X)
    radius: Array = field(metadata=_SEARCH)
    lattice: Array = field(metadata=_SHARED)
    reaches: Array = field(metadata=_SEARCH)
    nodes: tuple[Array, ...] = field(metadata=_SEARCH)
    has_free_nodes: bool = field(default=False, metadata=_STATIC)
    periodic: bool = field(default=False, metadata=_STATIC)
    mutual: bool = field(default=False, metadata=_STATIC)

    def displacement(self) -> Array:
        """Of one pair."""
        if not self.periodic:
            return self.points - self.queries
        return images.displacement(self.queries, self.points, self.shift, self.lattice)

    def image_number(self) -> Array:
        """Of one pair."""
        return (self.shift * self.strides).sum()

    def mirrored(self) -> "Near":
        """The same search, as the points see it."""
        return dataclasses.replace(
            self, queries=self.points, points=self.queries, lattice=-self.lattice, nodes=()
        )

    @property
    def geometry(self) -> list[Array]:
        """The first operands of a search."""
        return [self.queries, self.radius, self.lattice, self.reaches]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    """Without `near`, all pairs of rows that are not masked.

    Attributes:
        x_indices: (n). They are operands, since a device may have only some of the rows.
        x_mask: (n): the rows that count, unless all do.
        exclude_self: Leaves out the pairs (i, i).
        by_columns: Whether a matrix of pairs is best kept with its columns contiguous.
    """

    x_indices: Array = field(metadata=_X)
    y_indices: Array = field(metadata=_Y)
    x_mask: Array | None = field(default=None, metadata=_X)
    y_mask: Array | None = field(default=None, metadata=_Y)
    near: Near | None = None
    exclude_self: bool = field(default=False, metadata=_STATIC)
    by_columns: bool = field(default=False, metadata=_STATIC)

    @staticmethod
    def of(n: Any, m: Any, rank: int = 0, **fields: Any) -> "Pairs":
        """Of n and m rows, with `rank` batch dimensions."""
        fits = all(jax.export.is_symbolic_dim(size) or size < 2**31 for size in (n, m))
        indices = (jnp.arange(size, dtype=jnp.int32 if fits else int) for size in (n, m))
        x_indices, y_indices = (arguments.with_rank(a, rank + 1) for a in indices)
        return Pairs(x_indices, x_indices if n == m else y_indices, **fields)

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
        for mask in (self.x_mask, self.y_mask):
            counts = counts if mask is None else counts & mask
        return counts


def roles_of(record: Pairs | Near) -> list[Role]:
    """Of its leaves."""
    roles: list[Role] = []
    for own in dataclasses.fields(record):
        if isinstance(value := getattr(record, own.name), Near):
            roles += roles_of(value)
        elif "role" in own.metadata:
            roles += [own.metadata["role"]] * len(jax.tree.leaves(value))
    return roles
