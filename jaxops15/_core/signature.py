"""Signatures: how a kernel's dimensions relate, which is all that vmap and sharding need."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops15._core.arguments import compute_dtype

# A batch dimension's position, or a core dimension's letter.
Label = int | str
Labels = tuple[Label, ...]

# The letter of the rows that a function of pairs reduces over.
POINTS = "m"


class Result(NamedTuple):
    labels: Labels
    shape: tuple[Any, ...]  # Under jax.export, a size may be symbolic.
    dtype: np.dtype

    def sums_over(self, label: Label) -> bool:
        """Whether the results for several parts of a dimension add up, rather than line up."""
        return label not in self.labels or self.shape[self.labels.index(label)] == 1


class Fold(NamedTuple):
    """A core dimension that can take in a batch, if only the operands that have it have the batch.

    Attributes:
        leader: The position of the operand that must have the batch, and so is never copied.
        unaffected: The letter of arrays that depend on no operand which has this dimension.
        unless: An attribute with which a call needs that dimension to stay in its order.
    """

    letter: str
    leader: int
    unaffected: str = ""
    unless: str = ""


@dataclasses.dataclass(frozen=True)
class Call:
    """The static part of a kernel call.

    Attributes:
        dtype: Of the floating results.
        weak_type: Likewise.
        sum_axes: Batch dimensions that the kernel sums over. They remain, with size one.
        attributes: Name-value pairs, for the handler and the reference.
        x64: Whether `jax_enable_x64` was set when the call was traced.
    """

    dtype: np.dtype
    weak_type: bool = False
    sum_axes: tuple[int, ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()
    x64: bool = dataclasses.field(default_factory=lambda: jax.enable_x64.value)

    @property
    def index_dtype(self) -> np.dtype:
        return np.dtype(np.int64 if self.x64 else np.int32)

    @property
    def needs_x64(self) -> bool:
        """For all that is traced on the call's behalf, perhaps after the user's scope has ended.

        Without x64, JAX would round the constants in a formula for explicit float64 arrays.
        """
        return self.x64 or np.dtype(self.dtype).itemsize == 8

    def but(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)

    def with_attributes(self, **changes: Any) -> "Call":
        return self.but(attributes=tuple((dict(self.attributes) | changes).items()))

    def without(self, *names: str) -> "Call":
        return self.but(attributes=tuple(a for a in self.attributes if a[0] not in names))

    def unrounded(self) -> "Call":
        """The same call, with its results left in the compute dtype."""
        return self.but(dtype=compute_dtype(self.dtype))


class Merging(NamedTuple):
    """How a kernel's results for all the points follow from those for each device's share of them.

    The kernel sees a share as if it were all the points. So indices are converted on their way in
    and out, and those of points that it does not see become the number of those that it does.

    Attributes:
        indices: The core dimensions of the operands that hold indices of points.
        merge: `merge(first, second, call, m)` of two shares' results, in any order. Without it,
            they add up.
        of_share: `of_share(evaluate, operands, call, m)`, if a share of m points needs more than
            `evaluate(operands, call)`.
    """

    indices: str | None = None
    merge: Callable[[list[Any], list[Any], Call, Any], list[Any]] | None = None
    of_share: Callable[..., list[Any]] = lambda evaluate, operands, call, _: evaluate(
        operands, call
    )


class Signature:
    """Core dimensions in the notation of generalised ufuncs, such as "nd,md->nm".

    Dimensions ahead of the core are batch dimensions. All operands have equally many, and those of
    size one broadcast without a copy. A letter that no operand has is the call's attribute of that
    name, or is `derived`. A call may leave out operands from the end, if its handler allows that.

    Args:
        text: One letter per core dimension.
        splittable: The letters that devices may share out, the most useful first. One that the
            results lack must be a dimension that the kernel *sums* over. All other dimensions are
            gathered, which is right for any kind of reduction.
        indices: The positions of results that are indices, and so have JAX's default integer type.
        int32: The positions of results that have that type.
        derived: From the other sizes and the attributes, by name, to more sizes.
        folds: Where a batch may go, the most useful first; see folding.py.
        in_place: How many of the first results overwrite the first operands. It is for the state of
            a loop alone, since XLA copies such an operand if it is needed afterwards.
        announces: An attribute by which the handler tells these operands from those that earlier
            releases saved for the same target.
        merging: With it, explicit mesh axes may split the points, even those that split the rows
            of the other side too; see split_points.py.
    """

    def __init__(
        self,
        text: str,
        splittable: str = "",
        indices: tuple[int, ...] = (),
        derived: Callable[[dict], dict] = dict,
        folds: Sequence[Fold] = (),
        int32: tuple[int, ...] = (),
        in_place: int = 0,
        announces: str = "",
        merging: Merging | None = None,
    ) -> None:
        self.operands, self.results = (side.split(",") for side in text.split("->"))
        self.splittable = splittable
        self.indices, self.int32 = indices, int32
        self.derived = derived
        self.folds = folds
        self.in_place = in_place
        self.announces = announces
        self.merging = merging

    def taking(self, *operands: str) -> "Signature":
        """The same with other operands."""
        other = copy.copy(self)
        other.operands = [*operands]
        return other

    def batch_rank(self, operands: Sequence[Any]) -> int:
        return np.ndim(operands[0]) - len(self.operands[0])

    def operand_labels(self, operands: Sequence[Any]) -> list[Labels]:
        return [
            (*range(self.batch_rank(operands)), *core) for core in self.operands[: len(operands)]
        ]

    def sizes(self, operands: Sequence[Any]) -> dict[Label, Any]:
        sizes: dict[Label, Any] = {}
        for operand, labels in zip(operands, self.operand_labels(operands), strict=True):
            for label, size in zip(labels, np.shape(operand), strict=True):
                if sizes.get(label, 1) == 1:
                    sizes[label] = size
        return sizes

    def result_types(self, operands: Sequence[Any], call: Call) -> list[Result]:
        sizes = dict(call.attributes) | self.sizes(operands) | dict.fromkeys(call.sum_axes, 1)
        sizes |= self.derived(sizes)
        results = []
        for i, core in enumerate(self.results):
            labels = (*range(self.batch_rank(operands)), *core)
            dtype = call.index_dtype if i in self.indices else call.dtype
            dtype = np.dtype(np.int32) if i in self.int32 else dtype
            results.append(Result(labels, tuple(sizes[label] for label in labels), dtype))
        return results

    def pack(self, results: Iterable[Any]) -> Any:
        """As kernels return them: a lone result as it is, and several in a list."""
        listed = list(results)
        return listed if len(listed) > 1 else listed[0]
