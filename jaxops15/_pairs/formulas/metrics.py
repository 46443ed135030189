"""The distance functions, with a user's function for the metric."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, mesh_axes
from jaxops15._core.signature import Call
from jaxops15._pairs import choice, shapes
from jaxops15._pairs.choice import Choice
from jaxops15._pairs.formulas import functions, primitive
from jaxops15._pairs.formulas.formula import Outcome, Role
from jaxops15._pairs.formulas.functions import Function
from jaxops15._pairs.formulas.pairs import Pairs
from jaxops15._pairs.formulas.reduction import Arguments, Reducer, Reduction, State
from jaxops15._pairs.operands import Operands
from jaxops15._pairs.reducers.smallest import Smallest
from jaxops15._pairs.reducers.sums import SUM
from jaxops15._pairs.spec import Spec, read_spec


@jax.tree_util.register_pytree_node_class
class Traced:
    """A user's function of scalars or rows. Under `jit`, only what it closed over is dynamic."""

    def __init__(self, function: Function, closure: Sequence[Array]) -> None:
        self.function, self.closure = function, closure

    def __call__(self, *arguments: Array) -> Array:
        dtypes = (a.dtype for a in self.function.last_arguments(len(arguments)))
        return self.function(self.closure, *map(jnp.astype, arguments, dtypes))[0]

    def tree_flatten(self) -> tuple[Sequence[Array], Function]:
        return self.closure, self.function

    @classmethod
    def tree_unflatten(cls, function: Function, closure: Sequence[Array]) -> "Traced":
        return cls(function, closure)

    @classmethod
    def of_scalar(cls, caller: str, name: str, f: Callable[..., Any], *types: Any) -> "Traced":
        function, closure = functions.trace(caller, name, f, *types)
        if function.shapes != [()]:
            raise ValueError(
                f"{caller}: {name} must return one scalar, not arrays of shapes {function.shapes}. "
                "pair_reduce takes functions with more values."
            )
        return cls(function, closure)


def read(
    caller: str,
    p: Any,
    name: Any,
    dtype: Any,
    w: Any,
    V: Any,
    VI: Any,
    estimates: bool = False,
    **rows: Any,
) -> tuple[Spec, Any]:
    """As `read_spec`, or with the user's function in the parameter's place."""
    if callable(name) or callable(p):
        return metric(caller, p, name, dtype, w, V, VI, **rows)
    return read_spec(caller, name, p, dtype, w, V, VI, estimates)


def metric(
    caller: str, p: Any, metric: Any, dtype: Any, w: Any, V: Any, VI: Any, **rows: Any
) -> tuple[Spec, Traced]:
    """For a metric that is a function, in its own place or in p's."""
    f, other = (metric, p) if callable(metric) else (p, metric)
    unused = [*arguments.given(w=w, V=V, VI=VI), *["p or second metric"] * (other not in (None, 2))]
    if unused:
        raise ValueError(f"{caller}: a function as the metric takes no {unused[0]}. Close over it.")
    spec = Spec(caller, "function", 2.0, dtype)
    arrays = shapes.as_rows(spec, 1 if caller == "paired_distances" else 2, **rows)
    x, *_, y = [jax.ShapeDtypeStruct(a.shape[-1:], a.dtype) for a in arrays.values()] * 2
    return spec, Traced.of_scalar(caller, "metric", f, x, y)


def dtype_of(spec: Spec, metric: Traced) -> Any:
    """The floating one that the metric's value is rounded to."""
    like = jnp.zeros((), metric.function.dtypes[0])
    return arguments.result_type(spec.function, like, dtype=spec.dtype)[0]


def prepare(
    spec: Spec, metric: Traced, rows: Mapping[str, Array], others: Mapping[str, tuple[str, Array]]
) -> Operands:
    """As `operands.prepare`. The rows keep their dtypes, and the metric's value stands for them."""
    sides = dict(zip(rows, zip(("nd", "md"), rows.values(), strict=True), strict=True))
    arrays = shapes.aligned(spec, sides | {**others})
    numbers = [jnp.zeros((), metric.function.dtypes[0])]
    numbers += [a for name, (_, a) in others.items() if name not in choice.NAMES]
    dtype, weak = arguments.result_type(spec.function, *numbers, dtype=spec.dtype)
    x, y = functions.unrounded([arrays.pop(name) for name in rows])
    return Operands(x, y, (), Call(arguments.kernel_dtype(dtype, *numbers), weak), dtype, arrays)


