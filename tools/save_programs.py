"""Saves an exported program for each target that has none in tests/saved.

    PYTHONPATH=tests python -m tools.save_programs

A program makes the calls of all the rows of tests/table.py that reach its target. The files stand
for the programs that users have stored, so they are never written again.
"""

import functools
import itertools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import table
from jax import Array, export
from table_row import Op, with_derivatives

import jaxops15
from jaxops15._core.kernel import KERNELS
from jaxops15._core.native import FORMULA, target
from tools import formula_programs

FOLDER = pathlib.Path(__file__).parent.parent / "tests" / "saved"


def _exported(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    checks = jaxops15.export_checks()
    exporting = export.export(jax.jit(function), platforms=("cpu", "cuda"), disabled_checks=checks)
    return np.array(exporting(*args).serialize())


def _flattened(ops: Sequence[Op], plain: bool, *arguments: Array) -> Array:
    rest, results = iter(arguments), []
    for op in ops:
        function = with_derivatives(op.plain if plain else op.function, order=2)
        results += jax.tree.leaves(function(*itertools.islice(rest, len(op.ranges))))
    return jnp.concatenate([result.ravel() for result in results])


def save(ops: Sequence[Op], path: pathlib.Path) -> None:
    """With its arguments, and the results of plain JAX in float64."""
    rng = np.random.default_rng(0)
    args = [a for op in ops for a in op.arguments(rng)]
    program = _exported(functools.partial(_flattened, ops, False), args)
    with jax.enable_x64():
        expected = jax.jit(functools.partial(_flattened, ops, True))(*map(np.float64, args))
    np.savez_compressed(path, *args, expected=expected, program=program)


def main() -> None:
    for name in KERNELS:
        if not (path := FOLDER / f"{target(name)}.npz").exists():
            save([op for op in table.EVERYTHING if target(name) in table.targets_of(op.name)], path)
            print(f"saved {path.name}")

    # This has the operands that were added to older targets.
    if not (path := FOLDER / f"{target('tree_pairs_v2')}.choices.npz").exists():
        save(table.named("choices"), path)
        print(f"saved {path.name}")

    for suffix, (ours, plain) in formula_programs.BY_SUFFIX.items():
        path = FOLDER.with_name("saved_custom") / f"{target(FORMULA)}{suffix}.npz"
        if not path.exists():
            rng = np.random.default_rng(0)
            x, y = (rng.uniform(0.1, 0.9, (rows, 2)).astype("float32") for rows in (3, 4))
            saved = _exported(ours, export.symbolic_args_specs([x, y], ["n, 2", "m, 2"]))
            expected = plain(jnp.asarray(x), jnp.asarray(y))
            np.savez_compressed(path, x=x, y=y, expected=expected, program=saved)
            print(f"saved {path.name}")


if __name__ == "__main__":
    # Otherwise the programs would record the paths of the files that made them.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    main()
