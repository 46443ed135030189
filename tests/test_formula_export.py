"""Users' formulas in exported programs: their steps are data, which is checked on loading."""

import hashlib
import json
import math
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import emulated_target, lowered_as
from jax import export
from pairwise import dense, gaussian, rows
from probes import assert_trees_close
from processes import run_code
from test_export import as_cpu_program
from test_handlers import f32, of

import jaxops15
from jaxops15._core.native import FORMULA, target
from jaxops15._jit import steps

SAVED = pathlib.Path(__file__).with_name("saved_custom") / f"{target(FORMULA)}.npz"
PROGRAMS = sorted(SAVED.parent.glob(f"{target(FORMULA)}*.npz"))


def test_the_saved_programs_have_every_step_and_reducer():
    text = ""
    for path in PROGRAMS:
        with np.load(path) as saved:
            text += export.deserialize(bytearray(saved["program"])).mlir_module()
    assert [name for name in steps.OPERATIONS if f"[\\22{name}\\22," not in text] == []
    assert all(f"\\22{name}\\22,\\22float64" in text for name in steps.REDUCERS)


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
@pytest.mark.every_lowering
def test_a_program_that_a_release_saved_still_runs(path, platform):
    with np.load(path) as saved:
        program = export.deserialize(bytearray(saved["program"]))
        args, expected = (saved["x"], saved["y"]), saved["expected"]
    if "emulated" in platform:
        program = as_cpu_program(program, "cuda")
    np.testing.assert_allclose(program.call(*args), expected, rtol=1e-5, atol=1e-5)


def summary(reducing):
    def loss(x, y):
        return sum(reducing(gaussian, x, y, how).sum() for how in ("sum", "logsumexp", "max"))

    return jax.jit(jax.value_and_grad(loss, (0, 1)))


def test_one_program_serves_every_size_and_platform(monkeypatch, rng):
    args = rows(rng, (8, 3), (12, 3))
    with monkeypatch.context() as patch, lowered_as("cpu"):
        patch.setenv("CXX", "absent++")
        program = export.export(
            summary(jaxops15.pair_reduce),
            platforms=("cpu", "cuda", "tpu"),
            disabled_checks=jaxops15.export_checks(),
        )(*export.symbolic_args_specs(args, ["n, 3", "m, 3"]))
    program = export.deserialize(program.serialize())
    assert target(FORMULA) in program.mlir_module()
    assert "#include" not in program.mlir_module()
    smaller = args[0][:5], args[1][:7]
    for runnable in program, as_cpu_program(program, "tpu"):
        assert_trees_close(runnable.call(*smaller), summary(dense)(*smaller))


def test_a_fresh_process_needs_only_the_import_and_a_compiler(tmp_path):
    source = f"""
        import os, jax, jaxops15, numpy as np
        saved = np.load({str(SAVED)!r})
        program = jax.export.deserialize(bytearray(saved["program"]))
        os.environ["CXX"] = "absent++"
        try:
            program.call(saved["x"], saved["y"]).block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            print(error)
        del os.environ["CXX"]
        print(np.allclose(program.call(saved["x"], saved["y"]), saved["expected"], 1e-5, 1e-5))
    """
    output = run_code(source)
    assert "needs a C++20 compiler" in output
    assert output.endswith("True\n")


PRODUCT = {
    "format": 1,
    "reducer": "sum",
    "float64": False,
    "columns": [1, 1, 0, 0, 0],
    "steps": [["own", 0], ["other", 0], ["mul", 0, 1], ["truth", 1], ["truth", 0]],
    "keep": 3,
    "silent": 4,
    "reals": [2],
    "integers": [],
}
OPERANDS = [f32(2, 1), f32(3, 1), f32(1, 1), f32(1, 1, 1)]
RESULTS = [f32(2, 1), of("int32", 2, 1)]


