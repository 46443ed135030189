"""The bounds at sizes where a real GPU takes its tensor cores, and a CPU all its threads."""

import exact
import jax
import numpy as np
import pytest
from conftest import using

from benchmarks import data
from jaxops15 import cdist
from jaxops15._core.native import instruction_set

pytestmark = pytest.mark.arithmetic
ROWS, FEATURES, CHECKED = 2048, 128, 12


def truncated(rng, rows, d):
    """One large feature, beside which a tensor core may drop every other product."""
    points = np.full((rows, d), 0.99 * 2**-12.5)
    points[np.arange(rows), rng.integers(d, size=rows)] = rng.uniform(1, 4, rows)
    return points * rng.choice([-1, 1], (rows, 1))


POINTS = {
    "gaussian": data.gaussian,
    "offset": data.offset,
    "patches": data.patches,
    "plane": data.plane,
    "clusters": data.clusters(2),
    "duplicates": data.clusters(10, spread=0),
    "truncated": truncated,
}


@pytest.mark.parametrize("device", [instruction_set, "cuda"])
@pytest.mark.parametrize("kind", POINTS)
@pytest.mark.halved
def test_distances_and_gradients(kind, device, rng):
    x, y = np.split(POINTS[kind](rng, 2 * ROWS, FEATURES).astype("float32"), 2)
    # Only a few rows have a cotangent, so that the exact gradients are quick to find.
    rows = rng.choice(ROWS, CHECKED, replace=False)
    g = np.zeros((ROWS, ROWS), "float32")
    g[rows] = rng.normal(size=(CHECKED, ROWS))
    with using(device):
        distances, pullback = jax.vjp(cdist, x, y)
        dx, dy = jax.device_get(pullback(g))
    exact.assert_within(np.asarray(distances)[rows], exact.cdist(x[rows], y), 1e-5)
    exact.assert_cdist_gradients(dx[rows], dy, x[rows], y, g[rows])
    np.testing.assert_array_equal(np.delete(dx, rows, 0), 0)
