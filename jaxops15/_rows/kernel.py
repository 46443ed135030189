"""Kernels over rows. Their operands have shape (..., n, i), and a row runs along n."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core import autodiff, compat, mesh_axes
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Fold, Result, Signature

_INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_FLOATS = ["bfloat16", "float16", "float32", "float64"]
NATIVE_DTYPES = frozenset(map(jnp.dtype, ["bool", *_INTEGERS, *_FLOATS]))


class _RowSignature(Signature):
    def __init__(self, text: str, splittable: str, moved: int) -> None:
        super().__init__(text, splittable)
        self.moved = moved

    def result_types(self, operands: Sequence[Any], call: Call) -> list[Result]:
        return [
            result._replace(dtype=operands[i].dtype) if i < self.moved else result
            for i, result in enumerate(super().result_types(operands, call))
        ]


class RowKernel(Kernel):
    """A custom call on CPU, and XLA's own operation elsewhere.

    Args:
        name: Of the native handler.
        text: The signature.
        reference: As `reference(*operands, axis, dtype, **attributes)`. Nothing is converted.
        moved: How many results hold the elements of the operand in the same place, and so have its
            type. The others have the call's dtype.
        splittable: As for `Signature`.
    """

    def __init__(
        self,
        name: str,
        text: str,
        reference: Callable[..., Any],
        moved: int = 0,
        splittable: str = "i",
    ) -> None:
        super().__init__(name, _RowSignature(text, splittable, moved), reference, cpu=True)
        self._moved = moved

    def __call__(self, *operands: Array, call: Call) -> Any:
        if len({a.shape for a in operands}) > 1:  # Under vmap, when only one is batched.
            operands = tuple(jnp.broadcast_arrays(*operands))
        if {call.dtype, *(a.dtype for a in operands)} <= NATIVE_DTYPES:
            return super().__call__(*operands, call=call)
        return self.reference(*operands, call=call)

    def reference(self, *operands: Array, call: Call) -> Any:
        def local(*shards: Array, call: Call) -> Any:
            # XLA's fastest ways need the last axis, so a dimension of size one must not follow it.
            last = shards[0].shape[-1] == 1
            axis = shards[0].ndim - 2
            rows = (a.squeeze(-1) if last else a for a in shards)
            results = self._reference(*rows, axis, call.dtype, **dict(call.attributes))
            return self.signature.pack(
                jnp.expand_dims(a, -1) if last else a for a in jax.tree.leaves(results)
            )

        return mesh_axes.per_shard(local, self.signature, [*map(jnp.asarray, operands)], call)

    def define_jvp(self, rule: Callable[..., Any]) -> None:
        """`rule(*operands, *tangents, call=call)` gives the results and their tangents.

        It must be linear in the tangents, and JAX transposes it. A tangent of zero is None.
        """

        def jvp(operands: Sequence[Array], tangents: Sequence[Any], call: Call) -> tuple[Any, Any]:
            moving = [t if autodiff.is_moving(t) else None for t in tangents]
            if all(t is None for t in moving):
                return self.with_zero_tangents(*operands, call=call)
            types = jax.tree.leaves(self._result_types(*map(jax.typeof, operands), call=call))
            results, slopes = (
                self.signature.pack(map(_placed, arrays, types))
                for arrays in rule(*operands, *moving, call=call)
            )
            return results, slopes

        self.set_jvp(jvp)

    def define_constant(self) -> None:
        """For a kernel whose results are integers."""
        self.set_jvp(lambda operands, _, call: self.with_zero_tangents(*operands, call=call))

    def with_zero_tangents(self, *operands: Array, call: Call) -> tuple[Any, Any]:
        results = self(*operands, call=call)
        return results, jax.tree.map(lambda a: _placed(None, jax.typeof(a)), results)

    def _result_types(self, *operands: Any, call: Call, **_: Any) -> Any:
        types = jax.tree.leaves(super()._result_types(*operands, call=call))
        return self.signature.pack(
            aval.update(weak_type=operands[i].weak_type) if i < self._moved else aval
            for i, aval in enumerate(types)
        )


class RankKernel(Kernel):
    """Asks n questions about a row of m elements, in that row's own dtype."""

    def __init__(self, name: str, of_row: Callable[..., Array]) -> None:
        signature = Signature("m,n->n", splittable="n", folds=[Fold("n", 1)])
        super().__init__(name, signature, of_row, cpu=True)

    def reference(self, *operands: Array, call: Call) -> Any:
        def local(*shards: Array, call: Call) -> Array:
            one = functools.partial(self._reference, **dict(call.attributes))
            return jnp.vectorize(one, signature="(m),(n)->(n)")(*shards).astype(call.dtype)

        return mesh_axes.per_shard(local, self.signature, [*map(jnp.asarray, operands)], call)


def call_of(dtype: Any, **attributes: Any) -> Call:
    return Call(np.dtype(dtype), attributes=tuple(attributes.items()))


def take(rows: Array, indices: Array) -> Array:
    """The elements at distinct indices of each row. Derivatives of selections come from this."""

    def local(rows: Array, indices: Array, call: Call) -> Array:
        others = (*range(rows.ndim - 2), rows.ndim - 1)
        axis = (rows.ndim - 2,)
        numbers = jax.lax.GatherDimensionNumbers((), axis, axis, others, others)
        return jax.lax.gather(
            rows,
            indices[..., None],
            numbers,
            (1,) * rows.ndim,
            unique_indices=True,
            mode="promise_in_bounds",
        )

    return mesh_axes.per_shard(local, _TAKE, [rows, indices], Call(rows.dtype))


_TAKE = Signature("ni,ki->ki", splittable="i")


def _placed(a: Array | None, wanted: Any) -> Any:
    """A result or its tangent, split as the kernel's result is. None becomes a symbolic zero."""
    return compat.Zero(wanted.to_tangent_aval()) if a is None else mesh_axes.placed_like(a, wanted)
