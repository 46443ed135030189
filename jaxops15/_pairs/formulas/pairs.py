"""Which pairs of a row of x and a row of y count.

All arrays have equally many batch dimensions, ahead of those that are named here. None has a
derivative. A formula sees the same record with one row of each side, and asks it whether they count.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments
from jaxops15._pairs.formulas.formula import Role


def _array(role: Role, **options: Any) -> Any:
    return dataclasses.field(metadata={"role": role}, **options)


def _option() -> Any:
    return dataclasses.field(default=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Near:
    """Only the pairs within a radius count, each periodic image apart.

    Attributes:
        queries: (n, d), in the cell. Those that are masked are NaN, and so are such `points`.
        shift: (d). Zeros, which stand for the shift of each pair's image.
        strides: (d). A shift times these is its image's number, and that of no shift is 0.
        own_images: (n): the number of the image of point i that is query i itself, unless all are 0.
        nodes: Of the points' tree.
        mutual: Whether queries and points lie at the same positions, so that the pair (i, j) counts
            just if (j, i) does.
    """

    queries: Array = _array(Role.X)
    points: Array = _array(Role.Y)
    shift: Array = _array(Role.SHIFT)
    strides: Array = _array(Role.SHARED)
    own_images: Array | None = _array(Role.X)
    radius: Array = _array(Role.SEARCH)
    lattice: Array = _array(Role.SEARCH)
    reaches: Array = _array(Role.SEARCH)
    nodes: tuple[Array, ...] = _array(Role.SEARCH)
    periodic: bool = _option()
    mutual: bool = _option()

    @property
    def space(self) -> list[Array]:
        """The first operands of a search."""
        return [self.queries, self.radius, self.lattice, self.reaches, *self.nodes]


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

    x_indices: Array = _array(Role.X)
    y_indices: Array = _array(Role.Y)
    x_mask: Array | None = _array(Role.X, default=None)
    y_mask: Array | None = _array(Role.Y, default=None)
    near: Near | None = None
    exclude_self: bool = _option()
    by_columns: bool = _option()

    @staticmethod
    def of(n: Any, m: Any, rank: int = 0, **fields: Any) -> "Pairs":
        """Of n and m rows, with `rank` batch dimensions."""
        fits = all(jax.export.is_symbolic_dim(size) or size < 2**31 for size in (n, m))
        indices = (jnp.arange(size, dtype=jnp.int32 if fits else int) for size in (n, m))
        x_indices, y_indices = (arguments.with_rank(a, rank + 1) for a in indices)
        return Pairs(x_indices, y_indices, **fields)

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
            counts |= (near.shift * near.strides).sum() != own
        for mask in (self.x_mask, self.y_mask):
            counts = counts if mask is None else counts & mask
        return counts


def roles_of(record: Pairs | Near) -> list[Role]:
    """Of its leaves."""
    roles: list[Role] = []
    for field in dataclasses.fields(record):
        if isinstance(value := getattr(record, field.name), Near):
            roles += roles_of(value)
        elif "role" in field.metadata:
            roles += [field.metadata["role"]] * len(jax.tree.leaves(value))
    return roles
