"""Custom calls as a handler sees them, and a valid one for every kernel, from its signature."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call

# No two that could be mistaken for each other are equal, and none is a multiple of a vector.
SIZES = {"n": 5, "m": 7, "d": 3, "i": 6, "r": 4}

_METRIC = {"metric": "euclidean", "p": np.float64(2)}
_ORDER = {"descending": np.int64(0), "stable": np.int64(1)}
# What signatures leave unsaid, by the start of a kernel's name. The first that fits counts.
_ATTRIBUTES: dict[Any, dict] = {
    ("cdist", "paired", "pdist", "knn"): _METRIC,
    "kernel_sum": {**_METRIC, "kernel": "exp", "reduction": "logsumexp"},
    "sort_key_val": {"stable": np.int64(1)},
    ("sort", "argsort"): _ORDER,
    "top_k": {"k": np.int64(2)},
    "cumsum": {"reverse": np.int64(0)},
    "mean_var": {"ddof": np.float64(0)},
    "": {},
}
_OPERAND_DTYPES = {("knn", 2): "bool", ("knn", 3): "int32"}
_FIND_INDICES = "argmax", "argmin", "argsort", "top_k"


@dataclasses.dataclass(frozen=True)
class RawCall:
    operands: tuple[ShapeDtypeStruct, ...]
    results: tuple[ShapeDtypeStruct, ...]
    attributes: dict[str, Any]

    def but(self, **changes: Any) -> "RawCall":
        return dataclasses.replace(self, **changes)

    def arguments(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Floats are in every kernel's domain. As indices, integers are often out of range."""

        def draw(a: ShapeDtypeStruct) -> np.ndarray:
            if jnp.issubdtype(a.dtype, jnp.inexact):
                return rng.uniform(0.1, 0.9, a.shape)
            return rng.integers(-3, 12, a.shape)

        return [np.asarray(draw(a)).astype(a.dtype) for a in self.operands]

    def run(self, target: str, arguments: list[np.ndarray]) -> list[np.ndarray]:
        with jax.enable_x64():
            results = jax.ffi.ffi_call(target, self.results)(*arguments, **self.attributes)
            return [np.asarray(a) for a in results]


def valid_call(
    kernel: Kernel,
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
    attributes = next(a for start, a in _ATTRIBUTES.items() if name.startswith(start)) | changes

    sizes = SIZES | sizes | ({"n": 1, "m": 1} if name == "paired" else {})
    values = 0 if attributes.get("reduction") == "logsumexp" else 3
    sizes = sizes | {"u": 1, "e": sizes["d"] + 1, "f": sizes["d"] + 1 + values}
    sizes |= {"t": sizes["n"] * (sizes["n"] - 1) // 2, "c": max(values, 1), "s": 2}

    weighted = weighted or name == "kernel_sum_vjp_w"
    operands = tuple(
        ShapeDtypeStruct(
            (*batch, *(sizes[letter] for letter in core)),
            jnp.dtype(_OPERAND_DTYPES.get((name, i), dtype)),
        )
        for i, core in enumerate(signature.operands)
        if weighted or core != "ud"
    )
    result_dtype = jnp.dtype("int32" if name in _FIND_INDICES else dtype)
    call = Call(result_dtype, sum_axes=sum_axes, attributes=(("k", 2), *attributes.items()))
    results = (ShapeDtypeStruct(r.shape, r.dtype) for r in signature.result_types(operands, call))
    return RawCall(operands, tuple(results), attributes)
