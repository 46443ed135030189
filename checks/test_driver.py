"""Kernels built for another processor, or by another compiler, agree with those the suite tests.

DRIVER is the command that runs checks/driver.cc on them, up to and including the library.
"""

import os
import shlex
import subprocess

import jax.numpy as jnp
import numpy as np
import pytest

from checks.calls import HANDLED, valid_call
from jaxops15._core.native import target

# Several tiles with ragged edges, and one side so long that its job has several stages.
TILES = {"n": 37, "m": 70, "d": 19, "i": 21, "r": 3}
SKINNY = {"n": 2, "m": 4001, "d": 35}
LONG_ROW = {"n": 70_001, "m": 1, "i": 1, "r": 1}

MAPS = [name for name, kernel in HANDLED.items() if kernel.signature.results == [""]]
ROWS = [name for name, kernel in HANDLED.items() if kernel.signature.operands[0].endswith("i")]
# The grid of columns depends on the width of a vector.
PAIRS = [name for name in HANDLED if name not in [*MAPS, *ROWS, "columns"]]
SPATIAL = [name for name in PAIRS if "tree" in name or "gdd" in HANDLED[name].signature.operands]
SPATIAL += ["reduce_basis"]
SMOOTH = ["sqeuclidean", "cityblock", "chebyshev", "dot", "canberra", "braycurtis", "jensenshannon"]
METRICS = [{"metric": name} for name in SMOOTH]
METRICS += [{"metric": "minkowski", "p": np.float64(p)} for p in (2.5, 3)]

JOBS = [
    *((name, {"batch": (9, 131)}) for name in MAPS),
    *((name, {"batch": (70_001,), "sum_axes": (0,)}) for name in ("bce", "sum")),
    *((name, {"sizes": TILES | ({"d": 3} if name in SPATIAL else {})}) for name in PAIRS + ROWS),
    ("cdist", {"sizes": {"n": 700, "m": 701, "d": 200}, "batch": ()}),  # By products.
    ("select_ranks", {"sizes": {"m": 300_000}}),
    *((name, {"sizes": SKINNY}) for name in ("cdist", "cdist_vjp_x1", "knn", "kernel_sum_v2")),
    *((name, {"sizes": LONG_ROW, "batch": ()}) for name in ROWS),
    *((name, {"sizes": TILES, **m}) for name in ("cdist", "cdist_vjp_x2") for m in METRICS),
    ("cdist", {"sizes": TILES, "weighted": True}),
    ("kernel_sum_v2", {"sizes": TILES, "kernel": "matern52", "reduction": "sum"}),
]
INTEGERS = "int8", "uint64"
HALVES = [("atanh", {"batch": (999,)}), *((name, {}) for name in ("cdist", "sort", "cumsum"))]
CASES = [
    *((name, dtype, options) for name, options in JOBS for dtype in ("float32", "float64")),
    *((name, dtype, options) for name, options in HALVES for dtype in ("float16", "bfloat16")),
    *((name, dtype, {"sizes": {"n": 300}}) for name in ("sort", "argmax") for dtype in INTEGERS),
]


def drive(name, call, arguments):
    def words(arrays):
        return [",".join(map(str, (a.dtype, *a.shape))) for a in arrays]

    attributes = [
        f"{key}={value}" for key, value in (call.attributes | {"in_place": call.in_place}).items()
    ]
    command = [name, *attributes, *words(call.operands), "to", *words(call.results)]
    output = subprocess.check_output(
        shlex.split(os.environ["DRIVER"]) + command,
        input=b"".join(a.tobytes() for a in arguments),
        timeout=120,
    )
    for result in call.results:
        array = np.frombuffer(output, result.dtype, result.size)
        yield array.reshape(result.shape)
        output = output[array.nbytes :]


def defined(name, call):
    """Patterns for the operands whose random values would make a result depend on the lanes."""
    cores, patterns = HANDLED[name].signature.operands, {}
    if "lfd" in cores:  # A tree's order, and its nodes' first indices.
        boxes = cores.index("lfd")
        patterns = {boxes - 1: np.arange(call.operands[boxes - 1].shape[-1]), boxes + 1: 0}
    if name == "pair_histogram":
        patterns = patterns | {cores.index("e"): np.arange(4) / 40, 1: 0.1, 10: 0, 11: 0}
    return patterns


@pytest.mark.parametrize(("name", "dtype", "options"), CASES)
def test_the_results_are_those_of_this_machine(name, dtype, options):
    call = valid_call(HANDLED[name], dtype, **options)
    call = call.but(patterns=call.patterns | defined(name, call))
    arguments = call.arguments(np.random.default_rng(0))
    here, there = call.run(target(name), arguments), drive(name, call, arguments)
    if "histogram" in name:  # Its second result is a rounding error.
        here, there = here[:1], [next(there)]
    for expected, actual in zip(here, there, strict=True):
        if not jnp.issubdtype(expected.dtype, jnp.floating):
            np.testing.assert_array_equal(actual, expected)
            continue
        # Other vector widths add in another order, and fuse other products. A half type's result
        # may then round the other way.
        roundings = 1 if expected.itemsize == 2 else 16
        largest = abs(np.float64(expected)).max(where=np.isfinite(expected), initial=0)
        bound = roundings * float(jnp.finfo(expected.dtype).eps) * largest
        np.testing.assert_allclose(
            np.float64(actual), np.float64(expected), rtol=0, atol=bound, equal_nan=False
        )
