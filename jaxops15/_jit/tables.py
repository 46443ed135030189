"""A large array that all pairs share stays in memory, so that indexing it takes constant time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxops15._jit import lanes, scalars, steps
from jaxops15._jit.builder import Builder, TooLarge

# Of a smaller array, comparing the index with each place is as fast.
LEAST_SIZE = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """The whole of such an array.

    Attributes:
        given: Its position among the formula's arguments, or its values if they are constants.
        element: Gives the step for a flat place that is known.
        memory: A byte for each element. They are never touched: only their addresses count.
    """

    given: int | np.ndarray
    dtype: np.dtype
    element: Callable[[int], int]
    memory: np.ndarray


@dataclasses.dataclass(frozen=True)
class Table:
    """Some of a source's elements.

    Attributes:
        view: Of the source's memory. So NumPy works out what slices and transpositions do.
        moved: The step that is added to all its places, if any.
    """

    source: Source
    view: np.ndarray
    moved: int | None = None

    @staticmethod
    def of(given: int | np.ndarray, type_: Any, element: Callable[[int], int]) -> "Table":
        memory = np.empty(type_.size, np.uint8)
        return Table(Source(given, type_.dtype, element, memory), memory.reshape(type_.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def ndim(self) -> int:
        return self.view.ndim

    def __getitem__(self, index: Any) -> "Table":
        return dataclasses.replace(self, view=self.view[index])

    def viewed(self, function: Callable[[np.ndarray], np.ndarray]) -> "Table | None":
        """With its elements moved, unless that takes a copy."""
        view = function(self.view)
        is_view = np.may_share_memory(view, self.source.memory)
        return dataclasses.replace(self, view=view) if is_view else None

    def window(self, b: Builder, starts: Sequence[int], sizes: Sequence[int]) -> "Table":
        """The slice from these starts, which are clamped."""
        moved, slices = self.moved, []
        for start, size, extent, stride in zip(
            starts, sizes, self.shape, self.view.strides, strict=True
        ):
            start = clamped(b, start, extent - size)
            first = b.known.get(start, 0)
            slices.append(slice(first, first + size))
            if start not in b.known:
                offset = b.step("times", start, b.constant("i", stride))
                moved = offset if moved is None else b.step("plus", moved, offset)
        index: Any = *slices, ...  # The ellipsis keeps a single element an array.
        return Table(self.source, self.view[index], moved)

    def elements(self, b: Builder) -> np.ndarray:
        if self.view.size > steps.MOST_STEPS:
            raise TooLarge(f"it computes with a whole array of shape {self.shape}")
        first = self.view.ctypes.data - self.source.memory.ctypes.data
        places = first + np.tensordot(self.view.strides, np.indices(self.shape), 1).astype(np.int64)
        if self.moved is None:
            return b.map(self.source.element, places)
        start = b.start_of(self.source, self.source.memory.size)
        places = b.map(lambda place: b.constant("i", start + place), places)
        return from_words(
            b, self.source.dtype, b.each("lookup", b.each("plus", self.moved, places))
        )


def clamped(b: Builder, index: int, last: int) -> int:
    if last == 0:
        return b.constant("i", 0)
    return scalars.SCALAR["clamp"](b, np.int64, b.constant("i", 0), index, b.constant("i", last))


def from_words(b: Builder, dtype: Any, words: Any) -> np.ndarray:
    """An input's words, as values of their own type."""
    if (kind := scalars.kind_of(dtype)) != "r":
        words = b.each("bits", words)
    values = b.each("ine", words, b.constant("i", 0)) if kind == "t" else np.asarray(words)
    lanes.require_room(b, dtype, values)
    return values
