"""Trains a small distance-based classifier, with its data split over several processes.

Start one copy per machine. Here are two on one machine:

    python examples/distributed.py --coordinator 127.0.0.1:7777 --processes 2 --index 0 &
    python examples/distributed.py --coordinator 127.0.0.1:7777 --processes 2 --index 1

Without arguments it runs alone, and prints the same losses. Nothing here is particular to
jaxops15: its operators follow JAX's sharding, and only gradients cross between the processes.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P

import jaxops15

POINTS, FEATURES, CLASSES = 4096, 16, 8


def loss(centres: Array, points: Array, labels: Array) -> Array:
    logits = 8 - jaxops15.cdist(points, centres)
    return jaxops15.binary_cross_entropy_with_logits(logits, labels[:, None] == jnp.arange(CLASSES))


@jax.jit
def step(centres: Array, points: Array, labels: Array) -> tuple[Array, Array]:
    value, gradient = jax.value_and_grad(loss)(centres, points, labels)
    return centres - 50 * gradient, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--coordinator", help="host:port of process 0")
    parser.add_argument("--processes", type=int, help="how many there are")
    parser.add_argument("--index", type=int, help="of this process, from 0")
    options = parser.parse_args()
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.index,
            coordinator_bind_address=options.coordinator,
        )

    # Every process makes the same data here, and keeps its own rows. A real job would load those.
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASSES, size=POINTS)
    points = 2 * rng.normal(size=(CLASSES, FEATURES))[labels] + rng.normal(size=(POINTS, FEATURES))
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Explicit,))
    by_rows = jax.NamedSharding(mesh, P("data"))
    data = [jax.make_array_from_callback(a.shape, by_rows, a.__getitem__) for a in (points, labels)]

    with jax.set_mesh(mesh):
        centres = jnp.zeros((CLASSES, FEATURES))
        for i in range(10):
            centres, value = step(centres, *data)
            if jax.process_index() == 0:
                print(f"step {i}: loss {float(value):.7f} on {jax.process_count()} process(es)")


if __name__ == "__main__":
    main()
