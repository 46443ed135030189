"""The derivatives of kernel sums. Each is a sum over the pairs again, and native to second order.

A sum is linear in its values, and so is its own tangent for them. Every other tangent comes from
one kernel, whose transpose is the gradient. The Hessian is symmetric, so one kernel serves it in
every order of the two modes.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core import autodiff, compat, maps, mesh_axes
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call
from jaxops15._pairs import sum_kernels
from jaxops15._pairs.sum_reference import LETTERS, Curvature, SecondTangent, Sum, Tangent, unpacked

Arrays = Mapping[str, Any]  # By letter, in the order of LETTERS.

_OF_QUERIES = "xws"


def placeholder(like: Array, rank: int = 2) -> Array:
    """For an operand with `rank` core dimensions that is not read, beside the matrix `like`."""
    return jnp.zeros((1,) * (like.ndim - 2 + rank), like.dtype)


def _operands(tangents: Arrays, of: Sum) -> list[Array]:
    return [tangents.get(k, placeholder(of.x, 1 if k in "sb" else 2)) for k in LETTERS]


def _bare(call: Call) -> Call:
    """The call of the sum itself."""
    return call.without("wrt", "moving", "outer").but(sum_axes=())


def _tangent(tangents: Arrays, of: Sum, call: Call) -> Array:
    if [*tangents] == ["v"]:
        return sum_kernels.sums(*of._replace(v=tangents["v"]).arguments(), call=_bare(call))[0]
    call = _bare(call).with_attributes(moving="".join(tangents))
    return sum_kernels.tangent(*_operands(tangents, of), *of.operands(), call=call)


def _gradient(g: Array, of: Sum, side: str, call: Call) -> Array:
    return sum_kernels.gradients[side](g, *_for_side(of, side).operands(), call=call)


def _curvature(tangents: Arrays, g: Array, of: Sum, side: str, call: Call) -> Array:
    """The tangent of `_gradient`. That of g is among the `tangents`, if it has one."""
    reduction, of = dict(call.attributes)["reduction"], _for_side(of, side)
    arguments = {k: t for k, t in tangents.items() if k != "g" and (k, side) != ("v", "v")}
    of_weights = {k: t for k, t in arguments.items() if k != "v"}
    dsums = dlog_totals = placeholder(of.x)
    if reduction == "mean" and side != "v":
        dsums = _tangent(arguments, of, call) if arguments else jnp.zeros_like(of.sums)
    if reduction != "sum" and of_weights:
        logsumexp = call.with_attributes(reduction="logsumexp")
        dlog_totals = _tangent(of_weights, _for_side(of, "v"), logsumexp)
    return sum_kernels.curvatures[side](
        tangents.get("g", placeholder(of.x)),
        *_operands(arguments, of),
        dsums,
        dlog_totals,
        g,
        *of.operands(),
        call=call.with_attributes(moving="g" * ("g" in tangents) + "".join(arguments)),
    )


def _for_side(of: Sum, side: str) -> Sum:
    """The values' gradient depends on no values, and a batch of them must not get in its way."""
    return of._replace(v=placeholder(of.x), sums=placeholder(of.x)) if side == "v" else of


def _pull(
    run: Callable[[str, Call], Array],
    wanted: Arrays,
    operands: Sequence[Array],
    of: Sum,
    call: Call,
) -> dict[str, Array]:
    """Cotangents of the `wanted` types, from as few calls of `run(side, call)` as will do.

    A kernel sums over the batches that share its side's rows, so the gradient of a shared array is
    never built per batch. What is only a column or a row is summed further afterwards.
    """
    batches = [i for i in range(of.x.ndim - 2) if any(a.shape[i] != 1 for a in operands)]
    calls: dict[tuple, str] = {}
    for letter in (k for k in "xwsybv" if k in wanted):
        rows = of.x if letter in _OF_QUERIES else of.y
        shapes = [wanted[letter].shape, *[rows.shape] * (letter in "wsb")]
        axes = tuple(i for i in batches if all(shape[i] == 1 for shape in shapes))
        key = letter in _OF_QUERIES, axes, letter == "w" and "x" in wanted
        calls[key] = calls.get(key, "") + letter

    cotangents = {}
    for (of_queries, axes, _), wrt in calls.items():
        side = "x" if of_queries else "v" if wrt == "v" else "y"
        packed = run(side, _bare(call).but(sum_axes=axes).with_attributes(wrt=wrt))
        for letter, part in unpacked(packed, wrt, of.x.shape[-1]).items():
            cotangents[letter] = autodiff.summed_to(maps.SUM, wanted[letter], part)
    return cotangents


