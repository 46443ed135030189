"""A formula's values for a block of pairs."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import compat
from jaxops15._pairs.blocks import totals
from jaxops15._pairs.formulas import formula as formulas
from jaxops15._pairs.formulas.formula import Formula, OfPair, Outcome, Role, is_real
from jaxops15._pairs.scan import broadcasting


@dataclasses.dataclass(frozen=True)
class Block:
    """A list of pairs. All of them have the same WEIGHTS.

    Attributes:
        shape: The batch dimensions, and then the number of rows of x.
        x: Their flat positions in that.
        y: Their rows of y.
        shifts: In a box, those of their images.
    """

    shape: tuple[Any, ...]
    x: Array
    y: Array
    shifts: Array | None = None

    def rows_in(self, leading: Sequence[Any], role: Role) -> Array:
        """Each pair's flat position in the batch dimensions and the rows of an array."""
        sizes = [
            *leading[: len(self.shape) - 1],
            leading[len(self.shape) - 1] if "n" in role.rows else 1,
        ]
        flat = self.x
        if (*sizes,) != self.shape:
            flat = jnp.zeros_like(self.x)
            for axis in (i for i, size in enumerate(sizes) if size != 1):
                inner, size = (
                    jnp.asarray(n, flat.dtype)
                    for n in (math.prod(self.shape[axis + 1 :]), sizes[axis])
                )
                flat = flat * size + jax.lax.rem(jax.lax.div(self.x, inner), size)
        return flat * jnp.asarray(leading[-1], flat.dtype) + self.y if "m" in role.rows else flat

    def take(self, array: Array, role: Role) -> Array | None:
        """With a row for each pair, or one for all."""
        if role is Role.SEARCH:
            return None
        if role is Role.SHIFT and self.shifts is not None:
            return self.shifts.astype(array.dtype)
        rank = len(self.shape) - 1 + len(role.rows)
        rows = array.reshape(math.prod(array.shape[:rank]), *array.shape[rank:])
        if rows.shape[0] == 1:
            return rows
        places = self.rows_in(array.shape[:rank], role)
        taken = rows.at[places].get(mode="clip", wrap_negative_indices=False)
        # Alone, it copies whole rows. Fused with what follows, it would find each element anew.
        return jax.lax.optimization_barrier(taken)

    def standing_in(self, counts: Array) -> "Block":
        """With the first pair that counts in the place of each that does not."""
        first = counts.argmax()

        def replaced(a: Array) -> Array:
            return formulas.where_pairs(counts, a, a[first][None])

        return Block(self.shape, *jax.tree.map(replaced, (self.x, self.y, self.shifts)))


def has_totals(formula: Formula) -> bool:
    """Whether it has values that are too large to be made for each pair."""
    return Role.WEIGHTS in formula.destinations


def mapped(function: Callable[..., Any], arguments: Sequence[Array | None], rank: int) -> Any:
    """Over `rank` leading dimensions, in which those of size one broadcast."""
    given = {i: a for i, a in enumerate(arguments) if a is not None}

    def of_pair(*some: Array) -> Any:
        return function(*map(dict(zip(given, some, strict=True)).get, range(len(arguments))))

    return broadcasting(of_pair, [*given.values()], rank)


def of_block(formula: Formula, counts: Array) -> OfPair:
    """A function of arguments that have a row for each pair, except the WEIGHTS.

    Values for WEIGHTS are summed over the pairs. They come from differentiating the function of the
    whole block, so the gradient of a layer's weights is a matrix product.
    """
    if formula.derivation:
        parent, transform = formula.derivation
        return transform(of_block(parent, counts), counts)
    axes = [None if role in (Role.WEIGHTS, Role.SEARCH) else 0 for role in formula.roles]
    return jax.vmap(formula, axes, axis_size=counts.shape[0])


class Evaluator:
    """For the blocks of some operands. `platform` is that of the kernels."""

    def __init__(self, formula: Formula, operands: Sequence[Array], platform: str | None) -> None:
        self._formula, self._operands, self._platform = formula, operands, platform
        if has_totals(formula):
            self._zero = {
                i: self._all_of_row(i, operands[i] == 0) for s in formula.seeds for i in s.positions
            }
            self._finite = {
                i: self._all_of_row(i, jnp.isfinite(a))
                for i, a in enumerate(operands)
                if is_real(a) and formula.roles[i].rows
            }

    def __call__(self, block: Block, exists: Array) -> Outcome:
        """Each array has a row for each pair, except the values for WEIGHTS."""
        if not has_totals(self._formula):
            found = mapped(self._formula, self._arguments(block), 1)
            found = jax.tree.map(lambda a: jnp.broadcast_to(a, exists.shape + a.shape[1:]), found)
            return found._replace(counts=found.counts & exists)

        # A product over the block cannot leave out a pair, and 0 times NaN is NaN. So a pair that
        # is to add nothing gets no cotangent, and the arguments of one that does count.
        formula = self._formula
        only_flag = formulas.trace(lambda *a: formula(*a).counts, formula.arguments)
        (counts,) = mapped(compat.inlined(only_flag), self._arguments(block), 1)
        silent, idle = self._silent_and_idle(block)
        counts &= exists & ~idle

        def in_full(a: Any, role: Role) -> Any:
            if role is Role.SEARCH:
                return None
            return a[0] if role is Role.WEIGHTS else jnp.broadcast_to(a, exists.shape + a.shape[1:])

        arguments = [*map(in_full, self._arguments(block.standing_in(counts)), formula.roles)]
        closed = compat.pruned(jax.make_jaxpr(lambda: of_block(formula, counts)(*arguments))())
        _, vanishes, *found = compat.inlined(
            closed, totals.macros(self._platform, exists.shape[0])
        )()
        values = [
            jnp.where(counts[counts.argmax()], a, 0) if role is Role.WEIGHTS else a
            for a, role in zip(found, formula.destinations, strict=True)
        ]
        return Outcome(counts, vanishes | silent, values)

    def _arguments(self, block: Block) -> list[Any]:
        return [*map(block.take, self._operands, self._formula.roles)]

    def _all_of_row(self, position: int, holds: Array) -> Array:
        return holds.all(range(holds.ndim - self._formula.arguments[position].ndim, holds.ndim))

    def _silent_and_idle(self, block: Block) -> tuple[Array, Array]:
        """The pairs of which some gradient does not ask, and those of them that add nothing."""

        def every(flags: dict[int, Array], positions: Any) -> Array:
            taken = (block.take(flags[i], self._formula.roles[i]) for i in sorted(positions))
            return functools.reduce(operator.and_, taken, jnp.ones(1, bool))

        silent = idle = jnp.zeros(1, bool)
        for seeds in self._formula.seeds:
            unasked = every(self._zero, seeds.positions)
            silent |= unasked
            idle |= unasked if seeds.scale_all else unasked & ~every(self._finite, self._finite)
        return silent, idle
