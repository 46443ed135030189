"""Custom calls as a handler sees them, and a valid one for every kernel.

Its shapes come from the kernel's signature, and its attributes and dtypes from its saved program.
"""

import copy
import dataclasses
import functools
import pathlib
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jaxops15._core.kernel import KERNELS
from jaxops15._core.native import target
from jaxops15._core.signature import Call, Signature

# No two that could be mistaken for each other are equal, and none is a multiple of a vector.
SIZES = {"n": 5, "m": 7, "d": 3, "i": 6, "r": 4}

_SAVED = pathlib.Path(__file__).parents[1] / "tests" / "saved"
_DTYPES = {"i1": "bool", "i32": "int32"}  # Any other is the call's floating type.
_SEARCHES = "tree_neighbours", "tree_pairs", "tree_neighbours_v2", "tree_pairs_v2"
_SUMMARIES = "pair_histogram", "radius_components", "farthest_points"
_PLACEHOLDERS = {
    "kernel_sum_vjp_v": (6, 7),
    "kernel_sum_jvp": (5,),
    "kernel_sum_hvp_x": (6,),
    "kernel_sum_hvp_y": (6,),
}

# Every handler. The first kernel sums have no kernel any more, but saved programs call them.
HANDLED: dict[str, Any] = KERNELS | {
    name: types.SimpleNamespace(
        name=name,
        signature=Signature(text, derived=lambda _: {"c": 3, "s": 2}),
        cuda_scratch=lambda *_: 1 << 16,
    )
    for name, text in {
        "kernel_sum": "ne,mf,ud->nc,ns",
        "kernel_sum_vjp_x": "nc,ne,mf,nc,ns,ud->ne",
        "kernel_sum_vjp_y": "nc,ne,mf,nc,ns,ud->mf",
        "kernel_sum_vjp_w": "nc,ne,mf,nc,ns,ud->nd",
    }.items()
}
# Nor have the first searches.
_FIRST_SPACE = "nd,u,dd,d,md,m,lfd,lt,n"
for _name, _operands in zip(_SEARCHES, ("nd,md", "o,nd,md"), strict=False):
    HANDLED[_name] = copy.copy(KERNELS[f"{_name}_v2"])
    _signature = HANDLED[_name].signature.taking(*f"{_FIRST_SPACE},{_operands}".split(","))
    _signature.announces = ""
    HANDLED[_name].name, HANDLED[_name].signature = _name, _signature