def _linear(arrays: Arrays) -> dict[str, Any]:
    """The types of the arrays that are being transposed."""
    return {k: a.aval for k, a in arrays.items() if compat.is_undefined_primal(a)}


def _cotangents(found: Arrays, leading: Arrays, operands: Sequence[Any]) -> list[Array | None]:
    """One for each of the operands, which begin with the `leading` ones."""
    return [*map(found.get, leading), *[None] * (len(operands) - len(leading))]


def _given(call: Call, tangents: Arrays) -> dict[str, Array]:
    """The tangents that are no placeholders."""
    return {k: t for k, t in tangents.items() if k in dict(call.attributes)["moving"]}


def _nonzero(tangents: Arrays) -> dict[str, Array]:
    return {k: t for k, t in tangents.items() if autodiff.is_moving(t)}


def _sums_jvp(primals: Sequence[Array], tangents: Sequence[Any], call: Call) -> tuple[Any, Any]:
    results = sum_kernels.sums(*primals, call=call)
    zeros = [autodiff.zero_tangent(a) for a in results]
    if not (moving := _nonzero(Sum.of_arguments(tangents).by_letter())):
        return results, zeros
    of = Sum.of_arguments(primals, *jax.lax.stop_gradient(results))
    return results, [mesh_axes.placed_like(_tangent(moving, of, call), zeros[0].aval), zeros[1]]


def _sums_transpose(gs: Sequence[Any], *operands: Any, call: Call) -> list[Array | None]:
    of = Sum.of_arguments(operands)
    wanted = _linear(of.by_letter())
    if [*wanted] != ["v"]:
        raise TypeError(
            "A kernel sum is linear only in kernel_matmul's v, so it can be transposed for nothing "
            "else. Use jax.vjp."
        )
    if isinstance(g := gs[0], compat.Zero):
        return [None] * len(operands)
    of = _for_side(of, "v")
    totals = placeholder(of.x) + np.array([0, 1], of.x.dtype).reshape(*(1,) * (of.x.ndim - 1), 2)
    if dict(call.attributes)["reduction"] == "mean":
        logsumexp = call.with_attributes(reduction="logsumexp")
        totals = jax.lax.stop_gradient(sum_kernels.sums(*of.arguments(), call=logsumexp)[1])
    of = of._replace(totals=totals)
    found = _pull(functools.partial(_gradient, g, of), wanted, [g, *of.operands()], of, call)
    return [found["v"] if compat.is_undefined_primal(a) else None for a in operands]


def _tangent_transpose(g: Any, *operands: Any, call: Call) -> list[Array | None]:
    (along, of), found = Tangent.of_operands(operands), {}
    if not isinstance(g, compat.Zero):
        run = functools.partial(_gradient, g, of)
        found = _pull(run, _linear(along), [g, *of.operands()], of, call)
    return _cotangents(found, along, operands)


def _tangent_jvp(primals: Sequence[Array], tangents: Sequence[Any], call: Call) -> tuple[Any, Any]:
    result, terms = sum_kernels.tangent(*primals, call=call), []
    of, moves = Tangent.of_operands(primals).of, Tangent.of_operands(tangents)
    if inner := _nonzero(_given(call, moves.along)):
        terms.append(_tangent(inner, of, call))
    if outer := _nonzero(moves.of.by_letter()):
        second = call.with_attributes(outer="".join(outer))
        terms.append(sum_kernels.second_tangent(*_operands(outer, of), *primals, call=second))
    return result, autodiff.total(terms, result)


