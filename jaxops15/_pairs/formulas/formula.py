"""A JAX function of one pair, and the formulas that are derived from it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import compat
from jaxops15._pairs.formulas import custom_rules

# What a function of a pair gives: whether the pair counts, whether it is silent, and its values.
Outcome = tuple[Any, Any, Sequence[Array]]
GEOMETRY = "XYg"


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A traced function of one pair.

    A pair that does not count adds nothing to any derivative, since derived formulas keep that flag
    and their reducers drop the pair last. A silent pair adds only its finite values: so does one
    whose cotangent is zero, though its rows hold NaN.

    Attributes:
        sides: Where each argument comes from: a row of "x" or of "y", the "p"arameters that all
            pairs share, or a "q"uantity of the pair itself, which is a scalar. Within a radius
            there is also the "s"hift of y's image, and what the search needs and the function does
            not read: the positions "X" and "Y", and the rest of the "g"eometry of a Space.
        origin: The user's function, and where it is defined.
        mutual: Whether, within a radius, the rows of x and of y lie at the same positions, and the
            pair (i, j) counts just if (j, i) does.
    """

    jaxpr: Any
    sides: str
    origin: str
    mutual: bool = False

    @staticmethod
    def trace(
        function: Callable[..., Outcome], types: Sequence[Any], sides: str, origin: str
    ) -> "Formula":
        def flat(*arguments: Array) -> list[Array]:
            keep, silent, values = function(*arguments)
            return [jnp.asarray(keep), jnp.asarray(silent), *values]

        with compat.off_the_mesh():
            plain = [compat.plain_type(a.shape, a.dtype) for a in types]
            return Formula(compat.pruned(jax.make_jaxpr(flat)(*plain)), sides, origin)

    def __repr__(self) -> str:
        return f"<{self.origin}, of {self.sides}>"

    def __call__(self, *arguments: Array | None) -> Outcome:
        keep, silent, *values = compat.evaluate(*compat.opened(self.jaxpr), *arguments)
        return jnp.asarray(keep), jnp.asarray(silent), [*map(jnp.asarray, values)]

    @property
    def arguments(self) -> list[Any]:
        return self.jaxpr.in_avals

    @property
    def values(self) -> list[Any]:
        return self.jaxpr.out_avals[2:]

    @property
    def within(self) -> bool:
        return "s" in self.sides

    def derive(
        self, function: Callable[..., Outcome], types: Sequence[Any], sides: str
    ) -> "Formula":
        derived = Formula.trace(function, types, sides, self.origin)
        return dataclasses.replace(derived, mutual=self.mutual)


def is_real(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.floating)


def _merged(count: int, some: dict[int, Any], others: Sequence[Any]) -> list[Any]:
    rest = iter(others)
    return [some[i] if i in some else next(rest) for i in range(count)]


def tangent_of(formula: Formula, moving: Sequence[int]) -> Formula:
    """Takes some arguments' tangents after all arguments, and gives those of the real values."""
    count = len(formula.sides)

    def function(*arguments: Array) -> Outcome:
        def reals(some: dict[int, Array]) -> tuple[list[Array], tuple]:
            keep, silent, values = formula(*(some.get(i, arguments[i]) for i in range(count)))
            return [*filter(is_real, values)], (keep, silent)

        points, tangents = (
            dict(zip(moving, a, strict=True))
            for a in ([arguments[i] for i in moving], arguments[count:])
        )
        _, pushed, flags = jax.jvp(reals, [points], [tangents], has_aux=True)
        return *flags, pushed

    types = [*formula.arguments, *(formula.arguments[i] for i in moving)]
    return formula.derive(
        function, types, formula.sides + "".join(formula.sides[i] for i in moving)
    )


def primal_of(formula: Formula, moving: Sequence[int]) -> Formula:
    """The values as they are computed beside a derivative, which is by any custom rules' own code.

    A higher derivative then differentiates that code, as it does elsewhere in JAX.
    """
    if not custom_rules.are_in(compat.opened(formula.jaxpr)[0]):
        return formula

    def function(*arguments: Array) -> Outcome:
        def outcome(some: dict[int, Array]) -> Outcome:
            return formula(*(some.get(i, a) for i, a in enumerate(arguments)))

        point = {i: arguments[i] for i in moving}
        return jax.jvp(outcome, [point], [point])[0]

    return formula.derive(function, formula.arguments, formula.sides)


