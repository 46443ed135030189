"""What `pair_reduce` means, with all the pairs in memory."""

import jax
import jax.numpy as jnp
import numpy as np
from plugins.sharing import expected_of

REDUCTIONS = {
    "sum": jnp.sum,
    "logsumexp": jax.nn.logsumexp,
    "min": jnp.min,
    "max": jnp.max,
    "argmin": jnp.argmin,
    "argmax": jnp.argmax,
}


def all_pairs(f, x, y):
    with jax.default_matmul_precision("highest"):
        return jax.vmap(jax.vmap(f, (None, 0)), (0, None))(x, y)


def dense(f, x, y, reduce="sum"):
    return jax.tree.map(lambda a: REDUCTIONS[reduce](a, 1), all_pairs(f, x, y))


def rows(rng, *shapes, dtype="float32"):
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def in_float64(function, *args):
    """Its result for the same arguments, computed in float64 and then rounded. It is plain JAX."""

    def cast(source, target):
        return lambda a: np.asarray(a, target) if a.dtype == source else np.asarray(a)

    with jax.enable_x64(True):
        exact = expected_of(function, *jax.tree.map(cast("float32", "float64"), args))
    exact = jax.tree.map(cast("int64", "int32"), exact)
    return jax.tree.map(cast("float64", "float32"), exact)


def gaussian(a, b):
    return jnp.exp(-((a - b) ** 2).sum())


def pull(a, b):
    """Infinite where the rows coincide."""
    return (b - a) / jnp.linalg.norm(b - a) ** 3
