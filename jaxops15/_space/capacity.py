"""The room in a list, and the error if pairs need more, also where their count is traced."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, compat, lowering
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature
from jaxops15._pairs import scratch


def read(function: str, name: str, value: Any) -> int:
    if (value := arguments.static_integer(function, name, value)) < 0:
        raise ValueError(f"{function}: {name} must not be negative, but it is {value}.")
    return value


def require(needed: Any, max_pairs: int) -> None:
    """On the host. ffi/targets/capacity.cc has the same words."""
    if (needed := int(needed)) > max_pairs:
        raise ValueError(
            f"radius_pairs: max_pairs is {max_pairs}, but there are {needed} pairs. Pass "
            f'max_pairs={needed} or more, or overflow="truncate" to list the first.'
        )


def fits(counts: Array, max_pairs: int) -> Array:
    """True, or an error when the program runs. Only where that cannot be raised is it False.

    The check is dropped unless something uses its result.
    """
    needed = counts.max(initial=0)[None]
    return _kernel(needed, call=Call(needed.dtype, attributes=(("max_pairs", max_pairs),)))[0] >= 0


def _marked(needed: Array, max_pairs: int) -> Array:
    return jnp.where(needed > min(max_pairs, jnp.iinfo(needed.dtype).max), -1, needed)


def _by_callback(needed: Array, *, max_pairs: int, sum_axes: tuple[int, ...]) -> Array:
    def on_host(needed: Any) -> bool:
        require(needed.max(), max_pairs)
        return True

    def ask_host() -> Array:
        return jax.pure_callback(on_host, jax.ShapeDtypeStruct((), bool), needed)

    passed = jax.lax.cond(_marked(needed, max_pairs).min() < 0, ask_host, lambda: True)
    return jnp.where(passed, needed, -1)


class _Capacity(Kernel):
    def _batch(
        self, operands: Sequence[Array], axes: Sequence[int | None], call: Call
    ) -> tuple[Any, Any]:
        # Devices that share a batch must all fail, or the others would wait in the next collective.
        return self(operands[0].max(axes[0], initial=0), call=call), None


_kernel = _Capacity("capacity", Signature("u->u"), _by_callback, scratch.none)


def _lower_elsewhere(ctx: Any, needed: Any, *, call: Call, **_: Any) -> Any:
    if compat.can_call_python(ctx):
        return lowering.lower_reference(_kernel, ctx, needed, call=call)
    marked = functools.partial(_marked, **dict(call.attributes))
    return compat.inline(ctx, marked, [needed], call.needs_x64)


compat.set_lowering(_kernel.primitive, _lower_elsewhere)
