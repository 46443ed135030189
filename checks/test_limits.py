"""The limits of size in docs/api.md. Each is refused before anything is allocated."""

import jax
import jax.numpy as jnp
import pytest

import jaxops15


def lower(function, shape, platform):
    array = jax.ShapeDtypeStruct(shape, "float16")
    return jax.jit(function).trace(array).lower(lowering_platforms=(platform,))


def nearest(points):
    return jaxops15.knn(points[:1], points, 1)


def sort_with_tangents(keys):
    return jax.jvp(jaxops15.sort, [keys], [keys])


# A function, the largest shape that it takes, where, and whether 64-bit mode lifts the limit.
LIMITS = {
    "argmax": (jaxops15.argmax, (2**31,), "cpu", True),
    "argmin": (jaxops15.argmin, (2**31,), "cpu", True),
    "argsort": (jaxops15.argsort, (2**31,), "cpu", True),
    "argsort to int8": (lambda x: jaxops15.argsort(x, dtype=jnp.int8), (128,), "cpu", False),
    "sort's derivative": (sort_with_tangents, (2**31,), "cpu", True),
    "top_k": (lambda x: jaxops15.top_k(x, 1), (2**31,), "cpu", False),
    "knn": (nearest, (2**31 - 1, 1), "cpu", True),
    "pdist's reference": (jaxops15.pdist, (2**16, 1), "tpu", True),
}


@pytest.mark.parametrize(("function", "shape", "platform", "lifted"), LIMITS.values(), ids=LIMITS)
def test_one_more_is_refused_at_once(function, shape, platform, lifted):
    beyond = (shape[0] + 1, *shape[1:])
    lower(function, shape, platform)
    with pytest.raises(ValueError, match=rf"\b{beyond[0]}\b"):
        lower(function, beyond, platform)
    with jax.enable_x64():
        if lifted:
            lower(function, beyond, platform)
        else:
            with pytest.raises(ValueError, match="cannot hold"):
                lower(function, beyond, platform)


@pytest.mark.parametrize("function", [lambda x: jaxops15.cdist(x, x), jaxops15.pdist])
def test_a_result_that_no_machine_can_address_is_refused_at_once(function):
    with pytest.raises(ValueError, match="more than any machine can address"):
        lower(function, (2**31, 1), "cpu")
