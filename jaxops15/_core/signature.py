"""Signatures: how a kernel's dimensions relate, which is all that vmap and sharding need."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

# A batch dimension's position, or a core dimension's letter.
Label = int | str
# A size may be symbolic, under jax.export.
Shape = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Call:
    """The static part of a kernel call.

    Attributes:
        dtype: Of the result.
        weak_type: Of the result.
        sum_axes: Batch dimensions that the kernel sums over. They remain, with size one.
        attributes: Name-value pairs, for the handler and the reference.
    """

    dtype: np.dtype
    weak_type: bool = False
    sum_axes: tuple[int, ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()

    def but(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)


class Signature:
    """Core dimensions in the notation of generalised ufuncs, such as "nd,md->nm".

    Dimensions ahead of the core are batch dimensions. All operands have equally many, and those of
    size one broadcast without a copy.

    Args:
        text: One letter per core dimension.
        splittable: The letters that devices may share out, the most useful first. One that the
            result lacks must be a dimension that the kernel *sums* over. All other dimensions are
            gathered, which is right for any kind of reduction.
    """

    def __init__(self, text: str, splittable: str = "") -> None:
        operands, self.result = text.split("->")
        self.operands = operands.split(",")
        self.splittable = splittable

    def batch_rank(self, operands: Sequence[Any]) -> int:
        return np.ndim(operands[0]) - len(self.operands[0])

    def labels(self, operands: Sequence[Any]) -> list[tuple[Label, ...]]:
        """Of each operand's dimensions, and lastly of the result's."""
        batch = range(self.batch_rank(operands))
        return [(*batch, *core) for core in (*self.operands, self.result)]

    def sizes(self, operands: Sequence[Any]) -> dict[Label, Any]:
        sizes: dict[Label, Any] = {}
        for operand, labels in zip(operands, self.labels(operands)[:-1], strict=True):
            for label, size in zip(labels, np.shape(operand), strict=True):
                if sizes.get(label, 1) == 1:
                    sizes[label] = size
        return sizes

    def result_shape(self, operands: Sequence[Any], call: Call) -> Shape:
        sizes = self.sizes(operands)
        return tuple(1 if i in call.sum_axes else sizes[i] for i in self.labels(operands)[-1])

    def is_summed(self, label: Label, call: Call) -> bool:
        """Whether results for parts of a splittable dimension add up, rather than line up."""
        return label in call.sum_axes if isinstance(label, int) else label not in self.result
