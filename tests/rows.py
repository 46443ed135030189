"""What the tests of sorts, selections and scans share."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from conftest import using

from jaxops15._core.native import INSTRUCTION_SETS

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES = [*FLOATS, *INTEGERS, "bool"]
KERNELS = ["argmax", "argmin", "argsort", "cumsum", "mean_var", "sort", "sort_key_val", "top_k"]


def on_every_set(function, *args, kernels):
    """The results on each instruction set, of one program that provably calls these kernels."""
    lowered = jax.jit(function).lower(*args)
    for kernel in kernels:
        assert f"@jaxops15_{kernel}_v1" in lowered.as_text()
    compiled = lowered.compile()

    def run(*others):
        for name in INSTRUCTION_SETS:
            with using(name):
                results = jax.device_get(compiled(*others))
            yield results

    return run


def wide_enough_for(dtype):
    return jax.enable_x64() if jnp.dtype(dtype).itemsize == 8 else contextlib.nullcontext()


def bits(a):
    a = np.asarray(a)
    return a.view(f"uint{8 * a.itemsize}")


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        if not np.array_equal(bits(a), bits(e)):
            np.testing.assert_array_equal(bits(a), bits(e))


def awkward(rng, shape, dtype):
    """Any bits but a subnormal's, with many ties, extremes, signed zeros and NaNs of each sign."""
    dtype = jnp.dtype(dtype)
    if dtype == jnp.bool_:
        return rng.random(shape) < 0.5
    unsigned = np.dtype(f"uint{8 * dtype.itemsize}")
    top = np.iinfo(unsigned).max
    sign = top // 2 + 1
    special = [0, sign, top, sign - 1]
    raw = rng.integers(0, top, shape, unsigned, endpoint=True)
    if dtype.name in FLOATS:
        infinity = int(bits(np.array(np.inf, dtype)))
        quiet = int(bits(np.array(np.nan, dtype)))
        special += [infinity, infinity + sign, quiet, quiet + sign, quiet + 1]
        magnitude = raw & unsigned.type(sign - 1)
        raw = np.where((raw & unsigned.type(infinity) == 0) | (magnitude > infinity), 0, raw)
    common = np.concatenate([np.array(special, unsigned), raw.ravel()[:4]])
    return np.where(rng.random(shape) < 0.3, rng.choice(common, shape), raw).view(dtype)
