"""A native kernel as a JAX primitive."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import compat, lowering, mesh_axes, native
from jaxops15._core.arguments import compute_dtype
from jaxops15._core.signature import Call, Signature

# Not far beyond this, XLA's own count overflows and it aborts the process.
_MOST_BYTES = 2**57

# Those that have handlers.
KERNELS: dict[str, "Kernel"] = {}


class Kernel:
    """A custom call on CPU and CUDA, and its reference on other platforms.

    Args:
        name: Of the native handler.
        signature: Of the operands and the results.
        reference: The same computation in plain JAX, as `reference(*operands, sum_axes=...,
            **attributes)`. Its floating operands arrive in the compute dtype.
        cuda_scratch: The bytes of scratch that the CUDA handler would like, as
            `cuda_scratch(operands, call)` of abstract operands. Handlers make do with less.
            Without this, the kernel has no CUDA handler, and is its reference there too.
        cpu: Whether it has a CPU handler. By default it has one if it has one for CUDA.
    """

    def __init__(
        self,
        name: str,
        signature: Signature,
        reference: Callable[..., Any],
        cuda_scratch: lowering.Scratch | None = None,
        cpu: bool = False,
    ) -> None:
        self.name = name
        self.signature = signature
        self.cuda_scratch = cuda_scratch
        self.cpu = cpu or bool(cuda_scratch)
        self._reference = reference

        self.primitive = compat.new_primitive(
            f"jaxops15_{name}",
            len(signature.results) > 1,
            self._result_types,
            _at_its_precision(self._batch),
        )
        lowering.register(self)
        if self.cpu:
            KERNELS[name] = self

    def __call__(self, *operands: Array, call: Call) -> Any:
        if lowering.in_combiner.get():
            return self.reference(*operands, call=call)
        return self.primitive.bind(*mesh_axes.vary_alike(operands), call=call)

    def set_jvp(self, rule: Callable[..., Any]) -> None:
        """`rule(primals, tangents, call)` gives the results and their tangents."""
        self.jvp_rule = rule
        compat.set_jvp(self.primitive, _at_its_precision(rule))

    def set_transpose(self, rule: Callable[..., Any]) -> None:
        """`rule(cotangents, *operands, call)` gives a cotangent or None for each operand."""
        self.transpose_rule = rule
        compat.set_transpose(self.primitive, _at_its_precision(rule))

    def reference(self, *operands: Array, call: Call) -> Any:
        """What the kernel computes, in plain JAX."""

        def local(*shards: Array, call: Call) -> Any:
            compute = compute_dtype(call.dtype)
            wide = (
                a.astype(compute) if jnp.issubdtype(a.dtype, jnp.floating) else a for a in shards
            )
            results = self._reference(*wide, sum_axes=call.sum_axes, **dict(call.attributes))
            types = self.signature.result_types(shards, call)
            pairs = zip(jax.tree.leaves(results), types, strict=True)
            return self.signature.pack(result.astype(wanted.dtype) for result, wanted in pairs)

        # Inside a transformation, a constant may have become a Python scalar.
        return mesh_axes.per_shard(local, self.signature, [*map(jnp.asarray, operands)], call)

    def _result_types(self, *operands: Any, call: Call, **_: Any) -> Any:
        results = self.signature.result_types(operands, call)
        for result in results:
            size = math.prod(result.shape) * result.dtype.itemsize
            if not jax.export.is_symbolic_dim(size) and size > _MOST_BYTES:
                raise ValueError(
                    f"jaxops15's {self.name} would have a result of shape {result.shape}, which is "
                    f"{size} bytes: more than any machine can address. Work on pieces."
                )
        shardings = mesh_axes.result_shardings(self.signature, operands, call)
        # An operand's type brings along the mesh axes that it varies over.
        return self.signature.pack(
            operands[0].update(
                shape=result.shape,
                dtype=result.dtype,
                weak_type=call.weak_type and result.dtype == call.dtype,
                sharding=sharding,
            )
            for result, sharding in zip(results, shardings, strict=True)
        )

    def _batch(
        self, operands: Sequence[Array], axes: Sequence[int | None], call: Call
    ) -> tuple[Any, Any]:
        # The new batch dimension stays where it is if it can, since moving it is a copy.
        size, axis, core = max(
            (a.ndim, i, core)
            for a, i, core in zip(operands, axes, self.signature.operands, strict=False)
            if i is not None
        )
        new = axis if axis < size - len(core) else 0
        aligned = (
            jnp.expand_dims(a, new) if i is None else jnp.moveaxis(a, i, new)
            for a, i in zip(operands, axes, strict=True)
        )
        sum_axes = tuple(i + (i >= new) for i in call.sum_axes)
        results = self(*aligned, call=call.but(sum_axes=sum_axes))
        return results, jax.tree.map(lambda _: new, results)


class LoweredKernel(Kernel):
    """A handler's call that only a lowering for the CPU makes, and so needs no reference."""

    def __init__(self, name: str, signature: Signature) -> None:
        super().__init__(name, signature, _no_reference)
        lower = functools.partial(lowering.lower_native, self, native.target(name), None)
        compat.set_lowering(self.primitive, lower, "cpu")


def _no_reference(*_: Array, **__: Any) -> Any:
    raise AssertionError("a native call was lowered for a platform that has no handler for it")


def _at_its_precision(rule: Callable[..., Any]) -> Callable[..., Any]:
    def scoped(*args: Any, call: Call) -> Any:
        with jax.enable_x64(call.needs_x64):
            return rule(*args, call=call)

    return scoped


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The checks that `jax.export` must skip to allow jaxops15's custom calls.

    A process that runs the exported program must import jaxops15 first.

    >>> export = jax.export.export(jaxops15.atanh, disabled_checks=jaxops15.export_checks())
    >>> saved = export(jax.ShapeDtypeStruct((2,), "float32"))
    >>> saved.call(jnp.array([0.0, 1.0]))
    Array([ 0., inf], dtype=float32)
    """
    names = native.handlers_of(native.cpu)
    return tuple(jax.export.DisabledSafetyCheck.custom_call(native.target(k)) for k in names)
