"""Saves a small exported program for each row kernel that tests/saved has none for yet."""

import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export

import jaxops15
from jaxops15._core.kernel import KERNELS
from jaxops15._core.native import target
from jaxops15._rows.kernel import call_of

FOLDER = pathlib.Path(__file__).parent.parent / "tests" / "saved"
SIZES = {"b": 2, "r": 3, "m": 2, "n": 37, "i": 3}

_ORDERS = [{"stable": True, "descending": False}, {"stable": False, "descending": True}]
# The dtype of each kernel's call, and its attributes in each way that they can be set.
CALLS: dict[str, tuple[str, list[dict[str, Any]]]] = {
    "sort": ("float32", _ORDERS),
    "argsort": ("int32", _ORDERS),
    "sort_key_val": ("float32", [{"stable": True}]),
    "top_k": ("int32", [{"k": 1}, {"k": 5}]),
    "argmax": ("int32", [{}]),
    "argmin": ("int32", [{}]),
    "cumsum": ("float32", [{"reverse": False}, {"reverse": True}]),
    "mean_var": ("float32", [{"ddof": 0.0}, {"ddof": 1.5}]),
}


def program_of(name: str, run: Callable[..., Any]) -> Callable[..., Array]:
    dtype, ways = CALLS[name]

    def program(*operands: Array) -> Array:
        results = jax.tree.leaves([run(*operands, call=call_of(dtype, **way)) for way in ways])
        return jnp.concatenate([result.ravel().astype("float32") for result in results])

    return program


def main() -> None:
    rng = np.random.default_rng(0)
    for name in CALLS:
        kernel, path = KERNELS[name], FOLDER / f"{target(name)}.npz"
        if path.exists():
            continue
        dimensions = ["b" + core for core in kernel.signature.operands]
        args = [rng.uniform(0.1, 0.9, [SIZES[i] for i in d]).astype("float32") for d in dimensions]
        symbols = [", ".join(d).replace("n", "n + 4") for d in dimensions]  # top_k needs n >= k.
        program = export.export(
            jax.jit(program_of(name, kernel)),
            platforms=("cpu", "cuda"),
            disabled_checks=jaxops15.export_checks(),
        )(*export.symbolic_args_specs(args, symbols))
        expected = program_of(name, kernel.reference)(*args)
        np.savez_compressed(path, *args, expected=expected, program=np.array(program.serialize()))
        print(f"saved {path.name}")


if __name__ == "__main__":
    # Otherwise the programs would record the paths of the files that made them.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    main()
