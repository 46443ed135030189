"""Fits an orbit to noisy positions, through a kernel that solves Kepler's equation.

The solver loops until it converges, and nobody writes its derivatives. The fit starts from a
circle, where that loop takes no step at all, so the derivatives come from the two steps after it.

    python examples/kepler.py [--picture kepler.png]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import jaxops15

NEWTON = """
T residual(T E, T M, T e) { return E - e * sin(E) - M; }
T newton(T E, T M, T e) { return E - residual(E, M, e) / (1 - e * cos(E)); }
"""
SOLVE = """
T E = M + copysign(0.85, sin(M)) * e;  // Danby's first guess.
for (int i = 0; i < 50 && abs(residual(E, M, e)) > sqrt(epsilon); ++i) E = newton(E, M, e);
"""
# From a solution, one step makes the first derivatives right, and another the second.
FINISH = "return newton(newton(E, M, e), M, e);"

# E, from the mean anomaly M = E - e sin(E).
eccentric_anomaly = jaxops15.elementwise(["M", "e"], SOLVE + FINISH, preamble=NEWTON, name="kepler")

NAMES = "axis", "eccentricity", "period", "phase"
TRUTH = np.array([1.5, 0.6, 3.0, 0.4], np.float32)
CIRCLE = np.array([1.0, 0.0, 2.9, 0.0], np.float32)
NOISE = 0.04


def positions(orbit: Array, times: Array) -> Array:
    axis, e, period, phase = orbit
    angle = eccentric_anomaly(2 * jnp.pi * times / period + phase, e)
    return axis * jnp.stack([jnp.cos(angle) - e, jnp.sqrt(1 - e * e) * jnp.sin(angle)])


def misfits(orbit: Array, times: Array, seen: Array) -> Array:
    return (positions(orbit, times) - seen).ravel() / NOISE


@jax.jit
def step(orbit: Array, times: Array, seen: Array) -> Array:
    """Half a step of Gauss and Newton's method, which keeps the eccentricity below 1."""
    jacobian = jax.jacfwd(misfits)(orbit, times, seen)
    return orbit - jnp.linalg.lstsq(jacobian, misfits(orbit, times, seen))[0] / 2


@jax.jit
def standard_errors(orbit: Array, times: Array, seen: Array) -> Array:
    curvature = jax.hessian(lambda orbit: (misfits(orbit, times, seen) ** 2).sum() / 2)(orbit)
    return jnp.sqrt(jnp.diag(jnp.linalg.inv(curvature)))


def draw(orbits: list[Array], seen: Array, path: str) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    sky, slopes = figure.subplots(1, 2)
    turn = jnp.linspace(0, 1, 400)
    curves = jax.jit(jax.vmap(lambda orbit: positions(orbit, orbit[2] * turn)))(jnp.stack(orbits))
    sky.plot(*curves[0], "--", color="gray", label="first guess")
    sky.plot(*curves[1:-1].transpose(1, 2, 0), color="gray", alpha=0.25)
    sky.plot(*curves[-1], label="fit")
    sky.plot(*seen, ".", label="observed")
    sky.plot(0, 0, "k*")
    sky.set(aspect="equal", title=f"From a circle to eccentricity {orbits[-1][1]:.3f}")
    sky.legend(loc="center left", bbox_to_anchor=(0.1, 0.5))

    unfinished = jaxops15.elementwise(["M", "e"], SOLVE + "return E;", preamble=NEWTON)
    mean = 2 * jnp.pi * turn
    slopes.plot(mean, jnp.sin(mean), color="lightgray", linewidth=7, label="exact: sin M")
    for label, solver in {"with two last steps": eccentric_anomaly, "without": unfinished}.items():
        slopes.plot(mean, jax.vmap(jax.grad(solver, 1), (0, None))(mean, 0.0), label=label)
    slopes.set(xlabel="M", ylabel="dE / de", title="The derivative at eccentricity 0")
    slopes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", default="kepler.png")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    times = jnp.asarray(rng.uniform(0, 6, 80), jnp.float32)
    seen = jax.jit(positions)(TRUTH, times) + rng.normal(0, NOISE, (2, len(times)))
    orbits = [jnp.asarray(CIRCLE)]
    for _ in range(20):
        orbits.append(step(orbits[-1], times, seen))

    errors = standard_errors(orbits[-1], times, seen)
    for name, fitted, error, truth in zip(NAMES, orbits[-1], errors, TRUTH, strict=True):
        print(f"{name:12} {fitted:.4f} +- {error:.4f}, truly {truth:.1f}")
    draw(orbits, seen, options.picture)
    print(f"saved {options.picture}")


if __name__ == "__main__":
    main()
