"""`python -m jaxops15 --check`."""

import dataclasses
import re
import runpy
import types
from unittest import mock

import jax
import pytest
from conftest import using
from paths import gpu, kind_of, traced
from table import FUNCTIONS

import jaxops15
from jaxops15._check import comparison, families, space
from jaxops15._jit.backends import BACKENDS


def family(name):
    return next(f for f in families.all_families(families.FEW_ROWS) if f.name.startswith(name))


def compare_all(rows):
    return comparison.compare(families.all_families(rows), [jax.numpy.ones(()).device])


def status_with(monkeypatch, *chosen):
    monkeypatch.setattr(families, "all_families", lambda: chosen)
    monkeypatch.setattr(comparison, "devices", lambda: jax.devices("cpu")[:1])
    monkeypatch.setattr("sys.argv", ["jaxops15", "--check"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("jaxops15")
    return stop.value.code


@pytest.mark.tooling
def test_this_machine_passes(monkeypatch, capsys):
    """On few rows. `.ci/run` ends with the command itself."""
    assert status_with(monkeypatch, *families.all_families(families.FEW_ROWS)) == 0
    output = capsys.readouterr().out
    assert output.startswith(str(jaxops15.info()))
    assert re.search(r"^cdist, tight clusters +1.0e-05 +\d.\de-0[67]$", output, re.MULTILINE)
    assert "skipped" not in output
    assert output.endswith("All results are within their bounds.\n")


@pytest.mark.tooling
def test_it_calls_every_public_function(monkeypatch):
    spies = {name: mock.Mock(wraps=getattr(jaxops15, name)) for name in FUNCTIONS}
    for module in (families, space):
        monkeypatch.setattr(module, "jaxops15", types.SimpleNamespace(**spies))
    for each in families.all_families(families.FEW_ROWS):
        jax.eval_shape(lambda *arrays, call=each.ours: call(*arrays), *each.arrays)
    assert [name for name, spy in spies.items() if not spy.called] == []


@pytest.mark.parametrize("factor", [1 + 2e-5, float("nan")])
def test_one_wrong_element_fails(factor, monkeypatch, capsys):
    right = family("cdist, Gaussian")
    wrong = dataclasses.replace(right, ours=lambda *a: right.ours(*a).at[-1, 7].multiply(factor))
    assert status_with(monkeypatch, wrong, family("atanh")) == 1
    assert re.search(r"Gaussian.* WRONG (2.0e-05|nan).*\natanh", capsys.readouterr().out)


def test_an_error_fails_and_is_quoted(monkeypatch, capsys):
    def refused(x):
        raise jax.errors.JaxRuntimeError("no kernel image")

    assert status_with(monkeypatch, dataclasses.replace(family("atanh"), ours=refused)) == 1
    assert re.search("FAILED\n\natanh on cpu:0: no kernel image", capsys.readouterr().out)


@pytest.mark.parametrize("name", ["elementwise", "pair_reduce"])
def test_a_missing_compiler_is_no_mismatch(name, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(BACKENDS["cpu"], "_loaded", {})
    assert status_with(monkeypatch, family(name)) == 0
    assert re.search(r"skipped\n\n.*needs a C\+\+20 compiler", capsys.readouterr().out)


@pytest.mark.tooling
def test_every_kind_of_cuda_kernel_works_for_it(cuda):
    with gpu(multiprocessors=2):
        passed, ran = traced(compare_all, families.FEW_ROWS)
    assert passed
    assert set(ran) == {kind_of(name) for name in cuda.module.count_launches()}


@pytest.mark.gpu
def test_its_shapes_reach_the_tensor_cores_of_this_gpu():
    with using("cuda"):
        _, ran = traced(compare_all, families.ROWS)
    assert set(ran) >= {"HalvesTile", "HalvesGradient", "HalvesBounds"}
