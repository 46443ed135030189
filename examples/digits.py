"""Trains a nearest-prototype classifier on scikit-learn's handwritten digits.

Each class learns a few prototype images, and scores an image by how near it is to them. One jitted
step uses all five operators, under `grad` and `vmap`.

    python examples/digits.py [--steps 300] [--picture digits.png]
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jaxops15

CLASSES, PROTOTYPES = 10, 6
LEARNING_RATE = 0.01


class Model(NamedTuple):
    prototypes: Array  # (classes, prototypes, pixels)
    gain: Array  # (classes, pixels): how much each pixel matters to each class.
    offset: Array  # (classes,)
    sharpness: Array


def embed(images: Array) -> Array:
    """Spreads ink from 0 to 16 over the real line, as Fisher's transform does a correlation."""
    return jaxops15.atanh((images - 8) / 12)


def nearness(points: Array, prototypes: Array, gain: Array) -> Array:
    """The log of Shepard's inverse-distance weight, summed over one class's prototypes."""
    distances = jaxops15.cdist(points * gain, prototypes * gain)
    return jnp.log(jaxops15.reciprocal(1 + distances**4).sum(-1))


def logits(model: Model, images: Array) -> Array:
    scores = jax.vmap(nearness, (None, 0, 0), 1)(embed(images), model.prototypes, model.gain)
    return jaxops15.addcmul(model.offset, scores - scores.mean(1, keepdims=True), model.sharpness)


def loss(model: Model, images: Array, labels: Array) -> Array:
    is_class = labels[:, None] == jnp.arange(CLASSES)
    return jaxops15.binary_cross_entropy_with_logits(logits(model, images), is_class, pos_weight=3)


@jax.jit
def step(model: Model, power: Model, images: Array, labels: Array) -> tuple[Model, Model, Array]:
    """One step of RMSProp, where `power` is the running mean square of the gradient."""
    value, gradient = jax.value_and_grad(loss)(model, images, labels)
    power = jax.tree.map(lambda p, g: jaxops15.addcmul(0.9 * p, g, g, value=0.1), power, gradient)

    def update(parameter: Array, g: Array, p: Array) -> Array:
        return jaxops15.addcmul(parameter, g, jax.lax.rsqrt(p + 1e-8), value=-LEARNING_RATE)

    return jax.tree.map(update, model, gradient, power), power, value


def initial_model(images: np.ndarray, labels: np.ndarray) -> Model:
    examples = jnp.stack([images[labels == c][:PROTOTYPES] for c in range(CLASSES)])
    gain = jnp.ones((CLASSES, images.shape[1]))
    return Model(embed(examples), gain, jnp.full(CLASSES, -3, float), jnp.array(3, float))


def draw(model: Model, losses: list[float], accuracy: float, path: str) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    curve, gallery = figure.subplots(1, 2, width_ratios=(2, 3))
    curve.semilogy(losses)
    curve.set(xlabel="step", ylabel="training loss", title=f"Held-out accuracy {accuracy:.1%}")
    tiles = np.tanh(np.asarray(model.prototypes)).reshape(CLASSES, PROTOTYPES, 8, 8)
    tiles = np.pad(tiles, ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=np.nan)
    gallery.imshow(tiles.transpose(1, 2, 0, 3).reshape(10 * PROTOTYPES, -1), cmap="gray_r")
    gallery.set(title="Learned prototypes, a column per class", xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--picture", default="digits.png")
    options = parser.parse_args()
    print(jaxops15.info())

    pixels, classes = load_digits(return_X_y=True)
    images, held_images, labels, held_labels = train_test_split(
        pixels.astype("float32"), classes, test_size=0.25, stratify=classes, random_state=0
    )
    model = initial_model(images, labels)
    power = jax.tree.map(jnp.zeros_like, model)
    losses = []
    for _ in (progress := trange(options.steps, desc="training")):
        model, power, value = step(model, power, images, labels)
        losses.append(float(value))
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)

    accuracy = float((logits(model, held_images).argmax(1) == held_labels).mean())
    print(f"held-out accuracy: {accuracy:.1%} of {len(held_labels)} images")
    draw(model, losses, accuracy, options.picture)
    print(f"saved {options.picture}")


if __name__ == "__main__":
    main()
