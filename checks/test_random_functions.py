"""The long run of tests/random_functions.py."""

import os

import jax
import pytest
from random_functions import Case


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_FUNCTIONS", "216"))))
def test_random_functions(seed):
    dtype = "float64" if seed % 4 == 3 else "float32"
    with jax.enable_x64(dtype == "float64"):
        Case(seed, dtype, order=1 + seed % 2, length=24).check()
    jax.clear_caches()
