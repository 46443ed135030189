"""Explicit and manual mesh axes, which are part of an array's type."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array

from jaxops15._core.signature import Call, Label, Result, Signature

_Split = dict[Label, tuple[str, ...]]


def vary_alike(operands: Sequence[Array]) -> list[Array]:
    """Inside shard_map, casts operands to one set of varying axes. This transposes to psum."""
    if jax.sharding.get_abstract_mesh().empty:  # As it is off the mesh.
        return list(operands)
    varying = [jax.typeof(a).manual_axis_type.varying for a in operands]
    union = frozenset().union(*varying)
    return [
        jax.lax.pcast(a, tuple(union - own), to="varying") if union - own else a
        for a, own in zip(operands, varying, strict=True)
    ]


def is_split(types: Sequence[Any]) -> bool:
    return any(any(a.sharding.spec) for a in types)


def result_sharding(signature: Signature, types: Sequence[Any], result: Result) -> Any:
    spec = _spec(_split(signature, types), result.labels, result.shape)
    return jax.NamedSharding(_mesh(types), spec)


def per_shard(
    function: Callable[..., Any], signature: Signature, operands: Sequence[Array], call: Call
) -> Any:
    """Calls `function(*shards, call=...)` on each device, and adds up partial sums."""
    types = [jax.typeof(a) for a in operands]
    if not is_split(types):
        return function(*operands, call=call)

    mesh, split = _mesh(types), _split(signature, types)
    specs = _specs(split, signature, types)
    results = signature.result_types(types, call)
    summed = [tuple(name for i in split if r.sums_over(i) for name in split[i]) for r in results]

    def local(*shards: Array) -> Any:
        if not any(summed):
            return function(*vary_alike(shards), call=call)
        partial = jax.tree.leaves(function(*vary_alike(shards), call=call.unrounded()))
        totals = zip(map(jax.lax.psum, partial, summed), results, strict=True)
        return signature.pack(total.astype(wanted.dtype) for total, wanted in totals)

    return jax.shard_map(
        local,
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=specs,
        out_specs=signature.pack(_spec(split, r.labels, r.shape) for r in results),
    )(*_placed(operands, specs))


def per_batch(
    function: Callable[..., Array], text: str, *arrays: Array, splittable: str = ""
) -> Array:
    """Calls plain JAX code that needs the dimensions in the signature `text` whole."""
    signature, call = Signature(text, splittable), Call(arrays[0].dtype)
    return per_shard(lambda *shards, call: function(*shards), signature, arrays, call)


def agreed(cores: Sequence[str], arrays: Sequence[Array], splittable: str) -> list[Array]:
    """Splits arrays alike, as a kernel would, so that plain JAX code can combine them.

    No code may combine two of the `splittable` dimensions: those may still claim one mesh axis.
    """
    types, text = [jax.typeof(a) for a in arrays], ",".join(cores) + "->"
    if not is_split(types):
        return list(arrays)
    split: _Split = {}
    for letter in splittable:
        split |= _split(Signature(text, letter), types)
    return _placed(arrays, _specs(split, Signature(text), types))


def splits(array: Array, axes: Iterable[int]) -> bool:
    """Whether explicit mesh axes split any of these dimensions."""
    return any(jax.typeof(array).sharding.spec[i] for i in axes)


def parts_of(array: Array, axis: int) -> int:
    """Into how many parts explicit mesh axes cut a dimension."""
    sharding = jax.typeof(array).sharding
    return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[axis]))


def gathered(array: Array, axes: Sequence[int] = (-1,)) -> Array:
    """With these dimensions whole on every device."""
    if not splits(array, axes):
        return array
    sharding, whole = jax.typeof(array).sharding, {i % array.ndim for i in axes}
    spec = (None if i in whole else names for i, names in enumerate(sharding.spec))
    return jax.reshard(array, sharding.update(spec=jax.P(*spec)))


def whole(array: Array) -> Array:
    return gathered(array, range(array.ndim))


def placed_like(array: Array, wanted: Any) -> Array:
    """Gives an array the explicit sharding of a type that it broadcasts to."""
    have, spec = jax.typeof(array), narrowed(wanted, array.shape).sharding.spec
    if have.sharding.spec == spec:
        return array
    return jax.reshard(array, jax.NamedSharding(_mesh([wanted, have]), spec))


def explicit_sharding(aval: Any) -> jax.NamedSharding | None:
    return aval.sharding if is_split([aval]) else None


def narrowed(aval: Any, shape: Sequence[Any]) -> Any:
    """A type with some of its dimensions cut down to size one, and so no longer split."""
    spec = (None if n == 1 else axes for n, axes in zip(shape, aval.sharding.spec, strict=True))
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P(*spec)))


def _mesh(types: Sequence[Any]) -> Any:
    meshes = [a.sharding.mesh for a in types]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _split(signature: Signature, types: Sequence[Any]) -> _Split:
    """The mesh axes of each dimension. Where claims conflict, the later one gathers."""
    split: _Split = {}
    for label in (*range(signature.batch_rank(types)), *signature.splittable):
        for a, labels in zip(types, signature.operand_labels(types), strict=True):
            if label in labels and label not in split and a.shape[labels.index(label)] != 1:
                names = tuple(jax.tree.leaves(a.sharding.spec[labels.index(label)]))
                if names and not any(set(names) & set(taken) for taken in split.values()):
                    split[label] = names
    return split


def _placed(arrays: Sequence[Array], specs: Sequence[jax.P]) -> list[Array]:
    mesh = _mesh([jax.typeof(a) for a in arrays])
    pairs = zip(arrays, specs, strict=True)
    return [jax.reshard(a, jax.NamedSharding(mesh, spec)) for a, spec in pairs]


def _specs(split: _Split, signature: Signature, types: Sequence[Any]) -> tuple[jax.P, ...]:
    pairs = zip(signature.operand_labels(types), types, strict=True)
    return tuple(_spec(split, labels, a.shape) for labels, a in pairs)


def _spec(split: _Split, labels: Sequence[Label], shape: Sequence[Any]) -> jax.P:
    return jax.P(*(None if n == 1 else split.get(i) for i, n in zip(labels, shape, strict=True)))
