"""All that leans on parts of JAX that may change: no other module imports `jax.interpreters`."""

import contextlib
import functools
import math
import pathlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import jax
from jax.extend import backend, core, source_info_util
from jax.interpreters import ad, batching, mlir, partial_eval, xla

Primitive = core.Primitive
backends = backend.backends
Literal = core.Literal
Var = core.Var
jaxprs_in_params = core.jaxprs_in_params
JAXPRS = core.Jaxpr, core.ClosedJaxpr
Zero = ad.Zero
is_undefined_primal = ad.is_undefined_primal

Rule = Callable[..., Any]

# So that the line which JAX notes for an operation is the user's.
source_info_util.register_exclusion(f"{pathlib.Path(__file__).parent.parent}/")


def new_primitive(name: str, several_results: bool, result_types: Rule, batch: Rule) -> Primitive:
    """`batch(operands, axes, **params)` is called only if some operand has an axis."""
    primitive = Primitive(name)
    primitive.multiple_results = several_results
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(result_types)

    def batcher(_: Any, operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        if any(axis is not None for axis in axes):
            return batch(operands, axes, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results) if several_results else None

    batching.fancy_primitive_batchers[primitive] = batcher
    return primitive


class Macro(Primitive):
    """Stands in a jaxpr that is only evaluated, and is then `function(*operands, **params)`."""

    multiple_results = True

    def __init__(self, name: str, function: Rule) -> None:
        super().__init__(name)
        self.bind = function  # type: ignore[method-assign]


def set_jvp(primitive: Primitive, rule: Rule) -> None:
    ad.primitive_jvps[primitive] = rule


def set_transpose(primitive: Primitive, rule: Rule) -> None:
    ad.primitive_transposes[primitive] = rule


def set_lowering(primitive: Primitive, rule: Rule, platform: str | None = None) -> None:
    """`rule(ctx, *operands, **params)`. The functions below read its `ctx`."""
    mlir.register_lowering(primitive, rule, platform)


def opened(function: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether or not it is a closed one."""
    return getattr(function, "jaxpr", function), getattr(function, "consts", ())


def evaluate(jaxpr: Any, constants: Sequence[Any], *arguments: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, constants, *arguments)


def inlined(function: Any, macros: Mapping[str, Rule] | None = None) -> Rule:
    """A closed jaxpr as a function, without `jit` around any of its parts.

    `macros[name](equation, *operands)` gives the results of the equations of some primitives.
    """
    jaxpr, constants = opened(function)

    def replaced(equation: Any) -> Any:
        if (name := equation.primitive.name) == "jit":
            rule = inlined(equation.params["jaxpr"], macros)
        elif macros and name in macros:
            rule = functools.partial(macros[name], equation)
        else:
            return equation
        return equation.replace(primitive=Macro(name, rule), params={})

    whole = rewritten(jaxpr, eqns=[*map(replaced, jaxpr.eqns)])
    return functools.partial(evaluate, whole, constants)


def equations_in(jaxpr: Any) -> Iterator[Any]:
    """At any depth."""
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from equations_in(inner)


def inputs_of(jaxpr: Any) -> list[Any]:
    """Its constants' variables and its arguments'. From JAX 0.11 on, all may count as arguments."""
    return [*jaxpr.constvars, *jaxpr.invars]


def apply(equation: Any, *operands: Any) -> Any:
    return equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))


def expansion_of(equation: Any) -> Rule:
    """What a high-level primitive computes, as a function of its operands."""
    return functools.partial(equation.primitive.to_lojax, **equation.params)


def traced_for(equation: Any, function: Rule) -> Any:
    """A closed jaxpr of a function of an equation's operands."""
    types = [plain_type(v.aval.shape, v.aval.dtype) for v in equation.invars]
    with off_the_mesh():
        return jax.make_jaxpr(function)(*types)


def atom_of(tracer: Any) -> Any:
    """The variable or the literal that a tracer stands for, if it is one that makes a jaxpr."""
    return tracer.val if isinstance(tracer, partial_eval.DynamicJaxprTracer) else None


def is_untransformed() -> bool:
    """Whether nothing that is computed now can be differentiated."""
    return type(core.find_top_trace(())).__name__ == "EvalTrace"


def is_of_named_axis(effect: Any) -> bool:
    return type(effect).__name__ == "NamedAxisEffect"


def is_ordered(effect: Any) -> bool:
    return type(effect).__name__.startswith("Ordered")


def is_reference(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def pruned(function: Any) -> Any:
    """A closed jaxpr without what its results do not depend on, within its calls too."""
    jaxpr, constants = opened(function)
    whole = rewritten(jaxpr, constvars=[], invars=inputs_of(jaxpr))
    whole, _ = partial_eval.dce_jaxpr(whole, [True] * len(whole.outvars), instantiate=True)
    variables, taken = whole.invars[: len(constants)], whole.invars[len(constants) :]
    return closed(whole, dict(zip(variables, constants, strict=True)), invars=taken)


def closed(jaxpr: Any, constants: Mapping[Any, Any], invars: Sequence[Any]) -> Any:
    """With these variables bound to their values, and the others as its arguments."""
    opened = rewritten(jaxpr, constvars=[*constants], invars=invars)
    return core.ClosedJaxpr(opened, [*constants.values()])


def needed(equations: Sequence[Any], results: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The equations that the results depend on, and the variables that they take from elsewhere."""
    live, kept = {id(v): v for v in results}, []
    for equation in reversed(equations):
        if [v for v in equation.outvars if live.pop(id(v), None) is not None] or equation.effects:
            live |= {id(v): v for v in equation.invars}
            kept.append(equation)
    return kept[::-1], [v for v in live.values() if not isinstance(v, Literal)]


def rewritten(jaxpr: Any, **parts: Sequence[Any]) -> Any:
    """With other `constvars`, `invars`, `eqns` or `outvars`."""
    parts = {k: getattr(jaxpr, k) for k in ("constvars", "invars", "outvars", "eqns")} | parts
    names = jaxpr.debug_info.with_unknown_names()
    constvars, invars, outvars, eqns = parts.values()
    return core.Jaxpr(constvars, invars, outvars, eqns, jaxpr.effects, names, jaxpr.is_high)


@contextlib.contextmanager
def off_the_mesh() -> Iterator[None]:
    """What is traced here says nothing of devices, and so can be evaluated on any mesh's arrays."""
    # JAX has no public way to suspend shard_map's checks. It is imported here so that, should it
    # go, the package still imports.
    from jax._src.config import _check_vma

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), _check_vma(False):
        yield


def plain_type(shape: Sequence[Any], dtype: Any) -> Any:
    """To trace with. Without x64, JAX 0.10 would narrow a ShapeDtypeStruct's explicit float64."""
    return jax.core.ShapedArray(tuple(shape), jax.numpy.dtype(dtype))


def users_line(equation: Any) -> str:
    return source_info_util.summarize(equation.source_info)


def definition_of(jaxpr: Any) -> str:
    """The name of the function that was traced, and its file and line."""
    return jaxpr.debug_info.func_src_info


def operand_types(ctx: Any) -> Sequence[Any]:
    return ctx.avals_in


def result_types(ctx: Any) -> Sequence[Any]:
    return ctx.avals_out


def is_for_export(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def can_call_python(ctx: Any) -> bool:
    """Whether a callback can be lowered here."""
    platforms = set(ctx.module_context.platforms)
    return not is_for_export(ctx) and platforms <= {"cpu", "cuda", "rocm", "tpu"}


def automatic_devices(ctx: Any) -> int:
    """The number of devices that the compiler is free to partition over."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(n for a, n in context.mesh.shape.items() if a not in context.manual_axes)
    return getattr(context, "num_devices", 1)


def inline(ctx: Any, function: Callable[..., Any], operands: Sequence[Any], x64: bool) -> Any:
    """Lowers a JAX function in the primitive's place, with `jax_enable_x64` set to `x64`."""

    def scoped(*args: Any) -> Any:
        with jax.enable_x64(x64):
            return function(*args)

    # JAX's own rules trace too. But an exported program passes its platform and its symbolic sizes
    # to every function, as integers whose type must not change.
    with jax.enable_x64(jax.enable_x64.value if ctx.dim_var_values else x64):
        return mlir.lower_fun(scoped, multiple_results=len(ctx.avals_out) > 1)(ctx, *operands)


def custom_call(
    ctx: Any,
    target: str,
    operands: Sequence[Any],
    attributes: Mapping[str, Any],
    scratch_shape: tuple[Any, ...] | None,
    block_rank: int,
    background: bool,
    in_place: int,
) -> list[Any]:
    """XLA may split its first `block_rank` dimensions. Scratch is a further result, of bytes.

    The first `in_place` results share their operands' memory.
    """
    count = len(ctx.avals_out)
    if background:
        # XLA's CPU client runs a program of under 1000 flops on the calling thread, where Python
        # cannot be interrupted. It counts none for a custom call, so this one gets an operand that
        # takes more. The handler ignores it.
        ballast = jax.core.ShapedArray((2048,), "float32")
        make = mlir.lower_fun(lambda: [jax.lax.square(jax.lax.iota("float32", ballast.size))])
        operands = [*operands, *make(ctx.replace(avals_in=[], avals_out=[ballast]))]
        ctx = ctx.replace(avals_in=[*ctx.avals_in, ballast])
        attributes = {**attributes, "ballast": True}
    if scratch_shape is not None:
        ctx = ctx.replace(avals_out=[*ctx.avals_out, jax.core.ShapedArray(scratch_shape, "uint8")])
    extra = _aligned(ctx.avals_in, ctx.avals_out, block_rank) if block_rank else {}
    aliases = {i: i for i in range(in_place)} or None
    lower = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases, extra_attributes=extra)
    return list(lower(ctx, *operands, **attributes))[:count]


def _aligned(operands: Sequence[Any], results: Sequence[Any], rank: int) -> dict[str, Any]:
    """Tells XLA's partitioner and Shardy's propagation that `rank` leading dimensions line up."""
    sizes = list(results[0].shape[:rank])
    terms = []
    for a in (*operands, *results):
        own = range(len(sizes), len(sizes) + a.ndim - rank)
        sizes += a.shape[rank:]
        terms.append(f"[{', '.join(map(_factor, (*range(rank), *own)))}]")
    extents = ", ".join(f"{_factor(i)}={size}" for i, size in enumerate(sizes))
    whole = ", ".join(map(_factor, range(rank, len(sizes))))
    rule = (
        f"({', '.join(terms[: len(operands)])})->({', '.join(terms[len(operands) :])}) "
        f"{{{extents}}} need_replication={{{whole}}}, custom"
    )
    return {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(rank)}),
        "sdy.sharding_rule": mlir.ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}>"),
    }


