"""Sorts the points of a search within a radius, once it is known what will run it.

On a CPU, up to three dimensions get the columns of src/problems/columns.h. Their kernel says
whether they serve, and only if not does the tree's kernel do any work. XLA merges the equal calls
that a value and its gradient make.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import compat, lowering
from jaxops15._core.kernel import Kernel, LoweredKernel
from jaxops15._core.signature import Call, Signature
from jaxops15._jit import backends
from jaxops15._pairs.formulas.pairs import Near
from jaxops15._pairs.tree import kernels

MOST_AXES = 3
# With more points than this for each query, a tree that is there already beats sorting them anew.
_POINTS_PER_QUERY = 8
# How many of a search's operands come ahead of the tree, and how many up to its end.
_GEOMETRY, _SPACE = 4, len(kernels.SPACE.split(","))


def _size(sizes: dict) -> dict:
    """As in ColumnsLayout."""
    rows = (sizes["m"] + 15) // 16 * 16 + 16
    return {"w": 64 + rows * (5 + 3 * sizes["real_words"])}


def _unserving(points: Array, radius: Array, *, sum_axes: Any, real_words: int) -> Array:
    batch = jnp.broadcast_shapes(points.shape[:-2], radius.shape[:-1])
    size = _size({"m": points.shape[-2], "real_words": real_words})["w"]
    return jnp.zeros((*batch, size), jnp.int32)


# From the points and the radius. Only the searches can read the result.
sort = Kernel("columns", Signature("md,u->w", int32=(0,), derived=_size), _unserving, cpu=True)
_tree_unless_served = LoweredKernel("tree", kernels.tree.signature.taking("md", "m", "w"))


class Sorted(NamedTuple):
    """The operands that a search takes after its queries, radius, lattice and reaches."""

    nodes: Sequence[Array]
    columns: Array | None

    @property
    def operands(self) -> list[Array]:
        return [*self.nodes, *([] if self.columns is None else [self.columns])]

    def search(
        self, kernel: Kernel, geometry: Sequence[Array], *rest: Array, call: Call, mutual: bool
    ) -> Any:
        """Calls one of the kernels that take a space."""
        if self.columns is not None:
            kernel, call = _by_columns(kernel), call.with_attributes(by_columns=True, mutual=mutual)
        return kernel(*geometry, *self.operands, *rest, call=call)


@functools.cache
def _by_columns(kernel: Kernel) -> Kernel:
    cores = kernel.signature.operands
    columns = cores[0].removesuffix("nd") + "w"  # With any batch that the queries have.
    return LoweredKernel(
        kernel.name, kernel.signature.taking(*cores[:_SPACE], columns, *cores[_SPACE:])
    )


def are_few(queries: Any, points: Any) -> bool:
    """Of numbers of them."""
    is_known = not any(map(jax.export.is_symbolic_dim, (queries, points)))
    return is_known and queries * _POINTS_PER_QUERY < points


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Searched:
    """Points that are yet to be sorted.

    Attributes:
        points: Those that are masked are NaN.
        nodes: Of their tree, if the caller brought one.
        has_free_nodes: If not, a program that does without them is spared their building or check.
        mutual: Whether they are the queries too.
    """

    points: Array
    nodes: tuple[Array, ...]
    has_free_nodes: bool = dataclasses.field(metadata={"static": True})
    mutual: bool = dataclasses.field(metadata={"static": True})

    def sorted_for(self, platform: str | None, queries: Array, radius: Array) -> Sorted:
        points, nodes = self.points, self.nodes
        asked = math.prod(jnp.broadcast_shapes(queries.shape[:-1], (*points.shape[:-2], 1)))
        suits_tree = bool(nodes) and are_few(asked, math.prod(points.shape[:-1]))
        if platform != "cpu" or points.shape[-1] > MOST_AXES or suits_tree:
            return Sorted(nodes or kernels.tree_of_all(points), None)
        call = Call(points.dtype)
        columns = sort(points, radius, call=call.with_attributes(real_words=points.itemsize // 4))
        if not (nodes and self.has_free_nodes):
            nodes = _tree_unless_served(points, kernels.all_present(points), columns, call=call)
        return Sorted(nodes, columns)


def of_near(near: Near, platform: str | None) -> Sorted:
    searched = Searched(near.points, near.nodes, near.has_free_nodes, near.mutual)
    return searched.sorted_for(platform, near.queries, near.radius)


def search(
    kernel: Kernel, geometry: Sequence[Array], searched: Searched, *rest: Array, call: Call
) -> Any:
    """Calls one of the kernels that take a space, for a Euclidean radius."""
    leaves, layout = jax.tree.flatten(searched)
    return _deferred(kernel, layout)(*geometry, *leaves, *rest, call=call)


class _Deferred(Kernel):
    """Takes the leaves of a Searched in the place of a tree."""

    def __init__(self, kernel: Kernel, layout: Any) -> None:
        cores, self._kernel, self._layout = kernel.signature.operands, kernel, layout
        searched = ["md", *cores[_GEOMETRY:_SPACE]][: layout.num_leaves]
        signature = kernel.signature.taking(*cores[:_GEOMETRY], *searched, *cores[_SPACE:])
        super().__init__(f"sort_and_{kernel.name}", signature, self.reference)
        compat.set_lowering(self.primitive, functools.partial(self._lower, "cpu"), "cpu")

    def reference(self, *operands: Array, call: Call, platform: str | None = None) -> Any:
        geometry, end = operands[:_GEOMETRY], _GEOMETRY + self._layout.num_leaves
        searched = jax.tree.unflatten(self._layout, operands[_GEOMETRY:end])
        points = searched.sorted_for(platform, *geometry[:2])
        return points.search(
            self._kernel, geometry, *operands[end:], call=call, mutual=searched.mutual
        )

    def _lower(self, platform: str, ctx: Any, *operands: Any, call: Call) -> Any:
        if compat.combiner_of(ctx, self.primitive):
            return lowering.lower_reference(self, ctx, *operands, call=call)
        own = functools.partial(self.reference, call=call, platform=backends.kind_of(ctx, platform))
        return compat.inline(ctx, own, operands, call.needs_x64)


_deferred = functools.cache(_Deferred)
