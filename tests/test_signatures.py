"""A kernel of another kind gets batching and sharding by declaring its signature."""

import jax
import numpy as np
import pytest
from jax import P

from jaxops15._core import auto_axes
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature

# Two results, one of them indices, of a static size, from a reduction that is no sum.
LARGEST = Kernel(
    "largest_products",
    Signature("nd,md->nk,nk", splittable="n", indices=(1,)),
    lambda x, y, sum_axes, k: jax.lax.top_k(jax.numpy.matmul(x, y.mT), k),
)
CALL = Call(np.dtype("float32"), attributes=(("k", 3),))


def largest(x, y):
    return LARGEST(x, y, call=CALL)


@pytest.fixture
def points(rng):
    return rng.normal(size=(2, 8, 4)).astype("float32"), rng.normal(size=(12, 4)).astype("float32")


def assert_right(results, x, y):
    values, indices = results
    np.testing.assert_allclose(values, -np.sort(-x @ y.T)[..., :3], rtol=1e-5)
    np.testing.assert_array_equal(
        indices, np.argsort(-x @ y.T)[..., :3].astype("int32"), strict=True
    )


def test_vmap(points):
    assert_right(jax.vmap(largest, (0, None))(*points), *points)


@pytest.mark.parametrize("specs", [(P("a"), P()), (P(), P("a")), (P(None, "a"), P(None, "a"))])
def test_a_dimension_that_is_not_summed_is_gathered(specs, points):
    x, y = points[0][0], points[1]
    mesh = jax.make_mesh(
        (4,), ("a",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    placed = [
        jax.device_put(a, jax.NamedSharding(mesh, s)) for a, s in zip((x, y), specs, strict=True)
    ]
    results = jax.jit(largest)(*placed)
    assert_right(results, x, y)
    assert [r.sharding.shard_shape(r.shape) for r in results] == [
        (2 if specs[0] == P("a") else 8, 3)
    ] * 2


def test_blocks_for_automatic_axes(points):
    def bind(x, y, call, block_rank):
        assert (x.shape[:block_rank], y.shape[-2:]) == ((2, 4), (12, 4))
        return LARGEST(x, y, call=call)

    x, y = points
    assert_right(auto_axes.per_block(bind, LARGEST.signature, [x, y[None]], CALL, 4), x, y)
