"""From a jaxpr to a program of scalar steps."""

import enum
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops15._jit import interpreter, lanes, steps, tables
from jaxops15._jit.builder import Builder, TooLarge, Unsupported
from jaxops15._jit.deposits import Deposits
from jaxops15._jit.scalars import kind_of
from jaxops15._jit.tables import Table


class Place(enum.Enum):
    """Where an output's results are. Those of one place follow each other, in their order."""

    OWN = "with the own rows"
    OTHER = "with the other rows"
    DEPOSITS = "at the start of the array that all pairs add to"
    TOTALS = "at its end"


class Output(NamedTuple):
    """What a pair adds to one of the results.

    Attributes:
        own: The numbers of the terms whose sum goes to its own row. `other` likewise.
        is_total: Whether only the sum over all the rows is wanted.
    """

    own: tuple[int, ...]
    other: tuple[int, ...]
    is_total: bool = False


class Translation(NamedTuple):
    """A program, and what to give it.

    Attributes:
        columns: For each of its inputs, the elements that it reads of that input's arguments, which
            are flattened and joined.
        constants: The words that follow the parameters.
        tables: What follows those: whole arguments, by position, and constant arrays.
        places: Of each output's results.
    """

    program: steps.Program
    columns: dict[str, list[int]]
    constants: np.ndarray
    tables: list[int | np.ndarray]
    places: list[Place]


class Request(NamedTuple):
    """What is to be translated.

    Attributes:
        jaxpr: For each term, it gives whether that counts, whether it is silent, and its value.
        inputs: Where its arguments come from. It must not read one whose input is None.
        mutual: As in a Program.
        platform: As JAX names it.
        is_cuda: Whether the code is CUDA's, which the tests also run on a CPU.
    """

    jaxpr: Any
    inputs: Sequence[str | None]
    outputs: Sequence[Output]
    reducer: str
    mutual: bool
    platform: str
    is_cuda: bool


def translate(request: Request) -> Translation:
    """Raises Unsupported."""
    try:
        return _translate(Builder(False, request.platform), request)
    except lanes.TooNarrow:
        return _translate(Builder(True, request.platform), request)


class _Terms:
    """The jaxpr's values. The loop applies the flags that they all share, and steps the others."""

    def __init__(self, b: Builder, request: Request) -> None:
        self._b, self._reducer = b, request.reducer
        found = interpreter.run(b, request.jaxpr, *_arguments(b, request))
        self._counts, self._silent = (
            [int(interpreter.dense(b, a)) for a in found[i::3]] for i in (0, 1)
        )
        self.values, self.types = found[2::3], request.jaxpr.out_avals[2::3]
        used = [i for output in request.outputs for i in (*output.own, *output.other)]
        keeps, silences = ({flags[i] for i in used} for flags in (self._counts, self._silent))
        adds = any(o.is_total * len(o.other) + len(o.own) > 1 for o in request.outputs)
        self.keep = keeps.pop() if len(keeps) == 1 else b.constant("t", True)
        self.silent = silences.pop() if len(silences) == 1 and not adds else b.constant("t", False)

    def masked(self, term: int, kind: str, value: int) -> int:
        b = self._b
        if kind == "r" and self._silent[term] != self.silent:
            value = b.step("muted", self._silent[term], value)
        if self._counts[term] != self.keep:
            value = b.step(f"select_{kind}", self._counts[term], value, b.constant(kind, 0))
        return value

    def total(self, terms: Sequence[int]) -> tuple[str, list[int]]:
        """The kind of their sum, and its elements."""
        b, type_ = self._b, self.types[terms[0]]
        if type_.size > steps.MOST_VALUES:
            raise TooLarge(f"it has a value of shape {type_.shape}")
        dense = (interpreter.dense(b, self.values[i]) for i in terms)
        kinds, arrays = zip(
            *(_for_reducer(b, self._reducer, type_.dtype, a) for a in dense), strict=True
        )
        add = functools.partial(self._added, kinds[0], terms)
        return kinds[0], b.map(add, *arrays).ravel().tolist()

    def _added(self, kind: str, terms: Sequence[int], first: int, *more: int) -> int:
        """The two rows of a pair mostly get opposite terms, which are then masked only once."""
        b = self._b
        if not more:
            return self.masked(terms[0], kind, first)
        total = b.constant(kind, 0)
        signed = [
            (b.steps[value][0] == "neg", term, value)
            for term, value in zip(terms, (first, *more), strict=True)
        ]
        for is_negated, term, value in sorted(signed):
            size = self.masked(term, kind, b.steps[value][1] if is_negated else value)
            total = b.step("plus" if kind == "i" else "sub" if is_negated else "add", total, size)
        return total


