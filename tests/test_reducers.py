"""No reducer relies on the order of its blocks."""

import ctypes

import numpy as np
import pytest
import scipy.special
from processes import ROOT

from jaxops15._jit import cache
from jaxops15._jit.cpu_compiler import for_cpu

LANES, CHUNK_ROWS, CHUNKS = 4, 5, 12


@pytest.mark.arithmetic
@pytest.mark.parametrize("k", [7, 11], ids=["lists", "pools"])
def test_any_order_of_chunks_gives_the_same(k, rng, monkeypatch):
    monkeypatch.setenv("CPATH", str(ROOT / "src"))  # Only its headers are installed.
    compiler = for_cpu("baseline")
    text = (ROOT / "tests/reducers.cc").read_text()
    code = cache.cached(
        [text, compiler.identity],
        lambda: (compiler.compile(text), cache.digests(compiler.included(text))),
    )
    (address,) = compiler.load(code, ["reduce"])
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    reduce = ctypes.CFUNCTYPE(None, pointer, pointer, integer, integer, pointer, pointer)(address)

    values = np.float32(40 * rng.integers(-2, 3, (CHUNKS * CHUNK_ROWS, LANES)))  # With many ties.
    for order in [np.arange(CHUNKS)[::-1].copy(), *(rng.permutation(CHUNKS) for _ in range(20))]:
        smallest, logsumexps = np.empty((LANES, k), "int64"), np.empty(LANES, "float32")
        arrays = (a.ctypes.data for a in (smallest, logsumexps))
        reduce(values.ctypes.data, order.ctypes.data, CHUNKS, k, *arrays)
        np.testing.assert_array_equal(smallest, np.argsort(values, 0, kind="stable")[:k].T)
        np.testing.assert_allclose(logsumexps, scipy.special.logsumexp(values, 0), 1e-6)
