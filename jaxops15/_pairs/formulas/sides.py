"""Reads what a function of pairs is given for each row: pytrees of arrays, and its choice."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, entry
from jaxops15._pairs.choice import Choice


def require_rows(function: str, choice: Choice, **counts: Any) -> None:
    """That it has no batch dimensions. `counts` has the number of each side's rows, by name."""
    sides = dict(zip("nm", counts.items(), strict=True))
    for name, (core, value) in choice.named().items():
        (of, count), shape = sides[core[0]], jnp.shape(value)
        if name.endswith("where"):
            arguments.require_boolean(function, arguments.as_arrays(function, **{name: value}))
        if (len(shape) == len(core) and shape[0] == count) or (
            name.endswith("radius") and not shape
        ):
            continue
        hint = " To leave out single pairs, pass exclude_self=True or exclude=." * ("where" in name)
        raise ValueError(
            f"{function}: {name} must have shape ({count},{' k' * (len(core) - 1)}), with a "
            f"{'row' if core[1:] else 'value'} for each row of {of}, not {shape}.{hint}"
        )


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
