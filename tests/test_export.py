"""jax.export: symbolic shapes, other platforms, and the programs that earlier releases saved."""

import dataclasses
import functools
import pathlib

import jax
import numpy as np
import pytest
from conftest import lowered_as
from jax import export
from plugins.sharing import expected_of, once
from probes import along, assert_trees_close, loss_of, scalar
from table import MAIN, MAIN_DISTANCES, each, named
from table_row import SIZES

import jaxops15
from jaxops15._core.native import cpu, target
from tools.save_programs import save

SAVED = sorted(pathlib.Path(__file__).with_name("saved").glob("*.npz"))
SYMBOLS = {size: letter for letter, size in SIZES.items()}


def exported(function, args, platforms, **options):
    shapes = [", ".join(SYMBOLS[size] for size in a.shape) for a in args]
    specs = export.symbolic_args_specs(args, tuple(shapes))
    return export.export(jax.jit(function), platforms=platforms, **options)(*specs)


def derivatives(f):
    return lambda *args: along(jax.value_and_grad(loss_of(f)))(args)


def as_cpu_program(program, platform):
    """Has the CPU run what was lowered for `platform`: the reference, or the emulated kernels."""
    platforms = tuple("cpu" if p == platform else f"not {p}" for p in program.platforms)
    # The two prefixes are equally long, so the bytecode stays valid.
    code = program.mlir_module_serialized.replace(b"jaxops15_", b"emulated_")
    return dataclasses.replace(program, platforms=platforms, mlir_module_serialized=code)


@each(MAIN + MAIN_DISTANCES + named("pdist"))
@pytest.mark.halved
@pytest.mark.every_lowering
def test_one_program_serves_every_size_and_platform(op, native_platform, rng):
    args, checks = op.arguments(rng), jaxops15.export_checks()
    with lowered_as("cpu"):  # As users export it, whatever is to run it.
        program = once(
            lambda: exported(
                derivatives(op.function), args, ("cpu", "cuda", "tpu"), disabled_checks=checks
            )
        )
    assert f"jaxops15_{op.kernels[0]}_v" in program.mlir_module()
    program = export.deserialize(program.serialize())
    if "emulated" in native_platform:
        program = as_cpu_program(program, "cuda")
    smaller = [a[tuple(slice(size // 2 + 1) for size in a.shape)] for a in args]
    assert_trees_close(program.call(*smaller), expected_of(derivatives(op.plain), *smaller))


@each(MAIN + MAIN_DISTANCES + named("pdist"))
@pytest.mark.halved
def test_a_program_for_tpu_alone_is_plain_jax(op, rng):
    args = op.arguments(rng)
    program = exported(derivatives(op.function), args, ("tpu",))
    assert "custom_call @jaxops15" not in program.mlir_module()
    assert_trees_close(
        as_cpu_program(program, "tpu").call(*args), expected_of(derivatives(op.plain), *args)
    )


@pytest.mark.parametrize("metric", ["correlation", "hamming", "jaccard", "mahalanobis"])
def test_rows_of_any_size_are_transformed(metric, rng):
    def distances(x, y):
        return jaxops15.cdist(x, y, metric=metric)

    args = named("cdist")[0].arguments(rng)
    program = exported(distances, args, ("cpu",), disabled_checks=jaxops15.export_checks())
    larger = [np.float32(rng.integers(0, 3, (rows, 40))) for rows in (30, 50)]
    assert_trees_close(program.call(*larger), distances(*larger))


@each(MAIN)
def test_a_saved_program_can_be_differentiated(op, rng):
    args = op.arguments(rng)
    program = exported(op.function, args, ("cpu",), disabled_checks=jaxops15.export_checks())
    loaded = export.deserialize(program.serialize(vjp_order=1))
    ours, plain = (jax.grad(scalar(f), op.argnums)(*args) for f in (loaded.call, op.plain))
    assert_trees_close(ours, plain)


def test_every_target_has_a_saved_program():
    assert {target(name) for name in cpu.handlers} <= {path.stem for path in SAVED}


@functools.cache
def loaded(path, emulated):
    """A saved program as a function, its arguments, and its result."""
    with np.load(path) as saved:
        program = export.deserialize(bytearray(saved["program"]))
        args = [saved[f"arr_{i}"] for i in range(len(program.in_avals))]
        expected = saved["expected"]
    assert path.name.split(".")[0] in program.mlir_module()
    return jax.jit((as_cpu_program(program, "cuda") if emulated else program).call), args, expected


def assert_still_runs(path, backend):
    function, args, expected = loaded(path, "emulated" in backend)
    np.testing.assert_allclose(function(*args), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
@pytest.mark.every_lowering
@pytest.mark.halved
def test_a_program_that_a_release_saved_still_runs(path, native):
    assert_still_runs(path, native)


def test_a_new_target_gets_its_saved_program_from_the_table(tmp_path):
    path = tmp_path / f"{target('tree_neighbours_v2')}.npz"
    save(named("build_tree", "radius_neighbors"), path)
    assert_still_runs(path, "cpu")