def _factor(index: int) -> str:
    """Shardy's factors are i to z, and then z_1, z_2 and so on."""
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"


# Primitives that XLA compiles together with a function of scalars, such as a reduction's.
_TAKE_COMBINERS = {"scatter", "reduce", "reduce_window", "select_and_scatter"}
# Those that make it abort if they are in such a function.
_ABORT_COMBINERS = {"scan", "while", "sort", "top_k", "cumsum", "scatter", "cholesky", "qr"}


def fits_combiner(jaxpr: Any) -> bool:
    return _ABORT_COMBINERS.isdisjoint(e.primitive.name for e in equations_in(jaxpr))


def combiner_of(ctx: Any, primitive: Primitive) -> Any:
    """The function of a scatter or a reduction that makes this call, or None. XLA would abort.

    JAX does not tell a rule where it stands, and reuses its code for equal calls. So this searches
    the whole program, once, and answers for all the calls that have these operands.
    """
    module = ctx.module_context.module
    if (found := ctx.module_context.cached_primitive_lowerings.get(__name__)) is None:
        frames = (f.f_locals for f in _stack() if f.f_code is mlir.jaxpr_subcomp.__code__)
        programs = [names["jaxpr"] for names in frames if names["ctx"].module is module]
        found = dict(_calls_in_combiners(programs[-1], None, set())) if programs else {}
        ctx.module_context.cached_primitive_lowerings[__name__] = found
    return found.get(_key(primitive, ctx.avals_in))


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _calls_in_combiners(jaxpr: Any, combiner: Any, seen: set) -> Iterator[tuple]:
    if (id(jaxpr), id(combiner)) in seen:
        return
    seen.add((id(jaxpr), id(combiner)))
    for equation in jaxpr.eqns:
        if combiner:
            yield _key(equation.primitive, [v.aval for v in equation.invars]), combiner
        for inner in core.jaxprs_in_params(equation.params):
            opens = equation.primitive.name in _TAKE_COMBINERS
            yield from _calls_in_combiners(inner, combiner or (inner if opens else None), seen)


def _key(primitive: Primitive, types: Sequence[Any]) -> tuple:
    return primitive, *((a.shape, a.dtype) for a in types if hasattr(a, "shape"))