@dataclasses.dataclass(frozen=True)
class RawCall:
    operands: tuple[ShapeDtypeStruct, ...]
    results: tuple[ShapeDtypeStruct, ...]
    attributes: dict[str, Any]
    placeholders: tuple[int, ...] = ()  # The operands that are not read.
    patterns: dict[int, Any] = dataclasses.field(default_factory=dict)  # Repeated through operands.
    in_place: int = 0

    def but(self, **changes: Any) -> "RawCall":
        return dataclasses.replace(self, **changes)

    def arguments(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Floats are in every kernel's domain. As indices, integers are often out of range."""

        def draw(a: ShapeDtypeStruct) -> np.ndarray:
            if jnp.issubdtype(a.dtype, jnp.inexact):
                return rng.uniform(0.1, 0.9, a.shape)
            return rng.integers(-3, 12, a.shape)

        drawn = (
            np.resize(self.patterns[i], a.shape) if i in self.patterns else draw(a)
            for i, a in enumerate(self.operands)
        )
        return [
            np.asarray(values).astype(a.dtype)
            for values, a in zip(drawn, self.operands, strict=True)
        ]

    def run(self, target: str, arguments: list[np.ndarray]) -> list[np.ndarray]:
        with jax.enable_x64():
            return [np.asarray(a) for a in self.bound(target)(*arguments)]

    def bound(self, target: str) -> Callable[..., Any]:
        both = zip(self.operands[: self.in_place], self.results, strict=False)
        aliases = {i: i for i, (operand, result) in enumerate(both) if operand == result}
        call = jax.ffi.ffi_call(target, self.results, input_output_aliases=aliases)
        return functools.partial(call, **self.attributes)


class _SavedCall(NamedTuple):
    attributes: dict[str, Any]
    operands: list[str]  # Element types, as MLIR names them.
    results: list[str]

    @classmethod
    def parse(cls, line: str) -> "_SavedCall":
        attributes = {}
        for key, text, number, kind in re.findall(r'(\w+) = (?:"(\w*)"|(\S+) : ([if])64)', line):
            attributes[key] = np.dtype(f"{kind}8").type(number) if kind else text
        sides = line.rpartition(" : (")[2].split(" -> ")
        operands, results = (re.findall(r"([a-z]+\d+)>", s.replace("x", " ")) for s in sides)
        shapes = len(results) * ("indices_of_shape_operands" in line)
        return cls(attributes, operands[: len(operands) - shapes], results)


@functools.cache
def _saved_call(name: str) -> _SavedCall:
    """The first Euclidean one, or else the first, with the operands of the longest."""
    is_extended = HANDLED[name].signature.announces and name not in (*_SUMMARIES, "knn_of_raw")
    file = f"{target('tree_pairs_v2')}.choices" if is_extended else target(name)
    with np.load(_SAVED / f"{file}.npz") as saved:
        lines = jax.export.deserialize(bytearray(saved["program"])).mlir_module().splitlines()
    calls = [_SavedCall.parse(line) for line in lines if f"@{target(name)}(" in line]
    calls = [c for c in calls if "by_columns" not in c.attributes] or calls
    for call in calls:  # Random spans or columns would have no defined result.
        for attribute in "spans", "by_columns", "mutual":
            call.attributes.pop(attribute, None)
    first = min(calls, key=lambda c: c.attributes.get("metric", "euclidean") != "euclidean")
    return first._replace(operands=max((c.operands for c in calls), key=len))


def valid_call(
    kernel: Any,
    /,
    dtype: Any = "float32",
    sizes: dict[str, int] = SIZES,
    batch: tuple[int, ...] = (2,),
    sum_axes: tuple[int, ...] = (),
    weighted: bool = False,
    **changes: Any,
) -> RawCall:
    """Without a GPU's scratch. `changes` are to the attributes."""
    name, signature = kernel.name, kernel.signature
    saved = _saved_call(name)
    # A handler takes sizes from its results, and a mean reads more operands than a sum does.
    unread = {"real_words", "measured", "has_box", *"".join(signature.results)}
    attributes = {k: v for k, v in saved.attributes.items() if k not in unread}
    attributes |= {"k": np.int64(2)} if name == "top_k" else {}
    if "moving" in attributes:  # All but the weights' tangent are read.
        attributes["moving"] = "g" * ("hvp" in name) + "xysbv"
    attributes |= ({"reduction": "mean"} if "reduction" in attributes else {}) | changes

    sizes = SIZES | sizes | ({"n": 1, "m": 1} if name == "paired" else {})
    sizes = sizes | {"u": 1, "e": sizes["d"] + 1, "f": sizes["d"] + 4}
    sizes |= {"t": sizes["n"] * (sizes["n"] - 1) // 2, "c": 3, "s": 2, "g": 2}
    sizes |= {"x": 1 if name == "knn" else 2}
    patterns: dict[int, Any] = (
        {1: True, 2: 0} if name == "tree" else {}
    )  # It stores absent rows as NaN.
    # A result is defined only if the boxes hold the rows, and offsets are true.
    if name in (*_SEARCHES, *_SUMMARIES, "tree_stretch"):
        sizes |= {"l": -(-sizes["m"] // 8), "f": 4, "t": 2, "o": sizes["n"] + 1}
        patterns = {3: 1, 6: np.repeat([0, 1], max(sizes["d"], 1))}
        patterns |= {8: 0, 9: 0, 11: 1} if signature.announces else {}
        patterns |= {signature.operands.index("o"): 0} if "pairs" in name else {}
    if name in _SUMMARIES:  # Two of them take the queries for the points, and need every index.
        sizes |= {"n": sizes["m"], "o": sizes["m"], "b": 3, "e": 4}
        patterns[5] = np.arange(max(sizes["m"], 1))
    if name in ("knn_of_raw", "rounded_rows"):
        sizes |= {"w": -(-sizes["d"] // 4), "s": 3, "x": 1}
    if name == "dense_histogram":
        sizes |= {"o": sizes["n"], "t": 2, "b": 3, "e": 4}
    if name == "tree_stretch":  # Its batch is a core dimension, and its first query fills it.
        batch, sizes = (), sizes | {"b": 3}
        attributes["window"] = np.int64(1)
        patterns |= {1: 9, 3: 0, 5: np.arange(max(sizes["m"], 1)), 12: 0, 13: sizes["m"], 14: 0}
    if name.startswith("block_"):  # A GPU needs sorted rows.
        sizes |= {"b": sizes["m"], "c": sizes["d"], "e": sizes["d"]}
        patterns = {signature.in_place + 1: np.arange(max(sizes["m"], 1)) // 2 - 1}

    dtypes = [*(_DTYPES.get(kind, dtype) for kind in saved.operands), dtype]  # Weights may follow.
    weighted = weighted or name in ("kernel_sum_vjp_w", "rounded_rows")
    operands = tuple(
        ShapeDtypeStruct(
            (*batch, *(sizes[letter] for letter in core)),
            jnp.dtype(dtypes[i]),
        )
        for i, core in enumerate(signature.operands)
        if weighted or (i + 1, core) != (len(signature.operands), "ud")
    )
    # It is that of the first result, unless that holds words, or the operand's own elements.
    result_dtype = jnp.dtype(_DTYPES.get(saved.results[name in ("top_k", "rounded_rows")], dtype))
    sizing = {"k": 2, "s": sizes["d"], "real_words": jnp.dtype(dtype).itemsize // 4}
    call = Call(result_dtype, sum_axes=sum_axes, attributes=(*sizing.items(), *attributes.items()))
    results = (ShapeDtypeStruct(r.shape, r.dtype) for r in signature.result_types(operands, call))
    return RawCall(
        operands,
        tuple(results),
        attributes,
        _PLACEHOLDERS.get(name, ()),
        patterns,
        signature.in_place,
    )
