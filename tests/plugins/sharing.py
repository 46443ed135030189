"""Lets the runs of one case on several back ends share their programs and their expected values."""

import collections
import sys

import jax
import numpy as np
import pytest

from plugins.cases import case_of, function_of

# By case, by line of code, and by how often that run of the case had been at that line.
_made = {}
_visits = collections.Counter()
_function = _case = None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    global _function, _case
    if function_of(item) != _function:
        _made.clear()
    _function, _case = function_of(item), case_of(item)
    _visits.clear()


def once(make, variant=None):
    """What `make()` gave at this point of the case's first run.

    The back end must not affect it, unless through `variant`.
    """
    caller = sys._getframe(1)
    while caller.f_globals is globals():
        caller = caller.f_back
    line = caller.f_code, caller.f_lineno
    _visits[line] += 1
    if (key := (_case, line, _visits[line], variant)) not in _made:
        _made[key] = make()
    return _made[key]


def expected_of(function, *args):
    """The result of a function that is plain JAX, on the host."""
    shapes = tuple(map(np.shape, jax.tree.leaves(args)))
    return once(lambda: jax.device_get(jax.jit(function)(*args)), shapes)


def jit_once(function):
    """It is compiled once for all instruction sets, and once for both orders of the emulation."""
    return once(lambda: jax.jit(function))
