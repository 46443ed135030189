"""Arrays of more than 2^31 elements. No test holds more than 9 GiB.

The data repeat with a prime period, so a small call gives the right answer, and an offset that has
wrapped around gives another.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops15
from jaxops15 import binary_cross_entropy_with_logits as bce

PERIOD = 1021
# So far past 2^31 that a sum would miss what lies beyond it.
PERIODS = 2**31 // PERIOD * 65 // 64
ROWS_OF_MANY_PAIRS = 65_600
PATTERN = np.linspace(-0.9, 0.9, PERIOD).astype("float16")


@pytest.fixture(scope="class")
def long():
    array = repeated(PATTERN, PERIODS * PERIOD)
    assert array.size > 2**31
    yield array
    array.delete()


def repeated(pattern, length):
    def fill(pattern):
        return pattern[jnp.arange(length, dtype="uint32") % len(pattern)]

    return jax.jit(fill)(pattern)


def assert_repeats(array, pattern):
    """Piece by piece, since a comparison's result is as large as its operands."""
    bits = f"uint{8 * array.itemsize}"
    flat = np.asarray(array).view(bits)
    piece = np.tile(np.asarray(pattern).view(bits), math.ceil(2**20 / len(pattern)))
    for start in range(0, len(flat), len(piece)):
        actual = flat[start : start + len(piece)]
        assert np.array_equal(actual, piece[: len(actual)]), f"from element {start} on"


def points(rows):
    """Whole numbers on a line, whose distances are exact in float16."""
    return np.float16(np.arange(rows) % PERIOD)[:, None]


class TestOneLongAxis:
    def test_an_elementwise_op(self, long):
        assert_repeats(jaxops15.atanh(long), jaxops15.atanh(PATTERN))

    def test_a_sum_and_a_mean(self, long):
        losses = np.logaddexp(0, -np.float64(PATTERN))
        total, mean = (bce(long, 1, reduction=r, dtype="float32") for r in ("sum", "mean"))
        np.testing.assert_allclose(total, losses.sum() * PERIODS, rtol=2e-6)
        np.testing.assert_allclose(mean, losses.mean(), rtol=2e-6)

    def test_a_variance(self, long):
        assert jaxops15.mean_var(long)[1] == np.float16(np.float64(PATTERN).var())

    def test_an_index(self, long):
        last = long.size - 1
        with jax.enable_x64():
            assert jaxops15.argmax(long.at[last].set(1)) == last


def test_cdist():
    n = 46 * PERIOD
    assert n * n > 2**31
    x = points(n)
    assert_repeats(np.asarray(jaxops15.cdist(x, x)).ravel(), abs(x[:PERIOD] - x.T).ravel())


def rows_of_pairs(n):
    """Each row, and where its pairs lie in the condensed form."""
    start = 0
    for i in range(n):
        yield i, slice(start, start := start + n - 1 - i)


def test_pdist():
    x = points(ROWS_OF_MANY_PAIRS)
    actual = np.asarray(jaxops15.pdist(x)).view("uint16")
    assert actual.size > 2**31
    expected = abs(x[:PERIOD] - x.T).view("uint16")
    for i, pairs in rows_of_pairs(len(x)):
        assert np.array_equal(actual[pairs], expected[i % PERIOD, i + 1 :]), f"row {i}"


def test_squareform():
    n, pattern = ROWS_OF_MANY_PAIRS, np.arange(1, 252, dtype="uint8")
    vector = repeated(pattern, math.comb(n, 2))
    matrix = jaxops15.squareform(vector)
    condensed, square = np.asarray(vector), np.asarray(matrix)
    assert not square.diagonal().any()
    for i, pairs in rows_of_pairs(n):
        assert np.array_equal(square[i, i + 1 :], condensed[pairs]), f"row {i}"
        if i % 199 == 0:  # A column costs a cache miss for each element.
            assert np.array_equal(square[:, i], square[i]), f"column {i}"
    del vector, condensed
    assert_repeats(jaxops15.squareform(matrix), pattern)
