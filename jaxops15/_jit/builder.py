"""Builds a formula's steps. An array of a JAX function is a NumPy array of steps' numbers."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxops15._jit import steps
from jaxops15._jit.steps import OPERATIONS, operands_of


class Unsupported(Exception):
    """Says what cannot be compiled, as the end of a sentence."""


class TooLarge(Unsupported):
    """Nothing is wrong with it, but it is work for XLA."""


# Indices and masks are often known, and then cost nothing.
_FOLDED: dict[str, Callable[..., Any]] = {
    "plus": operator.add,
    "minus": operator.sub,
    "times": operator.mul,
    **{f"i{k}": getattr(operator, k) for k in ("lt", "le", "eq", "ne")},
    **{p + k: getattr(operator, f"__{k}__") for k in ("and", "or", "xor") for p in ("", "i")},
    "not": operator.not_,
    "to_real": float,
    "neg": operator.neg,
    "quotient": lambda a, b: -1 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
}
# An operand that leaves the other as it is, if it comes second.
_NEUTRAL = {
    "add": 0,
    "sub": 0,
    "mul": 1,
    "div": 1,
    "plus": 0,
    "minus": 0,
    "times": 1,
    "and": 1,
    "or": 0,
}
_COMMUTATIVE = {"add", "mul", "plus", "times", "and", "or", "eq", "ne", "ieq", "ine"}
_EVEN = {"abs", "cos", "cosh"}
# The operands to negate, so that the result is.
_ODD = {
    **dict.fromkeys(("mul", "div"), ((0,), (1,))),
    **dict.fromkeys(("add", "sub"), ((0, 1),)),
    "fma": ((0, 2), (1, 2)),
}

# Other reals are passed to the code as parameters, so that new values compile nothing.
_BUILT_IN = 0, 1, -1, 2, 0.5, math.inf, -math.inf


def _key(name: str, operands: Sequence[Any]) -> steps.Step:
    return name, *(sorted(operands) if name in _COMMUTATIVE else operands)


class Builder:
    """Equal steps get one number."""

    def __init__(self, float64: bool, platform: str) -> None:
        self.bits, self.platform = 64 if float64 else 32, platform
        self.steps: list[steps.Step] = []
        self.known: dict[int, Any] = {}  # The values of constants.
        self.wrapped = False  # Whether an integer among them was too large for a lane.
        self.real, self._word = np.finfo(f"float{self.bits}"), np.dtype(f"uint{self.bits}")
        self._numbers: dict[steps.Step, int] = {}
        self.tables: dict[Any, int] = {}  # Where each begins, of those that are looked up.
        self._table_words = 0

    def step(self, name: str, *operands: int) -> int:
        if (
            OPERATIONS[name].operands != "#"
            and (simpler := self._simplified(name, *operands)) is not None
        ):
            return simpler
        key = _key(name, operands)
        if (number := self._numbers.setdefault(key, len(self.steps))) == len(self.steps):
            if number == steps.MOST_STEPS:
                raise TooLarge(f"it has more than {number} steps")
            self.steps.append(key)
        return number

    def each(self, name: str, *arrays: Any) -> np.ndarray:
        return self.map(functools.partial(self.step, name), *arrays)

    @staticmethod
    def map(function: Callable[..., int], *arrays: Any) -> np.ndarray:
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), np.int64)

    def constant(self, kind: str, value: Any) -> int:
        if kind == "r":
            with np.errstate(over="ignore"):
                rounded = self.real.dtype.type(value)
            number, value = self.step("real", int(rounded.view(self._word))), float(rounded)
        elif kind == "i":
            word = int(value) % (1 << self.bits)
            signed = word - (word >> self.bits - 1 << self.bits)
            self.wrapped |= signed != int(value)
            number, value = self.step("integer", word), signed
        else:
            number, value = self.step("truth", int(bool(value))), bool(value)
        self.known[number] = value
        return number

    def start_of(self, table: Any, size: int) -> int:
        if table not in self.tables:
            self.tables[table] = self._table_words
            self._table_words += size
        if self._table_words >= steps.MOST_TABLE:
            raise TooLarge(f"its tables have {self._table_words} elements")
        return self.tables[table]

    def total(self, terms: Sequence[int]) -> int:
        """A sum of reals, by a tree. Only here is a product fused, since any order would do."""
        if len(terms) > 4:
            size = 4 if len(terms) <= 16 else -(-len(terms) // 4)
            return self.total([self.total(terms[i : i + size]) for i in range(0, len(terms), size)])
        total = terms[0] if terms else self.constant("r", 0)
        for term in terms[1:]:
            name, *factors = self.steps[term]
            total = (
                self.step("fma", *factors, total)
                if name == "mul"
                else self.step("add", total, term)
            )
        return total

    def is_never_negative(self, number: int, depth: int = 8) -> bool:
        """Nor -0, as far as a look at a few steps before it shows. It may be NaN."""
        name, *operands = self.steps[number]
        if name == "real":
            return math.copysign(1, self.known[number]) > 0
        if name in ("mul", "fma") and operands[0] == operands[1]:
            operands = operands[2:]
        elif name not in ("add", "mul", "fma", "div"):
            return name in ("abs", "exp")
        return depth > 0 and all(self.is_never_negative(i, depth - 1) for i in operands)

    def _opposite(self, number: int, depth: int = 4) -> int | None:
        """A step that is its negative, but for the sign of 0, if a short look finds one."""
        name, *operands = self.steps[number]
        if name == "neg":
            return operands[0]
        if name == "sub" and (found := self._numbers.get(_key(name, operands[::-1]))) is not None:
            return found
        for places in _ODD.get(name, ()) if depth else ():
            flipped = [
                self._opposite(k, depth - 1) if i in places else k for i, k in enumerate(operands)
            ]
            if (
                None not in flipped
                and (found := self._numbers.get(_key(name, flipped))) is not None
            ):
                return found
        return None

    def _simplified(self, name: str, *operands: int) -> int | None:
        values = [self.known.get(i) for i in operands]
        if name.startswith("select") and (values[0] is not None or operands[1] == operands[2]):
            return operands[1 if values[0] else 2]
        if name in _FOLDED and None not in values:
            return self.constant(OPERATIONS[name].result, _FOLDED[name](*values))
        if name == "muted" and values[0] is False:
            return operands[1]
        if name == "neg" and self.steps[operands[0]][0] == "neg":
            return self.steps[operands[0]][1]
        # The two ways of a pair have opposite differences, of which an even function is the same.
        if name in _EVEN or (name == "mul" and operands[0] == operands[1]):
            opposite = self._opposite(operands[0])
            if opposite is not None and opposite < operands[0]:
                return self.step(name, *(opposite for _ in operands))
        orders = [(0, 1), (1, 0)] if name in _COMMUTATIVE else [(0, 1)]
        for own, other in orders if name in _NEUTRAL else []:
            if values[other] == _NEUTRAL[name]:
                return operands[own]
            if name in ("and", "or") and values[other] is not None:
                return operands[other]
        if (
            name == "div"
            and values[1]
            and abs(math.frexp(values[1])[0]) == 0.5
            and 1e-30 < abs(values[1]) < 1e30
        ):
            return self.step("mul", operands[0], self.constant("r", 1 / values[1]))
        return None

    def finish(
        self,
        keep: int,
        silent: int,
        reals: Sequence[int],
        integers: Sequence[int],
        **fields: Any,
    ) -> tuple[steps.Program, dict[str, list[int]], np.ndarray]:
        """The program without its dead steps; the columns of each input that it reads, which it
        numbers afresh; and the words that follow the parameters. `fields` are its others."""
        if (
            len(reals) + len(integers) > steps.MOST_VALUES
            or fields["deposited"] >= steps.MOST_TABLE
        ):
            raise TooLarge(f"it has more than {steps.MOST_VALUES} values per pair")
        live = {keep, silent, *reals, *integers}
        for i in range(len(self.steps) - 1, -1, -1):
            if i in live:
                live.update(operands_of(self.steps[i]))
        new = {old: number for number, old in enumerate(sorted(live))}
        read = {
            k: sorted(self.steps[i][1] for i in new if self.steps[i][0] == k) for k in steps.INPUTS
        }
        read["shift"] = [step[1] for step in self.steps if step[0] == "shift"]  # None is packed.
        if fields["mutual"]:
            read["own"] = read["other"] = sorted({*read["own"], *read["other"]})
        columns = {(k, old): number for k in read for number, old in enumerate(read[k])}

        listed: list[Any] = []
        pool: list[int] = []
        for old in new:
            name, *operands = step = self.steps[old]
            if name == "real" and self.known[old] not in _BUILT_IN:
                listed.append(("parameter", len(read["parameter"]) + len(pool)))
                pool.append(operands[0])
            elif name in steps.INPUTS:
                listed.append((name, columns[step]))
            else:
                listed.append((name, *([new[i] for i in operands_of(step)] or operands)))
        counts = tuple(len(read[k]) + len(pool) * (k == "parameter") for k in steps.INPUTS)
        program = steps.Program(
            float64=self.bits == 64,
            columns=counts,
            steps=tuple(listed),
            keep=new[keep],
            silent=new[silent],
            reals=tuple(new[i] for i in reals),
            integers=tuple(new[i] for i in integers),
            table=self._table_words,
            **fields,
        )
        return program, read, np.array(pool, self._word)
