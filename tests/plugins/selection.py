"""Which cases a plain run takes, and which CI runs on the newest JAX.

Tracing and compiling are most of a case's time. All instruction sets share one program, but the
emulation and the reference each need their own, and so they take a sample of some functions' cases.
What a plain run leaves out is marked `spare`, and runs if pytest is given an `-m` of your own.
"""

import collections
import math
import random

import pytest

from jaxops15._core import native
from plugins.cases import MARKERS, backend_of, case_of, function_of

FASTEST, EMULATED, REFERENCE = native.INSTRUCTION_SETS[-1], "cuda-emulated", "reference"
# How many cases of a function each takes, unless the marker `cases` says otherwise.
OF_ARITHMETIC = {"emulated": math.inf, "reference": 2}
OF_TRANSFORMATIONS = {"emulated": 2, "reference": 1}


def varied(items, seed):
    """In an order that comes to every value of every parameter as soon as it can."""
    left = {item: case_of(item) for item in random.Random(seed).sample(items, len(items))}
    ordered, seen = [], collections.Counter()
    while left:
        ordered.append(min(left, key=lambda item: sum(seen[value] for value in left[item])))
        seen.update(left.pop(ordered[-1]))
    return ordered


def halves(cases):
    middle = max(len(cases) // 2, 1)
    return cases[:middle], cases[middle:]


def needs_newest(item):
    return not (item.get_closest_marker("arithmetic") or item.get_closest_marker("tooling"))


def select(name, items):
    """Of one function's cases, those of a plain run and those of the newest JAX."""
    marker = items[0].get_closest_marker
    takes_platform = not {"platform", "native_platform"}.isdisjoint(items[0].fixturenames)
    sizes = OF_TRANSFORMATIONS if takes_platform else OF_ARITHMETIC
    sizes = sizes | (marker("cases").kwargs if marker("cases") else {})
    by_backend = collections.defaultdict(list)
    for item in items:
        by_backend[backend_of(item) or FASTEST].append(item)
    first_backend = next(b for b in (FASTEST, REFERENCE, EMULATED, *MARKERS) if b in by_backend)

    plain, newest = [], []
    for backend, cases in by_backend.items():
        kind = MARKERS[backend][0]
        size = min(sizes.get(kind, math.inf), len(cases))
        if size < len(cases) or marker("halved"):
            # Back ends that share programs take the same cases. Other functions take others.
            cases = varied(cases, f"{name} {kind if kind in sizes else ''}")
        taken = cases[:size]
        first, second = halves(taken) if marker("halved") else (taken, [])
        if backend == REFERENCE and takes_platform and size == 1:  # A new JAX matters most here.
            first, second = [], taken
        plain, newest = plain + first, newest + second
        if second or not needs_newest(items[0]):
            continue
        if backend == first_backend:
            newest += taken
        elif backend in (EMULATED, REFERENCE) and marker("every_lowering"):
            newest += cases[-1:]
    return plain, newest


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    by_function = collections.defaultdict(list)
    for item in items:
        by_function[function_of(item)].append(item)
        for marker in MARKERS.get(backend_of(item), []):
            item.add_marker(marker)
    for name, cases in by_function.items():
        plain, newest = select(name, cases)
        assert newest or not needs_newest(cases[0]), f"{name} would never run on the newest JAX"
        for item in {*cases} - {*plain}:
            item.add_marker("spare")
        for item in newest:
            item.add_marker("newest_jax")
