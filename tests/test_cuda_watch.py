"""What the path tests rely on: every module of CUDA kernels says what it launches."""

import numpy as np
import pytest
from paths import gpu, traced

from jaxops15 import reciprocal

pytestmark = pytest.mark.arithmetic

X = np.ones(1 << 15, "float32")


def test_launches_are_planned_for_the_multiprocessors_that_are_set(cuda):
    blocks = []
    for multiprocessors in (1, 64):
        with gpu(multiprocessors=multiprocessors):
            blocks.append(traced(reciprocal, X)[1].blocks["FlatMap"])
    assert blocks[0] < blocks[1]


def test_every_kernel_is_listed_and_only_watched_launches_count(cuda):
    before = cuda.module.count_launches()
    assert any("DirectTile" in name for name in before)
    cuda.module.set_watched(False)
    try:
        assert traced(reciprocal, X)[1] == []
    finally:
        cuda.module.set_watched(True)
    traced(reciprocal, X)
    after = cuda.module.count_launches()
    (changed,) = (name for name in after if after[name] != before[name])
    assert "Reciprocal" in changed
    assert after[changed] == before[changed] + 1
