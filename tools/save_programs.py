"""Saves a small exported program for each target that tests/saved has none for yet.

Those files stand for the programs that users have stored, so they are never written again.
"""

import pathlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export

import jaxops15
from jaxops15._core.kernel import KERNELS, Kernel
from jaxops15._core.native import target
from jaxops15._core.signature import Call
from jaxops15._distance.metrics import METRICS

FOLDER = pathlib.Path(__file__).parent.parent / "tests" / "saved"
SIZES = {"b": 2, "k": 37, "n": 3, "m": 4, "d": 5}
FLOAT32 = np.dtype("float32")


def program_of(kernel: Kernel, run: Callable[..., Array]) -> Callable[..., Array]:
    """Calls the kernel in each way that its attributes and result shapes allow."""

    def maps(*operands: Array) -> Array:
        if kernel.name == "bce_mean":
            operands = (*operands[:-1], operands[-1][:1])
        calls = [Call(FLOAT32), Call(FLOAT32, sum_axes=(0,))]
        return jnp.concatenate([run(*operands, call=call) for call in calls])

    def pairwise(*operands: Array) -> Array:
        results = []
        for name, metric in METRICS.items():
            call = Call(
                FLOAT32, attributes=(("metric", name), ("p", 2.5 if name == "minkowski" else 2.0))
            )
            if kernel.name == "cdist":
                results.append(run(*operands, call=call))
            elif metric.slope:
                distances = KERNELS["cdist"].reference(*operands[1:3], call=call)
                results.append(run(*operands[:3], distances, call=call))
        return jnp.stack(results)

    return pairwise if kernel.signature.results[0] else maps


def main() -> None:
    rng = np.random.default_rng(0)
    FOLDER.mkdir(exist_ok=True)
    for name, kernel in KERNELS.items():
        path = FOLDER / f"{target(name)}.npz"
        if path.exists():
            continue
        dimensions = ["b" + (core or "k") for core in kernel.signature.operands]
        args = [rng.uniform(0.1, 0.9, [SIZES[i] for i in d]).astype(FLOAT32) for d in dimensions]
        program = export.export(
            jax.jit(program_of(kernel, kernel)),
            platforms=("cpu", "cuda"),
            disabled_checks=jaxops15.export_checks(),
        )(*export.symbolic_args_specs(args, [", ".join(d) for d in dimensions]))
        expected = program_of(kernel, kernel.reference)(*args)
        np.savez_compressed(path, *args, expected=expected, program=np.array(program.serialize()))
        print(f"saved {path.name}")


if __name__ == "__main__":
    # Otherwise the programs would record the paths of the files that made them.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    main()