def _reduce(
    spec: Spec,
    metric: Traced,
    pairs: Pairs,
    rows: Arguments,
    reducer: Reducer = SUM,
    destination: Role = Role.X,
) -> State:
    """Of the distances between the two `rows`."""

    def value(_: Pairs, given: Arguments) -> list[Array]:
        return [_distance(spec, given.shared, *given.x, *given.y)]

    given = functions.unrounded(rows)._replace(shared=functions.unbatched(metric, pairs.rank))
    origin = metric.function.origin
    return primitive.reduce(*Reduction.trace(pairs, given, value, reducer, origin, destination))[0]


def _distance(spec: Spec, metric: Traced, *rows: Array) -> Array:
    return metric(*rows).astype(arguments.compute_dtype(dtype_of(spec, metric)))


@jax.jit(static_argnums=0)
def cdist(spec: Spec, metric: Traced, x1: Array, x2: Array) -> Array:
    x1, x2 = shapes.aligned(spec, {"x1": ("nd", x1), "x2": ("md", x2)}).values()
    pairs = Pairs.of(x1.shape[-2], x2.shape[-2], x1.ndim - 2)
    (matrix,) = _reduce(spec, metric, pairs, Arguments([x1], [x2]), destination=Role.PAIR)
    return matrix.astype(dtype_of(spec, metric))


@jax.jit(static_argnums=0)
def paired(spec: Spec, metric: Traced, x1: Array, x2: Array) -> Array:
    leading = {"x1": x1.shape[:-1], "x2": x2.shape[:-1]}
    arguments.require_broadcastable(spec.function, "leading shape", leading)
    shape = jnp.broadcast_shapes(*leading.values())
    named = {"x1": ("nd", jnp.atleast_2d(x1)), "x2": ("nd", jnp.atleast_2d(x2))}
    both = [*shapes.aligned(spec, named).values()]
    rank, n = both[0].ndim - 2, shape[-1] if shape else 1
    both = mesh_axes.agreed(
        ["nd"] * 2, [jnp.broadcast_to(a, (*a.shape[:-2], n, a.shape[-1])) for a in both], "n"
    )
    (distances,) = _reduce(spec, metric, Pairs.of(n, 1, rank), Arguments(x=both))
    return distances.reshape(shape).astype(dtype_of(spec, metric))


def nearest(
    spec: Spec,
    metric: Traced,
    k: int,
    chosen: Choice,
    x: Array,
    y: Array,
    radii: Sequence[Array] = (),
) -> list[Array]:
    """The unrounded distances and the indices, of sorted rows. With radii, of the pairs within."""
    distances, indices = _among(spec, metric, chosen, x, y, radii, Smallest(max(k, 1)))
    return [distances[..., :k], indices[..., :k].astype(int)]


def count(
    spec: Spec, metric: Traced, chosen: Choice, x: Array, y: Array, radii: Sequence[Array]
) -> Array:
    """Of the points within the sum of the queries' radii and their own."""
    return _among(spec, metric, chosen, x, y, radii, SUM)[0].astype(int)


def _among(
    spec: Spec,
    metric: Traced,
    chosen: Choice,
    x: Array,
    y: Array,
    radii: Sequence[Array],
    reducer: Reducer,
) -> State:
    pairs = Pairs.chosen(chosen, x.shape[-2], y.shape[-2], x.ndim - 2)
    sides = [[rows] for rows in functions.unrounded([x, y])]
    for side, own in zip(sides, radii, strict=False):
        side.append(jnp.broadcast_to(own, (*own.shape[:-1], side[0].shape[-2])))

    def value(_: Pairs, given: Arguments) -> Outcome:
        distance = _distance(spec, given.shared, given.x[0], given.y[0])
        is_near = not radii or distance <= given.x[1] + given.y[1]
        return Outcome(is_near, False, [jnp.int32(1) if reducer is SUM else distance])

    given = Arguments(sides[0], sides[1], shared=functions.unbatched(metric, pairs.rank))
    return primitive.reduce(*Reduction.trace(pairs, given, value, reducer, metric.function.origin))[
        0
    ]
