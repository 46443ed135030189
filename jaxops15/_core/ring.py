"""Inside shard_map: loops in which devices exchange points, or merge their results for them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

Axes = tuple[str, ...]
Results = list[Array]
Merge = Callable[[Results, Results], Results]


class Ring(NamedTuple):
    """Devices that each have some of the points, and each need to meet them all.

    Attributes:
        visit: From some device's points to this device's results for them.
        of_points: For each result, whether it has a row for each point, and so is their owner's.
    """

    axes: Axes
    visit: Callable[[Any], Results]
    merge: Merge
    of_points: Sequence[bool]

    def pass_around(self, points: Any) -> Results:
        """Each device hands the points that it has met to the next, with their results so far."""

        def step(carry: tuple[Any, Results], _: None) -> tuple[tuple[Any, Results], None]:
            visiting, found = _shifted(carry[0], self.axes, 1), self._sent(carry[1], 1)
            return (visiting, self.merge(found, self.visit(visiting))), None

        others = jax.lax.axis_size(self.axes) - 1
        (_, found), _ = jax.lax.scan(step, (points, self.visit(points)), length=others)
        return self._sent(found, 1)

    def fetch_in_turn(self, points: Any) -> Results:
        """The same, for code that JAX differentiates.

        JAX would save the points that each step was handed, which is all of them. So here a step
        fetches its points from their owner, and the backward pass fetches them again.
        """
        distances = range(1, jax.lax.axis_size(self.axes))

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def visit(turn: Array) -> Results:
            there = [functools.partial(_shifted, axes=self.axes, distance=i) for i in distances]
            back = [functools.partial(self._sent, distance=-i) for i in distances]
            found = self.visit(jax.lax.switch(turn, there, points))
            return jax.lax.switch(turn, back, found) if any(self.of_points) else found

        def step(found: Results, turn: Array) -> tuple[Results, None]:
            return self.merge(found, visit(turn)), None

        return jax.lax.scan(step, self.visit(points), jnp.arange(len(distances)))[0]

    def _sent(self, results: Results, distance: int) -> Results:
        both = zip(results, self.of_points, strict=True)
        return [_shifted(a, self.axes, distance) if moves else a for a, moves in both]


def all_merged(results: Results, axes: Axes, merge: Merge) -> Results:
    """As `psum`, with another merge. Each round doubles what a device's results cover."""
    count, place = jax.lax.axis_size(axes), jax.lax.axis_index(axes)
    for distance in (1 << i for i in range((count - 1).bit_length())):
        merged = merge(results, _shifted(results, axes, -distance))
        both = zip(merged, results, strict=True)
        results = [jnp.where(place + distance < count, new, old) for new, old in both]
    # The first device's cover all. A sum hands them to the others, and has the type that says so.
    return [jax.lax.psum(jnp.where(place == 0, a, jnp.zeros_like(a)), axes) for a in results]


def _shifted(arrays: Any, axes: Axes, distance: int) -> Any:
    """What the device has that is so many places earlier in the ring."""
    count = jax.lax.axis_size(axes)
    return jax.lax.ppermute(arrays, axes, [(i, (i + distance) % count) for i in range(count)])
