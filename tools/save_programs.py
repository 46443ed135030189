"""Saves each exported program that tests/saved lacks. Run it as `python -m tools.save_programs`.

Those files stand for the programs that users have stored, so they are never written again.
"""

import pathlib

import jax
import numpy as np
from jax import export

import jaxops15
from jaxops15._core.native import target
from tools.programs import flattened, programs

FOLDER = pathlib.Path(__file__).parent.parent / "tests" / "saved"
SIZES = {"1": 1, "b": 2, "k": 37, "n": 3, "m": 4, "d": 5, "i": 3, "r": 3}


def main() -> None:
    rng = np.random.default_rng(0)
    for program in programs():
        path = FOLDER / f"{target(program.kernel.name)}{program.edition}.npz"
        if path.exists():
            continue
        dimensions = ["b" + core for core in program.arguments]
        args = [rng.uniform(0.1, 0.9, [SIZES[i] for i in d]).astype("float32") for d in dimensions]
        symbols = [", ".join(d).replace("k", "k + 4") for d in dimensions]  # Enough to select from.
        exported = export.export(
            jax.jit(flattened(program, program.kernel)),
            platforms=("cpu", "cuda"),
            disabled_checks=jaxops15.export_checks(),
        )(*export.symbolic_args_specs(args, symbols))
        expected = flattened(program, program.kernel.reference)(*args)
        np.savez_compressed(path, *args, expected=expected, program=np.array(exported.serialize()))
        print(f"saved {path.name}")


if __name__ == "__main__":
    # Otherwise the programs would record the paths of the files that made them.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    main()
