"""Finds the parts of a formula that the built-in kernels do faster: distances, and products."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops15._core import compat
from jaxops15._pairs.formulas import formula as formulas
from jaxops15._pairs.formulas.formula import Formula, Role

# Rows of fewer features fit in registers, with their gradients.
LEAST_FEATURES = 32
_RESHAPES = "broadcast_in_dim", "reshape", "squeeze"


class Factor(NamedTuple):
    atom: Any  # A variable or a literal.
    divides: bool = False


class Measure(NamedTuple):
    """A vector that is made of one of each side, feature by feature; or its sum.

    Attributes:
        metric: "difference" for x - y itself, "sign" for its sign, and else whose terms these are.
        scales: Shared vectors or scalars by which the difference is multiplied.
        weights: Those by which the terms are.
    """

    metric: str
    x: Any
    y: Any
    scales: tuple[Factor, ...] = ()
    weights: tuple[Factor, ...] = ()
    flipped: bool = False  # Whether it is y - x.


class Product(NamedTuple):
    """A value that is a scalar of the pair, times columns that depend on the other row alone."""

    scalars: tuple[Factor, ...]
    columns: tuple[Factor, ...]


class Parts:
    """A formula without its `jit` calls, and what each of its variables depends on."""

    def __init__(self, formula: Formula) -> None:
        self.roles = formula.roles
        self._jaxpr, constants = compat.opened(
            formulas.trace(compat.inlined(formula.jaxpr), formula.arguments)
        )
        self._constants = dict(zip(self._jaxpr.constvars, constants, strict=True))
        self.arguments = self._jaxpr.invars
        self.counts, self.silent, *self.values = self._jaxpr.outvars
        self._reads = {v: frozenset([i]) for i, v in enumerate(self.arguments)}
        self._makers: dict[Any, Any] = {}
        self._vectors: dict[Any, Measure] = {}
        self.measures: dict[Any, Measure] = {}
        for equation in self._jaxpr.eqns:
            reads = self.reads(*equation.invars)
            for v in equation.outvars:
                self._reads[v], self._makers[v] = reads, equation
            if len(equation.outvars) == 1 and self.is_of_pair(equation.outvars[0]):
                self._note(equation)

    def reads(self, *atoms: Any) -> frozenset[int]:
        """The positions of the arguments that they depend on."""
        return frozenset().union(*(self._reads.get(v, ()) for v in _variables(atoms)))

    def sides(self, atom: Any) -> set[Role]:
        return {self.roles[i] for i in self.reads(atom)} & {Role.X, Role.Y, Role.PAIR}

    def is_of_pair(self, atom: Any) -> bool:
        return self.sides(atom) not in (set(), {Role.X}, {Role.Y})

    def product(self, value: int, other: Role) -> Product | None:
        scalars, columns, left = [], [], [Factor(self.values[value])]
        while left:
            atom, divides = factor = left.pop()
            maker = self._makers.get(atom) if self.is_of_pair(atom) else None
            name = maker and maker.primitive.name
            if (
                maker
                and name in ("mul", "div")
                and len({v.aval.dtype for v in (atom, *maker.invars)}) == 1
            ):
                first, second = maker.invars
                left += [Factor(first, divides), Factor(second, divides != (name == "div"))]
            elif maker and name in _RESHAPES and maker.invars[0].aval.size == 1:
                left.append(Factor(maker.invars[0], divides))
            elif self.sides(atom) == {other} or (not self.sides(atom) and atom.aval.size != 1):
                columns.append(factor)
            elif atom.aval.size == 1:
                scalars.append(factor)
            else:
                return None
        is_real = formulas.is_real(self.values[value].aval)
        return Product((*scalars,), (*columns,)) if is_real and scalars and columns else None

    def inputs(self, atoms: Sequence[Any]) -> tuple[list[Any], int]:
        """What the middle stage takes to compute these, and the size of the largest array in it.

        Those are measures, reals that depend on one row, and arguments.
        """

        def is_cut(v: Any) -> bool:
            return v in self.measures or (
                len(self.sides(v)) == 1 and formulas.is_real(v.aval) and not self.is_of_pair(v)
            )

        equations = [e for e in self._jaxpr.eqns if not all(map(is_cut, e.outvars))]
        kept, taken = compat.needed(equations, atoms)
        sizes = (v.aval.size for e in kept for v in e.outvars if self.is_of_pair(v))
        return [v for v in taken if v not in self._constants], max(sizes, default=1)

    def evaluate(self, atoms: Sequence[Any], given: Mapping[Any, Array]) -> list[Array]:
        """From the values of some variables, which need not be arguments."""
        equations = [e for e in self._jaxpr.eqns if not all(v in given for v in e.outvars)]
        kept, taken = compat.needed(equations, atoms)
        jaxpr = compat.rewritten(self._jaxpr, constvars=[], invars=taken, eqns=kept, outvars=atoms)
        known = {**self._constants, **given}
        return [*map(jnp.asarray, compat.evaluate(jaxpr, (), *(known[v] for v in taken)))]

    def multiplied(self, factors: Sequence[Factor], given: Mapping[Any, Array]) -> Array:
        arrays = self.evaluate([factor.atom for factor in factors], given)
        rank = max(a.ndim for a in arrays if a.size != 1) if any(a.size != 1 for a in arrays) else 0
        arrays = [a.reshape((1,) * rank) if a.size == 1 else a for a in arrays]

        def times(product: Array, both: tuple[Array, Factor]) -> Array:
            return product / both[0] if both[1].divides else product * both[0]

        one = jnp.ones((1,) * rank, arrays[0].dtype)
        return functools.reduce(times, zip(arrays, factors, strict=True), one)

    def _note(self, equation: Any) -> None:
        name, (result,) = equation.primitive.name, equation.outvars
        size, operands = max(v.aval.size for v in equation.invars), equation.invars
        dtypes = {v.aval.dtype for v in (result, *operands)}
        if size < LEAST_FEATURES or dtypes not in ({jnp.dtype("float32")}, {jnp.dtype("float64")}):
            return
        if name == "reduce_sum" and result.aval.size == 1:
            found = self._vectors.get(operands[0])
        elif name == "dot_general" and result.aval.size == 1:
            is_plain = all(v.aval.ndim == 1 for v in operands) and not hasattr(
                equation.params["precision"], "accumulation_type"
            )
            found = self._product_of(*operands) if is_plain else None
        else:
            if result.aval.size == size and (vector := self._vector(equation)):
                self._vectors[result] = vector
            return
        if found and found.metric not in ("difference", "sign"):
            self.measures[result] = found

    def _vector(self, equation: Any) -> Measure | None:
        name, operands = equation.primitive.name, equation.invars
        first = None if isinstance(operands[0], compat.Literal) else self._vectors.get(operands[0])
        if name == "sub":
            return self._of_both("difference", *operands)
        if name == "mul":
            return self._product_of(*operands)
        if name == "square" or (name == "integer_pow" and equation.params["y"] == 2):
            return self._product_of(operands[0], operands[0])
        if first and name == "div":
            return self._times(first, Factor(operands[1], divides=True), operands[0])
        if first and name == "sign" and first.metric == "difference" and not first.scales:
            return first._replace(metric="sign")
        return None

    def _of_both(self, metric: str, a: Any, b: Any) -> Measure | None:
        sides = self.sides(a), self.sides(b)
        if a.aval.shape != b.aval.shape or sides not in (
            ({Role.X}, {Role.Y}),
            ({Role.Y}, {Role.X}),
        ):
            return None
        return Measure(metric, a, b) if Role.X in sides[0] else Measure(metric, b, a, flipped=True)

    def _product_of(self, a: Any, b: Any) -> Measure | None:
        first, second = (
            None if isinstance(v, compat.Literal) else self._vectors.get(v) for v in (a, b)
        )
        if not first and not second:
            return self._of_both("dot", a, b)
        if not first or not second:
            vector, own, other = (first, a, b) if first else (second, b, a)
            return vector and self._times(vector, Factor(other), own)
        metric = {("difference", "difference"): "sqeuclidean", ("difference", "sign"): "cityblock"}
        kinds = min(first.metric, second.metric), max(first.metric, second.metric)
        if kinds not in metric or (first.x, first.y, first.flipped) != (
            second.x,
            second.y,
            second.flipped,
        ):
            return None
        if first.scales == second.scales:
            return first._replace(metric=metric[kinds])
        return first._replace(metric=metric[kinds], scales=(), weights=first.scales + second.scales)

    def _times(self, vector: Measure, factor: Factor, like: Any) -> Measure | None:
        if self.sides(factor.atom) or factor.atom.aval.shape not in ((), like.aval.shape):
            return None
        if vector.metric == "difference":
            return vector._replace(scales=(*vector.scales, factor))
        has_weights = vector.metric in ("sqeuclidean", "cityblock")
        return vector._replace(weights=(*vector.weights, factor)) if has_weights else None


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [v for v in atoms if not isinstance(v, compat.Literal)]
