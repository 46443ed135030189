"""What a function of pairs cannot do. Each error says what to do in its place."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops15._core import compat


@contextlib.contextmanager
def flax_variables_unchanged(label: str) -> Iterator[None]:
    """Linen makes a layer's weights at its first call. Made here, they would be dead tracers."""
    if (linen := sys.modules.get("flax.linen")) is None:
        yield
        return
    before: dict[Any, list[Any]] = {}

    def note(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if (scope := context.module.scope) and scope.root not in before:
            before[scope.root] = jax.tree.leaves(scope.root.variables())
        return method(*args, **kwargs)

    refusal = TypeError(
        f"{label} creates or changes the variables of a Flax module, which cannot be done for "
        "each pair. Call the module once beforehand, on a row of zeros, so that they exist."
    )
    try:
        with linen.intercept_methods(note):
            yield
    except sys.modules["flax.errors"].JaxTransformError as error:
        raise refusal from error
    for root, known in before.items():
        # The scope of an `apply` within the function has ended.
        if not root.invalid and {*map(id, jax.tree.leaves(root.variables()))} - {*map(id, known)}:
            raise refusal


def require_arguments(label: str, f: Any, count: int) -> None:
    if not callable(f):
        raise TypeError(f"{label} must be a function, not {type(f).__name__}.")
    try:
        signature = inspect.signature(f, follow_wrapped=False)
    except ValueError:  # Some built-in functions have none.
        return
    try:
        signature.bind(*range(count))
    except TypeError:
        wanted = {
            1: "one argument, the scaled distance. Close over anything else",
            2: "two arguments, a row of each side. Close over anything else",
            3: "three arguments: the displacement, a row of x and a row of y. If there is no x or "
            "y, write lambda displacement, *_",
        }
        raise TypeError(f"{label} takes {signature}, but it must take {wanted[count]}.") from None


def require_real(label: str, dtypes: Sequence[Any]) -> None:
    for dtype in dtypes:
        if not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
            raise TypeError(
                f"{label} must return real numbers, not {dtype}. Return the real and "
                "imaginary parts as a tuple."
            )


def require_no_effect(label: str, jaxpr: Any) -> None:
    """Pairs are visited in no order, perhaps several times, and with padding among them."""
    if any(compat.is_reference(v.aval) for v in compat.inputs_of(jaxpr)):
        raise TypeError(
            f"{label} uses a Ref from outside. Read it beforehand and close over the value, or "
            "return what you would write, and write the result."
        )
    for effect in (effect for equation in jaxpr.eqns for effect in equation.effects):
        if compat.is_of_named_axis(effect):
            raise TypeError(
                f"{label} uses the axis {effect.name!r} in an operation that depends on the pair. "
                "Call axis_index outside and close over it, or apply the collective to the result."
            )
        if compat.is_ordered(effect):
            raise TypeError(
                f"{label} has an ordered callback, but pairs have no order. Use "
                "jax.pure_callback, or jax.debug.callback without ordered=True."
            )
