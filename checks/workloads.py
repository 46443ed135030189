"""Every public function at any size. The calls are the rows of tests/table.py."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from table import EVERY_KERNEL, ROWS
from table_row import Op, with_derivatives


@dataclasses.dataclass(frozen=True)
class Layout:
    """Sizes that depend on a number n, so that the work is proportional to `n ** power`.

    Attributes:
        growing: The letters of the dimensions that have size n.
        fixed: The sizes of others, by letter.
        small: An n that is quick, and yet enough for several threads.
        large: An n like the benchmark's.
    """

    name: str
    growing: str
    fixed: dict[str, int]
    small: int
    large: int
    power: int = 1


MATRIX = Layout("matrix", "n", {"k": 512, "d": 512}, 256, 2**14)
ONE_ROW = Layout("one row", "d", {"n": 1}, 2**18, 2**23)
LONG_ROWS = Layout("long rows", "d", {"n": 8, "m": 8}, 10**4, 10**5)
FEW_QUERIES = Layout("few queries", "m", {"n": 4, "d": 32}, 20_000, 10**6)
EMBEDDINGS = Layout("embeddings", "m", {"n": 200, "k": 48}, 10_000, 200_000)
WIDE_PAIRS = Layout("128 features", "nm", {"d": 128}, 300, 2048, power=2)
NARROW_PAIRS = Layout("3 features", "nm", {"d": 3, "k": 2}, 500, 8192, power=2)
NEAR_PAIRS = Layout("near pairs", "nm", {}, 1000, 50_000)

# By function. Any other gets a matrix, or near pairs if its rows are positions.
_LAYOUTS = {
    "cdist": [WIDE_PAIRS, FEW_QUERIES, LONG_ROWS],
    "pair_histogram of all pairs": [NARROW_PAIRS],
    "knn": [WIDE_PAIRS, FEW_QUERIES],
    "build_index": [EMBEDDINGS],
    **{name: [WIDE_PAIRS] for name in ("pdist", "squareform")},
    **{name: [NARROW_PAIRS] for name in ("kernel_logsumexp", "kernel_matmul", "pair_reduce")},
    **{name: [ONE_ROW] for name in ("sort", "top_k", "argmax", "cumsum", "mean_var", "median")},
}


@dataclasses.dataclass(frozen=True)
class Workload:
    op: Op
    layout: Layout

    @property
    def name(self) -> str:
        return f"{self.op.name}, {self.layout.name}"

    @functools.cached_property
    def jitted(self) -> Callable[..., Any]:
        """A sort's derivatives are XLA's work. Only kernel sums have kernels of second order."""
        if self.op in ROWS or self.op.joins:
            return jax.jit(self.op.call)
        return jax.jit(with_derivatives(self.op.function, 1 + (self.op.name == "kernel_matmul")))

    def arguments(self, n: int) -> tuple[jax.Array, ...]:
        sizes = self.layout.fixed | dict.fromkeys(self.layout.growing, n)
        return jax.block_until_ready(self.op.arguments(np.random.default_rng(0), **sizes))

    def tenfold(self, n: int) -> int:
        return round(n * 10 ** (1 / self.layout.power))


WORKLOADS = [
    Workload(op, layout)
    for op in EVERY_KERNEL
    for layout in _LAYOUTS.get(op.name, [NEAR_PAIRS if "n3" in op.dimensions else MATRIX])
]
