"""Reads what a function of pairs is given for each row: pytrees of arrays, and masks."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, entry


def read_mask(function: str, name: str, mask: Any, of: str, rows: Array) -> Any:
    """None, or a boolean for each of the rows of the argument `of`."""
    if (mask := entry.from_host(function, name, mask)) is None:
        return None
    arguments.require_boolean(function, arguments.as_arrays(function, **{name: mask}))
    if jnp.shape(mask) != rows.shape[:1]:
        raise ValueError(
            f"{function}: {name} must have shape {rows.shape[:1]}, with a value for each row of "
            f"{of}, not {jnp.shape(mask)}. To leave out the pairs (i, i), pass exclude_self=True. "
            "Mask other pairs inside f."
        )
    return mask


def twins_in(x: Any, y: Any) -> tuple[int | None, ...]:
    """For each leaf of y, a leaf of x that is the same array. `jit` would hide that."""
    places = {id(a): i for i, a in enumerate(jax.tree.leaves(x))}
    return tuple(places.get(id(a)) for a in jax.tree.leaves(y))


def with_twins(twins: Sequence[int | None], x: list[Array], y: list[Array]) -> list[Array]:
    """The leaves of y, of which those are once more the very leaves of x."""
    return [a if twin is None else x[twin] for a, twin in zip(y, twins, strict=True)]


def read_side(function: str, name: str, tree: Any) -> Any:
    def convert(path: Any, leaf: Any) -> Array:
        label = name + jax.tree_util.keystr(path)
        arrays = arguments.as_arrays(
            function, **{label: entry.from_host(function, label, leaf, True)}
        )
        arguments.require_real(function, arrays)
        return arrays[label]

    tree = jax.tree.map_with_path(convert, tree)
    shapes = [a.shape for a in jax.tree.leaves(tree)]
    if not shapes or any(not shape or shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(
            f"{function}: the arrays of {name} must all have the rows in their first dimension, "
            f"but their shapes are {shapes}. Close over what all rows share."
        )
    return tree
