"""From a jaxpr to a program of scalar steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops15._jit import interpreter, lanes, steps, tables
from jaxops15._jit.builder import Builder, TooLarge, Unsupported
from jaxops15._jit.deposits import Deposits
from jaxops15._jit.scalars import kind_of
from jaxops15._jit.tables import Table


class Translation(NamedTuple):
    """A program, and what to give it.

    Attributes:
        columns: For each of its inputs, the elements that it reads of that input's arguments, which
            are flattened and joined.
        constants: The words that follow the parameters.
        tables: What follows those: whole arguments, by position, and constant arrays.
        deposited: For each value, whether it is in the array of deposits and not among the sums.
    """

    program: steps.Program
    columns: dict[str, list[int]]
    constants: np.ndarray
    tables: list[int | np.ndarray]
    deposited: list[bool]


class Request(NamedTuple):
    """What is to be translated.

    Attributes:
        jaxpr: For each value, it gives whether that counts, whether it is silent, and the value.
        inputs: Where its arguments come from. It must not read one whose input is None.
        totals: For each value, whether only its sum over all the rows is wanted.
        platform: As JAX names it.
        is_cuda: Whether the code is CUDA's, which the tests also run on a CPU.
    """

    jaxpr: Any
    inputs: Sequence[str | None]
    totals: Sequence[bool]
    reducer: str
    platform: str
    is_cuda: bool


def translate(request: Request) -> Translation:
    """Raises Unsupported."""
    try:
        return _translate(Builder(False, request.platform), request)
    except lanes.TooNarrow:
        return _translate(Builder(True, request.platform), request)


def _translate(b: Builder, request: Request) -> Translation:
    found = interpreter.run(b, request.jaxpr, *_arguments(b, request))
    flags = [
        tuple(int(interpreter.dense(b, a)) for a in both)
        for both in zip(found[::3], found[1::3], strict=True)
    ]
    (keep, silent), differ = flags[0], len({*flags}) > 1
    if differ:
        keep, silent = b.constant("t", True), b.constant("t", False)

    def masked(kind: str, own: tuple[int, ...], value: int) -> int:
        """Where the values' flags differ, the loop cannot apply them."""
        if not differ:
            return value
        counts = own[0]
        if kind == "r":
            finite = b.step("lt", b.step("abs", value), b.constant("r", np.inf))
            counts = b.step("and", counts, b.step("or", b.step("not", own[1]), finite))
        return b.step(f"select_{kind}", counts, value, b.constant(kind, 0))

    values: dict[str, list[int]] = {"r": [], "i": []}
    places, terms, deposited, size = [], [], [], 0
    for aval, value, own, is_total in zip(
        request.jaxpr.out_avals[2::3], found[2::3], flags, request.totals, strict=True
    ):
        # A GPU could add to one place from many threads only in no fixed order.
        may_deposit = is_total and not request.is_cuda and isinstance(value, Deposits)
        deposited.append(may_deposit and any(place not in b.known for place, _ in value.terms))
        if deposited[-1]:
            places += [b.step("plus", place, b.constant("i", size)) for place, _ in value.terms]
            terms += [masked("r", own, term) for _, term in value.terms]
            size += aval.size
            continue
        if aval.size > steps.MOST_VALUES:
            raise TooLarge(f"it has a value of shape {aval.shape}")
        kind, array = _for_reducer(b, request.reducer, aval.dtype, interpreter.dense(b, value))
        values[kind] += [masked(kind, own, i) for i in array.ravel().tolist()]
    lists = values["r"] + terms, values["i"] + places
    finished = b.finish(request.reducer, keep, silent, *lists, len(terms), size)
    return Translation(*finished, [source.given for source in b.tables], deposited)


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
