"""The one place where an array's bits are read as another type."""

import jax
from jax import Array
from jax.typing import DTypeLike


def bitcast(x: Array, dtype: DTypeLike) -> Array:
    """To a dtype of the same size.

    XLA evaluates a gather of constants while it compiles, and may lay the result out by columns.
    If it then evaluates a bitcast too, it takes that result to be laid out by rows. The barrier
    keeps it from that. `jnp.signbit`, `copysign`, `frexp` and `nextafter` have the same fault.
    """
    return jax.lax.bitcast_convert_type(jax.lax.optimization_barrier(x), dtype)
