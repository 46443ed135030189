"""Explicit and manual mesh axes, which are part of an array's type."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import split_points
from jaxops15._core.signature import POINTS, Call, Label, Merging, Result, Signature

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


def result_shardings(signature: Signature, types: Sequence[Any], call: Call) -> list[Any]:
    results = signature.result_types(types, call)
    split, mesh = _split(signature, types, results), _mesh(types)
    return [jax.NamedSharding(mesh, _spec(split, r.labels, r.shape)) for r in results]


def per_shard(
    function: Callable[..., Any],
    signature: Signature,
    operands: Sequence[Array],
    call: Call,
    differentiated: bool = False,
) -> Any:
    """Calls `function(*shards, call=...)` on each device, and merges what it gives for parts.

    `differentiated` is for code whose gradient JAX takes, which must not save all the points.
    """
    types = [jax.typeof(a) for a in operands]
    if not is_split(types):
        return function(*operands, call=call)

    results = signature.result_types(types, call)
    mesh, split = _mesh(types), _split(signature, types, results)
    specs = _specs(split, signature, types)
    out_specs = [_spec(split, r.labels, r.shape) for r in results]
    layout = _layout(split, signature, types, results)
    merged = layout.axes if layout and signature.merging and signature.merging.merge else ()
    axes = dict.fromkeys(name for names in split.values() for name in names if name not in merged)
    summed = [tuple(name for name in axes if name not in _names(spec)) for spec in out_specs]

    def evaluate(shards: Sequence[Array], call: Call) -> list[Array]:
        found = jax.tree.leaves(function(*vary_alike(shards), call=call))
        # What is traced off the mesh does not say that it varies.
        return vary_alike([*found, *shards])[: len(found)]

    def local(*shards: Array) -> Any:
        if not (layout or any(summed)):
            return function(*vary_alike(shards), call=call)
        if layout:
            partial = split_points.reduce(
                evaluate, signature, layout, vary_alike(shards), call.unrounded(), differentiated
            )
        else:
            partial = evaluate(shards, call.unrounded())
        totals = zip(map(jax.lax.psum, partial, summed), results, strict=True)
        return signature.pack(total.astype(wanted.dtype) for total, wanted in totals)

    return jax.shard_map(
        local,
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=specs,
        out_specs=signature.pack(out_specs),
    )(*_placed(operands, specs))


def per_batch(
    function: Callable[..., Array],
    text: str,
    *arrays: Array,
    splittable: str = "",
    merging: Merging | None = None,
    dtype: Any = None,
) -> Array:
    """Calls plain JAX code that needs the dimensions in the signature `text` whole.

    With `merging`, `dtype` is that of the result. By default it is the first array's.
    """
    signature = Signature(text, splittable, merging=merging)
    call = Call(arrays[0].dtype if dtype is None else dtype)

    def local(*shards: Array, call: Call) -> Array:
        return function(*shards)

    return per_shard(local, signature, arrays, call, differentiated=True)


def cumsum(array: Array) -> Array:
    """Along the last dimension, which stays split."""
    axes = _names(jax.typeof(array).sharding.spec[-1])

    def local(share: Array) -> Array:
        if not axes:
            return share.cumsum(-1)
        totals = jax.lax.all_gather(share.sum(-1), axes, axis=share.ndim - 1)
        owners = jax.lax.broadcasted_iota(jnp.int32, totals.shape, share.ndim - 1)
        earlier = jnp.where(owners < jax.lax.axis_index(axes), totals, 0)
        return share.cumsum(-1) + earlier.sum(-1, keepdims=True)

    return per_batch(local, "m->m", array, splittable="m")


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


def _split(signature: Signature, types: Sequence[Any], results: Sequence[Result] = ()) -> _Split:
    """The mesh axes of each dimension. Where claims conflict, the later one gathers.

    But points that can go around a ring conflict only with the dimensions of their own arrays.
    """
    split: _Split = {}
    operands = [*zip(signature.operand_labels(types), types, strict=True)]
    arrays = [_full(labels, a) for labels, a in (*operands, *((r.labels, r) for r in results))]
    beside_points = {label for own in arrays if POINTS in own for label in own}
    # A share of a symbolic size might have fewer points than a kernel is asked for.
    is_static = not jax.export.is_symbolic_dim(signature.sizes(types).get(POINTS, 0))
    mergeable = [POINTS] if signature.merging and is_static else []
    for label in (*range(signature.batch_rank(types)), *signature.splittable, *mergeable):
        rivals = [i for i in split if i in beside_points or label not in mergeable]
        for labels, a in operands:
            if label in _full(labels, a) and label not in split:
                names = _names(a.sharding.spec[labels.index(label)])
                if names and not any(set(names) & set(split[i]) for i in rivals):
                    split[label] = names
    return split


def _layout(
    split: _Split, signature: Signature, types: Sequence[Any], results: Sequence[Result]
) -> split_points.Layout | None:
    if not (signature.merging and POINTS in split):
        return None
    others = {name for label, names in split.items() if label != POINTS for name in names}
    operands = map(_full, signature.operand_labels(types), types)
    in_order = [name for name in _mesh(types).axis_names if name in split[POINTS]]
    return split_points.Layout(
        axes=split[POINTS],
        ring=tuple(name for name in in_order if name in others),
        tiled=tuple(name for name in in_order if name not in others),
        in_operands=[POINTS in own for own in operands],
        in_results=[POINTS in _full(r.labels, r) for r in results],
    )


def _full(labels: Sequence[Label], array: Any) -> list[Label]:
    """The dimensions along which an array is neither broadcast nor summed."""
    return [label for label, size in zip(labels, array.shape, strict=True) if size != 1]


def _names(spec: Any) -> tuple[str, ...]:
    """The mesh axes of a PartitionSpec, or of one of its entries."""
    return tuple(jax.tree.leaves([*spec] if isinstance(spec, jax.P) else spec))


def _placed(arrays: Sequence[Array], specs: Sequence[jax.P]) -> list[Array]:
    mesh = _mesh([jax.typeof(a) for a in arrays])
    pairs = zip(arrays, specs, strict=True)
    return [jax.reshard(a, jax.NamedSharding(mesh, spec)) for a, spec in pairs]


def _specs(split: _Split, signature: Signature, types: Sequence[Any]) -> tuple[jax.P, ...]:
    pairs = zip(signature.operand_labels(types), types, strict=True)
    return tuple(_spec(split, labels, a.shape) for labels, a in pairs)


def _spec(split: _Split, labels: Sequence[Label], shape: Sequence[Any]) -> jax.P:
    return jax.P(*(None if n == 1 else split.get(i) for i, n in zip(labels, shape, strict=True)))
