"""What a row of table.py holds, and how it is called."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from probes import along, loss_of

SIZES = {"n": 8, "m": 12, "d": 5, "k": 19, "1": 1, "3": 3}
LOW, HIGH = 0.1, 2


def in_one(function):
    """Joins several results, as the first argument's dtype."""

    def joined(*args):
        results = jax.tree.leaves(function(*args))
        return jnp.concatenate([a.ravel().astype(args[0].dtype) for a in results])

    return joined


@dataclasses.dataclass(frozen=True)
class Op:
    """Every argument of `call` is a floating array, and may be differentiated."""

    name: str
    call: Callable
    ranges: dict  # A letter for each dimension of each argument, and the interval of its values.
    plain: Callable  # As `function`, but in jax.numpy, for JAX to differentiate.
    exact: Callable | None = None  # In extended precision.
    bound: float | None = None  # Relative to that, in float32.
    kernels: tuple = ()  # The forward kernel, then each argument's backward kernel.
    gathers: bool = False  # Whether it needs all of its first argument's rows on each device.
    joins: bool = False  # Whether `call` gives indices, or several arrays.
    has_reference: bool = True

    @functools.cached_property
    def function(self):
        """It gives one floating array."""
        return in_one(self.call) if self.joins else self.call

    @property
    def dimensions(self):
        return [letters for letters, _, _ in self.ranges.values()]

    @property
    def argnums(self):
        return tuple(range(len(self.ranges)))

    def shapes(self, **sizes):
        return [tuple((SIZES | sizes)[i] for i in letters) for letters in self.dimensions]

    def arguments(self, rng, dtype="float32", batch=(), **sizes):
        return tuple(
            jnp.asarray(rng.uniform(low, high, (*batch, *shape)), dtype)
            for shape, (_, low, high) in zip(
                self.shapes(**sizes), self.ranges.values(), strict=True
            )
        )


def positive(**dimensions):
    return {name: (letters, LOW, HIGH) for name, letters in dimensions.items()}


def with_derivatives(function, order):
    """Up to that order, and in every way that has kernels of its own."""

    def results(*args):
        gradient, found = jax.grad(loss_of(function)), [function(*args)]
        if order >= 1:
            # Alone, a kernel sum's values have a kernel of their own.
            last = jax.grad(lambda a: loss_of(function)((*args[:-1], a)))
            found += [gradient(args), last(args[-1]), along(lambda a: function(*a))(args)]
        return found + ([along(gradient)(args)] if order >= 2 else [])

    return results