def transpose_of(
    formula: Formula, linear: Sequence[int], wanted: Sequence[int], seeded: Sequence[int], side: str
) -> Formula:
    """Gives the cotangents of the `wanted` among the `linear` arguments.

    It takes the other arguments, and then the cotangents of the `seeded` values from `side`.
    """
    count, known = len(formula.sides), [i for i in range(len(formula.sides)) if i not in linear]
    zeros = {i: formula.arguments[i] for i in linear}

    def function(*arguments: Array) -> Outcome:
        given, seeds = arguments[: len(known)], [*arguments[len(known) :]]

        def outcome(some: dict[int, Array]) -> Outcome:
            return formula(*_merged(count, some, given))

        def values(some: dict[int, Array]) -> list[Array]:
            return [*map(outcome(some)[2].__getitem__, seeded)]

        origin = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), zeros)
        (cotangents,) = jax.linear_transpose(values, origin)(seeds)
        keep, silent, _ = outcome(origin)
        unasked = jnp.stack([(seed == 0).all() for seed in seeds]).all()
        return keep, silent | unasked, [cotangents[i] for i in wanted]

    types = [*(formula.arguments[i] for i in known), *(formula.values[i] for i in seeded)]
    return formula.derive(
        function, types, "".join(formula.sides[i] for i in known) + side * len(seeded)
    )


def both_ways(formula: Formula, mirrored: Sequence[bool]) -> tuple[Formula, list[int]]:
    """For a mutual formula: it gives the `mirrored` values for the pair (j, i) and not for (i, j).

    So one walk through a tree serves both sides' sums. After its own arguments it takes some
    again, from the other side, and it also returns which. Parameters come again too, so that the
    two ways' derivatives stay apart.
    """
    count, shift = len(formula.sides), formula.sides.index("s")
    again = [i for i, side in enumerate(formula.sides) if side in "xyp"]

    def function(*arguments: Array) -> Outcome:
        swapped = dict(zip(again, arguments[count:], strict=True)) | {shift: -arguments[shift]}
        forth = formula(*arguments[:count])
        back = formula(*(swapped.get(i, arguments[i]) for i in range(count)))
        ways = (back if m else forth for m in mirrored)
        chosen = [(silent, values[k]) for k, (_, silent, values) in enumerate(ways)]
        values = [jnp.where(silent & ~jnp.isfinite(value), 0, value) for silent, value in chosen]
        # One way's silence must not hide the other's NaN.
        return forth[0], (forth[1] | back[1]) & jnp.isfinite(sum(a.sum() for a in values)), values

    types = [*formula.arguments, *(formula.arguments[i] for i in again)]
    sides = "".join(formula.sides[i] for i in again).translate(str.maketrans("xy", "yx"))
    return formula.derive(function, types, formula.sides + sides), again


def exponentials_of(formula: Formula) -> Formula:
    """Takes a shift for each value after the arguments, from x, and gives exp(value - shift)."""
    count = len(formula.sides)

    def function(*arguments: Array) -> Outcome:
        keep, silent, values = formula(*arguments[:count])
        vanishes = jnp.stack([(value == -jnp.inf).any() for value in values]).any()
        pairs = zip(values, arguments[count:], strict=True)
        return keep, silent | vanishes, [jnp.exp(value - shift) for value, shift in pairs]

    return formula.derive(
        function, [*formula.arguments, *formula.values], formula.sides + "x" * len(formula.values)
    )


def paired(formula: Formula, value: int) -> Formula:
    """Takes both rows from x, and then from x whether the pair exists and the flat index of the one
    element of a value that it gives. Its last argument is a row of y, which it does not read.

    It takes no geometry, and takes a shift from x.
    """
    read = [i for i, side in enumerate(formula.sides) if side not in GEOMETRY]

    def function(*arguments: Array) -> Outcome:
        given = dict(zip(read, arguments, strict=False))
        keep, silent, values = formula(*map(given.get, range(len(formula.sides))))
        exists, element, _ = arguments[len(read) :]
        flat = values[value].ravel()
        return (
            keep & exists,
            silent,
            [flat[0] if len(flat) == 1 else flat.at[element].get(mode="clip")],
        )

    flag, index = (jax.ShapeDtypeStruct((), dtype) for dtype in (bool, jnp.int32))
    types = [*(formula.arguments[i] for i in read), flag, index, flag]
    sides = formula.sides.translate(str.maketrans("ys", "xx", GEOMETRY))
    return formula.derive(function, types, sides + "xxy")
