"""Users' own kernels: exported programs, and the handler behind them."""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import emulated_target
from jax import export
from probes import assert_trees_close
from processes import run_code
from test_export import as_cpu_program
from test_handlers import f32, of

import jaxops15
from jaxops15._custom.backends import TARGET
from jaxops15._custom.definition import define

# A release exported `summary` of this kernel to that file, which is never written again.
SAVED = pathlib.Path(__file__).with_name("saved_custom") / f"{TARGET}.bin"
ARGUMENTS, SOURCE = ["a", "b"], "return {square(a) * b, a * b + index};"
OPTIONS = {"preamble": "T square(T x) { return x * x; }", "outputs": 2, "indexed": True}
pair = jaxops15.elementwise(ARGUMENTS, SOURCE, **OPTIONS, name="pair")

A, B = np.arange(6, dtype="float32").reshape(2, 3), np.array([1, -2, 3], "float32")


def plain_pair(a, b):
    return a * a * b, a * b + jnp.arange(a.size).reshape(a.shape)


def summary(f):
    def loss(a, b):
        first, second = f(a, b)
        return (first * second).sum()

    def everything(a, b):
        return f(a, b), jax.jvp(jax.grad(loss, (0, 1)), (a, b), (a, b))

    return jax.jit(everything)


def exported(function):
    checks = jaxops15.export_checks()
    specs = export.symbolic_args_specs((A, B), ("n, m", "m"))
    return export.export(function, platforms=("cpu", "cuda"), disabled_checks=checks)(*specs)


@pytest.mark.every_lowering
def test_a_program_that_a_release_saved_still_runs(native):
    program = export.deserialize(bytearray(SAVED.read_bytes()))
    if "emulated" in native:
        program = as_cpu_program(program, "cuda")
    assert_trees_close(program.call(A, B), summary(plain_pair)(A, B))


def test_exporting_needs_no_compiler_and_stores_no_source(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "absent++")
        data = exported(summary(pair)).serialize()
    assert b"square(" not in data
    a, b = A[:1, :2], B[:2]
    assert_trees_close(export.deserialize(data).call(a, b), summary(plain_pair)(a, b))


def test_another_process_runs_only_what_it_has_defined_itself():
    output = run_code(
        f"""
        import jax, jaxops15, numpy as np
        program = jax.export.deserialize(bytearray(open({str(SAVED)!r}, "rb").read()))
        def attempt():
            try:
                print(program.call(np.ones((1, 2), "float32"), np.ones(2, "float32"))[0][1])
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                print(error)
        attempt()
        jaxops15.elementwise({ARGUMENTS}, {SOURCE!r}, **{OPTIONS})
        attempt()
        """
    )
    assert re.search("has not defined the kernel 'pair'.* call jaxops15.elementwise", output)
    assert output.endswith("[[1. 2.]]\n")


X, ONE = f32(2, 3), f32(1, 1)
OPERANDS = [X, X, ONE, ONE]
MALFORMED = [
    ([X, X], [X, X], {}, "expected 4 operands, got 2"),
    (OPERANDS, [X], {}, "expected 2 results"),
    (OPERANDS, [X, f32(2, 1)], {}, "one shape and dtype"),
    (OPERANDS, [X, of("float16", 2, 3)], {}, "one shape and dtype"),
    (OPERANDS, [ONE, ONE], {}, "cannot be summed"),
    ([X, f32(2, 4), ONE, ONE], [X, X], {}, "does not broadcast"),
    (OPERANDS, [X, X], {"parts": np.ones(3, "int64")}, "more dimensions"),
    (OPERANDS, [X, X], {"parts": np.array([1, 0])}, "must be positive"),
    (OPERANDS, [X, X], {"parts": np.full(2, 2**40)}, "fewer than 2.63"),
    (OPERANDS, [X, X], {"parts": "two"}, "cannot read attribute parts"),
    (OPERANDS, [X, X], {"digest": "../other"}, "has not defined the kernel"),
    ([X, *OPERANDS], [X], {"wrt": np.array([2])}, "no argument 2"),
    ([X, *OPERANDS], [X], {"wrt": np.array([0]), "output": np.int64(2)}, "no output 2"),
    ([X] * 3 + OPERANDS, [X], {"wrt": np.zeros(3, "int64")}, "no derivatives of order 3"),
]


@pytest.mark.parametrize(("operands", "results", "changes", "message"), MALFORMED)
@pytest.mark.arithmetic
def test_a_malformed_call_is_an_error(operands, results, changes, message, native):
    attributes = {
        "name": "pair",
        "digest": define(ARGUMENTS, SOURCE, **OPTIONS, name="pair").digest,
        "wrt": np.zeros(0, "int64"),
        "output": np.int64(0),
        "parts": np.ones(2, "int64"),
    }
    target = emulated_target("elementwise") if "emulated" in native else TARGET
    call = jax.ffi.ffi_call(target, results + [of("uint8", 64)] * native.startswith("cuda"))
    arrays = [np.ones(a.shape, a.dtype) for a in operands]
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"jaxops15 elementwise: .*{message}"):
        jax.block_until_ready(call(*arrays, **attributes | changes))
