"""What a pair is worth: a traced function, and the role of each of its arguments and values."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import compat
from jaxops15._jit import tables


class Role(enum.Enum):
    """Where an argument is read from, and where a value is added to."""

    X = "the pair's row of x"
    Y = "the pair's row of y"
    PAIR = "the pair's own element of a matrix"
    SHARED = "a few numbers that all pairs share"
    WEIGHTS = "a larger array that they share, such as a layer's weights or a table"
    SHIFT = "the shift of y's periodic image, which the traversal gives"
    SEARCH = "what only the traversal reads"

    @property
    def rows(self) -> str:
        """The dimensions that an array has between the batch's and the formula's own."""
        return {Role.X: "n", Role.Y: "m", Role.PAIR: "nm"}.get(self, "")

    @property
    def mirrored(self) -> "Role":
        return {Role.X: Role.Y, Role.Y: Role.X}.get(self, self)

    @staticmethod
    def of_shared(size: Any) -> "Role":
        is_small = not jax.export.is_symbolic_dim(size) and size < tables.LEAST_SIZE
        return Role.SHARED if is_small else Role.WEIGHTS


class Outcome(NamedTuple):
    """What a function of a pair gives.

    Attributes:
        counts: If not, the pair adds nothing to any derivative, since derived formulas keep this
            flag and the pair is dropped last.
        silent: If so, it adds only its finite values. So does a pair whose cotangent is zero,
            though its rows hold NaN.
    """

    counts: Any
    silent: Any
    values: Sequence[Array]


OfPair = Callable[..., Outcome]


class Seeds(NamedTuple):
    """The arguments that are one gradient's cotangents, or tangents of those.

    Attributes:
        scale_all: Whether all values are zero where these are.
    """

    positions: frozenset[int]
    scale_all: bool


class Derivation(NamedTuple):
    """How a formula follows from another.

    Attributes:
        transform: `transform(function, counts)` makes its function from the parent's. That may be
            of one pair, or of a block in which only the WEIGHTS lack a first dimension. Then
            `counts` says which of the block's pairs do, and otherwise it is None.
    """

    parent: "Formula"
    transform: Callable[[OfPair, Array | None], OfPair]


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A traced function of one pair.

    Attributes:
        roles: Of its arguments.
        destinations: The roles of its values.
        origin: The user's function, and where it is defined.
        twins: The positions of an argument of x and one of y that are the same array.
        pooled: Those of a value for x and one for y whose results will be added, since they are
            the cotangents of twins. So either result may take in the other.
    """

    jaxpr: Any
    roles: tuple[Role, ...]
    destinations: tuple[Role, ...]
    origin: str
    seeds: tuple[Seeds, ...] = ()
    twins: tuple[tuple[int, int], ...] = ()
    pooled: tuple[tuple[int, int], ...] = ()
    derivation: Derivation | None = None

    def __repr__(self) -> str:
        return f"<{self.origin}>"

    def __call__(self, *arguments: Array | None) -> Outcome:
        counts, silent, *values = compat.evaluate(*compat.opened(self.jaxpr), *arguments)
        return Outcome(jnp.asarray(counts), jnp.asarray(silent), [*map(jnp.asarray, values)])

    @property
    def arguments(self) -> list[Any]:
        return self.jaxpr.in_avals

    @property
    def values(self) -> list[Any]:
        return self.jaxpr.out_avals[2:]

    @property
    def may_be_silent(self) -> bool:
        flag = compat.opened(self.jaxpr)[0].outvars[1]
        return not isinstance(flag, compat.Literal) or bool(flag.val)

    @property
    def real_values(self) -> list[int]:
        return [i for i, value in enumerate(self.values) if is_real(value)]

    def extended(
        self, function: OfPair, more: Sequence[tuple[Role, Any]], destinations: Sequence[Role]
    ) -> "Formula":
        """Of a function that takes arguments of `more` roles and types after this one's."""
        jaxpr = trace(function, [*self.arguments, *(type_ for _, type_ in more)])
        roles = *self.roles, *(role for role, _ in more)
        return Formula(jaxpr, roles, (*destinations,), self.origin, self.seeds, self.twins)


def trace(function: Callable[..., Any], types: Sequence[Any]) -> Any:
    """A closed jaxpr of all the leaves that the function gives."""

    def flat(*arguments: Array) -> list[Array]:
        return [*map(jnp.asarray, jax.tree.leaves(function(*arguments)))]

    with compat.off_the_mesh():
        plain = [compat.plain_type(a.shape, a.dtype) for a in types]
        return compat.pruned(jax.make_jaxpr(flat)(*plain))


def is_real(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.floating)


def where_pairs(flags: Array, chosen: Array, other: Any) -> Array:
    """`jnp.where`, with a flag for each pair of an array that has the pairs first."""
    return jnp.where(jnp.expand_dims(flags, range(1, chosen.ndim)), chosen, other)


def counted(outcome: Outcome, value: Array) -> Array:
    """Which elements of a value count. The flags have its first dimensions."""
    counts, silent = (
        jnp.expand_dims(flag, range(jnp.ndim(flag), value.ndim))
        for flag in (outcome.counts, outcome.silent)
    )
    counts = jnp.broadcast_to(counts, jnp.broadcast_shapes(counts.shape, value.shape))
    return counts & (~silent | jnp.isfinite(value)) if is_real(value) else counts
