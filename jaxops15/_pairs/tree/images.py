"""The periodic images of a search, as plain JAX goes through them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import autodiff

_T = TypeVar("_T")


def _sides(reaches: Array) -> Array:
    return 2 * jnp.maximum(reaches, 0) + 1


def count(reaches: Array) -> Array:
    """How many images there are: none, if a reach is negative. `reaches` is (..., d)."""
    return jnp.where((reaches < 0).any(-1), 0, _sides(reaches).prod(-1, jnp.int32))


def strides(reaches: Array) -> Array:
    """Shifts (..., d) times these ascend as the shifts do, and tell those within reach apart."""
    sides = _sides(reaches)
    return jnp.stack([sides[..., c + 1 :].prod(-1, jnp.int32) for c in range(sides.shape[-1])], -1)


def shift_of(number: Array | int, reaches: Array) -> Array:
    """Of the image with this place in ascending order."""
    return number // strides(reaches) % _sides(reaches) - reaches


def fold(visit: Callable[[Array, Array], _T], merge: Callable[[_T, _T], _T], reaches: Array) -> _T:
    """Merges `visit(shift, exists)` of all images in ascending order."""
    counts = count(reaches)

    def image(number: Array | int) -> _T:
        return visit(shift_of(number, reaches), number < counts)

    def step(number: Array, found: _T) -> _T:
        return merge(found, image(number))

    return jax.lax.fori_loop(jnp.int32(1), counts.max(initial=0), step, image(0))


def converted(shift: Array, basis: Array) -> Array:
    """A shift (d) in another basis, in which the lattice's vectors are the rows of `basis`."""
    return (shift[:, None] * basis).sum(0, jnp.int32)


def following(number: Array, last: Array, reaches: Array, basis: Array) -> Array:
    """The shift with this place in ascending order in another basis, from the one before it."""

    def is_lower(a: Array, b: Array) -> Array:
        a, b = converted(a, basis), converted(b, basis)
        return (a < b)[(a != b).argmax()]

    def candidate(shift: Array, _: Array) -> tuple[Array, Array]:
        return (number == 0) | is_lower(last, shift), shift

    def lower(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return a[0] | b[0], jnp.where(b[0] & (~a[0] | is_lower(b[1], a[1])), b[1], a[1])

    if basis.shape[0] != basis.shape[1]:  # There is no box.
        return shift_of(number, reaches)
    keeps_order = (jnp.tril(basis) == jnp.eye(len(basis), dtype=jnp.int32)).all()
    searched = fold(candidate, lower, jnp.where(keeps_order, 0, reaches))[1]
    return jnp.where(keeps_order, shift_of(number, reaches), searched)


def combined(weights: Any, vectors: Any) -> Any:
    """weights (..., d) @ vectors (..., d, d), at full precision, and without a loop."""
    return sum(weights[..., c, None] * vectors[..., c, :] for c in range(vectors.shape[-2]))


def displacement(query: Array, point: Array, shift: Array, lattice: Array) -> Array:
    """To an image of a point (..., d), rounded as in src/ops/space/probe.h.

    The opposite pair takes the same steps but for the last, so that compiled code can share them.
    """

    def offset(shift: Array) -> Any:
        return combined(shift.astype(lattice.dtype), lattice)

    ahead, behind = (jnp.where(a > 0, a, 0) for a in (offset(shift), offset(-shift)))
    rounded = (point - behind) - (query - ahead)
    return autodiff.with_derivatives(rounded, point - query + offset(shift))