def _translate(b: Builder, request: Request) -> Translation:
    terms, within = _Terms(b, request), "shift" in request.inputs
    reals: dict[Place, list[int]] = {
        place: [] for place in (Place.OWN, Place.OTHER, Place.TOTALS, Place.DEPOSITS)
    }
    integers: dict[Place, list[int]] = {place: [] for place in reals}
    places, deposited = [], 0
    for output in request.outputs:
        all_terms = [*output.own, *output.other]
        # A GPU could add to one place from many threads only in no fixed order.
        is_shared = output.is_total and not request.is_cuda
        if is_shared and _are_sparse(b, [terms.values[i] for i in all_terms]):
            places.append(Place.DEPOSITS)
            for i in all_terms:
                for place, value in terms.values[i].terms:
                    integers[Place.DEPOSITS].append(
                        b.step("plus", place, b.constant("i", deposited))
                    )
                    reals[Place.DEPOSITS].append(terms.masked(i, "r", value))
            deposited += terms.types[all_terms[0]].size
            continue
        sums = (
            {Place.TOTALS: all_terms}
            if is_shared and within
            else {Place.OWN: [*output.own], Place.OTHER: [*output.other]}
        )
        places.append(next(place for place, own in sums.items() if own))
        for where, own in sums.items():
            if own:
                kind, elements = terms.total(own)
                (reals if kind == "r" else integers)[where] += elements
    finished = b.finish(
        terms.keep,
        terms.silent,
        *([*itertools.chain(*lists.values())] for lists in (reals, integers)),
        reducer=request.reducer,
        deposits=len(reals[Place.DEPOSITS]),
        deposited=deposited,
        totals=len(reals[Place.TOTALS]),
        for_other=(len(reals[Place.OTHER]), len(integers[Place.OTHER])),
        mutual=request.mutual,
    )
    return Translation(*finished, [source.given for source in b.tables], places)


def _are_sparse(b: Builder, values: Sequence[Any]) -> bool:
    """Whether they are zero but for a few terms, at places that the pair decides."""
    if not all(isinstance(value, Deposits) for value in values):
        return False
    return any(place not in b.known for value in values for place, _ in value.terms)


def _arguments(b: Builder, request: Request) -> list[interpreter.Value]:
    used = dict.fromkeys(steps.INPUTS, 0)

    def argument(position: int, source: str | None, aval: Any) -> interpreter.Value:
        if source is None:
            return np.empty(0, np.int64)
        if not all(isinstance(size, int) for size in aval.shape):
            raise Unsupported(f"a row has the symbolic shape {aval.shape}")
        first, used[source] = used[source], used[source] + aval.size

        def elements(places: Any) -> np.ndarray:
            return tables.from_words(b, aval.dtype, b.each(source, first + places))

        if source == "parameter" and aval.size >= tables.LEAST_SIZE:
            return Table.of(position, aval, lambda place: int(elements(place)))
        if aval.size > steps.MOST_STEPS:
            raise TooLarge(f"it takes an array of shape {aval.shape}")
        return elements(np.arange(aval.size).reshape(aval.shape))

    return [*map(argument, range(len(request.inputs)), request.inputs, request.jaxpr.in_avals)]


def _for_reducer(b: Builder, reducer: str, dtype: Any, array: np.ndarray) -> tuple[str, np.ndarray]:
    """A value's kind and its steps."""
    if (kind := kind_of(dtype)) == "i" and reducer != "sum":
        if dtype.itemsize == 8:  # Integers are ordered as reals, which must hold them.
            raise Unsupported("it orders 64-bit integers")
        lanes.require_room(b, np.float64, array)
        return "r", b.each("to_real", array)
    if kind == "i" and b.bits == 32 and dtype.itemsize == 8:
        raise lanes.TooNarrow  # A constant that fits may have a sum that does not.
    return kind, array
