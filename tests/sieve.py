"""What the tests of the sieve and of an index share."""

import contextlib
import ctypes

import jax
import jax.numpy as jnp
import numpy as np

from jaxops15._core import native
from jaxops15._core.signature import Call
from jaxops15._pairs import kernels, rows


def _variable(kind, name):
    return kind.in_dll(ctypes.CDLL(native._library(native.instruction_set)), name)


def sifting(search):
    """Its results, and how many pairs the sieve ruled out."""
    counter = _variable(ctypes.c_int64, "jaxops15_sifted_out")
    before, found = counter.value, jax.device_get(search())
    return found, counter.value - before


@contextlib.contextmanager
def without_vnni():
    fuses = _variable(ctypes.c_bool, "jaxops15_fuses_bytes")
    before, fuses.value = fuses.value, False
    try:
        yield
    finally:
        fuses.value = before


def unsifted(x, y, k, metric, allowed=True):
    """From the matrix of all distances, which takes no sieve. No neighbour may be missing."""
    x, y = (jnp.asarray(a, jnp.float32) for a in (x, y))
    x, y = (rows.unit(a, None) if metric == "cosine" else a for a in (x, y))
    call = Call(x.dtype).with_attributes(metric=metric, p=2.0, by_differences=True)
    matrix = np.asarray(kernels.distances(x, y, call=call))
    # The keys go from the last to the first in importance, and NaN sorts after infinity.
    order = np.lexsort((matrix, np.broadcast_to(~np.asarray(allowed), matrix.shape)))[:, :k]
    return np.take_along_axis(matrix, order, 1), order


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b)
