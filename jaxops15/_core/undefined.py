"""Rows of a result that have no value, and so have no derivatives either."""

import string
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxops15._core import autodiff, mesh_axes
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature

# The product with NaN, except that 0 stays 0: a row that no cotangent asks for spoils nothing.
_TIMES_NAN = Kernel("times_nan", Signature("->"), lambda x, sum_axes: jnp.where(x == 0, 0, jnp.nan))


def _times_nan(x: Array) -> Array:
    return _TIMES_NAN(x, call=Call(x.dtype))


autodiff.define_linear(_TIMES_NAN, lambda _, g, call: _TIMES_NAN(g, call=call))


def marked(
    undefined: Array, results: Sequence[Array], rows: Sequence[Array], shared: Sequence[Array]
) -> list[Array]:
    """The results, with NaN or -1 in the `undefined` rows (n,).

    Those rows' derivatives are NaN, for their own `rows` and for all that is `shared`.
    """

    def total(a: Array, first_axis: int) -> Array:
        return _times_nan(a).sum(range(first_axis, a.ndim)).astype(jnp.float32)

    def mark(result: Array) -> Array:
        further = range(1, result.ndim)
        cores = "n" + string.ascii_uppercase[: len(further)], "n", "n"
        result, flags, own = mesh_axes.agreed(cores, (result, undefined, inputs), "n")
        bad = jnp.array(-1).astype(result.dtype)
        if _is_real(result):
            spread = jnp.zeros_like(result) + jnp.expand_dims(own, further).astype(result.dtype)
            # Under vmap, the value must have any batch that its derivatives have.
            bad = autodiff.with_derivatives(jnp.where(True, jnp.nan, spread), _times_nan(spread))
        return jnp.where(jnp.expand_dims(flags, further), bad, result)

    terms = [total(a, 1) for a in rows if _is_real(a)]
    inputs = sum(
        [*terms, *(total(a, 0) for a in shared if _is_real(a))],
        jnp.zeros(undefined.shape, jnp.float32),
    )
    return [*map(mark, results)]


def _is_real(a: Array) -> bool:
    return jnp.issubdtype(a.dtype, jnp.floating)
