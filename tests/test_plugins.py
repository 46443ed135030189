"""What CI relies on to leave no hole."""

import re
import sys

import pytest
from plugins.selection import halves, varied
from processes import start

pytestmark = pytest.mark.tooling


@pytest.mark.skipif(sys.version_info < (3, 12), reason="--call-everything needs Python 3.12")
def test_a_run_that_misses_a_public_function_fails_and_the_docs_do_not_count(tmp_path):
    tests = "test_modes.py::test_debug_nans_finds_a_nan", "test_examples.py::test_docstring[sort]"
    options = "--call-everything", "-o", f"cache_dir={tmp_path}"
    with start("-m", "pytest", *options, *(f"tests/{test}" for test in tests)) as process:
        output, _ = process.communicate(timeout=300)
    assert (process.returncode, "2 passed" in output) == (1, True)
    missed = re.search(r"No test called (.*)\.", output)[1].split(", ")
    assert ("sort" in missed, "atanh" in missed) == (True, False)


def test_a_sample_comes_to_every_value_first_and_halves_leave_nothing_out():
    class Item:
        def __init__(self, **params):
            self.callspec, self.params = self, params

    items = [Item(metric=metric, dtype=dtype) for metric in "abcde" for dtype in "xy"]
    first, second = halves(varied(items, "a seed"))
    assert {*first, *second} == {*items}
    assert {item.params["metric"] for item in first} == {*"abcde"}
    assert {item.params["dtype"] for item in first} == {*"xy"}
