"""How much scratch the pairwise CUDA kernels would like. Sizes may be symbolic."""

from collections.abc import Sequence
from typing import Any

from jaxops15._core.signature import Call


def for_distances(operands: Sequence[Any], call: Call) -> Any:
    return 0


def for_vjp(side: int, operands: Sequence[Any], call: Call) -> Any:
    return 0


def for_jvp(side: int, operands: Sequence[Any], call: Call) -> Any:
    return 0