def call(platform, changes=None, operands=OPERANDS, results=RESULTS, **attributes):
    text = json.dumps(PRODUCT | (changes or {}), separators=(",", ":"))
    own = {"steps": text, "digest": hashlib.sha256(text.encode()).hexdigest(), "k": np.int64(1)}
    name = emulated_target(FORMULA) if "emulated" in platform else target(FORMULA)
    run = jax.ffi.ffi_call(name, results + [of("uint8", 0)] * platform.startswith("cuda"))
    words = [jnp.full(a.shape, 2, a.dtype).view("uint32") for a in operands]
    return jax.block_until_ready(run(*words, **own | attributes))


def test_the_call_that_the_others_spoil_is_sound(platform):
    assert call(platform)[0].tolist() == [[12], [12]]


def test_saved_steps_stay_within_their_arrays():
    """Both places are far out of range, and so are taken as 0."""
    steps = [["integer", 2**31 - 1], ["lookup", 0], ["truth", 1], ["truth", 0]]
    changes = {"format": 2, "columns": [1, 1, 0, 0, 0], "steps": steps, "keep": 2, "silent": 3}
    changes |= {"reals": [1], "integers": [0], "table": 1, "deposits": 1, "deposited": 2}
    assert call("cpu", changes, results=[*RESULTS, f32(2)])[2].tolist() == [12, 0]


def with_step(*step):
    return {"steps": [*PRODUCT["steps"][:2], step, *PRODUCT["steps"][3:]]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 3}, "format 3; upgrade"),
        ({"table": 2**30}, "no integer below"),
        ({"deposits": 1, "deposited": 5}, "no integer below 1"),
        ({"deposited": 5}, "deposits need an array"),
        ({"steps": [*PRODUCT["steps"][:1], ["integer", 0], ["lookup", 1]]}, "no table"),
        ({"reducer": "sum(0); puts"}, "unknown reducer"),
        ({"source": "puts"}, "source"),
        ({"columns": [1, 1, 0]}, "an input is missing"),
        ({"columns": ["1; puts", 1, 0, 0, 0]}, "no integer"),
        ({"columns": [1, 1, 0, 0, 9]}, "no integer below 9"),
        ({"columns": [1, 1, 0, 1, 3]}, "a radius leaves no array"),
        ({"reals": [3]}, "another type"),
        ({"reals": []}, "no values"),
        ({"keep": 5}, "no integer below 5"),
        ({"reducer": "store", "reals": [2, 2]}, "only one value"),
        (with_step("system", 0), "system"),
        (with_step("real", "puts(0)"), "no integer"),
        (with_step("real", 2**32), "no integer"),
        (with_step("own", 1), "no integer below 1"),
        (with_step("pair", 0), "no integer below 0"),
        (with_step("mul", 0, 2), "no integer below 2"),
        (with_step("mul", 0, -1), "no integer"),
        (with_step("mul", 0), "shorter"),
        (with_step("plus", 0, 1), "another type"),
    ],
)
def test_malformed_steps_are_refused(changes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"not valid: .*{message}"):
        call("cpu", changes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"digest": "../other"}, "do not have the digest"),
        ({"operands": OPERANDS[:3]}, "operands"),
        ({"operands": [f32(2, 2), *OPERANDS[1:]]}, "a shape that ends in"),
        ({"operands": [*OPERANDS[:2], f32(1, 0), OPERANDS[3]]}, "a shape that ends in"),
        ({"results": [f32(3, 1), RESULTS[1]]}, "a shape that ends in"),
        ({"results": [RESULTS[0], of("int32", 2, 0)]}, "a shape that ends in"),
        ({"results": [of("float16", 2, 1), RESULTS[1]]}, "precision"),
        ({"changes": {"reducer": "smallest"}, "k": np.int64(4)}, "cannot keep 4"),
    ],
)
@pytest.mark.cases(emulated=math.inf, reference=1)
def test_a_malformed_call_is_an_error(options, message, platform):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"jaxops15 {FORMULA}: .*{message}"):
        call(platform, **options)
