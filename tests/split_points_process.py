"""One of several processes, which each have a share of the queries and of the points."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import jaxops15

parser = argparse.ArgumentParser()
parser.add_argument("--coordinator")
parser.add_argument("--processes", type=int)
parser.add_argument("--index", type=int)
options = parser.parse_args()
jax.distributed.initialize(
    options.coordinator,
    options.processes,
    options.index,
    coordinator_bind_address=options.coordinator,
)


def loss(x, y):
    distances, indices = jaxops15.knn(x, y, 25)
    sums = jaxops15.kernel_logsumexp(x, y, metric="sqeuclidean")
    least = jaxops15.pair_reduce(lambda a, b: ((a - b) ** 2).sum(), x, y, "min")
    return distances.mean() + sums.sum() + jnp.sin(least).sum(), (indices, sums, least)


# Small integers tie often, and each process has fewer than k points.
rng = np.random.default_rng(0)
x, y = (np.float32(rng.integers(0, 4, (rows, 3))) for rows in (8, 40))
everything = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
expected = jax.device_get(everything(x, y))

mesh = jax.make_mesh((jax.device_count(),), ("a",), (jax.sharding.AxisType.Explicit,))
for queries in (P("a"), P()):
    shares = [
        jax.make_array_from_callback(a.shape, jax.NamedSharding(mesh, spec), a.__getitem__)
        for a, spec in ((x, queries), (y, P("a")))
    ]
    with jax.set_mesh(mesh):
        compiled = everything.lower(*shares).compile()
        actual = compiled(*shares)
    assert "all-gather" not in compiled.as_text()
    assert actual[0][1].addressable_data(0).shape == (len(y) // options.processes, 3)
    for ours, whole in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        (own,) = ours.addressable_shards
        np.testing.assert_allclose(own.data, whole[own.index], rtol=0, atol=2e-5)
print(f"process {jax.process_index()} of {jax.process_count()} agrees")
