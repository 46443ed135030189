"""The benchmark command works. No test judges a time."""

import json
import re

import numpy as np
import pytest
from processes import run, start

from benchmarks import custom
from benchmarks.case import OURS, worst
from benchmarks.suite import all_cases


def benchmark(folder, *options):
    files = "--json", folder / "rows.json", "--picture", folder / "rows.png"
    output = run("-m", "benchmarks", "--rounds", 2, *files, *options)
    assert (folder / "rows.png").stat().st_size > 0
    return output, json.loads((folder / "rows.json").read_text())["rows"]


def test_a_subset_gives_ratios_errors_and_limits(tmp_path):
    output, rows = benchmark(tmp_path, "--only", r"^atanh 2\^20|^cdist 2048 x 2048 x 3$")
    assert [row["limit"] in ("copy", "matmul") for row in rows] == [True, True]
    for row in rows:
        assert f"| {row['case']} |" in output
        assert row["spread"][0] <= row["ratio"] <= row["spread"][1]
        assert 0 < row["contenders"]["jaxops15"]["error"] < 1e-6
    assert rows[0]["contenders"]["JAX matmul"]["error"] > 1e-5


def test_a_peer_that_takes_too_long_is_left_out(tmp_path):
    output, (row,) = benchmark(tmp_path, "--only", "eager atanh", "--patience", 1e-6)
    assert list(row["contenders"]) == ["jaxops15"]
    assert "left out jnp.arctanh: took over" in output


def test_a_page_gets_new_figures_and_an_unknown_row_is_named(tmp_path):
    table = "| Work | Ours, ms | Fastest peer, ms |\n|---|--:|---|\n"
    kept = "| no such row | 1 | 2 JAX |\n| atanh 2^20 | 1 | 2 JAX |\n"
    page = tmp_path / "page.md"
    page.write_text(table + "| eager atanh 4 x 4 | old | 2 Abacus |\n" + kept)
    files = "--json", tmp_path / "rows.json", "--picture", tmp_path / "rows.png"
    process = start("-m", "benchmarks", "--rounds", 1, *files, "--page", page, "--only", "eager|no")
    output, errors = process.communicate()
    assert process.returncode == 1
    assert "not measured: no such row" in errors
    assert "the page showed Abacus, which did not run" in output
    new = r"\| eager atanh 4 x 4 \| [\d.]+ \| [\d.]+ jnp.arctanh \|\n"
    assert re.fullmatch(re.escape(table) + new + re.escape(kept), page.read_text())


def test_rows_have_distinct_names_on_either_device():
    for gpu in (False, True):
        names = [case.name for case in all_cases(gpu)]
        assert len(set(names)) == len(names)


def test_a_nan_or_a_missed_zero_is_an_infinite_error():
    assert worst([1.5, 0], np.array([1.0, 0])) == 0.5
    assert worst([1, 1e-9], np.array([1.0, 0])) == worst([np.nan], np.ones(1)) == np.inf


@pytest.mark.parametrize("case", [*custom.cases(gpu=False)], ids=lambda case: case.name)
def test_the_contenders_of_users_kernels_do_the_same_work(case):
    arrays = [a[:: len(a) // 5000] for a in case.inputs()]
    error = case.error(*arrays)
    assert OURS in case.contenders
    for contender in case.contenders.values():
        assert error(contender.function(*arrays)) < (0.005 if "Mandelbrot" in case.name else 1e-6)
