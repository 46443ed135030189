"""The long run of tests/random_functions.py."""

import os

import jax
import pytest
from random_functions import Case


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_FUNCTIONS", "216"))))
@pytest.mark.filterwarnings("default:.*would take too long to compile")  # Plain JAX is tested then.
def test_random_functions(seed):
    dtype, order = "float64" if seed % 4 == 3 else "float32", 1 + seed // 4 % 2
    with jax.enable_x64(dtype == "float64"):
        Case(seed, dtype, order=order, length=16 // order).check()
    jax.clear_caches()
