"""The long run of tests/random_functions.py."""

import os

import jax
import pytest
from conftest import by_blocks as by_blocks
from conftest import by_steps as by_steps
from random_functions import Case


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_FUNCTIONS", "216"))))
def test_random_functions(seed, request):
    request.getfixturevalue("by_blocks" if seed % 3 == 2 else "by_steps")
    dtype, order = "float64" if seed % 4 == 3 else "float32", 1 + seed // 4 % 2
    with jax.enable_x64(dtype == "float64"):
        Case(seed, dtype, order=order, length=16 // order).check()
    jax.clear_caches()
