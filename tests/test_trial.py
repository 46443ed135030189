"""The trial keeps to its time, and its report hides nothing."""

import os
import pathlib
import re
import sys
import time

import pytest

from benchmarks.suite import all_cases
from tools.trial import pack, records, report
from tools.trial.run import run
from tools.trial.steps import HEADLINES, Step

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the trial needs Linux"),
    pytest.mark.tooling,
]


def shell(name, script, share=1, **options):
    return Step(name, share, [["sh", "-c", script]], **options)


def statuses(folder, *steps, seconds=60):
    environment = {**os.environ, records.FOLDER: str(folder)}
    outcomes = run(steps, time.monotonic() + seconds, folder / "log", environment)
    return [outcome.status for outcome in outcomes]


def test_a_step_that_hangs_costs_only_its_share_and_leaves_no_child(tmp_path):
    hang = shell("hang", f"trap '' TERM; sleep 600 & echo $! >{tmp_path}/child; echo so far; wait")
    start = time.monotonic()
    assert statuses(tmp_path, hang, shell("next", "true"), seconds=4) == ["OUT OF TIME", "passed"]
    assert 2 <= time.monotonic() - start < 4
    assert "so far" in (tmp_path / "log").read_text()
    child = pathlib.Path("/proc", (tmp_path / "child").read_text().strip(), "cmdline")
    assert not child.exists() or not child.read_bytes()


def test_only_the_failure_of_a_step_that_all_need_ends_it(tmp_path):
    steps = shell("a", "false"), shell("b", "false", share=None), shell("c", "true")
    assert statuses(tmp_path, *steps) == ["FAILED", "FAILED"]


def test_only_a_step_s_own_refusal_skips_it(tmp_path):
    steps = (shell("a", script, refusal="not here") for script in ("echo not here; false", "false"))
    assert statuses(tmp_path, *steps) == ["skipped", "FAILED"]


def test_tests_that_were_all_skipped_are_no_pass(tmp_path):
    script = f"printf 'collected 1\\n%s test\\n' $OUTCOME >{tmp_path}/notes"
    steps = (shell("a", script, environment={"OUTCOME": kind}) for kind in ("skipped", "passed"))
    assert statuses(tmp_path, *steps) == ["FAILED", "passed"]


def test_the_report_names_the_kernels_that_no_process_launched(tmp_path):
    used, unused = (f"jaxops::(anonymous namespace)::Tile<jaxops::{m}<float> >" for m in "AB")
    for process in (0, 1):
        (tmp_path / f"{process}.launches").write_text(f'{{"{used}": {process}, "{unused}": 0}}')
    text = report.compose([], tmp_path / "absent.json", records.launches(tmp_path))
    assert text.endswith("1 of 2 kernels were launched. These never ran:\n- Tile `B<float>`\n")


def test_the_folder_loses_its_largest_packages_to_fit_but_never_ours(tmp_path):
    (tmp_path / "wheels").mkdir()
    for name, size in {"jaxops15": 50, "large": 30, "small": 10}.items():
        (tmp_path / f"wheels/{name}-1.whl").write_bytes(bytes(size))
    assert pack.trim(tmp_path, 60) == ["large"]
    with pytest.raises(SystemExit, match="CUDAARCHS"):
        pack.trim(tmp_path, 49)


@pytest.mark.parametrize("gpu", [False, True])
def test_each_headline_is_one_row_of_the_benchmark(gpu):
    names = [case.name for case in all_cases(gpu)]
    for pattern in HEADLINES:
        assert sum(bool(re.fullmatch(pattern, name)) for name in names) == 1, pattern
