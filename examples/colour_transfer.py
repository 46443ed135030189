"""Gives each of scikit-learn's two photographs the other's colours, by optimal transport.

Sinkhorn's algorithm matches a sample of each picture's pixels, and the plan is then applied to all
273,280. As a matrix, that last step alone would take 9 GB.

    python examples/colour_transfer.py [--samples 8192] [--steps 100] [--picture colours.png]
"""

import argparse
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image
from tqdm import tqdm

import jaxops15

# The plan blurs colours by about the root of this, where a channel runs from 0 to 1.
EPSILON = 0.003


def soft_minimum(x: Array, y: Array, potential: Array, epsilon: float) -> Array:
    """For each x, a smooth minimum over the y of cost minus potential."""
    log_weights = potential / epsilon - jnp.log(len(y))
    sums = jaxops15.kernel_logsumexp(x, y, log_weights, scale=1 / epsilon, metric="sqeuclidean")
    return -epsilon * sums


@jax.jit
def step(x: Array, y: Array, g: Array, epsilon: float) -> tuple[Array, Array]:
    f = soft_minimum(x, y, g, epsilon)
    return f, soft_minimum(y, x, f, epsilon)


def sinkhorn(x: Array, y: Array, epsilons: Iterable[float]) -> tuple[Array, Array]:
    """The potentials of the transport between two uniform samples, after a step per epsilon."""
    f, g = jnp.zeros(len(x)), jnp.zeros(len(y))
    for epsilon in epsilons:
        f, g = jax.block_until_ready(step(x, y, g, epsilon))
    return f, g


def transport(x: Array, y: Array, potential: Array, epsilon: float) -> Array:
    """The mean of the y to which the plan sends each x, which need not be in the sample."""
    return jaxops15.kernel_matmul(
        x,
        y,
        y,
        log_weights=potential / epsilon,
        scale=1 / epsilon,
        normalize=True,
        metric="sqeuclidean",
    )


def draw(pictures: dict[str, np.ndarray], path: str) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    for panel, (title, picture) in zip(figure.subplots(2, 2).flat, pictures.items(), strict=True):
        panel.imshow(picture.clip(0, 1))
        panel.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=8192, help="pixels from each picture")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--picture", default="colours.png")
    options = parser.parse_args()

    temple, flower = (load_sample_image(f"{name}.jpg") / 255 for name in ("china", "flower"))
    rng = np.random.default_rng(0)
    x, y = (jnp.asarray(rng.choice(a.reshape(-1, 3), options.samples)) for a in (temple, flower))
    # Starting blurred, and sharpening over the first half, takes far fewer steps.
    epsilons = np.geomspace(1, EPSILON**2, options.steps).clip(EPSILON).tolist()
    f, g = sinkhorn(x, y, tqdm(epsilons, desc="matching colours"))

    def recoloured(picture: np.ndarray, colours: Array, potential: Array) -> np.ndarray:
        pixels = transport(jnp.asarray(picture).reshape(-1, 3), colours, potential, EPSILON)
        print(f"mean colour is off by {abs(pixels.mean(0) - colours.mean(0)).max():.4f}")
        return np.asarray(pixels).reshape(picture.shape)

    pictures = {
        "Temple": temple,
        "Flower": flower,
        "Temple, in the flower's colours": recoloured(temple, y, g),
        "Flower, in the temple's colours": recoloured(flower, x, f),
    }
    draw(pictures, options.picture)
    print(f"saved {options.picture}")


if __name__ == "__main__":
    main()