def _second_tangent_transpose(g: Any, *operands: Any, call: Call) -> list[Array | None]:
    (along, inner), found = SecondTangent.of_operands(operands), {}
    if not isinstance(g, compat.Zero):
        run = functools.partial(_curvature, _given(call, inner.along), g, inner.of)
        found = _pull(run, _linear(along), [g, *inner.operands()], inner.of, call)
    return _cotangents(found, along, operands)


def _as_tangents(z: Array, of: Sum, call: Call) -> dict[str, Array]:
    """The cotangent of a gradient is a tangent of the arguments."""
    parts = unpacked(z, dict(call.attributes)["wrt"], of.x.shape[-1])
    if "w" in parts:  # The queries' shares are only ever summed, so their cotangents are equal.
        rows = jnp.maximum(jnp.asarray(z.shape[-2]), 1).astype(z.dtype)
        parts["w"] = maps.SUM(parts["w"], call=Call(z.dtype, sum_axes=(z.ndim - 2,))) / rows
    return {k: parts[k] for k in LETTERS if k in parts}


def _gradient_transpose(z: Any, g: Any, *rest: Any, call: Call) -> list[Array | None]:
    nothing, of = [None] * len(rest), Sum(*rest)
    if isinstance(z, compat.Zero):
        return [None, *nothing]
    return [
        autodiff.summed_to(maps.SUM, g.aval, _tangent(_as_tangents(z, of, call), of, call)),
        *nothing,
    ]


def _gradient_jvp(
    side: str, primals: Sequence[Array], tangents: Sequence[Any], call: Call
) -> tuple[Any, Any]:
    (g, *rest), (dg, *others) = primals, tangents
    result, of = sum_kernels.gradients[side](*primals, call=call), Sum(*rest)
    moving = _nonzero({"g": dg} | Sum(*others).by_letter())
    if moving.keys() - {"g"}:
        return result, autodiff.total([_curvature(moving, g, of, side, call)], result)
    return result, autodiff.total([_gradient(t, of, side, call) for t in moving.values()], result)


def _curvature_transpose(z: Any, *operands: Any, call: Call) -> list[Array | None]:
    """The tangents of the sums and the totals get nothing: the others' cotangents are whole."""
    dg, tangents, _, _, g, of = Curvature.of_operands(operands)
    leading, found = {"g": dg} | tangents, {}
    if not isinstance(z, compat.Zero):
        wanted, along = _linear(leading), _as_tangents(z, of, call)
        read = [z, g, *of.operands()]
        if dict(call.attributes)["wrt"] == "v":  # Its gains need values, of which any will do.
            of = _with_values(of, jnp.zeros_like(along["v"]))
        run = functools.partial(_curvature, along, g, of)
        found = _pull(run, wanted, read, of, call)
        if "g" in wanted:
            found["g"] = autodiff.summed_to(maps.SUM, wanted["g"], _tangent(along, of, call))
    return _cotangents(found, leading, operands)


def _with_values(of: Sum, zeros: Array) -> Sum:
    shape = *(1,) * (zeros.ndim - 2), of.x.shape[-2], zeros.shape[-1]
    return of._replace(v=zeros, sums=jnp.zeros(shape, zeros.dtype))


def _define(kernel: Kernel, jvp: Callable[..., Any] | None, transpose: Callable[..., Any]) -> None:
    kernel.set_jvp(jvp or functools.partial(autodiff.reference_jvp, kernel))
    kernel.set_transpose(transpose)


_define(sum_kernels.sums, _sums_jvp, _sums_transpose)
_define(sum_kernels.tangent, _tangent_jvp, _tangent_transpose)
_define(sum_kernels.second_tangent, None, _second_tangent_transpose)
for _side, _kernel in sum_kernels.gradients.items():
    _define(_kernel, functools.partial(_gradient_jvp, _side), _gradient_transpose)
    _define(sum_kernels.curvatures[_side], None, _curvature_transpose)
